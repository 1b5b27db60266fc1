"""What "the same work" is: for each job a digest, and the named parts that it is made of.

A wrong hit is a wrong result, and a needless miss only costs time. So wherever the modules of
`parts` are in doubt, they count more. docs/reference/cache.md says what they see, and what they
cannot.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.client.cache.parts.digests import CannotTell, Part, digest, salt_of, salted
from farside.client.cache.parts.following import Follower
from farside.client.cache.parts.inputs import input_parts, mounted_paths
from farside.client.cache.parts.leads import Leads
from farside.client.cache.parts.named_files import (
    Contents,
    contents_of,
    contents_of_project,
    names_made_of,
)
from farside.client.cache.parts.options import library_variables, option_parts, variable_parts
from farside.client.cache.parts.packages import package_parts
from farside.client.cache.parts.work import Work
from farside.client.targets import not_stored
from farside.model.patterns import Patterns
from farside.state.disk_full import is_full
from farside.state.files import within

if TYPE_CHECKING:
    from farside.client.cache.parts.command import CommandWork
    from farside.client.cache.parts.function import FunctionWork
    from farside.client.cache.parts.own_outputs import OwnOutputs
    from farside.client.payload import Arguments, Batch
    from farside.client.settled_options import SettledOptions

_FORM = 1  # Raise it when keys come to count something that they did not.

_asked_for: set[str] = set()  # The digests of all the keys that this process has made.


class WorkKey(NamedTuple):
    """What a job does. Two jobs with the same `digest` do the same work."""

    digest: str
    # The digest of each part, by a name that a user knows: "function train", "argument lr".
    # No secret can be recovered from them, so they may be stored.
    parts: Mapping[str, str]

    @classmethod
    def of(cls, parts: Mapping[str, str]) -> WorkKey:
        in_order = dict(sorted(parts.items()))
        return cls(digest(_FORM, in_order), in_order)

    def is_same_but_for_folders(self, other: WorkKey | Uncacheable) -> bool:
        """Whether two keys differ at most in named folders, which jobs may be writing to."""
        if isinstance(other, Uncacheable):
            return False
        differing = self.parts.items() ^ other.parts.items()
        return all(name.startswith("folder ") for name, _ in differing)

    def with_arguments(self, arguments: Mapping[str, object]) -> WorkKey:
        """The key of the same work with further arguments of plain data, as a sweep's trial has."""
        from farside.client.cache.parts.definitions import Pickled

        pickled = Pickled()
        for name, value in arguments.items():
            pickled.add(f"argument {name}", value)
        added = salted(b"", pickled.parts)
        combined = {name: digest(self.parts.get(name), added[name]) for name in added}
        return WorkKey.of({**self.parts, **combined})


class Uncacheable(NamedTuple):
    """Why it cannot be told whether another job does the same work."""

    reason: str  # A clause, such as "the input data is a URL with no checksum".


def work_keys(
    settled: SettledOptions, work: Callable[..., Any] | Sequence[str], batch: Batch
) -> list[WorkKey | Uncacheable]:
    """The key of each job of a batch. `work` is a task's function, or its command's words.

    It needs no payload, so a submit whose jobs are all found has nothing to pickle or pack.
    Nor does it need an offer, so such a submit asks no target, but for what an image's tag is.
    """
    try:
        keys = _BatchKeys(settled, work, batch)
    except (CannotTell, OSError) as doubt:
        return [_uncacheable(settled, doubt)] * len(batch)
    return [keys.of_job(calls) for calls in batch]


def likely_reads(
    settled: SettledOptions, work: Callable[..., Any] | Sequence[str], batch: Batch
) -> list[set[str]]:
    """For each job of a batch that has keys, the files whose names it may put together."""
    keys = _BatchKeys(settled, work, batch)
    return [keys.likely_reads(calls) for calls in batch]


def _uncacheable(settled: SettledOptions, doubt: CannotTell | OSError) -> Uncacheable:
    """Why some work has no key.

    Raises `DiskFull` for a full disk, since going on with no key would run finished work again.
    """
    if isinstance(doubt, OSError):
        if is_full(doubt):
            raise not_stored(settled.home, doubt) from doubt
        return Uncacheable(f"{doubt.filename or 'a file'} cannot be read ({doubt.strerror})")
    return Uncacheable(str(doubt))


class _BatchKeys:
    """Works out once what the jobs of a batch share, and then each one's key."""

    def __init__(
        self, settled: SettledOptions, work: Callable[..., Any] | Sequence[str], batch: Batch
    ) -> None:
        self._settled = settled
        self._salt = salt_of(settled.home)
        self._contents: dict[tuple[str, bool], Contents] = {}
        self._follower = Follower(settled, self._salt, _import_path(settled, work))

        self._mounted = mounted_paths(settled)
        leads = Leads(values={*settled.spec.env.values(), *self._mounted})
        parts = self._parts_of_options(leads)
        self._work = self._reader_of(work, batch, leads)
        self._shared_parts = salted(self._salt, [*parts, *self._work.shared.parts])

    def _parts_of_options(self, leads: Leads) -> list[Part]:
        settled = self._settled
        parts = [
            *option_parts(settled, self._salt),
            *variable_parts(settled, self._salt, library_variables(settled)),
            *package_parts(settled, self._follower.root),
            *input_parts(settled),
        ]
        if settled.spec.image:
            from farside.client.cache.parts.image import image_digest

            parts.append(("image", image_digest(settled, settled.spec.image, leads)))
        return parts

    def _reader_of(
        self, work: Callable[..., Any] | Sequence[str], batch: Batch, leads: Leads
    ) -> FunctionWork | CommandWork:
        if callable(work):
            from farside.client.cache.parts.function import FunctionWork

            return FunctionWork(work, batch, self._follower, leads)
        from farside.client.cache.parts.command import CommandWork

        return CommandWork(work, self._settled, self._follower, leads)

    def of_job(self, calls: list[Arguments]) -> WorkKey | Uncacheable:
        try:
            own = self._work.of_job(calls)
            named = self._named_by(self._work.shared, own)
        except (CannotTell, OSError) as doubt:
            return _uncacheable(self._settled, doubt)
        parts = dict(self._shared_parts)
        for name, part in salted(self._salt, own.parts).items():
            parts[name] = digest(parts[name], part) if name in parts else part
        if named:
            parts |= self._own_outputs.settle(named, lambda files: WorkKey.of(parts | files).digest)
        key = WorkKey.of(parts)
        _asked_for.add(key.digest)
        return key

    def likely_reads(self, calls: list[Arguments]) -> set[str]:
        texts = self._work.shared.texts | self._work.of_job(calls).texts
        outputs = Patterns(self._settled.spec.outputs)
        names = names_made_of(texts, self._settled.cwd)
        return {f"{self._settled.cwd}/{name}" for name in names if not outputs.match(name)}

    @cached_property
    def _own_outputs(self) -> OwnOutputs:
        from farside.client.cache.parts.own_outputs import OwnOutputs

        return OwnOutputs(self._settled.home, self._salt, _asked_for)

    def _named_by(self, shared: Work, own: Work) -> dict[str, Contents]:
        """What is in the files and folders that a job names, by their names as parts."""
        named = {}
        if shared.may_read_anything or own.may_read_anything:
            named["files of the project"] = self._project_contents
        whole = own.argument_paths | self._mounted
        for path in shared.paths | own.paths | whole:
            if self._is_an_input(path):
                continue
            contents = self._contents_of(path, with_python=path in whole)
            if contents.files:
                kind = "file" if path in contents.files else "folder"
                named[f"{kind} {path.removeprefix(f'{self._settled.cwd}/')}"] = contents
        return named

    def _is_an_input(self, path: str) -> bool:
        """Whether the job finds an input at a path, and not what this machine has there."""
        names = self._settled.spec.inputs
        return any(within(path, os.path.normpath(f"{self._settled.cwd}/{name}")) for name in names)

    def _contents_of(self, path: str, *, with_python: bool) -> Contents:
        if (path, with_python) not in self._contents:
            contents = contents_of(path, self._settled.home.path, with_python=with_python)
            self._contents[path, with_python] = contents
        return self._contents[path, with_python]

    @cached_property
    def _project_contents(self) -> Contents:
        return contents_of_project(self._follower.root, self._settled.home.path)


def _import_path(settled: SettledOptions, work: object) -> list[str]:
    """Where a job looks for modules. A script's own folder comes before these."""
    variables = settled.variables if callable(work) else {**settled.exported, **settled.variables}
    python_path = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
    own = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    first = own[:1] if callable(work) else [settled.cwd]
    return [*first, *python_path, *own[1:]]
