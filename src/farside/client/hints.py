"""Explains a failure by what the submitter has and the job did not."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.model.record import Record
from farside.node.runner.project_copy import snapshot_files
from farside.state.discovered import is_discovered
from farside.state.files import within
from farside.state.home import Home

_MODULE_PREFIX = "import "  # Marks the modules among the names that a job did not find.
_VARIABLE_PREFIX = "$"


def hint(home: Home, record: Record, missing: Sequence[str]) -> str | None:
    """A sentence on why a job did not find a file, a module or a variable, and what to do; or None.

    `missing` is what `endings.not_found` saw in the job's last words.
    """
    modules = [
        name.removeprefix(_MODULE_PREFIX) for name in missing if name.startswith(_MODULE_PREFIX)
    ]
    is_from_here = not is_discovered(home.job(record.id))  # Else its paths are not this machine's.
    if record.code.copied and is_from_here:
        if variable := _first_variable_set_here(missing):
            return (
                f"{variable} is set here, but was not passed on; name it in `secrets` "
                f"(--secrets {variable}), or give its value in `env`."
            )
        files = [*missing, *_possible_files_of(modules, record)]
        if path := _first_left_behind(home, record, files):
            return _file_hint(record, path.removesuffix("/__init__.py"))
        parents = [os.path.dirname(name) for name in missing]
        folder = _first_left_behind(home, record, [parent for parent in parents if parent])
        if folder and within(folder, record.code.root):
            return (
                f"The folder {os.path.relpath(folder, record.cwd)} was left behind; have the job "
                "create it, name it in `outputs`, or pass it in `inputs`."
            )
    if modules:
        return _package_hint(record, modules[0])
    return None


def _first_variable_set_here(missing: Sequence[str]) -> str | None:
    for name in missing:
        variable = name.removeprefix(_VARIABLE_PREFIX)
        if name.startswith(_VARIABLE_PREFIX) and variable in os.environ:
            return variable
    return None


def _possible_files_of(modules: Sequence[str], record: Record) -> list[str]:
    """The files from which a job would import some modules, if they are the user's own."""
    folders = dict.fromkeys([*record.code.path, record.cwd])
    files = []
    for module in modules:
        for folder in folders:
            stem = f"{folder}/{module.replace('.', '/')}"
            files += [f"{stem}.py", f"{stem}/__init__.py"]
    return files


def _first_left_behind(home: Home, record: Record, names: Sequence[str]) -> str | None:
    """The first of the user's own paths that exists here and did not travel, or led nowhere."""
    root = record.code.root
    own_folders = (root, os.path.expanduser("~"), os.path.dirname(root))
    attached = [*record.spec.inputs, *record.spec.mounts]
    provided = [home.path, *(os.path.join(record.cwd, name) for name in attached)]
    for name in names:
        path = os.path.normpath(os.path.join(record.cwd, name))
        real_path = os.path.realpath(path)
        is_in_own_folder = any(within(path, folder) for folder in own_folders)
        is_the_systems = within(real_path, "/usr") and not is_in_own_folder
        if is_the_systems or not os.path.exists(real_path):
            continue
        if any(within(path, folder) for folder in provided):
            continue
        sent_files = snapshot_files(record.code, home.blobs)
        was_sent = any(within(file, real_path) for file in sent_files)
        if not was_sent and not within(record.cwd, real_path):
            return path
    return None


def _file_hint(record: Record, path: str) -> str:
    if within(path, record.code.root):
        name = os.path.relpath(path, record.cwd)
        advice = f"pass it in `inputs` (--inputs {name})"
    else:
        name = path
        advice = "pass it in `inputs` and open it from there, or name it in `mounts`"
    return f"{name} is on this machine, but was left behind; {advice}."


def _package_hint(record: Record, module: str) -> str:
    spec = record.spec
    packages_were_inferred = record.code.copied and spec.packages is None and not spec.image
    if packages_were_inferred:
        advice = "install it here and import it in your code, declare it, or set `packages`"
    else:
        advice = "add its package to `packages`"
    return f"The job's environment has no {module.partition('.')[0]}; {advice}."
