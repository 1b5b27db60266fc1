"""The commands that act on jobs that exist: wait and cancel."""

from __future__ import annotations

import sys

import click

import farside
from farside.cli.parameters import handles_of, json_flag, many_jobs, print_json
from farside.cli.show import job_json
from farside.model.errors import WaitTimeout
from farside.model.status import EXIT_TIMEOUT


@click.command()
@many_jobs
@click.option("--timeout", metavar="TIME", help="Stop waiting, with status 124; the jobs go on.")
@json_flag
def wait(jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait for jobs to end.

    The exit status is that of the first one that did not succeed.
    """
    from farside.client.attach import receipt
    from farside.client.console import say
    from farside.client.waiting import updates

    handles = handles_of(jobs)
    try:
        for news in updates(handles, timeout):
            for handle, status in news:
                for line in receipt(handle, status) if status.state.final else ():
                    say(line)
    except WaitTimeout as problem:
        say(str(problem))
        sys.exit(EXIT_TIMEOUT)
    if as_json:
        print_json([job_json(handle, handle.status()) for handle in handles])
    sys.exit(next(filter(None, (handle.status().exit_code for handle in handles)), 0))


@click.command()
@many_jobs
def cancel(jobs: tuple[str, ...]) -> None:
    """Cancel jobs, and wait until their processes are gone."""
    from farside.client.console import say
    from farside.client.waiting import cancel_all
    from farside.tuning.sweep import sweep_of

    handles = handles_of(jobs)
    for handle, status in zip(handles, cancel_all(handles)):
        if sweep := sweep_of(farside.Job(handle)):
            sweep.cancel()
        already = "" if status.state == "cancelled" else "had already "
        say(f"job {handle.id} {already}{status.headline}")
