"""What a cluster's folder records: which scheduler it has, and which cluster it is.

A plug-in's scheduler is one module, whose source is kept there too. So the login node's agent and
each allocation can load it, though they have no packages.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, cast

from farside.backends.batch.node.scheduler import BatchScheduler
from farside.model import endings
from farside.model.errors import Error, TargetError
from farside.model.status import Status
from farside.model.stored import KEYS, SCHEDULER_IN_FORMAT_1, resolve
from farside.state.disk_full import log_exception
from farside.state.files import read_bytes, write_whole
from farside.state.home import Home

# Marks in a batch log. They are part of the stored format, so their words must not change.
NEARLY_OUT_OF_TIME = "farside is stopping the job ahead of its time limit."
STOPPED_IN_STATE = "farside was told to stop the job, in the state "

_KIND = "kind"  # The key of the agent's queue.
_SCHEDULER = "scheduler"
_SOURCE = "scheduler.py"
_NAME = "name"


class SchedulerCode(NamedTuple):
    """A scheduler's class, as it is sent to a cluster."""

    name: str  # A stored key for one of farside's own, and else MODULE:CLASS.
    source: bytes = b""  # Of a plug-in's module.

    @classmethod
    def of(cls, scheduler: type[BatchScheduler]) -> SchedulerCode:
        place = f"{scheduler.__module__}:{scheduler.__qualname__}"
        if place in KEYS:
            return cls(KEYS[place])
        return cls(place, read_bytes(str(sys.modules[scheduler.__module__].__file__)))


def set_up(home: Home, code: SchedulerCode | None) -> None:
    """Make a home a cluster's, and give it the submitter's version of its scheduler."""
    folder = home.cluster
    if not os.path.exists(f"{folder}/{_KIND}"):
        home.make(folder)
        write_whole(f"{folder}/{_KIND}", [b"queue.slurm"])
    if not code:
        return
    known = read_bytes(f"{folder}/{_SCHEDULER}").decode()
    if known and known.rpartition(":")[2] != code.name.rpartition(":")[2]:
        raise TargetError(
            f"{home.path} belongs to another scheduler, {known}; give each cluster's target a "
            "`home` of its own."
        )
    if code.source != read_bytes(f"{folder}/{_SOURCE}"):
        write_whole(f"{folder}/{_SOURCE}", [code.source])
    if code.name != known:
        write_whole(f"{folder}/{_SCHEDULER}", [code.name.encode()])


def scheduler_class(folder: str) -> type[BatchScheduler]:
    """The scheduler of the cluster that has this folder."""
    name = read_bytes(f"{folder}/{_SCHEDULER}").decode() or SCHEDULER_IN_FORMAT_1
    module, is_plug_in, qualname = name.partition(":")
    if is_plug_in:
        path = f"{folder}/{_SOURCE}"
        found = getattr(_load_module(module, path, read_bytes(path)), qualname)
    else:
        found = resolve(name)
    return cast("type[BatchScheduler]", found)


@lru_cache(maxsize=1)
def _load_module(name: str, path: str, source: bytes) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (ImportError, SyntaxError) as problem:
        raise TargetError(
            f"The scheduler {name} cannot be loaded on the cluster: {problem}. It must be one "
            "module that needs only the standard library and farside.plugins.batch."
        ) from None
    return module


@contextlib.contextmanager
def reporting_bugs(title: str, method: str) -> Iterator[None]:
    """Turn a mistake in one of a scheduler's methods into an error that a job's status can show."""
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as bug:
        log_exception()
        frames = traceback.extract_tb(bug.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename.endswith(_SOURCE)]
        where = f" at line {lines[-1]}" if lines else ""
        raise TargetError(
            f"The code for {title} has a bug: `{method}` failed{where} with {bug!r}."
        ) from bug


def check_name(folder: str, scheduler: BatchScheduler) -> None:
    """Refuse a folder of another cluster's. Each would take the other's jobs for lost."""
    name = scheduler.cluster_name()
    known = read_bytes(f"{folder}/{_NAME}").decode()
    if not known:
        write_whole(f"{folder}/{_NAME}", [name.encode()])
    elif known != name:
        raise TargetError(
            f"{folder} belongs to the cluster {known}, and this is {name}; give each cluster's "
            "target a `home` of its own."
        )


def ending_in_log(scheduler: BatchScheduler, log: str, memory: int) -> Status | None:
    """The ending that a batch log tells of, if the scheduler or its time limit had a hand in it."""
    if NEARLY_OUT_OF_TIME in log:
        return endings.preempted(f"it reached {scheduler.title}'s time limit")
    if noted_states := re.findall(rf"{STOPPED_IN_STATE}(.+)", log):
        return scheduler.ending(noted_states[-1], memory)
    return scheduler.ending(scheduler.state_in_log(log), memory)
