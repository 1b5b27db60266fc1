"""A function that leans on a library or on its process does what it does in a plain run."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import git, write

import farside


@pytest.mark.slow
def test_a_function_may_use_torchs_modules_that_are_objects(user):
    pytest.importorskip("torch")
    script = """
        import farside, torch, torch.distributed

        def work(options):
            torch.backends.cudnn.benchmark = True
            found = torch.backends.mps.is_available(), torch.distributed.is_available()
            return torch.backends.cudnn.benchmark, found, options.config

        class Options:
            config = 1

        print(farside.task(work).run(Options()) == work(Options()))
        """
    assert user.script(script).stdout == "True\n"


def test_objects_with_slots_come_back(user):
    script = """
        import dataclasses, farside

        @dataclasses.dataclass(slots=True)
        class Score:
            loss: float

        @dataclasses.dataclass(slots=True, frozen=True)
        class Frozen:
            loss: float

        class Point:
            __slots__ = ("x", "__y")

            def __init__(self):
                self.x, self.__y = 1, 2

            def total(self):
                return self.x + self.__y

        score, frozen, point = farside.task(lambda s: (s, Frozen(2), Point())).run(Score(1))
        print(score, frozen, point.total())
        """
    assert user.script(script).stdout == "Score(loss=1) Frozen(loss=2) 3\n"


def test_a_handler_that_exits_on_sigterm_is_no_success(home):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        if farside.context().attempt == 1:
            signal.raise_signal(signal.SIGTERM)
        return "whole"

    assert farside.task(work).submit().wait().reason == "preempted"
    assert farside.task(work, retries=1).run() == "whole"


def test_an_env_file_sets_what_python_reads_as_it_starts(home):
    write("job.env", "PYTHONHASHSEED=0\nOPENBLAS_NUM_THREADS=7\n")
    words = [sys.executable, "-c", "print(hash('a'))"]
    plain = int(subprocess.check_output(words, env={**os.environ, "PYTHONHASHSEED": "0"}))
    task = farside.task(lambda: (hash("a"), os.environ["OPENBLAS_NUM_THREADS"]), cpus=1)
    assert task.options(env_file="job.env").run() == (plain, "7")


def test_a_function_imports_from_the_pythonpath_of_its_options(user):
    write("lib/json5.py", "VERSION = 'lib'\n")
    write("other/json5.py", "VERSION = 'other'\n")
    script = """
        import sys, farside
        sys.path.append("other")
        task = farside.task(lambda: __import__("json5").VERSION)
        print(task.run(), task.options(env={"PYTHONPATH": "lib"}).run())
        """
    assert user.script(script).stdout == "other lib\n"


@pytest.mark.parametrize("preload", [None, False])
def test_the_scripts_logging_holds_in_the_job(user, preload):
    script = f"""
        import logging, sys, farside
        logging.basicConfig(level="INFO", stream=sys.stdout, format="%(name)s: %(message)s")
        logging.getLogger("noisy").setLevel("ERROR")
        log = logging.getLogger("train")

        def work():
            log.info("epoch 1")
            log.debug("hidden")
            logging.getLogger("noisy").warning("hidden")

        work()
        farside.task(work, preload={preload}).run()
        """
    assert user.script(script).stdout == "train: epoch 1\n" * 2


def test_a_format_with_a_field_from_a_filter_loses_no_message(user):
    script = """
        import logging, sys, farside
        logging.basicConfig(level="INFO", stream=sys.stdout, format="[%(rank)s] %(message)s")
        logging.root.handlers[0].addFilter(lambda record: setattr(record, "rank", 0) or True)
        farside.task(lambda: logging.info("hello")).run()
        """
    assert user.script(script).stdout == "INFO:root:hello\n"


def test_a_warning_in_the_script_leaves_logging_to_the_function(user):
    script = """
        import logging, farside
        logging.warning("submitting")

        def work():
            logging.basicConfig(filename="train.log", level="INFO")
            logging.info("hello")

        farside.task(work).run()
        print(open("train.log").read(), end="")
        """
    assert user.script(script).stdout == "INFO:root:hello\n"


def test_a_partial_of_a_task_keeps_its_options(home):
    inner = farside.task(lambda data: data + os.environ["SUFFIX"], env={"SUFFIX": "!"})
    assert farside.task(functools.partial(inner, data="x")).run() == "x!"


def test_a_generator_is_refused_at_the_submit(home):
    def epochs():
        yield 1

    with pytest.raises(farside.SpecError, match="epochs is a generator"):
        farside.task(epochs).submit()
    assert farside.jobs() == []


@pytest.mark.slow
def test_a_sweep_samples_a_long_range(home):
    sweep = farside.sweep(lambda seed: seed, {"seed": range(2**32)}, trials=2, minimize="loss")
    sweep.job.wait()
    assert [0 <= trial.value < 2**32 for trial in sweep.trials] == [True, True]


def test_a_group_goes_on_without_its_removed_jobs(user):
    group = farside.task(lambda x: 6 // x).map([1, 0, 2])
    group.wait()
    user.farside("rm", "--state=failed")
    assert list(farside.group(group.id)) == [6, 3]


def test_a_name_means_this_projects_job(user, monkeypatch):
    ids = {}
    for project in ("first", "second", "third"):
        os.mkdir(f"../{project}")
        monkeypatch.chdir(f"../{project}")
        git("init", "-q")
        if project != "third":
            job = farside.command(f"echo {project} > d", name="prepare", outputs="d").submit()
            job.wait()
            ids[project] = job.id

    words = "run", "--inputs=in=job:prepare", "cat", "in/d"
    assert f"give its id, {ids['second']}" in user.farside(*words, status=125).stderr

    monkeypatch.chdir("../first")
    run = user.farside(*words)
    assert run.stdout == "first\n"
    assert f"prepare is job {ids['first']}" in run.stderr
    assert farside.job("prepare").id == ids["first"]


def test_a_path_comes_back_as_the_callers(servers):
    git("init", "-q")
    path = write("data.txt", "abc").absolute()

    def sizes(path):
        return {path: path.stat().st_size, Path("new.txt").resolve(): 0}

    found = farside.task(sizes, on=servers.target("far", "ssh://host-a"), packages=[]).run(path)
    assert found == sizes(path)


def test_a_trial_of_a_study_in_memory_is_refused_with_a_form_that_works(home):
    import optuna

    objective = farside.task(lambda trial: trial.suggest_float("lr", 0, 1), name="objective")
    study = optuna.create_study()
    with pytest.raises(farside.SpecError, match=r"lambda trial: .*\.run\(trial.suggest_float"):
        study.optimize(objective.run, n_trials=1)
    double = farside.task(lambda lr: 2 * lr)
    study.optimize(lambda trial: double.run(trial.suggest_float("lr", 1e-5, 1e-1)), n_trials=1)
    assert study.best_value == 2 * study.best_params["lr"]


def test_a_trial_of_a_stored_study_can_be_an_argument(home):
    import optuna

    objective = farside.task(lambda trial: trial.suggest_float("lr", 0, 1), name="objective")
    stored = optuna.create_study(storage=f"sqlite:///{os.path.abspath('../study.db')}")
    stored.optimize(objective.run, n_trials=1)
    assert stored.best_params == {"lr": stored.best_value}


def test_a_copy_of_the_script_makes_the_same_call(user):
    """This is how Lightning starts its other ranks."""
    script = """
        import os, subprocess, sys, farside

        def work(name):
            if "RANK" in os.environ:
                return print(name, "from rank", os.environ["RANK"], sys.argv[1:])
            main = sys.modules["__main__"].__spec__.name
            subprocess.run([sys.executable, "-m", main, "--flag"], env={**os.environ, "RANK": "1"})
            return "rank 0"

        print(farside.task(work).run("hello"))
        """
    assert user.script(script).stdout == "hello from rank 1 ['--flag']\nrank 0\n"


@pytest.mark.slow
def test_lightnings_exit_on_sigterm_is_no_success(home):
    pytest.importorskip("lightning")

    def train():
        import lightning
        import torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                os.kill(os.getpid(), signal.SIGTERM)
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))

    assert farside.task(train).submit().wait().reason == "preempted"


@pytest.mark.slow
def test_lightning_starts_its_own_ranks_from_a_function(user):
    pytest.importorskip("lightning")
    script = """
        import farside, lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                self.ranks = self.all_gather(self.global_rank).tolist()
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        def train():
            quiet = {"logger": False, "enable_checkpointing": False}
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet
            )
            trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
            return model.ranks

        print(farside.task(train).submit().result())
        """
    assert user.script(script).stdout == "[0, 1]\n"
