"""The command that checks this machine or a target: doctor."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import click

import farside
from farside.cli.parameters import json_flag, print_json
from farside.model.status import EXIT_REFUSED
from farside.model.units import format_size

_MEMORY_LIMITS = {
    "cgroup": "held by a cgroup",
    "systemd": "held by a cgroup, through systemd-run --user",
    "sampling": "held by sampling (no cgroup can be made here), so a job may overshoot briefly",
    "none": "not enforced on this system",
}
_CPU_LIMITS = {
    "affinity": "held by core affinity and thread counts",
    "threads": "thread counts only; not enforced on this system",
}


@click.command()
@click.argument("target", required=False)
@json_flag
def doctor(target: str | None, as_json: bool) -> None:
    """Check this machine and its limits, or a target and your rights there."""
    if target is None or target == "local":
        is_healthy = _check_this_machine(as_json)
    else:
        is_healthy = _check_target(target, as_json)
    sys.exit(0 if is_healthy else EXIT_REFUSED)


def _check_target(name: str, as_json: bool) -> bool:
    """Print a target's health report, and return whether it has no problems."""
    from farside.client.plan import table
    from farside.client.targets import current_home, find_targets
    from farside.config.documents import to_yaml

    target = find_targets((name,))[0]
    report = target.backend(current_home()).check()
    if as_json:
        print_json({**report.facts, "problems": report.problems, "document": report.document})
    else:
        summary = table({**report.facts, "problems": " ".join(report.problems) or "none"})
        click.echo(to_yaml(report.document, summary) if report.document else summary)
    return not report.problems


def _check_this_machine(as_json: bool) -> bool:
    """Print the facts of this installation and machine, and return whether it has no problems."""
    from farside.backends.host.local import LocalBackend
    from farside.client.plan import table
    from farside.client.targets import config_path, current_home, named_targets

    home = current_home()
    targets = named_targets()
    facts = LocalBackend(home, "local", targets["local"].settings).describe()
    installation = {
        "version": farside.__version__,
        "python": sys.executable,
        "home": home.path,
        "config": config_path(),
    }
    if as_json:
        print_json({**installation, "targets": list(targets), **facts})
    else:
        rows = {**installation, "targets": ", ".join(targets), **_machine_rows(facts)}
        click.echo(table({name: value for name, value in rows.items() if value}))
    return not facts["problems"]


def _machine_rows(facts: Mapping[str, Any]) -> dict[str, str]:
    """The facts of `LocalBackend.describe` in words."""
    rows = {
        "agent": f"answers, as process {facts['agent_pid']}",
        "CPUs": f"{facts['cpus']:g}",
        "CPU limits": _CPU_LIMITS[facts["cpu_limits"]],
        "memory": format_size(facts["memory"]),
        "memory limits": _MEMORY_LIMITS[facts["memory_limits"]],
    }
    if not facts["gpus"]:
        rows["GPUs"] = "none found"
    for number, gpu in enumerate(facts["gpus"]):
        rows[f"GPU {number}"] = f"{gpu['model']} ({gpu['id']})"
    rows["problem"] = " ".join(facts["problems"])
    return rows
