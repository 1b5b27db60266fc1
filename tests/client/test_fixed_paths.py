"""Functions whose calls all return one path, and so write one file."""

import dataclasses
import os
import pathlib
import time
from pathlib import Path

import pytest
from support import logged, write

import farside
from farside.client.bytecode import may_use_paths
from farside.client.fixed_paths import fixed_paths_returned_by

RUNS = Path("runs")


@dataclasses.dataclass
class Trained:
    model: Path


def in_a_dict(lr):
    return {"lr": lr, "model": Path("runs/model.pt")}


def by_variables(lr):
    result = {}
    model = pathlib.Path("runs", "model.pt")
    result["model"] = model.resolve()
    return result


def by_a_global(lr):
    return Trained(model=RUNS / "model.pt"), lr


def by_a_helper(lr):
    return by_a_helper(0) if lr else in_a_dict(lr)


def of_its_own(lr):
    return RUNS / f"{lr}.pt", Path(lr), Path("/models/a.pt"), Path("."), "model.pt"


def only_read(lr):
    text = Path("config.yaml").read_text()
    return text, len(Path("config.yaml").name)


@pytest.mark.parametrize("function", [in_a_dict, by_variables, by_a_global, by_a_helper])
def test_a_path_that_no_argument_changes_is_found(function):
    assert may_use_paths(function, seen=set())
    assert fixed_paths_returned_by(function) == ["runs/model.pt"]


@pytest.mark.parametrize("function", [of_its_own, only_read])
def test_any_other_path_is_not(function):
    assert fixed_paths_returned_by(function) == []


def train(lr):
    Path("model.pt").write_text(str(lr))
    print("written", flush=True)
    while not os.path.exists(os.environ["FARSIDE_HOME"] + "/released"):
        time.sleep(0.02)
    return Path("model.pt")


@pytest.mark.slow
def test_local_calls_that_run_at_once_each_return_their_own_file(home):
    write("model.pt", "of a plain run")
    group = farside.task(train, cpus=0.5).map([1, 2])
    for job in group.jobs:
        logged(job, "written")
    (home / "released").touch()
    assert [model.read_text() for model in group] == ["1", "2"]
    assert Path("model.pt").read_text() in ("1", "2")


@pytest.mark.slow
def test_a_call_that_is_run_stays_in_the_users_folder(home):
    def where():
        return os.getcwd(), Path("model.pt")

    assert farside.task(where).run()[0] == os.getcwd()


@pytest.mark.slow
def test_a_cached_call_is_still_a_hit_after_a_later_script_has_replaced_its_file(user):
    script = """
        import sys
        from pathlib import Path

        import farside

        @farside.task(cache=True)
        def train(lr):
            Path("model.txt").write_text(lr)
            return Path("model.txt")

        for lr in sys.argv[1:]:
            print(train.submit(lr).result().read_text())
        """
    write("main.py", script)
    for rates in (["0.1"], ["0.1", "0.2"], ["0.1", "0.2"], ["0.2", "0.1"]):
        assert user.run("main.py", *rates).stdout.split() == rates
    assert len(farside.jobs()) == 2


@pytest.mark.slow
def test_a_cached_call_that_reads_the_file_that_it_returns_runs_again(user):
    script = """
        from pathlib import Path

        import farside

        @farside.task(cache=True)
        def train():
            model = Path("model.txt")
            model.write_text(model.read_text() + "+")
            return model

        print(train.submit().result().read_text())
        """
    write("main.py", script)
    write("model.txt", "")
    assert [user.run("main.py").stdout for _ in range(2)] == ["+\n", "++\n"]
