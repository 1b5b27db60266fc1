"""What an agent makes of the files in a machine's claims folder."""

import json
import math
import os

import pytest

from farside.node.agent.host_claims import HostClaims, hold_claim

SOUND = {
    "job": "sound",
    "arrived": 1,
    "cpus": 1,
    "memory": 0,
    "cores": [0],
    "cards": [],
    "gpus": [],
    "gpu_memory": 0,
    "machine": [2, 2**30],
}


def claim_of(reservation):
    return json.dumps({"holding": [reservation], "shared": True})


@pytest.mark.parametrize(
    "damaged",
    [
        pytest.param("{", id="cut short"),
        pytest.param(claim_of({**SOUND, "memory": math.inf}), id="an infinite figure"),
        pytest.param("[" * 100_000, id="nested too deep"),
    ],
)
def test_a_damaged_claim_is_passed_over(tmp_path, request, damaged):
    for name, text in {"sound": claim_of(SOUND), "damaged": damaged}.items():
        descriptor = hold_claim(str(tmp_path / name))
        request.addfinalizer(lambda descriptor=descriptor: os.close(descriptor))
        (tmp_path / name).write_text(text)
    with HostClaims(str(tmp_path), "agent", shared=True).turn() as foreign:
        assert [each.job for each in foreign.holding] == ["sound"]
