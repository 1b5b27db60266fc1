"""What a scenario's rounds have counted."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Figures:
    faults: Counter = field(default_factory=Counter)  # By kind.
    workloads: Counter = field(default_factory=Counter)  # The jobs that each has submitted.
    jobs: Counter = field(default_factory=Counter)  # By what the audit found.
    violations: list[str] = field(default_factory=list)

    def add(self, stored):
        """Add the figures that `vars` has given for another run. Returns these."""
        self.faults.update(stored["faults"])
        self.workloads.update(stored["workloads"])
        self.jobs.update(stored["jobs"])
        self.violations += stored["violations"]
        return self
