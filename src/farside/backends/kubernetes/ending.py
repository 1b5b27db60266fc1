"""Records the ending of an attempt whose pod has not reported one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from farside.backends.kubernetes import diagnosis, needs
from farside.backends.kubernetes.api import Json
from farside.backends.kubernetes.job_objects import SUSPENDED, UNREAD, JobObjects
from farside.backends.kubernetes.pod_status import has_run, is_over_or_gone
from farside.model import endings
from farside.model.errors import TargetError
from farside.model.presence import Waiting
from farside.model.record import Record
from farside.model.status import Reason, Status
from farside.state.discovered import is_discovered
from farside.state.job_folder import AGENT_EVENTS, JobFolder, in_attempt


@dataclass(frozen=True)
class EndingRecorder:
    """Ends one attempt, and deletes a Job that would otherwise go on."""

    objects: JobObjects
    record: Record
    attempt: int
    pod: Json | None
    ending_of_removed: Callable[[], Status]

    @property
    def _folder(self) -> JobFolder:
        return self.objects.replica.folder

    @property
    def _is_pod_over(self) -> bool:
        return not self.pod or is_over_or_gone(self.pod)

    def end(self, ending: Status) -> Waiting | None:
        """Record the ending, unless the store has a better one or cannot be asked."""
        objects = self.objects
        # A Job that is gone may have been let go by its controller, and have outlived its `ttl`.
        is_held = objects.submitted.held and objects.job is not None
        may_have_run = not is_held and (not self.pod or has_run(self.pod))
        if self._is_pod_over and may_have_run and ending.reason != Reason.SETUP:
            try:
                objects.replica.apply_stored_summaries()
            except TargetError as problem:
                objects.mark(self.attempt, UNREAD)
                if not self._folder.cancelled():
                    why = "Its pod has gone, and its ending may be in its store."
                    return Waiting(f"{why} {problem}")
        if objects.replica.is_past(self.attempt):
            return None
        if is_discovered(self._folder) and objects.has_later_attempt(self.attempt):
            self._record_missed()
        else:
            self._record(self._as_told(ending))
        return None

    def _record_missed(self) -> None:
        """Record an attempt that was retried before this computer could see how it ended."""
        ending = endings.lost("It was retried before this computer saw how it ended.")
        self._folder.make(in_attempt(self.attempt))
        usage = self._folder.progress().usage
        self._folder.end(AGENT_EVENTS, endings.of_attempt(ending, self.attempt, usage), retry={})

    def _as_told(self, ending: Status) -> Status:
        """The ending that another computer gave as it deleted the Job, or else this one."""
        objects = self.objects
        if objects.is_guest or objects.job or self._folder.cancelled():
            return ending
        farewell = needs.read_farewell(objects.api, needs.own_need(objects.home, objects.id))
        if not farewell:
            return ending
        return farewell.ending or self.ending_of_removed()

    def _record(self, ending: Status) -> None:
        objects = self.objects
        was_suspended = ending is diagnosis.SUSPENDED
        if was_suspended:
            objects.mark(self.attempt, SUSPENDED)
        was_placed = bool(objects.ran_in(self.attempt))
        could_not_start = ending.reason == Reason.SETUP and not was_placed
        # With no Job left to copy, nothing can follow.
        can_follow = (self._is_pod_over or could_not_start) and objects.job is not None
        most_memory = objects.submitted.most_memory
        objects.replica.end(
            ending, self.attempt, most_memory, was_placed=was_placed, again=can_follow
        )

        would_make_another_pod = self.record.spec.retries or was_suspended
        is_job_over = self.pod and self._is_pod_over and not would_make_another_pod
        final_ending = self._folder.progress().ended
        if final_ending and not objects.is_guest and not is_job_over:
            farewell = needs.Farewell(ending=final_ending)
            needs.delete_jobs(objects.api, objects.home, objects.id, farewell)
