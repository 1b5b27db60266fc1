"""Runs a Hydra app for one config, inside its job."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.model.record import Record
from farside.node.function.context import context
from farside.node.workdir.choice import is_of_a_sweep
from farside.state.files import within
from farside.state.job_folder import JobFolder

if TYPE_CHECKING:
    from hydra.types import HydraContext
    from omegaconf import DictConfig

# The job's label that has the sweep's *root*: the folder on the submitter's machine that holds all
# of Hydra's folders. It is no argument, since its date would make every sweep new to the cache.
ROOT_LABEL = "hydra.sweep.dir"
# In `checkpoint_dir`: what stands for a root that lies outside a job's copy of the project.
STAND_IN = "hydra"


class Run(NamedTuple):
    """One job of a multirun."""

    config: DictConfig  # With its `hydra` node, less what the other fields and the job give.
    sweep_dir: str  # From the root.
    is_relative: bool  # Whether the app is to see that as a relative path.
    # `hydra.runtime.config_sources` as JSON. The cache would take their paths for files that the
    # job reads, and count every folder that any config names.
    sources: bytes
    # What the config's `_target_`s name, where the job or the cache must be told of it.
    definitions: Sequence[object] = ()


def needs_stand_in(record: Record) -> bool:
    """Whether a job has no path that corresponds to its sweep's root."""
    return record.code.copied and not within(record.spec.labels[ROOT_LABEL], record.cwd)


def _needs_full_path(record: Record) -> bool:
    """Whether a job is to write from a directory of its own into the user's root itself.

    The user can then watch its log. A job that is cached needs its own copy of the files.
    """
    return is_of_a_sweep(record) and not record.code.copied and not record.spec.cache


def _root_here(record: Record) -> str:
    """Where this job has its sweep's root."""
    root = record.spec.labels[ROOT_LABEL]
    if needs_stand_in(record):
        return str(context().checkpoint_dir / STAND_IN)
    if within(root, record.cwd) and not _needs_full_path(record):
        return os.path.abspath(os.path.relpath(root, record.cwd))
    return root


class App:
    """An app's main function, with its callbacks."""

    def __init__(self, main: Callable[[Any], Any], hydra_context: HydraContext) -> None:
        self.__wrapped__ = main
        self._hydra_context = hydra_context

    def __call__(self, run: Run) -> Any:
        """Return what the main function returns, or raise what it raises."""
        from hydra.conf import ConfigSourceInfo
        from hydra.core.utils import JobStatus, run_job, setup_globals
        from omegaconf import open_dict, read_write

        record = JobFolder(os.path.dirname(os.environ["FARSIDE_ATTEMPT_DIR"])).record()
        sweep_dir = os.path.normpath(os.path.join(_root_here(record), run.sweep_dir))
        if run.is_relative and not needs_stand_in(record) and not _needs_full_path(record):
            sweep_dir = os.path.relpath(sweep_dir)

        sources = [ConfigSourceInfo(**fields) for fields in json.loads(run.sources)]

        setup_globals()
        hydra = run.config.hydra
        with read_write(hydra), open_dict(hydra):
            hydra.job.id = record.id
            hydra.runtime.cwd = os.getcwd()
            hydra.sweep.dir = sweep_dir
            hydra.runtime.config_sources = sources
        returned = run_job(
            task_function=self.__wrapped__,
            config=run.config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._hydra_context,
        )
        if returned.status is JobStatus.FAILED:
            # Its `return_value` would print a line, which the sweeper prints again.
            raise returned._return_value
        return returned.return_value
