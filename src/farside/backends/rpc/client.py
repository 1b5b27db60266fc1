"""A submitter's connection to its RPC server on another machine. Any thread may call through it."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import itertools
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import IO, Any, Protocol, TypeVar, cast

from farside.backends.rpc.compression import RequestEncoder
from farside.backends.rpc.node import bootstrap, codec
from farside.backends.rpc.node.codec import DebugLine, HandlerSpec, RpcCall
from farside.backends.rpc.node.server import About, RpcServer
from farside.backends.sync.node.artifacts import zipped
from farside.model import debug_log
from farside.model.backoff import backoff
from farside.model.debug_log import debug
from farside.model.errors import Error, TargetError, Unreachable
from farside.pack.runtime_bundle import runtime_bundle_files, runtime_bundle_key

T = TypeVar("T")

_TRIES = 3  # At a connection that had been working.
_PATIENCE = 600.0  # Seconds for which a patient call goes on trying.


@cache
def zipped_runtime_bundle() -> bytes:
    return zipped(runtime_bundle_files()) or b""


class PipedProcess(Protocol):
    """As much of a `Popen` with pipes as a connection needs."""

    stdin: Any
    stdout: Any

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...


class Transport(Protocol):
    """A way to start an RPC server."""

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def start(self, program: str, stderr: IO[bytes]) -> PipedProcess:
        """Run `python -c PROGRAM` there."""

    def diagnose(self, stderr: str) -> None:
        """Explain a start that failed, from its stderr. Returns only if another try may work."""


class Shell(Transport, Protocol):
    """A way to start any program on a machine."""

    def python(self, program: str, *words: str, terminal: bool = False) -> Sequence[str]:
        """The command here that runs `python -c PROGRAM WORDS` there."""

    def environment(self) -> dict[str, str]:
        """The variables for that command."""

    def tunnel(self, address: str, port: str) -> Sequence[str] | None:
        """The command here that reaches a port as seen from there, if that takes one."""


class _AwaitedProcesses:
    """The transports for whose answer a thread is waiting. None of them outlives this process.

    One whose machine is silent would not notice that its pipes have closed.
    """

    def __init__(self) -> None:
        self._kills: list[tuple[int, Callable[[], None]]] = []  # Each with its parent's id.
        self._is_exiting = False

    @contextlib.contextmanager
    def killing_at_exit(self, kill: Callable[[], None]) -> Iterator[None]:
        entry = (os.getpid(), kill)
        self._kills.append(entry)
        try:
            yield
        finally:
            self._kills.remove(entry)

    def check_not_exiting(self) -> None:
        """Keep a thread whose transport was killed from starting another."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self._is_exiting and not is_main_thread:
            raise TargetError("This process is exiting.")

    def kill_all(self) -> None:
        for parent, kill in list(self._kills):
            if parent == os.getpid():
                self._is_exiting = True
                kill()


_awaited = _AwaitedProcesses()
atexit.register(_awaited.kill_all)


class _Connection:
    """One process of the transport, with the calls that await their replies.

    `meanwhile` is called while the server starts.
    """

    def __init__(
        self, transport: Transport, home: str, meanwhile: Callable[[], None] | None = None
    ) -> None:
        _awaited.check_not_exiting()
        debug(f"connecting to {transport.name}")
        self.stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.known: set[str] = set()  # Files that the far home is known to have.
        self.is_open = True
        self._name = transport.name
        self._process = transport.start("import sys;exec(sys.stdin.buffer.readline())", self.stderr)
        self._requests = self._process.stdin
        self._replies = self._process.stdout
        self._lock = threading.Lock()
        self._encoder = RequestEncoder()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        try:
            with contextlib.suppress(ConnectionError):  # The first call finds that it has ended.
                self._bootstrap(home, meanwhile)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._listen, name="farside-rpc", daemon=True).start()

    def _bootstrap(self, home: str, meanwhile: Callable[[], None] | None) -> None:
        """Start the server, and send the runtime bundle if that machine lacks it."""
        mark = os.urandom(8).hex()
        with _awaited.killing_at_exit(self._kill_with_proxies):  # The key takes a while too.
            key = runtime_bundle_key()
            code = f"{inspect.getsource(bootstrap)}\narrive({home!r}, {key!r}, {mark!r})"
            self._requests.write(f"exec({code!a}, {{}})\n".encode())
            self._requests.flush()
            if meanwhile:
                meanwhile()
            greeting = next((line for line in self._replies if line.startswith(mark.encode())), b"")
        if b"lacking" in greeting:
            debug(f"sending the runtime bundle to {self._name}")
            bundle = zipped_runtime_bundle()
            self._requests.write(b"%d\n%b" % (len(bundle), bundle))

    def _kill_with_proxies(self) -> None:
        """Kill a transport that has not got through, and any that it started to reach a gateway."""
        if isinstance(self._process, subprocess.Popen):  # It leads a session of its own.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _listen(self) -> None:
        try:
            with self._replies:
                while True:
                    self._take(codec.receive(self._replies))
        except Exception as problem:
            debug(f"the connection to {self._name} has ended: {problem!r}")
        self.close()
        while self._waiting:
            _, reply = self._waiting.popitem()
            reply.set_exception(EOFError())

    def _take(self, message: codec.RpcReply | DebugLine) -> None:
        if isinstance(message, DebugLine):
            debug(f"{self._name}: {message.text}")
        elif message.error:
            self._waiting.pop(message.number).set_exception(message.error)
        else:
            self._waiting.pop(message.number).set_result(message.value)

    def send(self, call: RpcCall) -> Future[Any]:
        """The reply raises `EOFError` if the connection is gone."""
        debug(f"asking {self._name}: {call.method}")
        reply: Future[Any] = Future()
        number = next(self._numbers)
        self._waiting[number] = reply
        try:
            request = codec.RpcRequest(number, call, debug_log.is_on())
            encoded = self._encoder.encode(request, reply)
            with self._lock:
                codec.write(self._requests, encoded)
        except BaseException as problem:  # Half a message would spoil all that follow.
            self.close()
            if not isinstance(problem, (OSError, ValueError)):
                raise
        if not self.is_open and self._waiting.pop(number, None) is not None:
            reply.set_exception(EOFError())
        return reply

    def ask(self, call: RpcCall) -> Any:
        """Send a call, and wait for its reply."""
        with _awaited.killing_at_exit(self._process.kill):
            return self.send(call).result()

    def close(self) -> None:
        self.is_open = False
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)  # For its last words.
        self._process.kill()
        self._process.wait()
        with self._lock, contextlib.suppress(OSError):  # Another thread may be closing it too.
            self._requests.close()


class _Stub:
    """Stands for an object on the far side. Cast to that object's class, mypy checks its calls."""

    def __init__(
        self, send: Callable[[RpcCall], object], handler: HandlerSpec | None = None
    ) -> None:
        self._send = send
        self._handler = handler

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *args, **kwargs: self._send(RpcCall(self._handler, method, args, kwargs))


class RpcClient:
    """Calls the RPC server, over a new connection if this one breaks.

    A machine that has answered before is tried a few times, or if `patient` for ten minutes.
    """

    def __init__(self, shell: Transport, home: str) -> None:
        self.shell = shell
        self._home = home
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._about: About | None = None
        # These answers do not change.
        self.has_python = cache(self.server().has_python)
        self.find_uv = cache(self.server().find_uv)

    def server(self, *, patient: bool = False) -> RpcServer:
        return cast(RpcServer, _Stub(partial(self._call, patient=patient)))

    def server_if_connected(self) -> RpcServer:
        """For calls that need no answer, and no new connection."""
        return cast(RpcServer, _Stub(self._call_if_connected))

    def handler(
        self, cls: type[T], settings: Mapping[str, object] = {}, *, patient: bool = False
    ) -> T:
        """An object that the server makes afresh for each call, such as a backend there."""
        return cast(T, _Stub(partial(self._call, patient=patient), HandlerSpec.of(cls, settings)))

    @property
    def about(self) -> About:
        return self._about or self.server().about()

    @property
    def known(self) -> set[str]:
        """The files that the far home is known to have."""
        return self._connection.known if self._connection else set()

    def collected(self, collection: str) -> None:
        """Note that the far home has been cleaned, and so may lack what it was known to have."""
        self.known.clear()
        self._about = self.about._replace(collection=collection)

    def connect(self, meanwhile: Callable[[], None]) -> None:
        """Make the first connection, and call `meanwhile` while the server starts.

        It does neither for a machine that has answered before.
        """
        if not self._about:
            self._connect(meanwhile)

    def connect_ahead(self) -> None:
        """Begin to connect, for a call that is about to come. That call meets any failure again."""

        def connect() -> None:
            with self._lock, contextlib.suppress(Error, EOFError, OSError):
                if not self._open_connection():
                    self._greet(_Connection(self.shell, self._home))

        if not self._open_connection():
            threading.Thread(target=connect, daemon=True).start()

    def _open_connection(self) -> _Connection | None:
        connection = self._connection
        return connection if connection and connection.is_open else None

    def _greet(self, connection: _Connection) -> None:
        self._about = connection.ask(RpcCall(None, "about", (), {}))
        self._connection = connection

    def _connect(self, meanwhile: Callable[[], None] | None = None) -> _Connection:
        with self._lock:
            while not (connection := self._open_connection()):
                new = _Connection(self.shell, self._home, meanwhile)
                try:
                    self._greet(new)
                except EOFError:
                    with new.stderr as stderr:
                        stderr.seek(0)
                        self.shell.diagnose(stderr.read().decode(errors="replace"))
            return connection

    def _call(self, call: RpcCall, *, patient: bool) -> object:
        problem = Unreachable(f"The connection to {self.shell.name} keeps breaking.")
        tries = backoff(first=1, longest=2, deadline=_PATIENCE)
        if not patient:
            tries = itertools.islice(tries, _TRIES)
        for _ in tries:
            try:
                return self._connect().ask(call)
            except EOFError:
                continue
            except Unreachable as unreachable:
                problem = unreachable
                if not self._about:  # It has never answered.
                    break
        raise problem

    def _call_if_connected(self, call: RpcCall) -> None:
        if connection := self._open_connection():
            connection.send(call)


@cache
def _client_of_process(transport: Transport, home: str, pid: int) -> RpcClient:
    return RpcClient(transport, home)


def rpc_client_at(transport: Transport, home: str) -> RpcClient:
    """This process's client for a home on another machine."""
    return _client_of_process(transport, home, os.getpid())
