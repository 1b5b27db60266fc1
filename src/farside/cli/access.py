"""The commands that reach into targets: targets, exec and forward."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import TYPE_CHECKING

import click

import farside
from farside.cli.parameters import json_flag, one_job, print_json
from farside.model.attachments import parse_port
from farside.model.errors import Error, SpecError
from farside.model.resources import parse_named
from farside.model.units import format_size

if TYPE_CHECKING:
    from farside.backends.api import Machine
    from farside.client.handle import Handle


def _machines(name: str) -> list[Machine]:
    from farside.backends.api import Machine
    from farside.client.targets import current_home, find_targets

    try:
        return find_targets((name,))[0].backend(current_home()).machines()
    except Error as problem:
        return [Machine("", problem=str(problem))]


def _gpus(machine: Machine) -> str:
    from collections import Counter

    models = Counter(model for model, _ in machine.gpus)
    free = Counter(model for model, user in machine.gpus if not user)
    users = Counter(user for _, user in machine.gpus if user)
    cards = ", ".join(f"{free[model]} of {count} {model}" for model, count in models.items())
    return cards + f" ({', '.join(f'{u}: {n}' for u, n in users.items())})" * bool(users)


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@json_flag
def targets(names: tuple[str, ...], as_json: bool) -> None:
    """Show the free CPUs, memory and GPUs of each target."""
    from concurrent.futures import ThreadPoolExecutor

    from farside.backends.registry import schemes_found_here
    from farside.client.console import printable
    from farside.client.targets import Target, named_targets

    # Of those that nobody configured, the containers' have the machine of `local`.
    usual = schemes_found_here()
    named = named_targets()
    names = names or tuple(n for n, target in named.items() if n in usual or target != Target(n, n))
    with ThreadPoolExecutor() as threads:
        found = [(n, m) for n, each in zip(names, threads.map(_machines, names)) for m in each]
    if as_json:
        cards = ([{"model": model, "user": user} for model, user in m.gpus] for _, m in found)
        print_json([{"target": n, **m._asdict(), "gpus": g} for (n, m), g in zip(found, cards)])
        return
    rows = [["TARGET", "MACHINE", "FREE CPUS", "FREE MEMORY", "WAITING", "FREE GPUS"]]
    for name, m in found:
        memory = f"{format_size(m.free_memory)} of {format_size(m.memory)}"
        figures = [f"{m.free_cpus:g} of {m.cpus:g}", memory, str(m.waiting), _gpus(m) or "none"]
        rows.append([*map(printable, [name, m.name, *([m.problem] if m.problem else figures)])])
    widths = [max(len(row[n]) for row in rows if n < len(row) - 1) for n in range(5)]
    for *cells, last in rows:
        click.echo("  ".join([*map(str.ljust, cells, widths), last]))


def _running(reference: str) -> Handle:
    found = farside.job(reference)
    if (status := found.status()).state != "running":
        raise SpecError(f"Job {found.id} is not running; its state is {status.headline}.")
    return found._handle


@click.command("exec", context_settings={"allow_interspersed_args": False})
@one_job
@click.argument("words", metavar="[COMMAND]...", nargs=-1)
def execute(job: str, words: tuple[str, ...]) -> None:
    """Open a shell, or run a command, where a job runs."""
    import subprocess

    handle, command = _running(job), words[1:] if words[:1] == ("--",) else words
    exec_command = handle.backend.exec_command(
        handle.id, command, terminal=os.isatty(0) and os.isatty(1)
    )
    os.chdir(exec_command.cwd)
    if exec_command.after_nul:
        with subprocess.Popen(
            exec_command.words, env=exec_command.environment, stdout=subprocess.PIPE
        ) as process:
            assert process.stdout is not None
            while os.read(process.stdout.fileno(), 1).strip(b"\0"):
                pass
            while data := os.read(process.stdout.fileno(), 2**16):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        sys.exit(process.returncode)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(exec_command.words[0], list(exec_command.words), exec_command.environment)
    except OSError as problem:
        raise SpecError(f"Could not start {exec_command.words[0]!r}: {problem.strerror}.") from None


@click.command()
@one_job
@click.argument("port", metavar="[HERE:]PORT")
def forward(job: str, port: str) -> None:
    """Reach a port of a running job at localhost, until the job ends or Ctrl-C."""
    import select

    from farside.client.console import say
    from farside.node import ports

    here, there = map(int, parse_named("PORT", parse_port, port).split(":"))
    handle = _running(job)
    words = handle.backend.tunnel(handle.id, there)
    try:
        relay = ports.Relay(ports.listen(here), words)
    except OSError as problem:
        cure = f"choose another, as in {here + 1}:{there}"
        raise SpecError(f"Port {here} cannot be used here ({problem.strerror}); {cure}.") from None
    say(f"port {there} of job {handle.id} is at http://localhost:{here}; Ctrl-C ends this")
    with contextlib.closing(relay):
        while True:
            if select.select([relay], [], [], 2)[0]:
                relay.accept()
                continue
            with contextlib.suppress(Error):
                if handle.status().state.final:
                    return say(f"job {handle.id} has ended")
