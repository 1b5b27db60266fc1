"""Sweeps: their arithmetic, their drivers, and real searches on each kind of target."""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, User, logged, reaches, wait_for, write

import farside
from farside.model.status import State, Status, Usage
from farside.state.bucket import bucket_at, located
from farside.tuning import submit
from farside.tuning.command_template import with_params
from farside.tuning.ledger import Run
from farside.tuning.searches import Search, brackets
from farside.tuning.space import parse_parameters


def ended(number, value=None, cost=0.0, **fields):
    status = Status(State.SUCCEEDED, "", usage=Usage(cost=cost)).to_json()
    return Run(number, "", **{"params": "{}", "key": "", **fields}, status=status, value=value)


def finished(sweep):
    assert sweep.wait().state == "succeeded", "\n".join(sweep.job.logs())
    return sweep


def study_of(sweep):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    sweep.job.download(sweep.id)
    storage = JournalStorage(JournalFileBackend(f"{sweep.id}/study.log"))
    return optuna.load_study(study_name=None, storage=storage)


def running(sweep, count):
    def jobs():
        found = [
            trial.job for trial in sweep.trials if trial.job and trial.status.state == "running"
        ]
        return len(found) == count and found

    return wait_for(jobs, 90)


def test_hyperbands_brackets_are_the_papers():
    assert [" ".join(f"{n}@{r}" for n, r in rungs) for rungs in brackets(81, 3)] == [
        "81@1 27@3 9@9 3@27 1@81",
        "34@3 11@9 3@27 1@81",
        "15@9 5@27 1@81",
        "8@27 2@81",
        "5@81",
    ]
    assert [len(brackets(*each)) for each in ((243, 3), (242, 3), (1000, 10), (1, 3))] == [
        6,
        5,
        4,
        1,
    ]


def test_hyperband_runs_206_trials_and_promotes_the_best():
    search = Search({}, "loss", False, "hyperband", None, 0, 1, ("epochs", 81))
    runs = []
    while proposal := search.propose(runs):
        params = {"x": len(runs), **proposal.given}
        runs.append(ended(len(runs), params["x"], params=repr(params), key=proposal.key))
    assert Counter(run.arguments["epochs"] for run in runs) == {1: 81, 3: 61, 9: 35, 27: 19, 81: 10}
    assert (len(runs), runs[120].arguments) == (206, {"x": 80, "epochs": 81})


def test_the_trials_budgets_never_add_up_to_more_than_the_sweeps():
    search = Search({}, "loss", True, "random", 100, 0, 4, budget=8)
    assert search.all_rlimits([]) == [2, 8]
    live = [Run(n, "", "{}", "", budget=2) for n in range(3)]
    assert search.all_rlimits([*live, ended(3, cost=0.5)]) == [1.5, 1.5]
    assert search.all_rlimits([*live, ended(3, cost=1.5)]) == []
    assert search.all_rlimits([ended(n, cost=1.5) for n in range(4)]) == [1.875, 2]


def test_a_shell_never_reads_a_parameter_as_code():
    params = {"a": "$(echo no); 'x' \"y\"", "b": -1e-5, "c": (1, 2)}
    for shell in (["sh", "-c"], ["env", "bash", "-o", "pipefail", "-ec"]):
        words = with_params([*shell, "printf '%s\\n' a={a} {other}\n"], params)
        said = subprocess.check_output(words, text=True).splitlines()
        assert said == [f"a={params['a']}", "{other}", "--b=-1e-05", "--c", "[1, 2]"]
    assert with_params(["run", "{a}/{a}"], {"a": "{b}", "b": 2}) == ["run", "{b}/{b}", "--b", "2"]


def test_choices_are_read_as_people_type_them():
    assert parse_parameters(["v=1,1e-3,0.00001,3.10,x"]) == {"v": [1, 0.001, 1e-5, "3.10", "x"]}
    assert parse_parameters(["v = .25, 1E3, 12e45, [a]"]) == {"v": [0.25, 1e3, "12e45", "[a]"]}
    assert parse_parameters(["v=null, [64,64], [128]"]) == {"v": [None, [64, 64], [128]]}
    for texts, said in [
        (["v=1", "v=2"], "given twice"),
        *(([f"v={text}"], "no brackets around") for text in ("[1,2]", "[a,b]", "(1,2)")),
    ]:
        with pytest.raises(farside.SpecError, match=said):
            parse_parameters(texts)


@pytest.mark.parametrize(
    ("space", "options", "said"),
    [
        ({}, {}, "needs parameters"),
        ({"x": []}, {}, "nothing to choose from"),
        ({"x": [int]}, {}, "not plain data"),
        ({"x": {1, 2}}, {}, "not plain data"),
        ({"x": [1]}, {"trails": 3}, "Did you mean 'trials'"),
        ({"y": [1]}, {}, "cannot be called with y"),
        ({"x": [1]}, {"maximize": "gain"}, "one of `minimize` and `maximize`"),
        ({"x": [1]}, {"search": "gird"}, "Did you mean 'grid'"),
        ({"x": farside.uniform(0, 1)}, {"search": "grid"}, "cannot try all of uniform"),
        ({"x": [1]}, {"search": "hyperband"}, r"such as \('epochs', 81\)"),
        ({"x": [1]}, {"resource": ("x", 9)}, "sets x itself"),
        ({"x": [1]}, {"parallel": 0}, "one or more"),
        ({"x": [1]}, {"max_failures": 3}, "a share below 1"),
        ({"x": [1]}, {"driver": "docker"}, "on its trials' target"),
        ({"x": [1]}, {"cpus": 64}, "Ask for less"),
    ],
)
def test_a_wrong_sweep_is_refused_before_anything_starts(home, space, options, said):
    with pytest.raises(farside.Error, match=said):
        farside.sweep(lambda x: x, space, minimize="loss", **options)
    assert not farside.jobs()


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
        wait_for(
            lambda: (
                os.path.exists(file := os.environ["FARSIDE_METRICS_FILE"])
                and Path(file).read_text()
            )
        )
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
    """Each attempt is killed one step further into submitting or concluding a trial."""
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
    for owner, name in steps[farside.context().attempt - 1 :][:1]:
        setattr(owner, name, die)
    driver.drive(*arguments)


@pytest.mark.slow
def test_a_killed_driver_loses_and_repeats_no_trial_and_keeps_its_code(home, monkeypatch):
    write("train.py", "import sys; print(sys.argv[2], file=open('ran', 'a'))\nimport score")
    write("score.py", "import sys, farside; farside.report(loss=float(sys.argv[2]))")
    space, options = {"x": farside.uniform(0, 1)}, {"search": "random", "trials": 6, "seed": 5}
    calm = farside.sweep(lambda x: x, space, minimize="loss", **options)
    monkeypatch.setattr(submit, "drive", dying_driver)
    sweep = farside.sweep(farside.command(["train.py"]), space, minimize="loss", **options)
    write("score.py", "raise SystemExit('edited')")
    assert finished(sweep).job.status().attempt == 7
    values = [trial.value for trial in sweep.trials]
    assert values == [trial.value for trial in finished(calm).trials]
    assert sorted(map(float, Path("ran").read_text().split())) == sorted(set(values))
    assert len(farside.jobs(labels={"sweep": sweep.id})) == 6
    assert [trial.value for trial in study_of(sweep).trials] == values


def cut_off_driver(*arguments):
    """Its target is unreachable once at each step, and both trials are seen to end at once."""
    from farside.backends.host.local import LocalBackend
    from farside.client.waiting import Tracker
    from farside.model.errors import Unreachable
    from farside.tuning import driver, driver_site

    def fail_once(owner, name, *, after=False):
        def failing(*given):
            setattr(owner, name, real)
            if after:
                real(*given)
            raise Unreachable("It is away.")

        real = getattr(owner, name)
        setattr(owner, name, failing)

    class Late(Tracker):
        def poll(self, timeout):
            if len(self) < 2:
                return []
            for handle in self._pending.values():
                farside.Job(handle).wait()
            return super().poll(timeout)

    driver._RETRY, driver.Tracker = 0, Late
    fail_once(driver_site.DriverSite, "note")
    fail_once(LocalBackend, "start", after=True)
    fail_once(driver.Driver, "_read_curve")
    driver.drive(*arguments)


@pytest.mark.slow
def test_a_driver_that_is_cut_off_loses_and_repeats_no_trial(home, monkeypatch):
    def train(x):
        with open("ran", "a") as ran:
            print(x, file=ran)
        return x

    monkeypatch.setattr(submit, "drive", cut_off_driver)
    sweep = finished(farside.sweep(train, {"x": [1, 2]}, minimize="loss"))
    assert [trial.value for trial in sweep.trials] == [1, 2]
    assert sorted(Path("ran").read_text().split()) == ["1", "2"]


@pytest.mark.slow
def test_a_sweep_stops_early_by_median_goal_and_failures(home, user):
    def train(x):
        farside.report(step=0, gain=x)
        time.sleep(600 * (x < 0))
        assert x

    def sweep(values, **options):
        return farside.sweep(train, {"x": values}, maximize="gain", parallel=1, **options)

    pruning = sweep([1, 2, 3, 4, 5, -1, 6], prune="median")
    reaching, failing = sweep([1, 9, 2], goal=8), sweep([1, *[0] * 9], max_failures=0.5)
    assert [trial.value for trial in finished(pruning).trials] == [1, 2, 3, 4, 5, None, 6]
    assert pruning.trials[5].status.message.startswith("Pruned")
    assert study_of(pruning).trials[5].state.name == "PRUNED"
    assert [trial.value for trial in finished(reaching).trials] == [1, 9]
    assert (failing.wait().state, len(failing.trials)) == ("failed", 5)
    assert failing.job.status().message.endswith("since 4 of 5 trials failed.")
    assert f"keeping sweep {failing.id}" in user.farside("rm", "--state=failed").stderr
    assert [trial.value for trial in failing.trials if trial.job] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["running", "dead"])
def test_cancelling_a_sweep_ends_its_trials(home, user, driver):
    work = farside.command("sleep 600 # {x}")
    sweep = farside.sweep(work, {"x": range(9)}, minimize="loss", parallel=2, driver={"retries": 0})
    jobs = running(sweep, 2)
    if driver == "dead":
        kill_driver(sweep)
        assert (sweep.wait().reason, jobs[0].status().state) == ("signal", "running")
        user.farside("cancel", sweep.id)
    else:
        sweep.job.cancel()
    assert [job.wait(30).state for job in jobs] == ["cancelled"] * 2
    assert len(sweep.trials) == 2


KILLER = """
import glob, os
for path in glob.glob("/proc/[0-9]*/"):
    try:
        if b"farside.node.function.call\\x20import" in open(path + "cmdline", "rb").read():
            if os.environ["FARSIDE_ATTEMPT_DIR"].encode() in open(path + "environ", "rb").read():
                os.kill(int(path[6:-1]), 9)
    except OSError:
        pass
"""


@pytest.fixture
def turnstile(testbed):
    """A listening socket. A trial that connects to it waits until that is closed."""
    with socket.create_server((testbed("IP"), 0)) as server:
        server.settimeout(300)
        yield server


def waiter_at(turnstile):
    """Nested, so that it travels without this file."""
    address = turnstile.getsockname()

    def wait():
        with contextlib.suppress(OSError), socket.create_connection(address) as held:
            held.recv(1)

    return wait


def kill_driver(sweep):
    User().farside("exec", sweep.id, "python3", "-c", KILLER, status=None)


@pytest.mark.slow
def test_from_the_command_line(user):
    script = """echo '{"loss":' {depth} '}' >>"$FARSIDE_METRICS_FILE"; echo"""
    words = "-p", "depth=4,2", "-p", "lr=loguniform(1e-3,1)", "--minimize=loss", "--trials=12"
    done = user.farside("sweep", *words, "--name=deep", "sh", "-c", script)
    assert " depth=2 lr=" in done.stdout.splitlines()[-1]
    best, *others = user.json("trials", "deep")
    assert (best["value"], len(others)) == (2, 11)
    assert list(farside.job(best["job"]).logs()) == [f"--lr {best['params']['lr']}"]
    assert user.farside("trials", "deep").stdout.split()[3:6] == [
        "LOSS",
        "PARAMETERS",
        str(best["number"]),
    ]
    assert "is not a sweep" in user.farside("trials", best["job"], status=125).stderr
    assert f"{best['number']}, with loss 2: depth=2" in user.farside("show", "deep").stdout
    for flag in ("--memory=2G", "--resume"):
        assert "start a new sweep" in user.farside("rerun", flag, "deep", status=125).stderr


def run_the_example(user, *words):
    shutil.copy(ROOT / "examples/search.py", ".")
    with user.start("search.py", *words) as script:
        said = script.communicate()
    sweep = farside.Sweep("accuracy-sweep")
    assert sweep.wait().state == "succeeded", said
    assert sweep.best.value >= 0.97 and "the goal was reached" in said[0]
    assert study_of(sweep).best_params == sweep.best.params
    return sweep


@pytest.mark.slow
def test_a_scikit_learn_search_here(user):
    assert run_the_example(user).best.job.result() >= 0.97


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_scikit_learn_search_with_its_driver_killed_in_the_cluster(kube, index, turnstile):
    def accuracy(gamma):
        from sklearn.datasets import load_digits
        from sklearn.model_selection import cross_val_score
        from sklearn.svm import SVC

        wait()
        (farside.context().output_dir / "gamma").write_text(str(gamma))
        return cross_val_score(SVC(gamma=gamma), *load_digits(return_X_y=True), cv=2).mean()

    wait = waiter_at(turnstile)
    with pytest.raises(farside.SpecError, match="needs a service account"):
        farside.sweep(accuracy, {"gamma": [1]}, maximize="accuracy", on="k8s", driver="target")
    driver = {"on": "target", "kubernetes": {"service_account": "user"}}
    space = {"gamma": [0.1, 0.001]}
    sweep = farside.sweep(accuracy, space, maximize="accuracy", on="k8s", driver=driver, parallel=1)
    with turnstile, turnstile.accept()[0]:
        kill_driver(sweep)
    assert finished(sweep).job.status().attempt == 2
    assert [trial.value > 0.9 for trial in sweep.trials] == [False, True]
    assert (sweep.best.params, sweep.best.job.result()) == ({"gamma": 0.001}, sweep.best.value)
    assert study_of(sweep).best_value == sweep.best.value
    assert Path(sweep.id, "best/gamma").read_text() == "0.001"
    assert (len(kube.get("jobs")), len(kube.get("pods"))) == (3, 4)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_new_driver_in_the_cluster_promotes_a_checkpoint_from_the_store(
    kube, index, bucket, turnstile
):
    def train(x, epochs):
        wait()
        saved = farside.context().checkpoint_dir / "epochs"
        before = saved.read_text() if saved.exists() else ""
        saved.write_text(f"{before}{epochs}")
        print("found", before or "nothing")
        return {"loss": x / epochs, "before": before}

    wait = waiter_at(turnstile)
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    kube.apply(kube.thing("Secret", "keys", stringData=keys))
    store = {"url": bucket, "endpoint": os.environ["AWS_ENDPOINT_URL"], "secret": "keys"}
    on = kube.target("lab", store="own", connections={"own": store}, service_account="user")
    options = {"resource": ("epochs", 2), "eta": 2, "trials": 3, "parallel": 1, "driver": "target"}
    sweep = farside.sweep(train, {"x": farside.uniform(1, 2)}, minimize="loss", on=on, **options)
    turnstile.accept()[0].close()
    with turnstile, turnstile.accept()[0]:
        kill_driver(sweep)
    assert finished(sweep).job.status().attempt == 2
    assert len(kube.get("pods")) == 5
    kube("delete", "jobs", "--all")  # As it is by morning.
    assert [trial.job.result()["before"] for trial in sweep.trials] == ["", "", "1"]
    assert (sweep.best.number, list(sweep.best.job.logs())) == (2, ["found 1"])
    User().farside("rm", sweep.id)
    assert not bucket_at(located(bucket)).sizes("jobs")


@pytest.mark.slow
def test_a_driver_on_a_server_leaves_its_trials_running_when_it_is_killed(servers, index, user):
    def train(x):
        import tqdm

        print("began", tqdm.__name__)
        while not os.path.exists(gate):
            time.sleep(0.05)
        return {"loss": x * int(Path("data").read_text()), "gpus": farside.context().gpus}

    servers.gpus(0)
    gate, on = str(servers.folder / "gate"), servers.target("far", "ssh://ada@host-a")
    options = {"gpus": 1, "inputs": {"data": write("../ten", "10")}, "on": on, "driver": "target"}
    sweep = farside.sweep(train, {"x": [2, 1]}, minimize="loss", **options)
    [first] = running(sweep, 1)
    kill_driver(sweep)
    wait_for(lambda: sweep.job.status().attempt == 2)
    reaches(sweep.job, "running")
    Path(gate).touch()
    assert [trial.value for trial in finished(sweep).trials] == [20, 10]
    assert (first.status().attempt, list(first.logs())) == (1, ["began tqdm"])
    assert sweep.best.job.result() == {"loss": 10, "gpus": ["GPU-0"]}
    user.farside("rm", first.id)
    assert sweep.trials[0].job is None
    again = finished(farside.Sweep(user.farside("rerun", "-d", sweep.id).stdout.strip()))
    assert again.best.job.result()["loss"] == 10


def sweep_a_function_and_a_command(on):
    command = farside.command("""echo '{"loss":' {x} '}' >>"$FARSIDE_METRICS_FILE" """)
    options = {"minimize": "loss", "on": on, "memory": "200M"}
    for sweep in [farside.sweep(work, {"x": [2, 1]}, **options) for work in (lambda x: x, command)]:
        assert [trial.value for trial in finished(sweep).trials] == [2, 1]
        assert sweep.best.job.status().state == "succeeded"


@pytest.mark.slow
def test_trials_on_a_server(servers):
    sweep_a_function_and_a_command(servers.target("far", "ssh://ada@host-a"))


@pytest.mark.slow
def test_trials_on_slurm(cluster):
    sweep_a_function_and_a_command("slurm")


@pytest.mark.slow
def test_rented_trials_share_the_sweeps_budget(rent):
    rent("ec2")
    with pytest.raises(farside.Unsatisfiable, match="a machine takes minutes to start"):
        farside.sweep(lambda x: x, {"x": [1]}, minimize="loss", on="ec2", budget=0.001)
    work = farside.command(f"echo '{json.dumps({'loss': 1})}' >$FARSIDE_METRICS_FILE # {{x}}")
    sweep = finished(farside.sweep(work, {"x": [1, 2]}, minimize="loss", on="ec2", budget=1))
    assert [trial.job._handle.record.spec.budget for trial in sweep.trials] == [0.5, 0.5]
    assert all(trial.status.usage.cost > 0 for trial in sweep.trials)
    assert " for $0.0" in logged(sweep.job, "2 trials")
