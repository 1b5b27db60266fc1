"""What a local job's renames, deletions and rewrites do to the user's folder at its end."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import git, write

import farside


def test_a_file_that_a_job_renames_keeps_its_contents(home):
    write("log", "old\n")
    farside.command("mv log log.1; echo new > log", outputs="model").run()
    assert (Path("log.1").read_text(), Path("log").read_text()) == ("old\n", "new\n")
    assert not Path("log.1").is_symlink()


def test_a_resumed_job_leaves_a_later_edit_of_a_file_that_it_did_not_touch(home):
    line = "test -e notes.md || echo first > notes.md; echo run >> model"
    first = farside.command(line, outputs="model").submit()
    first.wait()
    write("notes.md", "edited\n")
    farside.command(line, outputs="model", resume_from=first).run()
    assert (Path("notes.md").read_text(), Path("model").read_text()) == ("edited\n", "run\nrun\n")


def test_a_path_that_cannot_be_placed_holds_up_no_other(user):
    write("out", "a file\n")
    line = "echo new > model; rm out; mkdir out; echo 1 > out/a"
    stderr = user.farside("run", "-q", "--outputs=model", "sh", "-c", line).stderr
    (job,) = farside.jobs()
    assert (Path("model").read_text(), Path("out").read_text()) == ("new\n", "a file\n")
    assert "could not all be put in place" in stderr

    write("../dest/out", "a file\n")
    with pytest.raises(farside.Error, match="dest/out is a file here and a folder in the job"):
        job.download("../dest", ".")
    assert Path("../dest/model").read_text() == "new\n"


def test_a_failed_job_deletes_nothing(home):
    write("shards/0", "old\n")
    farside.command("rm -r shards; exit 1", outputs="shards").submit().wait()
    assert Path("shards/0").read_text() == "old\n"


def test_a_file_that_a_job_moves_out_of_its_directory_outlasts_the_job(user):
    write("data/x.bin", "only copy")
    os.mkdir("../archive")
    job = farside.task(shutil.move, outputs="model").submit("data/x.bin", "../archive/x.bin")
    job.wait()
    user.farside("rm", job.id)
    assert Path("../archive/x.bin").read_text() == "only copy"


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("echo 2,new >> r.csv", "id,v\n1,old\n2,new\n"),
        ("echo 2,new >> r.csv; sed -i s/old/corrected/ r.csv", "id,v\n1,corrected\n2,new\n"),
        ("rm r.csv; echo a-longer-first-row >> r.csv", "a-longer-first-row\n"),
    ],
)
def test_a_table_that_is_rewritten_is_not_taken_for_appended(home, is_tracked, line, expected):
    git("init", "-q")
    write("r.csv", "id,v\n1,old\n")
    if is_tracked:
        git("add", "r.csv")
    farside.command(line, outputs="model").run()
    assert Path("r.csv").read_text() == expected


def test_a_large_folder_that_a_job_renames_is_renamed(home):
    for number in range(2100):
        write(f"big/{number}", "old")

    def start_afresh():
        os.rename("big", "big_old")
        os.mkdir("big")
        Path("big/1").write_text("new")

    farside.task(start_afresh, outputs="model").run()
    assert (os.listdir("big"), Path("big/1").read_text()) == (["1"], "new")
    assert (len(os.listdir("big_old")), Path("big_old/1").read_text()) == (2100, "old")


def test_a_job_has_its_files_though_its_clock_is_behind_that_of_the_file_system(home):
    job = farside.command("echo weights > model").submit()
    job.wait()
    events = home / f"jobs/{job.id}/attempt-1/runner.jsonl"
    as_written = [json.loads(line) for line in events.read_text().splitlines()]
    an_hour_behind = [{**event, "time": event["time"] - 3600} for event in as_written]
    events.write_text("".join(f"{json.dumps(event)}\n" for event in an_hour_behind))
    assert job.files() == {"model": 8}
