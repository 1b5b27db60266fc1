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
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from farside.model.attachments import inputs_to_stage, is_remote, job_reference
from farside.model.environment import Environment
from farside.model.errors import Error, TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.stored import from_fields, resolve
from farside.node.agent.agent_client import revive
from farside.node.machine import usable_cpus
from farside.node.runner.project_copy import outermost
from farside.node.staging import hardware
from farside.node.staging.build_site import BuildSite, HostSite, python_of_version
from farside.node.staging.image import Image
from farside.node.staging.indexes import Indexes
from farside.node.staging.inputs.jobs import cached_input
from farside.node.staging.pip_config import pip_indexes
from farside.node.staging.precompile import (
    can_save_bytecode,
    precompile_bundle,
    should_precompile_packages,
)
from farside.node.staging.purge import stage_whole
from farside.node.staging.venv import ensure_environment, provide
from farside.state.build_once import once
from farside.state.disk_full import log_exception
from farside.state.files import link_or_copy, read_json, within
from farside.state.home import Home
from farside.state.staging_spec import Staged, Staging

_BUCKET_LIBRARIES = {"s3": "boto3", "gs": "obstore"}
_OLDEST_PYTHON = (3, 9)

# How far to look for the links of an input, and how many of their targets to mount.
_FOLDERS_SEARCHED = 200
_FILES_SEARCHED = 500  # In each of those folders.
_MOST_SINGLE_TARGETS = 20  # Beyond these, their folders are mounted.
_MOST_LINK_MOUNTS = 100


class Stager:
    """Sets up what one job needs: its image, its Python and packages, and its inputs."""

    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        self._home = home
        self._record = record
        self._reporter = reporter
        # A server's own settings, such as its mirror.
        own_indexes = pip_indexes(os.environ) if staging.uv else []
        if backend := os.environ.get("UV_TORCH_BACKEND"):
            own_indexes.append(("torch-backend", backend))
        self._staging = staging._replace(indexes=[*own_indexes, *staging.indexes])

    def stage(self, fetched: Mapping[str, str] = {}) -> Staged:
        """Set up everything. `fetched` has the paths of any inputs that are there already."""
        staged = self._stage_python()
        if self._staging.runtime_bundle and not can_save_bytecode(self._staging):
            precompile_bundle(self._staging.runtime_bundle)
        names = dict.fromkeys([*inputs_to_stage(self._record.spec.inputs), *self._staging.sent])
        inputs = {name: fetched.get(name) or self.input(name) for name in names}
        linked = self._link_targets(inputs.values()) if self._staging.engine else []
        return staged._replace(inputs=inputs, linked=linked)

    def input(self, name: str) -> str:
        """Bring one input to this machine, and return its path."""
        try:
            return self._input(name, self._record.spec.inputs[name])
        except TargetError as problem:
            raise TargetError(f"The input {name!r} could not be fetched. {problem}") from None

    def _link_targets(self, inputs: Collection[str]) -> list[str]:
        """What a container must also see for the links near the top of its inputs to hold."""
        targets = {os.path.realpath(link) for top in inputs for link in _links_near_top(top)}
        if len(targets) > _MOST_SINGLE_TARGETS:  # As in a model hub's cache, with one folder.
            targets = set(map(os.path.dirname, targets))

        def needs_mount(target: str) -> bool:
            is_in_an_input = any(within(target, top) for top in inputs)
            holds_project = within(self._record.code.root, target)
            return not is_in_an_input and not holds_project and os.path.exists(target)

        return outermost(filter(needs_mount, targets))[:_MOST_LINK_MOUNTS]

    def _uv(self) -> str | None:
        """The path of the uv that the job names, if any. One that nobody could send is fetched."""
        path = self._staging.uv
        if path and not os.path.exists(path):
            from farside.node.staging.fetch_uv import fetch_uv

            def fetch(draft: str) -> None:
                fetch_uv(Indexes(self._staging.indexes, gpu=False).pairs, draft)

            try:
                once(path, fetch)
            except OSError as problem:
                raise TargetError(
                    f"It needs packages, and uv to install them could not be fetched ({problem}). "
                    "Set PIP_INDEX_URL to an index that it reaches, or use an image with them."
                ) from None
        return path

    def _build_site(self) -> BuildSite | None:
        """The image or Python that the job is to run in. None if that is the submitter's own."""
        home = self._home
        record = self._record
        staging = self._staging
        if staging.engine:
            image_class = resolve(staging.engine.kind) if staging.engine.kind else Image
            image: BuildSite = image_class(home, record, staging, self._reporter)
            return image
        if staging.python:
            uv = self._uv() if record.code.environment else None
            return HostSite(os.path.expanduser(staging.python), uv)
        if staging.version:
            return HostSite(self._python_of(staging.version), staging.uv, bare=True)
        return None

    def _python_of(self, version: str) -> str:
        """A Python of the submitter's version. A plain command may have to do with the machine's.

        A server's own will do for that. A rented machine's is whichever its image came with.
        """
        is_needed = self._record.call or self._record.code.environment
        uv = self._staging.uv if is_needed or self._home.is_rented else None
        try:
            return python_of_version(version, self._home, uv) or sys.executable
        except TargetError as problem:
            if is_needed:
                raise
            own_version = ".".join(map(str, sys.version_info[:2]))
            self._reporter.note(f"Its `python` is {own_version}, since {problem}")
            return sys.executable

    def _stage_python(self) -> Staged:
        """Set up the job's image and Python, and an environment if it needs one."""
        site = self._build_site()
        if not site:
            return Staged()
        python = site.python()
        staged = site.staged()._replace(python=python.executable if python else None)
        if python and self._staging.engine:
            staged = staged._replace(image_packages=python.versions)
        self._check_python(site, python)
        blob = self._record.code.environment
        if blob:
            wanted = from_fields(Environment, read_json(f"{self._home.blobs}/{blob}"))
        elif isinstance(site, HostSite) and site.bare:
            wanted = Environment()
        else:
            return staged
        folder = ensure_environment(
            self._home,
            wanted,
            site,
            self._staging.indexes,
            self._reporter,
            self._hardware(wanted),
            precompile=should_precompile_packages(self._staging, usable_cpus()),
        )
        return staged._replace(python=f"{folder}/bin/python", environment=folder)

    def _hardware(self, wanted: Environment) -> hardware.Hardware:
        """What can be known here of the GPUs that an environment is for."""
        if wanted.gpu and self._staging.runs_here:
            return hardware.of_this_machine(wanted.gpu_models)
        return hardware.named_by(wanted.gpu_models)

    def _check_python(self, site: BuildSite, python: Python | None) -> None:
        """Refuse a job that needs Python, where there is none or only an old one."""
        is_recent = python and tuple(map(int, python.version.split("."))) >= _OLDEST_PYTHON
        need = _what_needs_python(self._record)
        if need and not is_recent:
            found = f"Python {python.version}" if python else "no Python"
            raise TargetError(
                f"{site.title} has {found}, and {need} needs Python 3.9 or later; "
                "choose another, or set the target's `python`."
            )

    def _input(self, name: str, source: str) -> str:
        cache = self._home.inputs
        if is_remote(source):
            return self._fetch_remote(name, source, cache)
        if blob := self._staging.sent.get(name):
            listing = read_json(f"{self._home.blobs}/{blob}")
            folder = once(f"{cache}/{blob}", lambda draft: self._lay_out(listing, draft))
            return f"{folder}/{listing['name']}"
        if reference := job_reference(source):
            job, path = reference
            # A container has it read-only, and root is given copies.
            may_link = bool(self._staging.engine) or os.geteuid() == 0
            return cached_input(self._home, job, path, may_link=may_link)
        if not os.path.exists(source):
            raise TargetError(f"{source} is gone.")
        return os.path.realpath(source)

    def _fetch_remote(self, name: str, url: str, cache: str) -> str:
        from farside.node.staging.inputs.fetch import fetch

        scheme = url.partition(":")[0]
        self.provide(_BUCKET_LIBRARIES.get(scheme))
        progress = self._reporter.progress
        progress(f"Fetching {name}.")
        return fetch(url, cache, lambda so_far: progress(f"Fetching {name}: {so_far}."))

    def _lay_out(self, listing: dict[str, Any], folder: str) -> None:
        """Make an input that was sent, from blobs. `inputs/local.py` writes its listing."""
        if listing["files"]:
            os.makedirs(folder)
        else:
            os.makedirs(f"{folder}/{listing['name']}")
        for name, (digest, is_executable) in listing["files"].items():
            blob = f"{self._home.blobs}/{digest}"
            path = f"{folder}/{name}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if is_executable:  # A link would share its permissions with the blob.
                shutil.copyfile(blob, path)
                os.chmod(path, 0o500)
            else:
                link_or_copy(blob, path)
                os.chmod(path, 0o400)
        for name, text in listing.get("links", {}).items():
            path = f"{folder}/{name}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(text, path)

    def provide(self, library: str | None) -> None:
        """Make a library importable in this process, on a machine with no farside of its own."""
        if self._staging.uv:
            home = Home(self._home.path, may_use_scratch=False)  # No purge reaches it there.
            provide(home, library, self._uv, self._staging.indexes, self._reporter)


def _links_near_top(top: str) -> Iterator[str]:
    """The symbolic links in the first folders of a tree."""
    for folder, subfolders, files in itertools.islice(os.walk(top), _FOLDERS_SEARCHED):
        for name in subfolders + files[:_FILES_SEARCHED]:
            path = f"{folder}/{name}"
            if os.path.islink(path):
                yield path


def _what_needs_python(record: Record) -> str | None:
    """The part of a job that needs Python, as a message names it."""
    if record.call:
        return "a function"
    if record.code.environment:
        return "`packages`"
    if record.spec.distributed:
        return "`processes`"
    return None


def _end_with_agent(home: Home) -> None:
    """Wait for the agent to close this process's input; then start another agent, and end.

    The next agent stages the job again, and finds in the caches what was done here.
    """
    while os.read(0, 1):
        pass
    revive(home)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    """Stage the job that standard input names, and answer in lines of JSON."""
    home = Home(sys.argv[1])
    record, staging = json.loads(sys.stdin.readline())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_end_with_agent, args=[home], daemon=True).start()

    def send(**message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, json.dumps(message).encode() + b"\n")

    reporter = Reporter(
        note=lambda text: send(note=text), progress=lambda text: send(progress=text)
    )
    try:
        stager = Stager(home, Record.from_json(record), Staging.from_json(staging), reporter)
        send(staged=stage_whole(home, stager.stage)._asdict())
    except Error as problem:
        send(error=str(problem))
    except Exception as problem:
        log_exception()
        send(error=f"Its set-up failed: {type(problem).__name__}: {problem}.")
