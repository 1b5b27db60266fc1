"""Builds the image of a project, and pushes it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from farside.backends.docker import DEFAULT_IMAGE
from farside.client.commands import command_leads
from farside.client.console import Relay
from farside.client.placement import settle_paths, working_directory
from farside.client.targets import current_home, find_targets
from farside.images.reference import Reference
from farside.model.errors import SpecError, TargetError, missing_extra
from farside.model.record import Destination, Record
from farside.model.spec import Options, merge_options, names_dockerfile, spec_of
from farside.pack.luggage import Luggage
from farside.pack.project import find_project, python_files
from farside.runner import engine as engines
from farside.runner.stage import Engine
from farside.staging import pulling
from farside.staging.reporter import Reporter


def build_image(
    words: Sequence[str], options: Options, registry: str | None, platform: str, relay: Relay
) -> Reference:
    """With no command, the packages are those that any of the project's files imports."""
    try:
        from farside.images.assembly import Assembly
        from farside.images.base import find_base
        from farside.images.push import check_push
    except ModuleNotFoundError:
        raise SpecError(missing_extra("images", "Building an image")) from None
    home, target = current_home(), find_targets(options.get("on"))[0]
    if not (name := registry or target.registry):
        raise SpecError(
            "There is nowhere to push to; give --registry HOST/NAME, or set a target's `registry`."
        )
    if "/" not in name:
        raise SpecError(f"registry: write a host and a name, such as {name}/train.")
    options = merge_options(target.defaults, options)
    cwd = working_directory(spec_of(options))
    options = settle_paths(options, cwd)
    spec, to = spec_of(options), Reference.parse(name)
    reporter = Reporter(relay.say, relay.progress)
    script = "".join(words[1:2])
    if script.endswith(".py") and not os.path.exists(os.path.join(cwd, script)):
        raise SpecError(f"There is no script {script} in {cwd}.")
    check_push(to)
    leads = command_leads(words or ["true"], cwd, {**os.environ, **spec.env})
    if spec.image and spec.packages is None:
        relay.say("With an `image`, only `packages` are added to those that it has.")
    if not words:
        if not (project := find_project(cwd)):
            raise SpecError(f"{cwd} is in no project; name a command, as in `farside build x.py`.")
        leads = leads._replace(programs=(), optional_scripts=python_files(project))
    python = str(target.settings.get("python", "")) or None
    place = Destination(copied=True, bare=not (spec.image or python), other_python=True)
    code, image = Luggage(home, cwd, leads, spec, place).code(), spec.image or DEFAULT_IMAGE
    if names_dockerfile(image):
        engine = engines.choose(target.url, image)
        engines.ask(engine, "version")
        built = pulling.build(engine, home, code, cwd, reporter, f"--platform={platform}")
        image = _push_built(engine, built, to, reporter)
    base = find_base(Reference.parse(image), platform)
    record = Record("", "", "", "", 0, options, cwd, code, list(words) or None)
    return Assembly(home, base, python, reporter).push(record, to)


def _push_built(engine: Engine, image: str, to: Reference, reporter: Reporter) -> str:
    name = str(to._replace(tag=f"base-{image.removeprefix('sha256:')[:12]}"))
    reporter.progress(f"pushing {name}")
    for words in (["tag", image, name], ["push", name]):
        if (reply := engines.ask(engine, *words, timeout=None)).returncode:
            cause = engines.complaint(engine, reply.stdout + reply.stderr)
            raise TargetError(f"{name} could not be pushed: {cause}.")
    return name
