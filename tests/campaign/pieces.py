"""Runs a piece of a campaign, with its scenarios side by side, and keeps its figures in a file."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field

from support import ROOT, git

from campaign.scenarios import SCENARIOS, deal, faults_by_scenario

FOLDER = ROOT / ".faults"
TESTS = "tests/end_to_end/test_faults.py"
SOURCE = ["src", "tests", "testbed", "pyproject.toml", "constraints.txt"]  # What a run depends on.
_LOG_TAIL = 6000  # Characters.


class Mismatch(Exception):
    """Some pieces are not those of one whole campaign."""


@dataclass
class Plan:
    """What all the pieces of a campaign have in common."""

    faults: int
    pieces: int
    seed: int
    kinds: str
    scenarios: list[str]

    def faults_of(self, number):
        return deal(self.faults, [1] * self.pieces)[number - 1]

    def seed_of(self, number):
        return self.seed * self.pieces + number - 1


@dataclass
class Piece:
    plan: Plan
    number: int
    commit: str
    source: str  # A digest of the files, committed or not.
    date: str
    cores: int
    seconds: float = 0
    figures: dict[str, dict] = field(default_factory=dict)  # By scenario.
    breakdowns: list[str] = field(default_factory=list)  # What kept it from running as planned.

    def problems(self):
        violations = [text for each in self.figures.values() for text in each["violations"]]
        return [*violations, *self.breakdowns]


def digest_of_source():
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCE, cwd=ROOT)
    digest = hashlib.sha256()
    for name in sorted(names.split("\0")):
        if (ROOT / name).is_file():
            digest.update(name.encode() + hashlib.sha256((ROOT / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def describe_commit():
    commit = git("rev-parse", "--short", "HEAD", cwd=ROOT).strip()
    return f"{commit} with changes" if git("status", "--porcelain", *SOURCE, cwd=ROOT) else commit


def run(plan, number, folder, at_once):
    """Run one piece. Its logs and evidence go in a folder beside the file of its figures."""
    output = folder / f"piece-{number}-of-{plan.pieces}"
    _set_aside(output)
    output.mkdir(parents=True)
    today = time.strftime("%Y-%m-%d")
    piece = Piece(plan, number, describe_commit(), digest_of_source(), today, os.cpu_count())
    counts = faults_by_scenario(plan.faults_of(number))
    names = [name for name in SCENARIOS if counts[name] and name in plan.scenarios]

    began = time.monotonic()
    for name, status in _side_by_side(names, at_once, lambda name: _start(name, piece, output)):
        figures = output / f"{name}.json"
        if figures.exists():
            piece.figures[name] = json.loads(figures.read_text())
        has_violations = name in piece.figures and piece.figures[name]["violations"]
        if (status and not has_violations) or name not in piece.figures:
            log = (output / f"{name}.log").read_text()
            piece.breakdowns.append(f"The scenario {name} broke down:\n{log[-_LOG_TAIL:]}")
        outcome = "failed" if status else "passed"
        print(f"{name} has {outcome}, at {time.monotonic() - began:.0f} s", flush=True)
    piece.seconds = time.monotonic() - began

    if digest_of_source() != piece.source:
        piece.breakdowns.append(f"The source changed while piece {number} ran.")
    output.with_suffix(".json").write_text(json.dumps(asdict(piece), indent=1))
    return piece


def _set_aside(output):
    """Make way for a piece that is run again. The evidence of a violation is kept."""
    output.with_suffix(".json").unlink(missing_ok=True)
    if any(output.glob("*/story.txt")):
        output.rename(output.with_name(f"{output.name}-before-{time.strftime('%Y%m%d-%H%M%S')}"))
    shutil.rmtree(output, ignore_errors=True)


def _start(name, piece, output):
    plan = piece.plan
    command = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "--testbed", "-m", "", TESTS]
    command += ["-k", f"[{name}]", f"--kinds={plan.kinds}", f"--faults-folder={output}"]
    command += [f"--faults={plan.faults_of(piece.number)}", f"--seed={plan.seed_of(piece.number)}"]
    with open(output / f"{name}.log", "w") as log:
        return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)


def _side_by_side(names, at_once, start):
    """Start each scenario once no earlier one is in its way. Yields names and exit statuses."""
    unfinished = list(names)
    running = {}
    while unfinished:
        for position, name in enumerate(unfinished):
            earlier = (SCENARIOS[other] for other in unfinished[:position])
            is_free = not any(map(SCENARIOS[name].conflicts_with, earlier))
            if is_free and name not in running and len(running) < at_once:
                running[name] = start(name)
        time.sleep(0.1)
        for name, process in list(running.items()):
            if process.poll() is not None:
                del running[name]
                unfinished.remove(name)
                yield name, process.returncode


def load_all(folder):
    """The pieces in a folder, in order. Raises `Mismatch` unless they make one whole campaign."""
    pieces = []
    for path in folder.glob("piece-*.json"):
        stored = json.loads(path.read_text())
        pieces.append(Piece(**{**stored, "plan": Plan(**stored["plan"])}))
    if not pieces:
        raise Mismatch(f"{folder} has no pieces; run `python3 scripts/dev.py faults` first.")
    pieces.sort(key=lambda piece: piece.number)

    first = pieces[0]
    for piece in pieces:
        if piece.plan != first.plan:
            raise Mismatch(f"Delete the pieces of one campaign: {first.plan}, or {piece.plan}.")
        if piece.source != first.source:
            raise Mismatch(
                f"Piece {first.number} ran on {first.commit}, and piece {piece.number} on other "
                f"source, at {piece.commit}. Run again those that are out of date."
            )
        if piece.breakdowns:
            raise Mismatch(f"Run piece {piece.number} again. {piece.breakdowns[0]}")
    missing = set(range(1, first.plan.pieces + 1)) - {piece.number for piece in pieces}
    if missing:
        raise Mismatch(f"Run piece {min(missing)}/{first.plan.pieces}, which is missing.")
    return pieces
