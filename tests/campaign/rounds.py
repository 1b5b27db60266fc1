"""Rounds of faults under a client's load, each followed by the audit."""

import contextlib
import math
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from computers import Computer
from support import User, wait_for

from campaign import evidence
from campaign.audit.circumstances import Circumstances
from campaign.audit.round import Audit
from campaign.clients import Client, SecondComputer, lay_out_project
from campaign.faults.kinds import KINDS, Cost
from campaign.figures import Figures
from campaign.scenarios import SCENARIOS

EACH_ROUND = 10  # Faults.
WORKLOADS_EACH_ROUND = 3
LONGEST_PAUSE = 0.7  # Seconds before a fault.
PATIENCE = 120  # Seconds for which a round waits for something to strike.
AIMED = 0.7  # The share of the faults that cost attempts which wait for a job to be at work.


@dataclass
class Stage:
    """A scenario's target, once it has been set up."""

    home: Path
    python: Path  # The client's.
    options: dict  # Of every job.
    faults: dict[str, Callable]  # By kind. The rounds add those that kill the clients.
    leftovers: Callable[[], list]  # Lists what still runs on the target.
    damaged: set[str]  # A truncation adds the names of its file.
    far_homes: list[Path] = field(default_factory=list)
    nodes_options: dict = field(default_factory=dict)  # Of a job on several nodes.
    is_findable: bool = False  # From a second computer.


class Campaign:
    """One scenario's rounds. They stop at the first that has a violation."""

    def __init__(self, name, seed, stage, witness, kinds, evidence_folder):
        self._name = f"{name}.{seed}"
        self._scenario = SCENARIOS[name]
        self._stage = stage
        self._witness = witness
        self._evidence_folder = evidence_folder
        offered = {"client", *stage.faults}
        if stage.is_findable:
            offered.add("second computer")
        self._kinds = sorted(kind for kind in offered & kinds if self._has_workload_for(kind))
        self._workloads_used = Counter()
        self._blob_was_damaged = False
        self._logs = stage.home.parent / "logs"
        self._logs.mkdir()
        self.figures = Figures()

    def run(self, count):
        number = 0
        while self._kinds and not self._is_over(count):
            number += 1
            chance = random.Random(f"{self._name}.{number}")
            faults = self._choose_faults(chance, count)
            workloads = self._choose_workloads(chance, faults)
            self._run_round(f"{self._name}.{number}", chance, faults, workloads)

    def _is_over(self, count):
        """Even the shortest run goes on until it has checked a job that ended as due."""
        figures = self.figures
        return figures.violations or (figures.faults.total() >= count and figures.jobs["as due"])

    def _has_workload_for(self, kind):
        return KINDS[kind].workload in (None, *self._scenario.workloads)

    def _choose_faults(self, chance, count):
        """A round has the one to three kinds that have struck least, or more in a short run."""
        struck = self.figures.faults
        length = min(EACH_ROUND, max(1, count - struck.total()))
        enough_for_all = math.ceil(len(self._kinds) * length / count)
        kinds = _least_used(self._kinds, struck, chance)
        kinds = kinds[: max(chance.randint(1, 3), enough_for_all)]
        return (kinds * length)[:length]

    def _choose_workloads(self, chance, faults):
        needed = sorted({KINDS[kind].workload for kind in faults} - {None})
        others = _least_used(self._scenario.workloads, self._workloads_used, chance)
        workloads = list(dict.fromkeys([*needed, *others]))[:WORKLOADS_EACH_ROUND]
        self._workloads_used.update(workloads)
        return workloads

    def _run_round(self, name, chance, faults, workloads):
        lay_out_project()
        self._witness.runs.clear()
        story = [f"Round {name}, with {', '.join(workloads)}:"]
        began = time.monotonic()
        with contextlib.ExitStack() as stack:
            second = self._start_second_computer(stack) if "second computer" in faults else None
            client = self._start_client(name, workloads)
            try:
                violations = self._strike(chance, faults, client, second, story)
            finally:
                client.kill()
            struck = time.monotonic()
            violations = violations or self._audit(faults, client, second)
            if second:
                second.kill()  # It would take the jobs that are now removed for lost ones.
            violations = violations or self._remove_jobs()
            if violations:
                self._keep_evidence(name, story, violations, second)
        times = f"{struck - began:.0f} s of faults, {time.monotonic() - struck:.0f} s of audit"
        print(story[0], ", ".join(sorted(set(faults))), f"({times})", flush=True)

    def _start_client(self, name, workloads):
        order = {
            "name": name,
            "witness": self._witness.address,
            "workloads": workloads,
            "options": self._stage.options,
            "nodes_options": self._stage.nodes_options,
            "retries": self._scenario.retries,
        }
        return Client(self._stage.python, order, self._logs / "client.log")

    def _start_second_computer(self, stack):
        computer = Computer(self._stage.home, self._stage.options["on"])
        stack.callback(computer.close)
        second = SecondComputer(computer, self._logs / "second-computer.log")
        stack.callback(second.kill)
        return second

    def _strike(self, chance, faults, client, second, story):
        """Strike each fault at a random moment. Returns a violation if the jobs stand still."""
        actions = {**self._stage.faults, "client": client.kill_and_replace}
        if second:
            actions["second computer"] = second.kill_and_replace
        try:
            wait_for(client.has_submitted, PATIENCE)
            for kind in faults:
                if KINDS[kind].cost is not Cost.NOTHING and chance.random() < AIMED:
                    wait_for(lambda: self._witness.running, PATIENCE)
                time.sleep(LONGEST_PAUSE * chance.random())
                # A fault draws again each time that it finds nothing, so it has its own source.
                victim = _strike_once(actions[kind], random.Random(chance.random()))
                story.append(f"{time.time():.2f} {kind} {'' if victim is True else victim}")
                print(story[-1], flush=True)
                self.figures.faults[kind] += 1
        except AssertionError:
            latest = "\n".join(map(str, client.reports()[-5:]))
            return [f"The round stood still.\n{latest}\n{traceback.format_exc(limit=2)}"]
        return []

    def _audit(self, faults, client, second):
        damaged = set(self._stage.damaged)
        self._stage.damaged.clear()
        has_damaged_a_blob = any(name.startswith("blobs/") for name in damaged)
        circumstances = Circumstances(
            faults,
            saves_files=self._scenario.saves_files,
            runs_in_place=self._stage.options["on"] == "local",
            damaged=damaged,
            blob_was_damaged=has_damaged_a_blob or self._blob_was_damaged,
        )
        self._blob_was_damaged = has_damaged_a_blob
        audit = Audit(client.reports(), self._witness, circumstances)
        audit.run(self._stage.leftovers)
        if second:
            audit.check_second_computer(second, self._scenario.keeps_jobs)
        self.figures.jobs.update(audit.counts)
        self.figures.workloads.update(
            report.workload for report in client.reports() if report.id and report.workload
        )
        return audit.violations

    def _keep_evidence(self, name, story, violations, second):
        folders = {"home": self._stage.home, "project": Path.cwd(), "logs": self._logs}
        for number, far_home in enumerate(self._stage.far_homes):
            folders[f"far-home-{number}"] = far_home
        if second:
            folders["second-home"] = second.computer.home
        destination = self._evidence_folder / name
        heading = "\n".join([*story, f"The evidence is in {destination}."])
        evidence.keep(destination, "\n\n".join([heading, *violations]), self._witness.runs, folders)
        self.figures.violations += [f"{heading}\n{violation}" for violation in violations]

    def _remove_jobs(self):
        """Remove every job. Returns a violation if that fails."""
        ids = [record.parent.name for record in self._stage.home.glob("jobs/*/job.json")]
        if not ids:
            return []
        removal = User().farside("rm", "--force", *ids, status=None)
        return [f"`farside rm` failed: {removal.stderr}"] if removal.returncode else []


def _least_used(names, uses, chance):
    return sorted(names, key=lambda name: (uses[name], chance.random()))


def _strike_once(fault, chance):
    """Try a fault until it finds something to strike, and return what it says of that."""
    deadline = time.monotonic() + PATIENCE
    while not (victim := fault(chance)):
        assert time.monotonic() < deadline, f"{fault} found nothing to strike"
        time.sleep(0.1)
    return victim
