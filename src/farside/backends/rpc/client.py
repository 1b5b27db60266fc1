"""A submitter's connection to its RPC server on another machine. Any thread may call through it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import IO, Any, Protocol

from farside.backends.rpc.node import bootstrap, codec
from farside.backends.sync.node.artifacts import zipped
from farside.model.errors import Error, Unreachable
from farside.pack.runtime_bundle import runtime_bundle_files, runtime_bundle_key

_PAUSES = (0, 0.5, 2)  # Before each try at a connection that had been working.


@cache
def zipped_runtime_bundle() -> bytes:
    return zipped(runtime_bundle_files()) or b""


class Process(Protocol):
    """As much of a `Popen` with pipes."""

    stdin: Any
    stdout: Any

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...


class Transport(Protocol):
    """A way to start an RPC server."""

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def start(self, program: str, stderr: IO[bytes]) -> Process:
        """Run `python -c PROGRAM` there."""

    def diagnose(self, said: str) -> None:
        """It failed, having printed this. Returns if another try may work, and else raises."""


class Shell(Transport, Protocol):
    """A way to start any program on a machine."""

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        """The command here that runs `python -c PROGRAM WORDS` there."""

    def environment(self) -> dict[str, str]:
        """For that command."""

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        """The command here that reaches a port as seen from there, if that takes one."""


class _Connection:
    def __init__(self, shell: Transport, home: str) -> None:
        self.said = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = shell.start("import sys;exec(sys.stdin.buffer.readline())", self.said)
        self._to, self._from = self._process.stdin, self._process.stdout
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self.known: set[str] = set()  # Files that the far home is known to have.
        self.open = True
        try:
            with contextlib.suppress(BrokenPipeError):
                self._arrive(home)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._listen, name="farside-desk", daemon=True).start()

    def _arrive(self, home: str) -> None:
        mark = os.urandom(8).hex()
        code = (
            f"{inspect.getsource(bootstrap)}\narrive({home!r}, {runtime_bundle_key()!r}, {mark!r})"
        )
        self._to.write(f"exec({code!a}, {{}})\n".encode())
        self._to.flush()
        if b"lacking" in next((line for line in self._from if line.startswith(mark.encode())), b""):
            self._to.write(b"%d\n%b" % (len(zipped_runtime_bundle()), zipped_runtime_bundle()))

    def _listen(self) -> None:
        with contextlib.suppress(Exception), self._from:
            while True:
                number, value, error = codec.receive(self._from)
                reply = self._waiting.pop(number)
                reply.set_exception(error) if error else reply.set_result(value)
        self.close()
        while self._waiting:
            self._waiting.popitem()[1].set_exception(EOFError())

    def send(self, method: str, *arguments: object) -> Future[Any]:
        """The reply raises `EOFError` if the connection is gone."""
        reply, number = Future[Any](), next(self._numbers)
        self._waiting[number] = reply
        try:
            with self._lock:
                codec.send(self._to, (number, method, arguments))
        except BaseException as problem:  # Half a message would spoil all that follow.
            self.close()
            if not isinstance(problem, (OSError, ValueError)):
                raise
        if not self.open and self._waiting.pop(number, None) is not None:
            reply.set_exception(EOFError())
        return reply

    def close(self) -> None:
        self.open = False
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)  # For its last words.
        self._process.kill()
        self._process.wait()
        with self._lock, contextlib.suppress(OSError):  # Another thread may be closing it too.
            self._to.close()


class RpcClient:
    def __init__(self, shell: Transport, home: str) -> None:
        self.shell = shell
        self._home = home
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._about: dict[str, str] = {}
        self.remembered = cache(self.call)  # For answers that do not change.

    def _connect(self) -> _Connection:
        with self._lock:
            while not (self._connection and self._connection.open):
                connection = _Connection(self.shell, self._home)
                try:
                    self._about = connection.send("about").result()
                    self._connection = connection
                except EOFError:
                    with connection.said as said:
                        said.seek(0)
                        self.shell.diagnose(said.read().decode(errors="replace"))
            return self._connection

    def connect_ahead(self) -> None:
        """Begin to connect, for a call that is about to come. That call meets any failure again."""

        def connect() -> None:
            with self._lock, contextlib.suppress(Error, EOFError, OSError):
                if not (self._connection and self._connection.open):
                    connection = _Connection(self.shell, self._home)
                    self._about = connection.send("about").result()
                    self._connection = connection

        if not (self._connection and self._connection.open):
            threading.Thread(target=connect, daemon=True).start()

    @property
    def about(self) -> dict[str, str]:
        """The far side's `home`, `runtime_bundle`, `platform` and last `collection`."""
        return self._about or self.call("about")

    @property
    def known(self) -> set[str]:
        return self._connection.known if self._connection else set()

    def collected(self, collection: str) -> None:
        """The far home has been cleaned, so it may lack what it was known to have."""
        self.known.clear()
        self._about = {**self._about, "collection": collection}

    def call(self, method: str, *arguments: object, patient: bool = False) -> Any:
        """Call a method of the RPC server, over a new connection if this one breaks.

        A machine that has answered before is tried a few times, or if `patient` for ten minutes.
        """
        problem = Unreachable(f"The connection to {self.shell.name} keeps breaking.")
        for pause in (*_PAUSES, *[2] * 300 * patient):
            if pause:
                time.sleep(pause)
            try:
                return self._connect().send(method, *arguments).result()
            except EOFError:
                continue
            except Unreachable as unreachable:
                problem = unreachable
                if not self._about:
                    break
        raise problem

    def tell(self, method: str, *arguments: object) -> None:
        """For what needs no answer, and no new connection."""
        if self._connection and self._connection.open:
            self._connection.send(method, *arguments)


@cache
def _session(way: Transport, home: str, pid: int) -> RpcClient:
    return RpcClient(way, home)


def rpc_client_at(way: Transport, home: str) -> RpcClient:
    """This process's own."""
    return _session(way, home, os.getpid())
