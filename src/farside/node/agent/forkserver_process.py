"""Starts a forkserver's process. It imports almost nothing, since the agent does that first."""

from __future__ import annotations

import _socket
import os

CONTROL = 3  # The descriptor on which a forkserver takes its orders.


class Spawned:
    """A forkserver's process, with our ends of its control socket and of its output."""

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
        except OSError as problem:  # It looks like any other forkserver that ends at once.
            self.pid = 0
            os.write(printed, f"{problem}\n".encode())
        os.close(theirs)
        os.close(printed)

    def ended(self) -> bool:
        if self.pid and os.waitpid(self.pid, os.WNOHANG)[0]:
            self.pid = 0
        return not self.pid
