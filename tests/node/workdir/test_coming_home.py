"""Links, databases, deletions and permissions, as a job's files reach the user's folder."""

import os
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from support import git, write

import farside

FILL = """
    import os, sqlite3, sys
    database = sqlite3.connect("runs.db")
    database.execute("pragma journal_mode=wal")
    database.execute("create table if not exists runs (text)")
    database.executemany("insert into runs values (?)", [("x" * 500,)] * 1500)
    database.commit()
    os._exit(int(sys.argv[1]))
    """


@pytest.fixture(params=["local", pytest.param("ssh", marks=pytest.mark.slow)])
def on(request, home):
    git("init", "-q")
    if request.param == "local":
        return "local"
    return request.getfixturevalue("servers").target("far", "ssh://host-a")


def rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        return database.execute("select count(*) from runs").fetchone()[0]


def test_a_databases_log_goes_where_the_database_goes(on, user):
    write("fill.py", FILL)
    words = "run", f"--on={on}", "--outputs=runs.db", "fill.py"
    user.farside(*words, "0")
    assert rows_in("runs.db") == 1500

    user.farside(*words, "1", status=1)
    assert not list(Path().glob("runs.db-*"))
    assert rows_in("runs.db") == 1500

    user.run("fill.py", "0")  # It leaves a log, which the job must have too.
    user.farside(*words, "0")
    assert rows_in("runs.db") == 4500


def test_a_latest_link_is_moved_and_not_written_through(on):
    write(".gitignore", "ck\n")
    write("ck/s0/w", "0\n")
    os.symlink("s0", "ck/latest")
    line = "cat ck/latest/w > seen; mkdir ck/s1; echo 1 > ck/s1/w; ln -s s1 ck/new; "
    line += "mv -T ck/new ck/latest"
    task = farside.command(line, on=on, inputs="ck", outputs=["ck", "seen"])
    task.run()
    assert (Path("seen").read_text(), Path("ck/s0/w").read_text()) == ("0\n", "0\n")
    assert (os.readlink("ck/latest"), Path("ck/s1/w").read_text()) == ("s1", "1\n")

    (job,) = farside.jobs()
    job.download("../alone", "ck/latest")
    assert not Path("../alone/ck/latest").is_symlink()
    assert Path("../alone/ck/latest/w").read_text() == "1\n"

    write("../linked/ck/s0/w", "0\n")
    os.symlink("s0", "../linked/ck/latest")
    job.download("../linked", "ck/latest")
    assert Path("../linked/ck/s0/w").read_text() == "0\n"


def test_outputs_that_a_job_deleted_are_moved_away(on, home, user):
    for number in range(3):
        write(f"shards/{number}", "old\n")
    line = "rm -r shards; mkdir shards; echo new > shards/0"
    stderr = user.farside("run", "-q", f"--on={on}", "--outputs=shards", "sh", "-c", line).stderr
    assert os.listdir("shards") == ["0"]
    assert "which the job deleted" in stderr
    assert [path.read_text() for path in home.glob("jobs/*/replaced/**/shards/*")] == ["old\n"] * 3


def test_permissions_are_those_of_a_plain_run(on):
    line = "mkdir out; echo 1 > out/open; echo 2 > out/key; chmod 600 out/key"
    umask = os.umask(0o022)
    try:
        farside.command(line, on=on, outputs="out").run()
        farside.jobs()[0].download("../got")
    finally:
        os.umask(umask)
    for top in (".", "../got"):
        modes = [os.stat(f"{top}/{path}").st_mode for path in ("out", "out/open", "out/key")]
        assert list(map(stat.S_IMODE, modes)) == [0o755, 0o644, 0o600]
