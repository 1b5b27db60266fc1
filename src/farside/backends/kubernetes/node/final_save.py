"""In a pod: sees that all that an attempt has left outlasts the pod, or else says what does not."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from farside.backends.kubernetes.node.contract import OFFER, Order
from farside.backends.kubernetes.node.log_writer import LogWriter
from farside.backends.kubernetes.node.setup import await_word
from farside.backends.sync.node.mirror import Mirror, add_to_message
from farside.backends.sync.node.summary import WHOLE, summarize
from farside.model import endings
from farside.model.errors import Error
from farside.model.status import Reason, State, Status
from farside.model.units import count_of, format_size
from farside.node.workdir.archive import Archive
from farside.node.workdir.manifest import Manifest
from farside.node.workdir.saves import Save, Saves
from farside.node.workdir.view import FileView
from farside.state.files import write_json
from farside.state.home import Home
from farside.state.job_folder import RESULT, RESULTS, JobFolder, in_attempt

_STORE_PAUSES = (0, 2, 10, 30)  # Seconds before each try.
_OFFER_SECONDS = 5.0  # For a client to show itself, before the offer is repeated or withdrawn.


class FinalSave:
    """The store or the volume takes everything, and the pod's log whatever is small.

    With neither, or if that fails, the pod waits for a client to fetch the rest. A pod that has
    GPUs, or is being stopped, waits only for a client that is there at once.
    """

    def __init__(
        self,
        home: Home,
        folder: JobFolder,
        attempt: int,
        order: Order,
        log_writer: LogWriter,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._home = home
        self._folder = folder
        self._attempt = attempt
        self._order = order
        self._log_writer = log_writer
        self._is_stopping = is_stopping
        self._record = folder.record()

    def run(self, mirror: Mirror | None, earlier: Manifest | None) -> None:
        """`earlier` is what the attempt began with, or None if that did not come."""
        problem = self._store(mirror) if mirror else None
        is_stored = mirror is not None and problem is None
        save = mirror.final_save if mirror and is_stored else self._look_at_files(earlier or {})
        archive = self._archive(save, has_earlier=earlier is not None)
        while self._log_writer.relay():
            pass
        summary = summarize(self._folder, self._attempt, over=True)
        whole = {file: size for file, size in summary.sizes.items() if file in WHOLE}
        outputs = FileView.of(self._record, archive.manifest).outputs().values()
        # A store that has failed holds an earlier save, which is all that a client can read of it.
        listed = archive._replace(complete=False) if problem else archive
        left = self._log_writer.carry(whole, listed, first=set(outputs))
        # The log of a pod that is deleted goes with it, and a retry gets its files from a client.
        is_urgent = self._is_stopping() or not self._folder.progress().ended
        if is_stored or not (left or (is_urgent and archive.manifest)):
            return
        write_json(self._folder / in_attempt(self._attempt, OFFER), archive.to_json())
        if self._wait_for_client() or not left:
            return
        fate = f"could not be stored. {problem}"
        if problem is None:
            fate = (
                "went with the pod, since no client came to fetch that. "
                "Set the target's `store`, or stay attached."
            )
        self._record_loss(left, set(outputs), fate)

    def _store(self, mirror: Mirror) -> str | None:
        """What went wrong, if anything."""
        problem = None
        for pause in _STORE_PAUSES:
            if not self._is_stopping():
                time.sleep(pause)
            try:
                mirror.copy(over=True)
                return None
            except (Error, OSError) as error:
                problem = str(error)
        return problem

    def _look_at_files(self, earlier: Manifest) -> Save | None:
        """The files that are fit to keep, with none of them copied."""
        saves = Saves(self._folder, self._attempt, earlier, self._record.spec.max_kept_size)
        if not saves.is_ready():
            return None
        save = saves.make(lambda name, file, size: None, over=True)
        if loss := saves.describe_loss(save):
            add_to_message(self._folder, self._attempt, loss)
        return save

    def _archive(self, save: Save | None, *, has_earlier: bool) -> Archive:
        """The job's own folder as an archive, less the files of which an earlier version counts."""
        if save is None:  # The attempt never began.
            return Archive(self._folder.path, {}, self._record.cwd, complete=self._attempt == 1)
        outdated = save.files.keys() & {*save.held_back, *save.too_large}
        manifest = {name: entry for name, entry in save.manifest.items() if name not in outdated}
        is_complete = has_earlier and not outdated
        return Archive(self._folder.path, manifest, self._record.cwd, is_complete)

    def _wait_for_client(self) -> bool:
        """Whether one came, and fetched everything."""
        summary = summarize(self._folder, self._attempt, over=True)
        offer = summary.without_ending()._replace(offer=True)
        warm_until = time.monotonic() + (self._record.spec.keep_warm or 0)
        has_gpus = self._order.gpus[1] > 0 or self._record.spec.tpus is not None
        while True:
            self._log_writer.tell(offer)
            if await_word(self._home, self._record.id, _OFFER_SECONDS) is not None:
                return True
            if self._is_stopping() or (has_gpus and time.monotonic() > warm_until):
                return False

    def _record_loss(self, left: dict[str, int], outputs: set[str], fate: str) -> None:
        """A job whose result or outputs are gone has not succeeded."""
        kinds = []
        if RESULT in left or RESULTS in left:
            kinds.append("result")
        if count := len(outputs.intersection(left)):
            kinds.append(count_of(count, "output"))
        is_needed = bool(kinds)
        if count := len(left.keys() - outputs - set(WHOLE)):
            kinds.append(count_of(count, "other file" if kinds else "file"))
        loss = f"Its {' and '.join(kinds or ['traceback'])} ({format_size(sum(left.values()))})"

        def amended(status: Status) -> Status:
            message = f"{status.message} {loss} {fate}"
            has_result = status.state == State.SUCCEEDED or status.reason == Reason.EXCEPTION
            if is_needed and has_result:
                status = endings.of_attempt(endings.lost(""), status.attempt, status.usage)
            return replace(status, message=message)

        self._folder.amend(self._attempt, amended)
