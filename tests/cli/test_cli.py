"""The `farside` command, as a user at a shell meets it."""

import signal
import subprocess
from pathlib import Path

import pytest
from support import logged, reaches, write

import farside
from farside.cli import listing
from farside.model.status import Status, Usage

UNTIL_GATE_OPENS = "until [ -e gate ]; do sleep .05; done"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["sh", "-c", "exit 7"], 7, "Exited with status 7."),
        (["sh", "-c", "kill -USR1 $$"], 138, "Killed by SIGUSR1"),
        (["--timeout", "0.1", "sleep", "100"], 124, "time limit"),
        (["no-such-program"], 125, "not found"),
        (["-q", "no-such-program"], 125, "not found"),
        (["--cpus", "64", "true"], 125, "asks for 64 CPUs"),
        (["--memory", "512", "true"], 125, "write 512MiB or 512GiB"),
        (["--memroy", "4G", "true"], 125, "--memory"),
        (["-f", "missing.yaml"], 125, "missing.yaml cannot be read"),
        ([], 125, "There is nothing to run"),
    ],
)
def test_a_failed_run_has_its_exit_status_and_a_message(user, words, status, message):
    done = user.farside("run", *words, status=status)
    assert done.stdout == ""
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_scripts_flags_are_its_own(user):
    write(
        "tool.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        train = parser.add_subparsers().add_parser("train")
        train.set_defaults(action="train")
        for flag in ("--cpus", "-f", "--name"):
            train.add_argument(flag, default="unset")
        train.add_argument("rest", nargs="*")
        print(ascii(parser.parse_args()))
        """,
    )
    args = ["train", "--cpus", "99", "-f", "x", "--", "{'a':1}", "a $NAME", "--help", b"\xff"]
    direct = user.run("tool.py", *args).stdout
    for before in (["python"], ["--cpus", "1", "--", "python"], []):
        assert user.farside("run", *before, "tool.py", *args).stdout == direct


@pytest.mark.parametrize(
    "words", [["-v", "run"], ["run", "-v"], ["run", "--verbose"], ["-v", "run", "-v"]], ids=" ".join
)
def test_verbose_turns_on_the_debug_log_before_or_after_the_commands_name(user, words):
    done = user.farside(*words, "echo", "hi")
    assert done.stdout == "hi\n"
    assert done.stderr.count("asking local for offers") == 1


def test_verbose_after_the_jobs_command_is_the_jobs_own(user):
    done = user.farside("run", "echo", "-v", "--verbose")
    assert done.stdout == "-v --verbose\n"
    assert "farside debug" not in done.stderr


def test_verbose_may_follow_the_job_of_another_command(user):
    job = farside.command(["true"]).submit()
    job.wait()
    assert "removing 1 job" in user.farside("rm", job.id, "-v").stderr


def start_run_at_the_gate(user):
    """Start `farside run`, and return its process once its job is waiting for the gate."""
    client = user.start("-m", "farside", "run", "sh", "-c", f"echo up; {UNTIL_GATE_OPENS}")
    assert client.stdout.readline() == "up\n"
    return client


def test_ctrl_c_cancels(user):
    with start_run_at_the_gate(user) as client:
        client.send_signal(signal.SIGINT)
        assert client.wait() == 130
        assert "cancelled" in client.stderr.read()
    assert farside.jobs()[0].status().state == "cancelled"


def test_a_closed_terminal_does_not_cancel(user, gate):
    with start_run_at_the_gate(user) as client:
        client.send_signal(signal.SIGHUP)
    gate.open()
    assert farside.jobs()[0].result() == 0


def test_ctrl_c_cancels_run_but_not_result(user, gate):
    script = """
        import farside
        task = farside.command("echo up; until [ -e gate ]; do sleep .05; done")
        job = task.submit()

        def wait_for_result():
            print("up", flush=True)
            job.result()

        for wait in (task.run, wait_for_result):
            try:
                wait()
            except KeyboardInterrupt:
                pass
        """
    with user.start(write("main.py", script)) as client:
        for _ in range(2):
            assert client.stdout.readline() == "up\n"
            client.send_signal(signal.SIGINT)
    gate.open()
    assert [job.wait().state for job in farside.jobs()] == ["cancelled", "succeeded"]


def test_run_says_why_it_waits(user, gate):
    reaches(farside.task(gate, cpus=2).submit(), "running")
    with user.start("-m", "farside", "run", "true") as client:
        assert "(true) on local: 1 CPU (not confined), no memory limit" in client.stderr.readline()
        assert "Waiting for 1 CPU (0 of 2 free); 1st in the queue." in client.stderr.readline()
        gate.open()
        assert client.wait() == 0


def test_piped_input_is_not_dropped_in_silence(user):
    with open(write("input", "data")) as data:
        assert "stdin is empty" in user.farside("run", "cat", stdin=data).stderr


def detach_failing_job(user):
    """Submit a job that prints, writes an output and exits with 3, once the gate is open."""
    script = f'{UNTIL_GATE_OPENS}; echo out; echo m > "$FARSIDE_OUTPUT_DIR/m"; exit 3'
    done = user.farside("run", "-d", "--name", "n", "--labels", "a=1", "sh", "-c", script)
    return done.stdout.strip()


@pytest.fixture
def failed_id(user, gate):
    """The id of that job, which has ended."""
    gate.open()
    id = detach_failing_job(user)
    farside.job(id).wait()
    return id


def test_wait_times_out_and_later_exits_as_the_job_did(user, gate):
    id = detach_failing_job(user)
    assert "will go on" in user.farside("wait", "--timeout", "0", id, status=124).stderr
    gate.open()
    assert "failed (exit)" in user.farside("wait", "n", status=3).stderr


def test_show_tells_how_a_job_ended(user, failed_id):
    shown = user.json("show", failed_id)
    expected = {
        "id": failed_id,
        "name": "n",
        "state": "failed",
        "reason": "exit",
        "exit_code": 3,
        "attempt": 1,
        "notifications": [],
    }
    assert {key: shown[key] for key in expected} == expected
    assert shown["usage"]["wall_seconds"] > 0
    assert "Exited with status 3." in user.farside("show", failed_id).stdout


def test_ls_prints_the_json_of_show_for_the_jobs_that_match(user, failed_id):
    shown = user.json("show", failed_id)
    for name in ("notifications", "value", "entries", "packages", "image", "place", "cache"):
        del shown[name]
    assert user.json("ls", "--labels", "a=1", "--state", "failed") == [shown]
    assert user.json("ls", "--labels", "a=2") == []


def test_a_detached_jobs_log_and_outputs_can_be_had(user, failed_id):
    assert user.farside("logs", "-f", failed_id).stdout == "out\n"
    assert user.farside("get", failed_id).stdout == f"{failed_id}/m\n"


def test_rm_takes_a_job_only_once_it_has_ended(user, home, gate):
    id = detach_failing_job(user)
    assert "cancel it first" in user.farside("rm", id, status=125).stderr
    gate.open()
    farside.job(id).wait()
    user.farside("rm", id)
    assert list((home / "jobs").iterdir()) == []
    assert "No job" in user.farside("show", id, status=125).stderr


def test_cancel_ends_the_jobs_that_it_names(user, gate):
    first, _, last = [farside.task(gate).submit() for _ in range(3)]
    logged(first, "at the gate")
    user.farside("cancel", first.id, last.id)
    assert first.status().state == "cancelled"
    assert last.status().state == "cancelled"


def test_a_forced_rm_takes_a_job_that_has_not_ended(user, gate):
    first, middle, last = [farside.task(gate).submit() for _ in range(3)]
    logged(middle, "at the gate")
    user.farside("rm", "--force", middle.id)
    assert farside.jobs() == [last, first]


@pytest.mark.slow
def test_rerun_has_the_old_code_and_the_new_options(user):
    write("count.py", "import os; print('old', os.cpu_count(), os.environ['A'])")
    user.farside("run", "--cpus", "1", "--env", "A=a", "count.py")
    write("count.py", "print('new')")
    assert user.farside("rerun", "count.py", "--cpus", "2", cwd="/").stdout == "old 2 a\n"


@pytest.mark.slow
def test_a_rerun_function_does_not_need_the_old_job(user):
    first = farside.task(lambda x: x + 1).submit(1)
    again = user.farside("rerun", "-d", first.id).stdout.strip()
    first.wait()
    user.farside("rm", first.id)
    assert farside.job(again).result() == 2


def test_ls_is_a_table_of_the_newest_and_shows_text_as_text(user):
    def work():
        raise ValueError("\x1b[2J[red]")

    farside.command(["true"]).run()
    job = farside.task(work).submit()
    job.wait()
    listed = user.farside("ls", "-n", "1")
    heading, row = listed.stdout.splitlines()
    assert heading.split() == ["ID", "NAME", "STATE", "TARGET", "AGE", "TIME", "MEMORY"]
    assert row.startswith(f"{job.id}  work  failed (exception)")
    assert row.endswith(r"Raised ValueError: \x1b[2J[red]")
    assert "--all lists the rest" in listed.stderr


def test_ls_shows_no_memory_for_a_job_whose_memory_was_never_seen(home):
    job = farside.command(["true"]).submit()
    status = Status(job.wait().state, "", usage=Usage(wall_seconds=2))
    assert listing._cells(job._handle, status)[-2:] == ["2s", ""]


def test_a_misspelt_job_gets_a_suggestion(user):
    farside.command(["true"], name="train").run()
    assert "Did you mean 'train'?" in user.farside("logs", "trian", status=125).stderr


@pytest.mark.slow
def test_completion_in_bash(home):
    job = farside.command(["true"], name="train").submit()
    script = """
        eval "$(_FARSIDE_COMPLETE=bash_source farside)"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _farside_completion farside; echo "${COMPREPLY[@]}"
        """

    def complete(*words):
        return subprocess.check_output(["bash", "-c", script, "bash", "farside", *words], text=True)

    assert complete("re") == "rerun\n"
    assert complete("run", "--mem") == "--memory\n"
    assert complete("logs", "tr") == "train\n"
    assert complete("cancel", job.id[:3]) == f"{job.id}\n"


def test_every_public_name_loads():
    assert [name for name in farside.__all__ if getattr(farside, name).__name__ != name] == []


def test_the_package_is_marked_as_typed():
    assert Path(farside.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize(("redirection", "stdout"), [(">&-", ""), ("2>&-", "hi\n")])
def test_a_closed_stream_is_no_error(home, redirection, stdout):
    line = f"farside run echo hi {redirection}"
    assert subprocess.check_output(line, shell=True, text=True) == stdout
