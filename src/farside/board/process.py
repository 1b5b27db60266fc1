"""The board's process: TensorBoard, and for each target a thread that feeds it.

It leaves when it has no job left to show.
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

_PAUSE = 1.0  # Seconds between rounds, at the least.
_REST = 10.0  # After trouble.


def _launch(runs: str, port: int | None) -> str:
    from tensorboard import program

    class PrivateServer(program.WerkzeugServer):  # type: ignore[misc]
        def verify_request(self, connection: socket.socket, address: object) -> bool:
            return ports.is_own(connection)

    tensorboard = program.TensorBoard(server_class=program.with_port_scanning(PrivateServer))
    tensorboard.configure(
        logdir=runs,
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


class _Feeder(threading.Thread):
    """For the jobs of one target, so that its trouble holds up no other."""

    def __init__(self, runs: str) -> None:
        super().__init__(daemon=True)
        self.wanted: frozenset[Handle] = frozenset()
        self._runs = runs
        self._shown, self._complete = frozenset[Handle](), set[Handle]()

    def run(self) -> None:
        while True:
            began, pause = time.monotonic(), _REST
            try:
                pause = _PAUSE if self._round() else _REST
            except Error as problem:
                print(problem, file=sys.stderr)
            except Exception:
                log_exception()
            time.sleep(max(pause, min(time.monotonic() - began, _REST)))

    def _round(self) -> bool:
        """False if some job's files could not be had."""
        before, self._shown, sound = self._shown, self.wanted, True
        self._complete &= self._shown
        for handle in before - self._shown:
            remove_tree(f"{self._runs}/{run_name(handle)}")
        handles = list(self._shown - self._complete)
        for handle, status in zip(handles, statuses(handles)):
            try:
                if status.state != State.QUEUED or status.attempt > 1:
                    catch_up(handle, f"{self._runs}/{run_name(handle)}")
                if status.state.final:  # It was before the copy began, so nothing can follow.
                    self._complete.add(handle)
            except (Error, OSError) as problem:
                print(f"job {handle.id}: {problem}", file=sys.stderr)
                sound = False
        return sound


def _serve(board: Board) -> None:
    handles, feeders = dict[str, Handle](), dict[str, _Feeder]()
    while jobs := board.jobs():
        handles = {job: handles[job] for job in jobs & handles.keys()}
        for job in jobs - handles.keys():
            with contextlib.suppress(Error):  # It has just been removed.
                handles[job] = Handle(board.home, JobStore(board.home).record(job))
        for url in {handle.record.url for handle in handles.values()} | feeders.keys():
            feeder = feeders.get(url) or feeders.setdefault(url, _Feeder(board.runs))
            feeder.wanted = frozenset(h for h in handles.values() if h.record.url == url)
            if not feeder.ident:
                feeder.start()
        time.sleep(_PAUSE / 2)


def main() -> None:
    lock, port, board = int(sys.argv[1]), json.loads(sys.argv[2]), Board(Home(sys.argv[3]))
    os.set_inheritable(lock, False)
    write_json(board.facts, {"pid": os.getpid()})
    board.home.make(board.runs)
    write_json(board.facts, {"pid": os.getpid(), "address": _launch(board.runs, port)})
    while True:
        _serve(board)
        with board.turn():
            if not board.jobs():  # Else one came just now.
                with contextlib.suppress(OSError):
                    remove_tree(board.folder)
                os.close(lock)
                os._exit(0)
