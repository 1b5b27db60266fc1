"""What happened in a round, and so what the audit may excuse."""

from dataclasses import dataclass, field

from campaign.faults.kinds import KINDS, Cost


@dataclass
class Circumstances:
    faults: list[str]  # The kind of each that struck.
    saves_files: bool = False  # Jobs' files are copied off a machine whose disk does not last.
    runs_in_place: bool = False  # Jobs write side by side in the user's own folder.
    damaged: set[str] = field(default_factory=set)  # The names of the truncated files.
    blob_was_damaged: bool = False  # In this round, or in the one before.

    def count(self, cost):
        return sum(KINDS[name].cost is cost for name in self.faults)

    @property
    def may_cost_attempts(self):
        return self.count(Cost.NOTHING) < len(self.faults)

    @property
    def may_refuse_submits(self):
        return any(KINDS[name].may_refuse_submits for name in self.faults)

    @property
    def gave_no_notice(self):
        return any(KINDS[name].gives_no_notice for name in self.faults)

    @property
    def disk_was_full(self):
        return "full disk" in self.faults
