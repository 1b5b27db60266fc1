"""Keeps what is stored free of the code's own names.

A pickle, a queue entry or a state folder names a function or a class by its key. So when one moves,
only its line in `PLACES` changes. A key, and a line of `NAMES_IN_FORMAT_1`, never does.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from farside.model.errors import Error
from farside.model.presence import WaitCode

T = TypeVar("T")

PLACES = {
    # What the public interface hands out.
    "command": "farside.client.task:command",
    "Context": "farside.node.function.context:Context",
    "context": "farside.node.function.context:context",
    "Executor": "farside.client.executor:Executor",
    "GpuRequest": "farside.model.resources:GpuRequest",
    "Group": "farside.client.group:Group",
    "group": "farside.client.group:group",
    "integers": "farside.tuning.space:integers",
    "Job": "farside.client.job:Job",
    "job": "farside.client.job:job",
    "jobs": "farside.client.job:jobs",
    "loguniform": "farside.tuning.space:loguniform",
    "Reason": "farside.model.status:Reason",
    "RemoteTraceback": "farside.client.results:RemoteTraceback",
    "report": "farside.node.function.context:report",
    "Resources": "farside.model.resources:Resources",
    "State": "farside.model.status:State",
    "Status": "farside.model.status:Status",
    "Sweep": "farside.tuning.sweep:Sweep",
    "sweep": "farside.tuning.submit:sweep",
    "table": "farside.client.run_table:table",
    "Task": "farside.client.task:Task",
    "task": "farside.client.task:task",
    "Trial": "farside.tuning.sweep:Trial",
    "uniform": "farside.tuning.space:uniform",
    "Usage": "farside.model.status:Usage",
    # What rebuilds the values in a pickle.
    "pickle.cached": "farside.node.function.reducers:_cached",
    "pickle.chunk": "farside.client.executor:call_each",
    "pickle.class": "farside.node.function.reducers:_skeleton",
    "pickle.class-state": "farside.node.function.reducers:_settle",
    "pickle.exception": "farside.node.function.reducers:_exception",
    "pickle.exception-state": "farside.node.function.reducers:_restore",
    "pickle.initialized": "farside.node.function.initializer:Initialized",
    "pickle.initializer-failed": "farside.node.function.initializer:InitializerFailed",
    "pickle.lazy-import": "farside.node.function.deferred:_lazy_import",
    "pickle.main-globals": "farside.node.function.unpickling:main_namespace",
    "pickle.module-globals": "farside.node.function.reducers:_module_globals",
    "pickle.single-dispatch": "farside.node.function.reducers:_register",
    "pickle.tensor": "farside.node.function.reducers:_tensor",
    "pickle.undecorated": "farside.node.function.pickling:_unwrapped",
    "pickle.value": "farside.node.function.values:load",
    # What gives a job the state of its script.
    "script.attribute": "farside.node.function.module_changes:change_attribute",
    "script.credential": "farside.node.function.module_changes:change_to_variable",
    "script.figures": "farside.node.function.library_state:keep_figures",
    "script.function": "farside.node.function.library_state:after_steps",
    "script.import": "farside.node.function.module_changes:import_if_there",
    "script.jax": "farside.node.function.library_state:_set_jax",
    "script.loguru": "farside.node.function.library_state:_set_loguru",
    "script.loguru-logger": "farside.node.function.library_state:loguru_logger",
    "script.matplotlib": "farside.node.function.library_state:_set_matplotlib",
    "script.pytrees": "farside.node.function.library_state:_register_pytrees",
    "script.resolvers": "farside.node.function.library_state:_add_resolvers",
    "script.torch": "farside.node.function.library_state:_set_torch",
    # A sweep's driver, and its arguments.
    "sweep.call": "farside.model.record:Call",
    "sweep.code": "farside.model.record:Code",
    "sweep.driver": "farside.tuning.driver:drive",
    "sweep.driver-here": "farside.tuning.driver_site:DriverSite",
    "sweep.driver-on-kubernetes": "farside.tuning.driver_on_kubernetes:PodDriverSite",
    "sweep.driver-on-ssh": "farside.tuning.driver_on_ssh:ServerDriverSite",
    "sweep.range": "farside.tuning.space:Span",
    "sweep.record": "farside.model.record:Record",
    "sweep.scored": "farside.tuning.scoring:Scored",
    "sweep.search": "farside.tuning.searches:Search",
    "sweep.spec": "farside.model.spec:JobSpec",
    "sweep.target": "farside.client.targets:Target",
    "sweep.template": "farside.tuning.trial_template:TrialTemplate",
    # The jobs of other libraries.
    "hydra.app": "farside.integrations.node.hydra_app:App",
    "hydra.run": "farside.integrations.node.hydra_app:Run",
    "joblib.calls": "farside.integrations.node.joblib_calls:run_calls",
    # In queue entries, in `granted` events, and in a cluster's folder.
    "image.apptainer": "farside.backends.batch.node.images:ApptainerImage",
    "image.pyxis": "farside.backends.slurm.node.pyxis:PyxisImage",
    "isolation.allocation": "farside.backends.batch.node.isolation:Allocated",
    "isolation.apptainer": "farside.backends.batch.node.isolation:Apptainer",
    "isolation.pod": "farside.node.isolation.scheduled:Scheduled",
    "isolation.pyxis": "farside.backends.slurm.node.pyxis:Pyxis",
    # Of any batch scheduler.
    "queue.slurm": "farside.backends.batch.node.login_queue:BatchQueue",
    "scheduler.slurm": "farside.backends.slurm.node.scheduler:Slurm",
    # A module, which a stored command runs with `python -m`.
    "farside:jupyter": "farside.node.interactive.jupyter",
    "farside:notebook": "farside.node.runner.notebook",
    "farside:sbatch": "farside.node.sbatch.launch",
}

NAMES_IN_FORMAT_1 = {
    "farside.backends.slurm.apptainer:ApptainerImage": "image.apptainer",
    "farside.backends.slurm.apptainer:PyxisImage": "image.pyxis",
    "farside.backends.slurm.enclosures:Allocated": "isolation.allocation",
    "farside.backends.slurm.enclosures:Apptainer": "isolation.apptainer",
    "farside.backends.slurm.enclosures:Pyxis": "isolation.pyxis",
    "farside.backends.slurm.queue": "queue.slurm",
    "farside.client.executor:Executor": "Executor",
    "farside.client.executor:_each": "pickle.chunk",
    "farside.client.group:Group": "Group",
    "farside.client.group:group": "group",
    "farside.client.job:Job": "Job",
    "farside.client.job:job": "job",
    "farside.client.job:jobs": "jobs",
    "farside.client.results:RemoteTraceback": "RemoteTraceback",
    "farside.client.targets:Target": "sweep.target",
    "farside.client.task:Task": "Task",
    "farside.client.task:command": "command",
    "farside.client.task:task": "task",
    "farside.model.record:Call": "sweep.call",
    "farside.model.record:Code": "sweep.code",
    "farside.model.record:Record": "sweep.record",
    "farside.model.resources:GpuRequest": "GpuRequest",
    "farside.model.resources:Resources": "Resources",
    "farside.model.spec:JobSpec": "sweep.spec",
    "farside.model.status:Reason": "Reason",
    "farside.model.status:State": "State",
    "farside.model.status:Status": "Status",
    "farside.model.status:Usage": "Usage",
    "farside.runner.context:Context": "Context",
    "farside.runner.context:context": "context",
    "farside.runner.context:report": "report",
    "farside.runner.notebook": "farside:notebook",
    "farside.runner.pickling:_main_namespace": "pickle.main-globals",
    "farside.runner.pickling:_unwrapped": "pickle.undecorated",
    "farside.runner.reducers:_cached": "pickle.cached",
    "farside.runner.reducers:_exception": "pickle.exception",
    "farside.runner.reducers:_register": "pickle.single-dispatch",
    "farside.runner.reducers:_restore": "pickle.exception-state",
    "farside.runner.reducers:_settle": "pickle.class-state",
    "farside.runner.reducers:_skeleton": "pickle.class",
    "farside.runner.reducers:_tensor": "pickle.tensor",
    "farside.runner.relocated:Scheduled": "isolation.pod",
    "farside.tuning.driver:drive": "sweep.driver",
    "farside.tuning.in_cluster:InCluster": "sweep.driver-on-kubernetes",
    "farside.tuning.on_server:OnServer": "sweep.driver-on-ssh",
    "farside.tuning.pattern:Pattern": "sweep.template",
    "farside.tuning.posts:Post": "sweep.driver-here",
    "farside.tuning.scoring:Scored": "sweep.scored",
    "farside.tuning.searches:Search": "sweep.search",
    "farside.tuning.space:Span": "sweep.range",
    "farside.tuning.space:integers": "integers",
    "farside.tuning.space:loguniform": "loguniform",
    "farside.tuning.space:uniform": "uniform",
    "farside.tuning.starting:sweep": "sweep",
    "farside.tuning.sweep:Sweep": "Sweep",
    "farside.tuning.sweep:Trial": "Trial",
}

# A job that has waited since then has that release's copy of farside, with these modules.
MODULES_IN_FORMAT_1 = {
    "farside.node.boot": "farside.runner.boot",
    "farside.node.distributed.rank_launcher": "farside.runner.foreman",
    "farside.node.function.call": "farside.runner.call",
    "farside.node.runner.notebook": "farside.runner.notebook",
}

# How the sentences begin that an agent of that release gives in place of a code.
_WAIT_CODES_IN_FORMAT_1: dict[str, WaitCode] = {
    "Waiting for its other nodes.": "other-nodes",
    "Waiting for Slurm to let it go on": "paused",
}

SCHEDULER_IN_FORMAT_1 = "scheduler.slurm"  # Its clusters name none.

# In a grant or a scheduler's request: the key of an isolation, and then what that is to know.
ISOLATION_KEY = "enclosure"

# The fields that are stored under another name than the code's.
STORED_FIELDS = {
    "claims_folder": "board",
    "lease": "rental",
    "rendezvous": "muster",
    "rlimits": "allowance",
    "runtime_bundle": "kit",
    "stored_artifacts": "crates",
    "submit_context": "surroundings",
    "warm_key": "habit",
}
_FIELDS_IN_CODE = {stored: field for field, stored in STORED_FIELDS.items()}

KEYS = {place: key for key, place in PLACES.items()}


def key_for(thing: Any) -> str:
    """The key of a function or class that has one."""
    return KEYS[f"{thing.__module__}:{thing.__qualname__}"]


def place_of(name: str) -> str | None:
    """Where the code now has what a key, or a name in format 1, stands for."""
    return PLACES.get(NAMES_IN_FORMAT_1.get(name, name))


def resolve(name: str) -> Any:
    """The function or class that a key, or a name in format 1, stands for."""
    if not (place := place_of(name)):
        raise Error(f"A later farside has stored {name!r}, which this one lacks. Upgrade farside.")
    return import_place(place)


def import_place(place: str) -> Any:
    """The function or class at a place such as `farside.client.job:Job`."""
    module, _, qualname = place.partition(":")
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def wait_code_in_format_1(sentence: str) -> WaitCode | None:
    for start, code in _WAIT_CODES_IN_FORMAT_1.items():
        if sentence.startswith(start):
            return code
    return None


def to_fields(value: NamedTuple) -> dict[str, Any]:
    """The fields of a named tuple, by their stored names."""
    return {STORED_FIELDS.get(name, name): field for name, field in value._asdict().items()}


def from_fields(cls: type[T], data: Mapping[str, Any]) -> T:
    """Make a named tuple or a dataclass. Fields that a later farside has added are passed over."""
    known = getattr(cls, "_fields", None) or getattr(cls, "__dataclass_fields__")  # noqa: B009
    fields = {_FIELDS_IN_CODE.get(name, name): value for name, value in data.items()}
    return cls(**{name: value for name, value in fields.items() if name in known})


def from_values(cls: type[T], values: Sequence[Any]) -> T:
    """Make a named tuple that was stored as a list, passing over any further values."""
    return cls(*values[: len(getattr(cls, "_fields"))])  # noqa: B009
