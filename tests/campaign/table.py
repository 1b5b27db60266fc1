"""Adds up the figures of some pieces, as the tables of docs/internals/faults.md."""

from support import ROOT

from campaign.figures import Figures
from campaign.scenarios import SCENARIOS

PAGE = ROOT / "docs/internals/faults.md"
BEGIN = "<!-- figures -->\n"
END = "<!-- end of figures -->\n"
COUNTS = ("as due", "failed", "damaged", "resumed", "followed")


def render(pieces):
    by_scenario = {}
    total = Figures()
    for piece in pieces:
        for name, stored in piece.figures.items():
            by_scenario.setdefault(name, Figures()).add(stored)
            total.add(stored)
    heading = ["scenario", "faults", *COUNTS, "violations", "kinds"]
    rows = [heading, ["---"] * len(heading)]
    for name, figures in sorted(by_scenario.items()):
        rows.append([name, *_counts(figures), _listing(figures.faults)])
    rows.append(["all", *_counts(total), ""])
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    method = _describe(pieces, total.faults.total())
    return "\n".join(
        [method, "", *lines, "", f"Jobs by workload: {_listing(total.workloads)}.", ""]
    )


def rewrite(pieces, page=PAGE):
    before, _, rest = page.read_text().partition(BEGIN)
    _, _, after = rest.partition(END)
    page.write_text(f"{before}{BEGIN}{render(pieces)}{END}{after}")


def _counts(figures):
    jobs = [figures.jobs[name] for name in COUNTS]
    return [figures.faults.total(), *jobs, len(figures.violations)]


def _listing(counter):
    return ", ".join(f"{name} {count}" for name, count in sorted(counter.items()))


def _describe(pieces, faults):
    last = pieces[-1]
    plan = last.plan
    options = f"--faults={plan.faults} --seed={plan.seed}"
    if plan.kinds != "all":
        options += f" --kinds='{plan.kinds}'"
    if set(plan.scenarios) != SCENARIOS.keys():
        options += f" --scenarios={','.join(plan.scenarios)}"
    minutes = sum(piece.seconds for piece in pieces) / 60
    return (
        f"Measured on {last.date} at commit {last.commit}, on {last.cores} cores, "
        f"with `{options}`.\n"
        f"Pieces: {len(pieces)} of {plan.pieces}. They took {minutes:.1f} minutes, "
        f"for {faults / minutes:.0f} faults a minute."
    )
