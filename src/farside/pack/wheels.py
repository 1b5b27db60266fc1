"""Makes a wheel of an installed package that no index has. It is the same bytes every time."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farside.model.environment import canonical
from farside.pack.installed import Package
from farside.state import blobs
from farside.state.home import Home


def store_wheel(home: Home, name: str, package: Package, *, requires: bool) -> tuple[str, str]:
    """Its file name and blob. An editable package's holds no code, which travels as source."""
    read, stem = package.distribution.read_text, f"{name.replace('-', '_')}-{package.version}"
    own = [] if package.editable else package.files
    files = {
        file: Path(str(package.distribution.locate_file(file))).read_bytes()
        for file in own
        if not re.search(r"^\.\./|\.dist-info/|\.pyc$", file)
    }
    tags = re.findall(r"^Tag: (\S+)", read("WHEEL") or "", re.MULTILINE) if own else []
    tag = tags[-1] if tags else "py3-none-any"
    head = package.distribution.metadata
    fields = [("Name", name), ("Version", package.version)]
    fields += [("Provides-Extra", extra) for extra in head.get_all("Provides-Extra") or ()]
    fields += [("Requires-Dist", str(need)) for need in package.requires if requires]
    return _store(home, stem, tag, fields, read("entry_points.txt") or "", files)


def store_project_wheel(home: Home, project: Mapping[str, Any]) -> tuple[str, str]:
    """The same for the `[project]` of one that is not installed: its version and its commands."""
    name, version = canonical(project["name"]), str(project["version"]).replace("-", "")
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{key} = {place}\n" for key, place in entries.items())
        for group, entries in groups.items()
    )
    fields = [("Name", name), ("Version", version)]
    stem = f"{name.replace('-', '_')}-{version}"
    return _store(home, stem, "py3-none-any", fields, entry_points, {})


def _store(
    home: Home,
    stem: str,
    tag: str,
    fields: list[tuple[str, str]],
    entry_points: str,
    files: dict[str, bytes],
) -> tuple[str, str]:
    about = {
        "METADATA": "Metadata-Version: 2.1\n" + "".join(f"{k}: {v}\n" for k, v in fields),
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        "entry_points.txt": entry_points,
    }
    files.update({f"{stem}.dist-info/{file}": text.encode() for file, text in about.items()})
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f'"{file}",,\n' for file in (*files, record)).encode()
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        for file, contents in files.items():
            wheel.writestr(zipfile.ZipInfo(file), contents)
    return f"{stem}-{tag}.whl", blobs.put(home, data.getvalue())
