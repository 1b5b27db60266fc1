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
from typing import IO, Any

from farside.backends.kubernetes.api import Api, api_at
from farside.model.errors import Error, TargetError, Unreachable
from farside.model.status import EXIT_REFUSED

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_QUIET = 20.0  # Seconds before a ping, and again before its answer is given up on.


def _connect(api: Api, pod: str, words: Sequence[str], terminal: bool) -> Any:
    import websocket
    from kubernetes.stream import ws_client

    streams = {"stdin": True, "stdout": True, "tty" if terminal else "stderr": True}
    url = api.url(f"pods/{pod}/exec", container="job", command=words, **streams)
    protocols = {"sec-websocket-protocol": "v5.channel.k8s.io,v4.channel.k8s.io"}
    for anew in (False, True):
        try:
            headers = {**api.headers(anew=anew), **protocols}
            link = ws_client.create_websocket(api.configuration, f"ws{url[4:]}", headers)
            link.settimeout(3 * _QUIET)
            return link
        except websocket.WebSocketBadStatusException as error:
            said = (error.resp_body or b"").decode(errors="replace").replace("\\", "")
            if error.status_code == 403 or (error.status_code == 401 and anew):
                raise api.refusal(error.status_code, said) from None
            if error.status_code != 401:
                raise TargetError(f"The pod {pod} cannot be entered; it may have ended.") from None
        except (websocket.WebSocketException, OSError) as error:
            raise Unreachable(f"The cluster {api.name} cannot be reached: {error}.") from error
    raise AssertionError


def _pump(link: Any, source: int, sinks: tuple[int, int], size: Callable[[], object]) -> int:
    """Carry bytes both ways, in one thread since TLS allows no more. Returns the exit status."""
    import websocket

    sources, heard, shown = [source, link.sock], time.monotonic(), None
    with contextlib.suppress(websocket.WebSocketException, OSError), contextlib.closing(link.sock):
        while time.monotonic() < heard + 3 * _QUIET:
            if (now := size()) != shown:
                link.send_binary(bytes([_RESIZE]) + json.dumps(shown := now).encode())
            pending = getattr(link.sock, "pending", int)()
            ready = (
                [link.sock] if pending else select.select(sources, [], [], 1 if now else _QUIET)[0]
            )
            if not ready:
                link.ping()
            if source in ready:
                data, heard = os.read(source, 2**18), time.monotonic()
                link.send_binary(bytes([_STDIN]) + data if data else bytes([_CLOSE, _STDIN]))
                sources = sources if data else [link.sock]
            if link.sock in ready:
                kind, data = link.recv_data(control_frame=True)
                heard = time.monotonic()
                if kind == websocket.ABNF.OPCODE_CLOSE:
                    break
                if kind == websocket.ABNF.OPCODE_BINARY and len(data) > 1:
                    if data[0] == _STATUS:
                        return _exit_status(json.loads(data[1:]), sinks[1])
                    rest = memoryview(data)[1:]
                    while rest:
                        rest = rest[os.write(sinks[data[0] == _STDERR], rest) :]
    return EXIT_REFUSED


def _exit_status(status: dict[str, Any], stderr: int) -> int:
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status.get("status") == "Success":
        return 0
    os.write(stderr, f"{status.get('message')}\n".encode())
    return EXIT_REFUSED


class _Process:
    def __init__(self, link: Any, stderr: IO[bytes]) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._link, self._status = link, EXIT_REFUSED
        self.stdin, self.stdout = self._ours.makefile("wb"), self._ours.makefile("rb")
        self._thread = threading.Thread(target=self._run, args=[stderr], daemon=True)
        self._thread.start()

    def _run(self, stderr: IO[bytes]) -> None:
        with self._theirs as end:
            self._status = _pump(self._link, end.fileno(), (end.fileno(), stderr.fileno()), _none)

    def wait(self, timeout: float | None = None) -> int:
        self._thread.join(timeout)
        if self._thread.is_alive():
            raise subprocess.TimeoutExpired("exec", timeout or 0)
        return self._status

    def kill(self) -> None:
        for each in (self._ours, self._link.sock):
            with contextlib.suppress(OSError, AttributeError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self._ours.close()


def _none() -> None:
    return None


@dataclass(frozen=True)
class ExecTransport:
    """Starts an RPC server in a pod. `find` gives the pod's name and its Python, at each try."""

    name: str
    api: Api
    find: Callable[[], tuple[str, str]] = field(compare=False)

    def start(self, program: str, stderr: IO[bytes]) -> _Process:
        pod, python = self.find()
        return _Process(_connect(self.api, pod, [python, "-Ic", program], False), stderr)

    def diagnose(self, said: str) -> None:
        last = said.strip().rpartition("\n")[2] or "it may have ended"
        raise TargetError(f"farside could not start its helper in {self.name}: {last}.")


def command_for(api: Api, pod: str, words: Sequence[str], *, terminal: bool) -> list[str]:
    """A command of this machine whose streams are those of a program in a pod."""
    from farside.node.runner.launch import python_command

    order = [api.kubeconfig, f"{api.context}/{api.namespace}", pod, words, terminal]
    return python_command([sys.executable], __name__, json.dumps(order))


def main() -> None:
    import termios
    import tty

    kubeconfig, place, pod, words, terminal = json.loads(sys.argv[1])
    try:
        link = _connect(api_at(kubeconfig, place), pod, words, terminal)
    except Error as problem:
        print(f"farside: {problem}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
    if not terminal:
        sys.exit(_pump(link, 0, (1, 2), _none))
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0)
        status = _pump(
            link, 0, (1, 2), lambda: dict(zip(("Width", "Height"), os.get_terminal_size()))
        )
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
    sys.exit(status)
