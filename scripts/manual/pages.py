"""The reference pages that are made from the code. They are committed, to be read on a git host."""

from scripts.manual import commands, python_api, targets
from scripts.manual.links import REFERENCE

MAKERS = {"api.md": python_api, "commands.md": commands, "options-by-target.md": targets}
NOTICE = "<!-- Made from the code. To renew it: python -m scripts.manual -->"


def generated_pages():
    """The text that each of those pages should have, by its path."""
    return {REFERENCE / name: f"{maker.page()}\n{NOTICE}\n" for name, maker in MAKERS.items()}
