"""A client's dealings with held Jobs: handing them to a chain controller, and letting them go."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from http import HTTPStatus

from farside.backends.api import WATCHER_NOTE, Say
from farside.backends.kubernetes import jobs, rbac
from farside.backends.kubernetes.api import Api, Json, Refused
from farside.backends.kubernetes.chain_controller import ChainController
from farside.backends.kubernetes.node import holds
from farside.backends.kubernetes.node.contract import QUEUE_LABEL, job_name
from farside.backends.kubernetes.node.holds import Hold
from farside.backends.kubernetes.offers import KubernetesOffer
from farside.backends.kubernetes.submit_record import SubmitRecord
from farside.model.record import Record
from farside.model.status import State
from farside.state.delivery import Delivery
from farside.state.home import Home

_THE_ROLE = "the Role that `farside doctor` prints"
_NO_STORE = (
    "With a `store` for the target, such as pvc://CLAIM or s3://BUCKET/PREFIX, a step's value and "
    "files reach the next inside the cluster."
)

_notes_said: set[str] = set()  # By this process.


def _has_succeeded(home: Home, id: str) -> bool:
    ending = home.job(id).progress().ended
    return ending is not None and ending.state == State.SUCCEEDED


def _patch_as_seen(api: Api, job: Json, patch: Json) -> bool:
    """Apply a patch that names the Job's version. False if another has changed it first."""
    try:
        api.patch(f"jobs/{job['metadata']['name']}", patch)
    except Refused as refusal:
        if refusal.status != HTTPStatus.CONFLICT:
            raise
        return False
    return True


def let_go(api: Api, job: Json) -> bool:
    """Let a held Job have its pods. False if it has changed since it was read."""
    if holds.has_been_let_go(job):
        return True
    if not holds.is_held(job):  # In format 1, a Job is held by being suspended.
        jobs.unsuspend(api, job["metadata"]["name"], job["metadata"]["labels"].get(QUEUE_LABEL))
        return True
    if not _patch_as_seen(api, job, holds.release_patch(job)):
        return False
    jobs.dismiss_controller(api, job)
    return True


def _awaits_delivery(home: Home, record: Record) -> bool:
    """Whether a job has yet to get all that its `external` dependencies have left."""
    if not record.external:
        return False
    delivery = Delivery.read(home.job(record.id))
    return not delivery or bool(delivery.ending or delivery.inputs)


def tell_controller(api: Api, home: Home, record: Record, job: Json) -> None:
    """Take off a Job's hold what is known here to be over. A Job that has succeeded may soon go."""
    hold = holds.hold_of(job)
    if not hold or not holds.controller_of(job):
        return
    current = hold._replace(
        after=[id for id in hold.after if not _has_succeeded(home, id)],
        awaits_delivery=_awaits_delivery(home, record),
    )
    if current != hold:
        _patch_as_seen(api, job, holds.update_patch(job, current))


class HandOver:
    """Gives the held Jobs of one batch to a controller, and says why any still need a client."""

    def __init__(self, home: Home, api: Api, offer: KubernetesOffer, say: Say | None) -> None:
        self._home = home
        self._api = api
        self._offer = offer
        self._say = say

    def run(self, records: Sequence[Record]) -> None:
        if not self._offer.store and any(map(self._reads_another_pod, records)):
            self._say_once(_NO_STORE)
        wanted = {record.id: hold for record in records if (hold := self._hold_for(record))}
        if not wanted:
            return
        template = self._offer.controller
        if not template:
            self._explain(
                f"The cluster does that if the target's `service_account` has {_THE_ROLE}."
            )
            return
        if not self._may_account_control():
            return
        awaited = {id for hold in wanted.values() for id in hold.after}
        warm = set(filter(self._is_in_warm_pod, awaited))
        if warm:
            self._explain(
                "The cluster cannot see a job end in a warm pod; give that step `keep_warm=0`."
            )
        visible = {id: hold for id, hold in wanted.items() if warm.isdisjoint(hold.after)}
        try:
            self._give(visible, template)
        except Refused as refusal:
            self._explain(f"The pod that would do that in the cluster was refused. {refusal}")

    def _hold_for(self, record: Record) -> Hold | None:
        """What a job waits for. None if it waits for nothing that a controller could see."""
        submitted = SubmitRecord.read(self._home, record.id)
        if not submitted or not submitted.held or not self._home.is_away(record.id):
            return None
        in_cluster = [id for id in record.spec.after if id not in record.external]
        awaited = [id for id in in_cluster if not _has_succeeded(self._home, id)]
        if not (awaited or record.parallel):
            return None
        if submitted.delivered:
            self._explain("Its files come from here too, unless the target has a `store`.")
            return None
        return Hold(
            after=awaited,
            submitted=record.submitted,
            parallel=record.parallel,
            queue_timeout=record.spec.queue_timeout,
            awaits_delivery=_awaits_delivery(self._home, record),
        )

    def _give(self, wanted: Mapping[str, Hold], template: Json) -> None:
        """Label each Job with its controller, and then see that this runs."""
        controller = None
        for id, hold in wanted.items():
            path = f"jobs/{job_name(id)}"
            if not controller and (job := self._api.read(path)):
                controller = ChainController(self._api, template, job, self._home.identity())
            if controller:
                self._api.patch(path, holds.hand_over_patch(hold, controller.name))
        if controller:
            controller.ensure_running()

    def _may_account_control(self) -> bool:
        """Whether a controller is worth starting. It is, if the account's rights cannot be seen."""
        account = self._offer.settings["service_account"]
        missing = rbac.missing_controller_rights(self._api, account)
        if missing is None:
            self._say_once(
                f"A waiting job goes on without this computer only if the service account "
                f"{account} has {_THE_ROLE}. farside can check that once you have that Role too."
            )
        elif missing:
            self._explain(
                f"The cluster would do that, but the service account {account} may not "
                f"{', '.join(missing)}; give it {_THE_ROLE}."
            )
        return not missing

    def _is_in_warm_pod(self, id: str) -> bool:
        """Whether a job's pod outlasts it, so that only its log tells of its ending."""
        submitted = SubmitRecord.read(self._home, id)
        if not submitted:
            return False
        return submitted.host != id or bool(self._home.job(id).record().spec.keep_warm)

    def _reads_another_pod(self, record: Record) -> bool:
        """Whether this computer brings a job the value or files of another on Kubernetes."""
        sources = {id for id, _ in record.external_inputs.values()}
        return any(SubmitRecord.read(self._home, id) for id in sources)

    def _explain(self, cause_and_cure: str) -> None:
        self._say_once(f"{WATCHER_NOTE} {cause_and_cure}")

    def _say_once(self, note: str) -> None:
        if self._say and note not in _notes_said:
            _notes_said.add(note)
            self._say(note)
