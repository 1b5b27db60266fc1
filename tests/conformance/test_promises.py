"""The nine things that hold on every target. Choose one with `pytest --target NAME`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import MIB, alive, fake_nvidia, logged, reaches, wait_for, write

import farside


@pytest.mark.parametrize("cpus", [1, 2])
def test_1_a_job_sees_the_cpus_it_asked_for(target, cpus):
    def look():
        import multiprocessing

        import numpy
        import threadpoolctl

        numpy.ones((64, 64)) @ numpy.ones((64, 64))
        child = subprocess.check_output([sys.executable, "-c", "import os; print(os.cpu_count())"])
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        counts = [os.cpu_count(), multiprocessing.cpu_count(), len(os.sched_getaffinity(0))]
        return pools, [*counts, int(child), farside.context().cpus]

    pools, counts = target.task(look, cpus=cpus).run()
    assert set(pools) == set(counts) == {cpus}


def test_1_a_job_sees_only_its_gpus(target):
    fake_nvidia("NVIDIA L4", "NVIDIA L4")
    look = target.task(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], farside.context().gpus))
    assert look.run() == ("", [])
    visible, given = look.options(gpus=1).run()
    assert [visible] == given


def test_1_memory_past_the_limit_ends_a_job(target):
    hold = target.task(lambda size: len(b"x" * size) and farside.context().memory, memory="200M")
    assert hold.run(50 * MIB) == 200 * MIB
    with pytest.raises(farside.OutOfMemory):
        hold.run(1024 * MIB)


def test_2_a_job_runs_the_code_as_it_was_at_submit(target, monkeypatch):
    write("recipe.py", "ANSWER = 'as submitted'")
    write("show.py", "import recipe; print(recipe.ANSWER)")
    monkeypatch.syspath_prepend(Path.cwd())
    blocker = target.fill()
    function = target.task(lambda: __import__("recipe").ANSWER).submit()
    command = target.command(["python", "show.py"]).submit()
    write("recipe.py", "this is no longer Python")
    write("show.py", "nor is this")
    blocker.cancel()
    assert function.result() == "as submitted"
    assert (command.result(), list(command.logs())) == (0, ["as submitted"])


def test_3_a_job_outlives_its_submitter(target, user):
    blocker = target.fill()
    submitter = user.script(
        f"""
        import os, farside

        def work():
            print("working")
            (farside.context().output_dir / "model.txt").write_text("weights")
            return 42

        print(farside.task(work, **{target.options!r}).submit().id, flush=True)
        os.kill(os.getpid(), 9)
        """,
        status=-signal.SIGKILL,
    )
    blocker.cancel()
    job = farside.job(submitter.stdout.strip())
    assert (job.result(), job.status().state, list(job.logs())) == (42, "succeeded", ["working"])
    assert [path.read_text() for path in job.download("fetched")] == ["weights"]


def test_4_an_attempt_runs_once_whatever_is_cut_off(target):
    def count(number):
        with open(farside.context().output_dir / "runs", "a") as runs:
            runs.write("ran\n")
        return number

    jobs = []
    for number in range(6):
        jobs += [target.task(count).submit(2 * number + n) for n in range(2)]
        target.cut_off()
    assert [job.result() for job in jobs] == list(range(12))
    assert {job.download(job.id)[0].read_text() for job in jobs} == {"ran\n"}


def test_5_a_job_says_why_it_waits_and_why_it_died(target):
    blocker = target.fill()
    job = target.command(["sleep", "100"], timeout=0.2).submit()
    assert job.status().state == "queued"
    assert job.status().message.startswith("Waiting for 1 CPU")
    blocker.cancel()
    assert job.wait().message == "Stopped at its time limit of 200ms; raise `timeout` for more."


def test_6_nothing_is_left_running(target):
    def litter():
        return subprocess.Popen(["sleep", "100"], start_new_session=True).pid

    assert not alive(target.task(litter, keep_warm=0).run())
    assert wait_for(lambda: not target.running())


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [("tpus", "v5e:4", "tpus"), ("cpus", 10**4, "10000 CPUs"), ("gpus", "Z900:3", "3 Z900 GPUs")],
)
def test_7_what_cannot_be_honoured_is_refused_by_name(target, option, value, named):
    with pytest.raises((farside.SpecError, farside.Unsatisfiable), match=named):
        target.task(print, **{option: value}).submit()
    assert farside.jobs() == []


def test_8_text_stays_text(target):
    texts = [
        "{'a':{b}}",
        "two $NAME",
        '"',
        "a = b=c",
        "$(touch x)`touch x`;",
        "%j $$ \\n",
        "",
        "é\n",
    ]
    program = (
        "import os, sys; print(ascii([sys.argv[1:], [os.environ[f'V{n}'] for n in range(8)]]))"
    )
    env, name = {f"V{n}": text for n, text in enumerate(texts)}, "../$(touch x) 'a' {b}"
    job = target.command(["python", "-c", program, *texts], env=env, name=name).submit()
    assert (job.result(), list(job.logs())) == (0, [ascii([texts, texts])])
    assert farside.job(name) == job
    assert target.task(lambda: [os.environ[name] for name in env], env=env).run() == texts
    assert not Path("x").exists()


def test_9_secrets_are_not_stored(target, home, monkeypatch):
    named, unnamed = os.urandom(8).hex(), os.urandom(8).hex()
    monkeypatch.setenv("TOKEN", named)
    monkeypatch.setenv("OTHER", unnamed)

    def holders():
        files = [path for path in home.rglob("*") if path.is_file()]
        return [f for f in files if any(s.encode() in f.read_bytes() for s in (named, unnamed))]

    def use():
        sys.stdout.write(f"length {len(os.environ['TOKEN'])}\n")
        signal.pause()

    task, blocker = target.task(use, secrets=["TOKEN"]), target.fill()
    job = task.submit()
    assert named not in str(task.plan())
    assert holders()
    for path in holders():
        assert (path.stat().st_mode & 0o777, "jobs" in path.relative_to(home).parts) == (
            0o600,
            False,
        )
    blocker.cancel()
    assert logged(reaches(job, "running"), "length") == f"length {len(named)}"
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert not any(named in word for command in commands for word in command)
    job.cancel()
    assert holders() == []
    wait_for(lambda: not any("TOKEN" in p.environ() for p in target.running() if alive(p.pid)))
