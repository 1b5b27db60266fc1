"""Plans a job with each option on each kind of target, and pins what is refused.

The page "Options by target" is made from the pinned refusals. RENEW=1 pins the present ones.
"""

import json
import os

import pytest
from support import add_target, fake_nvidia, write
from targets import ENTERABLE

import farside
from farside.model.spec import OPTIONS
from scripts.manual.targets import CASES, REFUSALS

TARGETS = [*ENTERABLE, "ec2", "gce"]


def test_every_option_is_tried():
    tried = {name for options in CASES.values() for name in options}
    assert tried == OPTIONS.keys() - {"on", "settings"}  # The second is for plug-ins.


@pytest.fixture(params=TARGETS)
def kind(request):
    return request.param


@pytest.fixture
def target(kind, request, home):
    """A target of that kind which has all that the cases ask for, so that none fails to fit."""
    get = request.getfixturevalue
    if kind in ("local", "docker"):
        fake_nvidia("NVIDIA L4", "NVIDIA L4")
        if kind == "docker":
            get("engines")
        return kind
    if kind == "ssh":
        get("servers").gpus(0, 0)
        return get("servers").target("far", "ssh://ada@host-a", hosts=["bob@host-b"])
    if kind == "slurm":
        get("cluster")
        apptainer = get("testbed")("APPTAINER")
        get("monkeypatch").setenv("PATH", f"{os.environ['PATH']}:{apptainer}")
        return add_target(home, "far", url="slurm", partition="pair")
    if kind == "k8s":
        connections = {"data": {"url": "s3://data"}}
        return get("kube").target("far", autoscaling=True, connections=connections)
    return get("rent")(kind).target("far", defaults={"timeout": "1h"})


@pytest.mark.slow
def test_a_target_refuses_what_the_manual_says(kind, target, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    write(".env", "A=1\n")
    write("data/a.txt", "")
    farside.command("touch model", name="earlier", outputs="model").submit().result()
    refused = {}
    for case, options in CASES.items():
        try:
            farside.command("true", on=target, **options).plan()
        except farside.Unsatisfiable as refusal:
            refused[case] = str(refusal)
    pinned = json.loads(REFUSALS.read_text())
    if os.environ.get("RENEW"):
        pinned[kind] = refused
        REFUSALS.write_text(json.dumps(pinned, indent=2) + "\n")
    assert refused == pinned[kind]
