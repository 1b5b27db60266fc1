"""What the client knows of an ending comes from the event's facts, and not from its message."""

from dataclasses import replace

import pytest

import farside
from farside.model import endings
from farside.state.job_folder import RUNNER_EVENTS, JobFolder, in_attempt


@pytest.fixture
def folder(tmp_path):
    """That of a job whose runner has recorded every fact."""
    folder = JobFolder(str(tmp_path))
    folder.make(in_attempt(1))
    facts = {"missing": ["a.csv"], "log_cut": True, "failed_rank": "Rank 2"}
    folder.end(RUNNER_EVENTS, endings.exited(1), None, **facts)
    return folder


def facts_in(folder):
    progress = folder.progress()
    return progress.missing, progress.is_log_cut, progress.failed_rank


def test_an_amended_ending_keeps_its_facts(folder):
    for message in ("One.", "Two.", "Three."):
        folder.amend(1, lambda status, message=message: replace(status, message=message))
    assert folder.progress().ended.message == "Three."
    assert facts_in(folder) == (["a.csv"], True, "Rank 2")


def test_an_ending_that_is_recorded_again_keeps_the_facts_that_it_is_not_given(folder):
    folder.end(RUNNER_EVENTS, endings.preempted(), None, missing=["b.csv"])
    assert folder.progress().ended.reason == "preempted"
    assert facts_in(folder) == (["b.csv"], True, "Rank 2")


@pytest.mark.parametrize("processes", [None, 2])
def test_a_log_past_its_limit_is_cut(home, processes):
    script = "yes $(printf %0999d 0) | head -c 5000000"
    job = farside.command(script, max_log_size="1M", processes=processes).submit()
    job.wait()
    assert job._handle.is_log_cut


def test_a_log_is_not_cut_for_what_an_exception_says(home):
    def fail():
        raise ValueError("Its log was cut short")

    job = farside.task(fail).submit()
    assert "Its log was cut short" in job.wait().message
    assert not job._handle.is_log_cut


def test_a_remote_traceback_names_the_rank_that_failed(home):
    def fail_in_rank_1():
        if farside.context().rank == 1:
            raise ValueError("no")

    job = farside.task(fail_in_rank_1, processes=2).submit()
    with pytest.raises(ValueError, match="no") as caught:
        job.result()
    first_line = str(caught.value.__cause__).splitlines()[0]
    assert first_line == f"in job {job.id} (fail_in_rank_1), rank 1"
