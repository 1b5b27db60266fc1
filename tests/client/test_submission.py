"""What a submit does beside storing and starting its jobs."""

import pytest

import farside
from farside.backends.host.local import LocalBackend


@pytest.fixture
def watched(monkeypatch):
    """The ids of the jobs that are given to the watcher, which is not started."""
    ids = []
    monkeypatch.setattr(
        "farside.client.watcher.watch_jobs", lambda home, jobs, environment: ids.extend(jobs)
    )
    return ids


def test_a_job_is_watched_if_its_kind_of_target_needs_that(home, watched, monkeypatch):
    capabilities = LocalBackend.capabilities._replace(needs_watcher=True)
    monkeypatch.setattr(LocalBackend, "capabilities", capabilities)
    job = farside.command("true").submit()
    assert watched == [job.id]


def test_a_job_on_a_target_with_an_agent_is_not_watched(home, watched):
    farside.command("true").submit()
    assert watched == []
