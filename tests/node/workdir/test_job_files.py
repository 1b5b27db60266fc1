"""Listing a job's files, fetching them, and what that does to the user's own."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, logged, write

import farside
from farside.model.errors import TargetError
from farside.model.patterns import Patterns
from farside.node.workdir.manifest import manifest_from_json
from farside.node.workdir.stream import BATCH_BYTES, FileRequest, read_parts, stream_parts

WRITES = """
    mkdir -p runs/1; echo 1 > model.pt; echo 22 > runs/1/loss.csv; echo 333 > 'odd [1].txt'
    echo 4444 > "$FARSIDE_CHECKPOINT_DIR/state"; echo 55555 > "$FARSIDE_OUTPUT_DIR/plot"
"""


def finished(line, **options):
    job = farside.command(line, **options).submit()
    job.wait()
    return job


def test_files_lists_paths_and_sizes(user):
    job = finished(WRITES, outputs="model.pt")
    assert user.json("files", job.id) == [
        {"path": "checkpoints/state", "size": 5},
        {"path": "model.pt", "size": 2},
        {"path": "odd [1].txt", "size": 4},
        {"path": "outputs/plot", "size": 6},
        {"path": "runs/1/loss.csv", "size": 3},
    ]
    assert user.farside("files", job.id).stdout.splitlines()[2].split() == ["2", "B", "model.pt"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["model.pt", "plot"]),
        (["--checkpoint"], ["state"]),
        (["--path=**/*.csv", "--path=odd [1].txt"], ["odd [1].txt", "runs/1/loss.csv"]),
        (["--path=./runs/"], ["runs/1/loss.csv"]),
        (["--path=plot"], ["plot"]),
        (
            ["--all"],
            ["checkpoints/state", "model.pt", "odd [1].txt", "outputs/plot", "runs/1/loss.csv"],
        ),
    ],
)
def test_get_copies_what_its_flags_choose(user, flags, expected):
    job = finished(WRITES, outputs="model.pt")
    printed = user.farside("get", job.id, "../got", *flags).stdout.splitlines()
    assert sorted(printed) == [f"../got/{path}" for path in expected]
    assert all(map(os.path.isfile, printed))


def test_a_pattern_that_matches_nothing_is_an_error(user):
    job = finished(WRITES, outputs="model.pt")
    stderr = user.farside("get", job.id, "--path=*.ckpt", status=125).stderr
    assert f"no file that matches '*.ckpt'; `farside files {job.id}`" in stderr


def test_files_above_the_working_directory_stay_inside_the_download(home):
    write("pyproject.toml", "")
    write("scripts/x", "")
    job = finished("echo 1 > ../result", workdir="scripts", outputs="model")
    assert job.files() == {"../result": 2}
    assert job.download("../got", ".") == [Path("../got/_parent/result")]


def test_a_download_puts_a_failed_jobs_file_beside_the_users(home, capsys):
    job = finished('printf cut > "$FARSIDE_OUTPUT_DIR/model.pt"; exit 1')
    write("model.pt", "good")
    assert job.download() == [Path(f"model.{job.id}.pt")]
    assert (Path("model.pt").read_text(), Path(f"model.{job.id}.pt").read_text()) == ("good", "cut")
    assert f"beside it, as model.{job.id}.pt" in capsys.readouterr().err


def test_a_download_replaces_another_jobs_and_keeps_that(home, capsys):
    jobs = [finished(f'printf {n} > "$FARSIDE_OUTPUT_DIR/model"') for n in (1, 2)]
    assert [job.download("got")[0].read_text() for job in jobs] == ["1", "2"]
    kept = capsys.readouterr().err.partition("is kept as ")[2].strip()
    assert Path(kept).read_text() == "1"


def test_a_change_that_keeps_size_and_time_counts_as_the_users(home):
    first, second = (finished(f'printf {n} > "$FARSIDE_OUTPUT_DIR/model"') for n in (1, 2))
    [path] = first.download("got")
    before = path.stat()
    path.write_text("x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second.download("got")
    assert path.read_text() == "x"


def test_a_running_job_can_be_fetched_again_and_again(home):
    go = os.path.abspath("../go")
    steps = f"echo 1 > m; echo one; until [ -e {go} ]; do sleep 0.01; done; echo 2 > m; echo two"
    job = farside.command(f"{steps}; exec sleep 600", outputs="m").submit()
    logged(job, "one")
    assert job.download("../got")[0].read_text() == "1\n"
    write(go, "")
    logged(job, "two")
    assert job.download("../got") == [Path("../got/m")]
    assert Path("../got/m").read_text() == "2\n"


def test_a_fetched_file_keeps_its_time_and_run_bit(home):
    job = finished("echo x > tool; chmod +x tool; touch -d 2020-01-01 tool", outputs="tool")
    [copy] = job.download("../got")
    assert (copy.stat().st_mtime, os.access(copy, os.X_OK)) == (os.stat("tool").st_mtime, True)


def test_a_file_that_is_replaced_between_its_parts_starts_anew(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"a" * (BATCH_BYTES + MIB))
    replacements = [b"b" * (BATCH_BYTES + 1)]

    def read(requests):
        parts = read_parts(lambda name: str(path), requests)
        if replacements:
            path.write_bytes(replacements.pop())
        return parts

    received = b""
    for part in stream_parts(read, [FileRequest("work/weights")]):
        received = received[: part.offset] + part.data
    assert received == path.read_bytes()


@pytest.mark.parametrize("name", ["job.json", "work/../../x", "outputs//etc/x", "/work/x", "work"])
def test_a_manifest_cannot_name_a_file_outside_the_jobs_folders(name):
    with pytest.raises(TargetError, match="outside its folders"):
        manifest_from_json({name: {}})


PARTS = st.lists(st.sampled_from(["a", "b.pt", ".c"]), min_size=1, max_size=3)
WILD = st.lists(st.sampled_from(["a", "*", "*.pt", "**", ".*", "?"]), min_size=1, max_size=3)


@given(parts=PARTS, wild=WILD)
def test_patterns_match_as_glob_does(tmp_path_factory, parts, wild):
    import glob

    top, path, pattern = tmp_path_factory.mktemp("tree"), "/".join(parts), "/".join(wild)
    write(top / path, "")
    found = [os.path.normpath(each) for each in glob.glob(f"{top}/{pattern}", recursive=True)]
    by_glob = any(f"{top}/{path}/".startswith(f"{each}/") for each in found)
    if wild[-1] != "**":  # There glob wants a folder, and farside takes a file too.
        assert Patterns([pattern]).match(path) == by_glob
    if by_glob and len(parts) > 1:
        assert Patterns([pattern]).may_match_below(parts[0])
