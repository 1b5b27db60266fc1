"""Makes a plug-in's package known as pip would, to this process and to its children."""

import os

from support import write


def write_dist_info(folder, name, entry_points):
    """`entry_points` is the table of that name in a pyproject.toml."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    write(info / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = []
    for group, entries in entry_points.items():
        lines.append(f"[{group}]")
        lines += [f"{scheme} = {place}" for scheme, place in entries.items()]
    write(info / "entry_points.txt", "\n".join(lines))


def put_on_path(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
