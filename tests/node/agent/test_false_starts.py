"""When a job is given up because its runners keep dying before they claim it."""

from types import SimpleNamespace

from farside.node.agent.launcher import Launcher
from farside.state.home import Home


def ending_after(false_starts, last_output):
    forkserver = SimpleNamespace(last_output=last_output)
    job = SimpleNamespace(false_starts=false_starts, forkserver=forkserver)
    return Launcher(Home("/home"), forkservers=None).hopeless(job)


def test_a_job_outlasts_forkservers_that_are_killed_but_not_for_ever():
    assert ending_after(10, b"") is None
    assert ending_after(21, b"").reason == "setup"


def test_a_forkserver_that_says_why_it_fails_ends_the_job_at_the_third_time():
    assert ending_after(2, b"ImportError: broken\n") is None
    assert "ImportError: broken" in ending_after(3, b"ImportError: broken\n").message
