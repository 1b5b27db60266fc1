import math
import os
import resource
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import cards
import pytest
from far import kill_agents, squeue, stand_in, stand_in_for_submits
from support import MIB, logged, reaches, wait_for, wheel, write

import farside
from farside.backends.slurm.node import partitions as slurm_partitions
from farside.backends.slurm.node import states
from farside.backends.slurm.node.choice import Chooser
from farside.backends.slurm.node.options import Options
from farside.backends.slurm.node.scheduler import Slurm
from farside.model.spec import parse_options, spec_of


def task(function, **options):
    return farside.task(function, **{"on": "slurm", "memory": "200M", **options})


def sleeper(**options):
    script = "echo attempt $FARSIDE_ATTEMPT; [ $FARSIDE_ATTEMPT = 2 ] || exec sleep 600"
    job = farside.command(script, **{"on": "slurm", "memory": "200M", **options}).submit()
    logged(job, "attempt")
    return job


@pytest.fixture
def calls(cluster):
    """Logs Slurm's commands as farside runs them. sacct fails, as it does with no accounting."""
    log = Path("../calls").resolve()
    for name in ("sbatch", "squeue"):
        stand_in(name, f'echo {name} "$@" >>{log}; exec $real "$@"')
    stand_in("sacct", "exit 1")
    log.touch()
    return lambda start: [line for line in log.read_text().splitlines() if line.startswith(start)]


def test_plan_prints_the_script_that_slurm_accepts(cluster, user):
    write(
        cluster.parent / "config.toml",
        "[targets.c]\nurl = 'slurm'\nqos = 'normal'\nsetup = 'export A=1'",
    )
    flags = (
        "--on=c",
        "--gpus=A100:2",
        "--memory=1.5GB",
        "--timeout=1h",
        '--slurm=comment=it\'s a "b"',
    )
    script = user.json("plan", *flags, "true")["request"]["script"]
    for line in ("cpus-per-task=8", "mem=1536M", "gres=gpu:a100:2", "time=63", "qos=normal"):
        assert f"#SBATCH --{line}\n" in script
    assert script in user.farside("plan", *flags, "true").stdout
    show = "echo $A $CUDA_VISIBLE_DEVICES; squeue -h -j $SLURM_JOB_ID -o %k"
    assert user.farside("run", *flags, "sh", "-c", show).stdout == '1 0,1\nit\'s a "b"\n'


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"memory": "9G"}, "A node of main has at most 8 CPUs, 8 GiB of memory and 4 a100 GPUs"),
        ({"gpus": "H100"}, "1 H100 GPU, which no partition can hold"),
        ({"timeout": "1h", "on": "slurm:///urgent"}, "for up to 10m"),
        ({"slurm": {"partition": "mian"}}, "no partition 'mian'. Did you mean 'main'"),
        ({"slurm": {"mem": "1G"}}, "farside sets --mem itself; use `memory`"),
        ({"slurm": {"gres": "gpu:1"}}, "use `gpus`"),
        ({"gpu_memory": "8G"}, "`gpu_memory` cannot be honoured"),
    ],
)
def test_what_cannot_run_is_refused_at_submit(home, testbed, options, said):
    testbed("APPTAINER")
    with pytest.raises((farside.Unsatisfiable, farside.SpecError), match=said):
        task(print, **options).submit()


def test_what_slurm_or_the_setup_refuses_ends_the_job(cluster):
    status = task(print, slurm={"qos": "absent"}).submit().wait()
    assert (status.reason, "Invalid qos" in status.message) == ("setup", True)
    setup = '[ -z "$SLURM_JOB_ID" ] || { echo no such module >&2; exit 1; }'
    write(cluster.parent / "config.toml", f"[targets.slurm]\nsetup = {setup!r}")
    status = task(print).submit().wait()
    assert status.message == "Its batch script ended before the job began: no such module."


def test_the_callers_own_environment_is_used(cluster):
    assert task(lambda: __import__("psutil") and sys.executable).run() == sys.executable
    assert not (cluster / "environments").exists()


def test_a_map_is_the_fewest_arrays_and_one_query(calls):
    stand_in("scontrol", '$real "$@" | sed "s/^MaxArraySize.*/MaxArraySize = 8/"')
    group = task(lambda n: (n, os.environ["SLURM_ARRAY_TASK_ID"])).map(range(12), parallel=12)
    assert list(group) == [(n, str(n % 8)) for n in range(12)]
    first, second = calls("sbatch --parsable")
    assert len(calls("sbatch --test-only")) == 1
    assert ("--array=0-7%12" in first, "--array=0-3%12" in second) == (True, True)
    assert all("--user=" in query for query in calls("squeue"))


def test_a_slow_sbatch_holds_up_no_command_and_its_job_can_be_cancelled(cluster):
    gate, id = Path("gate").resolve(), Path("id").resolve()
    wait = f"until [ -e {gate} ]; do sleep .05; done"
    stand_in_for_submits(
        f'{wait}; echo sbatch: a warning >&2; echo "$($real "$@");east" | tee {id}'
    )
    job = task(print, slurm={"hold": True}).submit()
    assert wait_for(lambda: job.status().message == "Being handed to Slurm.")
    job.cancel()
    assert job.status().state == "cancelled"
    gate.touch()
    id = wait_for(lambda: id.exists() and id.read_text().partition(";")[0])
    assert wait_for(lambda: squeue(f"--job={id}", "--states=all", "--format=%T") == ["CANCELLED"])


def test_a_list_that_is_empty_for_want_of_the_user_is_no_answer(testbed):
    testbed("APPTAINER")
    with pytest.raises(farside.TargetError, match="Invalid user"):
        Slurm(os.environ).squeue("--user=54321")


def test_a_map_is_fed_in_under_a_submit_limit(cluster):
    group = task(abs, slurm={"qos": "few"}).map(range(-7, 0))
    wait_for(lambda: "the cluster limits how many" in group.jobs[-1].status().message)
    assert task(abs).run(-1) == 1
    assert list(group) == list(range(7, 0, -1))


def test_an_account_that_may_submit_nothing_fails_at_once_beside_other_jobs(cluster):
    sleeper()
    status = task(print, slurm={"account": "closed"}).submit().wait()
    assert (status.reason, "--slurm account=NAME" in status.message) == ("setup", True)


def test_a_job_that_slurm_would_hold_for_ever_fails_with_the_cure(cluster):
    too_long = task(print, slurm={"qos": "brief"}, timeout="1h").submit()
    status = too_long.wait()
    assert (status.reason, "Set a shorter `timeout`" in status.message) == ("setup", True)
    assert wait_for(lambda: not squeue())


def test_a_site_that_refuses_mem_and_gres_gives_a_job_its_nodes_own_cards(cluster, user):
    stand_in_for_submits(
        'for word; do case $word in */script) cat "$word";; esac; done | '
        'grep -E -e "--(mem|gres)" >&2 && exit 1; exec $real "$@"'
    )
    cards.install(cards.Host((cards.A100,) * 3))
    write(cluster.parent / "config.toml", "[targets.slurm]\ngpu_flag = 'none'")
    run = ("run", "--on=slurm", "--slurm=mem=false")
    show = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES | tr , ' ' | wc -w")
    assert user.farside(*run, "--gpus=2", *show).stdout == "2\n"
    assert user.farside(*run, *show).stdout == "0\n"


def test_a_job_whose_node_lacks_the_cards_that_slurm_does_not_count_fails(cluster):
    status = task(print, gpus=1, slurm={"gpu_flag": "none"}).submit().wait()
    assert (status.reason, "its node testbed has none" in status.message) == ("setup", True)


def test_a_targets_cluster_is_named_to_every_command(cluster, user):
    log = Path("../clusters").resolve()
    for name in ("sbatch", "squeue", "scontrol"):
        stand_in(name, f'echo "{name} $SLURM_CLUSTERS" >>{log}; exec $real "$@"')
    write(cluster.parent / "config.toml", "[targets.slurm]\nclusters = 'testbed'")
    job = sleeper(retries=1)
    assert user.farside("exec", job.id, "echo", "in").stdout == "in\n"
    job.cancel()
    calls = set(log.read_text().splitlines())
    assert calls == {"sbatch testbed", "squeue testbed", "scontrol testbed"}


def test_out_of_memory_is_retried_with_more(cluster):
    job = task(lambda: b"x" * 250 * MIB and os.environ["SLURM_MEM_PER_NODE"], retries=1).submit()
    assert (job.result(), job.status().attempt) == ("400", 2)


def scontrol(*words):
    subprocess.run(["scontrol", *words], check=True)


@pytest.mark.parametrize("retries", [0, 1])
def test_preemption(cluster, retries):
    job = sleeper(cpus=8, retries=retries)
    task(print, cpus=8, on="slurm:///urgent").run()
    if retries:
        kill_agents(cluster)  # Slurm's own requeue does it.
        assert (job.result(), list(job.logs())) == (0, ["attempt 1", "attempt 2"])
    else:
        assert job.wait().message == "Stopped from outside: Slurm gave its place to another job."
        assert job.status().reason == "preempted"


def test_a_failed_node(cluster):
    job = sleeper()
    scontrol("update", "node=testbed", "state=down", "reason=test")
    try:
        assert (job.wait().reason, job.status().message) == ("lost", "Its node failed.")
    finally:
        subprocess.run(["scontrol", "update", "node=testbed", "state=resume"])  # If it has not.


def test_scancel_of_a_job_that_waits(cluster):
    job = task(print, slurm={"hold": True}).submit()
    subprocess.run(["scancel", *wait_for(lambda: squeue("--format=%i"))], check=True)
    assert job.wait().state == "cancelled"
    assert job.status().message.startswith("Cancelled in Slurm before it began: by a user, or")


def test_slurms_own_time_limit_and_scancel(cluster):
    job, other = sleeper(), sleeper()
    first, second = sorted(squeue("--format=%i"), key=int)
    scontrol("update", f"job={first}", "endtime=now+1seconds")
    subprocess.run(["scancel", second], check=True)
    assert other.wait().message == "Cancelled in Slurm, with scancel."
    assert (job.wait().reason, job.status().message[:29]) == (
        "timeout",
        "Stopped at Slurm's time limit",
    )


def test_a_waiting_job_gives_up_or_is_cancelled_in_slurm_too(cluster):
    sleeper(cpus=8)
    impatient, cancelled = task(print, queue_timeout=4).submit(), task(print).submit()
    assert impatient.wait().message.startswith("Gave up after 4s, its `queue_timeout`. Waiting")
    cancelled.cancel()
    assert wait_for(lambda: len(squeue()) and squeue("--format=%T") == ["RUNNING"])


def test_a_submit_whose_answer_is_lost_runs_once(cluster):
    stand_in_for_submits('$real "$@" >/dev/null; echo Unexpected message received >&2; exit 1')
    runs = Path("runs").resolve()
    job = farside.command(f"echo ran >>{runs}; sleep 3", on="slurm", memory="200M").submit()
    wait_for(runs.exists)
    kill_agents(cluster)
    assert (job.result(), runs.read_text()) == (0, "ran\n")
    assert len(list(cluster.glob("cluster/batches/*"))) == 1


def test_submitting_from_inside_an_allocation(cluster, user):
    program = """
        import farside, os
        task = farside.task(lambda: os.environ["SLURM_CPUS_PER_TASK"], on="slurm", cpus=2, memory=1)
        print(task.submit().id)
    """
    outer = [
        "srun",
        "--cpus-per-task=1",
        "--mem-per-cpu=500",
        sys.executable,
        write("main.py", program),
    ]
    assert farside.job(subprocess.check_output(outer, text=True).strip()).result() == "2"


def test_a_warm_allocation_takes_the_next_job_and_frees_itself(calls):
    write("pyproject.toml", "")
    look = task(lambda: (Path("word").read_text(), os.environ["SLURM_JOB_ID"]), keep_warm=4)
    write("word", "first")
    _, allocation = look.run()
    write("word", "second")
    wait_for(lambda: list(Path(os.environ["FARSIDE_HOME"]).glob("slurm/cluster/idle/*")))
    assert (look.run(), len(calls("sbatch --parsable"))) == (("second", allocation), 1)
    assert look.options(cpus=2, keep_warm=None).run()[1] != allocation
    assert wait_for(lambda: not squeue())


def test_exec_and_state_that_suits_nfs(cluster, user):
    job = sleeper()
    said = user.farside("exec", job.id, "sh", "-c", "echo $FARSIDE_JOB_ID $SLURM_JOB_ID").stdout
    assert said.split() == [job.id, *squeue("--format=%i")]
    odd = [p for p in cluster.parent.rglob("*") if p.is_socket() or p.suffix in (".lock", ".db")]
    assert odd == []


@pytest.mark.parametrize("program", ["apptainer", "singularity"])
def test_an_image_runs_in_apptainer(cluster, testbed, monkeypatch, program):
    """Under the name of its sibling, Apptainer reads that one's variables."""
    tools = Path(testbed("APPTAINER"))
    launcher = Path(os.environ["PATH"].split(":")[0], program)
    write(launcher, f'#!/bin/sh\nPATH=$PATH:{tools} exec {tools}/{program} "$@"').chmod(0o755)
    monkeypatch.setenv("APPTAINER_NOHTTPS", "1")
    monkeypatch.setenv("APPTAINER_CACHEDIR", os.path.realpath("../apptainer"))
    monkeypatch.setenv("TOKEN", "a $(b)")
    write("pyproject.toml", "")
    wheel("../wheels", "alpha")

    def look():
        import alpha

        return alpha.VERSION, os.getcwd(), os.environ["TOKEN"], os.path.exists("/usr/bin/sbatch")

    options = {"image": testbed("IMAGE"), "packages": "alpha", "secrets": "TOKEN", "memory": 1}
    assert task(look, **options).run() == ("1.0", os.getcwd(), "a $(b)", False)


def test_an_image_is_given_to_pyxis(cluster):
    """The testbed has no Pyxis, so an srun that prints its arguments stands in."""
    stand_in("srun", '[ "$1" = --help ] && echo --container-image || printf "%s\\n" "$@"')
    job = farside.command(["ls", "a b"], on="slurm", image="nvcr.io/nvidia/pytorch:25.01").submit()
    job.result()
    said = list(job.logs())
    assert {
        "--container-image=nvcr.io#nvidia/pytorch:25.01",
        f"--container-workdir={os.getcwd()}",
    } < {*said}
    assert said[-2:] == ["ls", "a b"]


NO_STEP = "srun: error: Unable to create step for job 1: Memory required by task is not available"
REFUSE_ONCE = f'[ -e "$0.refused" ] || {{ touch "$0.refused"; echo "{NO_STEP}" >&2; exit 1; }}'


def test_a_container_that_a_restarted_controller_refuses_is_retried(cluster):
    stand_in("srun", f'[ "$1" = --help ] && exec echo --container-image\n{REFUSE_ONCE}')
    job = farside.command("true", on="slurm", image="ubuntu", retries=1).submit()
    job.result()
    assert job.status().attempt == 2


def test_a_job_on_two_nodes_waits_for_a_restarted_controller(cluster):
    stand_in("srun", f'{REFUSE_ONCE}\nexec $real "$@"')
    job = task(lambda: os.environ["RANK"], nodes=2, slurm={"partition": "pair"}).submit()
    assert (job.rank_results(), job.status().attempt) == (["0", "1"], 1)
    assert Path(f"{shutil.which('srun')}.refused").exists()


def test_pyxis_is_given_a_file_that_is_imported_once(cluster):
    stand_in("srun", '[ "$1" = --help ] && echo --container-image || printf "%s\\n" "$@"')
    imports = Path("../imports").resolve()
    stand_in("enroot", f'echo "$4" >>{imports}; touch "$3"')
    for _ in range(2):
        job = farside.command("true", on="slurm", image="nvcr.io/nvidia/pytorch:25.01").submit()
        job.result()
        (file,) = cluster.glob("images/*.sqsh")
        assert f"--container-image={file}" in list(job.logs())
        kill_agents(cluster)  # It remembers what it has set up.
    assert imports.read_text() == "docker://nvcr.io#nvidia/pytorch:25.01\n"


def test_the_login_nodes_python_is_not_sent_to_nodes_with_other_processors(cluster):
    stand_in("scontrol", '$real "$@" | sed "s/ Arch=[^ ]*/ Arch=ppc64le/"')
    with pytest.raises(farside.Unsatisfiable, match=r"are ppc64le, but .* for the login node"):
        task(print, on="slurm:///main").submit()


def test_through_ssh_the_environment_is_built_before_the_job_is_queued(
    cluster, servers, testbed, user
):
    wheel("../wheels", "alpha")
    url = f"slurm://{testbed('LOGIN')}/main"
    on = servers.target("far", url, home=str(servers.folder / "state"), qos="normal")
    script = "import alpha; print(alpha.VERSION); __import__('signal').pause()"
    job = farside.command(["python", "-c", script], on=on, packages="alpha").submit()
    assert logged(job, "1.0")
    servers.cut()
    said = user.farside("exec", job.id, "sh", "-c", "echo $SLURM_JOB_PARTITION").stdout
    assert (said, len(list(servers.folder.glob("state/environments/[!.]*")))) == ("main\n", 1)
    job.cancel()
    assert job.status().state == "cancelled"


def test_a_job_that_is_suspended_or_requeued_by_hand_waits_and_can_be_cancelled(cluster):
    job, (id,) = sleeper(retries=1), squeue("--format=%i")
    scontrol("suspend", id)
    reaches(job, "queued")
    assert job.status().message == f"Waiting for Slurm to let it go on (Slurm job {id}: SUSPENDED)."
    scontrol("resume", id)
    scontrol("requeuehold", "state=specialexit", id)
    wait_for(lambda: "`scontrol release`" in job.status().message)
    assert (job.status().state, job.status().attempt) == ("queued", 2)
    job.cancel()
    assert wait_for(lambda: not squeue())


def test_what_slurm_requeues_after_the_job_has_ended_is_cancelled(cluster):
    ended, (id,) = sleeper(retries=1), squeue("--format=%i")
    ended.cancel()
    wait_for(lambda: not squeue())
    scontrol("requeuehold", id)
    assert squeue("--format=%i") == [id]
    other = sleeper()
    wait_for(lambda: id not in squeue("--format=%i"))
    assert (ended.status().attempt, other.status().state) == (1, "running")
    other.cancel()


def test_odd_folders_variables_and_forward(cluster, user):
    settings = f"home = '{cluster}/a %j b'\nsetup = 'export SQUEUE_PARTITION=urgent'"
    write(cluster.parent / "config.toml", f"[targets.slurm]\n{settings}")
    script = "echo $FARSIDE_HOME >home; exec python -u -m http.server 18431"
    logged(job := farside.command(script, on="slurm", memory="200M").submit(), "Serving")
    with user.start("-m", "farside", "forward", job.id, "18432:18431") as forward:
        forward.stderr.readline()
        said = urllib.request.urlopen("http://127.0.0.1:18432/home").read().decode()
        job.cancel()
    assert (said, job.status().state) == (f"{cluster.parent}\n", "cancelled")


def choose(spec, partitions, settings):
    return Chooser(spec, partitions, Options.of(settings)).choices()[0]


def node(gpus=None, memory=64 * 2**30, down=False):
    return slurm_partitions.SlurmNode(16, memory, gpus or {}, is_down=down)


def partition(name, *nodes, **rules):
    return slurm_partitions.Partition(name, False, math.inf, list(nodes), {"State": "UP", **rules})


@pytest.mark.parametrize(
    ("gpus", "kind"), [("A100", "a100"), (1, "a100"), ("1g.5gb", "a100_1g.5gb")]
)
def test_the_choice_on_a_site_with_private_closed_and_sliced_partitions(gpus, kind):
    sliced = node({"a100_1g.5gb": 7, "a100": 3})
    partitions = [
        partition("cpu", node()),
        partition("theirs", sliced, AllowAccounts="lab"),
        partition("closed", sliced, State="DOWN"),
        partition("open", node({"a100_40gb": 1}, memory=2**30, down=True), sliced),
    ]
    fit = choose(spec_of(parse_options({"gpus": gpus})), partitions, {"account": "mine"})
    assert (fit.partition.name, fit.cards.type, fit.cpus, fit.memory) == (
        "open",
        kind,
        4,
        16 * 2**30,
    )


def test_a_site_with_groups_large_jobs_and_nodes_that_power_down(monkeypatch):
    rules = {"condo": "AllowGroups=lab", "large": "MinNodes=2", "small": "MaxCPUsPerNode=2"}
    rules["cloud"] = "AllowGroups=ALL"
    machine = "CPUTot=8 CPUAlloc=0 RealMemory=65536 State={} Partitions={}\n"
    said = {
        "partitions": "".join(f"PartitionName={n} State=UP {r}\n" for n, r in rules.items()),
        "nodes": machine.format("IDLE", "condo,large,small") * 2
        + machine.format("IDLE+CLOUD+POWERED_DOWN", "cloud"),
    }
    partitions = slurm_partitions.parse(said["partitions"], said["nodes"])
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    fit = choose(spec_of(parse_options({"cpus": 4})), partitions, {})
    assert fit.partition.name == "cloud"


@pytest.mark.parametrize(
    ("state", "reason", "said"),
    [
        ("PENDING", "QOSMinGRES", "what will not come"),
        ("PENDING", "QOSMaxJobsPerUserLimit", "your other jobs"),
        ("PENDING", "MaxJobsPerAccount", "your whole group shares"),
        ("PENDING", "AssocGrpCPURunMinutesLimit", "your whole group shares"),
        ("PENDING", "AssocGrpBillingMinutes", "your group's budget"),
        ("PENDING", "launch failed requeued held", "scontrol release"),
        ("RESV_DEL_HOLD", "ReservationDeleted", "scontrol release"),
    ],
)
def test_reasons_that_the_testbed_does_not_give(state, reason, said):
    assert said in states.why_waiting("1", state, reason, "1 CPU")


def test_a_job_has_its_submitters_ulimits_and_not_the_agents(cluster, user):
    def restrict():
        for kind, soft in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_NOFILE, 300)):
            resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))

    command = "sh", "-c", "ulimit -c; ulimit -n"
    flags = "--on=slurm", "--memory=200M", "--slurm=propagate=CORE,NOFILE"  # As most sites do.
    done = user.farside("run", *flags, *command, preexec_fn=restrict)
    assert done.stdout == "0\n300\n"
