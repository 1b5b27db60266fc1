"""An image of a job: its base, and a layer each for farside, the environment and the code."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from farside.images.base import Base
from farside.images.layers import Layer, make_layer
from farside.images.push import push
from farside.images.reference import Reference
from farside.model.environment import Environment
from farside.model.errors import SpecError
from farside.model.interpreter import Python
from farside.model.progress import Reporter
from farside.model.record import Code, Record
from farside.model.stored import from_fields
from farside.node.runner.project_copy import Copy
from farside.node.staging.build_site import Host
from farside.node.staging.venv import Builder, adopt
from farside.pack.indexes import user_indexes
from farside.pack.runtime_bundle import runtime_bundle_key, write_runtime_bundle
from farside.state.build_once import key_of
from farside.state.files import discard, read_json, remove_tree
from farside.state.home import Home
from farside.state.staging_spec import DEFAULT_PATH, LEFT_OUT

_RUNTIME_BUNDLE, ENVIRONMENT, _CODE = "/farside/kit", "/farside/environment", "/farside/code"
_OF_THIS_BUILD = ("uv_cache.json", "direct_url.json", "uv_build.json")


class Assembly:
    def __init__(self, home: Home, base: Base, python: str | None, reporter: Reporter) -> None:
        self._home, self._base, self._named, self._reporter = home, base, python, reporter
        self._cache = f"{home.path}/layers"

    def push(self, record: Record, to: Reference) -> Reference:
        """The image runs the record's command, if it has one, in the copy of its directory."""
        code, inherited = record.code, self._base.environment
        if _RUNTIME_BUNDLE in inherited.get("PYTHONPATH", ""):
            raise SpecError(
                f"{self._base.reference} was built by farside; build on its base instead."
            )
        copy = Copy(code, self._home.blobs, "", 0)
        # The path on this machine is no part of the image, so that any clone gives the same one.
        anchor = os.path.commonpath(copy.tops)

        def moved(path: str) -> str:
            return os.path.normpath(f"{_CODE}/{os.path.relpath(path, anchor)}")

        layers = [
            self._layer(
                "farside",
                [runtime_bundle_key()],
                lambda root: write_runtime_bundle(root + _RUNTIME_BUNDLE),
            )
        ]
        usable = {
            n: value for n, value in (("HOME", "/tmp"), ("USER", "farside")) if n not in inherited
        }
        variables = {**usable, **record.spec.env}
        searched = variables.get("PATH") or inherited.get("PATH", DEFAULT_PATH)
        if code.environment:
            layers.append(self._environment(code.environment))
            variables["PATH"] = f"{ENVIRONMENT}/bin:{searched}"
        workdir = moved(record.cwd)
        fill = lambda root: self._write_code(root, code, anchor, workdir)  # noqa: E731
        layers.append(self._layer("code", [code.snapshot, workdir], fill))
        outer = variables.get("PYTHONPATH") or inherited.get("PYTHONPATH")
        variables["PYTHONPATH"] = ":".join(
            filter(None, [_RUNTIME_BUNDLE, *map(moved, code.path), outer])
        )
        changes: dict[str, object] = {"Env": variables, "WorkingDir": workdir, "Entrypoint": None}
        if record.command:
            program, *words = (moved(word) if copy.has(word) else word for word in record.command)
            if program == code.python:
                program = (
                    f"{ENVIRONMENT}/bin/python" if code.environment else self._python().executable
                )
            changes["Cmd"] = [program, *words]
        return push(self._base, layers, changes, to, self._reporter.note, self._reporter.progress)

    def push_environment(self, blob: str, to: Reference) -> Reference:
        say, progress = self._reporter.note, self._reporter.progress
        return push(self._base, [self._environment(blob)], {}, to, say, progress)

    def _layer(self, title: str, facts: list[object], fill: Callable[[str], None]) -> Layer:
        self._reporter.progress(f"packing {title}")
        return make_layer(self._cache, key_of(title, facts), title, fill)

    def _write_code(self, root: str, code: Code, anchor: str, workdir: str) -> None:
        Copy(code, self._home.blobs, f"{root}/copy", 0).unpack()
        os.makedirs(os.path.dirname(root + _CODE))
        os.rename(f"{root}/copy{anchor}".rstrip("/"), root + _CODE)
        remove_tree(f"{root}/copy")
        os.makedirs(root + workdir, exist_ok=True)
        for folder, _, _ in os.walk(root + _CODE):  # The image may be run as any user.
            os.chmod(folder, 0o777)

    def _python(self) -> Python:
        if not (python := self._base.python(self._cache, self._reporter.progress, self._named)):
            raise SpecError(
                f"{self._base.reference} has no Python; choose another image, or set the target's "
                "`python`."
            )
        return python

    def _environment(self, blob: str) -> Layer:
        python = self._python()

        def fill(root: str) -> None:
            here, indexes = Host(sys.executable), user_indexes(os.environ)
            wanted = from_fields(Environment, read_json(f"{self._home.blobs}/{blob}"))
            builder = Builder(self._home, wanted, here, indexes, self._reporter)
            os.makedirs(os.path.dirname(root + ENVIRONMENT))
            builder.build(root + ENVIRONMENT, python, across=True)
            for line in Path(root + ENVIRONMENT, LEFT_OUT).read_text("utf-8").splitlines():
                self._reporter.note(line)
            _transplant(Path(root + ENVIRONMENT), python)

        return self._layer("environment", [blob, python], fill)


def _transplant(folder: Path, python: Python) -> None:
    """Make an environment that was built here belong to the image's Python, and to no one build."""
    own = "python{}.{}".format(*sys.version_info)
    for path in (*folder.glob("bin/python*"), *folder.glob("bin/*activate*"), folder / ".lock"):
        if path.is_symlink() or not path.name.startswith("python"):
            discard(str(path))
    adopt(folder, python)
    lib = (folder / "lib" / own).rename(folder / "lib" / f"python{python.version}")
    for record in lib.glob("site-packages/*.dist-info/RECORD"):
        lines = record.read_text("utf-8").splitlines(keepends=True)
        kept = (line for line in lines if not re.search("|".join(_OF_THIS_BUILD), line))
        for name in ("RECORD", *_OF_THIS_BUILD):  # Not written over: it may be linked to a cache.
            discard(str(record.with_name(name)))
        record.write_text("".join(kept), "utf-8")
    if lib.name == own:  # Or else every container would compile all that it imports.
        words = ["-m", "compileall", "-qqf", "--invalidation-mode=unchecked-hash"]
        words += ["-s", str(folder), "-p", ENVIRONMENT, str(lib)]
        subprocess.run([sys.executable, "-S", *words], env={"PYTHONHASHSEED": "0"}, cwd="/")
