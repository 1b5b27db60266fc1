"""The group of all commands. Each command imports what it needs when it runs, so help is quick."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import click

import farside
from farside.cli.exiting import errors_as_exits
from farside.model import debug_log
from farside.model.status import EXIT_REFUSED

# Each command's module in this package and its function, in the order in which help lists them.
_PLACES = {
    "run": "running:run",
    "shell": "interactive:shell",
    "jupyter": "interactive:jupyter",
    "attach": "interactive:attach",
    "plan": "running:plan",
    "ls": "listing:ls",
    "show": "show:show",
    "logs": "show:logs",
    "compare": "compare:compare",
    "wait": "control:wait",
    "cancel": "control:cancel",
    "files": "files:files",
    "get": "files:get",
    "rerun": "running:rerun",
    "rm": "cleaning:rm",
    "gc": "cleaning:gc",
    "sweep": "sweeps:sweep",
    "trials": "sweeps:trials",
    "debug": "debugging:debug",
    "stack": "debugging:stack",
    "exec": "access:execute",
    "forward": "access:forward",
    "board": "tensorboard:board",
    "ui": "dashboard:ui",
    "targets": "access:targets",
    "machines": "cloud:machines",
    "provision": "cloud:provision",
    "worker": "cloud:worker",
    "build": "running:build",
    "convert": "conversion:convert",
    "doctor": "doctor:doctor",
}


def _apply_verbose(ctx: click.Context, param: click.Parameter, verbose: bool) -> None:
    is_completing = ctx.resilient_parsing  # A shell's completion must print nothing else.
    if verbose and not is_completing:
        debug_log.print_to_stderr()


# It is accepted both before the name of a command and among that command's own flags.
_verbose_flag = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_apply_verbose,
    help="Log each call to a platform, and each decision.",
)


@functools.cache
def _load_command(name: str) -> click.Command:
    module, _, function = _PLACES[name].partition(":")
    command: click.Command = getattr(importlib.import_module(f"farside.cli.{module}"), function)
    return _verbose_flag(command)


class _LazyCommands(Mapping[str, click.Command]):
    """The commands by name. Each is imported when it is first looked up."""

    def __getitem__(self, name: str) -> click.Command:
        return _load_command(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


class _RootGroup(click.Group):
    """The group of all commands, which turns their errors into messages and exit statuses."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """The commands in their own order. Click would sort them."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with errors_as_exits():
            try:
                return super().invoke(ctx)
            except click.UsageError as problem:
                problem.exit_code = EXIT_REFUSED  # type: ignore[misc]
                raise


@click.group(
    cls=_RootGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(farside.__version__, prog_name="farside")
@_verbose_flag
def root() -> None:
    """Run a command with the CPUs, memory and GPUs it asks for.

    \b
    farside run --cpus 2 --memory 4G python train.py --lr 0.1

    JOB is an id, or a name, which stands for the newest job of that name.
    """
