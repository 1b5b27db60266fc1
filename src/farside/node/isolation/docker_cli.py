"""Speaks to Docker or Podman through its own command, so that the user's configuration applies."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from farside.model.attachments import Mount
from farside.model.errors import TargetError
from farside.node.machine import LINUX
from farside.node.runner.rlimits import own_rlimits
from farside.state.files import read_bytes
from farside.state.staging_spec import Daemon, Engine

NOT_EXECUTED = r"(?m)^(?:\[FATAL tini \(\d+\)\] exec .*|ERROR \(catatonit:\d+\): .*): ([\w ]+)$"
_UNREACHABLE = r"[Cc]annot connect|[Uu]nable to connect|error during connect|failed to connect"
CUT_OFF = rf"(?m)^(?:docker: |Error|time=).*(?:{_UNREACHABLE}|EOF|connection reset|broken pipe)"


def _has_docker() -> bool:
    """The `docker` of the package podman-docker is a short script that runs Podman."""
    if not (path := shutil.which("docker")):
        return False
    script = read_bytes(path) if os.path.getsize(path) < 4096 else b""
    named = os.path.realpath(path).endswith("podman")
    return not (named or re.search(rb"(?m)^exec \S*podman ", script))


def choose(wanted: str, image: str, arguments: Sequence[str] = ()) -> Engine:
    """Podman if that is wanted, or is all there is."""
    if wanted == "podman" or (not _has_docker() and shutil.which("podman")):
        official = re.fullmatch(r"python:[\w.-]+", image)  # Podman has no default registry.
        return Engine("podman", f"docker.io/library/{image}" if official else image, arguments)
    return Engine("docker", image, arguments)


def complaint(engine: Engine, said: str) -> str:
    """The cause in what the program printed, as one line with no full stop."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    lines = [
        line for line in lines if not re.search(r"^(See|Run) '.* --help'|^Usage:|level=", line)
    ]
    errors = [line for line in lines if re.match(r"(?i)(docker: )?error", line)]
    line = (errors or lines or [f"{engine.program} said nothing"])[-1]
    return re.sub(r"(?i)^(docker: )?(error( response from daemon)?: )?", "", line).rstrip(".")


def ask(
    engine: Engine,
    *words: str,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = 60,
) -> subprocess.CompletedProcess[str]:
    """Raises `TargetError` if there is no daemon to answer; any answer of its own is returned."""
    name = "Podman" if engine.is_podman else "Docker"
    try:
        reply = subprocess.run(
            [engine.program, *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except OSError:
        raise TargetError(f"There is no `{engine.program}` on the PATH; install {name}.") from None
    except subprocess.TimeoutExpired:
        raise TargetError(f"{name} did not answer in {timeout:g} seconds; restart it.") from None
    if reply.returncode and re.search(r"permission denied while trying to connect", reply.stderr):
        raise TargetError(
            f"You may not use {name}'s daemon; join the group that owns its socket (`docker`)."
        )
    if reply.returncode and re.search(_UNREACHABLE, reply.stderr):
        variable = "CONTAINER_HOST" if engine.is_podman else "DOCKER_HOST"
        address = re.search(r"\b(?:unix|tcp|ssh)://\S*[\w/]", reply.stderr)
        place = (environment or os.environ).get(variable) or (address and address[0])
        raise TargetError(
            f"{name}'s daemon does not answer{f' at {place}' if place else ''}; "
            f"start it, or set {variable} to one that runs."
        )
    return reply


def daemon_name(engine: Engine, environment: Mapping[str, str]) -> list[str | None]:
    """What tells one daemon from another."""
    names = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION")
    return [engine.program, *map(environment.get, names)]


def daemon_of(info: str) -> Daemon:
    """From the JSON of `info`. Only a try shows whether memory may be locked."""
    facts = json.loads(info)
    if host := facts.get("host"):  # Podman's.
        controllers = host.get("cgroupControllers") or []
        return Daemon(host["cpus"], host["security"]["rootless"], True, controllers)
    flags = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit"}
    rootless = "name=rootless" in (facts.get("SecurityOptions") or ())
    return Daemon(facts["NCPU"], rootless, True, [name for name in flags if facts[flags[name]]])


def image_id(engine: Engine, environment: Mapping[str, str] | None = None) -> str | None:
    """The id of the engine's image, if the daemon has it."""
    reply = ask(
        engine, "image", "inspect", "--format={{.Id}}", engine.image, environment=environment
    )
    if reply.returncode and not re.search(r"(?i)no such image|image not known", reply.stderr):
        raise TargetError(
            f"{engine.program} cannot look for {engine.image}: {complaint(engine, reply.stderr)}."
        )
    return None if reply.returncode else reply.stdout.strip()


def owner_label(home: str) -> str:
    """Tells a state folder's containers from others that share its daemon."""
    return f"farside.home={os.uname().nodename}:{os.fsencode(home).hex()}"


def remove(engine: Engine, container: str, environment: Mapping[str, str] | None = None) -> None:
    """End and delete a container. Succeeds if it is already gone."""
    now = ["--time=0"] if engine.is_podman else []
    ask(engine, "rm", "--force", "--volumes", *now, container, environment=environment)


def csv_row(*fields: str) -> str:
    """The engines read `--mount` and `--gpus` as CSV, so a comma or quote needs quoting."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()


def run_words(engine: Engine, name: str, daemon: Daemon, mounts: Sequence[Mount]) -> list[str]:
    """The start of every `run`: as the caller, under an init process, with no entry point."""
    words = ["run", f"--name={name}", "--init", "--entrypoint=", "--pull=never"]
    words += ["--log-driver=none", "--no-healthcheck"]
    if daemon.rootless:  # There the caller is the container's root.
        words.append("--user=0:0")
    else:
        words.append(f"--user={os.getuid()}:{os.getgid()}")
        words += [f"--group-add={group}" for group in os.getgroups()]
    if daemon.memlock:
        words.append("--ulimit=memlock=-1")
    if engine.is_podman:  # SELinux would otherwise deny the mounts.
        words.append("--security-opt=label=disable")
    if engine.is_podman and "pids" in daemon.controllers:  # Its default is 2048, threads included.
        words.append("--pids-limit=-1")
    if engine.is_podman and LINUX:  # Given any limit, it asks for more of these than may be had.
        limits = {kind: own_rlimits()[kind.upper()][1] for kind in ("nofile", "nproc")}
        words += [f"--ulimit={kind}={most}:{most}" for kind, most in limits.items()]
    for source, target, read_only in mounts:
        fields = "type=bind", f"source={source}", f"target={target}", *["readonly"][:read_only]
        words.append(f"--mount={csv_row(*fields)}")
    return words
