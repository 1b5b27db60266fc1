"""A mistake in a plug-in's scheduler is told to the user, and stops no agent."""

import pytest
from entry_points import put_on_path, write_dist_info
from far import kill_agents
from support import wait_for, write

import farside

MODULE = """
import subprocess
from farside.plugins.batch import BatchRequest, BatchScheduler


class Background(BatchScheduler):
    title = "Background"

    def request(self, spec, settings, grace):
        return BatchRequest("here", 1, 2**30, 2**30, ["# nothing to ask"])

    def submit(self, batch):
        with open(f"{batch.folder}/0.log", "a") as log:
            return [str(subprocess.Popen(batch.command, stdout=log, stderr=log).pid)]

    def list_jobs(self):
        return []

    def cancel(self, ids):
        pass

    def machines(self):
        return []

    def own_id(self):
        return None

    def own_element(self):
        return 0


class BadSubmit(Background):
    def submit(self, batch):
        return batch.nothing


class BadListing(Background):
    def submit(self, batch):
        return ["1"]

    def list_jobs(self):
        return 1 / 0


class BadDirectives(Background):
    def request(self, spec, settings, grace):
        return BatchRequest("here", 1, 2**30, 2**30, "# one line")
"""
SCHEMES = ("Background", "BadSubmit", "BadListing", "BadDirectives")

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed(home, tmp_path, monkeypatch):
    write(tmp_path / "site/mistakes.py", MODULE)
    schedulers = {name.lower(): f"mistakes:{name}" for name in SCHEMES}
    write_dist_info(tmp_path / "site", "mistakes", {"farside.schedulers": schedulers})
    put_on_path(tmp_path / "site", monkeypatch)
    yield
    for job in farside.jobs():
        job.cancel()
    for scheme in schedulers:
        kill_agents(home / scheme)


def test_the_batch_script_can_be_run_as_it_is():
    job = farside.command("echo ran", on="background").submit()
    assert (job.wait().state, list(job.logs())) == ("succeeded", ["ran"])


def test_a_bug_in_submit_fails_the_job_with_its_line():
    status = farside.command("true", on="badsubmit").submit().wait()
    assert status.reason == "setup"
    assert "`submit` failed at line 34 with AttributeError" in status.message


def test_a_bug_in_the_listing_shows_in_the_status_of_a_job_that_waits():
    job = farside.command("true", on="badlisting").submit()
    assert wait_for(lambda: "`list_jobs` failed at line" in job.status().message)


def test_directives_that_are_one_string_are_refused():
    with pytest.raises(farside.TargetError, match="`directives` must be a list of lines"):
        farside.command("true", on="baddirectives").submit()
