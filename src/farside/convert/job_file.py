"""A job file in the making, with notes on what did not carry over."""

from __future__ import annotations

import io
import math
import textwrap
from fractions import Fraction
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from farside.backends.kubernetes.settings import OF_A_JOB
from farside.convert.document import Part
from farside.model.errors import SpecError
from farside.model.resources import checked
from farside.model.spec import OPTIONS, merge_options, parse_options
from farside.model.units import GIB, MIB


def exact_size(size: Fraction) -> str:
    """In the largest unit that loses nothing. Raises `ValueError` if no job could mean it."""
    if (whole := math.ceil(size)) < MIB:
        raise ValueError(f"means {float(size):g} bytes here, which is too few; check the unit")
    unit, name = next(u for u in ((GIB, "GiB"), (MIB, "MiB"), (1, "B")) if not whole % u[0])
    return f"{whole // unit}{name}"


def _number_if_one(value: Any) -> Any:
    is_one = isinstance(value, str) and value.replace(".", "", 1).isdecimal() and len(value) < 9
    return (float if "." in value else int)(value) if is_one else value


def _styled(value: Any) -> Any:
    """A script keeps its lines. Left to itself, the writer garbles the rarer line breaks."""
    if isinstance(value, dict):
        return {_styled(key): _styled(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_styled, value))
    if not isinstance(value, str) or value.isprintable():
        return value
    tidy = value.replace("\n", "").isprintable() and value.removesuffix("\n") == value.strip() != ""
    return LiteralScalarString(value) if tidy else DoubleQuotedScalarString(value)


class Draft:
    def __init__(self, form: str) -> None:
        self.form = form
        self.command: list[str] = []
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []

    def set(self, option: str, value: Any, source: Part) -> None:
        """Mappings and lists add up. What our own parser refuses becomes a note on `source`."""
        try:
            parse_options({option: value})
            for name, each in value.items() if option == "kubernetes" else ():
                checked(name, OF_A_JOB[name], each)
        except SpecError as problem:
            self.leave(source, f"left out; {problem}")
            return
        if isinstance(value, list):
            value = [*self.options.get(option, ()), *value]
        elif OPTIONS[option]["form"] in ("N", "TIME", "GPUS..."):
            value = _number_if_one(value)
        self.options = merge_options(self.options, {option: value})

    def take(self, option: str, source: Part) -> None:
        """Of a value that means the same here, if it is given."""
        if source:
            self.set(option, source.text(), source)

    def setting(self, name: str, value: str, source: Part) -> None:
        """One of Kubernetes', if it is not empty."""
        if value:
            self.set("kubernetes", {name: value}, source)

    def leave(self, source: Part, why: str) -> None:
        """Account for a part, if it is given."""
        source.skip()
        if source:
            self.note(f"{source.path}: {why}")

    def note(self, sentence: str) -> None:
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in sentence)
        if shown not in self.notes:
            self.notes.append(shown)

    def text(self) -> str:
        job = {"command": self.command} if self.command else {}
        job |= {name: self.options[name] for name in OPTIONS if name in self.options}
        yaml, text = YAML(), io.StringIO()
        yaml.width = 2**20
        yaml.indent(sequence=4, offset=2)
        print(f"# From {self.form}.", file=text)
        yaml.dump(_styled(job), text)
        if self.notes:
            print("\n# What did not carry over as it was:", file=text)
        for note in self.notes:
            way: Any = {"break_long_words": False, "break_on_hyphens": False}
            lines = textwrap.wrap(note, 100, initial_indent="# - ", subsequent_indent="#   ", **way)
            print(*lines, sep="\n", file=text)
        return text.getvalue()
