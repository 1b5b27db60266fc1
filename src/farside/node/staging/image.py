"""A job's image, as a place to build its environment in."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable

from farside.model.errors import TargetError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.record import Record
from farside.model.spec import names_dockerfile
from farside.node.isolation import docker_cli
from farside.node.staging import image_pull
from farside.node.staging.build_site import PROBE, Command, probed, run_here
from farside.node.staging.uv import uv_for
from farside.state.build_once import key_of, once
from farside.state.files import read_json, write_json
from farside.state.home import Home
from farside.state.staging_spec import DEFAULT_PATH, Staged, Staging

_SEARCHED = {"PATH": DEFAULT_PATH, "PYTHONPATH": ""}


class Image:
    """Making one gets the image into the daemon."""

    def __init__(self, home: Home, record: Record, staging: Staging, reporter: Reporter) -> None:
        assert staging.engine is not None
        self._home, self._staging, self._engine = home, staging, staging.engine
        self.title = f"The image {self._engine.image}"
        name = self._engine.image
        if names_dockerfile(name):
            name = image_pull.build(self._engine, home, record.code, record.cwd, reporter)
        elif not docker_cli.image_id(self._engine):
            image_pull.pull(self._engine, reporter)
        found = json.loads(self._ask("image", "inspect", name))[0]
        self.identity: str = found["Id"]
        self._variables = dict(pair.split("=", 1) for pair in found["Config"].get("Env") or ())
        key = key_of(
            self.identity, staging.python, docker_cli.daemon_name(self._engine, os.environ)
        )
        self._daemon = docker_cli.daemon_of(self._ask("info", "--format={{json .}}"))
        facts = read_json(once(f"{home.path}/images/{key}", self._probe))
        self._daemon = self._daemon._replace(memlock=facts["memlock"])
        self._python = facts["python"] and Python(*facts["python"])

    def _ask(self, *words: str) -> str:
        reply = docker_cli.ask(self._engine, *words)
        if reply.returncode:
            cause = docker_cli.complaint(self._engine, reply.stderr)
            raise TargetError(f"`{self._engine.program} {words[0]}` failed: {cause}.")
        return reply.stdout

    def _probe(self, path: str) -> None:
        """Find out what the daemon allows, and which Python the image has."""
        python, named = None, self._staging.python
        names = [named] if named else ["python3", "python"]
        while names and not python:
            said: list[str] = []
            status = self.run(Command([names[0], "-I", "-c", PROBE], {}), said.append)
            if self._daemon.memlock and status and re.search("(?i)rlimit", " ".join(said)):
                self._daemon = self._daemon._replace(memlock=False)
            elif status and (named or not re.search(docker_cli.NOT_EXECUTED, "\n".join(said))):
                cause = docker_cli.complaint(self._engine, "\n".join(said or [f"status {status}"]))
                raise TargetError(f"{self.title} could not run {names[0]}: {cause}.")
            else:
                python, names = None if status else probed("\n".join(said)), names[1:]
        write_json(path, {"memlock": self._daemon.memlock, "python": python})

    def staged(self) -> Staged:
        kept = {name: self._variables[name] for name in self._variables.keys() & _SEARCHED}
        return Staged(
            image=self.identity, variables={**_SEARCHED, **kept}, daemon=self._daemon._asdict()
        )

    def python(self) -> Python | None:
        return self._python

    def uv(self) -> str:
        return uv_for(self._python.platform, self._home, self._staging.indexes, self._staging.uv)

    def run(self, command: Command, hear: Callable[[str], None]) -> int:
        name = f"farside-setup-{os.urandom(4).hex()}"
        words = docker_cli.run_words(self._engine, name, self._daemon, command.mounts)
        # With the host's network, an index or proxy is wherever it is for the user.
        words += ["--rm", "--network=host", "--env=HOME=/tmp", "--env=NVIDIA_VISIBLE_DEVICES=void"]
        words += [f"--env={variable}" for variable in command.variables]
        words = [self._engine.program, *words, self.identity, *command.words]
        try:
            return run_here(words, {**os.environ, **command.variables}, hear)
        except BaseException:
            docker_cli.remove(self._engine, name)
            raise
