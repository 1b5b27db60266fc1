"""How a plug-in's class is found, and what is said of a wrong one."""

import pytest
from entry_points import put_on_path, write_dist_info
from support import write

import farside

MODULE = """
from farside.plugins.backend import Backend, Machine
from farside.plugins.batch import BatchScheduler


class Abacus(Backend):
    def __init__(self, home, url, settings):
        self.url = url

    def machines(self):
        return [Machine(self.url, cpus=13)]

    queue = offers = plan = start = observe = watch = owned = None
    open = files = fetch = stop = withdraw = release = None


class Unrelated:
    pass


class Unfinished(BatchScheduler):
    request = submit = list_jobs = machines = own_id = own_element = None
"""
ENTRY_POINTS = {
    "farside.backends": {
        "abacus": "some_plug_ins:Abacus",
        "nobackend": "some_plug_ins:Unrelated",
        "misspelt": "some_plug_ins:Abbacus",
    },
    "farside.schedulers": {
        "noscheduler": "some_plug_ins:Unrelated",
        "unfinished": "some_plug_ins:Unfinished",
    },
}


@pytest.fixture(autouse=True)
def installed(home, tmp_path, monkeypatch):
    write(tmp_path / "site/some_plug_ins.py", MODULE)
    write_dist_info(tmp_path / "site", "some-plug-ins", ENTRY_POINTS)
    put_on_path(tmp_path / "site", monkeypatch)


def test_a_backend_is_loaded_from_its_group(user):
    [machine] = user.json("targets", "abacus://desk")
    assert (machine["name"], machine["cpus"]) == ("abacus://desk", 13)


@pytest.mark.parametrize(
    ("on", "said"),
    [
        ("nobackend", "for nobackend is not a subclass of farside.plugins.backend.Backend"),
        ("misspelt", "for misspelt cannot be loaded: .*Abbacus"),
        ("noscheduler", "is not a subclass of farside.plugins.batch.BatchScheduler"),
        ("unfinished", "for unfinished lacks cancel, title"),
    ],
)
def test_a_wrong_class_is_refused_clearly(on, said):
    with pytest.raises(farside.SpecError, match=said):
        farside.command("true", on=on).submit()
