"""Builds the image of a project, and pushes it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.client.command_payload import command_references
from farside.client.console import Relay
from farside.client.placement import settle_paths, working_directory
from farside.client.targets import current_home, find_targets
from farside.images.reference import Reference
from farside.model.errors import SpecError
from farside.model.progress import Reporter
from farside.model.record import Destination, Record
from farside.model.spec import Options, merge_options, spec_of
from farside.pack.project import find_project, python_files
from farside.pack.project_bundle import ProjectBundle


def build_image(
    words: Sequence[str], options: Options, registry: str | None, platform: str, relay: Relay
) -> Reference:
    """With no command, the packages are those that any of the project's files imports."""
    from farside.images import build
    from farside.images.job_image import ImageBuilder

    home, target = current_home(), find_targets(options.get("on"))[0]
    if not (name := registry or target.registry):
        raise SpecError(
            "There is nowhere to push to; give --registry HOST/NAME, or set a target's `registry`."
        )
    options = merge_options(target.defaults, options)
    cwd = working_directory(spec_of(options))
    options = settle_paths(options, cwd)
    spec = spec_of(options)
    reporter = Reporter(relay.say, relay.progress)
    script = "".join(words[1:2])
    if script.endswith(".py") and not os.path.exists(os.path.join(cwd, script)):
        raise SpecError(f"There is no script {script} in {cwd}.")
    to = build.checked_repository(name)
    references = command_references(words or ["true"], cwd, {**os.environ, **spec.env})
    if spec.image and spec.packages is None:
        relay.say("With an `image`, only `packages` are added to those that it has.")
    if not words:
        if not (project := find_project(cwd)):
            raise SpecError(f"{cwd} is in no project; name a command, as in `farside build x.py`.")
        references = references._replace(programs=(), optional_scripts=python_files(project))
    python = str(target.settings.get("python", "")) or None
    place = Destination(copied=True, bare=not (spec.image or python), other_python=True)
    code = ProjectBundle(home, cwd, references, spec, place).code()
    record = Record("", "", "", "", 0, options, cwd, code, list(words) or None)
    base = build.base_image_for(home, record, to, platform, reporter, target.url)
    return ImageBuilder(home, base, python, reporter).push(record, to)
