"""Makes the paths in a job's options full ones, and checks that they are there."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from farside.model.attachments import is_remote, job_reference
from farside.model.errors import SpecError
from farside.model.option_parsers import names_dockerfile
from farside.model.spec import JobSpec, Options, spec_of
from farside.pack.project import find_project
from farside.state.files import within


def working_directory(spec: JobSpec) -> str:
    """The real path of the job's directory on this machine. Raises `SpecError` if it is missing."""
    cwd = os.path.realpath(os.path.expanduser(spec.workdir or "."))
    if not os.path.isdir(cwd):
        raise SpecError(f"workdir: there is no folder {cwd}; create it first.")
    return cwd


def with_full_paths(options: Options, cwd: str) -> dict[str, Any]:
    """The options with their paths in full. Relative ones start from the job's directory."""
    result = dict(options)
    spec = spec_of(options)
    if spec.image and names_dockerfile(spec.image):
        result["image"] = os.path.realpath(_existing_path("image", spec.image, cwd))
    if spec.env_file:
        result["env_file"] = tuple(_full_path(path, cwd) for path in spec.env_file)
    if spec.mounts:
        result["mounts"] = {
            target: _mount_source(source, cwd) for target, source in spec.mounts.items()
        }
    if spec.inputs:
        _check_input_names(spec.inputs, cwd)
        result["inputs"] = {
            name: _input_source(source, cwd) for name, source in spec.inputs.items()
        }
    return result


def _full_path(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))


def _existing_path(option: str, path: str, cwd: str) -> str:
    full_path = _full_path(path, cwd)
    if not os.path.exists(full_path):
        raise SpecError(f"{option}: there is no file or folder {full_path}.")
    return full_path


def _mount_source(source: str, cwd: str) -> str:
    if source.startswith(("/", "~")) or "://" in source:  # Its `~` is the target's.
        return source
    return _full_path(source, cwd)


def _check_input_names(inputs: Mapping[str, str], cwd: str) -> None:
    """Refuse an input that the job would find outside its project."""
    root = find_project(cwd) or cwd
    for name in inputs:
        if not within(_full_path(name, cwd), root):
            raise SpecError(f"inputs: {name!r} lies outside {root}; name it, as in data={name}.")


def _input_source(source: str, cwd: str) -> str:
    if is_remote(source) or job_reference(source):
        return source
    return _existing_path("inputs", source, cwd)
