"""An app that knows nothing of farside, run with `hydra/launcher=farside`."""

import os
import re
import signal
from pathlib import Path

import pytest
from far_libraries import LOCAL_AND_FAR, SSH_AND_SLURM, target_with_libraries
from support import ROOT, git, logged, wait_for, write

import farside
from farside.model.spec import OPTIONS

pytest.importorskip("hydra", reason="needs Hydra: python3 scripts/dev.py programs")
pytestmark = pytest.mark.slow

OPTUNA_SWEEPER = ROOT / ".venv-optuna-sweeper/site-packages"

APP = """
    import json, logging, os, time
    from dataclasses import dataclass, field
    from pathlib import Path
    from typing import Any

    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from hydra.utils import get_original_cwd, instantiate, to_absolute_path
    from omegaconf import OmegaConf

    log = logging.getLogger(__name__)

    @dataclass
    class Config:
        lr: float = 0
        act: str = "train"
        doubled: float = "${double:${lr}}"
        model: Any = field(default_factory=lambda: {"_target_": "models.Line", "slope": 3})
        loss: Any = field(default_factory=lambda: {"_target_": "__main__.Loss"})

    class Loss:
        def __call__(self, value):
            return (value - 4) ** 2

    ConfigStore.instance().store("schema", Config)
    OmegaConf.register_new_resolver("double", lambda value: 2 * value)

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(cfg):
        log.info("began with %s", cfg.lr)
        if cfg.act == "fail":
            raise ValueError("diverged")
        if cfg.act == "die":
            os._exit(3)
        while cfg.act == "hang":
            time.sleep(0.1)
        run = HydraConfig.get()
        loss = instantiate(cfg.loss)(instantiate(cfg.model).slope * cfg.lr)
        facts = {
            "loss": loss,
            "schema": OmegaConf.get_type(cfg).__name__,
            "doubled": cfg.doubled,
            "data": Path(to_absolute_path("data.txt")).read_text(),
            "is_in_its_folder": os.path.samefile(".", run.runtime.output_dir),
            "is_where_it_began": os.path.samefile(".", get_original_cwd()),
            "variable": os.environ["RUN_NUMBER"],
            "name": run.job.name,
            "sources": [source.provider for source in run.runtime["config_sources"]],
        }
        Path(run.runtime.output_dir, "facts.json").write_text(json.dumps(facts))
        return loss

    main()
    """
CONFIG = """
    defaults: [schema, _self_]
    hydra:
      job:
        env_set:
          RUN_NUMBER: number ${hydra.job.num}
      callbacks:
        note:
          _target_: notes.Note
    """
CALLBACK = """
    from pathlib import Path
    from hydra.experimental.callback import Callback

    class Note(Callback):
        def on_multirun_start(self, config, **more):
            self.word = "ended"

        def on_job_end(self, config, job_return, **more):
            path = Path(config.hydra.runtime.output_dir, "note.txt")
            path.write_text(f"{self.word} {job_return.status.name}")
    """
MODELS = """
    class Line:
        def __init__(self, slope):
            self.slope = slope
    """
LAUNCH = ("app.py", "-m", "hydra/launcher=farside")


@pytest.fixture(autouse=True)
def project(home):
    write("app.py", APP)
    write("conf/config.yaml", CONFIG)
    write("notes.py", CALLBACK)
    write("models.py", MODELS)
    write("data.txt", "points")
    git("init", "--quiet")


def launcher_on(request, kind):
    return (*LAUNCH, f"hydra.launcher.on={target_with_libraries(request, kind)}")


def results_in(folder):
    """The files of a sweep's jobs, less times and Hydra's record of its own settings."""
    found = {}
    for path in Path(folder).glob("*/**/*"):
        if path.is_file():
            text = "" if path.name == "hydra.yaml" else path.read_text()
            found[str(path.relative_to(folder))] = re.sub(r"(?m)^\[.*?\]", "", text)
    return found


def dated_sweeps():
    return sorted(Path("multirun").glob("*/*"))


def oldest_first():
    return farside.jobs()[::-1]


@pytest.mark.parametrize("chdir", ["hydra.job.chdir=true", "hydra.job.chdir=false"])
@pytest.mark.parametrize("kind", [*LOCAL_AND_FAR, "docker"])
def test_a_multirun_leaves_what_hydras_own_launcher_leaves(request, user, kind, chdir):
    sweep = ("act=fail,train", "lr=1", chdir)
    plain = user.run("app.py", "-m", "hydra.sweep.dir=../plain", *sweep, status=1)
    done = user.run(*launcher_on(request, kind), *sweep, status=1)

    (folder,) = dated_sweeps()
    assert results_in(folder) == results_in("../plain")
    assert {"0/app.log", "0/note.txt", "1/facts.json", "1/.hydra/config.yaml"} <= set(
        results_in(folder)
    )
    for run in (plain, done):
        assert run.stdout.count("began with 1.0") == 2
        assert "Error executing job with overrides: ['act=fail', 'lr=1']" in run.stderr
        assert 'raise ValueError("diverged")' in run.stderr
    failed, succeeded = oldest_first()
    assert failed.status().reason == "exception"
    assert (succeeded.name, succeeded.params) == ("app", {"act": "train", "lr": 1})
    assert succeeded.result() == 1


@pytest.mark.parametrize("place", ["outside", "inside"])
@pytest.mark.parametrize("kind", LOCAL_AND_FAR)
def test_a_sweep_dir_may_be_a_full_path(request, user, tmp_path, kind, place):
    folder = tmp_path / ("elsewhere" if place == "outside" else "work/runs")
    settings = (
        f"hydra.sweep.dir={folder}",
        "hydra.sweep.subdir=rate-${lr}",
        "hydra.job.chdir=true",
    )
    user.run(*launcher_on(request, kind), *settings, "lr=1,2")
    assert '"loss": 4.0' in results_in(folder)["rate-2.0/facts.json"]
    assert "began with 1.0" in results_in(folder)["rate-1.0/app.log"]
    assert not Path("multirun").exists()


def test_a_local_job_with_inputs_finds_them_and_leaves_its_folder(user):
    write("../other.txt", "other points")
    inputs = "hydra.launcher.inputs=['data.txt=../other.txt']"
    user.run(*LAUNCH, inputs, "hydra.job.chdir=true", "lr=1,2")
    (folder,) = dated_sweeps()
    for number in (0, 1):
        assert "other points" in results_in(folder)[f"{number}/facts.json"]


def test_local_jobs_that_run_at_once_each_read_back_their_own_file(user):
    script = """
        import time
        from pathlib import Path

        import hydra
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(version_base=None)
        def main(cfg):
            Path("best.txt").write_text(str(cfg.lr))
            folder = Path(HydraConfig.get().runtime.output_dir)
            (folder / "saved").touch()
            while len(list(folder.parent.glob("*/saved"))) < 2:  # Hydra's folders are shared.
                time.sleep(0.01)
            return Path("best.txt").read_text()

        main()
        """
    write("app.py", script)
    for rates in (["1", "2"], ["3", "4"]):  # The second sweep finds a file of the first.
        user.run(*LAUNCH, "hydra.launcher.timeout=1m", f"+lr={','.join(rates)}")
        assert [job.result() for job in oldest_first()[-2:]] == rates
    assert Path("best.txt").read_text() in rates
    for job, rate in zip(oldest_first(), "1234"):
        (file,) = job.download(f"../{rate}", paths="best.txt")
        assert file.read_text() == rate


def test_a_sweep_dir_may_differ_from_job_to_job(request, user):
    user.run(*launcher_on(request, "slurm"), "hydra.sweep.dir=runs/${lr}", "lr=1,2")
    assert {"1.0/0/facts.json", "2.0/1/facts.json"} <= set(results_in("runs"))


@pytest.mark.parametrize("kind", SSH_AND_SLURM)
def test_with_no_project_the_classes_that_a_config_names_travel(request, user, kind):
    os.rename(".git", "../git")
    user.run(*launcher_on(request, kind), "hydra.launcher.inputs=[data.txt]", "lr=2")
    assert farside.job("app").result() == 4


def test_a_dated_sweeps_results_do_not_travel_with_later_jobs(request, user):
    user.run(*launcher_on(request, "slurm"), "lr=1")
    assert farside.command("! ls multirun/*/*/0", on="slurm").run() == 0


@pytest.mark.parametrize("kind", LOCAL_AND_FAR)
def test_ctrl_c_cancels_the_jobs_and_their_logs_come_home(request, user, kind):
    words = (*launcher_on(request, kind), "hydra.launcher.parallel=1", "act=hang", "lr=1,2")
    with user.start(*words) as app:
        assert any("began with 1.0" in line for line in app.stdout)
        app.send_signal(signal.SIGINT)
        _, errors = app.communicate(timeout=100)
    assert app.returncode == -signal.SIGINT, errors
    assert [job.status().state for job in farside.jobs()] == ["cancelled", "cancelled"]
    (folder,) = dated_sweeps()
    assert "began with 1.0" in results_in(folder)["0/app.log"]
    assert "1/app.log" not in results_in(folder)


def test_jobs_outlive_a_killed_launcher(request, user):
    with user.start(*launcher_on(request, "slurm"), "act=hang") as app:
        assert any("began with" in line for line in app.stdout)
        app.kill()
    (job,) = wait_for(farside.jobs)
    logged(job, "began with")
    assert not job.done()
    assert any(path.name == "app.log" for path in job.download("../rescued"))


def test_a_job_that_dies_fails_the_sweep_after_the_others_have_run(user):
    done = user.run(*LAUNCH, "act=die,train", status=1)
    assert "JobFailed" in done.stderr
    assert [job.status().state for job in oldest_first()] == ["failed", "succeeded"]


def test_settings_come_from_the_config_and_may_follow_each_jobs_values(user):
    settings = """
        # @package _global_
        defaults:
          - override /hydra/launcher: farside
        hydra:
          launcher:
            "on": local
            timeout: ${lr}h
            labels: {team: vision}
        """
    write("conf/site/lab.yaml", settings.lstrip("\n"))
    user.run("app.py", "-m", "+site=lab", "hydra.launcher.env.A=1", "lr=1,2")
    specs = [job._handle.record.spec for job in oldest_first()]
    assert [spec.timeout for spec in specs] == [3600, 7200]
    assert all(spec.env == {"A": "1"} and spec.labels["team"] == "vision" for spec in specs)
    assert oldest_first()[0].params == {"site": "lab", "lr": 1}


def test_every_option_is_a_setting(user):
    user.run(*LAUNCH, *(f"hydra.launcher.{name}=null" for name in OPTIONS), "lr=1")
    assert farside.job("app").result() == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["cpu=1"], "There is no option 'cpu'. Did you mean 'cpus'?"),
        (["gpus=1"], "GPU"),
        (["parallel=1", "name=n${lr}"], "`parallel`"),
    ],
    ids=["unknown", "unsatisfiable", "parallel"],
)
def test_a_wrong_setting_is_refused_plainly(user, settings, message):
    done = user.run(*LAUNCH, *(f"hydra.launcher.{each}" for each in settings), "lr=1,2", status=1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert farside.jobs() == []


@pytest.mark.parametrize("kind", LOCAL_AND_FAR)
def test_a_cached_job_gives_its_files_to_the_new_sweep(request, user, kind):
    write("conf/config.yaml", f"{CONFIG}  sweep:\n        dir: multirun/day/${{now:%s%f}}\n")
    words = (*launcher_on(request, kind), "hydra.launcher.cache=true")
    user.run(*words, "lr=1")
    user.run(*words, "lr=1,2")
    first, second = map(results_in, dated_sweeps())
    assert len(farside.jobs()) == 2
    assert "0/facts.json" in first
    assert first.items() < second.items()


def test_the_cache_sees_an_edit_of_a_class_that_only_the_config_names(user):
    user.run(*LAUNCH, "hydra.launcher.cache=true", "lr=1")
    write("models.py", MODELS.replace("= slope", "= slope + 1"))
    user.run(*LAUNCH, "hydra.launcher.cache=true", "lr=1")
    assert [job.result() for job in oldest_first()] == [1, 0]


def test_the_cache_sees_a_config_file_that_the_app_reads_by_itself(user):
    script = """
        import hydra, pathlib
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(version_base=None, config_path="files")
        def main(cfg):
            folder = HydraConfig.get().runtime.config_sources[1].path
            return next(pathlib.Path(folder).iterdir()).read_text()

        main()
        """
    write("app.py", script)
    for text in ("a: 1", "a: 2"):
        write("files/more.yaml", text)
        user.run(*LAUNCH, "hydra.launcher.cache=true")
        assert farside.job("app").result() == text


@pytest.mark.parametrize("kind", LOCAL_AND_FAR)
def test_optunas_sweeper_finds_what_it_finds_with_hydras_own_launcher(request, user, kind):
    if not OPTUNA_SWEEPER.is_dir():
        pytest.skip("needs Hydra's Optuna sweeper: see docs/internals/testing.md")
    words = launcher_on(request, kind)
    environment = {**os.environ, "PYTHONPATH": str(OPTUNA_SWEEPER)}
    search = (
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=2",
        "hydra.sweeper.sampler.seed=1",
        "lr=interval(0,3)",
    )
    user.run("app.py", "-m", "hydra.sweep.dir=../plain", *search, env=environment)
    user.run(*words, *search, env=environment)
    (folder,) = dated_sweeps()
    best = "optimization_results.yaml"
    assert (folder / best).read_text() == Path("../plain", best).read_text()
    assert results_in(folder) == results_in("../plain")
    assert len(farside.jobs()) == 4
    assert not any("optuna" in name for name in farside.job("app")._handle.record.call.modules)


def test_an_app_that_does_not_choose_it_never_loads_farside(user):
    done = user.run("-X", "importtime", "app.py", "-m", "lr=1")
    assert "began with 1.0" in done.stdout
    assert not re.search(r"\| +farside", done.stderr)
