"""What a batch of jobs is to run, checked and ready to store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from farside.model.record import Call
from farside.model.spec import JobSpec
from farside.pack.snapshot import CodeReferences, PackedCode
from farside.state.job_index import Chunks

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Batch = list[list[Arguments]]  # For each job, its calls.


class Payload(NamedTuple):
    name: str
    references: CodeReferences
    commands: Sequence[Sequence[str] | None]  # One for each job, as is `own`.
    own: Sequence[dict[str, Chunks]]
    shared: Mapping[str, Chunks] = {}  # Files that every job has.
    call: Callable[[PackedCode, JobSpec], Call] | None = None
    notes: Sequence[str] = ()  # What the user should know.
