"""Makes the page of Python's public names from their signatures and docstrings."""

import dataclasses
import inspect
import re

import farside
from farside.client.plan import Plan
from farside.model.status import Usage
from farside.node.function.context import Context
from scripts.manual.links import link_to

INTRODUCTION = """\
# Python API

Every public name, with its signature, its errors and an example.
The examples follow `import farside`.
[Python](python.md) explains how the parts work together.
"""
SECTIONS = {
    "Tasks": "task command Task Plan Resources",
    "Jobs": "job jobs Job Status Usage table",
    "Many jobs": "group Group Executor",
    "Inside a job": "context Context report",
    "Sweeps": "sweep Sweep Trial uniform loguniform integers",
    "Errors": "Error SpecError Unsatisfiable TargetError JobFailed OutOfMemory JobCancelled "
    "WaitTimeout",
}
# Users get these from a call, and never name them.
RETURNED = {"Context": Context, "Plan": Plan, "Usage": Usage}
DOCUMENTED = {**{name: getattr(farside, name) for name in farside.__all__}, **RETURNED}
MADE_BY_USERS = ("Executor", "Resources", "Sweep")
PRIVATE_MEMBERS = ("from_json", "headline", "times", "to_json")
WIDTH = 80


def parameter_texts(function):
    """Each parameter as it is written, with the marks `/` and `*` among them."""
    parameters = inspect.signature(function).parameters.values()
    texts = []
    for each in parameters:
        if each.name == "self":
            continue
        if each.kind == each.KEYWORD_ONLY and not any(text[0] == "*" for text in texts):
            texts.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f" = {each.default!r}".replace("'", '"')
        texts.append(f"{stars}{each.name}: {each.annotation}{default}")
    by_position = [e for e in parameters if e.kind == e.POSITIONAL_ONLY and e.name != "self"]
    if by_position:
        texts.insert(len(by_position), "/")
    return texts


def signature(name, function):
    """A function's signature as a block of code. A long one has a line for each parameter."""
    texts = parameter_texts(function)
    is_constructor = function.__name__ == "__init__"
    returns = "" if is_constructor else f" -> {function.__annotations__['return']}"
    line = f"{name}({', '.join(texts)}){returns}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {text}," for text in texts), f"){returns}"])
    return f"```py3\n{line}\n```"


def description(thing):
    """A docstring as Markdown, with its example as a block of code and its names as links."""

    def link(found):
        name = found[1]
        if name.partition(".")[0] not in DOCUMENTED or name == getattr(thing, "__name__", ""):
            return found[0]
        return f"[`{name}`](#{anchor(name)})"

    prose, prompt, example = inspect.cleandoc(thing.__doc__).partition(">>> ")
    prose = re.sub(r"`([A-Z]\w+(?:\.\w+)?)`", link, prose.strip())
    prose = re.sub(r"docs/reference/([\w-]+\.md)", lambda found: link_to(found[1]), prose)
    return f"{prose}\n\n```pycon\n{prompt}{example}\n```" if example else prose


def anchor(name):
    return name.replace(".", "").lower() if "." in name else f"class-{name.lower()}"


def class_parts(name, kind):
    yield f"### class `{name}`"
    if name in MADE_BY_USERS:
        yield signature(f"farside.{name}", kind.__init__)
    elif dataclasses.is_dataclass(kind):
        fields = "\n".join(f"{field.name}: {field.type}" for field in dataclasses.fields(kind))
        yield f"```py3\n{fields}\n```"
    elif issubclass(kind, Exception):
        parents = [base if base.__name__[0] != "_" else base.__base__ for base in kind.__bases__]
        yield f"```py3\nclass {name}({', '.join(each.__name__ for each in parents)})\n```"
    yield description(kind)
    for member_name, member in vars(kind).items():
        if member_name.startswith("_") or member_name in PRIVATE_MEMBERS:
            continue
        if isinstance(member, property):
            yield f"#### `{name}.{member_name}`"
            yield f"```py3\n{member_name}: {member.fget.__annotations__['return']}\n```"
            yield description(member)
        elif inspect.isfunction(member):
            yield f"#### `{name}.{member_name}`"
            yield signature(member_name, member)
            yield description(member)


def function_parts(name, function):
    yield f"### `farside.{name}`"
    yield signature(f"farside.{name}", function)
    yield description(function)


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            thing = DOCUMENTED[name]
            parts_of = class_parts if inspect.isclass(thing) else function_parts
            parts.extend(parts_of(name, thing))
    return "\n\n".join(parts) + "\n"
