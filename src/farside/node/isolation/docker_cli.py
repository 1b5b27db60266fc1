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
from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unreachable
from farside.model.resources import Resources
from farside.model.spec import JobSpec
from farside.model.units import GIB, MIB
from farside.node.isolation.cgroup import CEILING_SLICE, JOB_OOM_SCORE, ceiling_over, own_cgroup
from farside.node.machine import LINUX
from farside.node.runner.rlimits import own_rlimits
from farside.state.files import read_bytes
from farside.state.staging_spec import Daemon, Engine

# What a container's init process prints if it cannot execute the command. The group is why.
NOT_EXECUTED = r"(?m)^(?:\[FATAL tini \(\d+\)\] exec .*|ERROR \(catatonit:\d+\): .*): ([\w ]+)$"
_UNREACHABLE = r"[Cc]annot connect|[Uu]nable to connect|error during connect|failed to connect"
# What `run` prints when it loses its daemon.
CUT_OFF = rf"(?m)^(?:docker: |Error|time=).*(?:{_UNREACHABLE}|EOF|connection reset|broken pipe)"
_NOISE = r"^(See|Run) '.* --help'|^Usage:|level="
NOT_STARTED = (125, 126)  # The exit codes of `run` for a container that could not be set up.
_DAEMON_VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION")
_LONGEST_WRAPPER = 4096  # Bytes.
_LEAST_CPUS = 0.01
_STACK_SIZE = 64 * MIB


def _has_docker() -> bool:
    """Whether the PATH has a `docker` that is not Podman under that name.

    The `docker` of the package podman-docker is a short script that runs Podman.
    """
    path = shutil.which("docker")
    if not path:
        return False
    script = read_bytes(path) if os.path.getsize(path) < _LONGEST_WRAPPER else b""
    links_to_podman = os.path.realpath(path).endswith("podman")
    runs_podman = re.search(rb"(?m)^exec \S*podman ", script)
    return not (links_to_podman or runs_podman)


def choose(wanted: str, image: str, arguments: Sequence[str] = ()) -> Engine:
    """The engine for an image: Podman if that is wanted or is all there is, and else Docker."""
    if wanted == "podman" or (not _has_docker() and shutil.which("podman")):
        if re.fullmatch(r"python:[\w.-]+", image):  # Podman has no default registry.
            image = f"docker.io/library/{image}"
        return Engine("podman", image, arguments)
    return Engine("docker", image, arguments)


def error_cause(engine: Engine, output: str) -> str:
    """The cause in what the program printed, as one line with no full stop."""
    stripped = (line.strip() for line in output.splitlines())
    lines = [line for line in stripped if line and not re.search(_NOISE, line)]
    errors = [line for line in lines if re.match(r"(?i)(docker: )?error", line)]
    candidates = errors or lines
    cause = candidates[-1] if candidates else f"{engine.program} said nothing"
    return re.sub(r"(?i)^(docker: )?(error( response from daemon)?: )?", "", cause).rstrip(".")


def run_engine(
    engine: Engine,
    *words: str,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = 60,
) -> subprocess.CompletedProcess[str]:
    """Run one of the engine's commands, and return its answer even if that is a failure.

    Raises `Unreachable` if no daemon answers, and `TargetError` if the engine cannot be used.
    """
    name = "Podman" if engine.is_podman else "Docker"
    debug(f"running {engine.program} {words[0]}")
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
        raise Unreachable(f"{name} did not answer in {timeout:g} seconds; restart it.") from None
    if reply.returncode and re.search(r"permission denied while trying to connect", reply.stderr):
        raise TargetError(
            f"You may not use {name}'s daemon; join the group that owns its socket (`docker`)."
        )
    if reply.returncode and re.search(_UNREACHABLE, reply.stderr):
        variable = "CONTAINER_HOST" if engine.is_podman else "DOCKER_HOST"
        address = (environment or os.environ).get(variable) or _address_in(reply.stderr)
        where = f" at {address}" if address else ""
        raise Unreachable(
            f"{name}'s daemon does not answer{where}; start it, or set {variable} to one that runs."
        )
    return reply


def _address_in(stderr: str) -> str | None:
    """The daemon's address, if the engine has printed it."""
    found = re.search(r"\b(?:unix|tcp|ssh)://\S*[\w/]", stderr)
    return found[0] if found else None


def daemon_name(engine: Engine, environment: Mapping[str, str]) -> list[str | None]:
    """What tells one daemon from another."""
    return [engine.program, *map(environment.get, _DAEMON_VARIABLES)]


def for_daemon(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """An engine's command, made to reach the daemon of `environment` from any other."""
    words = ["env"]
    for name in _DAEMON_VARIABLES:
        words += ["-u", name]
    for name in ("PATH", *_DAEMON_VARIABLES):
        if name in environment:
            words.append(f"{name}={environment[name]}")
    return [*words, *command]


def virtual_machine(engine: Engine, environment: Mapping[str, str]) -> Daemon | None:
    """The daemon, if it answers and is in a virtual machine.

    Asking takes a while, so on Linux that is done only for a user of Docker Desktop.
    """
    if LINUX and not os.path.isdir(f"{environment.get('HOME')}/.docker/desktop"):
        return None
    try:
        reply = run_engine(engine, "info", "--format={{json .}}", environment=environment)
        daemon = daemon_of(reply.stdout)
    except (
        TargetError,
        KeyError,
        ValueError,
    ):  # Whatever needs the daemon next says what is wrong.
        return None
    return daemon if daemon.is_virtual and daemon.memory else None


def daemon_of(info: str) -> Daemon:
    """What a daemon allows, from the JSON that its `info` prints.

    `memlock` is taken to be true, since only a try shows whether memory may be locked.
    """
    facts = json.loads(info)
    if host := facts.get("host"):  # Podman's.
        return Daemon(
            cores=host["cpus"],
            rootless=host["security"]["rootless"],
            memlock=True,
            controllers=host.get("cgroupControllers") or [],
            memory=host["memTotal"],
            is_virtual=not LINUX,
        )
    flags = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit"}
    return Daemon(
        cores=facts["NCPU"],
        rootless="name=rootless" in (facts.get("SecurityOptions") or ()),
        memlock=True,
        controllers=[controller for controller, flag in flags.items() if facts[flag]],
        memory=facts["MemTotal"],
        is_virtual=not LINUX or facts["OperatingSystem"] == "Docker Desktop",
    )


def image_id(engine: Engine, environment: Mapping[str, str] | None = None) -> str | None:
    """The id of the engine's image, if the daemon has it."""
    reply = run_engine(
        engine, "image", "inspect", "--format={{.Id}}", engine.image, environment=environment
    )
    if reply.returncode == 0:
        return reply.stdout.strip()
    if re.search(r"(?i)no such image|image not known", reply.stderr):
        return None
    cause = error_cause(engine, reply.stderr)
    raise TargetError(f"{engine.program} cannot look for {engine.image}: {cause}.")


def owner_label(home: str) -> str:
    """The label that tells a state folder's containers from others that share its daemon."""
    return f"farside.home={os.uname().nodename}:{os.fsencode(home).hex()}"


def remove(engine: Engine, container: str, environment: Mapping[str, str] | None = None) -> None:
    """End and delete a container. Succeeds if it is already gone."""
    at_once = ["--time=0"] if engine.is_podman else []
    run_engine(engine, "rm", "--force", "--volumes", *at_once, container, environment=environment)


def csv_row(*fields: str) -> str:
    """Join fields as the engines read `--mount` and `--gpus`: as CSV, with commas quoted."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()


def limit_arguments(
    spec: JobSpec, resources: Resources, cores: int, most_memory: int, together: int
) -> list[str]:
    """The arguments of `run` that follow from the request, for so many nodes `together`.

    `cores` is the largest quota that the daemon takes, and 0 if it takes none.
    """
    total = resources.times(together)
    words = []
    if total.cpu_limit and cores:
        quota = max(_LEAST_CPUS, min(total.cpu_limit, cores))
        words.append(f"--cpus={quota:g}")
    if total.memory_limit:
        words += [f"--memory={total.memory_limit}", f"--memory-swap={total.memory_limit}"]
    memory = total.memory_limit or most_memory * together
    shared_memory = spec.shm or max(memory // 2, GIB)
    words.append(f"--shm-size={shared_memory}")
    words.append(f"--ulimit=stack={_STACK_SIZE}")
    if spec.node_count > 1 and together == 1:  # The nodes must reach each other's ports.
        words.append("--network=host")
    return words


def run_arguments(engine: Engine, name: str, daemon: Daemon, mounts: Sequence[Mount]) -> list[str]:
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
    if ceiling_over(own_cgroup("memory")):
        words += [f"--cgroup-parent={CEILING_SLICE}", f"--oom-score-adj={JOB_OOM_SCORE}"]
    if engine.is_podman:
        words += _podman_words(daemon)
    words += [_mount_word(mount) for mount in mounts]
    return words


def _podman_words(daemon: Daemon) -> list[str]:
    """The arguments of `run` that only Podman needs."""
    words = ["--security-opt=label=disable"]  # SELinux would otherwise deny the mounts.
    if "pids" in daemon.controllers:  # Its default is 2048, threads included.
        words.append("--pids-limit=-1")
    if LINUX:  # Given any limit, it asks for more of these than may be had.
        limits = own_rlimits()
        for kind in ("nofile", "nproc"):
            _, hard = limits[kind.upper()]
            words.append(f"--ulimit={kind}={hard}:{hard}")
    return words


def _mount_word(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    if mount.read_only:
        fields.append("readonly")
    return f"--mount={csv_row(*fields)}"
