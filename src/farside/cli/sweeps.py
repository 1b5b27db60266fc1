"""The commands for sweeps: sweep and trials."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import farside
from farside.cli.parameters import json_flag, one_job, print_json
from farside.cli.running import WORDS_LAST, given_task, what_to_run
from farside.model.errors import SpecError
from farside.model.text import items

if TYPE_CHECKING:
    from farside.tuning.sweep import Trial

_OF_THE_SEARCH = "minimize maximize search trials seed parallel eta prune goal max_failures"


def _resource(text: str) -> tuple[str, float]:
    name, _, most = text.partition("=")
    try:
        return name, int(most) if most.isdigit() else float(most)
    except ValueError:
        raise SpecError(f"--resource: write {text!r} like epochs=81.") from None


def _driver(words: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in words:
        name, equals, value = word.partition("=")
        name, value = (name.replace("-", "_"), value) if equals else ("on", word)
        options[name] = [*items(options[name]), value] if name in options else value
    return options


@click.command(context_settings=WORDS_LAST)
@click.option("-d", "--detach", is_flag=True, help="Print the sweep's id and return.")
@click.option(
    "-p",
    "--param",
    multiple=True,
    metavar="NAME=VALUES...",
    help="2,4,8 or uniform(0,1), loguniform(1e-5,0.1), integers(1,9).",
)
@click.option("--minimize", metavar="METRIC", help="The metric to make least.")
@click.option("--maximize", metavar="METRIC", help="The metric to make greatest.")
@click.option("--search", metavar="KIND", help="grid, random, tpe or hyperband.")
@click.option("--trials", type=int, metavar="N", help="The most trials (random and tpe: 20).")
@click.option("--seed", type=int, metavar="N", help="Draw the same parameters again.")
@click.option("--parallel", type=int, metavar="N", help="Trials at a time (default: 4).")
@click.option("--resource", metavar="NAME=MOST", help="What hyperband hands out: epochs=81.")
@click.option(
    "--eta", type=int, metavar="N", help="Hyperband promotes one in so many (default: 3)."
)
@click.option("--prune", metavar="median", help="Stop trials that lag behind the earlier ones.")
@click.option("--goal", type=float, metavar="VALUE", help="Stop once a trial is this good.")
@click.option("--max-failures", type=float, metavar="SHARE", help="Stop if more fail: 0.5.")
@click.option(
    "--driver",
    multiple=True,
    metavar="target|OPTION=VALUE...",
    help="Run the driver on the trials' target, or give its job an option.",
)
@what_to_run
def sweep(
    file: str | None,
    words: tuple[str, ...],
    detach: bool,
    param: tuple[str, ...],
    resource: str | None,
    driver: tuple[str, ...],
    **flags: Any,
) -> None:
    """Search for a command's best parameters.

    \b
    farside sweep -p 'lr=loguniform(1e-5,0.1)' -p depth=2,4 --minimize loss train.py

    Each trial gets --lr VALUE, or its value in the place of {lr}, and adds lines like
    {"loss": 0.2} to the file $FARSIDE_METRICS_FILE. Ctrl-C cancels the sweep; closing the terminal
    does not.
    """
    from farside.client import attach, console
    from farside.client.handle import Tail
    from farside.tuning.space import parse_parameters

    search = {name: flags.pop(name) for name in _OF_THE_SEARCH.split()}
    made = farside.sweep(
        given_task(file, words, flags),
        parse_parameters(param),
        resource=_resource(resource) if resource else None,
        driver=_driver(driver),
        **{name: value for name, value in search.items() if value is not None},
    )
    handle, relay = made.job._handle, console.Relay()
    relay.say(f"sweep {made.id} ({made.job.name}), with its driver on {handle.record.target}")
    if detach:
        click.echo(made.id)
        return
    tail = Tail(handle)
    try:
        status = attach.stream(handle, tail, relay)
    except KeyboardInterrupt:
        relay.say(f"cancelling sweep {made.id}")
        made.cancel()
        attach.stream(handle, tail, relay)
        raise
    if status.exit_code:
        relay.say(f"sweep {made.id} {status.headline}. {status.message}")
    elif (best := made.best) and best.job and best.job._handle.record.spec.outputs:
        relay.say(f"`farside get {best.job.id} .` puts the best trial's outputs in this folder")
    sys.exit(status.exit_code or 0)


def _trial_json(trial: Trial) -> dict[str, Any]:
    job = trial.job and trial.job.id
    return {**vars(trial), "status": trial.status.to_json(), "job": job}


@click.command()
@one_job
@json_flag
def trials(job: str, as_json: bool) -> None:
    """List a sweep's trials, from the best on."""
    from farside.client.console import printable
    from farside.tuning.ledger import format_params
    from farside.tuning.sweep import best_first

    found = farside.Sweep(job)
    ranked = best_first(found.trials, found.minimize)
    if as_json:
        print_json(list(map(_trial_json, ranked)))
        return
    rows = [("TRIAL", "JOB", "STATE", printable(found.metric).upper(), "PARAMETERS")]
    for trial in ranked:
        value = "" if trial.value is None else f"{trial.value:.6g}"
        id, params = trial.job.id if trial.job else "", printable(format_params(trial.params))
        rows.append((str(trial.number), id, trial.status.headline, value, params))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
