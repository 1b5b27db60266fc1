"""The names that other programs rely on, pinned in surface.txt."""

import concurrent.futures
import dataclasses
import inspect
import os
import re
from pathlib import Path

import click
import pytest
from kept import STATES, cli, printed, restore
from support import add_target, fake_nvidia, write

import farside
import farside.testing
from farside.cli.commands import root
from farside.model.spec import OPTIONS

PINNED = Path(__file__).parent.parent / "surface.txt"
HEADING = "# farside's public surface. It only grows: see docs/internals/testing.md.\n"
REMOVED = """\
These are gone from the public surface, or have changed:

{}

Users' scripts, job files and configurations are written against them, and farside promises that
those keep working after an upgrade. Bring them back, beside any new spelling. Only what no release
has had may be deleted from tests/surface.txt, by hand."""
ADDED = """\
These are new in the public surface, where they will have to stay:

{}

If that is meant, document them and renew tests/surface.txt:

    RENEW=1 python -m pytest tests/end_to_end/test_surface.py"""

PRIVATE_VARIABLES = r"FARSIDE_(ATTEMPT_DIR|CODE|CODE_ROOT|COPY|INPUTS|OUTER|PATH|SCOPE|HOME|CLAIMS)"
PROTOCOLS = "__await__", "__call__", "__iter__", "__len__"
UNDOCUMENTED = {"from_json", "headline", "times", "to_json"}
MADE_BY_USERS = "Executor", "Resources", "Sweep"
USERS_OWN_KEYS = "labels", "options", "params", "request"
CATALOG = """\
instance_type,region,vcpus,memory_gib,arch,gpu_vendor,gpu_name,gpu_count,gpu_memory_mib,\
other_accelerator,burstable,ondemand_usd_h,spot_usd_h_est
m5.large,us-east-1,2,8,x86_64,,,0,,,0,0.1,0.04
"""


def signature(name, function):
    whole = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return f"{name}{inspect.Signature([each for each in plain if each.name != 'self'])}"


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("farside")]
    names = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    yield signature(name, kind) if kind.__name__ in MADE_BY_USERS else name
    for base in (base for base in kind.__mro__[1:] if not base.__name__.startswith("_")):
        if base in (*own, ValueError, TimeoutError, concurrent.futures.Executor):
            module = "concurrent.futures." * (base is concurrent.futures.Executor)
            yield f"{name} derives from {module}{base.__name__}"
    for each in sorted(n for n in names - UNDOCUMENTED if not n.startswith("_") or n in PROTOCOLS):
        found = getattr(kind, each, None)
        yield signature(f"{name}.{each}", found) if inspect.isfunction(found) else f"{name}.{each}"


def python():
    from farside.model.status import Reason, State

    for name in farside.__all__:
        thing = getattr(farside, name)
        yield from members(name, thing) if inspect.isclass(thing) else [signature(name, thing)]
    yield from members("context()", type(farside.context()))
    status = farside.job("function").status()
    yield from (f"Status.usage.{field.name}" for field in dataclasses.fields(status.usage))
    yield from (f"Status.state == {each}" for each in State)
    yield from (f"Status.reason == {each}" for each in Reason)
    with pytest.raises(farside.JobFailed) as failed:
        farside.job("exit").result()
    plan, sweep = farside.command("true").plan(), farside.Sweep("sweep")
    for name, thing in {"JobFailed": failed.value, "Task.plan()": plan, "Sweep": sweep}.items():
        yield from (f"{name}.{each}" for each in vars(thing) if not each.startswith("_"))
    yield from (f"testing.{name}" for name in farside.testing.__all__)
    yield from (f"testing.Harness.{f.name}" for f in dataclasses.fields(farside.testing.Harness))


def commands():
    for name, command in root.commands.items():
        yield name
        parameters = command.params
        if OPTIONS.keys() <= {each.name for each in parameters}:
            yield f"{name} --OPTION, for every option"
            parameters = [each for each in parameters if each.name not in OPTIONS]
        arguments = [each for each in parameters if isinstance(each, click.Argument)]
        for n, each in enumerate(arguments, 1):
            yield f"{name}, argument {n}" + " and more" * (each.nargs != 1)
        for each in (each for each in parameters if each not in arguments):
            value = " VALUE" * (not each.is_flag) + "..." * (each.multiple and not each.callback)
            yield from (f"{name} {flag}{value}" for flag in each.opts)


def fields(value, path):
    if isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{path}.{name}"
            yield from () if name in USERS_OWN_KEYS else fields(each, f"{path}.{name}")


def json_fields(home):
    catalog = write(home.parent / "catalog/ec2.csv", CATALOG).parent
    add_target(home, "cloud", url="ec2://us-east-1", catalog=str(catalog))
    cases = {
        "plan": ["true"],
        "ls": [],
        "show": ["notified"],
        "compare": ["function", "exit"],
        "wait": ["function"],
        "files": ["function"],
        "rm": ["--dry-run", "function"],
        "gc": ["--dry-run", "--older-than=0", "local"],
        "trials": ["sweep"],
        "targets": ["local"],
        "machines": ["--on=cloud"],
        "doctor": [],
        "doctor TARGET": ["small"],
    }
    with_json = {line.split()[0] for line in commands() if line.endswith(" --json")}
    assert with_json <= cases.keys(), "each command that prints JSON needs a case here"
    for name, words in cases.items():
        found = printed(name.split()[0], *words)
        assert found, f"{name} printed nothing"
        yield from fields(found, f"{name} ")


def variables():
    names = re.findall(r"(?m)^FARSIDE_\w+", cli("run", "--inputs", "NAME=.", "env"))
    return sorted(name for name in names if not re.fullmatch(PRIVATE_VARIABLES, name))


def settings():
    from farside.backends.batch.backend import BatchBackend
    from farside.backends.cloud import settings as cloud
    from farside.backends.host import docker, local
    from farside.backends.kubernetes import settings as kubernetes
    from farside.backends.ssh import backend

    kinds = {
        "local": local.LocalBackend.SETTINGS,
        "docker": docker.DockerBackend.SETTINGS,
        "podman": docker.DockerBackend.SETTINGS,
        "ssh": backend.SshBackend.SETTINGS,
        "slurm": BatchBackend.SETTINGS,
        "k8s": kubernetes.TARGET_SETTINGS,
        "ec2": cloud.parsers_for(cloud.provider_class("ec2")),
        "gce": cloud.parsers_for(cloud.provider_class("gce")),
    }
    return [f"{kind}: {name}" for kind, names in kinds.items() for name in sorted(names)]


def promises(text):
    """Each line under its heading; of a signature each parameter, so that one may be added."""
    found, heading = set(), ""
    for line in filter(None, text.splitlines()[1:]):
        if line.startswith("["):
            heading = line
        elif called := re.fullmatch(r"([\w.]+)\((.+)?\)", line):
            found.add(f"{heading} {called[1]}")
            by_name = False
            parameters = (each for each in (called[2] or "").split(", ") if each not in ("", "/"))
            for n, each in enumerate(parameters, 1):
                if each != "*":
                    place = "" if by_name or each.startswith("**") else f" in place {n}"
                    found.add(f"{heading} {called[1]} takes {each}{place}")
                by_name |= each.startswith("*")
        else:
            found.add(f"{heading} {line}")
    return found


def compare(pinned, now):
    if gone := promises(pinned) - promises(now):
        pytest.fail(REMOVED.format("\n".join(sorted(gone))), pytrace=False)
    return sorted(promises(now) - promises(pinned))


def test_the_public_surface_is_as_pinned(home):
    restore(STATES / "0.1.0", home)
    fake_nvidia("NVIDIA L4")
    sections = {
        "Python": python(),
        "options": OPTIONS,
        "commands": commands(),
        "JSON": json_fields(home),
        "variables of a job": variables(),
        "settings of a target": settings(),
    }
    now = HEADING + "".join(
        f"\n[{name}]\n" + "".join(f"{line}\n" for line in dict.fromkeys(lines))
        for name, lines in sections.items()
    )
    added = compare(PINNED.read_text(), now)
    if os.environ.get("RENEW"):
        PINNED.write_text(now)
    elif added:
        pytest.fail(ADDED.format("\n".join(added)), pytrace=False)


@pytest.mark.parametrize("now", ["f(b=1, a)", "f(a, b=2)", "f(a, *, b=1)", "g(a, b=1)"])
def test_a_signature_may_only_grow(now):
    pinned = f"{HEADING}[Python]\nf(a, b=1)"
    assert compare(pinned, pinned.replace(")", ", *, c=2)")) == ["[Python] f takes c=2"]
    with pytest.raises(pytest.fail.Exception, match="keep working after an upgrade"):
        compare(pinned, f"{HEADING}[Python]\n{now}")
