"""A server that every attempt connects to. It knows what really ran, without asking farside."""

import contextlib
import json
import random
import select
import socket
import socketserver
import threading
from dataclasses import dataclass, field

# The share of a run's time for which it is held at each of these, in each of its two saves.
HOLDS = {"half saved": 0.15, "saved": 0.35}


@dataclass(eq=False)
class Run:
    """One rank of one attempt, by its own word."""

    token: str
    attempt: int
    rank: int
    found: dict  # The text of each file of a save, as it was at the start.
    given: str  # The digest of its argument.
    begun: list[str] = field(default_factory=list)  # The names of the saves that it began.
    saved: list[str] = field(default_factory=list)  # Those that it is known to have completed.
    finished: bool = False
    overlapped: bool = False  # Whether another attempt of its job was running when it began.

    @property
    def ended_in_a_save(self):
        return self.begun != self.saved


class Witness(socketserver.ThreadingTCPServer):
    """It holds each run for up to `longest` seconds in all."""

    daemon_threads = True

    def __init__(self, ip, longest):
        super().__init__((ip, 0), _Visit)
        self.address = f"{ip}:{self.server_address[1]}"
        self.longest = longest
        self.runs = []
        self.running = {}  # The connection of each run that has not ended.
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def runs_of(self, token):
        """In the order in which they began."""
        return [run for run in self.runs if run.token == token]

    def begin(self, run, connection):
        with self.lock:
            for other, its_connection in self.running.items():
                is_another_attempt = other.token == run.token and other.attempt != run.attempt
                if is_another_attempt and not _has_closed(its_connection):
                    run.overlapped = True
            self.runs.append(run)
            self.running[run] = connection

    def hold(self, run, event, connection):
        """Keep a run waiting for a while, unless it ends meanwhile."""
        whole = self.longest * random.Random(f"{run.token} {run.attempt}").random()
        select.select([connection], [], [], whole * HOLDS.get(event, 0))

    def end(self, run):
        with self.lock:
            del self.running[run]


def _has_closed(connection):
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True


class _Visit(socketserver.StreamRequestHandler):
    def handle(self):
        self._notice_a_machine_that_vanishes()
        first = self._next_message()
        if not first:
            return
        del first["event"]
        run = Run(**first)
        self.server.begin(run, self.request)
        try:
            with contextlib.suppress(OSError):
                self._follow(run)
        finally:
            self.server.end(run)

    def _follow(self, run):
        self.request.sendall(b"!")
        while message := self._next_message():
            event = message["event"]
            if event == "saving":
                run.begun.append(message["save"])
            elif event == "saved":
                run.saved.append(message["save"])
            elif event == "finished":
                run.finished = True
            self.server.hold(run, event, self.request)
            self.request.sendall(b"!")

    def _next_message(self):
        line = self.rfile.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def _notice_a_machine_that_vanishes(self):
        self.request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)
