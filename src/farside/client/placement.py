"""Chooses a target for some options, and checks them against it and against this process."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

from farside.agent.home import Home
from farside.backends.seam import Backend, Offer
from farside.client.targets import Target, current_home, find_targets
from farside.model.errors import SpecError, Unsatisfiable
from farside.model.spec import Options, merge_options, spec_of
from farside.runner.launch import outer_environment


def this_python() -> list[str]:
    """The command that starts an interpreter like this one."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def _choose(home: Home, base: Options, options: Options) -> tuple[Target, Backend, Options, Offer]:
    """The first target on which the job could ever fit."""
    refusals = []
    targets = find_targets(options.get("on"))
    for target in targets:
        backend, merged = target.backend(home), merge_options(base, target.defaults, options)
        try:
            return target, backend, merged, backend.offers(spec_of(merged))[0]
        except Unsatisfiable as refusal:
            refusals.append(f"{target.name}: {refusal}" if len(targets) > 1 else str(refusal))
    raise Unsatisfiable(" ".join(refusals))


class Placement:
    """Creates nothing. A job that is one of `many` gets one CPU unless it says otherwise."""

    def __init__(self, options: Options, home: Home | None = None, *, many: bool = False) -> None:
        self.home = home or current_home()
        base = {"cpus": 1} if many else {}
        self.target, self.backend, merged, self.offer = _choose(self.home, base, options)
        self.options: dict[str, Any] = {
            n: value for n, value in merged.items() if value is not None
        }
        if after := self.options.get("after"):
            from farside.client.job import find_id

            self.options["after"] = [find_id(self.home, reference) for reference in after]
        self.spec = spec_of(self.options)
        self.environment = outer_environment()
        if "FARSIDE_HOME" in self.environment:  # A relative one must survive `workdir`.
            self.environment["FARSIDE_HOME"] = self.home.path
        self._check_secrets()
        self.cwd = os.path.realpath(os.path.expanduser(self.spec.workdir or "."))
        if not os.path.isdir(self.cwd):
            raise SpecError(f"workdir: there is no folder {self.cwd}; create it first.")

    def _check_secrets(self) -> None:
        for name in self.spec.secrets:
            if name in self.spec.env:
                raise SpecError(
                    f"secrets: {name} is also in `env`, which is stored; drop it there."
                )
            if name not in self.environment:
                raise SpecError(f"secrets: {name} is not set here; export it before you submit.")

    def prepare(self, *, function: bool) -> None:
        self.backend.prepare(self.spec, this_python() if function else None, self.environment)
