"""Explains a failure by what the submitter has and the job did not."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.model.record import Record
from farside.node.runner.project_copy import snapshot_files
from farside.state.files import within
from farside.state.home import Home


def _left_behind(home: Home, record: Record, paths: Sequence[str]) -> str | None:
    """The first of the user's own paths that exists here and did not travel, or led nowhere."""
    own = (record.code.root, os.path.expanduser("~"), os.path.dirname(record.code.root))
    given = [os.path.join(record.cwd, name) for name in (*record.spec.inputs, *record.spec.mounts)]
    for name in paths:
        path = os.path.normpath(os.path.join(record.cwd, name))
        real = os.path.realpath(path)
        mine = any(within(path, top) for top in own) or not within(real, "/usr")
        if (
            mine
            and os.path.exists(real)
            and not any(within(path, at) for at in [home.path, *given])
        ):
            sent = snapshot_files(record.code, home.blobs)
            if not any(within(file, real) for file in sent) and not within(record.cwd, real):
                return path
    return None


def hint(home: Home, record: Record, missing: Sequence[str]) -> str | None:
    """`missing` is what `endings.not_found` saw in the job's last words."""
    modules = [name.removeprefix("import ") for name in missing if name.startswith("import ")]
    folders = dict.fromkeys([*record.code.path, record.cwd])
    stems = [f"{folder}/{module.replace('.', '/')}" for module in modules for folder in folders]
    files = [*missing, *(stem + end for stem in stems for end in (".py", "/__init__.py"))]
    if record.code.copied and (path := _left_behind(home, record, files)):
        path = path.removesuffix("/__init__.py")
        inside = within(path, record.code.root)
        name = os.path.relpath(path, record.cwd) if inside else path
        cure = f"pass it in `inputs` (--inputs {name})"
        if not inside:
            cure = "pass it in `inputs` and open it from there, or name it in `mounts`"
        return f"{name} is on this machine, but was left behind; {cure}."
    above = [folder for name in missing if (folder := os.path.dirname(name))]
    if (
        record.code.copied
        and (path := _left_behind(home, record, above))
        and within(path, record.code.root)
    ):
        return (
            f"The folder {os.path.relpath(path, record.cwd)} was left behind; have the job create "
            "it, name it in `outputs`, or pass it in `inputs`."
        )
    if modules:
        spec, top = record.spec, modules[0].partition(".")[0]
        chosen = spec.packages is not None or spec.image or not record.code.copied
        cure = "add its package to `packages`"
        if not chosen:
            cure = "import it in your own code, declare it in the project, or set `packages`"
        return f"The job's environment has no {top}; {cure}."
    return None
