"""Runs a program in a pod, over the WebSocket of Kubernetes' `exec`."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import IO, Any, NamedTuple

from farside.backends.kubernetes.api import Api, Json, api_at
from farside.backends.kubernetes.node.contract import JOB_CONTAINER
from farside.model.debug_log import debug
from farside.model.errors import Error, TargetError, Unreachable
from farside.model.status import EXIT_REFUSED
from farside.model.wrong_clock import clock_outage

# The first byte of a message names its channel.
_STDIN = 0
_STDERR = 2
_STATUS = 3
_RESIZE = 4
_CLOSE = 255

_PROTOCOLS = "v5.channel.k8s.io,v4.channel.k8s.io"
_READ_SIZE = 2**18

# In seconds.
_PING_INTERVAL = 20.0
_LONGEST_SILENCE = 3 * _PING_INTERVAL
_RESIZE_INTERVAL = 1  # Between looks at a terminal's size.


def _connect(
    api: Api, pod: str, command: Sequence[str], *, terminal: bool, container: str = JOB_CONTAINER
) -> Any:
    """Start a command in a pod, and return the WebSocket to it."""
    import websocket
    from kubernetes.stream import ws_client

    path = f"pods/{pod}/exec"
    streams = {"stdin": True, "stdout": True}
    streams["tty" if terminal else "stderr"] = True
    http_url = api.url(path, container=container, command=command, **streams)
    url = "ws" + http_url.removeprefix("http")

    log_in_again = False
    has_awaited_roles = False
    while True:
        debug(f"{api.name}: GET {path}")
        try:
            headers = api.login.auth_headers(log_in_again=log_in_again)
            headers["sec-websocket-protocol"] = _PROTOCOLS
            connection = ws_client.create_websocket(api.login.configuration, url, headers)
            connection.settimeout(_LONGEST_SILENCE)
            return connection
        except websocket.WebSocketBadStatusException as error:
            if error.status_code == HTTPStatus.UNAUTHORIZED and not log_in_again:
                log_in_again = True
                continue
            if not has_awaited_roles and api.may_lack_roles(error.status_code):
                api.await_roles()
                has_awaited_roles = True
                continue
            if error.status_code == HTTPStatus.UNAUTHORIZED:
                date = (error.resp_headers or {}).get("date")
                if outage := clock_outage(api.name, "", date):
                    raise outage from None
            if error.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                message = (error.resp_body or b"").decode(errors="replace").replace("\\", "")
                raise api.refusal(error.status_code, message) from None
            raise TargetError(f"The pod {pod} cannot be entered; it may have ended.") from None
        except (websocket.WebSocketException, OSError) as error:
            if outage := clock_outage(api.name, str(error)):
                raise outage from error
            raise Unreachable(f"The cluster {api.name} cannot be reached: {error}.") from error


class _StreamRelay:
    """Carries bytes both ways between a WebSocket and three file descriptors.

    It does so in one thread, since TLS allows no more.
    """

    def __init__(
        self, connection: Any, *, stdin: int, stdout: int, stderr: int, terminal: bool = False
    ) -> None:
        self._connection = connection
        self._stdin = stdin
        self._stdout = stdout
        self._stderr = stderr
        self._is_terminal = terminal
        self._is_stdin_open = True
        self._terminal_size: os.terminal_size | None = None  # As it was last sent.

    def run(self) -> int:
        """Relay until the program ends or the connection does. Returns the exit status."""
        import websocket

        connection = self._connection
        last_activity = time.monotonic()
        broken = (websocket.WebSocketException, OSError)
        with contextlib.suppress(*broken), contextlib.closing(connection.sock):
            while time.monotonic() < last_activity + _LONGEST_SILENCE:
                if self._is_terminal:
                    self._send_any_new_size()
                ready = self._wait_for_input()
                if not ready:
                    connection.ping()
                if self._stdin in ready:
                    data = os.read(self._stdin, _READ_SIZE)
                    last_activity = time.monotonic()
                    self._send_stdin(data)
                if connection.sock in ready:
                    opcode, message = connection.recv_data(control_frame=True)
                    last_activity = time.monotonic()
                    if opcode == websocket.ABNF.OPCODE_CLOSE:
                        break
                    if opcode != websocket.ABNF.OPCODE_BINARY or len(message) <= 1:
                        continue
                    if message[0] == _STATUS:
                        return self._exit_status(json.loads(message[1:]))
                    self._write_output(message)
        return EXIT_REFUSED

    def _wait_for_input(self) -> list[Any]:
        """Those of stdin and the socket that can be read. Empty after a while with neither."""
        sock = self._connection.sock
        if hasattr(sock, "pending") and sock.pending():  # `select` cannot see what TLS has read.
            return [sock]
        sources = [self._stdin, sock] if self._is_stdin_open else [sock]
        timeout = _RESIZE_INTERVAL if self._is_terminal else _PING_INTERVAL
        ready, _, _ = select.select(sources, [], [], timeout)
        return ready

    def _send_any_new_size(self) -> None:
        size = os.get_terminal_size()
        if size != self._terminal_size:
            self._terminal_size = size
            message = json.dumps({"Width": size.columns, "Height": size.lines})
            self._connection.send_binary(bytes([_RESIZE]) + message.encode())

    def _send_stdin(self, data: bytes) -> None:
        if data:
            self._connection.send_binary(bytes([_STDIN]) + data)
        else:
            self._connection.send_binary(bytes([_CLOSE, _STDIN]))
            self._is_stdin_open = False

    def _write_output(self, message: bytes) -> None:
        descriptor = self._stderr if message[0] == _STDERR else self._stdout
        unwritten = memoryview(message)[1:]
        while unwritten:
            written = os.write(descriptor, unwritten)
            unwritten = unwritten[written:]

    def _exit_status(self, status: Json) -> int:
        """The exit status in the server's last message. A failure with none goes to stderr."""
        for cause in status.get("details", {}).get("causes", ()):
            if cause.get("reason") == "ExitCode":
                return int(cause["message"])
        if status.get("status") == "Success":
            return 0
        os.write(self._stderr, f"{status.get('message')}\n".encode())
        return EXIT_REFUSED


class _PodProcess:
    """A program in a pod, with as much of the interface of `Popen` as an RPC client needs."""

    def __init__(self, connection: Any, stderr: IO[bytes]) -> None:
        self._connection = connection
        self._socket = connection.sock  # The connection forgets it once the server hangs up.
        self._exit_status = EXIT_REFUSED
        self._caller_end, self._relay_end = socket.socketpair()
        self.stdin = self._caller_end.makefile("wb")
        self.stdout = self._caller_end.makefile("rb")
        self._thread = threading.Thread(target=self._relay, args=[stderr], daemon=True)
        self._thread.start()

    def _relay(self, stderr: IO[bytes]) -> None:
        with self._relay_end as end:
            relay = _StreamRelay(
                self._connection, stdin=end.fileno(), stdout=end.fileno(), stderr=stderr.fileno()
            )
            self._exit_status = relay.run()

    def wait(self, timeout: float | None = None) -> int:
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise subprocess.TimeoutExpired("exec", timeout or 0)
        return self._exit_status

    def kill(self) -> None:
        for sock in (self._caller_end, self._socket):
            # Below TLS, whose state belongs to the relay's thread.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        self._caller_end.close()


class PodPython(NamedTuple):
    """The name of a pod, the command for its Python, and the container in which to run that."""

    pod: str
    python: str
    container: str = JOB_CONTAINER


@dataclass(frozen=True)
class ExecTransport:
    """Starts an RPC server in a pod. `find_pod` is asked which, at each try."""

    name: str
    api: Api
    find_pod: Callable[[], PodPython] = field(compare=False)

    def start(self, program: str, stderr: IO[bytes]) -> _PodProcess:
        pod, python, container = self.find_pod()
        command = [python, "-Ic", program]
        connection = _connect(self.api, pod, command, terminal=False, container=container)
        return _PodProcess(connection, stderr)

    def diagnose(self, stderr: str) -> None:
        cause = stderr.strip().rpartition("\n")[2] or "it may have ended"
        raise TargetError(f"farside could not start its helper in {self.name}: {cause}.")


def command_for(api: Api, pod: str, command: Sequence[str], *, terminal: bool) -> list[str]:
    """A command of this machine whose streams are those of a program in a pod. It runs `main`."""
    from farside.node.runner.launch import python_command

    arguments = [api.kubeconfig, f"{api.context}/{api.namespace}", pod, command, terminal]
    return python_command([sys.executable], __name__, json.dumps(arguments))


def main() -> None:
    import termios
    import tty

    kubeconfig, place, pod, command, terminal = json.loads(sys.argv[1])
    try:
        connection = _connect(api_at(kubeconfig, place), pod, command, terminal=terminal)
    except Error as problem:
        print(f"farside: {problem}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
    relay = _StreamRelay(connection, stdin=0, stdout=1, stderr=2, terminal=terminal)
    if not terminal:
        sys.exit(relay.run())
    terminal_settings = termios.tcgetattr(0)
    try:
        tty.setraw(0)
        exit_status = relay.run()
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, terminal_settings)
    sys.exit(exit_status)
