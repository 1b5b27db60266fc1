"""The line of progress never says what a later note, or the job's own output, has outdated."""

from types import SimpleNamespace

import pytest

import farside
from farside.client import console
from farside.client.attach import show_news
from farside.client.handle import Tail
from farside.model.status import State, Status
from farside.node.agent import staging_pool
from farside.state.log_frames import NOTE

BUILDING = "Building its environment."
INSTALLED = "Installed 1 package in 2s."


def test_a_note_ends_the_progress_of_a_step_of_set_up(monkeypatch):
    monkeypatch.setattr(staging_pool, "_add_to_log", lambda job, sentence: None)
    setup = staging_pool._SharedSetup("key")
    setup.jobs["id"] = object()
    setup.take_message({"progress": BUILDING})
    setup.take_message({"note": INSTALLED})
    assert setup.progress == "Setting up."


def test_a_report_that_comes_with_a_note_is_shown_only_if_it_lasts(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    relay = console.Relay()

    clock.now = 60
    relay.write([(NOTE, INSTALLED.encode())])
    relay.progress(BUILDING)
    assert capsys.readouterr().err == f"farside: {INSTALLED}\n"

    clock.now = 61
    relay.progress("Waiting for a GPU.")
    assert capsys.readouterr().err == "farside: Waiting for a GPU.\n"


@pytest.mark.parametrize(
    ("printed", "queued_attempt", "said"),
    [
        ("half a li", 1, ""),
        ("", 1, "farside: In the queue.\n"),
        ("the first attempt", 2, "farside: In the queue.\n"),
    ],
)
def test_an_attempt_that_has_printed_is_not_said_to_wait(
    home, monkeypatch, capsys, printed, queued_attempt, said
):
    monkeypatch.setattr(console, "_PROGRESS_DELAY", 0)
    job = farside.command(["printf", printed]).submit()
    job.wait()
    capsys.readouterr()
    status = Status(State.QUEUED, message="In the queue.", attempt=queued_attempt)
    show_news(status, Tail(job._handle), console.Relay())
    assert capsys.readouterr() == (printed, said)
