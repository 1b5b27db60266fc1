"""Runs the users' programs of a round, kills them, and collects what they report."""

import json
import shutil
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from support import User, write

PROGRAMS = Path(__file__).with_name("programs")


@dataclass
class Report:
    """All that a program has said of one job, or of one submit that gave no job."""

    key: str  # The job's token. A second computer knows only its id.
    workload: str | None = None

    # What was asked for.
    is_command: bool = False
    nodes: int = 1
    ending: str | None = None  # The reason for which it is to fail by itself.
    size: int = 1
    given: str | None = None  # The digest of its argument.
    retries: int = 0
    cancel: bool = False
    needs: list[str] = field(default_factory=list)  # The ids of the jobs that it waits for.
    trials: list[str] = field(default_factory=list)  # Of a sweep's driver: their tokens.
    submitted_again: bool = False  # With the cache.

    # What came of it.
    id: str | None = None
    second_id: str | None = None  # Of the job that the second submit gave.
    seen: list | None = None  # Its state, reason and attempt, once it was seen to have ended.
    files: dict | None = None
    refused: str | None = None
    error: str | None = None  # One of farside's.
    crash: str | None = None  # Any other.


def lay_out_project():
    """Make the working directory a project that has the programs, and nothing else."""
    for path in Path().iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    write("pyproject.toml", "")
    for program in PROGRAMS.glob("*.py"):
        shutil.copy(program, ".")


class Program(ABC):
    """A program that runs until it is killed. Its stderr is added to the file `log`."""

    def __init__(self, user, log):
        self._user = user
        self._log = log
        self._reports = {}
        self._start()

    @abstractmethod
    def arguments(self):
        """What its Python is started with."""

    def reports(self):
        return list(self._reports.values())

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._listener.join()

    def kill_and_replace(self, chance):
        self.kill()
        self._start()
        return True

    def _start(self):
        with open(self._log, "a") as log:
            self._process = self._user.start(*self.arguments(), stderr=log)
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout])
        self._listener.start()

    def _listen(self, lines):
        with lines:
            for line in lines:
                if line.endswith("\n"):
                    facts = json.loads(line)
                    report = self._reports.setdefault(facts["key"], Report(facts["key"]))
                    vars(report).update(facts)


class Client(Program):
    """The submitter. Each new one takes over the jobs of those before it."""

    def __init__(self, python, order, log):
        self._order = order
        self._lives = 0
        super().__init__(User(python), log)

    def arguments(self):
        self._lives += 1
        left = [
            [report.key, report.id] for report in self.reports() if report.id and not report.seen
        ]
        order = {**self._order, "name": f"{self._order['name']}.{self._lives}", "left": left}
        return "client.py", json.dumps(order)

    def has_submitted(self):
        return any(report.id or report.crash or report.refused for report in self.reports())


class SecondComputer(Program):
    """Finds and follows the client's jobs, from a state folder of its own."""

    def __init__(self, computer, log):
        self.computer = computer
        super().__init__(computer, log)

    def arguments(self):
        return PROGRAMS / "second_computer.py", self.computer.target
