"""The ways in which an attempt ends, and what is recorded of each."""

import atexit
import ctypes
import inspect
import os
import signal
import sys
import threading

import pytest
from support import MIB, alive, logged, reaches, write

import farside
from farside.model.interaction import JUPYTER, PIPE, TERMINAL, Interaction
from farside.model.receipt import advice
from farside.model.status import State, Status, Usage


def ending(job):
    status = job.wait()
    return status.state, status.reason, status.exit_code


@pytest.mark.parametrize(
    ("function", "expected", "message"),
    [
        (lambda: 1, ("succeeded", None, 0), "Succeeded."),
        (lambda: sys.exit(), ("succeeded", None, 0), "Succeeded."),
        (lambda: 1 / 0, ("failed", "exception", 1), "Raised ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), ("failed", "exit", 3), "Exited with status 3."),
        (lambda: os._exit(0), ("failed", "exit", 1), "exited before the function returned"),
        (lambda: os.kill(os.getpid(), 9), ("failed", "signal", 137), "SIGKILL (Killed), not from"),
        (lambda: os.killpg(0, 15), ("failed", "signal", 143), "Killed by SIGTERM"),
    ],
)
def test_a_functions_ending(home, function, expected, message):
    job = farside.task(function).submit()
    assert ending(job) == expected
    assert message in job.status().message


def test_a_job_is_preempted_though_it_gets_its_sigterm_before_its_runner(home):
    then_the_runner = '(trap "" TERM; while kill -0 $$; do sleep 0.01; done; kill -TERM $PPID)'
    job = farside.command(["sh", "-c", f"{then_the_runner} & kill -TERM $$"]).submit()
    assert job.wait().reason == "preempted"


def test_a_failed_command_raises_with_its_status(home):
    with pytest.raises(farside.JobFailed, match="Exited with status 137") as caught:
        farside.command("exit 137").run()
    assert (caught.value.status.reason, type(caught.value)) == ("exit", farside.JobFailed)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["no-such-program"], "not found"), (["./data"], "chmod +x"), (["ls -l"], "its own argument")],
)
def test_a_command_that_cannot_start(home, words, cause):
    write("data", "")
    job = farside.command(words).submit()
    assert ending(job) == ("failed", "setup", 125)
    assert cause in job.status().message


def crash_here():
    print("last words", end="")
    ctypes.string_at(0)


@pytest.mark.parametrize("kind", ["warm", "cold", "command"])
def test_a_segfault_shows_its_python_stack(home, kind):
    if kind == "command":
        write("crash.py", f"import ctypes\n{inspect.getsource(crash_here)}crash_here()")
        job = farside.command(["crash.py"]).submit()
    else:
        job = farside.task(crash_here, preload=kind == "warm").submit()
    assert ending(job) == ("failed", "signal", 139)
    assert "SIGSEGV (Segmentation fault) in string_at at " in job.status().message
    assert "last words" in job.logs()
    assert any(line.endswith("in crash_here") for line in job.logs())


def test_a_timeout_counts_only_running_time(gate):
    first = farside.command(["sleep", "100"], cpus=2, timeout=1.5).submit()
    second = farside.command(["true"], timeout=1).submit()
    assert ending(first) == ("failed", "timeout", 124)
    assert ending(second) == ("succeeded", None, 0)


def test_a_wait_that_times_out_leaves_the_job_running(gate):
    job = farside.task(gate).submit("done")
    for wait in (job.wait, job.result):
        with pytest.raises(farside.WaitTimeout) as caught:
            wait(0.05)
    assert isinstance(caught.value, TimeoutError)
    gate.open()
    assert job.result() == "done"


def test_cancel_ends_every_descendant_before_the_slot_is_reused(home):
    write(
        "tree.py",
        """
        import multiprocessing, os, signal, subprocess, sys

        def worker(name):
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(1, f"{name} {os.getpid()}\\n".encode())
            signal.pause()

        if sys.argv[1:] == ["child"]:
            multiprocessing.get_context("fork").Process(target=worker, args=["worker"]).start()
        elif not os.fork():
            if os.fork():
                os._exit(0)
            worker("daemon")
        else:
            subprocess.run([sys.executable, __file__, "child"], env={})
        """,
    )
    job = farside.command(["tree.py"], cpus=2).submit()
    pids = [int(logged(job, name).split()[1]) for name in ("worker", "daemon")]
    successor = farside.task(lambda: [pid for pid in pids if alive(pid)]).submit()
    job.cancel()
    assert not any(map(alive, pids))
    assert ending(job) == ("cancelled", None, 143)
    assert successor.result() == []
    with pytest.raises(farside.JobCancelled):
        job.result()


def test_a_job_that_asks_whether_it_is_stopping_can_save_its_work(home):
    def train():
        context = farside.context()
        while not context.stopping:
            print("training")
            signal.pause()
        (context.output_dir / "state").write_text("saved")

    job = farside.task(train).submit()
    logged(job, "training")
    job.cancel()
    assert job.status().state == "cancelled"
    assert job.download()[0].read_text() == "saved"


def test_a_job_that_is_cancelled_in_the_queue_never_runs(gate):
    running = reaches(farside.task(gate, cpus=2).submit(), "running")
    queued = farside.command(["touch", "ran"]).submit()
    queued.cancel()
    gate.open()
    running.wait()
    assert queued.status().message == "Cancelled before it started."
    assert not os.path.exists("ran")


def test_cancelling_a_finished_job_changes_nothing(home):
    job = farside.command(["true"]).submit()
    job.wait()
    job.cancel()
    assert job.status().state == "succeeded"


@pytest.fixture
def flaky(home):
    """A task that raises in its first two attempts."""

    def work():
        context = farside.context()
        print("attempt", context.attempt)
        farside.report(attempt=context.attempt)
        (context.checkpoint_dir / str(context.attempt)).touch()
        assert context.attempt == 3
        return sorted(os.listdir(context.checkpoint_dir))

    return farside.task(work, retries=2)


def test_an_exception_is_not_retried_unless_chosen(flaky):
    assert flaky.submit().wait().attempt == 1


def test_retries_stop_at_their_number(flaky):
    assert flaky.options(retry_on="exception", retries=1).submit().wait().attempt == 2


def test_logs_metrics_and_checkpoints_last_across_attempts(flaky):
    job = flaky.options(retry_on="exception").submit()
    printed = [line for line in job.logs(follow=True) if line.startswith("attempt")]
    assert printed == ["attempt 1", "attempt 2", "attempt 3"]
    assert job.result() == ["1", "2", "3"]
    assert len(job.metrics()) == 3


def test_outputs_are_kept_as_they_were_even_after_a_failure(user):
    script = "mkdir -p runs/a; echo 1 > runs/a/m.pt; echo 2 > top.pt; chmod +x top.pt; >no; exit 1"
    job = farside.command(script, outputs=["*.pt", "runs", "*.png"]).submit()
    job.wait()
    write("top.pt", "overwritten")
    copies = {str(path): path.read_text() for path in job.download("got")}
    assert copies == {"got/top.pt": "2\n", "got/runs/a/m.pt": "1\n"}
    assert os.access("got/top.pt", os.X_OK)
    assert not os.access("got/runs/a/m.pt", os.X_OK)
    assert "'*.png' matched no file" in user.farside("logs", job.id).stderr


def test_a_run_closes_with_a_receipt(home, capfd):
    def work():
        import time

        held = b"x" * 100 * MIB
        while time.process_time() < 0.3:
            pass
        return len(held)

    farside.task(work, cpus=2, memory=4, name="busy").run()
    opening, receipt, better = capfd.readouterr().err.splitlines()
    job = farside.job("busy")
    usage = job.status().usage
    assert opening == f"farside: job {job.id} (busy) on local: 2 CPUs, 4 GiB of memory"
    assert " of 2, peak memory 1" in receipt and receipt.endswith(" MiB of 4 GiB")
    assert better.startswith("farside: A better request would be ") and "memory=256MiB" in better
    assert usage.cpu_seconds >= 0.3
    assert usage.wall_seconds >= 0.25
    assert usage.peak_memory > 100 * MIB


@pytest.mark.parametrize(
    ("cpus", "memory", "busy", "peak", "better"),
    [
        (8, 16, 1.0, 9000, "cpus=1"),
        (2, 16, 1.9, 1000, "memory=2GiB"),
        (2, 1, 1.9, 1000, "memory=2GiB"),
        (16, 64, 3.5, 300, "cpus=4, memory=512MiB"),
        (2, 2, 1.5, 1000, None),
        (None, None, 0.1, 10, None),
    ],
)
def test_advice_only_where_request_and_use_are_far_apart(cpus, memory, busy, peak, better):
    usage = Usage(peak_memory=peak * MIB, cpu_seconds=100 * busy, wall_seconds=100)
    status = Status(State.SUCCEEDED, "", usage=usage)
    expected = f"A better request would be {better}." if better else None
    assert advice(status, farside.Resources(cpus, memory)) == expected


@pytest.mark.parametrize(
    ("kind", "is_advised"), [(PIPE, True), (TERMINAL, False), (JUPYTER, False)]
)
def test_a_session_is_not_advised_to_ask_for_less(kind, is_advised):
    status = Status(State.SUCCEEDED, "", usage=Usage(peak_memory=70 * MIB, wall_seconds=100))
    given = advice(status, farside.Resources(4, 16), Interaction(kind, linger=60))
    assert bool(given) == is_advised


def test_a_value_survives_a_bad_ending_after_it(home):
    def work():
        atexit.register(ctypes.string_at, 0)
        return "model"

    with pytest.raises(farside.JobFailed, match=r"SIGSEGV.*The function had returned") as caught:
        farside.task(work).run()
    assert caught.value.value == "model"


@pytest.mark.slow
def test_an_exception_shows_while_a_thread_keeps_the_job_alive(user):
    def work():
        threading.Thread(target=threading.Event().wait, args=[100]).start()
        raise ValueError("the real bug")

    job = farside.task(work).submit()
    assert logged(job, "ValueError") and job.status().state == "running"
    with user.start("-m", "farside", "logs", "-f", job.id) as follower:
        assert any("a thread or process that it started" in line for line in follower.stderr)
        job.cancel()
    assert job.status().message == "Cancelled. Before that: Raised ValueError: the real bug"
