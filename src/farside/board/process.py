"""The board's process: TensorBoard, and for each target a thread that copies event files to it.

The process leaves when it has no job left to show.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time

from farside.board.control import Board
from farside.board.event_files import catch_up, run_name
from farside.client.handle import Handle, statuses
from farside.model.errors import Error
from farside.model.status import State
from farside.node import ports
from farside.state.disk_full import log_exception
from farside.state.files import remove_tree, write_json
from farside.state.home import Home
from farside.state.job_index import JobStore

# Seconds between two rounds of copying. The longest pause is the one after trouble.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 10.0
_JOB_LIST_INTERVAL = 0.5  # Seconds between two readings of which jobs to show.


def main() -> None:
    """Run the board. The arguments are the descriptor of its lock, its port as JSON, and a home."""
    lock = int(sys.argv[1])
    port = json.loads(sys.argv[2])
    board = Board(Home(sys.argv[3]))
    os.set_inheritable(lock, False)

    # The id comes first, so that `stop` works while TensorBoard is still starting.
    write_json(board.info_file, {"pid": os.getpid()})
    board.home.make(board.runs_folder)
    address = _launch_tensorboard(board.runs_folder, port)
    write_json(board.info_file, {"pid": os.getpid(), "address": address})

    while True:
        _follow_jobs(board)
        with board.locked():
            if board.jobs():  # One came just now.
                continue
            with contextlib.suppress(OSError):
                remove_tree(board.folder)
            os.close(lock)
            os._exit(0)


def _launch_tensorboard(runs_folder: str, port: int | None) -> str:
    """Start TensorBoard in a thread of this process, and return its address."""
    from tensorboard import program

    class PrivateServer(program.WerkzeugServer):  # type: ignore[misc]
        """TensorBoard's server, closed to the other users of this machine."""

        def verify_request(self, connection: socket.socket, address: object) -> bool:
            return ports.is_own(connection)

    tensorboard = program.TensorBoard(server_class=program.with_port_scanning(PrivateServer))
    tensorboard.configure(
        logdir=runs_folder,
        host=ports.LOOPBACK,
        load_fast="false",  # The fast loader has a port of its own, which any user could read.
        port=port,
        reload_interval=1,
        reload_multifile=True,  # Several ranks may write in one folder.
        reload_multifile_inactive_secs=-1,
    )
    try:
        return str(tensorboard.launch())
    except program.TensorBoardServerException as problem:
        sys.exit(f"{problem.msg}; choose another with --port")


def _follow_jobs(board: Board) -> None:
    """Keep each target's copier supplied with its jobs, until the board has none left."""
    handles: dict[str, Handle] = {}  # By job id.
    copiers: dict[str, _EventCopier] = {}  # By the target's URL.
    while jobs := board.jobs():
        handles = _handles_of(jobs, board.home, known=handles)
        # A copier whose last job is gone must be told so too.
        urls = {handle.record.url for handle in handles.values()} | copiers.keys()
        for url in urls:
            on_target = frozenset(handle for handle in handles.values() if handle.record.url == url)
            if url in copiers:
                copiers[url].wanted = on_target
            else:
                copiers[url] = _EventCopier(board.runs_folder, wanted=on_target)
                copiers[url].start()
        time.sleep(_JOB_LIST_INTERVAL)


def _handles_of(jobs: set[str], home: Home, known: dict[str, Handle]) -> dict[str, Handle]:
    """A handle for each job that still exists, by its id. Those in `known` are used again."""
    handles = {}
    for job in jobs:
        if job in known:
            handles[job] = known[job]
        else:
            with contextlib.suppress(Error):  # It has just been removed.
                handles[job] = Handle(home, JobStore(home).record(job))
    return handles


class _EventCopier(threading.Thread):
    """Copies the event files of the jobs on one target, so that its trouble holds up no other."""

    def __init__(self, runs_folder: str, wanted: frozenset[Handle]) -> None:
        super().__init__(daemon=True)
        self.wanted = wanted  # The main thread may replace this at any time.
        self._runs_folder = runs_folder
        self._shown: frozenset[Handle] = frozenset()  # `wanted`, as of this round's start.
        self._complete: set[Handle] = set()  # The jobs that have ended, and are copied in full.

    def run(self) -> None:
        while True:
            began = time.monotonic()
            went_well = self._try_round()
            duration = time.monotonic() - began
            if went_well:  # After a slow round, pause for as long as it took.
                time.sleep(max(_SHORTEST_PAUSE, min(duration, _LONGEST_PAUSE)))
            else:
                time.sleep(_LONGEST_PAUSE)

    def _try_round(self) -> bool:
        """Bring the copies up to date. False after any trouble, which is logged."""
        try:
            self._update_shown()
            return self._copy_new_events()
        except Error as problem:
            print(problem, file=sys.stderr)
        except Exception:
            log_exception()
        return False

    def _update_shown(self) -> None:
        """Take up the jobs that are wanted, and delete the copies of those that no longer are."""
        shown_before = self._shown
        self._shown = self.wanted
        self._complete &= self._shown
        for handle in shown_before - self._shown:
            remove_tree(self._run_folder(handle))

    def _copy_new_events(self) -> bool:
        """Copy what the jobs have written since. False if some job's files could not be had."""
        all_copied = True
        handles = list(self._shown - self._complete)
        for handle, status in zip(handles, statuses(handles)):
            try:
                has_started = status.state != State.QUEUED or status.attempt > 1
                if has_started:
                    catch_up(handle, self._run_folder(handle))
                if status.state.final:  # It ended before the copy began, so nothing can follow.
                    self._complete.add(handle)
            except (Error, OSError) as problem:
                print(f"job {handle.id}: {problem}", file=sys.stderr)
                all_copied = False
        return all_copied

    def _run_folder(self, handle: Handle) -> str:
        return f"{self._runs_folder}/{run_name(handle)}"
