"""A container's kill for memory, against folders in the shape of cgroup v2."""

import shutil

import pytest
from support import write

from farside.node.isolation.cgroup import Cgroup
from farside.node.runner import usage


@pytest.mark.parametrize(("kills_at_the_end", "is_killed"), [(4, False), (5, True)])
def test_only_a_kill_since_the_last_sample_counts(
    tmp_path, monkeypatch, kills_at_the_end, is_killed
):
    container = tmp_path / "container"
    write(container / "cgroup.procs", "100\n")
    monkeypatch.setattr(usage, "cgroup_named", lambda *_: Cgroup(str(container), version=2))
    monkeypatch.setattr(usage, "gpu_watch_for", lambda launch: None)
    meter = usage.CgroupMeter(launch=None, container=lambda: "id")
    for kills_of_neighbours in (3, 4):
        write(tmp_path / "memory.events", f"oom_kill {kills_of_neighbours}\n")
        meter.sample()

    shutil.rmtree(container)
    write(tmp_path / "memory.events", f"oom_kill {kills_at_the_end}\n")
    meter.sample()
    assert meter.went_with_a_kill_for_memory() == is_killed
