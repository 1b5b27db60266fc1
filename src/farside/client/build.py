"""Builds the image of a project, and pushes it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.client.command_payload import command_references
from farside.client.console import Relay
from farside.client.option_paths import with_full_paths, working_directory
from farside.client.targets import current_home, find_targets
from farside.images.reference import Reference
from farside.model.errors import SpecError
from farside.model.progress import Reporter
from farside.model.record import Destination, Record
from farside.model.spec import JobSpec, Options, merge_options, spec_of
from farside.pack.project import find_project, python_files
from farside.pack.project_bundle import ProjectBundle
from farside.pack.snapshot import CodeReferences


def build_image(
    words: Sequence[str], options: Options, registry: str | None, platform: str, relay: Relay
) -> Reference:
    """Build an image with the code and packages that a command needs, push it, and name it.

    With no command, the packages are those that any of the project's files imports.
    """
    from farside.images import build
    from farside.images.job_image import ImageBuilder

    home = current_home()
    target = find_targets(options.get("on"))[0]
    repository_name = registry or target.registry
    if not repository_name:
        raise SpecError(
            "There is nowhere to push to; give --registry HOST/NAME, or set a target's `registry`."
        )
    options = merge_options(target.defaults, options)
    cwd = working_directory(spec_of(options))
    options = with_full_paths(options, cwd)
    spec = spec_of(options)
    _check_script(words, cwd)
    repository = build.checked_repository(repository_name)

    references = _references(words, cwd, spec, relay)
    python = str(target.settings.get("python", "")) or None
    destination = Destination(copied=True, bare=not (spec.image or python), other_python=True)
    code = ProjectBundle(home, cwd, references, spec, destination).code()
    # An image is made for a job's record. This one stands for a job that is never submitted.
    record = Record(
        id="",
        name="",
        target="",
        url="",
        submitted=0,
        options=options,
        cwd=cwd,
        code=code,
        command=list(words) or None,
    )
    reporter = Reporter(note=relay.say, progress=relay.progress)
    base = build.base_image_for(home, record, repository, platform, reporter, target.url)
    return ImageBuilder(home, base, python, reporter).push(record, repository)


def _check_script(words: Sequence[str], cwd: str) -> None:
    """Refuse a command whose first argument is a Python script that is not there."""
    script = words[1] if len(words) > 1 else ""
    if script.endswith(".py") and not os.path.exists(os.path.join(cwd, script)):
        raise SpecError(f"There is no script {script} in {cwd}.")


def _references(words: Sequence[str], cwd: str, spec: JobSpec, relay: Relay) -> CodeReferences:
    """What points to the code that the image needs: the command, or else the whole project."""
    references = command_references(words or ["true"], cwd, {**os.environ, **spec.env})
    if spec.image and spec.packages is None:
        relay.say("With an `image`, only `packages` are added to those that it has.")
    if words:
        return references
    project = find_project(cwd)
    if not project:
        raise SpecError(f"{cwd} is in no project; name a command, as in `farside build x.py`.")
    return references._replace(programs=(), optional_scripts=python_files(project))
