"""The commands for sweeps: sweep and trials."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import farside
from farside.cli.parameters import (
    WORDS_LAST,
    given_options,
    json_flag,
    one_job,
    print_json,
    print_rows,
)
from farside.cli.running import what_to_run
from farside.cli.submitting import given_task
from farside.model.errors import SpecError
from farside.model.text import items
from farside.model.units import count_of

if TYPE_CHECKING:
    from farside.client.console import Relay
    from farside.tuning.sweep import Sweep, Trial

# The flags that are passed on to `farside.sweep` as they are.
_SEARCH_FLAGS = (
    "minimize",
    "maximize",
    "search",
    "trials",
    "seed",
    "parallel",
    "eta",
    "prune",
    "goal",
    "max_failures",
)


def _parse_resource(text: str) -> tuple[str, float]:
    """The name and the largest amount in `--resource NAME=MOST`."""
    name, _, most = text.partition("=")
    try:
        amount = int(most) if most.isdigit() else float(most)
    except ValueError:
        raise SpecError(f"--resource: write {text!r} like epochs=81.") from None
    return name, amount


def _driver_options(words: tuple[str, ...]) -> dict[str, Any]:
    """The options of the driver's job, from each `--driver`.

    A word with no `=` is the value of `on`. An option that is repeated gets a list of its values.
    """
    options: dict[str, Any] = {}
    for word in words:
        if "=" in word:
            flag, value = word.split("=", 1)
            name = flag.replace("-", "_")
        else:
            name = "on"
            value = word
        if name in options:
            options[name] = [*items(options[name]), value]
        else:
            options[name] = value
    return options


@click.command(context_settings=WORDS_LAST)
@click.option("-d", "--detach", is_flag=True, help="Print the sweep's id and return.")
@click.option(
    "-p",
    "--param",
    multiple=True,
    metavar="NAME=VALUES",
    help="2,4,8 or uniform(0,1), loguniform(1e-5,0.1), integers(1,9). May be repeated.",
)
@click.option("--minimize", metavar="METRIC", help="The metric to make least.")
@click.option("--maximize", metavar="METRIC", help="The metric to make greatest.")
@click.option("--search", metavar="KIND", help="grid, random, tpe or hyperband.")
@click.option("--trials", type=int, metavar="N", help="The most trials (random and tpe: 20).")
@click.option("--seed", type=int, metavar="N", help="Draw the same parameters again.")
@click.option(
    "--parallel", type=int, metavar="N", help="Trials at a time (default: 4, with a metric)."
)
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
    metavar="target|OPTION=VALUE",
    help="Run the driver on the trials' target, or give its job an option. May be repeated.",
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
    """Run a command over a grid of parameters, or search for the best.

    \b
    farside sweep -p lr=0.1,0.01 -p depth=2,4 train.py
    farside sweep -p 'lr=loguniform(1e-5,0.1)' -p depth=2,4 --minimize loss train.py

    Each job gets --lr VALUE, or its value in the place of {lr}. With no metric, a job runs for each
    combination. With one, each trial adds lines like {"loss": 0.2} to the file
    $FARSIDE_METRICS_FILE. Ctrl-C cancels the sweep; closing the terminal does not.
    """
    from farside.cli.groups import follow_group
    from farside.client.console import Relay
    from farside.tuning.space import parse_parameters

    search_options = {}
    for name in _SEARCH_FLAGS:
        value = flags.pop(name)  # The flags that stay are the trials' options.
        if value is not None:
            search_options[name] = value
    started: Sweep | farside.Group[Any] = farside.sweep(
        given_task(words, given_options(flags), file),
        parse_parameters(param),
        resource=_parse_resource(resource) if resource else None,
        driver=_driver_options(driver),
        **search_options,
    )

    relay = Relay()
    if isinstance(started, farside.Group):
        first = started.jobs[0]
        jobs = count_of(len(started), "job")
        relay.say(f"group {started.id} ({first.name}): a grid of {jobs} on {first.target}")
    else:
        driver_target = started.job.target
        relay.say(f"sweep {started.id} ({started.job.name}), with its driver on {driver_target}")
    if detach:
        click.echo(started.id)
    elif isinstance(started, farside.Group):
        sys.exit(follow_group(started, relay))
    else:
        sys.exit(_follow(started, relay))


def _follow(sweep: Sweep, relay: Relay) -> int:
    """Show the driver's log to its end, and return its exit status. Ctrl-C cancels the sweep."""
    from farside.client import attach
    from farside.client.handle import Tail

    driver = sweep.job._handle
    tail = Tail(driver)
    try:
        status = attach.stream(driver, tail, relay)
    except KeyboardInterrupt:
        relay.say(f"cancelling sweep {sweep.id}")
        sweep.cancel()
        attach.stream(driver, tail, relay)
        raise
    if status.exit_code:
        relay.say(f"sweep {sweep.id} {status.headline}. {status.message}")
        return status.exit_code

    best = sweep.best
    if best and best.job and best.job._handle.record.spec.outputs:
        relay.say(f"`farside get {best.job.id} .` puts the best trial's outputs in this folder")
    return 0


@click.command()
@one_job
@json_flag
def trials(job: str, as_json: bool) -> None:
    """List a sweep's trials, from the best on."""
    from farside.client.console import printable
    from farside.tuning.sweep import best_first

    found = farside.Sweep(job)
    ranked = best_first(found.trials, found.minimize)
    if as_json:
        print_json([_trial_json(trial) for trial in ranked])
        return
    headings = ["TRIAL", "JOB", "STATE", printable(found.metric).upper(), "PARAMETERS"]
    print_rows([headings, *map(_trial_row, ranked)])


def _trial_json(trial: Trial) -> dict[str, Any]:
    job = trial.job.id if trial.job else None
    return {**vars(trial), "status": trial.status.to_json(), "job": job}


def _trial_row(trial: Trial) -> list[str]:
    from farside.client.console import printable
    from farside.tuning.ledger import format_params

    job = trial.job.id if trial.job else ""
    value = "" if trial.value is None else f"{trial.value:.6g}"
    params = printable(format_params(trial.params))
    return [str(trial.number), job, trial.status.headline, value, params]
