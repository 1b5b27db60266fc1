"""Where a sweep's driver is to run, and with which options."""

from __future__ import annotations

import urllib.parse
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from farside.client.placement import Placement
from farside.client.targets import Target, find_targets
from farside.model.attachments import is_remote, job_reference
from farside.model.errors import SpecError, missing_extra
from farside.model.option_parsers import names_dockerfile
from farside.model.spec import OPTIONS, JobSpec, Options, merge_options, parse_options
from farside.tuning.driver_site import DriverSite, remote_site_class

# The driver has these for the whole sweep, and the trials do not.
NOTIFY_OPTIONS = [name for name in OPTIONS if name.startswith("notify")]

_DRIVER_DEFAULTS = {
    "cpus": "0.1..1",
    "memory": "256M..1G",
    "retries": 10,
    "retry_on": ["signal", "preempted", "lost"],
    "preload": False,
}
_SETTINGS_OF_THE_SUBMITTER = ("kubeconfig", "registry")  # A driver on the target cannot use them.


class DriverPlan(NamedTuple):
    """The kind of site at which a driver runs, and the options of its job."""

    site_class: type[DriverSite]
    options: Options

    @property
    def is_local(self) -> bool:
        """Whether it runs on the submitter's machine."""
        return self.site_class is DriverSite


def plan_driver(trial_placement: Placement, user_options: Options) -> DriverPlan:
    """Choose between this machine and the trials' target. `user_options` is `sweep`'s `driver`."""
    trial_target = trial_placement.target.name
    on, *other_targets = user_options.get("on") or ("local",)
    if on == "target":
        on = trial_target
    if other_targets or on not in ("local", trial_target):
        raise SpecError(f"driver: it runs on local, or on its trials' target, {trial_target}.")
    if on == "local" or not trial_placement.offer.destination.far:
        return _plan_local_driver(user_options)
    return _plan_driver_on_target(trial_placement, user_options)


def _plan_local_driver(user_options: Options) -> DriverPlan:
    if not find_spec("optuna"):
        raise SpecError(missing_extra("sweeps", "A sweep"))
    local = find_targets(("local",))[0]
    options = merge_options(
        _unset_defaults(local), parse_options(_DRIVER_DEFAULTS), user_options, {"on": ("local",)}
    )
    return DriverPlan(DriverSite, options)


def _plan_driver_on_target(trial_placement: Placement, user_options: Options) -> DriverPlan:
    target = trial_placement.target
    spec = trial_placement.spec
    scheme = target.url.partition(":")[0]
    site_class = remote_site_class(scheme)
    if site_class is None:
        raise SpecError(
            f"driver: it can run on an ssh or k8s target, and not on {scheme}. Leave it out, "
            "and start the sweep on a machine that stays on, such as a login node."
        )
    local_inputs = {name: source for name, source in spec.inputs.items() if not is_remote(source)}
    if feature := _feature_needing_local_driver(spec, local_inputs):
        raise SpecError(
            f"driver: on {target.name} it cannot give trials {feature}; let it run on local."
        )

    needed: dict[str, Any] = {
        **_DRIVER_DEFAULTS,
        "packages": ["optuna"],
        # The driver takes along what its trials need from this machine.
        "secrets": spec.secrets or None,
        "inputs": local_inputs or None,
        "max_project_size": spec.max_project_size,
        "env_file": spec.env_file,
        **site_class.required_options(trial_placement, user_options),
    }
    options = merge_options(
        _unset_defaults(target), parse_options(needed), user_options, {"on": (target.name,)}
    )
    return DriverPlan(site_class, options)


def _feature_needing_local_driver(spec: JobSpec, local_inputs: Mapping[str, str]) -> str | None:
    """Words for what the trials ask that a driver on their target could not give, if anything."""
    if (
        spec.after
        or spec.resume_from
        or any(job_reference(source) for source in local_inputs.values())
    ):
        return "`after`, `resume_from` or another job's outputs"
    if names_dockerfile(spec.image or ""):
        return "a Dockerfile"
    return None


def _unset_defaults(target: Target) -> Options:
    """Options that undo a target's defaults. Those are meant for work, such as a GPU is."""
    return {name: None for name in target.defaults if name not in NOTIFY_OPTIONS}


def target_for_driver(trial_target: Target, driver: DriverPlan) -> Target:
    """The trials' target as it is configured now, and as the driver can use it."""
    target = trial_target._replace(defaults={})
    if driver.is_local:
        return target
    _, _, query = target.url.partition("?")
    settings = {**dict(urllib.parse.parse_qsl(query)), **target.settings}
    for name in _SETTINGS_OF_THE_SUBMITTER:
        settings.pop(name, None)
    return target._replace(settings=settings, registry=None)
