"""In a pod: gets a job's files, packages and inputs ready."""

from __future__ import annotations

import json
import os
import sys
import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from farside.backends.kubernetes.node.contract import (
    AGAIN,
    CLAIM,
    FETCHING,
    HOME,
    STORE_LOGIN,
    Order,
)
from farside.backends.kubernetes.node.rpc_handler import check_writable, word_on
from farside.backends.sync.node.artifacts import unload
from farside.backends.sync.node.restore import restore_files, restore_inputs
from farside.backends.sync.node.stored import StoredJob
from farside.model.attachments import is_remote
from farside.model.errors import TargetError
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.node.runner.launch import ROOT
from farside.node.workdir.archive import Archive
from farside.node.workdir.manifest import Manifest
from farside.state.files import discard, read_bytes, read_json, stamp
from farside.state.home import Home
from farside.state.job_folder import RESTORED
from farside.state.object_store import FolderStore, Store
from farside.state.staging_spec import Staged, Staging

if TYPE_CHECKING:
    from farside.node.staging.main import Stager

FETCHED_INPUTS = f"{HOME}/fetched-inputs.json"
_DELIVERY = 30.0  # Seconds without a sign of the client that was to bring a job's files.
_staged: dict[str | None, Staged] = {}  # By environment, for a warm pod.


def await_word(home: Home, job: str, patience: float) -> dict[str, str] | None:
    """A client's word, for as long as one keeps showing that it is there."""
    seen, deadline = stamp(FETCHING), time.monotonic() + patience
    while not os.path.exists(path := word_on(home, job)):
        if (mark := stamp(FETCHING) or seen) != seen:
            seen, deadline = mark, time.monotonic() + max(patience, 20)
        if time.monotonic() > deadline:
            return None
        time.sleep(0.02)
    said = dict(read_json(path))
    discard(path)
    return said


class PodSetup:
    def __init__(self, home: Home, order: Order, reporter: Reporter) -> None:
        self._home, self._order, self._reporter = home, order, reporter
        record = Record.from_json(order.record)
        # The cluster has seen to these, or an image to the environment.
        options = {**record.options, "mounts": order.mounts, "after": ()}
        code = record.code._replace(environment=None) if order.environment else record.code
        self.record = replace(record, options=options, code=code)
        uv = f"{HOME}/tools/uv"
        self.staging = Staging("", "", None, sys.executable, None, ROOT, order.indexes, uv)
        self._sent = order.sent
        # What the attempt began with. None if the files of earlier attempts did not come.
        self.earlier: Manifest | None = {}

    def _stager(self) -> Stager:
        from farside.node.staging.main import Stager

        staging = self.staging._replace(sent=self._sent)
        return Stager(self._home, self.record, staging, self._reporter)

    @cached_property
    def store(self) -> Store | None:
        if not (url := self._order.store):
            return None
        if url.startswith("pvc:"):
            folder = "/".join([CLAIM, *url.split("/")[3:]])
            check_writable(folder)
            return FolderStore(folder)
        from farside.state.bucket import Bucket

        self._stager().provide("obstore")
        login = dict(self._order.store_login)
        for name in os.listdir(STORE_LOGIN) if os.path.isdir(STORE_LOGIN) else ():
            if name.endswith(".json"):
                login["application_credentials"] = f"{STORE_LOGIN}/{name}"
            elif name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                login[name] = read_bytes(f"{STORE_LOGIN}/{name}").decode().strip()
        return Bucket(url, login)

    def set_up(self) -> None:
        """The pod's variables are those of its stager, and the ground of its jobs'."""
        if self._order.setup:
            from farside.backends.host.login_env import environment_after

            os.environ.update(environment_after(self._order.setup))

    def fetch_inputs(self) -> dict[str, str]:
        self.set_up()
        os.environ.update({**self.record.spec.env, **self._order.secrets})
        inputs, stager = self.record.spec.inputs, self._stager()
        return {name: stager.input(name) for name, source in inputs.items() if is_remote(source)}

    def _await_delivery(self) -> None:
        """Wait for a client to bring the job's code, or what its earlier attempts left."""
        said = await_word(self._home, self.record.id, _DELIVERY)
        if said is None and self._order.delivered:
            raise TargetError(
                "Its files were to come from its submitter, which was gone when its pod "
                "started; set the target's `store`."
            )
        if said is None:
            self.earlier = None
            self._reporter.note(
                "This attempt starts without what earlier ones wrote, since no client brought "
                "that; set the target's `store`."
            )
        elif self._order.delivered:
            self._sent = said

    def unpack(self, attempt: int, leads: bool) -> Staged:
        """A node that does not lead gets the job's files from the one that does."""
        home, record, order = self._home, self.record, self._order
        self.set_up()
        lacks_earlier = leads and attempt > 1 and not order.store
        if order.delivered or lacks_earlier:
            self._await_delivery()
        if store := self.store:
            if leads and StoredJob(store, record.id).summary(attempt):  # Its Job has been resumed.
                os._exit(AGAIN)
            unload(store, order.stored_artifacts, home)
            restore_inputs(store, home, record)
            if leads:
                restore_files(store, home, record, attempt)
        if attempt > 1 and (restored := Archive.read(home.job(record.id) / RESTORED)):
            self.earlier = restored.manifest
        fetched = json.loads(read_bytes(FETCHED_INPUTS) or "{}")
        discard(FETCHED_INPUTS)
        if "error" in fetched:
            raise TargetError(fetched["error"])
        if record.spec.inputs or not (staged := _staged.get(record.code.environment)):
            plain = not (record.spec.inputs or record.code.environment)
            staged = Staged() if plain else self._stager().stage(fetched.get("paths", {}))
            _staged[record.code.environment] = staged._replace(inputs={})
        if order.environment:
            python = f"{order.environment}/bin/python"
            return staged._replace(python=python, environment=order.environment)
        return staged._replace(python=staged.python or sys.executable)
