"""The agent's first moments. They import almost nothing, so that the first job's interpreter,
which the starter may describe, loads beside the agent and not after it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys

CONTROL = 3  # The descriptor on which an interpreter takes its orders.


class Spawned:
    """An interpreter's process, with our ends of its control socket and of its output."""

    def __init__(self, command: list[str], environment: dict[str, str] | None) -> None:
        self.made_from = command, environment
        # Ours is the lower number, so theirs cannot be CONTROL already.
        self.control, theirs = (end.detach() for end in _socket.socketpair())
        # A pipe, as a job's streams are: Python asks only once whether they can seek.
        self.output, printed = os.pipe()
        actions = [
            (os.POSIX_SPAWN_DUP2, *pair) for pair in ((printed, 1), (printed, 2), (theirs, CONTROL))
        ]
        try:
            given = os.environ if environment is None else environment
            self.pid = os.posix_spawnp(command[0], command, given, file_actions=actions)
        except OSError as problem:  # It looks like any other interpreter that ends at once.
            self.pid = 0
            os.write(printed, f"{problem}\n".encode())
        os.close(theirs)
        os.close(printed)

    def ended(self) -> bool:
        if self.pid and os.waitpid(self.pid, os.WNOHANG)[0]:
            self.pid = 0
        return not self.pid


def main() -> None:
    gc.disable()
    home = sys.argv[-1]
    listener, hint, *locks = map(int, sys.argv[1:-1])
    for descriptor in (listener, hint, *locks):
        os.set_inheritable(descriptor, False)
    # Jobs inherit from here, and must not find signals as the agent's starter had them.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for number in _signal.valid_signals() - {_signal.SIGPIPE, _signal.SIGXFSZ}:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    os.umask(0o077)
    with open(hint, "rb") as file:
        wanted = file.read()
    first = Spawned(*marshal.loads(wanted)) if wanted else None

    from farside.agent.server import serve

    gc.enable()
    serve(home, listener, first)
