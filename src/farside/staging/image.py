"""A job's image, as a place to build its environment in."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
from collections.abc import Callable
from typing import Any

from farside.agent.home import Home
from farside.model.attachments import Mount
from farside.model.errors import TargetError
from farside.model.python import Python
from farside.model.record import Record
from farside.model.spec import names_dockerfile
from farside.runner import engine as engines
from farside.runner.files import read_json, write_json
from farside.runner.stage import DEFAULT_PATH, Daemon, Staged, Staging
from farside.staging import pulling
from farside.staging.cache import key_of, once
from farside.staging.indexes import Indexes
from farside.staging.places import PROBE, Command, own_uv, probed, run_here
from farside.staging.reporter import Reporter

_GNU = "-unknown-linux-gnu"
_SEARCHED = {"PATH": DEFAULT_PATH, "PYTHONPATH": ""}


class Image:
    """Making one gets the image into the daemon."""

    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        assert staging.engine is not None
        self._home, self._staging, self._engine = home, staging, staging.engine
        self.title = f"The image {self._engine.image}"
        name = self._engine.image
        if names_dockerfile(name):
            name = pulling.build(self._engine, home, record.code, reporter)
        elif not engines.image_id(self._engine):
            pulling.pull(self._engine, reporter)
        found = json.loads(self._ask("image", "inspect", name))[0]
        self.identity: str = found["Id"]
        self._variables = dict(pair.split("=", 1) for pair in found["Config"].get("Env") or ())
        key = key_of(self.identity, staging.python, engines.daemon_name(self._engine, os.environ))
        facts = read_json(once(f"{home.path}/images/{key}", self._probe))
        self._daemon = Daemon(*facts["daemon"])
        self._python = facts["python"] and Python(*facts["python"])

    def _ask(self, *words: str) -> str:
        reply = engines.ask(self._engine, *words)
        if reply.returncode:
            cause = engines.complaint(self._engine, reply.stderr)
            raise TargetError(f"`{self._engine.program} {words[0]}` failed: {cause}.")
        return reply.stdout

    def _probe(self, path: str) -> None:
        """Find out what the daemon allows, and which Python the image has."""
        info: dict[str, Any] = json.loads(self._ask("info", "--format={{json .}}"))
        rootless = re.search(r'name=rootless|"rootless": true', json.dumps(info)) is not None
        self._daemon = Daemon(info.get("NCPU") or info["host"]["cpus"], rootless, memlock=True)
        python, named = None, self._staging.python
        names = [named] if named else ["python3", "python"]
        while names and not python:
            said: list[str] = []
            status = self.run(Command([names[0], "-I", "-c", PROBE], {}), said.append)
            if self._daemon.memlock and status and re.search("(?i)rlimit", " ".join(said)):
                self._daemon = self._daemon._replace(memlock=False)
            elif status == 125 or (status and named):
                cause = engines.complaint(self._engine, "\n".join(said))
                raise TargetError(f"{self.title} could not run {names[0]}: {cause}.")
            else:
                python, names = None if status else probed("\n".join(said)), names[1:]
        write_json(path, {"daemon": self._daemon, "python": python})

    def staged(self) -> Staged:
        kept = {name: self._variables[name] for name in self._variables.keys() & _SEARCHED}
        return Staged(
            image=self.identity, variables={**_SEARCHED, **kept}, daemon=self._daemon._asdict()
        )

    def python(self) -> Python | None:
        return self._python

    def uv(self) -> str:
        """Our own if the image can run it, and else the static build of the same version."""
        machine = self._python.platform.partition("-")[0]
        if sys.platform == "linux" and self._python.platform == f"{platform.machine()}{_GNU}":
            return own_uv()
        return (
            once(f"{self._home.environments}/.uv-{machine}", lambda p: self._get_uv(p, machine))
            + "/bin/uv"
        )

    def _get_uv(self, folder: str, machine: str) -> None:
        from importlib.metadata import version

        said, indexes = list[str](), Indexes(self._staging.indexes, gpu=False)
        words = ["pip", "install", "--no-config", "--only-binary=:all:", *indexes.flags()]
        words += [f"--python={sys.executable}", f"--python-platform={machine}-unknown-linux-musl"]
        words += [f"--target={folder}", f"uv=={version('uv')}"]
        if run_here([own_uv(), *words], {**os.environ, **indexes.variables()}, said.append):
            raise TargetError(f"uv for {machine} Linux could not be fetched: {' '.join(said)}")

    def run(self, command: Command, hear: Callable[[str], None]) -> int:
        name = f"farside-setup-{os.urandom(4).hex()}"
        mounts = [Mount(path, path) for path in command.writes]
        mounts += [Mount(path, path, True) for path in dict.fromkeys(command.reads)]
        words = engines.run_words(self._engine, name, self._daemon, mounts)
        # With the host's network, an index or proxy is wherever it is for the user.
        words += ["--rm", "--network=host", "--env=HOME=/tmp", "--env=NVIDIA_VISIBLE_DEVICES=void"]
        words += [f"--env={variable}" for variable in command.variables]
        words = [self._engine.program, *words, self.identity, *command.words]
        try:
            return run_here(words, {**os.environ, **command.variables}, hear)
        except BaseException:
            engines.remove(self._engine, name)
            raise
