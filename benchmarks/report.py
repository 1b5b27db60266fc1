"""Writes figures into the docs."""

import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import psutil

DOCS = Path(__file__).parent.parent / "docs"
DOC = DOCS / "internals/performance.md"
LIMITS_DOC = DOCS / "reference/limits.md"


def seconds(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.{1 if value < 0.02 else 0}f} ms"


def microseconds(value):
    return f"{value * 1e6:.0f} µs"


def mebibytes(value):
    return f"{value / 2**20:.0f} MiB"


def ratio(value):
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rewrite(section, packages, *paragraphs, doc=DOC):
    """Replace what stands between `<!-- SECTION -->` and the next `<!-- end -->`."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in packages)]
    about = (
        f"Measured on {time.strftime('%Y-%m-%d')}, on {os.cpu_count()} cores "
        f"({processor[1] if processor else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {', '.join(versions)}."
    )
    text = "\n\n".join([f"<!-- {section} -->", about, *paragraphs, "<!-- end -->"])
    doc.write_text(
        re.sub(rf"(?s)<!-- {section} -->.*?<!-- end -->", lambda _: text, doc.read_text())
    )
