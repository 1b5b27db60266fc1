"""With no store, a pod's work is kept on a volume, or else the pod waits for its client."""

import os
from pathlib import Path

import pytest
from support import MIB, kill_watcher, wait_for

import farside

pytestmark = pytest.mark.slow

# Counts its attempts in a file, writes that count to `m`, and succeeds the second time.
COUNT = "echo run >> runs; runs=$(wc -l < runs); echo $runs > m; test $runs = 2"


def task(function, **options):
    return farside.task(function, **{"on": "k8s", **options})


def live_claims(kube):
    return [c for c in kube.get("pvc") if not c["metadata"].get("deletionTimestamp")]


def large_work(**options):
    def work():
        Path("unnamed").write_bytes(b"u" * 3 * MIB)
        return b"r" * 50 * MIB

    return task(work, **options)


def test_a_volume_keeps_finished_work_with_no_client(kube, home, user):
    job = large_work(gpus=1).submit()
    kill_watcher(home)
    assert kube.finished(job) == "Complete"
    assert "ttlSecondsAfterFinished" not in kube.get("jobs", job)[0]["spec"]
    kube("delete", "job", f"farside-{job.id}", "--cascade=foreground")
    assert job.result() == b"r" * 50 * MIB
    assert job.download("got", "unnamed")[0].read_bytes() == b"u" * 3 * MIB
    assert len(live_claims(kube)) == 1
    user.farside("rm", job.id)
    assert live_claims(kube) == []


def test_a_volume_goes_once_all_that_it_has_is_home(kube):
    job = farside.command("echo 1 > unnamed", on="k8s").submit()
    assert job.result() == 0
    assert live_claims(kube) == []
    assert kube.get("jobs", job)[0]["spec"]["ttlSecondsAfterFinished"] == 600
    kube("delete", "jobs", "--all")
    assert job.download("got", ".")[0].read_text() == "1\n"


def test_gc_finds_the_volume_of_a_forgotten_job(kube, home, user):
    job = large_work().submit()
    job.wait()
    (home / "jobs" / job.id / "job.json").unlink()
    user.farside("gc", "--yes", "k8s")
    assert live_claims(kube) == []


def finished_job_with_a_helper_that_cannot_start(kube, home):
    """A job whose result is on its volume, in a namespace with no room for another pod."""
    job = large_work().submit()
    kill_watcher(home)
    assert kube.finished(job) == "Complete"
    kube("create", "quota", "full", "--hard=count/pods=1")
    wait_for(lambda: kube.get("quota")[0]["status"])
    return job


def helper_jobs(kube):
    return [job for job in kube.get("jobs") if job["metadata"]["name"].startswith("farside-claim-")]


def delete_volume(kube, job):
    kube("delete", "pvc", f"farside-{job.id}", "--wait=false")
    kube("delete", "job", f"farside-{job.id}", "--cascade=foreground")


def test_a_helper_whose_client_is_killed_goes_with_its_volume(kube, home, user):
    job = finished_job_with_a_helper_that_cannot_start(kube, home)
    with user.start("-c", f"import farside; farside.job({job.id!r}).result()") as client:
        wait_for(lambda: helper_jobs(kube))
        client.kill()
    kill_watcher(home)
    delete_volume(kube, job)
    wait_for(lambda: not helper_jobs(kube))


def test_a_client_stops_waiting_for_the_helper_of_a_deleted_volume(kube, home, user):
    job = finished_job_with_a_helper_that_cannot_start(kube, home)
    with user.start("-c", f"import farside; farside.job({job.id!r}).result()") as client:
        wait_for(lambda: helper_jobs(kube))
        delete_volume(kube, job)
        _, errors = client.communicate(timeout=60)
    assert f"TargetError: The claim farside-{job.id} has been deleted" in errors
    wait_for(lambda: not helper_jobs(kube))


def test_a_warm_pods_guest_keeps_its_work_on_the_hosts_volume(kube, user):
    host = task(os.getpid, keep_warm=20).submit()
    host.wait()
    guest = large_work().submit()
    guest.wait()
    assert len(kube.get("jobs")) == 1
    user.farside("rm", host.id)
    assert guest.download("got", "unnamed")[0].stat().st_size == 3 * MIB
    user.farside("rm", guest.id)
    wait_for(lambda: not live_claims(kube))


def test_a_volume_leaves_the_group_of_a_read_only_claim_alone(kube):
    folder = kube.claim("sets")
    assert farside.command("true", on="k8s", mounts="pvc://sets:/sets:ro").run() == 0
    assert folder.stat().st_gid == 0


def test_a_writable_claim_keeps_its_group(kube):
    folder = kube.claim("team")
    folder.chmod(0o777)
    (folder / "theirs").touch()
    assert farside.command("touch /team/mine", on="k8s", mounts="pvc://team:/team").run() == 0
    assert (folder / "mine").exists()
    assert (folder.stat().st_gid, (folder / "theirs").stat().st_gid) == (0, 0)


def test_a_store_on_a_claim_gets_no_new_group_unasked(kube):
    folder = kube.claim("team")
    on = kube.target("kept", store="pvc://team/farside")
    status = farside.command("true", on=on).submit().wait()
    assert status.reason == "setup"
    assert "`fs_group = true`" in status.message
    assert folder.stat().st_gid == 0


def test_a_store_on_a_claim_gets_a_new_group_when_asked(kube):
    folder = kube.claim("mine")
    on = kube.target("mine", store="pvc://mine/farside", fs_group=True)
    assert farside.command("true", on=on).run() == 0
    assert folder.stat().st_gid == 1000


def test_a_job_past_the_quota_of_claims_runs_with_none(kube):
    kube("create", "quota", "q", "--hard=persistentvolumeclaims=1")
    wait_for(lambda: kube.get("quota")[0]["status"])
    assert list(task(abs).map([-1, -2])) == [1, 2]


def test_with_no_storage_class_a_pod_waits_for_its_client(kube, home):
    kube.without_storage_class()
    job = large_work().submit()
    kill_watcher(home)
    wait_for(lambda: kube.log(job).count('"offer": true') >= 3)
    assert job.result() == b"r" * 50 * MIB
    wait_for(lambda: not kube.running())
    assert job.download("got", "unnamed")[0].stat().st_size == 3 * MIB
    assert kube.get("pvc") == []


def test_with_no_storage_class_a_retry_gets_its_files_from_the_client(kube):
    kube.without_storage_class()
    farside.command(COUNT, on="k8s", outputs="m", retries=1, retry_on="exit").run()
    assert Path("m").read_text() == "2\n"


def test_with_no_storage_class_a_detached_job_with_gpus_is_refused(kube):
    kube.without_storage_class()
    with pytest.raises(farside.SpecError, match=r"no default storage class. Set .* `store`"):
        task(print, gpus=1).submit()
    assert (farside.jobs(), kube.get("jobs")) == ([], [])
    assert task(lambda: b"r" * 2 * MIB, gpus=1).run() == b"r" * 2 * MIB


def test_a_finished_job_does_not_wait_on_gpus(kube, home, user):
    kube.without_storage_class()
    script = "echo up; until [ -e /tmp/go ]; do sleep 0.1; done; head -c 2M /dev/zero > model"
    words = "-m", "farside", "run", "--on=k8s", "--gpus=1", "--outputs=model", "sh", "-c", script
    with user.start(*words) as client:
        assert client.stdout.readline() == "up\n"
        client.kill()
    kill_watcher(home)
    [job] = farside.jobs()
    kube("exec", kube.pod(job)["metadata"]["name"], "--", "touch", "/tmp/go")
    assert kube.finished(job) == "Failed"
    assert "Succeeded. Its 1 output (2 MiB) went with the pod" in job.wait().message


def test_passing_the_limit_on_unnamed_files_is_said_while_the_job_runs(kube):
    script = "head -c 2M /dev/zero > big; echo 1 > small; exec sleep 600"
    job = farside.command(script, on="k8s", max_kept_size="1M").submit()
    wait_for(lambda: "raise `max_kept_size`" in kube.log(job))
    job.cancel()
    assert "leaves out 1 file (2 MiB), such as big" in job.status().message
    assert job.files() == {"small": 2}


def test_with_a_bucket_the_last_attempts_output_comes_home(kube, index, bucket):
    options = {"on": kube.target("kept", store=bucket), "retries": 1, "retry_on": "exit"}
    farside.command(COUNT, outputs="m", **options).run()
    assert Path("m").read_text() == "2\n"


def test_a_detached_job_resumes_from_more_than_secrets_can_carry(kube):
    first = farside.command("head -c 5M /dev/urandom > state", on="k8s").submit()
    first.wait()
    second = farside.command("wc -c < state", on="k8s", resume_from=first).submit()
    assert list(second.logs(follow=True)) == [str(5 * MIB)]


def test_a_file_with_the_longest_name_comes_home(kube):
    name = "n" * 255
    farside.command(f"echo 1 > {name}", on="k8s", outputs=name).run()
    assert Path(name).read_text() == "1\n"
