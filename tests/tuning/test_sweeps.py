"""Real searches on this machine, and their drivers."""

import math
import os
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, wait_for, write
from sweep_support import finished, kill_driver, running_jobs, study_of

import farside
from farside.tuning import submit


@pytest.mark.slow
def test_a_failed_or_nan_trial_neither_wins_nor_ends_the_sweep(home):
    def train(how, shape):
        assert shape == (2, 3)
        farside.report(loss=-9)
        if how == "raises":
            raise ValueError("no")
        if how == "reports":
            farside.report(loss=2, rank=8)  # Of a matrix, say.
        return {"nan": math.nan, "named": {"loss": 1}, "reports": -50}[how]

    space = {"how": ["raises", "nan", "named", "reports"], "shape": [(2, 3)]}
    # Each needs the whole machine, so the driver must leave it to them.
    sweep = farside.Sweep(finished(farside.sweep(train, space, minimize="loss", cpus=2)).id)
    assert [(trial.status.state, trial.value) for trial in sweep.trials] == [
        ("failed", None),
        ("succeeded", None),
        ("succeeded", 1),
        ("succeeded", 2),
    ]
    assert (sweep.best.params["how"], sweep.best.job.result()) == ("named", {"loss": 1})
    assert set(farside.jobs(labels={"sweep": sweep.id})) == {trial.job for trial in sweep.trials}
    assert list(sweep.job.logs())[-1].startswith("best: trial 2 ")
    assert study_of(sweep).best_params == {"how": "named", "shape": "(2, 3)"}


@pytest.mark.slow
def test_choices_that_python_calls_equal_are_each_tried(home):
    space = {"x": [1, 1.0, True]}
    sweep = farside.sweep(
        lambda x: 0, space=space, minimize="loss", search="random", trials=6, seed=0
    )
    drawn = [repr(trial.params["x"]) for trial in finished(sweep).trials]
    assert len(set(drawn)) > 1
    assert [trial.params["x"] for trial in study_of(sweep).trials] == drawn


@pytest.mark.slow
@pytest.mark.parametrize("others", [{"processes": 2}, {"parameter_servers": 1}])
def test_rank_0_alone_gives_the_value(home, others):
    def train(x):
        if farside.context().rank:
            farside.report(loss=-1)
            return -2
        metrics = Path(os.environ["FARSIDE_METRICS_FILE"])
        wait_for(lambda: metrics.exists() and metrics.read_text())
        return x

    assert finished(farside.sweep(train, {"x": [3]}, minimize="loss", **others)).best.value == 3


@pytest.mark.slow
def test_a_sweep_with_no_value_says_what_was_reported(home):
    sweep = farside.sweep(lambda x: farside.report(Loss=x), {"x": [1]}, minimize="loss")
    assert f"`farside logs {sweep.id}` says why" in sweep.wait().message
    assert sweep.trials[0].status.message.endswith("nor returned loss, only Loss.")


@pytest.mark.slow
def test_a_promoted_trial_finds_its_checkpoint(home):
    def train(x, epochs):
        saved = farside.context().checkpoint_dir / "epochs"
        before = saved.read_text() if saved.exists() else ""
        if epochs != 4:  # So the last rung of the first bracket has none to find.
            saved.write_text(f"{before}{epochs}" if epochs == 1 else before)
        if not before and epochs == 2:
            saved.unlink()
        return {"loss": x / epochs, "before": before}

    space = {"x": farside.uniform(0, 1)}
    sweep = finished(farside.sweep(train, space, minimize="loss", resource=("epochs", 4), eta=2))
    found = [(t.params["epochs"], t.job.result()["before"], t.params["x"]) for t in sweep.trials]
    kinds = Counter((epochs, before) for epochs, before, _ in found)
    assert kinds == {(1, ""): 4, (2, "1"): 2, (4, "1"): 1, (2, ""): 3, (4, ""): 4}
    firsts = sorted(x for epochs, _, x in found if epochs == 1)
    assert sorted(x for _, before, x in found if before) == [firsts[0], *firsts[:2]]
    assert len({x for *_, x in found}) == 10


def dying_driver(*arguments):
    """A driver that each time is killed one step further into a trial's submit or ending."""
    from farside.backends.host.local import LocalBackend
    from farside.state import job_index
    from farside.tuning import driver, study, trial_factory

    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    steps = [
        (trial_factory.TrialFactory, "start"),
        (job_index, "write_json"),
        (LocalBackend, "start"),
        (driver.Driver, "_follow"),
        (driver.Driver, "_conclude"),
        (study.Study, "tell"),
    ]
    attempt = farside.context().attempt
    if attempt <= len(steps):
        owner, name = steps[attempt - 1]
        setattr(owner, name, die)
    driver.drive(*arguments)


@pytest.mark.slow
def test_a_killed_driver_loses_and_repeats_no_trial_and_keeps_its_code(home, monkeypatch):
    write("train.py", "import sys; print(sys.argv[2], file=open('ran', 'a'))\nimport score")
    write("score.py", "import sys, farside; farside.report(loss=float(sys.argv[2]))")
    space = {"x": farside.uniform(0, 1)}
    options = {"search": "random", "trials": 6, "seed": 5}
    undisturbed = farside.sweep(lambda x: x, space, minimize="loss", **options)
    monkeypatch.setattr(submit, "drive", dying_driver)
    sweep = farside.sweep(farside.command(["train.py"]), space, minimize="loss", **options)
    write("score.py", "raise SystemExit('edited')")
    assert finished(sweep).job.status().attempt == 7
    values = [trial.value for trial in sweep.trials]
    assert values == [trial.value for trial in finished(undisturbed).trials]
    assert sorted(map(float, Path("ran").read_text().split())) == sorted(set(values))
    assert len(farside.jobs(labels={"sweep": sweep.id})) == 6
    assert [trial.value for trial in study_of(sweep).trials] == values


@pytest.mark.slow
def test_a_damaged_trial_hides_no_other_and_can_be_removed(home, user):
    sweep = finished(farside.sweep(lambda x: x, {"x": [1, 2]}, minimize="loss"))
    damaged, sound = sweep.jobs
    os.truncate(home / f"jobs/{damaged.id}/job.json", 10)
    assert [(trial.value, trial.job) for trial in sweep.trials] == [(1, None), (2, sound)]
    user.farside("rm", sweep.id, damaged.id)
    assert not farside.jobs()


def cut_off_driver(*arguments):
    """A driver whose target is unreachable once at each step. It sees both trials end at once."""
    from farside.backends.host.local import LocalBackend
    from farside.client.waiting import Tracker
    from farside.model.errors import Unreachable
    from farside.tuning import driver, driver_site, live_trial

    def fail_once(owner, name, *, after=False):
        def failing(*given):
            setattr(owner, name, real)
            if after:
                real(*given)
            raise Unreachable("It is away.")

        real = getattr(owner, name)
        setattr(owner, name, failing)

    class LateTracker(Tracker):
        def poll(self, timeout):
            if len(self) < 2:
                return []
            for handle in self._pending.values():
                farside.Job(handle).wait()
            return super().poll(timeout)

    driver._RESUBMIT_INTERVAL = 0
    driver.Tracker = LateTracker
    fail_once(driver_site.DriverSite, "append_to_ledger")
    fail_once(LocalBackend, "start", after=True)
    fail_once(live_trial.LiveTrial, "read_metrics")
    driver.drive(*arguments)


def cramped_driver(*arguments):
    """A driver that meets a full disk once at each of its writes. One leaves half a row."""
    import errno
    import sys

    from optuna.storages.journal import JournalFileBackend

    from farside.backends.host.local import LocalBackend
    from farside.tuning import driver, trial_factory

    def fail_once(owner, name, first=lambda *given: None):
        def failing(*given):
            setattr(owner, name, real)
            first(*given)
            raise OSError(errno.ENOSPC, "No space left on device")

        real = getattr(owner, name)
        setattr(owner, name, failing)

    def write_half_a_row(path, line):
        with open(path, "ab") as ledger:
            ledger.write(line[:10])

    driver._PAUSE_AFTER_ERROR = 0
    fail_once(trial_factory, "write_whole")
    fail_once(JournalFileBackend, "append_logs")
    fail_once(sys.modules[farside.report.__module__], "append", first=write_half_a_row)
    fail_once(LocalBackend, "start")
    fail_once(driver.Driver, "_tell_of_ending")
    driver.drive(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("hindered", [cut_off_driver, cramped_driver])
def test_a_driver_that_is_cut_off_loses_and_repeats_no_trial(home, monkeypatch, hindered):
    def train(x):
        with open("ran", "a") as ran:
            print(x, file=ran)
        return x

    monkeypatch.setattr(submit, "drive", hindered)
    sweep = finished(farside.sweep(train, {"x": [1, 2]}, minimize="loss"))
    assert [trial.value for trial in sweep.trials] == [1, 2]
    assert sorted(Path("ran").read_text().split()) == ["1", "2"]


def driver_that_cannot_place_a_second_trial(*arguments):
    """The first trial is let go only once that has gone wrong."""
    from farside.tuning import driver, trial_factory

    def place_once(*given, **named):
        trial_factory.TrialFactory.place = refuse
        return place(*given, **named)

    def refuse(*_, **__):
        Path("refused").touch()
        raise farside.Unsatisfiable("Its node has gone.")

    place = trial_factory.TrialFactory.place
    trial_factory.TrialFactory.place = place_once
    driver.drive(*arguments)


@pytest.mark.slow
def test_a_driver_that_fails_lets_its_running_trials_finish(home, monkeypatch):
    refused = Path("refused").absolute()

    def train(x):
        while not refused.exists():
            time.sleep(0.01)
        return x

    monkeypatch.setattr(submit, "drive", driver_that_cannot_place_a_second_trial)
    sweep = farside.sweep(train, {"x": [1, 2]}, minimize="loss", parallel=2)
    assert "Its node has gone" in sweep.wait().message
    assert [(trial.status.state, trial.value) for trial in sweep.trials] == [("succeeded", 1)]


def sweep_of_gains(gains, **options):
    """One trial at a time reports its gain. It then hangs if that is negative, and fails if 0."""

    def train(x):
        farside.report(step=0, gain=x)
        if x < 0:
            time.sleep(600)
        assert x != 0

    return farside.sweep(train, {"x": gains}, maximize="gain", parallel=1, **options)


@pytest.mark.slow
def test_a_trial_that_is_worse_than_the_median_is_pruned(home):
    sweep = finished(sweep_of_gains([1, 2, 3, 4, 5, -1, 6], prune="median"))
    assert [trial.value for trial in sweep.trials] == [1, 2, 3, 4, 5, None, 6]
    assert sweep.trials[5].status.message.startswith("Pruned")
    assert study_of(sweep).trials[5].state.name == "PRUNED"


@pytest.mark.slow
def test_a_sweep_stops_at_its_goal(home):
    sweep = finished(sweep_of_gains([1, 9, 2], goal=8))
    assert [trial.value for trial in sweep.trials] == [1, 9]


@pytest.mark.slow
def test_a_sweep_fails_when_too_many_trials_do_and_rm_keeps_the_good_one(home, user):
    sweep = sweep_of_gains([1, *[0] * 9], max_failures=0.5)
    assert (sweep.wait().state, len(sweep.trials)) == ("failed", 5)
    assert sweep.job.status().message.endswith("since 4 of 5 trials failed.")
    assert f"keeping sweep {sweep.id}" in user.farside("rm", "--state=failed").stderr
    assert [trial.value for trial in sweep.trials if trial.job] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["running", "dead"])
def test_cancelling_a_sweep_ends_its_trials(home, user, driver):
    work = farside.command("sleep 600 # {x}")
    sweep = farside.sweep(work, {"x": range(9)}, minimize="loss", parallel=2, driver={"retries": 0})
    jobs = running_jobs(sweep, 2)
    if driver == "dead":
        kill_driver(sweep)
        assert (sweep.wait().reason, jobs[0].status().state) == ("signal", "running")
        user.farside("cancel", sweep.id)
    else:
        sweep.job.cancel()
    assert [job.wait(30).state for job in jobs] == ["cancelled"] * 2
    assert len(sweep.trials) == 2


@pytest.mark.slow
def test_from_the_command_line(user):
    script = """echo '{"loss":' {depth} '}' >>"$FARSIDE_METRICS_FILE"; echo"""
    flags = ["-p", "depth=4,2", "-p", "lr=loguniform(1e-3,1)", "--minimize=loss", "--trials=12"]
    done = user.farside("sweep", *flags, "--name=deep", "sh", "-c", script)
    assert " depth=2 lr=" in done.stdout.splitlines()[-1]

    best, *others = user.json("trials", "deep")
    assert (best["value"], len(others)) == (2, 11)
    assert list(farside.job(best["job"]).logs()) == [f"--lr {best['params']['lr']}"]
    table_words = user.farside("trials", "deep").stdout.split()
    assert table_words[3:6] == ["LOSS", "PARAMETERS", str(best["number"])]
    assert "is not a sweep" in user.farside("trials", best["job"], status=125).stderr
    assert f"{best['number']}, with loss 2: depth=2" in user.farside("show", "deep").stdout
    for flag in ("--memory=2G", "--resume"):
        assert "start a new sweep" in user.farside("rerun", flag, "deep", status=125).stderr


@pytest.mark.slow
def test_a_scikit_learn_search_here(user):
    shutil.copy(ROOT / "examples/search.py", ".")
    with user.start("search.py") as script:
        stdout, stderr = script.communicate()
    sweep = farside.Sweep("accuracy-sweep")
    assert sweep.wait().state == "succeeded", (stdout, stderr)
    assert sweep.best.value >= 0.97
    assert "the goal was reached" in stdout
    assert study_of(sweep).best_params == sweep.best.params
    assert sweep.best.job.result() >= 0.97
