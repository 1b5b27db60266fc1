"""Converts a Polyaxon job: the `run` of a component, which may lie in an operation."""

from __future__ import annotations

import re

from farside.convert.container import take_container, take_retries, take_target
from farside.convert.document import Field
from farside.convert.job_file import Draft

_REFERENCE_KEYS = ("hubRef", "pathRef", "urlRef", "dagRef")  # They name a component elsewhere.
_TEMPLATE = r"\{\{.*?\}\}|\{%.*?%\}"
# The templates that can be filled in: `{{ lr }}`, `{{ inputs.lr }}`, `{{ params.lr.as_arg }}`.
_PARAMETER_TEMPLATE = (
    r"\{\{\s*(?:"
    r"(?:inputs\.)?(?P<input>\w+)"
    r"|params\.(?P<param>\w+)\.(?P<attribute>value|as_str|as_arg)"
    r")\s*\}\}"
)
# The keys of an input of which nothing is lost once its value is filled in.
_INPUT_KEYS = ("name", "type", "value", "isOptional", "isFlag", "description")


def recognizes(document: Field) -> bool:
    """Whether a document is a Polyaxon component or operation."""
    return any(key in document for key in ("run", "component", *_REFERENCE_KEYS))


def convert(document: Field) -> Draft:
    """Convert a component, or an operation that holds one."""
    component = document.unwrap("component")
    run = component["run"]
    _check_is_job(run)

    draft = Draft("a Polyaxon job")
    parameters = _PolyaxonParameters(draft, params=document["params"], inputs=component["inputs"])
    parameters.fill(run)
    take_container(draft, run["container"], pod=run["environment"], volumes=run["volumes"])
    # A flag that is off leaves an empty word.
    draft.command = [word for word in draft.command if word]

    for connection in run["connections"].items():
        draft.set("connections", [connection.text()], connection)
    draft.note_on(run["connections"], "define each in the `connections` of your target.")
    draft.note_on(run["init"], "left out; `inputs` fetches paths, URLs, git and buckets.")
    draft.note_on(document["runPatch"], "left out; apply it to this file.")
    for key, label in run["environment"]["labels"].entries().items():
        draft.set("labels", {key: label.text()}, label)

    # What an operation says overrides what its component says.
    _take_common_settings(draft, component)
    _take_common_settings(draft, document)
    retries = document["termination"]["maxRetries"] or component["termination"]["maxRetries"]
    take_retries(draft, retries)
    take_target(draft, document["namespace"] or component["namespace"])
    return draft


def _check_is_job(run: Field) -> None:
    """Refuse a `run` that is not a job with a container."""
    if not run:
        raise run.error("is missing; if the component lies in another file, convert that")
    kind = run["kind"]
    if kind and not kind.equals("job"):
        raise kind.error(f"is {kind.value!r}, and only a `job` can be converted")
    if not run["container"]:
        raise run["container"].error("is missing; it says what to run")


def _take_common_settings(draft: Draft, section: Field) -> None:
    """Convert the settings that both a component and an operation may have."""
    section["version"].mark_read()
    section["kind"].mark_read()
    draft.take("name", section["name"])
    draft.take("timeout", section["termination"]["timeout"])
    section["plugins"]["shm"].ignore_if("true")
    draft.take_kubernetes("log_level", section["plugins"]["logLevel"])


class _PolyaxonParameters:
    """The values for templates: an operation's `params`, over the defaults of the `inputs`."""

    def __init__(self, draft: Draft, params: Field, inputs: Field) -> None:
        self._draft = draft
        self._params = params
        self._inputs = {str(declared["name"].value): declared for declared in inputs.items()}

    def fill(self, field: Field) -> None:
        """Fill in the templates in all the text below a field, and note any that cannot be."""
        if isinstance(field.value, str):
            self._fill_text(field)
        elif isinstance(field.value, list):
            for child in field.items():
                self.fill(child)
        elif isinstance(field.value, dict):
            for child in field.entries().values():
                self.fill(child)

    def _fill_text(self, field: Field) -> None:
        def replace(match: re.Match[str]) -> str:
            template = match[0]
            value = self._evaluate(template)
            if value is None:
                self._draft.note(f"{field.path}: {template} is not filled in; write its value.")
                return template
            return value

        # Text without a template is left alone, since `re.sub` may not keep its class, `Bare`.
        if re.search(_TEMPLATE, field.value):
            field.value = re.sub(_TEMPLATE, replace, field.value)

    def _evaluate(self, template: str) -> str | None:
        """The text that a template stands for, or None if this file does not plainly say."""
        match = re.fullmatch(_PARAMETER_TEMPLATE, template)
        if not match:
            return None
        name = match["input"] or match["param"]
        declared = self._inputs.get(name, Field(None))
        value = self._value_of(name, declared)
        if value.value is None or not value.is_scalar or declared["argFormat"]:
            return None

        for key in _INPUT_KEYS:
            declared[key].mark_read()
        text = value.text()
        if declared["isFlag"].equals("true"):
            return f"--{name}" if text.lower() == "true" else ""
        if match["attribute"] == "as_arg":
            return f"--{name}={text}"
        return text

    def _value_of(self, name: str, declared: Field) -> Field:
        """The field with a parameter's value: the operation's, or else the input's default."""
        given = self._params[name]
        if "ref" in given:  # It comes from another run, so the file does not have it.
            return Field(None)
        if isinstance(given.value, dict):
            given = given["value"]
        return declared["value"] if given.value is None else given
