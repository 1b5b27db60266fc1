"""What each kind of fault may cost, and whom else it would hurt."""

from dataclasses import dataclass
from enum import Enum, auto


class Cost(Enum):
    NOTHING = auto()
    ONE_ATTEMPT = auto()
    ANY_ATTEMPTS = auto()


@dataclass(frozen=True)
class Kind:
    cost: Cost = Cost.NOTHING
    may_refuse_submits: bool = False
    gives_no_notice: bool = False  # Nobody is left to say whether the job was saving.
    is_shared: bool = False  # It strikes a part of the testbed that others may be using.
    workload: str | None = None  # It finds nothing to strike in a round without this one.


KINDS = {
    "client": Kind(),
    "second computer": Kind(),
    "agent": Kind(),
    "watcher": Kind(),
    "forkserver": Kind(),
    "driver": Kind(workload="search"),
    "runner": Kind(Cost.ONE_ATTEMPT, gives_no_notice=True),
    "allocation": Kind(Cost.ANY_ATTEMPTS),
    "eviction": Kind(Cost.ANY_ATTEMPTS),
    "spot notice": Kind(Cost.ANY_ATTEMPTS),
    "spot loss": Kind(Cost.ANY_ATTEMPTS, gives_no_notice=True),
    "cleaned tmp": Kind(),
    "clock": Kind(may_refuse_submits=True),
    "full disk": Kind(may_refuse_submits=True),
    "truncation": Kind(may_refuse_submits=True),
    "cleaned server tmp": Kind(is_shared=True),
    "cut": Kind(may_refuse_submits=True, is_shared=True),
    "slurmctld": Kind(may_refuse_submits=True, is_shared=True),
    "API server": Kind(may_refuse_submits=True, is_shared=True),
    "slurmctld crash": Kind(Cost.ANY_ATTEMPTS, may_refuse_submits=True, is_shared=True),
    "dockerd": Kind(Cost.ANY_ATTEMPTS, may_refuse_submits=True, is_shared=True),
    "reboot": Kind(Cost.ANY_ATTEMPTS, may_refuse_submits=True, is_shared=True),
}


def select(names):
    """The kinds that `--kinds` names, with commas. `private` is all that are not shared."""
    selected = set()
    for name in names.split(","):
        if name == "all":
            selected.update(KINDS)
        elif name == "private":
            selected.update(name for name, kind in KINDS.items() if not kind.is_shared)
        elif name in KINDS:
            selected.add(name)
        else:
            raise ValueError(f"No fault is called {name!r}. Try all, private, {', '.join(KINDS)}.")
    return selected
