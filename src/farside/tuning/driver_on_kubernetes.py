"""A driver in a pod."""

from __future__ import annotations

import base64
import itertools
import json
from functools import cached_property
from typing import Any

from farside.backends.api import SetupResources
from farside.backends.kubernetes.api import Api, api_at
from farside.backends.kubernetes.informer import select
from farside.backends.kubernetes.manifest import JOB, OURS, owner
from farside.backends.kubernetes.node.main import own_order
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.backends.sync.replica import Replica
from farside.client.placement import Placement
from farside.client.targets import Target
from farside.model.errors import SpecError
from farside.model.spec import Options
from farside.model.stored import from_fields
from farside.state.home import Home
from farside.tuning.driver_site import RemoteDriverSite
from farside.tuning.ledger import LedgerRow, Run

_PAGE = 250  # Rows in one Secret.
_UNTIL_FETCHED = 10 * 365 * 86400  # Seconds. The submitter shortens it once it has a trial.


class PodDriverSite(RemoteDriverSite):
    """A pod's disk goes with it, so the ledger is also in Secrets that the driver's Job owns."""

    def __init__(self, target: Target) -> None:
        # With no store, a finished Job is all that the submitter can read a trial from.
        self.keeps_outputs = "store" in target.settings
        kept = {} if self.keeps_outputs else {"ttl": _UNTIL_FETCHED}
        super().__init__(target._replace(url="k8s", settings={**kept, **target.settings}))
        self._rows = 0

    @staticmethod
    def required_options(at: Placement, asked: Options) -> dict[str, Any]:
        settings = {**at.offer.detail.settings, **asked.get("kubernetes", {})}
        if "service_account" not in settings:
            raise SpecError(
                "driver: in the cluster it needs a service account with the Role that `farside "
                "doctor` prints. Name one in the target's `service_account`, or in "
                "driver={'on': 'target', 'kubernetes': {'service_account': NAME}}."
            )
        bucket = "://" in (at.offer.detail.store or "").removeprefix("pvc://")
        connected = settings.get("store") in settings.get("connections", {})
        return {
            "packages": ["optuna", "kubernetes", *["boto3", "obstore"] * bucket],
            "kubernetes": {"service_account": settings["service_account"]},
            "image": at.target.defaults.get("image"),
            **({"connections": [settings["store"]]} if connected else {}),
        }

    @staticmethod
    def adopt(home: Home, run: Run) -> None:
        if run.placed:
            from_fields(SubmitRecord, run.placed).write(home, run.job)
            ending = run.ending
            # It left no trace.
            if ending and ending.attempt == 1 and not ending.usage.wall_seconds:
                Replica(home, run.job, None).end(ending, 1, 0, was_placed=False, again=False)

    @cached_property
    def _api(self) -> Api:
        return api_at(None, "")

    def _page(self, number: int) -> str:
        return f"farside-{self.id}-ledger-{number}"

    def read_ledger(self) -> list[LedgerRow]:
        rows: list[LedgerRow] = []
        for number in itertools.count():
            if not (page := self._api.patch(f"secrets/{self._page(number)}", {})):
                break
            rows += [json.loads(base64.b64decode(page["data"][n])) for n in sorted(page["data"])]
        for row in rows:  # The last pod's log may be gone too.
            super().note(row)
        self._rows = len(rows)
        return rows

    def note(self, row: LedgerRow) -> None:
        number, line = divmod(self._rows, _PAGE)
        brief = json.dumps({name: value for name, value in row.items() if name != "curve"})
        body: dict[str, Any] = {"data": {f"{line:04}": base64.b64encode(brief.encode()).decode()}}
        if not self._api.patch(f"secrets/{self._page(number)}", body):
            owners = list(map(owner, select(self._api, "jobs", JOB, [self.id])))
            about = {"name": self._page(number), "labels": OURS, "ownerReferences": owners}
            self._api.create("secrets", {**body, "metadata": about})
        self._rows += 1
        super().note(row)

    def placed(self, job: str) -> dict[str, Any] | None:
        placed = SubmitRecord.read(self.home, job)
        if placed and placed.ttl == _UNTIL_FETCHED:
            placed = placed._replace(usual_ttl=True, ttl=None)
        return placed and placed._asdict()

    def clean_up_trial(self, run: Run) -> None:
        for secret in (run.placed or {}).get("secrets", ()):  # Each has its own copy of the code.
            self._api.delete(f"secrets/{secret}")

    def setup_resources(self) -> SetupResources:
        return SetupResources(indexes=own_order().indexes)
