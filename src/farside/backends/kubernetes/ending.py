"""Records the ending of an attempt whose pod has not reported one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from farside.backends.kubernetes import diagnosis, needs, ruling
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
        """Record the ending, unless the store or another computer has one, or cannot be asked."""
        objects = self.objects
        told = ruling.read_on_volume(objects)
        # A Job that is gone may have been let go by its controller, and have outlived its `ttl`.
        is_held = objects.submitted.held and objects.job is not None
        may_have_run = not is_held and (not self.pod or has_run(self.pod))
        if self._is_pod_over and may_have_run and ending.reason != Reason.SETUP:
            try:
                objects.replica.apply_stored_summaries()
                if not objects.replica.is_past(self.attempt):
                    told = told or ruling.read_in_store(objects)
            except TargetError as problem:
                objects.mark(self.attempt, UNREAD)
                if not self._folder.cancelled():
                    why = "Its pod has gone, and its ending may be in its store."
                    return Waiting(f"{why} {problem}")
        if objects.replica.is_past(self.attempt):
            return None

        told = told or self._farewell_ending()
        if told:
            was_retried = told.attempt > self.attempt
        else:
            was_retried = is_discovered(self._folder) and objects.has_later_attempt(self.attempt)
        if was_retried:
            self._record_missed()
        else:
            self._record(told or ending, is_final=told is not None)
        return None

    def _record_missed(self) -> None:
        """Record an attempt that was retried before this computer could see how it ended."""
        ending = endings.lost("It was retried before this computer saw how it ended.")
        self._folder.make(in_attempt(self.attempt))
        usage = self._folder.progress().usage
        self._folder.end(AGENT_EVENTS, endings.of_attempt(ending, self.attempt, usage), retry={})

    def _farewell_ending(self) -> Status | None:
        """The ending that another computer gave as it deleted the Job, if any."""
        objects = self.objects
        if objects.is_guest or objects.job:
            return None
        farewell = needs.read_farewell(objects.api, needs.own_need(objects.home, objects.id))
        if not farewell:
            return None
        if farewell.ending or self._folder.cancelled():
            return farewell.ending
        return self.ending_of_removed()

    def _record(self, ending: Status, *, is_final: bool) -> None:
        objects = self.objects
        was_suspended = ending is diagnosis.SUSPENDED
        if was_suspended:
            objects.mark(self.attempt, SUSPENDED)
        was_placed = bool(objects.ran_in(self.attempt))
        could_not_start = ending.reason == Reason.SETUP and not was_placed
        # With no Job left to copy, nothing can follow.
        can_follow = (self._is_pod_over or could_not_start) and objects.job is not None
        again = can_follow and not is_final
        most_memory = objects.submitted.most_memory
        objects.replica.end(ending, self.attempt, most_memory, was_placed=was_placed, again=again)

        would_make_another_pod = self.record.spec.retries or was_suspended
        is_job_over = self.pod and self._is_pod_over and not would_make_another_pod
        final_ending = self._folder.progress().ended
        if not final_ending:
            return
        would_go_on = not objects.is_guest and not is_job_over
        if objects.job:
            ruling.announce(objects, final_ending, delete_jobs=would_go_on)
        elif would_go_on:  # A submit may have made its Job since this look began.
            needs.delete_jobs(objects.api, objects.home, objects.id, needs.Farewell(final_ending))
