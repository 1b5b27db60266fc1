"""Links from one reference page to another."""

from pathlib import Path

REFERENCE = Path(__file__).resolve().parents[2] / "docs/reference"


def link_to(place):
    """A link to `page.md` or `page.md#anchor`, with that page's title as its text."""
    first_line = (REFERENCE / place.partition("#")[0]).read_text().partition("\n")[0]
    return f"[{first_line.removeprefix('# ')}]({place})"
