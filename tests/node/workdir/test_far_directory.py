"""A job's working directory on a server or a cluster, and its files on their way home."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support import git, logged, wait_for, write

import farside
from farside.backends.rpc.client import RpcClient

pytestmark = pytest.mark.slow


@pytest.fixture
def on(servers):
    git("init", "-q")
    return servers.target("far", "ssh://host-a")


def test_an_empty_folder_is_there_to_be_written_in(on):
    for name in ("workdir", "logs"):
        os.mkdir(name)
    farside.command("echo 1 > workdir/model; echo 2 > logs/x", on=on, outputs="workdir").run()
    assert Path("workdir/model").read_text() == "1\n"


def test_a_file_beside_the_script_that_git_ignores_is_named(on):
    write(".gitignore", "data\n")
    write("data/x", "")
    write("train.py", "from pathlib import Path\nopen(Path(__file__).parent / 'data/x')")
    status = farside.command(["train.py"], on=on).submit().wait()
    assert "data/x is on this machine, but was left behind" in status.message


def test_a_variable_that_is_set_only_here_is_named(on, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "hunter2")
    write("train.py", "import os\nos.environ['TRACKER_TOKEN']")
    status = farside.command(["train.py"], on=on).submit().wait()
    assert "TRACKER_TOKEN is set here, but was not passed on" in status.message
    assert "hunter2" not in status.message


@pytest.mark.parametrize("outputs", [[], ["--outputs=results"]])
def test_a_link_to_a_folder_that_the_target_lacks_becomes_a_folder(on, user, outputs):
    Path("../disk").mkdir()
    os.symlink(os.path.realpath("../disk"), "results")
    stderr = user.farside("run", f"--on={on}", *outputs, "sh", "-c", "echo 1 > results/f").stderr
    assert "The link results leads out of the project" in stderr
    assert "an empty folder there" in stderr
    assert farside.jobs()[0].files() == {"results/f": 2}
    assert os.listdir("../disk") == (["f"] if outputs else [])


def test_two_runs_that_append_to_one_file_lose_no_row(on, user, servers):
    write("results.csv", "header\n")
    go = servers.folder / "go"
    script = f"echo $0 >> results.csv; echo up; until [ -e {go} ]; do sleep 0.05; done"
    words = "-m", "farside", "run", f"--on={on}", "--cpus=0.5", "--outputs=results.csv"
    with (
        user.start(*words, "sh", "-c", script, "a") as first,
        user.start(*words, "sh", "-c", script, "b") as second,
    ):
        assert (first.stdout.readline(), second.stdout.readline()) == ("up\n", "up\n")
        go.touch()
        stderr = first.communicate()[1] + second.communicate()[1]
    assert "Kept your results.csv, since it changed here since the submit" in stderr
    assert Path("results.csv").read_text() in ("header\na\n", "header\nb\n")
    versions = {job.download(f"../{job.id}")[0].read_text() for job in farside.jobs()}
    assert versions == {"header\na\n", "header\nb\n"}


def test_a_change_that_keeps_size_and_time_is_an_output(on):
    write("table", "old")
    script = "cp -p table copy; printf new > table; touch -r copy table"
    farside.command(script, on=on, outputs="table").run()
    assert Path("table").read_text() == "new"


def test_many_files_come_in_one_round_trip(on, monkeypatch):
    script = "mkdir out; for n in $(seq 2000); do echo $n > out/$n; done"
    job = farside.command(script, on=on, outputs="out").submit()
    job.wait()
    calls = []
    call = RpcClient._call

    def counting(*args, **kwargs):
        calls.append(args)
        return call(*args, **kwargs)

    monkeypatch.setattr(RpcClient, "_call", counting)
    assert len(job.download("../got")) == 2000
    assert Path("../got/out/2000").read_text() == "2000\n"
    assert len(calls) == 2  # The list, and the files.


def test_a_resume_on_another_target_keeps_times_and_links(on):
    save = "mkdir ck; echo 2 > ck/b; echo 1 > ck/a; touch -d 2020-01-01 ck/a; ln -s b ck/last"
    first = farside.command(save, on=on).submit()
    first.wait()
    look = "ls -tr ck | head -n 1; readlink ck/last; cat ck/last"
    second = farside.command(look, resume_from=first).submit()
    assert list(second.logs(follow=True)) == ["a", "b", "2"]


def test_a_resume_takes_along_what_a_local_job_wrote_in_place(on):
    write(".gitignore", "state\n")
    first = farside.command("echo 7 > state").submit()
    first.wait()
    second = farside.command("cat state", on=on, resume_from=first).submit()
    assert list(second.logs(follow=True)) == ["7"]


def test_outputs_come_back_after_the_runner_is_killed(cluster):
    task = farside.command("echo 1 > model; echo up; exec sleep 600", on="slurm", outputs="model")
    job = task.submit()
    logged(job, "up")

    def sleeper():
        for process in psutil.process_iter(["cmdline", "environ"]):
            is_ours = (process.info["environ"] or {}).get("FARSIDE_JOB_ID") == job.id
            if is_ours and process.info["cmdline"][:1] == ["sleep"]:
                return process
        return None

    wait_for(sleeper).parent().send_signal(signal.SIGKILL)
    assert job.wait().reason == "lost"
    assert [path.read_text() for path in job.download("got")] == ["1\n"]


def test_a_file_system_with_no_hard_links_gets_copies(home, servers):
    """The server's farside runs under a Python whose `os.link` fails as BeeGFS's does."""
    library = write(
        servers.folder / "no_links.c",
        """
        #include <errno.h>
        int link(const char *a, const char *b) { errno = EXDEV; return -1; }
        int linkat(int a, const char *b, int c, const char *d, int e) { errno = EXDEV; return -1; }
        """,
    )
    assert os.system(f"cc -shared -fPIC -o {library}.so {library}") == 0
    python = servers.folder / "python"
    write(python, f'#!/bin/sh\nLD_PRELOAD={library}.so exec /usr/bin/python3 "$@"\n').chmod(0o755)
    on = servers.target("far", "ssh://host-a", python=str(python))
    write("data/small", "x")
    write("data/large", "x" * 40 * 2**20)
    script = "ln data/small second || cat data/* | wc -c > model"
    farside.command(script, on=on, inputs="data", outputs="model").run()
    assert Path("model").read_text() == f"{40 * 2**20 + 1}\n"
