"""The helper process that stages a job. `agent/staging_pool.py` starts it, and speaks to it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Collection, Mapping
from typing import Any

from farside.model.attachments import is_remote, job_of
from farside.model.environment import Environment
from farside.model.errors import Error, TargetError
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.stored import from_fields, resolve
from farside.node.agent.agent_client import revive
from farside.node.runner.project_copy import outermost
from farside.node.staging.build_site import Host, Place, python_of_version
from farside.node.staging.image import Image
from farside.node.staging.indexes import Indexes
from farside.node.staging.inputs.jobs import cached_input
from farside.node.staging.pip_config import pip_indexes
from farside.node.staging.venv import ensure_environment, provide
from farside.state.build_once import once
from farside.state.disk_full import log_exception
from farside.state.files import link_or_copy, read_json, within
from farside.state.home import Home
from farside.state.staging_spec import Staged, Staging

_BUCKET_LIBRARIES = {"s3": "boto3", "gs": "obstore"}


class Stager:
    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        self._home, self._record, self._reporter = home, record, reporter
        own = pip_indexes(os.environ) if staging.uv else []  # A server's, such as its mirror.
        self._staging = staging._replace(indexes=[*own, *staging.indexes])

    def stage(self, fetched: Mapping[str, str] = {}) -> Staged:
        """`fetched` has the paths of any inputs that are there already."""
        staged, names = self._staged_python(), self._record.spec.inputs
        inputs = {name: fetched.get(name) or self.input(name) for name in names}
        linked = self._linked(inputs.values()) if self._staging.engine else []
        return staged._replace(inputs=inputs, linked=linked)

    def input(self, name: str) -> str:
        try:
            return self._input(name, self._record.spec.inputs[name])
        except TargetError as problem:
            raise TargetError(f"The input {name!r} could not be fetched. {problem}") from None

    def _linked(self, inputs: Collection[str]) -> list[str]:
        """What a container must also see for the links near the top of its inputs to hold."""
        walks = (itertools.islice(os.walk(path), 200) for path in inputs)
        paths = (
            f"{at}/{n}"
            for walk in walks
            for at, folders, files in walk
            for n in folders + files[:500]
        )
        reals = {os.path.realpath(path) for path in paths if os.path.islink(path)}
        if len(reals) > 20:  # As in a model hub's cache, where all lie in one folder.
            reals = set(map(os.path.dirname, reals))
        root = self._record.code.root
        outside = (real for real in reals if not any(within(real, path) for path in inputs))
        return outermost(
            real for real in outside if os.path.exists(real) and not within(root, real)
        )[:100]

    def _uv(self) -> str | None:
        """One that nobody could send is taken from the index."""
        if (path := self._staging.uv) and not os.path.exists(path):
            from farside.node.staging.fetch_uv import fetch_uv

            try:
                once(
                    path, lambda draft: fetch_uv(Indexes(self._staging.indexes, False).pairs, draft)
                )
            except OSError as problem:
                raise TargetError(
                    f"It needs packages, and uv to install them could not be fetched ({problem}). "
                    "Set PIP_INDEX_URL to an index that it reaches, or use an image with them."
                ) from None
        return path

    def _place(self) -> Place | None:
        home, record, staging = self._home, self._record, self._staging
        if staging.engine and staging.engine.kind:
            kind = resolve(staging.engine.kind)
            return kind(home, record, staging, self._reporter)  # type: ignore[no-any-return]
        if staging.engine:
            return Image(home, record, staging, self._reporter)
        if staging.python:
            uv = self._uv() if record.code.environment else None
            return Host(os.path.expanduser(staging.python), uv)
        if staging.version:
            needed = bool(record.call or record.code.environment)
            found = python_of_version(staging.version, home, staging.uv if needed else None)
            return Host(found or sys.executable, staging.uv, bare=True)
        return None

    def _staged_python(self) -> Staged:
        if not (place := self._place()):
            return Staged()
        python, blob = place.python(), self._record.code.environment
        staged = place.staged()._replace(python=python and python.executable)
        recent = python and tuple(map(int, python.version.split("."))) >= (3, 9)
        if (self._record.call or blob or self._record.spec.distributed) and not recent:
            need = "a function" if self._record.call else "`packages`" if blob else "`processes`"
            raise TargetError(
                f"{place.title} has {f'Python {python.version}' if python else 'no Python'}, and "
                f"{need} needs Python 3.9 or later; choose another, or set the target's `python`."
            )
        if not blob and not (isinstance(place, Host) and place.bare):
            return staged
        wanted = (
            from_fields(Environment, read_json(f"{self._home.blobs}/{blob}"))
            if blob
            else Environment()
        )
        folder = ensure_environment(
            self._home, wanted, place, self._staging.indexes, self._reporter
        )
        return staged._replace(python=f"{folder}/bin/python", environment=folder)

    def _input(self, name: str, source: str) -> str:
        cache, progress = f"{self._home.path}/inputs", self._reporter.progress
        if is_remote(source):
            from farside.node.staging.inputs.fetch import fetch

            self.provide(_BUCKET_LIBRARIES.get(source.partition(":")[0]))
            progress(f"Fetching {name}.")
            return fetch(source, cache, lambda so_far: progress(f"Fetching {name}: {so_far}."))
        if blob := self._staging.sent.get(name):
            sent = read_json(f"{self._home.blobs}/{blob}")
            folder = once(f"{cache}/{blob}", lambda draft: self._lay_out(sent, draft))
            return f"{folder}/{sent['name']}"
        if reference := job_of(source):
            # A container has it read-only, and root is given copies.
            may_link = bool(self._staging.engine) or os.geteuid() == 0
            return cached_input(self._home, *reference, may_link=may_link)
        if not os.path.exists(source):
            raise TargetError(f"{source} is gone.")
        return os.path.realpath(source)

    def _lay_out(self, sent: dict[str, Any], folder: str) -> None:
        os.makedirs(f"{folder}/{sent['name']}" if not sent["files"] else folder)
        for name, (digest, executable) in sent["files"].items():
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            (shutil.copyfile if executable else link_or_copy)(f"{self._home.blobs}/{digest}", path)
            os.chmod(path, 0o500 if executable else 0o400)
        for name, text in sent.get("links", {}).items():
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            os.symlink(text, path)

    def provide(self, library: str | None) -> None:
        if self._staging.uv:
            provide(self._home, library, self._uv, self._staging.indexes, self._reporter)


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
        stager = Stager(home, Record.from_json(record), Staging.from_json(staging), reporter)
        send(staged=stager.stage()._asdict())
    except Error as problem:
        send(error=str(problem))
    except Exception as problem:
        log_exception()
        send(error=f"Its set-up failed: {type(problem).__name__}: {problem}.")
