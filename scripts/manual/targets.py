"""Makes the page of options by target, from real refusals and the backends' own settings."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from farside.backends.batch.backend import BatchBackend
from farside.backends.cloud.settings import parsers_for, provider_class
from farside.backends.host.docker import DockerBackend
from farside.backends.host.local import LocalBackend
from farside.backends.kubernetes.settings import TARGET_SETTINGS
from farside.backends.ssh.backend import SshBackend
from scripts.manual.links import link_to

# By target and case. tests/end_to_end/test_options_by_target.py writes it, and holds it true.
REFUSALS = Path(__file__).with_name("refusals.json")
IMAGE = "python:3.11"
_VALUES = {
    "cpus": 1,
    "memory": "1G",
    "gpus": 1,
    "gpu_memory": "8G",
    "tpus": "v5e:4",
    "nodes": 2,
    "processes": 2,
    "total_gpus": 1,
    "parameter_servers": 1,
    "disk": "1G",
    "shm": "1G",
    "timeout": "10m",
    "queue_timeout": "1h",
    "spot": True,
    "max_price": 5,
    "budget": 20,
    "retries": 1,
    "retry_on": "exit",
    "image": IMAGE,
    "packages": [],
    "env": {"A": "1"},
    "env_file": ".env",
    "secrets": "TOKEN",
    "connections": "data",
    "inputs": "data",
    "outputs": "*.pt",
    "mounts": "/usr/share:shared",
    "workdir": "data",
    "name": "nightly",
    "labels": {"team": "vision"},
    "after": "earlier",
    "notify": "json://127.0.0.1:9",
    "notify_on": "failed",
    "resume_from": "earlier",
    "cache": True,
    "debug": True,
    "debug_wait": "1m",
    "keep_warm": "1m",
    "preload": False,
    "max_project_size": "1G",
    "max_kept_size": "1G",
    "max_log_size": "1G",
    "docker": {"network": "host"},
    "slurm": {"comment": "nightly"},
    "ec2": {"max_machines": 1},
    "gce": {"max_machines": 1},
    "kubernetes": {"log_level": "INFO"},
}
# The options of each job that is planned, by the words with which the page names it.
CASES = {
    **{f"`{name}`": {name: value} for name, value in _VALUES.items()},
    "`gpu_share`": {"gpu_share": True, "gpu_memory": "8G"},
    "`priority` above 0": {"priority": 1},
    "`priority` below 0": {"priority": -1},
    "`ports`": {"ports": 8888},
    "`ports` with another number here": {"ports": "9000:8888"},
    "`shm` with an `image`": {"shm": "1G", "image": IMAGE},
    "`keep_warm` with `nodes`": {"keep_warm": "1m", "nodes": 2},
    "`keep_warm` with `retries`": {"keep_warm": "1m", "retries": 1},
}


class Target(NamedTuple):
    page: str
    settings: Collection[str]
    note: str = ""


TARGETS = {
    "local": Target("local.md", LocalBackend.SETTINGS),
    "docker": Target("docker.md", DockerBackend.SETTINGS),
    "ssh": Target("ssh.md", SshBackend.SETTINGS),
    "slurm": Target("slurm.md", BatchBackend.SETTINGS, " Any other is an option of sbatch."),
    "k8s": Target("kubernetes.md", TARGET_SETTINGS),
    "ec2": Target("clouds.md", parsers_for(provider_class("ec2"))),
    "gce": Target("clouds.md", parsers_for(provider_class("gce"))),
}
INTRODUCTION = """\
# Options by target

A target accepts an [option](options.md), or refuses the job at submit with `Unsatisfiable`.
This page shows what `farside plan` answered for each option, on the targets of the
[testbed](../internals/testing.md#the-testbed) and on imitations of the two clouds.
Your own target may also refuse a job that does not fit it, or that needs what it lacks,
as an `image` on Slurm needs Apptainer or Pyxis.
"""


def table_row(*cells):
    return f"| {' | '.join(cells)} |"


def summary_parts(refusals):
    refused = {case for own in refusals.values() for case in own}
    rows = [table_row("option", *TARGETS), table_row(*["---"] * (len(TARGETS) + 1))]
    for case in sorted(refused):
        cells = [f"[**no**](#{kind})" if case in refusals[kind] else "yes" for kind in TARGETS]
        rows.append(table_row(case, *cells))
    yield "\n".join(rows)
    accepted = sorted(CASES.keys() - refused)
    yield f"Every target accepts {', '.join(accepted)}."
    yield "Some of those have an effect only on certain targets, as [Options](options.md) says."


def target_parts(kind, refused):
    target = TARGETS[kind]
    settings = ", ".join(f"`{name}`" for name in sorted(target.settings))
    yield f"## {kind}"
    yield f"Its settings are {settings}.{target.note} See {link_to(target.page)}."
    rows = [table_row("it refuses", "with the message"), table_row("---", "---")]
    rows += [table_row(case, refused[case]) for case in sorted(refused)]
    yield "\n".join(rows)


def page():
    refusals = json.loads(REFUSALS.read_text())
    parts = [INTRODUCTION.strip(), *summary_parts(refusals)]
    for kind in TARGETS:
        parts.extend(target_parts(kind, refusals[kind]))
    return "\n\n".join(parts) + "\n"
