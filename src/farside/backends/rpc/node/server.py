"""The far end of a connection: it keeps the files that it is sent, and calls a backend there.

It ends with its connection, and holds nothing that a job needs. Every request is safe to repeat.
"""

from __future__ import annotations

import contextlib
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

from farside.backends.api import Backend, Watch
from farside.backends.rpc.node import codec
from farside.backends.rpc.node.codec import DebugLine, HandlerSpec, Reply, Request
from farside.backends.sync.node.summary import Summary, read_events, summarize
from farside.model import debug_log
from farside.model.errors import Error, TargetError
from farside.model.presence import Absent, Presence
from farside.node.machine import find_python
from farside.node.runner.launch import ROOT
from farside.node.workdir.manifest import Manifest
from farside.state import gc_lock
from farside.state.digests import digest_of_file
from farside.state.files import Damaged, open_private, read_bytes, stamp
from farside.state.home import Home
from farside.state.job_folder import in_attempt, read_progress
from farside.state.job_index import JobStore, is_job_folder_name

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


class About(NamedTuple):
    """Facts of the server's machine."""

    home: str
    runtime_bundle: str
    platform: str  # As uv names it.
    collection: str  # The home's last.


def make_handler(home: Home, spec: HandlerSpec) -> Any:
    return pkgutil.resolve_name(spec.cls)(home, "server", spec.settings)


class RpcServer:
    """The calls that need no backend, and those that save round trips to one."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._watches: dict[int, Watch] = {}
        self._holds: dict[str, contextlib.ExitStack] = {}

    def _backend(self, spec: HandlerSpec) -> Backend[Any]:
        backend: Backend[Any] = make_handler(self._home, spec)
        return backend

    def about(self) -> About:
        libc = "gnu" if platform.libc_ver()[0] == "glibc" else "musl"
        system = f"unknown-linux-{libc}" if sys.platform == "linux" else sys.platform
        return About(
            home=self._home.path,
            runtime_bundle=ROOT,
            platform=f"{platform.machine()}-{system}",
            collection=self._home.last_collection(),
        )

    def has_python(self, version: str) -> bool:
        return find_python(version) is not None

    def find_uv(self, version: str) -> str | None:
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
            with open(open_private(draft, os.O_RDWR | os.O_CREAT), "r+b") as file:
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

    def look(self, kind: HandlerSpec, jobs: Sequence[str], waiting: bool) -> list[Look]:
        backend = self._backend(kind)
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
    def _read_or_empty(backend: Backend[Any], job: str, name: str) -> bytes:
        try:
            with backend.open(job, name) as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def read(
        self, kind: HandlerSpec, job: str, name: str, offset: int = 0, size: int = -1
    ) -> bytes | None:
        try:
            with self._backend(kind).open(job, name, offset) as file:
                return file.read(size)
        except FileNotFoundError:
            return None

    def changes(self, kind: HandlerSpec, watch: int, timeout: float) -> Collection[str] | None:
        if watch not in self._watches:
            self._watches[watch] = self._backend(kind).watch()
        return self._watches[watch].changes(timeout)

    def unwatch(self, watch: int) -> None:
        if watch in self._watches:
            self._watches.pop(watch).close()

    def remove(self, kind: HandlerSpec, job: str) -> None:
        if is_job_folder_name(job):
            self._backend(kind).release(job)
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


def _reply_to(server: RpcServer, home: Home, request: Request) -> Reply:
    call = request.call
    try:
        target = make_handler(home, call.handler) if call.handler else server
        return Reply(request.number, getattr(target, call.method)(*call.args, **call.kwargs))
    except (OSError, Damaged) as problem:
        error: Error = TargetError(f"On {platform.node()}: {problem}; check its disk and quota.")
    except Error as problem:
        error = problem
    except Exception:
        error = TargetError(f"farside failed on {platform.node()}: {traceback.format_exc()}")
    return Reply(request.number, error=error)


def serve(path: str) -> None:
    """Answer each request on stdin in a thread of its own, until the connection ends."""
    home = Home(path)
    server = RpcServer(home)
    lock = threading.Lock()
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # Nothing that a child prints may pass for a reply.

    def send(message: Reply | DebugLine) -> None:
        with lock, contextlib.suppress(OSError):
            codec.send(replies, message)

    def send_debug_line(text: str) -> None:
        send(DebugLine(text))

    def answer(request: Request) -> None:
        send(_reply_to(server, home, request))

    with gc_lock.running_from(home, gc_lock.RPC_SERVER, ROOT), contextlib.suppress(EOFError):
        while True:
            request: Request = codec.receive(sys.stdin.buffer)
            if request.wants_debug_log:
                debug_log.listen(send_debug_line)
            threading.Thread(target=answer, args=[request]).start()
