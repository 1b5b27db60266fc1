"""The agent and the runner on Python 3.9, with no package but cloudpickle, as on a far machine."""

import json
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from support import write

import farside
from farside.node.agent import forkserver_key

WORK = """
    import os, sys, farside

    def look(fail=False, large=None, again=None):
        assert not fail, "as asked"
        assert large is again and large == bytes(2**20)
        farside.report(seen=True)
        runner = os.readlink(f"/proc/{os.getppid()}/exe")
        return sys.version_info[:2], runner[-3:], os.cpu_count(), farside.context().memory
    """


@pytest.fixture
def python39(request, home, monkeypatch):
    python = request.config.getoption("--python39") or pytest.skip("no --python39 was given")
    write("old_work.py", WORK)
    Path("cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr(forkserver_key, "BARE_PYTHON", (python, "-I", "-S"))
    return python


@pytest.mark.parametrize("preload", [True, False])
def test_a_function(python39, monkeypatch, preload):
    monkeypatch.syspath_prepend(Path.cwd())
    task = farside.task(__import__("old_work").look, cpus=1, memory="200M", preload=preload)
    path = subprocess.check_output(
        [python39, "-c", "import sys, json; print(json.dumps(sys.path))"]
    )
    large = bytes(2**20)  # It goes ahead of the call, in a segment.
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", python39)
        patch.setattr(sys, "path", [*json.loads(path), *sys.path])
        good, bad = task.submit(large=large, again=large), task.submit(fail=True)
    assert (good.result(), good.metrics()) == (
        ((3, 9), "3.9", 1, 200 * 2**20),
        [{"seen": True, "attempt": 1}],
    )
    with pytest.raises(AssertionError, match="as asked"):
        bad.result()


def test_a_command(python39):
    script = write("grow.py", "import os; print(os.cpu_count()); b'x' * 2**30")
    job = farside.command([python39, script], cpus=1, memory="100M", retries=1).submit()
    assert (job.wait().reason, list(job.logs())) == ("out_of_memory", ["1", "1"])
