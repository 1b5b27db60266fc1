"""Tells which form a file has, and converts it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from farside.config.yaml_file import read_documents
from farside.convert import kubernetes, polyaxon, ps_cluster, studio
from farside.convert.document import Part
from farside.convert.job_file import Draft
from farside.model.errors import SpecError
from farside.model.spec import OPTIONS

_SHARED = {"command", "env", "image", "kubernetes", "name", "ports"}
_KNOWN = (
    "a Kubernetes Job, Pod or container, a Polyaxon file with `run`, Studio.ML's "
    "`resources_needed`, or a cluster config with `kubernetes` and `tensorflow`"
)


def _converter(document: Part) -> Callable[[Part], Draft] | None:
    forms = (studio, ps_cluster, polyaxon, kubernetes)
    return next((form.convert for form in forms if form.fits(document)), None)


def _is_ours(document: Part) -> bool:
    """Its keys are all ours, and not just those that another form has too."""
    keys = set(document.value) if isinstance(document.value, dict) else set()
    return keys <= {"command", *OPTIONS} and bool(keys - _SHARED)


def _documents(path: str, name: str) -> Iterator[Part]:
    """Each item of a Kubernetes `List` counts as one."""
    for each in read_documents(0 if path == "-" else path, name):
        items = each.get("items") if isinstance(each, dict) and each.get("kind") == "List" else each
        yield from map(Part, filter(None, items if isinstance(items, list) else [each]))


def _title(number: int, document: Part) -> str:
    kind = document["kind"].value if "kind" in document else None
    return f"document {number}" + f" ({kind})" * isinstance(kind, str)


def converted(path: str, choice: int | None = None) -> Draft:
    """`choice` counts documents from 1, and is needed if several are jobs."""
    name = "stdin" if path == "-" else path
    found = dict(enumerate(_documents(path, name), 1))
    if any(map(_is_ours, found.values())):
        raise SpecError(f"{name} is a job file already; `farside run -f` reads it.")
    jobs = {number: form for number, each in found.items() if (form := _converter(each))}
    if not jobs:
        raise SpecError(f"{name} holds no job that can be converted. Give {_KNOWN}.")
    if (chosen := choice or (min(jobs) if len(jobs) == 1 else 0)) not in jobs:
        titles = ", ".join(_title(number, found[number]) for number in jobs)
        raise SpecError(f"{name} has a job in {titles}. Choose one, as in --document {min(jobs)}.")
    document = found.pop(chosen)
    try:
        draft = jobs[chosen](document)
    except SpecError as problem:
        raise SpecError(f"{name}: {problem}") from None
    if not draft.command:
        draft.note("There is no command. Add `command:`, or give one after `farside run -f FILE`.")
    for part in document.unread():  # By name alone, since a value may be a secret.
        draft.leave(part, "left out.")
    for number, other in found.items():
        draft.note(f"{_title(number, other)}: left out.")
    return draft
