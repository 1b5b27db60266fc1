"""What an image's layers tell of its files and its Python, without its being run."""

from __future__ import annotations

import gzip
import re
import tarfile
from collections.abc import Iterator
from posixpath import basename, dirname, join, normpath
from typing import Any

from farside.model.environment import canonical
from farside.model.interpreter import Python

_GLIBCS = (17, 28, *range(31, 41))  # Those for which uv has a name.
_HEADER = r"(?m)^(?:Name|Version|Provides-Extra|Requires-Dist):[^\r\n]*"


def read_layer(layer: Any, packed: bool) -> dict[str, Any]:
    """By path: a dict for a folder, the target of a link, or the bytes of a file that matter."""
    entries: dict[str, Any] = {}
    if packed:  # Unlike tarfile, gzip goes on past the first of several members.
        layer = gzip.GzipFile(fileobj=layer, mode="rb")
    with tarfile.open(fileobj=layer, mode="r|") as archive:
        for entry in archive:
            path = normpath(join("/", entry.name))
            if entry.isdir() or entry.issym():
                entries[path] = {} if entry.isdir() else entry.linkname
            elif entry.islnk():
                entries[path] = entries.get(normpath(join("/", entry.linkname)), b"")
            else:
                entries[path] = _excerpt(path, archive, entry) if entry.isfile() else b""
    return entries


def _excerpt(path: str, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> bytes:
    def content() -> bytes:
        file = archive.extractfile(entry)
        return file.read() if file else b""

    if path.endswith((".dist-info/METADATA", ".egg-info/PKG-INFO", ".egg-info", "/pyvenv.cfg")):
        return re.split(rb"\r?\n\r?\n", content(), maxsplit=1)[0]
    if re.search(r"/libc(\.so\.6|-2\.\d+\.so)$", path):
        return b"".join(re.findall(rb"release version 2\.(\d+)", content())[:1])
    return b""


class Files:
    """The tree that a container of the image would see."""

    def __init__(self) -> None:
        self._root: dict[str, Any] = {}

    def apply(self, entries: dict[str, Any]) -> None:
        # A whiteout hides only what is in lower layers, so those go first.
        for path in sorted(entries, key=lambda path: "/.wh." not in path):
            *parents, name = path[1:].split("/")
            folder = self._root
            for parent in parents:
                if not isinstance(folder.get(parent), dict):
                    folder[parent] = {}
                folder = folder[parent]
            if name == ".wh..wh..opq":
                folder.clear()
            elif name.startswith(".wh."):
                folder.pop(name[4:], None)
            elif not (entries[path] == {} and isinstance(folder.get(name), dict)):
                folder[name] = entries[path]

    def resolve(self, path: str) -> tuple[str, Any]:
        """The path with no link in it, and what is there, or None."""
        ahead, links = path.split("/"), 0
        trail: list[tuple[str, Any]] = [("", self._root)]
        while ahead:
            name, (here, folder) = ahead.pop(0), trail[-1]
            if name == "..":
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                if not isinstance(folder, dict) or name not in folder or links > 40:
                    return path, None
                if isinstance(found := folder[name], str):
                    ahead[:0], links = found.split("/"), links + 1
                    trail = trail[:1] if found.startswith("/") else trail
                else:
                    trail.append((f"{here}/{name}", found))
        return trail[-1]

    def at(self, path: str) -> Any:
        return self.resolve(path)[1]

    def text(self, path: str) -> str:
        return found.decode(errors="replace") if isinstance(found := self.at(path), bytes) else ""

    def names(self, path: str) -> list[str]:
        return sorted(found) if isinstance(found := self.at(path), dict) else []


def describe_python(files: Files, executable: str, machine: str) -> Python | None:
    real, home = files.resolve(executable)[0], dirname(dirname(executable))
    venv = dict(re.findall(r"(?m)^([\w-]+) *= *(.*?)\s*$", files.text(join(home, "pyvenv.cfg"))))
    prefix = dirname(dirname(real))
    if "home" in venv and prefix == files.resolve(home)[0]:  # Its Python is a copy, not a link.
        prefix = dirname(files.resolve(venv["home"])[0])
    modules = (files.resolve(f"{prefix}/lib/{name}/os.py") for name in files.names(f"{prefix}/lib"))
    libraries = [basename(dirname(path)) for path, found in modules if found is not None]
    clues = [basename(real), venv.get("version") or venv.get("version_info", ""), *libraries]
    if not (match := re.search(r"\d\.\d+", " ".join(clues))):
        return None
    version = match[0]
    folders = [f"{home}/{lib}/python{version}/site-packages" for lib in ("lib", "lib64") if venv]
    if not venv or venv.get("include-system-site-packages", "").lower() == "true":
        folders += _system_sites(files, prefix, f"python{version}")
    sites = list(dict.fromkeys(p for p, found in map(files.resolve, folders) if found is not None))
    return Python(
        executable, version, _uv_platform(files, machine), sites, _installed(files, sites)
    )


def _system_sites(files: Files, prefix: str, python: str) -> Iterator[str]:
    if prefix == "/usr" and files.at("/etc/debian_version") is not None:
        for folder in (f"local/lib/{python}", "lib/python3", f"lib/{python}"):
            yield f"/usr/{folder}/dist-packages"
        return
    red_hat = prefix == "/usr" and files.at("/etc/system-release") is not None
    for root in ("/usr/local", prefix) if red_hat else (prefix,):
        yield from (f"{root}/{lib}/{python}/site-packages" for lib in ("lib64", "lib"))


def _installed(files: Files, sites: list[str]) -> list[str]:
    packages: dict[str, str] = {}
    for path in (f"{site}/{name}" for site in sites for name in files.names(site)):
        if path.endswith((".dist-info", ".egg-info")):
            text = "".join(files.text(path + file) for file in ("/METADATA", "/PKG-INFO", ""))
            if name := re.search(r"(?m)^Name: *(\S+)", text):
                lines = "".join(f"{line}\n" for line in re.findall(_HEADER, text))
                packages.setdefault(canonical(name[1]), lines)
    return list(packages.values())


def _uv_platform(files: Files, machine: str) -> str:
    for folder in (f"lib/{machine}-linux-gnu", "lib64", "lib"):
        if minor := files.text(f"/{folder}/libc.so.6") or files.text(f"/usr/{folder}/libc.so.6"):
            known = max((glibc for glibc in _GLIBCS if glibc <= int(minor)), default=_GLIBCS[0])
            return f"{machine}-manylinux_2_{known}"
    musl = files.at(f"/lib/ld-musl-{machine}.so.1") is not None
    return f"{machine}-unknown-linux-musl" if musl else f"{machine}-manylinux_2_28"
