"""The payload of a command."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from farside.client.payload import Batch, Payload
from farside.model.errors import SpecError
from farside.model.limits import check_arguments
from farside.pack.import_graph import mentions
from farside.pack.name_scan import words_of
from farside.pack.snapshot import CodeReferences
from farside.state.files import read_bytes

_SHELL = ("sh", "-c")
_NOTEBOOK = "farside.node.runner.notebook"
_EVERYWHERE = ("python", "python3", "sh", "bash", "pip")


def _word(value: object) -> str:
    if isinstance(value, (bytes, os.PathLike)):
        value = os.fsdecode(value)
    if not (isinstance(value, str) or hasattr(value, "__float__")) or "\0" in str(value):
        raise SpecError(f"command: {value!r} must be a path, a number, or text without NUL.")
    return str(value)


def _users_python() -> str:
    """Ours, unless farside was installed as a tool, away from the user's packages."""
    marks = ("pipx_metadata.json", "uv-receipt.toml")
    tool = any(os.path.exists(f"{sys.prefix}/{mark}") for mark in marks)
    return "python3" if tool else sys.executable


def command_words(command: object) -> tuple[str, ...]:
    """A command as its program's arguments. A string goes to `sh -c`, a `.py` file to Python."""
    if isinstance(command, str):
        command = [*_SHELL, command] if command.strip() else []
    elif isinstance(command, os.PathLike):
        command = [command]
    if not isinstance(command, (list, tuple)) or not command or not str(command[0]):
        raise SpecError("command: give a list of words, or one string for the shell.")
    words = tuple(map(_word, command))
    if words[0].endswith(".ipynb"):
        if words[1:]:
            raise SpecError("A notebook takes no arguments; give it variables with `env`.")
        return sys.executable, "-m", _NOTEBOOK, words[0]
    runs_itself = "/" in words[0] and os.access(words[0], os.X_OK)
    return (_users_python(), *words) if words[0].endswith(".py") and not runs_itself else words


def with_arguments(
    command: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    if kwargs:
        raise SpecError("A command takes further words only by position, such as '--lr', 0.1.")
    zeroth = ["sh"] if args and tuple(command[:-1]) == _SHELL else []  # So that the first is $1.
    return [*command, *zeroth, *map(_word, args)]


def _name(command: Sequence[str], scripts: list[str]) -> str:
    """The script that is run, else the module of `python -m`, else the program."""
    words = (
        re.findall(r"[^\s;&|()]+", "".join(command[2:3]))
        if tuple(command[:2]) == _SHELL
        else list(command)
    )
    if words[1:2] == ["-m"] and words[2:3] not in ([], [_NOTEBOOK]):
        return words[2]
    return os.path.basename([*scripts, *words, "sh"][0])


def _is_text(path: str) -> bool:
    """Whether a program is a script of the user's own."""
    own = os.path.isfile(path) and not path.startswith((sys.prefix, "/usr/", "/bin/"))
    return own and os.access(path, os.R_OK) and read_bytes(path, size=2) == b"#!"


def _may_be_a_tool(program: str) -> bool:
    """Whether a program may come from a Python package."""
    folders = os.path.dirname(sys.executable), os.path.expanduser("~/.local/bin")
    return "/" not in program and any(os.path.exists(f"{folder}/{program}") for folder in folders)


def command_payload(
    command: Sequence[str], batch: Batch, cwd: str, environment: Mapping[str, str]
) -> Payload:
    commands = [with_arguments(command, *calls[0]) for calls in batch]
    check_arguments(environment, commands)
    given = list(dict.fromkeys(word for words in commands for word in words))
    scripts, text = [], " ".join(given)
    for name in dict.fromkeys([*given, *re.findall(r"[^\s'\";&|()]+", text)]):
        if name.endswith((".py", ".sh", ".ipynb")) and os.path.isfile(
            path := os.path.join(cwd, name)
        ):
            folder, base = os.path.split(path)
            scripts.append(os.path.join(os.path.realpath(folder), base))
    folders = [os.path.dirname(os.path.realpath(script)) for script in scripts]
    inherited = list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    notebook = _NOTEBOOK in command[2:3]
    if notebook and not scripts:
        raise SpecError(f"There is no notebook {os.path.join(cwd, command[3])}.")
    if "/" in command[0] and _is_text(path := os.path.join(cwd, command[0])):
        scripts.append(os.path.realpath(path))
    modules = mentions("\n".join([text, *given])).modules
    modules.update({word: True for flag, word in zip(command[1:2], command[2:]) if flag == "-m"})
    shell = command[2] if tuple(command[:2]) == _SHELL and command[2:] else ""
    programs = [command[0], *re.findall(r"(?:^|[;&|(\n])\s*(?:\w+=\S*\s+)*([\w.-]+)", shell)]
    references = CodeReferences(
        [*folders, cwd, *inherited],
        inherited,
        words_of(text),
        modules,
        scripts,
        programs=[word for word in programs if word not in _EVERYWHERE and _may_be_a_tool(word)],
        packages=("nbclient", "ipykernel") if notebook else (),
    )
    return Payload(_name(command, scripts), references, commands, [{}] * len(batch))


def command_references(
    command: Sequence[str], cwd: str, environment: Mapping[str, str]
) -> CodeReferences:
    """Those of one run with no further words."""
    return command_payload(command, [[((), {})]], cwd, environment).references
