"""A forkserver's process: it imports libraries once, then forks runners, which fork jobs.

Each ends rather than fork from a state that a fresh Python would not be in. The agent then sees the
attempt's listener close, and starts another forkserver or a cold job.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from farside.node.agent.forkserver_process import CONTROL
from farside.node.agent.handover import receive_request
from farside.node.agent.libraries import Libraries
from farside.node.agent.runner_main import supervise_attempt
from farside.node.boot import debug_hooks, sitecustomize
from farside.node.function import fast_exit
from farside.node.function.fork_safety import FORK_SAFE, renew
from farside.node.isolation.cgroup import delegated_cgroup
from farside.node.isolation.process import Isolation
from farside.node.machine import pin_to_cores
from farside.node.runner import child
from farside.node.runner.launch import Launch
from farside.node.runner.processes import fork
from farside.state.home import Home

_IMPORT_TIMEOUT = 300  # Seconds, after which imports are taken to have hung.


def _be_forkserver(control: socket.socket, libraries: Libraries) -> socket.socket:
    """Import modules and fork runners, as the agent asks.

    Returns only in a new runner, with the socket on which its requests will come.
    """
    while True:
        request, handed = receive_request(control)
        if "modules" in request:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            pin_to_cores(request["cores"])
            signal.alarm(_IMPORT_TIMEOUT)
            libraries.load(request["path"], request["modules"])
            signal.alarm(0)
            continue
        runner_control = handed[0]
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the runners.
        if fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            return runner_control
        runner_control.close()


def _be_runner(control: socket.socket, libraries: Libraries, home: Home) -> tuple[Isolation, bool]:
    """Supervise one attempt after another.

    Returns only in a job's own process, with its isolation and whether it starts warm.
    """
    while True:
        request, handed = receive_request(control)
        libraries.exit_if_changed()
        isolation = supervise_attempt(home, request["job"], request["grant"], listener=handed[0])
        if isolation:
            return isolation, request["warm"]


def serve(home: Home, libraries: Libraries) -> tuple[Isolation, bool]:
    """Be a forkserver, and in its forks a runner. Returns as `_be_runner` does."""
    delegated_cgroup()  # While this is the only process of its scope.
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=CONTROL) as control:
        control.set_inheritable(False)
        runner_control = _be_forkserver(control, libraries)
    with runner_control:
        return _be_runner(runner_control, libraries, home)


def _be_warm_job(launch: Launch, first_environment: dict[str, str]) -> NoReturn:
    """Make this fork what a Python started for the job would be, and call the function."""
    from farside.node.function import call

    # What a library changed after the forkserver began, it keeps.
    os.environ.update(launch.environment.items() - first_environment.items())
    sitecustomize.freeze()
    sitecustomize.log_writes()
    sitecustomize.check_gpu()
    debug_hooks.install()
    own_folder = call.own_folder(launch.record)
    renew()
    inherited = set(sys.modules)
    gc.freeze()
    # A GPU's driver, or a module that we have not tested, gets the shutdown it was written for.
    untested = set(launch.record.spec.named_preloads) - set(FORK_SAFE)
    thorough = bool(launch.gpus or untested)
    status = call.run(launch.record, own_folder)
    fast_exit.exit_process(status, inherited, thorough=thorough)


def main() -> None:
    """Be a forkserver; in its forks, a runner; and in theirs, a job. The argument is the home."""
    gc.disable()
    home = Home(sys.argv[1])
    first_environment = dict(os.environ)
    libraries = Libraries()
    sitecustomize.emulate_cpu_count()
    if not sys.flags.no_site:  # Not a bare one: it will call functions, so begin on that now.
        with contextlib.suppress(ImportError):
            # This checks each file that a job compiles. Each job would otherwise load it.
            import hashlib  # noqa: F401

            import farside.node.function.call  # noqa: F401
    sitecustomize.freeze()  # Only one that preloads the user's own code has any to serve yet.

    isolation, is_warm = serve(home, libraries)
    if not is_warm:
        child.execute(isolation)
    libraries.set_variables()
    _be_warm_job(isolation.launch, first_environment)
