"""The state folders that releases wrote, and what a user can see of a job in one."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from click.testing import CliRunner

from farside.cli.commands import root

STATES = Path(__file__).parent / "states"
# What stands in them for the machine, project and Python that their jobs came from.
HOST, PROJECT, PYTHON = "laptop", "/home/ada/project", "/env/bin/python"
NOWHERE = "127.0.0.1:1"  # For each of a cloud's addresses, and for package indexes.


def cli(*words, status=0):
    result = CliRunner().invoke(root, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def printed(command, *words):
    return json.loads(cli(command, "--json", *words))


def outputs(job):
    with tempfile.TemporaryDirectory() as folder:
        return {str(path.relative_to(folder)): path.stat().st_size for path in job.download(folder)}


def by_contents(value):
    """A returned path leads elsewhere in a restored folder, so its file's text stands for it."""
    return {"file": value.read_text()} if isinstance(value, Path) else value


def seen(job, with_outputs=True):
    try:
        result = repr([by_contents(value) for value in job.rank_results()])
    except Exception as error:
        result = type(error).__name__
    found = {
        "show": printed("show", job.id),
        "logs": [re.sub("//+", "/", line) for line in job.logs()],  # Its paths are padded.
        "result": result,
        "metrics": job.metrics(),
    }
    if job.name == "sweep":
        found["trials"] = printed("trials", job.id)
    return {**found, "outputs": outputs(job)} if with_outputs else found


def restore(state, home):
    """Copy one into `home`. Returns what its own release saw there."""
    shutil.copytree(state, home, dirs_exist_ok=True)
    return json.loads((state / "expected.json").read_text())
