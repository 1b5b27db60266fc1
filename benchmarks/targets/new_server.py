"""Measures a first job on a server that has never had one."""

import os
import shlex
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import uv

from benchmarks.targets.ssh import scratch_server
from benchmarks.targets.timing import runs, side_by_side

TRAIN = """\
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

features, labels = load_iris(return_X_y=True)
assert LogisticRegression(max_iter=1000).fit(features, labels).score(features, labels) > 0.9
"""


def _new_name():
    return os.urandom(4).hex()


def _prepare_bare_run(ssh_command, folder):
    """Put uv and the script on the server, and return a call that installs and runs there."""
    for source, name in ((uv.find_uv_bin(), "uv"), ("train.py", "train.py")):
        send = shlex.join([*ssh_command, f"cat >{folder}/{name}"])
        runs("sh", "-c", f'{send} <"$0"', source)()
    runs(*ssh_command, f"chmod +x {folder}/uv")()

    def install_and_run():
        own = _new_name()
        steps = [
            f"mkdir {folder}/{own}",
            f"cd {folder}/{own}",
            f"export UV_CACHE_DIR=cache UV_DEFAULT_INDEX={os.environ['TESTBED_INDEX']}",
            "../uv venv",
            f"../uv pip install scikit-learn=={version('scikit-learn')}",
            ".venv/bin/python ../train.py",
        ]
        runs(*ssh_command, " && ".join(steps))()

    return install_and_run


def _prepare_first_job(folder):
    """Return a call that runs the script with new state folders, both here and on the server."""
    home = Path(os.environ["FARSIDE_HOME"])
    config = (home / "config.toml").read_text()

    def first_job():
        new_home = tempfile.mkdtemp(dir=home.parent)
        Path(new_home, "config.toml").write_text(
            config.replace(f"{folder}/home", f"{folder}/{_new_name()}")
        )
        variables = [f"FARSIDE_HOME={new_home}", f"UV_DEFAULT_INDEX={os.environ['TESTBED_INDEX']}"]
        runs("env", *variables, sys.executable, "-m", "farside", "run", "--on=server", "train.py")()

    return first_job


def new_server():
    """Compare a first `farside run` of a scikit-learn script with installing and running by uv."""
    Path("pyproject.toml").touch()
    Path("train.py").write_text(TRAIN)
    with scratch_server() as (ssh_command, folder):
        bare = _prepare_bare_run(ssh_command, folder)
        base, ours = side_by_side(bare, _prepare_first_job(folder), rounds=5)
    yield "a first job with scikit-learn on a new server", ours, "`uv` there", base
