"""The conformance tests for promise 10: a job has one working directory, and loses nothing."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest

import farside
from farside.testing.harness import Harness, wait_for

# It counts its runs in a file, as a training script counts epochs in its checkpoint.
_COUNT_RUNS = "mkdir -p checkpoints; echo run >> checkpoints/runs; runs=$(wc -l < checkpoints/runs)"


def _shell(target: Harness, line: str, **options: object) -> farside.Task[..., int]:
    """A task that runs a line of shell, in which its first argument is `$1`."""
    return target.command(["sh", "-c", line, "sh"], **options)


def _texts(folder: str) -> dict[str, str]:
    """The text of each file below a folder, by its path from there."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


class WorkingDirectoryPromises:
    """A part of `Conformance`, which has the `target` fixture."""

    def test_10_a_retry_and_a_resume_find_what_was_written(self, target: Harness) -> None:
        link = 'test -e saved || ln -s "$FARSIDE_CHECKPOINT_DIR" saved; echo run >> saved/runs'
        script = (
            f"{_COUNT_RUNS}; {link}; echo $runs $(wc -l < saved/runs) > model; test $runs -gt 1"
        )
        task = _shell(target, script, outputs=["model", "saved"], retries=1, retry_on="exit")
        job = task.submit()
        assert job.result() == 0
        assert job.status().attempt == 2
        job.download("first")
        assert _texts("first") == {"model": "2 2\n", "saved/runs": "run\nrun\n"}

        resumed = task.options(resume_from=job, retries=0).submit()
        assert resumed.result() == 0
        assert [path.read_text() for path in resumed.download("second", "model")] == ["3 3\n"]
        assert job.download("third", "checkpoints")[0].read_text() == "run\nrun\n"

    def test_10_any_file_can_be_had_at_any_time(self, target: Harness) -> None:
        writes = 'mkdir a; echo 1 > a/unnamed; echo 22 > "$FARSIDE_CHECKPOINT_DIR/state"'
        writes += '; echo 333 > "$FARSIDE_OUTPUT_DIR/score"'
        job = _shell(target, f"{writes}; exec sleep 600").submit()
        sizes = {"a/unnamed": 2, "checkpoints/state": 3, "outputs/score": 4}
        wait_for(lambda: job.files() == sizes, 120)
        assert [path.read_text() for path in job.download("../running", "a/*")] == ["1\n"]
        assert job.status().state == "running"

        job.cancel()
        assert job.files() == sizes
        job.download("all", ".")
        job.download("checkpoint", checkpoint=True)
        job.download("outputs")
        assert {path: len(text) for path, text in _texts("all").items()} == sizes
        assert _texts("checkpoint") == {"state": "22\n"}
        assert _texts("outputs") == {"score": "333\n"}

    def test_10_a_job_has_only_its_own_outputs(self, target: Harness) -> None:
        Path("pyproject.toml").touch()
        Path("model").write_text("old")
        script = 'test "$1" = fail && exit 1; mkdir -p runs; echo $1 | tee model > runs/$1'
        jobs = _shell(target, script, outputs=["model", "runs"]).map(["a", "b", "fail"]).jobs
        for job in jobs:
            job.wait()
        for job in jobs:
            job.download(f"../{job.id}")
        assert [_texts(f"../{job.id}") for job in jobs] == [
            {"model": "a\n", "runs/a": "a\n"},
            {"model": "b\n", "runs/b": "b\n"},
            {},
        ]

    def test_10_a_failed_jobs_file_does_not_replace_the_users(self, target: Harness) -> None:
        Path("model").write_text("good")
        with pytest.raises(farside.JobFailed):
            _shell(target, "printf cut > model; exit 1", outputs="model").run()
        assert Path("model").read_text() == "good"
        assert farside.jobs()[0].download("failed")[0].read_text() == "cut"

    def test_10_bringing_files_home_keeps_every_version(self, target: Harness) -> None:
        for name in ("edited", "untouched"):
            Path(name).write_text("before")
        options = {**target.options, "outputs": ["edited", "untouched"], "name": "writer"}
        task = f"farside.command('printf job | tee edited > untouched', **{options!r})"
        blocker = target.fill()
        program = [sys.executable, "-c", f"import farside; {task}.run()"]
        with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as client:
            wait_for(lambda: farside.jobs(name="writer"))
            Path("edited").write_text("by the user")
            blocker.cancel()
            _, stderr = client.communicate()
        assert client.returncode == 0, stderr
        assert Path("edited").read_text() == "by the user"
        assert Path("untouched").read_text() == "job"
        _, _, from_path_on = stderr.partition("the earlier one is kept as ")
        earlier_version = Path(from_path_on.splitlines()[0])
        assert earlier_version.read_text() == "before"
        assert f"`farside get {farside.job('writer').id} --path edited`" in stderr
        assert farside.job("writer").download("jobs", "edited")[0].read_text() == "job"

    def test_10_a_jobs_inputs_are_its_own(self, target: Harness) -> None:
        Path("data").mkdir()
        Path("data/train").write_text("good\n")
        Path("data/test").write_text("good\n")
        harm = "echo x > data/cache; echo bad > t; mv t data/train; echo bad >> data/test"
        assert _shell(target, f"set -e; {harm}", inputs="data").run() == 0
        reader = _shell(target, "ls data; cat data/*", inputs="data").submit()
        assert list(reader.logs(follow=True)) == ["test", "train", "good", "good"]
        assert _texts("data") == {"test": "good\n", "train": "good\n"}

    def test_10_an_input_that_is_an_output_seeds_the_job(self, target: Harness) -> None:
        Path("checkpoints").mkdir()
        Path("checkpoints/runs").write_text("run\n")
        Path("checkpoints/older").write_text("untouched")
        _shell(target, _COUNT_RUNS, inputs="checkpoints", outputs="checkpoints").run()
        assert _texts("checkpoints") == {"runs": "run\nrun\n", "older": "untouched"}
