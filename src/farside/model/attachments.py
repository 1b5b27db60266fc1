"""The options that attach things to a job: `inputs`, `mounts` and `ports`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from farside.model.errors import SpecError
from farside.model.text import items, text

RESUMED = ".farside-resumed"  # The input that has the files of `resume_from`, from another target.
JOB = "job:"
_REMOTE = ("http://", "https://", "git+", "s3://", "gs://")


def is_remote(source: str) -> bool:
    return source.startswith(_REMOTE)


def job_of(source: str) -> tuple[str, str] | None:
    """The job that an input comes from, if it does, and the path within that job's outputs."""
    job, _, path = source.removeprefix(JOB).partition("/")
    return (job, path) if source.startswith(JOB) else None


def input_variable(name: str) -> str:
    return "FARSIDE_INPUT_" + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")


def _source(value: object) -> str:
    source = JOB + value.id if hasattr(value, "id") else text(value).removeprefix("file://")
    if re.match(r"[\w+]+://[^/@]*:[^/@]*@", source):
        raise SpecError("inputs: a URL is stored with the job; put its password in ~/.netrc.")
    if "://" in source and not is_remote(source):
        kinds = f"a path, {JOB}JOB, or a URL that starts with {', '.join(_REMOTE)}"
        raise SpecError(f"inputs: {source.partition('//')[0]}// cannot be fetched; give {kinds}.")
    if (job := job_of(source)) and (".." in job[1].split("/") or job[1].startswith("/")):
        raise SpecError(f"inputs: {source!r} must stay inside that job's outputs.")
    return source


def _named(value: object) -> tuple[str, object]:
    pair = isinstance(value, str) and re.fullmatch(r"([^=:]+)=(.+)", value, re.DOTALL)
    if pair and not os.path.exists(pair[0]):  # As `epoch=3.ckpt` may.
        return pair[1], pair[2]
    source = _source(value)
    if is_remote(source):
        path = re.split(r"[?#]", source)[0]
        path = re.sub(r"(://[^/]*/[^@]*?)(\.git)?(@.*)?$", r"\1", path) if "git+" in path else path
        return os.path.basename(path.rstrip("/")), source
    here = not source.startswith(("/", "~", JOB))
    return source if here else os.path.basename(source.removeprefix(JOB).rstrip("/")), source


def parse_inputs(value: object) -> dict[str, str]:
    """Sources by name. A name is also a path from the job's working directory."""
    pairs = value.items() if isinstance(value, Mapping) else map(_named, items(value))
    inputs, names = {}, []
    for given, source in pairs:
        name = os.path.normpath(text(given))
        if os.path.isabs(name) or os.path.basename(name) in (".", ".."):
            raise SpecError(f"inputs: {given!r} cannot be a name; write one like data=SOURCE.")
        names.append(name)
        inputs[name] = _source(source)
    names.sort(key=lambda name: name.split("/"))  # So a folder comes just before what it holds.
    for first, second in zip(names, names[1:]):
        if f"{second}/".startswith(f"{first}/"):
            raise SpecError(f"inputs: the names {first!r} and {second!r} overlap; rename one.")
    return inputs


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool = False

    @classmethod
    def of(cls, entry: tuple[str, str]) -> Mount:
        """From an entry of the parsed `mounts`, on the machine where the job runs."""
        target, source = map(os.path.expanduser, entry)
        return cls(source.removesuffix(":ro"), target, source.endswith(":ro"))


def parse_mounts(value: object) -> dict[str, str]:
    """Each source, with `:ro` after it if read-only, by where the job sees it."""
    if isinstance(value, Mapping):
        return {text(target): text(source).removesuffix(":rw") for target, source in value.items()}
    mounts = {}
    for mount in map(text, items(value)):
        parts = re.fullmatch(r"((?:\w+://)?[^:]+)(?::(?!r[ow]$)([^:]+))?(?:(:ro)|:rw)?", mount)
        if not parts:
            raise SpecError(
                f"mounts: write {mount!r} as SOURCE, SOURCE:TARGET or SOURCE:TARGET:ro."
            )
        mounts[parts[2] or parts[1]] = parts[1] + (parts[3] or "")
    return mounts


def parse_port(value: object) -> str:
    """`HERE:THERE`, from that or from one number for both."""
    numbers = str(value).strip().split(":")
    if len(numbers) > 2 or not all(n.isdecimal() and 0 < int(n) < 2**16 for n in numbers):
        raise ValueError("is not a port; write 8888, or 9000:8888 to reach the job's 8888 at 9000")
    return f"{int(numbers[0])}:{int(numbers[-1])}"
