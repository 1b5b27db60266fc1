"""Makes the page of commands and flags from their definitions."""

import inspect
import re

import click

from farside.cli.commands import root
from farside.model.spec import OPTIONS
from scripts.manual.links import link_to

INTRODUCTION = """\
# Commands

Every command with its flags, as `farside COMMAND --help` gives them.
[Command line](cli.md) has the exit statuses, the JSON and what commands share.
Every command also takes `-v`, which prints the [debug log](failures.md#the-debug-log).
"""
# The part of the manual that explains a command.
EXPLAINED_IN = {
    "cli.md#how-run-behaves": "run",
    "terminal.md": "shell jupyter attach",
    "runs.md": "ls show compare",
    "files.md": "files get",
    "pipelines.md#when-a-step-fails": "rerun",
    "cleaning.md": "rm gc",
    "sweeps.md": "sweep trials",
    "debugging.md": "debug stack",
    "cli.md#beside-a-running-job": "exec",
    "board.md": "board",
    "ui.md": "ui",
    "clouds.md": "machines provision worker",
    "docker.md#building-images": "build",
    "convert.md": "convert",
    "platforms.md#prove-your-target": "doctor",
}
# Within help: a flag, a variable, a glob, a path with a slash, a placeholder or a piece of JSON.
CODE = re.compile(r"`[^`]*`|(?<![\w-])(--?[a-z][\w-]*|\$\w+|'\S*\*\S*'|\{[^}]*\}|[A-Z]+/[\w/]+)")
RANGE = re.compile(r" \[\S*[<>]=\S*\]$")  # As click adds it to the help of a number.


def as_markdown(help_text):
    """A line of help, with what is code in it marked as such."""
    return CODE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], help_text)


def description(command):
    """The paragraphs of a command's help. One that click would not rewrap is an example."""
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        if paragraph.startswith("\b\n"):
            example = paragraph.removeprefix("\b\n")
            yield f"```sh\n{example}\n```"
        else:
            yield as_markdown(" ".join(paragraph.split()))


def flags_of(command, context):
    """The spelling and the help of each of a command's flags, by its parameter's name."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = {each.name: each.get_help_record(context) for each in options}
    return {name: record for name, record in records.items() if record and name != "verbose"}


def flag_table(records):
    rows = ["| flag | meaning |", "| --- | --- |"]
    for spelling, help_text in records:
        flag = spelling.replace("INTEGER RANGE", "N").replace("|", " or ")  # A bar ends a cell.
        meaning = RANGE.sub("", " ".join(help_text.split()))
        rows.append(f"| `{flag}` | {as_markdown(meaning)} |")
    return "\n".join(rows)


def command_parts(name, command):
    context = click.Context(command, info_name=name)
    yield f"## `farside {name}`"
    yield f"```text\nfarside {name} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from description(command)
    flags = flags_of(command, context)
    has_job_flags = OPTIONS.keys() <= flags.keys()
    own = [record for flag, record in flags.items() if not (has_job_flags and flag in OPTIONS)]
    if own:
        yield flag_table(own)
    pointers = ["It takes the [flags of a job](#flags-of-a-job)."] if has_job_flags else []
    for place, names in EXPLAINED_IN.items():
        if name in names.split():
            pointers.append(f"See also {link_to(place)}.")
    if pointers:
        yield " ".join(pointers)


def job_flag_parts():
    run = root.commands["run"]
    flags = flags_of(run, click.Context(run))
    repeatable = {each.name for each in run.params if each.multiple}
    lines = []
    for name in OPTIONS:
        spelling, _ = flags[name]
        lines.append(f"{spelling:40}may be repeated" if name in repeatable else spelling)
    spellings = "\n".join(lines)
    yield "## Flags of a job"
    yield "[Options](options.md) explains them."
    yield f"```text\n{spellings}\n```"


def page():
    parts = [INTRODUCTION.strip()]
    for name, command in root.commands.items():
        parts.extend(command_parts(name, command))
    parts.extend(job_flag_parts())
    return "\n\n".join(parts) + "\n"
