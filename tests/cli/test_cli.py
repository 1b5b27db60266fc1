import os
import signal
import subprocess

import pytest
from support import logged, reaches, write

import farside


@pytest.mark.parametrize(
    ("words", "status", "said"),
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
def test_exit_statuses(user, words, status, said):
    done = user.farside("run", *words, status=status)
    assert done.stdout == ""
    assert said in done.stderr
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


def start_waiting(user):
    client = user.start(
        "-m", "farside", "run", "sh", "-c", "echo up; until [ -e gate ]; do sleep .05; done"
    )
    assert client.stdout.readline() == "up\n"
    return client


def test_ctrl_c_cancels(user):
    with start_waiting(user) as client:
        client.send_signal(signal.SIGINT)
        assert client.wait() == 130
        assert "cancelled" in client.stderr.read()
    assert farside.jobs()[0].status().state == "cancelled"


def test_a_closed_terminal_does_not_cancel(user, gate):
    with start_waiting(user) as client:
        client.send_signal(signal.SIGHUP)
    gate.open()
    assert farside.jobs()[0].result() == 0


def test_ctrl_c_cancels_run_but_not_result(user, gate):
    script = """
        import farside
        task = farside.command("echo up; until [ -e gate ]; do sleep .05; done")
        job = task.submit()
        for wait in (task.run, lambda: print("up", flush=True) or job.result()):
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


def test_a_detached_job_from_start_to_removal(user, home, gate):
    script = (
        'until [ -e gate ]; do sleep .05; done; echo out; echo m > "$FARSIDE_OUTPUT_DIR/m"; exit 3'
    )
    id = user.farside(
        "run", "-d", "--name", "n", "--labels", "a=1", "sh", "-c", script
    ).stdout.strip()
    assert "will go on" in user.farside("wait", "--timeout", "0", id, status=124).stderr
    assert "cancel it first" in user.farside("rm", id, status=125).stderr
    gate.open()
    assert "failed (exit)" in user.farside("wait", "n", status=3).stderr
    shown = user.json("show", id)
    assert [shown[key] for key in ("id", "name", "state", "reason", "exit_code", "attempt")] == [
        *(id, "n", "failed", "exit", 3, 1)
    ]
    assert shown["usage"]["wall_seconds"] > 0
    assert shown.pop("notifications") == []
    assert user.json("ls", "--labels", "a=1", "--state", "failed") == [shown]
    assert user.json("ls", "--labels", "a=2") == []
    assert "Exited with status 3." in user.farside("show", id).stdout
    assert user.farside("logs", "-f", id).stdout == "out\n"
    assert user.farside("get", id).stdout == f"{id}/m\n"
    user.farside("rm", id)
    assert list((home / "jobs").iterdir()) == []
    assert "No job" in user.farside("show", id, status=125).stderr


def test_cancel_and_forced_removal(user, gate):
    jobs = [farside.task(gate).submit() for _ in range(3)]
    logged(jobs[0], "at the gate")
    user.farside("cancel", jobs[0].id, jobs[2].id)
    assert [jobs[n].status().state for n in (0, 2)] == ["cancelled"] * 2
    user.farside("rm", "--force", jobs[1].id)
    assert farside.jobs() == [jobs[2], jobs[0]]


@pytest.mark.slow
def test_rerun_has_the_old_code_and_the_new_options(user):
    write("count.py", "import os; print('old', os.cpu_count(), os.environ['A'])")
    user.farside("run", "--cpus", "1", "--env", "A=a", "count.py")
    write("count.py", "print('new')")
    assert user.farside("rerun", "count.py", "--cpus", "2", cwd="/").stdout == "old 2 a\n"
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
    assert heading.split() == ["ID", "NAME", "STATE", "AGE", "TIME", "MEMORY"]
    assert row.startswith(f"{job.id}  work  failed (exception)")
    assert row.endswith(r"Raised ValueError: \x1b[2J[red]")
    assert "--all lists the rest" in listed.stderr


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


def test_import_and_help_load_little(user):
    listing = "import sys; {}; print(*sorted(m for m in sys.modules if m not in before))"
    program = "import sys; before = set(sys.modules); " + listing
    assert user.run("-c", program.format("import farside")).stdout == "farside\n"
    loaded = user.run("-c", program.format("import farside.cli")).stdout.split()
    assert not {"rich", "cloudpickle", "farside.client", "farside.node"} & set(loaded)


def test_every_public_name_loads():
    assert [name for name in farside.__all__ if getattr(farside, name).__name__ != name] == []
    assert os.path.exists(os.path.join(os.path.dirname(farside.__file__), "py.typed"))


@pytest.mark.parametrize(("closed", "left"), [(">&-", ""), ("2>&-", "hi\n")])
def test_a_closed_stream_is_no_error(home, closed, left):
    assert subprocess.check_output(f"farside run echo hi {closed}", shell=True, text=True) == left
