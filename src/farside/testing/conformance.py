"""The conformance suite. Each test's number is that of its promise in docs/reference/backends.md.

A function that a test runs as a job is defined inside it, and so travels by value. It calls nothing
of this package's and has no `assert`, which pytest rewrites, so that the target needs no pytest.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import pytest

import farside
from farside.testing.harness import Harness, wait_for
from farside.testing.scheduling_promises import SchedulingPromises
from farside.testing.workdir_promises import WorkingDirectoryPromises

_MIB = 2**20


def _files_holding(paths: Iterable[Path], *secrets: str) -> list[Path]:
    """Those of the files that hold any of the secrets. One that cannot be read is passed over."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if any(secret.encode() in data for secret in secrets):
                found.append(path)
    return found


class Conformance(WorkingDirectoryPromises, SchedulingPromises):
    """The tests that every target must pass.

    Subclass it with a `harness` fixture, which also points FARSIDE_HOME at a new folder.
    """

    @pytest.fixture
    def target(
        self,
        harness: Harness,
        request: pytest.FixtureRequest,
        tmp_path_factory: pytest.TempPathFactory,
        monkeypatch: pytest.MonkeyPatch,
    ) -> Harness:
        """The harness, in a new working directory. It skips the test of a promise not kept."""
        for promise, reason in harness.exceptions.items():
            if reason and f"_{promise}_" in request.node.name:
                pytest.skip(f"a declared exception: {reason}")
        monkeypatch.chdir(tmp_path_factory.mktemp("work"))
        return harness

    @pytest.mark.parametrize("cpus", [1, 2])
    def test_1_a_job_sees_the_cpus_it_asked_for(self, target: Harness, cpus: int) -> None:
        def count_cpus() -> list[object]:
            import multiprocessing

            child = [sys.executable, "-c", "import os; print(os.cpu_count())"]
            return [
                os.cpu_count(),
                multiprocessing.cpu_count(),
                farside.context().cpus,
                int(subprocess.check_output(child)),
                int(os.environ["OMP_NUM_THREADS"]),
            ]

        assert set(target.task(count_cpus, cpus=cpus).run()) == {cpus}

    def test_1_a_job_sees_no_gpu_unasked(self, target: Harness) -> None:
        task = target.task(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], farside.context().gpus))
        assert task.run() == ("", [])

    def test_1_a_job_sees_the_gpu_that_it_asked_for(self, target: Harness) -> None:
        if not target.gpus:
            pytest.skip("the target has no GPUs")
        task = target.task(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], farside.context().gpus))
        visible, given = task.options(gpus=1).run()
        assert [visible] == given

    def test_1_memory_past_the_limit_ends_a_job(self, target: Harness) -> None:
        def hold(size: int) -> int | None:
            _held = b"x" * size
            return farside.context().memory

        task = target.task(hold, memory="200M")
        assert task.run(50 * _MIB) == 200 * _MIB
        with pytest.raises(farside.OutOfMemory):
            task.run(1024 * _MIB)

    def test_2_a_job_runs_the_code_as_it_was_at_submit(
        self, target: Harness, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        Path("recipe.py").write_text("ANSWER = 'as submitted'")
        Path("show.py").write_text("import recipe; print(recipe.ANSWER)")
        Path("pyproject.toml").touch()
        Path("config.yaml").write_text("lr: 0.1")
        monkeypatch.syspath_prepend(Path.cwd())
        blocker = target.fill()
        function = target.task(lambda: __import__("recipe").ANSWER).submit()
        command = target.command(["sh", "-c", "python show.py; cat config.yaml"]).submit()
        Path("config.yaml").write_text("lr: 0.001")
        Path("recipe.py").write_text("this is no longer Python")
        Path("show.py").write_text("nor is this")
        blocker.cancel()
        assert function.result() == "as submitted"
        assert command.result() == 0
        assert list(command.logs()) == ["as submitted", "lr: 0.1"]

    def test_3_a_job_outlives_its_submitter(self, target: Harness) -> None:
        program = f"""
            import os, farside

            def work():
                print("working")
                (farside.context().output_dir / "model.txt").write_text("weights")
                return 42

            print(farside.task(work, **{dict(target.options)!r}).submit().id, flush=True)
            os.kill(os.getpid(), 9)
        """
        Path("main.py").write_text(textwrap.dedent(program))
        blocker = target.fill()
        submitter = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True)
        assert submitter.returncode == -signal.SIGKILL, submitter.stderr
        blocker.cancel()
        job = farside.job(submitter.stdout.strip())
        assert job.result() == 42
        assert job.status().state == "succeeded"
        assert list(job.logs()) == ["working"]
        assert [path.read_text() for path in job.download("fetched")] == ["weights"]

    def test_4_an_attempt_runs_once_whatever_is_cut_off(self, target: Harness) -> None:
        def count(number: int) -> int:
            with open(farside.context().output_dir / "runs", "a") as runs:
                runs.write("ran\n")
            return number

        jobs = []
        for number in range(0, 12, 2):
            jobs.append(target.task(count).submit(number))
            jobs.append(target.task(count).submit(number + 1))
            target.cut_off()
        assert [job.result() for job in jobs] == list(range(12))
        assert {job.download(job.id)[0].read_text() for job in jobs} == {"ran\n"}

    def test_5_a_job_says_why_it_waits_and_why_it_died(self, target: Harness) -> None:
        blocker = target.fill()
        job = target.command(["sleep", "600"], timeout=0.2).submit()
        wait_for(lambda: re.match("Waiting for .*CPU", job.status().message))
        assert job.status().state == "queued"
        blocker.cancel()
        message = job.wait().message
        assert message == "Stopped at its time limit of 200ms; raise `timeout` for more."

    def test_6_nothing_is_left_running(self, target: Harness) -> None:
        def start_a_daemon() -> None:
            subprocess.Popen(["sleep", "600"], start_new_session=True)

        target.task(start_a_daemon, keep_warm=0).run()
        assert wait_for(lambda: not target.running())

    @pytest.mark.parametrize(
        ("option", "value", "named"),
        [("tpus", "v0:4", "tpus"), ("cpus", 10**4, "10000 CPUs"), ("gpus", "Z9:3", "3 Z9 GPUs")],
    )
    def test_7_what_cannot_be_honoured_is_refused_by_name(
        self, target: Harness, option: str, value: object, named: str
    ) -> None:
        with pytest.raises((farside.SpecError, farside.Unsatisfiable), match=named):
            target.task(print, **{option: value}).submit()
        assert farside.jobs() == []

    def test_8_text_stays_text(self, target: Harness) -> None:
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
        env = {f"V{number}": text for number, text in enumerate(texts)}
        name = "../$(touch x) 'a' {b}"
        show = "print(ascii([sys.argv[1:], [os.environ[f'V{n}'] for n in range(8)]]))"
        words = ["python", "-c", f"import os, sys; {show}", *texts]
        job = target.command(words, env=env, name=name).submit()
        assert job.result() == 0
        assert list(job.logs()) == [ascii([texts, texts])]
        assert farside.job(name) == job
        assert target.task(lambda: [os.environ[key] for key in env], env=env).run() == texts
        assert not Path("x").exists()

    def test_9_secrets_are_not_stored(
        self, target: Harness, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        secret = os.urandom(8).hex()
        other_value = os.urandom(8).hex()  # Of a variable that `secrets` does not name.
        monkeypatch.setenv("TOKEN", secret)
        monkeypatch.setenv("OTHER", other_value)
        home = Path(os.environ["FARSIDE_HOME"])

        def use_secret() -> None:
            print(f"length {len(os.environ['TOKEN'])}")
            signal.pause()

        task = target.task(use_secret, secrets=["TOKEN"])
        blocker = target.fill()
        job = task.submit()
        assert secret not in str(task.plan())
        # While the job waits they may be stored, but for the user alone and in no job's folder.
        for path in _files_holding(home.rglob("*"), secret, other_value):
            assert path.stat().st_mode & 0o777 == 0o600
            assert "jobs" not in path.relative_to(home).parts

        blocker.cancel()
        assert next(job.logs(follow=True)) == f"length {len(secret)}"
        command_lines = Path("/proc").glob("[0-9]*/cmdline")
        assert _files_holding(command_lines, secret) == []

        job.cancel()
        assert _files_holding(home.rglob("*"), secret, other_value) == []
