"""Makes a wheel of an installed package that no index has. It is the same bytes every time."""

from __future__ import annotations

import io
import re
import zipfile
from pathlib import Path

from farside.agent.home import Home
from farside.pack.installed import Package
from farside.stores import blobs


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
    about = {
        "METADATA": "Metadata-Version: 2.1\n" + "".join(f"{k}: {v}\n" for k, v in fields),
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        "entry_points.txt": read("entry_points.txt") or "",
    }
    files.update({f"{stem}.dist-info/{file}": text.encode() for file, text in about.items()})
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f'"{file}",,\n' for file in (*files, record)).encode()
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        for file, contents in files.items():
            wheel.writestr(zipfile.ZipInfo(file), contents)
    return f"{stem}-{tag}.whl", blobs.put(home, data.getvalue())
