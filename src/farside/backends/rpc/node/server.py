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
from farside.backends.rpc.node.codec import DebugLine, HandlerSpec, RpcReply, RpcRequest
from farside.backends.sync.node.summary import Summary, read_events, summarize
from farside.model import debug_log
from farside.model.errors import DiskFull, Error, TargetError
from farside.model.presence import Absent, Presence
from farside.node.machine import find_python
from farside.node.runner.launch import ROOT
from farside.node.workdir.manifest import Manifest
from farside.state import gc_lock
from farside.state.digests import digest_of_file
from farside.state.disk_full import is_full
from farside.state.files import Damaged, length_of, open_private, read_bytes, sync
from farside.state.home import Home
from farside.state.job_folder import in_attempt, is_segment, read_progress
from farside.state.job_index import JobStore, is_job_folder_name

if TYPE_CHECKING:
    from farside.backends.host.garbage import StrayContainer
    from farside.node.garbage.collection import Survey

# The last look at a job brings its small files and its manifest, within these limits.
_SMALL_FILE = 2**15  # Bytes.
_SHORT_MANIFEST = 5000  # Entries.
_ROOM_IN_A_LOOK = 2**22  # Bytes, for all the jobs of one look.
_MANIFEST_ENTRY_SIZE = 200  # Bytes, roughly.


class UploadPart(NamedTuple):
    """A piece of a file on its way into the home. The last one makes the file appear."""

    name: str  # Within the home.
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
    collection: str  # The key of the home's last collection.


def make_handler(home: Home, spec: HandlerSpec) -> Any:
    """Make the object that a call is addressed to, such as a backend."""
    cls = pkgutil.resolve_name(spec.cls)
    return cls(home, "server", spec.settings)


class RpcServer:
    """The calls that need no backend, and those that save round trips to one.

    In the latter, `kind` describes that backend.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._watches: dict[int, Watch] = {}  # By the numbers that the client has given them.
        self._holds: dict[str, contextlib.ExitStack] = {}  # Each keeps `gc` off until it is closed.

    def _backend(self, spec: HandlerSpec) -> Backend[Any]:
        backend: Backend[Any] = make_handler(self._home, spec)
        return backend

    # The machine.

    def about(self) -> About:
        return About(
            home=self._home.path,
            runtime_bundle=ROOT,
            platform=_uv_platform(),
            collection=self._home.last_collection(),
        )

    def has_python(self, version: str) -> bool:
        return find_python(version) is not None

    def find_uv(self, version: str) -> str | None:
        """The path of the machine's own uv, if that is of this version or later."""
        with contextlib.suppress(OSError):
            path = shutil.which("uv") or os.path.expanduser("~/.local/bin/uv")
            reply = subprocess.run([path, "--version"], capture_output=True, text=True)
            if _version_numbers(reply.stdout) >= _version_numbers(version):
                return os.path.realpath(path)
        return None

    # Receiving files.

    def lacking(self, names: Sequence[str]) -> dict[str, int]:
        """The files that the home lacks, each with how many bytes an earlier sender left."""
        bytes_left = {}
        for name in names:
            path = f"{self._home.path}/{name}"
            if not os.path.exists(path):
                bytes_left[name] = length_of(_draft_of(path))
        return bytes_left

    def link_segments(self, sizes: Mapping[str, int]) -> list[str]:
        """Give jobs those of their segments that the home has already, and return their names."""
        from farside.state import segments

        linked = []
        for name, size in sizes.items():
            path = f"{self._home.path}/{name}"
            self._home.make(os.path.dirname(path))
            if segments.link(self._home, path, size):
                linked.append(name)
        return linked

    def put(self, parts: Sequence[UploadPart], hold: str | None = None) -> str:
        """Store pieces of files, and return the key of the home's last collection.

        With a `hold`, no other collection follows until that is let go.
        """
        if hold and hold not in self._holds:
            self._holds[hold] = contextlib.ExitStack()
            self._holds[hold].enter_context(gc_lock.submitting(self._home))
        for part in parts:
            self._put_part(part)
        return self._home.last_collection()

    def let_go(self, hold: str) -> None:
        """Let `gc` run again, as far as this hold of `put` is concerned."""
        if stack := self._holds.pop(hold, None):
            stack.close()

    def _put_part(self, part: UploadPart) -> None:
        path = f"{self._home.path}/{part.name}"
        if os.path.exists(path):
            return
        self._home.make(os.path.dirname(path))
        data = part.data
        if part.same_as:
            original = f"{self._home.path}/{part.same_as}"
            try:
                os.link(original, path)
                return
            except OSError:  # Too many links, or a file system that has none.
                data = read_bytes(original)
        with open(open_private(_draft_of(path), os.O_RDWR | os.O_CREAT), "r+b") as draft:
            draft.seek(part.offset)
            draft.write(data)
        if part.last:
            with contextlib.suppress(FileNotFoundError):  # Another sender was first.
                self._publish(path, is_program=part.name.startswith("tools/"))

    def _publish(self, path: str, *, is_program: bool) -> None:
        """Make a file's draft the file. A blob's contents must match its name."""
        draft = _draft_of(path)
        folder, name = os.path.split(path)
        if folder == self._home.blobs and digest_of_file(draft) != name:
            os.truncate(draft, 0)
            raise TargetError("A file changed while it was being sent; submit again.")
        os.chmod(draft, 0o700 if is_program else 0o600)
        os.replace(draft, path)
        if is_segment(name):
            from farside.state import segments

            sync(path)  # One that a power cut had spoilt would spoil later jobs.
            segments.share(self._home, path)

    # Following jobs.

    def look(self, kind: HandlerSpec, jobs: Sequence[str], waiting: bool) -> list[Look]:
        """How each job stands. `waiting` is as for `Backend.observe`."""
        backend = self._backend(kind)
        looker = _Looker(self._home, backend)
        presences = backend.observe(jobs, waiting=waiting)
        return [looker.look(job, presence) for job, presence in zip(jobs, presences)]

    def read(
        self, kind: HandlerSpec, job: str, name: str, offset: int = 0, size: int = -1
    ) -> bytes | None:
        """Part of a file of a job's folder. None if there is no such file."""
        try:
            with self._backend(kind).open(job, name, offset) as file:
                return file.read(size)
        except FileNotFoundError:
            return None

    def changes(self, kind: HandlerSpec, watch: int, timeout: float) -> Collection[str] | None:
        """Call `changes` of the watch with this number, which is made on first use."""
        if watch not in self._watches:
            self._watches[watch] = self._backend(kind).watch()
        return self._watches[watch].changes(timeout)

    def unwatch(self, watch: int) -> None:
        if watch in self._watches:
            self._watches.pop(watch).close()

    # Cleaning.

    def remove(self, kind: HandlerSpec, job: str) -> None:
        """Free what a job holds, and delete its folder."""
        debug_log.debug(f"removing job {job}")
        if is_job_folder_name(job):
            self._backend(kind).release(job)
        JobStore(self._home).remove(job)

    def size_of(self, job: str) -> int:
        """The bytes that a job's folder takes up, less its segments."""
        from farside.node.garbage.sizes import size_without_segments

        folder = self._home.job(job)
        return sum(map(size_without_segments, {folder.path, folder.files}))

    def survey(self, without: Collection[str]) -> tuple[Survey, list[StrayContainer]]:
        """The home's garbage once the jobs `without` are removed, and its stray containers."""
        from farside.backends.host.garbage import stray_containers
        from farside.node.garbage.collection import survey

        runtime_bundle = os.path.basename(ROOT)
        return survey(self._home, runtime_bundle, without), stray_containers(self._home)

    def collect(self, agreed: Collection[str]) -> list[str]:
        """Delete those of a survey's names that are still unused, and return them."""
        from farside.node.garbage.collection import collect

        runtime_bundle = os.path.basename(ROOT)
        return collect(self._home, runtime_bundle, agreed)

    def remove_container(self, program: str, name: str) -> bool:
        from farside.backends.host.garbage import remove_container

        return remove_container(program, name)


class _Looker:
    """Makes the looks of one reply, which share the room for files and manifests."""

    def __init__(self, home: Home, backend: Backend[Any]) -> None:
        self._home = home
        self._backend = backend
        self._room = _ROOM_IN_A_LOOK

    def look(self, job: str, presence: Presence) -> Look:
        folder = self._home.job(job)
        progress = read_progress(partial(self._read_or_empty, job))
        attempts = range(1, progress.attempt + 1)
        is_over = progress.ended and isinstance(presence, Absent)
        if not is_over:
            summaries = [Summary(each, read_events(folder, each), sizes={}) for each in attempts]
            return Look(presence, summaries)
        summaries = [summarize(folder, attempt, over=True) for attempt in attempts]
        return Look(
            presence=presence,
            summaries=summaries,
            is_over=True,
            small_files=self._small_files(job, summaries[-1]),
            manifest=self._short_manifest(job),
        )

    def _small_files(self, job: str, summary: Summary) -> dict[str, bytes]:
        """Those of an attempt's own files that are small, for as long as there is room."""
        files = {}
        for file, size in summary.sizes.items():
            if size < min(_SMALL_FILE, self._room):
                name = in_attempt(summary.attempt, file)
                files[name] = self._read_or_empty(job, name)
                self._room -= size
        return files

    def _short_manifest(self, job: str) -> Manifest | None:
        """The list of a job's files, unless that is long or there is no room left."""
        if self._room <= 0:
            return None
        manifest = self._backend.files(job)
        self._room -= _MANIFEST_ENTRY_SIZE * len(manifest)
        return manifest if len(manifest) <= _SHORT_MANIFEST else None

    def _read_or_empty(self, job: str, name: str) -> bytes:
        try:
            with self._backend.open(job, name) as file:
                return file.read()
        except FileNotFoundError:
            return b""


def _uv_platform() -> str:
    """This machine's platform as uv names it, such as `x86_64-unknown-linux-gnu`."""
    system: str = sys.platform
    if system == "linux":
        libc, _ = platform.libc_ver()
        system = "unknown-linux-gnu" if libc == "glibc" else "unknown-linux-musl"
    return f"{platform.machine()}-{system}"


def _version_numbers(text: str) -> list[int]:
    """The first three numbers in a text."""
    return [int(number) for number in re.findall(r"\d+", text)[:3]]


def _draft_of(path: str) -> str:
    """Where a file is put together. A name stands for its contents, so all senders share one."""
    folder, name = os.path.split(path)
    return f"{folder}/.{name}.part"


def _reply_to(server: RpcServer, home: Home, request: RpcRequest) -> RpcReply:
    """Carry out a call. Whatever goes wrong becomes one of farside's own errors in the reply."""
    call = request.call
    try:
        target = make_handler(home, call.handler) if call.handler else server
        method = getattr(target, call.method)
        return RpcReply(request.number, value=method(*call.args, **call.kwargs))
    except (OSError, Damaged) as problem:
        kind = DiskFull if is_full(problem) else TargetError
        error: Error = kind(f"On {platform.node()}: {problem}; check its disk and quota.")
    except Error as problem:
        error = problem
    except Exception:
        error = TargetError(f"farside failed on {platform.node()}: {traceback.format_exc()}")
    return RpcReply(request.number, error=error)


def serve(path: str) -> None:
    """Answer each request on stdin in a thread of its own, until the connection ends."""
    home = Home(path)
    server = RpcServer(home)
    lock = threading.Lock()
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # Nothing that a child prints may pass for a reply.

    def send(message: RpcReply | DebugLine) -> None:
        with lock, contextlib.suppress(OSError):
            codec.send(replies, message)

    def send_debug_line(text: str) -> None:
        send(DebugLine(text))

    def answer(request: RpcRequest) -> None:
        send(_reply_to(server, home, request))

    with gc_lock.running_from(home, gc_lock.RPC_SERVER, ROOT), contextlib.suppress(EOFError):
        while True:
            request: RpcRequest = codec.receive(sys.stdin.buffer)
            if request.wants_debug_log:
                debug_log.listen(send_debug_line)
            threading.Thread(target=answer, args=[request]).start()
