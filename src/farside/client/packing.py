"""Decides, by where a job is going, what of its code and packages is packed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from farside.client.command_payload import command_references
from farside.client.placement import Placement
from farside.model.errors import SpecError, missing_extra
from farside.model.record import Code, Record
from farside.pack.name_scan import words_of
from farside.pack.snapshot import CodeReferences, PackedCode, freeze

if TYPE_CHECKING:
    from farside.pack.project_bundle import BundlePreview, ProjectBundle


def pack(at: Placement, references: CodeReferences, kept: Code | None = None) -> PackedCode:
    """`kept` is an earlier snapshot to use in place of a new one."""
    spec, to = at.spec, at.offer.destination
    references = references._replace(
        words=references.words | words_of(" ".join(spec.named_preloads))
    )

    def bundle() -> ProjectBundle:
        from farside.pack.project_bundle import ProjectBundle

        return ProjectBundle(at.home, at.cwd, references, spec, to)

    if kept:
        frozen = PackedCode(kept._replace(copied=to.copied, environment=None))
    elif to.copied:
        return bundle().frozen()
    else:
        frozen = freeze(at.home, at.cwd, references)
    if to.other_python or spec.packages:
        chosen = bundle()
        code = frozen.code._replace(environment=chosen.environment())
        if not kept:
            code = code._replace(path=[*code.path, *chosen.roots])
        return frozen._replace(code=code)
    if not all(map(find_spec, references.packages)):
        raise SpecError(missing_extra("notebook", "Running a notebook here"))
    return frozen


def preview(at: Placement, references: CodeReferences) -> BundlePreview | None:
    """What `pack` would send. None for a job that has this machine's own files and packages."""
    to = at.offer.destination
    if not (to.copied or to.other_python or at.spec.packages):
        return None
    from farside.pack.project_bundle import ProjectBundle

    return ProjectBundle(at.home, at.cwd, references, at.spec, to).preview()


def repack(at: Placement, old: Record) -> PackedCode:
    """An old job's code, with packages that suit its new place and options."""
    before, now = ((spec.packages, spec.image, bool(spec.gpus)) for spec in (old.spec, at.spec))
    if before == now and at.target.name == old.target:
        return PackedCode(old.code)
    if old.call:
        path = list(old.call.path)
        references = CodeReferences(path, path, set(), dict.fromkeys(old.call.modules, False))
    else:
        references = command_references(old.command or (), at.cwd, at.environment)
    if old.code.copied or not at.offer.destination.copied:
        return pack(at, references, old.code)
    note = f"Job {old.id} kept only its code and configs, so the project is sent as it is now."
    frozen = pack(at, references)
    return frozen._replace(notes=[note, *frozen.notes])
