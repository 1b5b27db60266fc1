"""The agent's side of a script's warm start: its Python and its libraries, from its snapshot.

This is a forecast. The job's own process checks it against the real files, in `start.py`.
"""

from __future__ import annotations

import os
import re
from functools import lru_cache

from farside.model.errors import Error
from farside.model.record import Code, Record
from farside.node.runner.project_copy import snapshot_files
from farside.node.script.decision import ScriptCommand
from farside.node.script.leading_imports import leading_imports
from farside.state.files import read_bytes, within

_OLDEST_MINOR_VERSION = 9  # Of the Python 3 that a forkserver can run on.
_MOST_REMEMBERED = 16


def find_program(word: str, search_path: str, cwd: str) -> str | None:
    """The full path of the program that a command's first word names, with its links kept."""
    folders = [""] if "/" in word else search_path.split(os.pathsep)
    for folder in folders:
        path = os.path.join(cwd, folder, word)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.normpath(path)
    return None


def _is_interpreter(program: str) -> bool:
    """Whether a program is itself a Python that a forkserver can run on, and no wrapper of one."""
    version = re.fullmatch(r"python3\.(\d+)", os.path.basename(os.path.realpath(program)))
    if not version or int(version[1]) < _OLDEST_MINOR_VERSION:
        return False
    return os.access(program, os.R_OK) and read_bytes(program, size=4) == b"\x7fELF"


def python_of(
    record: Record, command: ScriptCommand, search_path: str, staged_python: str | None
) -> str | None:
    """The Python that a job's command starts. None if a forkserver cannot run on that."""
    word = command.python
    if staged_python:
        search_path = os.pathsep.join([os.path.dirname(staged_python), search_path])
        if word == record.code.python:
            word = staged_python
    program = find_program(word, search_path, record.cwd)
    return program if program and _is_interpreter(program) else None


def library_folders(record: Record, bundle: str | None, python_path: str) -> tuple[str, ...]:
    """The folders of a job's PYTHONPATH that a forkserver can have: all but its project's."""
    entries = filter(os.path.isabs, python_path.split(os.pathsep))
    outside = [entry for entry in entries if not within(entry, record.code.root)]
    return (bundle, *outside) if bundle else tuple(outside)


def libraries_of(
    record: Record, command: ScriptCommand, python_path: str, blobs: str
) -> tuple[str, ...]:
    """The libraries to import ahead for a job's script. There are none if it is to start cold."""
    code = record.code
    first = record.cwd
    if not command.is_module:
        script = os.path.join(record.cwd, command.target)
        script = os.path.normpath(script) if code.copied else os.path.realpath(script)
        command = command._replace(target=script)
        first = os.path.dirname(script)
    given = [os.path.join(record.cwd, entry) for entry in python_path.split(os.pathsep) if entry]
    editable = [code.root, f"{code.root}/src"]  # Where an installed project usually is.
    folders = (first, *code.path, *given, *editable)
    # The jobs of a sweep differ only in their arguments, and so share the answer.
    return _libraries_in(
        Code(code.root, code.snapshot), command._replace(arguments=()), folders, blobs
    )


@lru_cache(maxsize=_MOST_REMEMBERED)
def _libraries_in(
    code: Code, command: ScriptCommand, folders: tuple[str, ...], blobs: str
) -> tuple[str, ...]:
    def read(path: str) -> bytes | None:
        digest = files.get(os.path.normpath(path), {}).get("sha256")
        return read_bytes(f"{blobs}/{digest}") if digest else None

    def is_in_project(name: str) -> bool:
        paths = [os.path.normpath(f"{folder}/{name}") for folder in folders]
        return any(f"{path}.py" in files or f"{path}/__init__.py" in files for path in paths)

    try:
        files = snapshot_files(code, blobs)
        found = leading_imports(command, "/", folders, read)
    except (Error, OSError):  # The job will say what is wrong with its snapshot.
        return ()
    return () if any(map(is_in_project, found.installed)) else found.libraries
