import os
import signal
from dataclasses import dataclass

import pytest
from support import agent_pid, processes_of, reaches

import farside


@dataclass
class Target:
    """What the suite needs to know of a target, beyond its name."""

    options: dict
    cpus: float  # All that it can run at once.
    cut_off: object  # Kills whatever stands between a client and its jobs.
    running: object  # Lists all that farside has running there.

    def task(self, function, **options):
        return farside.task(function, **self.options, **options)

    def command(self, words, **options):
        return farside.command(words, **self.options, **options)

    def fill(self):
        """Occupy it, so that later jobs wait until the returned one is cancelled."""
        return reaches(self.command(["sleep", "100"], cpus=self.cpus).submit(), "running")


def local(home, options):
    return Target(
        options, 2, lambda: os.kill(agent_pid(), signal.SIGKILL), lambda: processes_of(home)
    )


TARGETS = {"local": local}


@pytest.fixture(params=["warm", "cold"])
def target(request, home):
    name = request.config.getoption("--target")
    return TARGETS[name](home, {"on": name, "preload": request.param == "warm"})
