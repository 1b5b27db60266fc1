"""Two computers of one user, and a colleague's, with jobs in one namespace."""

import sys
from pathlib import Path

import pytest
from computers import second  # noqa: F401
from support import MIB, kill_watcher, reaches, wait_for

import farside
from farside.backends.kubernetes import ruling
from farside.backends.kubernetes.api import Api
from farside.backends.kubernetes.clean_up import CleanUp
from farside.backends.kubernetes.replacement import JobReplacement
from farside.backends.kubernetes.submit import KubernetesSubmitter

# ruff: noqa: F811
pytestmark = pytest.mark.slow

UNTIL_TOLD = "until [ -e /tmp/go ]; do sleep 0.1; done; echo 1 > unnamed; echo done"


def live_claims(kube):
    return [claim for claim in kube.get("pvc") if not claim["metadata"].get("deletionTimestamp")]


def test_a_volume_stays_until_both_computers_have_fetched(kube, second):
    job = reaches(farside.command(UNTIL_TOLD, on="k8s").submit(), "running")
    colleague = second("k8s", LOGNAME="bob")
    assert "It has no job of bob/" in colleague.farside("ls", "--on", "there").stderr
    assert colleague.json("ls") == []

    other = second("k8s")
    assert other.find()[job.id]["state"] == "running"
    other.sleep()
    other.farside("exec", job.id, "touch", "/tmp/go", status=None)  # It may end with the job.
    assert job.result() == 0
    assert len(live_claims(kube)) == 1
    assert "ttlSecondsAfterFinished" not in kube.get("jobs", job)[0]["spec"]

    assert other.farside("logs", job.id).stdout == "done\n"
    assert live_claims(kube) == []
    assert kube.get("jobs", job)[0]["spec"]["ttlSecondsAfterFinished"] == 600
    other.farside("get", job.id, "got", "--all")
    assert (other.folder / "got/unnamed").read_text() == "1\n"


@pytest.mark.parametrize("kept_in", ["volume", "bucket"])
def test_a_finished_job_is_found_without_its_job_and_then_reads_as_removed(
    kept_in, request, kube, home, second
):
    on = "k8s"
    if kept_in == "bucket":
        request.getfixturevalue("index")
        on = kube.target("stored", store=request.getfixturevalue("bucket"))

    def work():
        Path("large").write_bytes(b"u" * 3 * MIB)
        return 7

    job = farside.task(work, on=on).submit()
    job.wait()
    kube("delete", "job", f"farside-{job.id}", "--cascade=foreground")
    other = second(on)
    assert other.find()[job.id]["state"] == "succeeded"
    assert other.evaluate(f"farside.job({job.id!r}).result()") == "7"
    other.farside("rm", job.id)
    assert live_claims(kube) == []
    with pytest.raises(farside.TargetError, match="has been removed from its target"):
        job.download("got", "large")


def test_the_submitter_learns_what_the_other_computer_did_to_its_held_job(kube, home, second):
    first = farside.command("sleep 600", on="k8s").submit()
    held = farside.command("true", on="k8s", after=first).submit()
    kill_watcher(home)
    other = second("k8s")
    assert "the computer that submitted it" in other.find()[held.id]["message"]
    other.farside("cancel", held.id)
    assert held.status().state == "cancelled"
    assert [s for s in kube.get("secrets") if "farewell" in s["metadata"]["name"]] == []

    other.farside("cancel", first.id)
    other.farside("rm", first.id)
    wait_for(lambda: not kube.get("pods", first))
    assert "removed from its target" in first.wait().message


@pytest.fixture
def submit_held(kube, monkeypatch):
    """Submits a job that never gets a pod, and that nothing here looks at unasked."""
    monkeypatch.setattr("farside.client.watcher.watch_jobs", lambda *_: None)
    first = farside.command("sleep 600").submit()
    yield lambda **options: farside.command("true", on="k8s", after=first, **options).submit()
    first.cancel()


def once_before(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def interrupted(*given, **named):
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*given, **named)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_job_that_has_only_its_volume_so_far_is_not_found(submit_held, second, monkeypatch):
    other = second("k8s")
    found = []
    once_before(monkeypatch, KubernetesSubmitter, "_create_job", lambda: found.append(other.find()))
    submit_held().cancel()
    assert found == [{}]


def test_a_job_that_is_found_once_its_job_is_deleted_has_the_same_ending(
    submit_held, second, monkeypatch
):
    job = submit_held()
    other = second("k8s")
    found = {}
    once_before(monkeypatch, CleanUp, "run", lambda: found.update(other.find()))
    job.cancel()
    assert found[job.id]["state"] == "cancelled"


def test_a_job_that_is_found_while_its_job_is_being_deleted_has_the_same_ending(
    kube, submit_held, second, monkeypatch
):
    job = submit_held(kubernetes={"volume": False})
    other = second("k8s")
    once_before(monkeypatch, Api, "delete_as_seen", lambda: (other.find(), other.sleep()))
    job.cancel()
    assert other.find()[job.id]["state"] == "cancelled"


def test_a_cancel_that_is_cut_off_is_finished_by_the_next_look(kube, submit_held, monkeypatch):
    job = submit_held()
    once_before(monkeypatch, ruling, "announce", sys.exit)
    with pytest.raises(SystemExit):
        job.cancel()
    assert farside.job(job.id).status().state == "cancelled"
    assert kube.get("jobs", job) == []


def test_a_job_that_is_found_only_in_its_store_has_the_ending_that_its_submitter_gave(
    kube, bucket, index, second
):
    on = kube.target("stored", store=bucket)
    job = reaches(farside.command("sleep 600", on=on).submit(), "running")
    kube("delete", "pods", "-l", f"job-name=farside-{job.id}", "--grace-period=1")
    ending = job.wait()
    kube("delete", "job", f"farside-{job.id}", "--cascade=foreground", "--ignore-not-found")
    row = second(on).find()[job.id]
    assert (row["state"], row["reason"]) == (ending.state, "preempted")


def test_two_computers_that_wait_for_a_retry_make_one_job_for_it(kube, home, second):
    def hold():
        if farside.context().attempt == 1:
            return len(b"x" * 400 * MIB)
        return "second"

    first = reaches(farside.command(UNTIL_TOLD, on="k8s").submit(), "running")
    job = farside.task(hold, on="k8s", memory="200M", retries=1, after=first).submit()
    other = second("k8s")
    other.find()
    with other.start("-m", "farside", "wait", job.id) as waiting:
        other.farside("exec", first.id, "touch", "/tmp/go", status=None)
        assert job.result() == "second"
        assert waiting.wait(100) == 0, waiting.stderr.read()
    made = [
        event["involvedObject"]["name"]
        for event in kube.get("events")
        if event["reason"] == "SuccessfulCreate" and job.id in event["involvedObject"]["name"]
    ]
    assert sorted(made) == [f"farside-{job.id}", f"farside-{job.id}-2"]

    late = second("k8s")  # The first attempt's pod has gone, and its Job.
    row = late.find()[job.id]
    assert (row["state"], row["attempt"]) == ("succeeded", 2)


def test_a_replacement_of_a_job_that_is_cut_off_is_finished_by_the_next_look(kube, monkeypatch):
    def hold():
        if farside.context().attempt == 1:
            return len(b"x" * 400 * MIB)
        return "second"

    def cut_off(*_):
        raise SystemExit

    monkeypatch.setattr("farside.client.watcher.watch_jobs", lambda *_: None)
    job = farside.task(hold, on="k8s", memory="200M", retries=1).submit()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(JobReplacement, "_hand_over", cut_off)
        job.wait()
    assert len(kube.get("jobs", job)) == 2
    assert job.result() == "second"
    assert [each["metadata"]["name"] for each in kube.get("jobs", job)] == [f"farside-{job.id}-2"]
