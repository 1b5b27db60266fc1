"""The start of the agent's process.

It imports almost nothing, so that the first job's forkserver, which the agent's starter may
describe, loads beside the agent and not after it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import marshal
import os
import sys

from farside.node.agent.forkserver_process import ForkserverProcess


def _reset_signals() -> None:
    """Unblock all signals, and stop ignoring any but the two that Python itself ignores.

    Jobs inherit from here, and must not find signals as the agent's starter had them.
    """
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for number in _signal.valid_signals() - {_signal.SIGPIPE, _signal.SIGXFSZ}:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)


def _start_first_forkserver(hint: int) -> ForkserverProcess | None:
    """Start the forkserver that the agent's starter describes on this descriptor, if any."""
    with open(hint, "rb") as file:
        description = file.read()
    if not description:
        return None
    command, environment = marshal.loads(description)
    return ForkserverProcess(command, environment)


def main() -> None:
    """Become the agent. The arguments are the descriptors that it is handed, and then its home."""
    gc.disable()
    home = sys.argv[-1]
    listener, hint, *locks = map(int, sys.argv[1:-1])
    for descriptor in (listener, hint, *locks):
        os.set_inheritable(descriptor, False)
    _reset_signals()
    os.umask(0o077)
    first_forkserver = _start_first_forkserver(hint)

    from farside.node.agent.server import serve

    gc.freeze()  # What the imports have made is kept, so no collection need look at it.
    gc.enable()
    serve(home, listener, first_forkserver)
