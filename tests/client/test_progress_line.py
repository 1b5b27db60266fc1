"""The line of progress never says what a later note has outdated."""

from types import SimpleNamespace

from farside.client import console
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
