"""Chains of jobs: across targets, with no computer looking on, and after a step has failed."""

import hashlib
import os
import re
import signal
from pathlib import Path

import pytest
import targets
from far import squeue
from support import MIB, agent_pid, kill_watcher, processes_running, wait_for

import farside
from farside.client.targets import current_home
from farside.client.watcher import watch_jobs

pytestmark = pytest.mark.slow


def shell(line, **options):
    return farside.command(line, **options).submit()


def gated(gate, then="true", **options):
    """A job that waits for the gate, and then runs a line."""
    return shell(f"until [ -e {gate.path} ]; do sleep 0.05; done; {then}", **options)


def has_watcher(home):
    return bool(processes_running("client.watcher", home))


@pytest.fixture
def far(request):
    return targets.set_up(request, "ssh")


# Across targets.


def there_and_back(gate, size=10, while_held=lambda job: None, **options):
    """Send a file from a local job through a job with these options, and back to a local one."""
    data = os.urandom(size)
    source = Path("../data").resolve()
    source.write_bytes(data)
    made = gated(gate, f"cp {source} made", outputs="made")
    copied = shell("cp in copy", inputs=f"in=job:{made.id}/made", outputs="copy", **options)
    summed = shell("sha256sum <in/copy", inputs={"in": copied})
    assert copied.status().message == f"Waiting for {made.id} to succeed."
    while_held(copied)
    gate.open()
    assert summed.wait(200).state == "succeeded", copied.status().message
    assert list(summed.logs()) == [f"{hashlib.sha256(data).hexdigest()}  -"]


def test_files_go_to_a_server_and_back(gate, far):
    there_and_back(gate, 5 * MIB, on=far)


def test_a_held_step_is_not_in_slurms_queue(gate, cluster):
    def check(job):
        assert not squeue()

    there_and_back(gate, on="slurm", while_held=check)


@pytest.mark.parametrize("size", [10, 2 * MIB], ids=["in-a-secret", "by-the-watcher"])
def test_a_held_step_has_no_pod_and_needs_no_store(gate, kube, size):
    def check(job):
        assert not kube.get("pods", job)

    there_and_back(gate, size, on="k8s", while_held=check)


def test_large_files_reach_a_pod_through_its_store(gate, kube):
    kube.claim("work")
    there_and_back(gate, 2 * MIB, on=kube.target("kept", store="pvc://work/f", fs_group=True))


def test_pods_with_no_store_pass_files_on_whether_the_first_has_ended_or_not(kube):
    made = shell(f"head -c {4 * MIB} /dev/urandom >$FARSIDE_OUTPUT_DIR/file", on="k8s")
    early = shell("wc -c <in/file", on="k8s", inputs={"in": made})
    made.wait(200)
    late = shell("wc -c <in/file", on="k8s", inputs={"in": made})
    for job in (early, late):
        assert (job.result(200), list(job.logs())) == (0, [str(4 * MIB)])


def test_a_step_takes_files_from_both_hosts_of_its_target(gate, servers):
    on = servers.target("pair", "ssh", hosts=["host-a", "host-b"], cpus=1)
    line = ["sh", "-c", "hostname >$FARSIDE_OUTPUT_DIR/name"]
    group = farside.command(line, on=on, after=gated(gate)).map("ab")
    job = shell("cat all/*/name", on=on, inputs={"all": group})
    gate.open()
    assert (job.result(100), sorted(job.logs())) == (0, ["host-a", "host-b"])


def test_a_held_step_rents_no_machine(gate, rent):
    account = rent("ec2")

    def check(job):
        assert not account.cloud.machines

    there_and_back(gate, on="ec2", while_held=check)


@pytest.mark.parametrize("kind", ["ssh", "slurm", "k8s"])
def test_every_node_gets_the_files(request, gate, kind):
    options = {"on": targets.set_up(request, kind)}
    if kind == "ssh":
        servers = request.getfixturevalue("servers")
        far_home = f"/tmp/{servers.folder.name}"  # Each host has its own.
        options["on"] = servers.target("pair", "ssh", hosts=["host-a", "host-b"], home=far_home)
    if kind == "slurm":
        options["slurm"] = {"partition": "pair"}
    made = gated(gate, "echo made >$FARSIDE_OUTPUT_DIR/file")
    job = shell("cat in/file", inputs={"in": made}, nodes=2, **options)
    gate.open()
    assert job.wait(200).state == "succeeded"
    assert sorted(job.logs()) == ["[0] made", "[1] made"]


def test_a_held_step_keeps_its_secret_and_its_code(home, gate, far, monkeypatch):
    Path("pyproject.toml").touch()
    Path("step.sh").write_text('test "$TOKEN" = hunter2-hunter2 && echo as submitted')
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    job = shell("sh step.sh", on=far, after=gated(gate), secrets="TOKEN")
    monkeypatch.delenv("TOKEN")
    Path("step.sh").write_text("echo edited")
    watchers = processes_running("client.watcher", home)
    assert watchers and not any("TOKEN" in each.environ() for each in watchers)
    gate.open()
    assert (job.result(), list(job.logs())) == (0, ["as submitted"])


def test_the_watcher_alone_moves_a_chain_on_and_then_leaves(home, gate, far, user):
    first = gated(gate)
    submit = user.farside("run", "-d", "--on", far, "--after", first.id, "true")
    assert submit.stderr.count("so the chain pauses there while this computer sleeps") == 1
    shell("touch done", after=submit.stdout.strip())
    gate.open()
    wait_for(Path("done").exists)
    wait_for(lambda: not has_watcher(home))


def test_a_look_at_the_last_step_takes_over_from_a_killed_watcher(home, gate, far):
    first = gated(gate)
    last = shell("true", on=far, after=shell("true", on=far, after=first))
    kill_watcher(home)
    gate.open()
    first.wait()
    assert last.result(100) == 0


def test_a_listing_starts_a_watcher_for_a_held_step(home, gate, far, user):
    shell("true", on=far, after=gated(gate))
    kill_watcher(home)
    user.farside("ls")
    wait_for(lambda: has_watcher(home))


def test_a_held_step_outlasts_its_agent(gate, far):
    middle = shell("echo made >$FARSIDE_OUTPUT_DIR/file", on=far, after=gated(gate))
    last = shell("cat in/file", inputs={"in": middle})
    os.kill(agent_pid(), signal.SIGKILL)
    gate.open()
    assert (last.result(100), list(last.logs())) == (0, ["made"])


def test_a_delivery_waits_for_a_server_that_is_out_of_reach(home, gate, servers, far):
    job = shell("true", on=far, after=gated(gate))
    with servers.unreachable("host-a"):
        gate.open()
        assert "host-a" in wait_for((home / "held" / job.id).read_text)
    assert job.result(100) == 0


def test_a_client_that_waits_delivers_with_its_own_environment(home, gate, far):
    job = shell("true", on=far, after=gated(gate))
    kill_watcher(home)
    watch_jobs(current_home(), [], {"PATH": str(home)})  # This one finds no `ssh`.
    gate.open()
    wait_for(lambda: "failed to pass that on" in job.status().message)
    assert job.result(100) == 0


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_chain_on_one_target_goes_on_with_this_computer_gone(request, home, servers, user, kind):
    on = targets.set_up(request, kind)
    gate, done = servers.folder / "gate", servers.folder / "done"
    submit = user.script(f"""
        import farside
        def step(line, **options):
            return farside.command(line, on="{on}", **options)
        wait = "until [ -e {gate} ]; do sleep 0.05; done"
        first = step(wait + "; echo 1 >$FARSIDE_OUTPUT_DIR/n").submit()
        group = step(["sh", "-c", "echo $1 >$FARSIDE_OUTPUT_DIR/n"], after=first).map("23")
        step("cat a/n b/*/n >{done}", inputs={{"a": first, "b": group}}).submit()
    """)
    assert "this computer" not in submit.stderr
    kill_watcher(home)
    servers.cut()
    gate.touch()
    wait_for(lambda: done.exists() and done.read_text() == "1\n2\n3\n", 120)


def test_a_group_is_a_folder_for_each_item_wherever_its_jobs_are(gate, far, user):
    line = ["sh", "-c", "echo $1 >$FARSIDE_OUTPUT_DIR/n"]
    group = farside.command(line, on=far, after=gated(gate)).map("ab")
    read = "cat $FARSIDE_INPUT_ALL/0/n all/1/n"
    job = user.farside("run", "-d", f"--inputs=all=job:{group.id}", "sh", "-c", read).stdout
    gate.open()
    job = farside.job(job.strip())
    assert (job.result(100), list(job.logs())) == (0, ["a", "b"])


def test_a_file_that_the_step_before_did_not_write_fails_the_step(gate, far):
    first = gated(gate)
    job = shell("true", on=far, inputs=f"job:{first.id}/model.pt")
    gate.open()
    status = job.wait(100)
    assert status.reason == "setup"
    assert f"job {first.id} has no file 'model.pt'" in status.message


def test_a_held_step_gives_up_at_its_queue_timeout(gate, far):
    first = gated(gate)
    status = shell("true", on=far, after=first, queue_timeout=1).wait(100)
    assert (status.reason, first.id in status.message) == ("timeout", True)


def test_cancelling_a_held_step_leaves_the_one_before_and_ends_the_watcher(home, gate, far):
    first = gated(gate)
    job = shell("true", on=far, after=first)
    job.cancel()
    wait_for(lambda: not has_watcher(home))
    assert (job.status().state, first.status().state.final) == ("cancelled", False)


def test_rm_and_gc_leave_what_a_held_step_needs(servers, gate, far, user):
    made = shell("echo made >$FARSIDE_OUTPUT_DIR/file", after=gated(gate))
    far_gate = servers.folder / "gate"
    blocker = shell(f"until [ -e {far_gate} ]; do sleep 0.05; done", on=far)
    job = shell("cat in/file", on=far, inputs={"in": made}, after=blocker)
    gate.open()
    wait_for(lambda: job.status().message == f"Waiting for {blocker.id} to succeed.")
    assert f"is needed by {job.id}" in user.farside("rm", made.id, status=125).stderr
    user.farside("gc", "--yes", "local", far)
    far_gate.touch()
    assert (job.result(100), list(job.logs())) == (0, ["made"])


def value_steps():
    """Make three functions that travel by value. The first fails until a file exists."""

    def prepare(flag):
        Path(flag).stat()
        Path("data.txt").write_text("data")
        return Path("data.txt")

    def train(data, rate):
        return f"{data.read_text()} at {rate}"

    def pick(models):
        return max(models)

    return prepare, train, pick


@pytest.mark.parametrize("kind", ["docker", "ssh", "slurm", "k8s"])
def test_values_cross_targets_and_a_rerun_takes_those_of_the_replacement(request, flag, kind):
    prepare, train, pick = value_steps()
    data = farside.task(prepare).submit(str(flag))
    models = farside.task(train, on=targets.set_up(request, kind)).map([data] * 2, [1, 2])
    best = farside.task(pick).submit(models)
    assert best.wait(100).failed_step == data.id
    models.wait()
    flag.touch()
    data.rerun()
    assert best.rerun().result(200) == "data at 2"


# After a failure.

FLAKY = "test -e {flag} && echo mended >$FARSIDE_OUTPUT_DIR/file"
PASS_ON = "cp in/file $FARSIDE_OUTPUT_DIR"


@pytest.fixture
def flag(home):
    """A file without which the first step fails."""
    return Path("../flag").resolve()


def broken_chain(flag, middle_on="local"):
    first = shell(FLAKY.format(flag=flag), name="prepare")
    middle = shell(PASS_ON, inputs={"in": first}, on=middle_on)
    last = shell("cat in/file", inputs={"in": middle})
    assert last.wait(100).state == "cancelled"
    return first, middle, last


def test_a_failure_is_named_all_down_a_chain_across_targets(flag, far):
    first, middle, last = broken_chain(flag, far)
    for status in (middle.status(), last.status()):
        assert status.failed_step == first.id
        assert f"after prepare ({first.id}), whose state is failed (exit)" in status.message


def test_the_command_in_the_status_reruns_the_whole_chain(flag, far, user):
    _, _, last = broken_chain(flag, far)
    flag.touch()
    command = re.search("`farside (.*)`", last.status().message)[1]
    *_, new = map(farside.job, user.farside(*command.split()).stdout.split())
    assert (new.result(100), list(new.logs())) == (0, ["mended"])
    assert len(farside.jobs()) == 6


def test_a_rerun_of_the_last_step_waits_for_the_replacement_and_reruns_those_between(flag):
    first, middle, last = broken_chain(flag)
    flag.touch()
    first.rerun()
    new = last.rerun()
    assert (new.result(), list(new.logs())) == (0, ["mended"])
    assert middle.rerun().status().state == "succeeded"
    assert len(farside.jobs()) == 6


def test_a_step_is_not_rerun_before_the_one_that_failed(flag):
    first, _, last = broken_chain(flag)
    with pytest.raises(farside.SpecError, match=rf"prepare \({first.id}\).*Rerun that first"):
        last.rerun()
    assert len(farside.jobs()) == 3


def test_a_listing_names_the_step_that_cancelled_others(flag, user):
    first, _, _ = broken_chain(flag)
    assert user.farside("ls").stdout.count(f"after prepare ({first.id})") == 2


def test_a_rerun_tells_of_the_cancelled_rest(flag, user):
    first, _, _ = broken_chain(flag)
    flag.touch()
    assert f"`farside rerun --downstream {first.id}`" in user.farside("rerun", "prepare").stderr
    _, new = user.farside("rerun", "--downstream", "prepare").stdout.split()
    assert farside.job(new).result() == 0
    assert "nothing is left" in user.farside("rerun", "--downstream", "prepare").stderr


def test_a_step_after_a_group_takes_the_files_of_its_rerun(flag):
    line = f"{{ test $1 = a || test -e {flag}; }} && echo $1 >$FARSIDE_OUTPUT_DIR/n"
    group = farside.command(["sh", "-c", line]).map("ab")
    last = shell("cat $FARSIDE_INPUT_ALL/*/n", inputs={"all": group})
    assert last.wait().failed_step == group.jobs[1].id
    group.wait()
    flag.touch()
    group.rerun()
    new = last.rerun()
    assert (new.result(), list(new.logs())) == (0, ["a", "b"])


def test_a_cancelled_group_is_rerun_in_its_place(flag, user):
    first = shell(FLAKY.format(flag=flag))
    group = farside.command(["echo"], after=first).map("ab")
    group.wait()
    flag.touch()
    user.farside("rerun", "--downstream", first.id)
    assert [each.state for each in farside.group(group.id).wait()] == ["succeeded"] * 2
    assert list(group.rerun()) == [0, 0]
    assert len(farside.jobs()) == 6


def test_downstream_leaves_out_what_another_failure_holds_back(flag, user):
    first, other = shell(FLAKY.format(flag=flag)), shell("false", name="other")
    last = shell("true", after=[first, other])
    for job in (first, other, last):
        job.wait()
    flag.touch()
    reply = user.farside("rerun", "--downstream", first.id)
    assert len(reply.stdout.split()) == 1
    assert f"({last.id}). It depends on other ({other.id})" in reply.stderr
