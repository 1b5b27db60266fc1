"""What running code can ask about its job, and tell it. All of it works outside a job too."""

from __future__ import annotations

import json
import os
import signal
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farside.model.limits import LOG
from farside.model.units import int_if_whole
from farside.node.machine import usable_cpus, usable_memory
from farside.state.disk_full import is_full, retry_while_full
from farside.state.files import append, append_lines, length_of
from farside.state.job_folder import STOPPING
from farside.state.reports import OWN_ATTEMPT, OWN_RANK

_terminated = False


def _on_sigterm(*_: object) -> None:
    global _terminated
    _terminated = True


def _folder(variable: str, outside: str) -> Path:
    """The folder that a variable names, or `outside` if it is unset. It is made if need be."""
    path = Path(os.environ.get(variable) or outside).absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


@dataclass(frozen=True)
class Context:
    """The job that this code runs in. Outside one, `job_id` is None and the rest is the machine.

    Each field is explained in docs/reference/python.md, beside the variable that a command gets.

    >>> def train():
    ...     context = farside.context()
    ...     (context.output_dir / "model.txt").write_text("weights")
    ...     return context.attempt
    >>> farside.task(train).run()
    1
    """

    job_id: str | None
    attempt: int
    cpus: float
    memory: int
    gpus: list[str]
    rank: int = 0
    world_size: int = 1
    node_rank: int = 0
    nodes: int = 1
    inputs: Mapping[str, Path] = field(default_factory=dict)
    local_rank: int = 0
    role: str = "worker"  # Or "ps".
    coordinator_address: str | None = None  # HOST:PORT, on rank 0's node, in a distributed job.

    @property
    def output_dir(self) -> Path:
        """A folder whose files are kept with the job; `./outputs` outside one."""
        return _folder("FARSIDE_OUTPUT_DIR", "outputs")

    @property
    def checkpoint_dir(self) -> Path:
        """A folder that lasts from one attempt to the next; `./checkpoints` outside a job."""
        return _folder("FARSIDE_CHECKPOINT_DIR", "checkpoints")

    @property
    def stopping(self) -> bool:
        """Whether the job has been told to end.

        Code that asks is trusted to act on the answer: once the main thread has asked, SIGTERM
        no longer ends the process, which has the grace period to save its work.
        """
        if self.job_id is None:
            return False
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)
        return _terminated or os.path.exists(f"{os.environ['FARSIDE_ATTEMPT_DIR']}/{STOPPING}")


def _forget_handler() -> None:
    """Let SIGTERM end a forked child. A pool ends its workers so, and would else wait for ever."""
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_handler)


def context() -> Context:
    """Facts about the current job, as a `Context`. It works outside a job too.

    >>> farside.task(lambda: farside.context().cpus, cpus=1).run()
    1
    >>> farside.context().job_id is None
    True
    """
    get = os.environ.get
    gpus = get("FARSIDE_GPUS", get("CUDA_VISIBLE_DEVICES", ""))
    rank_prefix = "" if get("TORCHELASTIC_RUN_ID") else "FARSIDE_"  # torchrun numbers its own.
    inputs = json.loads(get("FARSIDE_INPUTS", "{}"))
    return Context(
        job_id=get("FARSIDE_JOB_ID"),
        attempt=int(get("FARSIDE_ATTEMPT", 1)),
        cpus=int_if_whole(float(get("FARSIDE_CPUS") or usable_cpus())),
        memory=int(get("FARSIDE_MEMORY") or usable_memory()),
        gpus=gpus.split(",") if gpus else [],
        rank=int(get(f"{rank_prefix}RANK", 0)),
        world_size=int(get(f"{rank_prefix}WORLD_SIZE", 1)),
        local_rank=int(get(f"{rank_prefix}LOCAL_RANK", 0)),
        node_rank=int(get("FARSIDE_NODE_RANK", 0)),
        nodes=int(get("FARSIDE_NODES", 1)),
        role=get("FARSIDE_ROLE", "worker"),
        coordinator_address=get("FARSIDE_COORDINATOR") or None,
        inputs={name: Path(path) for name, path in inputs.items()},
    )


def _plain(value: Any) -> object:
    """Convert a metric that JSON has no form for."""
    if hasattr(value, "tolist"):  # The scalars and arrays of NumPy, PyTorch and JAX.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"report() takes numbers, text and lists of them, not {type(value).__name__}.")


def _check_names(metrics: Mapping[Any, object]) -> None:
    for name in metrics:
        if not isinstance(name, str):
            raise TypeError(f"report() takes names that are text, not {name!r}.")
        if name in (OWN_ATTEMPT, OWN_RANK):
            raise ValueError(f"report(): {name!r} is farside's own; choose another name.")


def report(mapping: Mapping[str, object] | None = None, /, **metrics: object) -> None:
    """Record metrics, as in `report(step=3, loss=0.2)` or `report({"val/loss": 0.2}, step=3)`.

    A keyword wins over the same name in the mapping. Outside a job they are only checked.

    Raises `TypeError` for a value that is not a number, text, an array or a list of those.

    >>> def train():
    ...     farside.report({"val/loss": 0.2}, step=3)
    >>> job = farside.task(train).submit()
    >>> job.result()
    >>> job.metrics()
    [{'val/loss': 0.2, 'step': 3, 'attempt': 1}]
    """
    if mapping is not None:
        if not isinstance(mapping, Mapping):
            kind = type(mapping).__name__
            raise TypeError(f"report() takes a dict or keywords, such as loss=0.2, not {kind}.")
        metrics = {**mapping, **metrics}
    _check_names(metrics)
    has_ranks = os.environ.get("FARSIDE_COORDINATOR") or os.environ.get("TORCHELASTIC_RUN_ID")
    if has_ranks:
        metrics[OWN_RANK] = context().rank
    line = json.dumps(metrics, default=_plain).encode() + b"\n"
    if path := os.environ.get("FARSIDE_METRICS_FILE"):
        limit = int(os.environ.get("FARSIDE_MAX_LOG_SIZE", LOG))
        if length_of(path) < limit:  # Past that, the runner says that metrics are lost.
            _append_report(path, line)


def _append_report(path: str, line: bytes) -> None:
    """Add a line to the metrics. A full disk makes it wait, since an error would end the job."""
    try:
        append(path, line)
    except OSError as problem:
        if not is_full(problem):
            raise
        retry_while_full(lambda: append_lines(path, line))  # A part of it may have been written.
