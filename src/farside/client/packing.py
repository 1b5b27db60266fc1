"""Decides, by where a job is going, what of its code and packages is packed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from farside.client.placement import Placement
from farside.model.errors import SpecError, missing_extra
from farside.model.interaction import JUPYTER, TERMINAL, Interaction
from farside.model.record import Code, Record
from farside.model.spec import JobSpec
from farside.pack.name_scan import words_of
from farside.pack.snapshot import CodeReferences, PackedCode, freeze

if TYPE_CHECKING:
    from farside.pack.project_bundle import BundlePreview, ProjectBundle


def pack(
    placement: Placement, references: CodeReferences, earlier: Code | None = None
) -> PackedCode:
    """Store a job's code, and choose its packages unless it uses those of this Python.

    `earlier` is a snapshot to use in place of a new one.
    """
    destination = placement.offer.destination
    preload_words = words_of(" ".join(placement.spec.named_preloads))
    references = references._replace(words=references.words | preload_words)
    references = _with_value_packages(placement, references)

    if earlier:
        packed = PackedCode(earlier._replace(copied=destination.copied, environment=None))
    elif destination.copied:
        return _bundle(placement, references).frozen()
    else:
        packed = freeze(placement.home, placement.cwd, references)

    if not _needs_own_environment(placement, references):
        if all(find_spec(package) for package in references.packages):
            return packed
        if not references.is_open_ended:  # Jupyter is installed for the job instead.
            raise SpecError(missing_extra("notebook", "Running a notebook here"))
    bundle = _bundle(placement, references)
    code = packed.code._replace(environment=bundle.environment())
    if not earlier:
        code = code._replace(path=[*code.path, *bundle.roots])
    return packed._replace(code=code)


def preview(placement: Placement, references: CodeReferences) -> BundlePreview | None:
    """What `pack` would send. None for a job that has this machine's own files and packages."""
    references = _with_value_packages(placement, references)
    if placement.offer.destination.copied or _needs_own_environment(placement, references):
        return _bundle(placement, references).preview()
    return None


def repack(placement: Placement, old: Record) -> PackedCode:
    """An old job's code, with packages that suit its new place and options."""
    has_same_needs = _package_options(old.spec) == _package_options(placement.spec)
    if has_same_needs and placement.target.name == old.target:
        return PackedCode(old.code)

    references = _references_of(old, placement)
    snapshot_is_enough = old.code.copied or not placement.offer.destination.copied
    if snapshot_is_enough:
        return pack(placement, references, earlier=old.code)
    packed = pack(placement, references)
    note = f"Job {old.id} kept only its code and configs, so the project is sent as it is now."
    return packed._replace(notes=[note, *packed.notes])


def references_for(interaction: Interaction, references: CodeReferences) -> CodeReferences:
    """What a job needs. In a shell or a notebook, the user may run any of the project's code."""
    if interaction.kind == JUPYTER:
        return references._replace(is_open_ended=True, modules={}, packages=["jupyterlab"])
    if interaction.kind == TERMINAL and not references.scripts:
        return references._replace(is_open_ended=True)
    return references


def _with_value_packages(placement: Placement, references: CodeReferences) -> CodeReferences:
    """Add what the values of other jobs may need, unless the user has chosen the job's packages."""
    spec = placement.spec
    destination = placement.offer.destination
    has_chosen_python = destination.other_python and not destination.bare
    if not spec.inputs or spec.packages is not None or has_chosen_python:
        return references
    from farside.client.value_packages import value_packages

    return references._replace(optional_packages=value_packages(placement.home, spec.inputs))


def _needs_own_environment(placement: Placement, references: CodeReferences) -> bool:
    has_more_packages = placement.spec.packages or references.optional_packages
    return bool(placement.offer.destination.other_python or has_more_packages)


def _bundle(placement: Placement, references: CodeReferences) -> ProjectBundle:
    from farside.pack.project_bundle import ProjectBundle

    destination = placement.offer.destination
    return ProjectBundle(placement.home, placement.cwd, references, placement.spec, destination)


def _package_options(spec: JobSpec) -> tuple[object, ...]:
    """All of a job's options that bear on which packages it gets."""
    return spec.packages, spec.image, bool(spec.gpus)


def _references_of(old: Record, placement: Placement) -> CodeReferences:
    """What points to an old job's code, as far as its record tells."""
    if not old.call:
        from farside.client.command_payload import command_references

        references = command_references(old.command or (), placement.cwd, placement.environment)
        return references_for(old.interaction, references) if old.interaction else references
    path = list(old.call.path)
    optional_modules = dict.fromkeys(old.call.modules, False)
    return CodeReferences(path=path, exported=path, words=set(), modules=optional_modules)
