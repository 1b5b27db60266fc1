"""Follows a page of docs/learn or docs/guides as a reader would, in the current folder.

What is done with a fenced block:

- With `title="train.py"`, it is written to that file. A `config.toml` is added to farside's own.
- An `sh` block is run, and must succeed. One bash serves the whole page.
- In a `console` block each line after `$ ` is run, and must print the lines below it. There `...`
  stands for any text within a line, or for any lines if it stands alone.

A comment on the line above a block, which readers do not see, makes an exception:

- `<!-- not run: REASON -->` skips the block.
- `<!-- fails -->` says that one of a `console` block's commands ends with an error.
- `<!-- test: NAME -->` passes the block to the test's function of that name, which runs it.
- `<!-- after: NAME -->` first calls the test's function of that name, which waits for a job.
"""

import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import ROOT, write

_BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>not run|fails|test|after)(?:: (?P<detail>[^\n]+))? -->\n+)?"
    r"```(?P<language>\w*)(?: title=\"(?P<title>[^\"]+)\")?[^\n]*\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    mark: str
    detail: str
    language: str
    title: str
    text: str


def lead_to_testbed(request, target):
    """Make a target that the manual names, such as `ssh://gpu1`, work in this test."""
    get = request.getfixturevalue
    home = get("home")
    if target == "local":
        write(home / "config.toml", '[targets.local]\ncpus = 4\nmemory = "16G"\n')
        return
    get("engines")
    get("index")
    if target == "ssh://gpu1":
        get("servers").target(f'"{target}"', "ssh://host-a")
    elif target == "slurm://login":
        get("cluster")
        get("servers").target(f'"{target}"', target, home=str(home.parent / "login"))
    elif target == "k8s":
        get("kube")
        (home.parent / "bin/kubectl").symlink_to(os.environ["TESTBED_KUBECTL"])


def follow(page, replace=None, **steps):
    """Follow a page such as "learn/tutorial.md", and return all that its commands printed.

    `replace` maps text to what the page tells some readers to put in its place.
    `steps` are the functions that the page's comments name.
    """
    text = (ROOT / "docs" / page).read_text()
    for old, new in (replace or {}).items():
        text = text.replace(old, new)
    return follow_text(text, **steps)


def follow_text(text, **steps):
    with Shell() as shell:
        for found in _BLOCK.findall(text):
            block = Block(*found)
            if block.mark == "after":
                steps[block.detail]()
            if block.mark == "test":
                steps[block.detail](block.text)
            elif block.mark != "not run":
                _follow_block(block, shell)
        return shell.printed


def _follow_block(block, shell):
    if Path(block.title).name == "config.toml":
        with open(Path(os.environ["FARSIDE_HOME"], "config.toml"), "a") as config:
            config.write(block.text)
    elif block.title:
        write(shell.folder() / block.title, block.text)
    elif block.language == "sh":
        shell.run(block.text)
    elif block.language == "console":
        _follow_console(block, shell)
    else:
        raise AssertionError(f"This block has neither a title nor a mark:\n{block.text}")


def _follow_console(block, shell):
    failed = False
    for command, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block.text):
        status, printed = shell.run(command, may_fail=block.mark == "fails")
        check_shown(command, shown, printed)
        failed = failed or status != 0
    assert failed == (block.mark == "fails"), f"No command failed:\n{block.text}"


def check_shown(command, shown, printed):
    assert matches(shown, printed), f"$ {command}\n{printed}\nThe page shows:\n{shown}"


def matches(shown, printed):
    """Whether a page shows what was printed, apart from blank lines and the width of spaces."""
    pattern = ""
    for line in _lines(shown):
        if line == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split("..."))) + r"\n"
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))))


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


class Shell:
    """A bash that keeps its variables and its folder from one command to the next."""

    def __enter__(self):
        self.printed = ""
        self._bash = subprocess.Popen(
            ["bash", "-eo", "pipefail"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return self

    def __exit__(self, *error):
        self._bash.kill()
        self._bash.__exit__(*error)

    def folder(self):
        print("pwd", file=self._bash.stdin, flush=True)
        return Path(self._bash.stdout.readline().rstrip("\n"))

    def run(self, commands, may_fail=False):
        """Return the exit status, and stdout and stderr as one text."""
        with tempfile.NamedTemporaryFile("r") as output:
            line = f"eval {shlex.quote(commands)} </dev/null >{output.name} 2>&1"
            # On the left of `&&`, a failure does not end bash.
            report = "&& echo 0 || echo $?" if may_fail else "; echo 0"
            print(line, report, file=self._bash.stdin, flush=True)
            status = self._bash.stdout.readline()
            printed = output.read()
        assert status, f"This failed:\n{commands}\n{printed}"
        self.printed += printed
        return int(status), printed
