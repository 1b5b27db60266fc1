"""Measurements on a server over SSH."""

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path

import farside
from benchmarks.scripts import SCRIPTS
from benchmarks.targets.timing import WARM_UP_ROUNDS, edit_and_rerun, runs, side_by_side


def ssh():
    config, home = os.environ["TESTBED_SSH_CONFIG"], Path(os.environ["FARSIDE_HOME"])
    home.mkdir()
    (home / "config.toml").write_text(f"[targets.a]\nurl='ssh://host-a'\nssh_config='{config}'")
    shared = "-F", config, "-oControlMaster=auto", f"-oControlPath={home}/c", "-oControlPersist=5"
    bare = runs("ssh", *shared, "host-a", "python3 -c pass")
    base, ours = side_by_side(bare, edit_and_rerun(on="a"), rounds=41)
    yield "edit and rerun on a server", ours, "`ssh HOST python3 -c pass`", base


WRITE_SMALL_FILES = """
import os, sys
os.mkdir("small")
for number in range(int(sys.argv[1])):
    with open(f"small/{number}.bin", "wb") as file:
        file.write(os.urandom(2048))
"""


@contextlib.contextmanager
def scratch_server():
    """Set up the target `server` in a new folder on host-a, which is removed afterwards.

    Yields an `ssh HOST` command that shares farside's connection, and the folder.
    """
    home = Path(os.environ["FARSIDE_HOME"])
    home.mkdir()
    config = home / "ssh_config"
    config.write_text(
        "ControlMaster auto\n"
        f"ControlPath {home}/connection\n"
        "ControlPersist 10m\n"
        f"Include {os.environ['TESTBED_SSH_CONFIG']}\n"
    )
    ssh_command = ["ssh", "-F", str(config), "host-a"]
    folder = f"benchmark-{os.urandom(4).hex()}"
    (home / "config.toml").write_text(
        f"[targets.server]\nurl='ssh://host-a'\nssh_config='{config}'\nhome='~/{folder}/home'\n"
    )
    runs(*ssh_command, f"mkdir {folder}")()
    try:
        yield ssh_command, folder
    finally:
        runs(*ssh_command, f"rm -rf {folder}")()
        runs(*ssh_command, "-O", "exit")()


def script():
    """Compare `farside run` of a scikit-learn script on a server with a plain run here."""
    Path("pyproject.toml").touch()
    Path("train.py").write_text(SCRIPTS["scikit-learn"])
    index = f"UV_DEFAULT_INDEX={os.environ['TESTBED_INDEX']}"
    command = Path(sys.executable).with_name("farside")
    with scratch_server():
        there = runs("env", index, command, "run", "--on=server", "train.py")
        base, ours = side_by_side(runs(sys.executable, "train.py"), there, rounds=9)
    work = "`farside run` of a script with scikit-learn on a server, again"
    yield work, ours, "`python script.py` here", base


def _count_small_files(folder):
    return sum(1 for _ in Path(folder).rglob("*.bin"))


class _Downloads:
    """Makes a new folder for each download, so that none can skip files that it already has."""

    def __init__(self, count):
        self._count = count
        self._folders = []

    def new_folder(self):
        folder = tempfile.mkdtemp(dir=Path.cwd().parent)  # Outside the project, which jobs copy.
        self._folders.append(folder)
        return folder

    def check(self):
        """Check that every download brought every file."""
        for folder in self._folders:
            assert _count_small_files(folder) == self._count, folder


def _prepare_gets(count, rounds, downloads):
    """Run a job with `count` small outputs for each round, and return a call that gets the next.

    Each job is fetched only once, since a second `get` could be served from the state folder.
    """
    words = ["python3", "-c", WRITE_SMALL_FILES, str(count)]
    command = farside.command(words, on="server", outputs="small", packages=[])
    jobs = []
    for _ in range(rounds + WARM_UP_ROUNDS):
        job = command.submit()
        assert job.wait().state == "succeeded", job.status()
        jobs.append(job)
    assert _count_small_files(os.environ["FARSIDE_HOME"]) == 0, "the outputs are already here"

    def get_next():
        runs(sys.executable, "-m", "farside", "get", jobs.pop().id, downloads.new_folder())()

    return get_next


def get():
    """Compare `farside get` of 2,000 small files with tar, which reads its own copy of them."""
    count, rounds = 2000, 7
    downloads = _Downloads(count)
    with scratch_server() as (ssh_command, folder):
        write_files = shlex.join(["python3", "-c", WRITE_SMALL_FILES, str(count)])
        runs(*ssh_command, f"cd {folder} && {write_files}")()
        send = shlex.join([*ssh_command, f"tar c -C {folder} small"])
        # The login's rc file prints one line ahead of the archive.
        pipeline = f'{send} | {{ read -r greeting; tar x -C "$0"; }}'

        def tar():
            runs("bash", "-o", "pipefail", "-c", pipeline, downloads.new_folder())()

        base, ours = side_by_side(tar, _prepare_gets(count, rounds, downloads), rounds=rounds)
    downloads.check()
    yield "`farside get` of 2,000 small files from a server", ours, "`ssh HOST tar`", base


def get_many():
    """Compare the time for each file in a `farside get` of 20,000 small files and of 2,000."""
    few, many, rounds = 2000, 20_000, 3
    few_downloads = _Downloads(few)
    many_downloads = _Downloads(many)
    with scratch_server():
        get_few_files = _prepare_gets(few, rounds, few_downloads)
        get_many_files = _prepare_gets(many, rounds, many_downloads)
        base, ours = side_by_side(get_few_files, get_many_files, rounds=rounds)
    few_downloads.check()
    many_downloads.check()
    yield "`farside get` of 20,000 small files, for each", ours / many, "2,000", base / few
