"""Kills farside's processes, and only those that serve the campaign's own state folders."""

import contextlib
import json
import os
from pathlib import Path

import psutil

MODULES = {
    "agent": ["farside.node.agent.boot"],
    "allocation": ["farside.backends.batch.node.allocation"],
    # Runners and their jobs are forks of these.
    "forkserver": ["farside.node.agent.forkserver", "farside.node.agent.script_forkserver"],
    "watcher": ["farside.client.watcher_process"],
}
_GONE = (psutil.Error, ProcessLookupError, FileNotFoundError)


class OwnProcesses:
    """The processes that name a path below one of `folders`, or run in one of our containers.

    `mounts()` has a text for each of those containers that is in no other's table of mounts.
    """

    def __init__(self, folders, mounts=list):
        self._folders = [f"{folder}/" for folder in folders]
        self._mounts = mounts

    def find(self, role):
        """Those of a role: a name in `MODULES`, or `runner` for a runner that has an attempt."""
        modules = MODULES["forkserver" if role == "runner" else role]
        mounts = self._mounts()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(*_GONE):
                is_ours = _runs(process, modules) and self._is_ours(process, mounts)
                if is_ours and _has_role(process, role):
                    found.append(process)
        return found

    def kill(self, chance, role):
        found = self.find(role)
        return bool(found) and _kill(chance.choice(found))

    def kill_driver(self, chance, home):
        """Kill the process of a sweep's driver, and leave its runner."""
        runners = {runner.pid: runner for runner in self.find("runner")}
        for events in _events_of_drivers(home):
            with contextlib.suppress(*_GONE):
                runner = runners.get(_runner_in(events))
                children = runner.children() if runner else []
                if children and _runner_in(events):  # The runner has not gone on to another job.
                    return _kill(children[0])
        return False

    def _is_ours(self, process, mounts):
        if any(f"{word}/".startswith(tuple(self._folders)) for word in process.cmdline()):
            return True
        try:
            table = Path(f"/proc/{process.pid}/mountinfo").read_text()
        except OSError:  # One that is exiting has no mounts, and gives EINVAL.
            return False
        return any(mount in table for mount in mounts)


def _runs(process, modules):
    command = " ".join(process.cmdline())
    return any(
        f"from {name} import main" in command or f"-m {name} " in command for name in modules
    )


def _has_role(process, role):
    """Tell the forks apart: a runner leads a session, and a job's process leads a group."""
    if role == "runner":
        return os.getsid(process.pid) == process.pid and bool(process.children())
    if role == "forkserver":
        leads_a_group = os.getpgid(process.pid) == process.pid
        return not leads_a_group and not _runs(process.parent(), MODULES[role])
    return True


def _kill(process):
    try:
        process.kill()
    except psutil.NoSuchProcess:
        return False
    return True


def _events_of_drivers(home):
    for template in home.glob("jobs/*/pattern.json"):
        yield from template.parent.glob("attempt-*/runner.jsonl")


def _runner_in(events):
    """The process id of an attempt's runner. None unless the attempt is under way."""
    text = events.read_text()
    if not text.endswith("\n") or '"ended"' in text:
        return None
    try:
        return json.loads(text.splitlines()[0])["runner"]
    except (ValueError, KeyError):  # Another fault has truncated the file.
        return None
