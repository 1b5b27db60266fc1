"""Runs a piece of the fault campaign, or adds the pieces up. See docs/internals/faults.md."""

import argparse
import sys
from pathlib import Path

from campaign import pieces, table
from campaign.faults import kinds
from campaign.scenarios import SCENARIOS


def piece(text):
    number, _, count = text.partition("/")
    if not (number.isdigit() and count.isdigit() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N, such as 2/6")
    return int(number), int(count)


def kind_names(text):
    try:
        kinds.select(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None
    return text


def scenario_names(text):
    names = text.split(",")
    if not set(names) <= SCENARIOS.keys():
        raise argparse.ArgumentTypeError(f"the scenarios are {', '.join(SCENARIOS)}")
    return names


def positive(text):
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="strike faults, and write the figures to a file")
    run.add_argument("--faults", type=positive, default=1000, help="in all pieces and scenarios")
    run.add_argument("--piece", type=piece, default=(1, 1), metavar="K/N", help="run only this one")
    run.add_argument("--seed", type=int, default=0, help="each piece makes its own from this")
    run.add_argument("--kinds", type=kind_names, default="all", help="all, private, or names")
    run.add_argument("--scenarios", type=scenario_names, default=list(SCENARIOS), help="names")
    run.add_argument("--at-once", type=positive, default=4, help="scenarios that run side by side")
    add_up = commands.add_parser("table", help="add up the pieces, and rewrite the manual's table")
    for command in (run, add_up):
        command.add_argument("--folder", type=Path, default=pieces.FOLDER, help="of the pieces")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    folder = arguments.folder.absolute()
    if arguments.command == "run":
        number, count = arguments.piece
        plan = pieces.Plan(
            arguments.faults, count, arguments.seed, arguments.kinds, arguments.scenarios
        )
        done = [pieces.run(plan, number, folder, arguments.at_once)]
    else:
        try:
            done = pieces.load_all(folder)
        except pieces.Mismatch as problem:
            sys.exit(str(problem))
        table.rewrite(done)
    print(table.render(done))
    problems = [problem for each in done for problem in each.problems()]
    if problems:
        sys.exit("\n\n".join(problems))


if __name__ == "__main__":
    main()
