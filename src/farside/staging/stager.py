"""The helper process that stages a job. See `agent/stagers.py` for how it is spoken to."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import traceback

from farside.agent.home import Home
from farside.agent.link import revive
from farside.model.attachments import is_remote, job_of
from farside.model.errors import Error, TargetError
from farside.model.record import Record
from farside.runner.folder import OUTPUTS
from farside.runner.stage import Staged, Staging
from farside.staging.environment import ensure_environment
from farside.staging.image import Image
from farside.staging.places import Host, Place
from farside.staging.reporter import Reporter


def _input(home: Home, name: str, source: str, reporter: Reporter) -> str:
    if is_remote(source):
        from farside.staging.inputs import fetch

        reporter.progress(f"Fetching {name}.")
        return fetch(
            source, f"{home.path}/inputs", lambda so: reporter.progress(f"Fetching {name}: {so}.")
        )
    job = job_of(source)
    path = os.path.normpath(home.job(job[0]) / f"{OUTPUTS}/{job[1]}") if job else source
    if not os.path.exists(path):
        raise TargetError(f"Job {job[0]} has no output {job[1]!r}." if job else f"{path} is gone.")
    return path


def stage(home: Home, record: Record, staging: Staging, reporter: Reporter) -> Staged:
    staged = Staged()
    place: Place | None = None
    if staging.engine:
        place = Image(home, record, staging, reporter)
        staged = place.staged()
    elif staging.python:
        place = Host(staging.python)
    if place:
        staged = _with_python(staged, place, home, record, staging, reporter)
    inputs = {}
    for name, source in record.spec.inputs.items():
        try:
            inputs[name] = _input(home, name, source, reporter)
        except TargetError as problem:
            raise TargetError(f"The input {name!r} could not be fetched. {problem}") from None
    return staged._replace(inputs=inputs)


def _with_python(
    staged: Staged, place: Place, home: Home, record: Record, staging: Staging, reporter: Reporter
) -> Staged:
    python = place.python()
    if record.call or record.code.environment:
        need = "a function" if record.call else "`packages`"
        if not python or tuple(map(int, python.version.split("."))) < (3, 9):
            raise TargetError(
                f"{place.title} has {f'Python {python.version}' if python else 'no Python'}, and "
                f"{need} needs Python 3.9 or later; choose another, or set the target's `python`."
            )
    if not python or not record.code.environment:
        return staged._replace(python=python and python.executable)
    folder = ensure_environment(home, record.code.environment, place, staging.indexes, reporter)
    return staged._replace(python=f"{folder}/bin/python", environment=folder)


def _outlive_no_agent(home: Home) -> None:
    """The next agent stages the job again, and finds in the caches what was done here."""
    while os.read(0, 1):
        pass
    revive(home)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    home, (record, staging) = Home(sys.argv[1]), json.loads(sys.stdin.readline())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_outlive_no_agent, args=[home], daemon=True).start()

    def send(**message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, json.dumps(message).encode() + b"\n")

    reporter = Reporter(lambda text: send(note=text), lambda text: send(progress=text))
    try:
        staged = stage(home, Record.from_json(record), Staging.from_json(staging), reporter)
        send(staged=staged._asdict())
    except Error as problem:
        send(error=str(problem))
    except Exception as problem:
        traceback.print_exc()
        send(error=f"Its set-up failed: {type(problem).__name__}: {problem}.")
