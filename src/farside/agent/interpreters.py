"""The agent's warm interpreters: which one suits a job, and how long each is kept."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from farside.agent.enforcement import scope
from farside.agent.home import Home
from farside.agent.link import BARE_PYTHON
from farside.model.record import Record
from farside.runner.files import json_line
from farside.runner.launch import Surroundings, python_command, startup_variables
from farside.runner.processes import LINUX

MOST = 4
# These differ from one command to the next, and no library reads them as it is imported.
_VOLATILE = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST")


class Recipe(NamedTuple):
    """All that goes into an interpreter before it forks. Jobs share one only if this is equal."""

    command: tuple[str, ...]
    environment: frozenset[tuple[str, str]]
    library_path: tuple[str, ...] | None = None  # None where it only runs commands.
    libraries: frozenset[str] = frozenset()

    @property
    def warm(self) -> bool:
        return self.library_path is not None


def bare(record: Record) -> Recipe:
    """For a job that executes a program of its own: a command, or a function's cold start."""
    prefix = scope() if record.spec.resources.memory_limit else ()
    return Recipe((*prefix, *BARE_PYTHON), frozenset(os.environ.items()))


def recipe(record: Record, surroundings: Surroundings, modules: Sequence[str]) -> Recipe:
    call, spec = record.call, record.spec
    if not call or spec.preload is False or not LINUX:  # macOS's own libraries break in a fork.
        return bare(record)
    environment = {**surroundings.environment, **startup_variables(record)}
    for name in (*_VOLATILE, *spec.secrets):
        environment.pop(name, None)
    return Recipe(
        (*(scope() if spec.resources.memory_limit else ()), *call.python),
        frozenset(environment.items()),
        tuple(call.library_path),
        frozenset(module.partition(".")[0] for module in modules),
    )


class Interpreter:
    def __init__(self, home: Home, recipe: Recipe) -> None:
        self.recipe = recipe
        self.expires = 0.0
        self.said = b""
        self._control, theirs = socket.socketpair()
        with theirs:
            arguments = home.path, str(theirs.fileno())
            self.process = subprocess.Popen(
                python_command(recipe.command, "farside.agent.warm", *arguments),
                stdin=subprocess.DEVNULL,
                # A pipe, as a job's streams are: Python asks only once whether they can seek.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=dict(recipe.environment),
            )
        assert self.process.stdout
        self.output = self.process.stdout
        os.set_blocking(self.output.fileno(), False)

    def send(self, modules: Sequence[str], listener: socket.socket | None, **order: object) -> None:
        """Have it import `modules` and then, given a listener, fork a runner that takes it over."""
        body = json_line({"path": self.recipe.library_path, "modules": modules, **order})
        handed = [listener.fileno()] if listener else []
        with contextlib.suppress(ConnectionError):  # The listener closes, and the agent sees that.
            socket.send_fds(self._control, [len(body).to_bytes(4, "big")], handed)
            self._control.sendall(body)

    def relay(self) -> bool:
        """Copy what it printed to the agent's log. False once nothing more can come."""
        data = None if self.output.closed else self.output.read(2**16)
        if data:
            self.said = (self.said + data)[-2000:]
            sys.stderr.buffer.write(data)
            sys.stderr.flush()
        return data != b""

    def retire(self) -> None:
        """It leaves after the orders that it has been sent. Its runners go on."""
        self._control.close()


class Interpreters:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._kept: dict[Recipe, Interpreter] = {}  # The least recently used comes first.
        self._retired: list[Interpreter] = []
        self._habits: dict[str, list[str]] = {}
        self.fresh: list[Interpreter] = []  # For the server to attend to.
        self.unsafe: set[Recipe] = set()

    def modules(self, record: Record) -> list[str]:
        """What to import for a job: what it names, what it used last time, what it asks for."""
        call, asked = record.call, record.spec.preload
        known = [*call.imports, *self._habits.get(call.habit, [])] if call and call.habit else []
        return list(dict.fromkeys([*known, *(() if isinstance(asked, bool) else asked)]))

    def learn(self, record: Record, used: list[str]) -> None:
        if record.call and record.call.habit:
            self._habits[record.call.habit] = used

    def get(self, recipe: Recipe, keep: float) -> Interpreter:
        interpreter = self._kept.pop(recipe, None)
        if interpreter is None:
            interpreter = Interpreter(self._home, recipe)
            self.fresh.append(interpreter)
        self._kept[recipe] = interpreter
        self.keep(interpreter, keep)
        while len(self._kept) > MOST:
            self.discard(next(iter(self._kept.values())))
        return interpreter

    def keep(self, interpreter: Interpreter, seconds: float) -> None:
        interpreter.expires = max(interpreter.expires, time.monotonic() + seconds)

    def discard(self, interpreter: Interpreter) -> None:
        if self._kept.get(interpreter.recipe) is interpreter:
            self._retired.append(self._kept.pop(interpreter.recipe))
            interpreter.retire()

    def tidy(self) -> None:
        for interpreter in list(self._kept.values()):
            if interpreter.expires < time.monotonic() or interpreter.process.poll() is not None:
                self.discard(interpreter)
        self._retired = [old for old in self._retired if old.process.poll() is None]

    def __len__(self) -> int:
        return len(self._kept)
