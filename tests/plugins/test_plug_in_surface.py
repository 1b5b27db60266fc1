"""The names that plug-ins are written against, pinned in surface.txt beside this file."""

import dataclasses
import enum
import inspect
import os
from pathlib import Path

from farside.plugins import backend, batch, cloud

PINNED = Path(__file__).with_name("surface.txt")
# Of these a plug-in uses every member. The others are pinned by name.
WHOLE = (
    *("Batch", "BatchRequest", "BatchScheduler", "ListedJob", "Machine", "Phase"),
    *("Backend", "Capabilities", "ExecCommand", "Garbage", "HealthReport", "Offer", "Request"),
    *("SetupResources", "Watch", "Provider", "Instance", "LaunchRequest"),
)
ENDINGS = ("cancelled", "lost", "not_set_up", "out_of_memory", "out_of_time", "preempted")


def signature(name, function):
    whole = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return f"{name}{inspect.Signature([each for each in plain if each.name != 'self'])}"


def members(name, kind):
    if issubclass(kind, enum.Enum):
        return [f"{name}.{each.name}" for each in kind]
    if issubclass(kind, tuple):
        return [signature(name, kind)]
    if dataclasses.is_dataclass(kind):
        return [f"{name}.{field.name}" for field in dataclasses.fields(kind)]
    lines = []
    for member in sorted({*vars(kind), *inspect.get_annotations(kind)}):
        if member.startswith("_"):
            continue
        found = getattr(kind, member, None)
        line = signature(member, found) if inspect.isroutine(found) else member
        is_required = member in getattr(kind, "__abstractmethods__", ())
        lines.append(f"{name}.{line}, required" if is_required else f"{name}.{line}")
    return lines


def surface():
    for module in (batch, backend, cloud):
        for name in module.__all__:
            thing = getattr(module, name)
            place = f"{module.__name__.rpartition('.')[2]}.{name}"
            yield signature(place, thing) if inspect.isfunction(thing) else place
            if name in WHOLE:
                yield from members(place, thing)
    for name in ENDINGS:
        yield signature(f"batch.endings.{name}", getattr(batch.endings, name))


def test_the_names_for_plug_ins_are_as_pinned():
    now = list(surface())
    if os.environ.get("RENEW"):
        PINNED.write_text("".join(f"{line}\n" for line in now))
    assert now == PINNED.read_text().splitlines(), (
        "Other people's plug-ins must keep working: remove nothing, and require nothing new. "
        "For an addition, run this test with RENEW=1, and commit tests/plugins/surface.txt."
    )
