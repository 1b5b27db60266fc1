"""Keeps the files that a job's `outputs` option names."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator


def files_under(path: str) -> Iterator[str]:
    """The file at `path`, or every file in the folder there. Links to folders are not followed."""
    if os.path.isfile(path):
        yield path
    for folder, _, names in os.walk(path):
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))


def collect(patterns: Iterable[str], workdir: str, destination: str) -> Iterator[str]:
    """Copy what the patterns match, and yield a sentence for whatever could not be had."""
    jobs = os.path.dirname(os.path.dirname(destination)) + os.sep
    kept = set()
    for pattern in patterns:
        matches = glob.glob(os.path.join(glob.escape(workdir), pattern), recursive=True)
        # The state folder may lie inside the working directory.
        files = [f for match in matches for f in files_under(match) if not f.startswith(jobs)]
        if not files and not glob.glob(f"{glob.escape(destination)}/{pattern}", recursive=True):
            yield f"The outputs pattern {pattern!r} matched no file in {workdir}."
        for path in files:
            from shutil import copy2  # Slow to import, and most jobs name no outputs.

            name = os.path.relpath(path, workdir)
            if name in kept:
                continue
            kept.add(name)
            try:
                os.makedirs(os.path.dirname(os.path.join(destination, name)), exist_ok=True)
                copy2(path, os.path.join(destination, name))
            except OSError as problem:
                yield f"The output {name!r} could not be kept: {problem}."
