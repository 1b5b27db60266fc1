"""Runs the jobs of a Hydra multirun. `hydra_plugins/farside_launcher.py` leads here."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from farside.client.attach import receipt, show_news
from farside.client.console import Relay
from farside.client.gpu_warnings import GpuWarnings
from farside.client.handle import Handle, Tail
from farside.client.results import outcomes
from farside.client.waiting import TICK, own_among, stop_all, updates
from farside.integrations import hydra_configs
from farside.integrations.hydra_files import bring_home
from farside.integrations.hydra_submit import PlannedJob, root_of, submit_all
from farside.integrations.node.hydra_app import App
from farside.model.errors import Error
from farside.model.status import State, Status
from farside.model.units import count_of
from farside.pack.ignore_file import IGNORE_FILE

log = logging.getLogger(__name__)


@dataclass
class _Followed:
    """A job that has been submitted, and how far it has been followed."""

    planned: PlannedJob
    root: str
    handle: Handle
    tail: Tail
    status: Status | None = None  # The last that was seen.
    is_home: bool = False  # Whether its files have been fetched.


class Multirun:
    """The launcher of one multirun. A sweeper calls `launch` for each batch of its jobs."""

    def __init__(self, hydra_context: HydraContext, main: TaskFunction, config: DictConfig) -> None:
        # A job's config is composed here. The loader would bring every plug-in's classes along.
        no_loader: Any = None
        self._app = App(main, replace(hydra_context, config_loader=no_loader))
        self._config_loader = hydra_context.config_loader
        self._config = config
        self._relay = Relay(tracebacks=False)
        self._gpu_warnings = GpuWarnings()

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run a job for each list of overrides. One that fails does not stop the others."""
        if not batch:
            return []
        setup_globals()
        self._make_sweep_dir()  # First, since it settles `${now:…}` for all jobs.
        try:
            planned = [
                self._plan(overrides, number)
                for number, overrides in enumerate(batch, start=first_number)
            ]
            root = root_of(planned)
            handles = submit_all(self._app, planned, root)
        except Error as problem:  # Hydra shows this kind with no traceback.
            raise CompactHydraException(f"farside: {problem}") from problem
        jobs = [
            _Followed(each, root, handle, Tail(handle)) for each, handle in zip(planned, handles)
        ]
        try:
            self._announce(jobs)
            self._follow(jobs)
        except KeyboardInterrupt:
            self._cancel(jobs)
            raise
        return [_job_return(job) for job in jobs]

    def _make_sweep_dir(self) -> None:
        sweep = self._config.hydra.sweep
        os.makedirs(str(sweep.dir), exist_ok=True)
        if "mode" in sweep:
            os.chmod(str(sweep.dir), int(str(sweep.mode), 8))

    def _plan(self, overrides: Sequence[str], number: int) -> PlannedJob:
        config = self._config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.num = number
        return PlannedJob(
            overrides=overrides,
            config=config,
            folders=hydra_configs.folders_of(config),
            settings=hydra_configs.settings_of(config),
        )

    def _announce(self, jobs: Sequence[_Followed]) -> None:
        targets = ", ".join(dict.fromkeys(job.handle.record.target for job in jobs))
        log.info("Launching %s on %s", count_of(len(jobs), "job"), targets)
        for job in jobs:
            number = job.planned.config.hydra.job.num
            overrides = " ".join(filter_overrides(job.planned.overrides))
            log.info("\t#%s : %s (job %s)", number, overrides, job.handle.id)

    def _follow(self, jobs: Sequence[_Followed]) -> None:
        """Wait for the jobs. Each one's files come home as it ends, and its output in its turn."""
        by_id: dict[str, list[_Followed]] = {}  # With the cache, two may be the same job.
        for job in jobs:
            by_id.setdefault(job.handle.id, []).append(job)
        unshown = list(reversed(jobs))
        for news in updates([job.handle for job in jobs], tick=TICK):
            for handle, status in news:
                for job in by_id[handle.id]:
                    job.status = status
                    job.handle.learn_from(handle)
                    if status.state.final and not job.is_home:
                        self._close(job, status)
            while unshown and self._show(unshown[-1]):
                unshown.pop()

    def _show(self, job: _Followed) -> bool:
        """Show a job's new output, or why it waits. Returns whether that was the last."""
        if job.status is None:
            return False
        show_news(job.status, job.tail, self._relay)
        return job.status.state.final

    def _close(self, job: _Followed, ending: Status) -> None:
        handle = job.handle
        if handle.record.code.copied:
            self._keep_from_later_jobs()
        folder = hydra_configs.folders_of(job.planned.config, handle.id).job
        bring_home(handle, job.root, folder, self._relay)
        job.is_home = True
        self._gpu_warnings.give(handle, ending)
        if ending.state == State.FAILED:  # The sweeper tells only of the first, and only later.
            for line in receipt(handle, ending):
                self._relay.say(line)

    def _keep_from_later_jobs(self) -> None:
        """Keep a dated sweep's results from travelling with the project.

        A folder with a fixed name does travel, since an app may go on from what it finds there.
        """
        sweep = self._config.hydra.sweep
        written: Any = OmegaConf.to_container(sweep)
        if "${now:" in str(written["dir"]):
            with open(os.path.join(str(sweep.dir), IGNORE_FILE), "w") as file:
                file.write("*\n")

    def _cancel(self, jobs: Sequence[_Followed]) -> None:
        """Stop the jobs, and fetch what they have written."""
        unended = [job.handle for job in jobs if not job.is_home]
        own_ids = {handle.id for handle in own_among(unended)}
        try:
            count = count_of(len(own_ids), "job")
            self._relay.say(f"cancelling {count}; interrupt again to stop waiting")
        finally:  # Even if nobody is left to hear that.
            stop_all(unended)
        self._follow([job for job in jobs if job.handle.id in own_ids])


def _job_return(job: _Followed) -> JobReturn:
    """How a job that has ended came out, as Hydra's sweepers take it."""
    assert job.status is not None
    config = job.planned.config
    app_config = copy.deepcopy(config)
    with read_write(app_config), open_dict(app_config):
        del app_config["hydra"]
    folder = hydra_configs.folders_of(config, job.handle.id).job
    hydra_config = copy.deepcopy(config)
    with read_write(hydra_config.hydra), open_dict(hydra_config.hydra):
        hydra_config.hydra.job.id = job.handle.id
        hydra_config.hydra.runtime.output_dir = folder

    (outcome,) = outcomes(job.handle, job.status)
    returned = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=app_config,
        hydra_cfg=OmegaConf.masked_copy(hydra_config, "hydra"),
        working_dir=folder if config.hydra.job.chdir else os.getcwd(),
        task_name=config.hydra.job.name,
        status=JobStatus.COMPLETED if outcome.error is None else JobStatus.FAILED,
    )
    returned.return_value = outcome.value if outcome.error is None else outcome.error
    return returned
