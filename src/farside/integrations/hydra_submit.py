"""Submits a batch of Hydra's jobs, as one group for each set of launcher settings."""

from __future__ import annotations

import contextlib
import os
import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

from omegaconf import DictConfig

from farside.client.handle import Handle
from farside.client.payload import Batch, Payload
from farside.client.placement import Placement
from farside.client.submission import Submission
from farside.client.targets import may_be_cached
from farside.client.task import Task
from farside.client.waiting import stop_all
from farside.integrations.hydra_configs import (
    Folders,
    Settings,
    named_code,
    no_current_config,
    params_of,
    portable,
    sources_of,
)
from farside.integrations.node.hydra_app import ROOT_LABEL, App, Run
from farside.model.errors import SpecError
from farside.model.spec import merge_options, spec_of
from farside.node.workdir.choice import GRID_LABEL
from farside.state.files import within


class PlannedJob(NamedTuple):
    """One of Hydra's jobs, with the config that has been composed for it here."""

    overrides: Sequence[str]
    config: DictConfig
    folders: Folders
    settings: Settings


def root_of(jobs: Sequence[PlannedJob]) -> str:
    """The innermost folder that holds all of some jobs' folders. As a rule it is the sweep's."""
    sweep_dirs = [job.folders.sweep for job in jobs]
    return os.path.commonpath([*sweep_dirs, *(job.folders.job for job in jobs)])


class _AppTask(Task[[Run], Any]):
    """The task of an `App`, whose jobs are described by their overrides and not by a `Run`."""

    def _pack(
        self, placement: Placement, batch: Batch, *, prepare: bool = True
    ) -> tuple[Submission, Payload]:
        _add_root_to_outputs(placement)
        submission, payload = super()._pack(placement, batch, prepare=prepare)
        configs = [args[0].config for ((args, _),) in batch]
        named = {name: False for config in configs for name in named_code(config)}
        modules = {**named, **payload.references.modules}
        return submission, payload._replace(
            arguments=[params_of(config.hydra.overrides.task) for config in configs],
            references=payload.references._replace(modules=modules),
        )


def _add_root_to_outputs(placement: Placement) -> None:
    """Have the sweep's root come home. A job on this machine writes straight into it."""
    root = placement.spec.labels[ROOT_LABEL]
    if placement.offer.destination.copied and within(root, placement.cwd):
        pattern = os.path.relpath(root, placement.cwd)
        placement.options["outputs"] = tuple(dict.fromkeys([*placement.spec.outputs, pattern]))
        placement.spec = spec_of(placement.options)


def _definitions(config: DictConfig, *, for_cache: bool) -> list[object]:
    """What a config names in the script, which the job would lack; for the cache, all it names."""
    found = []
    for name in named_code(config):
        if for_cache or name.startswith("__main__."):
            with contextlib.suppress(ImportError, AttributeError, ValueError):  # The job will say.
                found.append(pkgutil.resolve_name(name))
    return found


def _run_of(job: PlannedJob, root: str) -> Run:
    for_cache = may_be_cached(job.settings.options)
    return Run(
        config=portable(job.config, job.folders, for_cache=for_cache),
        sweep_dir=os.path.relpath(job.folders.sweep, root),
        is_relative=job.folders.is_relative,
        sources=sources_of(job.config),
        definitions=_definitions(job.config, for_cache=for_cache),
    )


def _labels_of(batch: Sequence[PlannedJob], root: str) -> dict[str, str]:
    """The labels of a batch's jobs.

    Hydra's own launcher runs jobs in turn, so each may write `best.pt` and read that back. Jobs
    that would do so at once in one folder are marked as a grid's, which gives each a directory.
    """
    labels = {ROOT_LABEL: root}
    run_at_once = len(batch) > 1 and batch[0].settings.parallel != 1
    if run_at_once and not all(job.config.hydra.job.chdir for job in batch):
        labels[GRID_LABEL] = str(len(batch))
    return labels


def _submit_group(
    app: App, jobs: Sequence[PlannedJob], root: str, labels: dict[str, str]
) -> list[Handle]:
    first = jobs[0]
    defaults = {"name": str(first.config.hydra.job.name)}
    options = merge_options(defaults, first.settings.options, {"labels": labels})
    runs = [_run_of(job, root) for job in jobs]
    with no_current_config():  # It is the multirun's, and would travel with Hydra's other state.
        group = _AppTask(app, options).map(runs, parallel=first.settings.parallel)
    return [job._handle for job in group.jobs]


def submit_all(app: App, jobs: Sequence[PlannedJob], root: str) -> list[Handle]:
    """Queue the jobs, and return them in the same order. After an error, none goes on."""
    positions_by_settings: dict[str, list[int]] = {}
    for position, job in enumerate(jobs):
        positions_by_settings.setdefault(repr(job.settings), []).append(position)
    if len(positions_by_settings) > 1 and any(job.settings.parallel for job in jobs):
        raise SpecError(
            "hydra.launcher: `parallel` holds among jobs with the same settings, and these differ. "
            "Limit them with hydra.sweeper.max_batch_size instead."
        )

    labels = _labels_of(jobs, root)
    handles: dict[int, Handle] = {}
    try:
        for positions in positions_by_settings.values():
            group = [jobs[position] for position in positions]
            started = _submit_group(app, group, root, labels)
            handles.update(zip(positions, started))
    except BaseException:
        stop_all(list(handles.values()))
        raise
    return [handles[position] for position in range(len(jobs))]
