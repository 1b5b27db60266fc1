"""The far end of a connection: it keeps the files that it is sent, and calls a backend there.

It ends with its connection, and holds nothing that a job needs. Every request is safe to repeat.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import platform
import re
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.backends.api import Absent, Backend, Presence, Watch
from farside.backends.rpc.node import codec
from farside.backends.sync.node.summary import Summary, read_events, summarize
from farside.model.errors import Error, TargetError
from farside.model.status import EXIT_REFUSED
from farside.node.machine import find_python
from farside.node.runner.launch import ROOT
from farside.node.workdir.manifest import Manifest
from farside.state import gc_lock
from farside.state.digests import digest_of_file
from farside.state.files import Damaged, private, read_bytes, stamp
from farside.state.home import Home
from farside.state.job_folder import in_attempt, read_progress
from farside.state.job_index import JobStore, is_part

if TYPE_CHECKING:
    from farside.node.garbage import Survey

_SMALL = 2**15  # Bytes of a file that comes with a look.
_ROOM_IN_A_LOOK = 2**22
_SHORT_MANIFEST = 5000
_ENTRY_SIZE = 200


class Part(NamedTuple):
    """Of a file on its way into the home. The last one makes it appear."""

    name: str
    data: bytes
    offset: int = 0
    last: bool = True
    same_as: str | None = None  # A file that is there already, to link.


class Look(NamedTuple):
    """How a job stands. Once it is over, with what its client would ask for next."""

    presence: Presence
    summaries: list[Summary]  # Of each attempt so far.
    is_over: bool = False
    small_files: Mapping[str, bytes] = {}  # Some of the last attempt's own, by name in the folder.
    manifest: Manifest | None = None  # If that is short.


def backend_of(home: Home, kind: str, settings: Mapping[str, object]) -> Backend:
    made = pkgutil.resolve_name(kind)
    backend: Backend = made(home, "server", settings)
    return backend


class RpcServer:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._watches: dict[int, Watch] = {}
        self._holds: dict[str, contextlib.ExitStack] = {}

    def about(self) -> dict[str, str]:
        libc = "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
        system = f"unknown-linux-{libc}" if sys.platform == "linux" else sys.platform
        machine = f"{platform.machine()}-{system}"
        return {
            "home": self._home.path,
            "kit": ROOT,
            "platform": machine,
            "collection": self._home.last_collection(),
        }

    def has_python(self, version: str) -> bool:
        return find_python(version) is not None

    def uv(self, version: str) -> str | None:
        """The machine's own uv, if that is of this version or later."""
        with contextlib.suppress(OSError):
            path = shutil.which("uv") or os.path.expanduser("~/.local/bin/uv")
            said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            has, wanted = ([int(n) for n in re.findall(r"\d+", v)[:3]] for v in (said, version))
            return os.path.realpath(path) if has >= wanted else None
        return None

    def lacking(self, names: Sequence[str]) -> dict[str, int]:
        """With how much of each an earlier sender left."""
        paths = {name: f"{self._home.path}/{name}" for name in names}
        marks = {name: stamp(_draft(at)) for name, at in paths.items() if not os.path.exists(at)}
        return {name: mark[2] if mark else 0 for name, mark in marks.items()}

    def put(self, parts: Sequence[Part], hold: str | None = None) -> str:
        """Returns the home's last collection. With a `hold`, none follows until that is let go."""
        if hold and hold not in self._holds:
            self._holds[hold] = contextlib.ExitStack()
            self._holds[hold].enter_context(gc_lock.submitting(self._home))
        for name, data, offset, last, same_as in parts:
            folder, base = os.path.split(path := f"{self._home.path}/{name}")
            if os.path.exists(path):
                continue
            self._home.make(folder)
            if same_as:
                try:
                    os.link(f"{self._home.path}/{same_as}", path)
                    continue
                except OSError:  # Too many links, or a file system that has none.
                    data = read_bytes(f"{self._home.path}/{same_as}")
            draft = _draft(path)
            with open(private(draft, os.O_RDWR | os.O_CREAT), "r+b") as file:
                file.seek(offset)
                file.write(data)
            if last:
                with contextlib.suppress(FileNotFoundError):  # Another sender was first.
                    if folder == self._home.blobs and digest_of_file(draft) != base:
                        os.truncate(draft, 0)
                        raise TargetError("A file changed while it was being sent; submit again.")
                    os.chmod(draft, 0o700 if name.startswith("tools/") else 0o600)
                    os.replace(draft, path)
        return self._home.last_collection()

    def let_go(self, hold: str) -> None:
        self._holds.pop(hold, contextlib.ExitStack()).close()

    def call(self, kind: str, settings: Any, method: str, *arguments: Any) -> Any:
        return getattr(backend_of(self._home, kind, settings), method)(*arguments)

    def look(self, kind: str, jobs: Sequence[str], waiting: bool) -> list[Look]:
        backend = backend_of(self._home, kind, {})
        looks = []
        room = _ROOM_IN_A_LOOK
        for job, presence in zip(jobs, backend.observe(jobs, waiting=waiting)):
            folder = self._home.job(job)
            progress = read_progress(partial(self._read_or_empty, backend, job))
            attempts = range(1, progress.attempt + 1)
            if not (progress.ended and isinstance(presence, Absent)):
                looks.append(
                    Look(presence, [Summary(n, read_events(folder, n), {}) for n in attempts])
                )
                continue
            summaries = [summarize(folder, number, over=True) for number in attempts]
            small_files = {}
            for file, size in summaries[-1].sizes.items():
                if size < min(_SMALL, room):
                    name = in_attempt(progress.attempt, file)
                    small_files[name] = self._read_or_empty(backend, job, name)
                    room -= size
            manifest = backend.files(job) if room > 0 else None
            if manifest is not None:
                room -= _ENTRY_SIZE * len(manifest)
            is_short = manifest is not None and len(manifest) <= _SHORT_MANIFEST
            looks.append(
                Look(presence, summaries, True, small_files, manifest if is_short else None)
            )
        return looks

    @staticmethod
    def _read_or_empty(backend: Backend, job: str, name: str) -> bytes:
        try:
            with backend.open(job, name) as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def read(self, kind: str, job: str, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        try:
            with backend_of(self._home, kind, {}).open(job, name, offset) as file:
                return file.read(size)
        except FileNotFoundError:
            return None

    def changes(self, kind: str, watch: int, timeout: float) -> Collection[str] | None:
        if watch not in self._watches:
            self._watches[watch] = backend_of(self._home, kind, {}).watch()
        return self._watches[watch].changes(timeout)

    def unwatch(self, watch: int) -> None:
        if watch in self._watches:
            self._watches.pop(watch).close()

    def remove(self, kind: str, job: str) -> None:
        if is_part(job):
            backend_of(self._home, kind, {}).release(job)
        JobStore(self._home).remove(job)

    def size_of(self, job: str) -> int:
        from farside.node.garbage import size_of

        return size_of(self._home.job(job).path)

    def survey(self, without: Collection[str]) -> tuple[Survey, list[tuple[str, str]]]:
        """With the containers that were left."""
        from farside.backends.host.garbage import stray_containers
        from farside.node.garbage import survey

        return survey(self._home, os.path.basename(ROOT), without), stray_containers(self._home)

    def collect(self, agreed: Collection[str]) -> list[str]:
        from farside.node.garbage import collect

        return collect(self._home, os.path.basename(ROOT), agreed)

    def remove_container(self, program: str, name: str) -> bool:
        from farside.backends.host.garbage import remove_container

        return remove_container(program, name)


def _draft(path: str) -> str:
    """A name stands for its contents, so all senders can write to one draft."""
    return "{}/.{}.part".format(*os.path.split(path))


def serve(path: str) -> None:
    rpc, lock = RpcServer(Home(path)), threading.Lock()
    requests, replies = sys.stdin.buffer, open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # Nothing that a child prints may pass for a reply.

    def answer(number: int, method: str, arguments: Sequence[Any]) -> None:
        value = None
        error: Error | None = None
        try:
            value = getattr(rpc, method)(*arguments)
        except (OSError, Damaged) as problem:
            error = TargetError(f"On {platform.node()}: {problem}; check its disk and quota.")
        except Error as problem:
            error = problem
        except Exception:
            error = TargetError(f"farside failed on {platform.node()}: {traceback.format_exc()}")
        with lock, contextlib.suppress(OSError):
            codec.send(replies, (number, value, error))

    with gc_lock.running_from(Home(path), gc_lock.RPC_SERVER, ROOT), contextlib.suppress(EOFError):
        while True:
            threading.Thread(target=answer, args=codec.receive(requests)).start()


def exec_program(
    about: Mapping[str, str], kind: str, job: str, command: Sequence[str], terminal: bool
) -> list[str]:
    """What follows `python -c` to call `main` there."""
    order = json.dumps([about["home"], kind, job, command, terminal]).encode().hex()
    program = "import sys;sys.path.insert(0,bytes.fromhex(sys.argv.pop()).decode());"
    return [f"{program}from {__name__} import main;main()", order, about["kit"].encode().hex()]


def main() -> None:
    """`farside exec`, on the far side. Its one argument is hex, which no shell changes."""
    path, kind, job, command, terminal = json.loads(bytes.fromhex(sys.argv[1]))
    try:
        exec_command = backend_of(Home(path), kind, {}).exec_command(
            job, command, terminal=terminal
        )
        os.write(1, b"\0" * (not terminal))  # What came before is the login's own chatter.
        os.chdir(exec_command.cwd)
        os.execvpe(exec_command.words[0], list(exec_command.words), exec_command.environment)
    except (Error, OSError) as problem:
        cause = (
            isinstance(problem, OSError)
            and f"Could not start {' '.join(command[:1])!r}: {problem.strerror}."
        )
        print(f"farside: {cause or problem}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
