"""A Polyaxon job: `run` in a component, which may lie in an operation."""

from __future__ import annotations

import re

from farside.convert.container import take_container, take_retries, take_target
from farside.convert.document import Part
from farside.convert.job_file import Draft

_REFERENCES = ("hubRef", "pathRef", "urlRef", "dagRef")
_TEMPLATE = r"\{\{.*?\}\}|\{%.*?%\}"
_PARAMETER = r"\{\{\s*(?:(?:inputs\.)?(\w+)|params\.(\w+)\.(value|as_str|as_arg))\s*\}\}"


def fits(document: Part) -> bool:
    return any(key in document for key in ("run", "component", *_REFERENCES))


class _Parameters:
    """An operation's `params` over the defaults of its component's `inputs`."""

    def __init__(self, draft: Draft, params: Part, inputs: Part) -> None:
        self._draft, self._params = draft, params
        self._inputs = {str(each["name"].value): each for each in inputs.items()}

    def _value(self, name: str, as_argument: bool) -> str | None:
        given, declared = self._params[name], self._inputs.get(name, Part(None))
        if isinstance(given.value, dict):
            if "ref" in given:  # Of another run.
                return None
            given = given["value"]
        value = declared["value"] if given.value is None else given
        if value.value is None or not value.is_plain or declared["argFormat"]:
            return None
        for key in ("name", "type", "value", "isOptional", "isFlag", "description"):
            declared[key].skip()
        if declared["isFlag"].says("true"):
            return f"--{name}" * (value.text().lower() == "true")
        return f"--{name}=" * as_argument + value.text()

    def fill(self, part: Part) -> None:
        """Put their values in all the text below a part."""

        def filled(found: re.Match[str]) -> str:
            named = re.fullmatch(_PARAMETER, found[0])
            value = self._value(named[1] or named[2], named[3] == "as_arg") if named else None
            if value is None:
                self._draft.note(f"{part.path}: {found[0]} is not filled in; write its value.")
            return found[0] if value is None else value

        if isinstance(part.value, str) and re.search(_TEMPLATE, part.value):
            part.value = re.sub(_TEMPLATE, filled, part.value)
        elif isinstance(part.value, list):
            for each in part.items():
                self.fill(each)
        elif isinstance(part.value, dict):
            for each in part.entries().values():
                self.fill(each)


def convert(document: Part) -> Draft:
    component = document.inside("component")
    draft, run = Draft("a Polyaxon job"), component["run"]
    if not run:
        raise run.wrong("is missing; if the component lies in another file, convert that")
    if run["kind"] and not run["kind"].says("job"):
        raise run["kind"].wrong(f"is {run['kind'].value!r}, and only a `job` can be converted")
    if not run["container"]:
        raise run["container"].wrong("is missing; it says what to run")
    _Parameters(draft, document["params"], component["inputs"]).fill(run)
    take_container(draft, run["container"], run["environment"], run["volumes"])
    draft.command = list(filter(None, draft.command))  # A flag that is off leaves an empty word.
    for each in run["connections"].items():
        draft.set("connections", [each.text()], each)
    draft.leave(run["connections"], "define each in the `connections` of your target.")
    draft.leave(run["init"], "left out; `inputs` fetches paths, URLs, git and buckets.")
    draft.leave(document["runPatch"], "left out; apply it to this file.")
    for key, label in run["environment"]["labels"].entries().items():
        draft.set("labels", {key: label.text()}, label)
    for level in (component, document):  # An operation's word stands over its component's.
        level["version"].skip()
        level["kind"].skip()
        draft.take("name", level["name"])
        draft.take("timeout", level["termination"]["timeout"])
        level["plugins"]["shm"].says("true")
        wordy = level["plugins"]["logLevel"]
        draft.setting("log_level", wordy.text(), wordy)
    retries = [level["termination"]["maxRetries"] for level in (document, component)]
    take_retries(draft, retries[0] or retries[1])
    take_target(draft, document["namespace"] or component["namespace"])
    return draft
