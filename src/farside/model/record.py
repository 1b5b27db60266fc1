"""What was submitted: the contents of a job's `job.json`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from farside.model.errors import Error
from farside.model.spec import JobSpec, Options, spec_of
from farside.model.stored import KEYS, from_fields, place_of, to_fields

FORMAT = 2
DEFAULT_IMAGE = "python:{}.{}".format(*sys.version_info)


def check_format(data: dict[str, Any], what: str) -> dict[str, Any]:
    """The fields of a stored document, unless a later farside wrote it."""
    if data["format"] > FORMAT:
        raise Error(
            f"{what} is stored in format {data['format']}, and this farside reads up to {FORMAT}. "
            "Upgrade farside."
        )
    return {name: value for name, value in data.items() if name != "format"}


def _with_module(
    command: Sequence[str] | None, translate: Callable[[str], str | None]
) -> Sequence[str] | None:
    """A command in which any module of farside's after `python -m` has its other name."""
    if command and len(command) > 2 and command[1] == "-m" and command[2].startswith("farside"):
        return [*command[:2], translate(command[2]) or command[2], *command[3:]]
    return command


class Call(NamedTuple):
    """What a function needs of the Python that submitted it."""

    title: str
    python: Sequence[str]  # The interpreter and its flags.
    path: Sequence[str]
    argv: Sequence[str]
    # For a warm start: `path` less the project's folders, the libraries that the code names, and
    # what tells this function from others. `warm_key` is None if the code must import its libraries
    # itself, because it configures them first. `library_path` is None if `preload` names the
    # user's own code.
    library_path: Sequence[str] | None
    imports: Sequence[str]
    warm_key: str | None
    modules: Sequence[str] = ()  # All that it imports itself.
    logging: Mapping[str, Any] | None = None  # As `node/function/loggers.py` describes it.


class Code(NamedTuple):
    """A snapshot of the project, the folder that it was taken from, and what it needs to run."""

    root: str
    snapshot: str
    copied: bool = False  # Whether it holds the whole project, and the job runs in a copy.
    path: Sequence[str] = ()  # The folders from which any other Python must import it.
    environment: str | None = None  # The blob of an `Environment`.
    python: str = ""  # The submitter's. As a command's first word it stands for the job's own.
    version: str = "{}.{}".format(*sys.version_info)  # Of that Python.


class Destination(NamedTuple):
    """How the place where a job runs differs from its submitter's."""

    copied: bool = False  # It runs on Linux, in a copy of the project.
    bare: bool = False  # Its Python has no packages to go by, so it gets ones like the submitter's.
    other_python: bool = False
    far: bool = False  # It is sent a runtime bundle of its own.


@dataclass(frozen=True)
class Record:
    """One job: a `command` or a `call`, with its options and its place."""

    id: str
    name: str
    target: str
    url: str
    submitted: float
    options: Options
    cwd: str
    code: Code
    command: Sequence[str] | None = None
    call: Call | None = None
    group: str | None = None
    parallel: int | None = None

    @cached_property
    def spec(self) -> JobSpec:
        return spec_of(self.options)

    def to_json(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in self.__dataclass_fields__}
        call = self.call and to_fields(self.call)
        command = _with_module(self.command, KEYS.get)
        code = self.code._asdict()
        return {"format": FORMAT, **data, "code": code, "command": command, "call": call}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Record:
        data = check_format(data, f"Job {data['id']}")
        call = data["call"] and from_fields(Call, data["call"])
        command = _with_module(data["command"], place_of)
        return from_fields(
            cls, {**data, "code": from_fields(Code, data["code"]), "command": command, "call": call}
        )
