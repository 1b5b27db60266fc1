"""Turns a laptop's requirements into those of a Linux job, with or without a GPU."""

from __future__ import annotations

import re

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from farside.model.environment import canonical, name_of

_NOT_FOR_LINUX = (
    r"pyobjc(-.*)?|appnope|appscript|py2app|mlx(-.*)?|(tensorflow|jax)-metal|pywin32|pywinpty|"
    r"pkg-resources"
)
# The same module and versions, in the build that suits.
_ON_LINUX = {
    "tensorflow-macos": "tensorflow",
    "opencv-python": "opencv-python-headless",
    "opencv-contrib-python": "opencv-contrib-python-headless",
}
_WITH_A_GPU = {"tensorflow-cpu": "tensorflow", "onnxruntime": "onnxruntime-gpu"}
_CUDA_EXTRAS = {"jax": "cuda12", "tensorflow": "and-cuda"}


def portable(line: str, gpu: bool, own_index: bool) -> str | None:
    """None if Linux has no use for it. Only a project's `own_index` has labels such as +cu126."""
    if not name_of(line):
        return line
    need = Requirement(line)
    name = canonical(need.name)
    if re.fullmatch(_NOT_FOR_LINUX, name):
        return None
    if gpu and (built := re.search(r"/whl/cpu/.*?-([\d.]+)", need.url or "")):
        need.url, need.specifier = None, SpecifierSet(f"=={built[1]}+cpu")
    if not own_index:
        need.specifier = SpecifierSet(re.sub(r"\+(?!cpu)[^,]*", "", str(need.specifier)))
    if not need.url:
        name = _ON_LINUX.get(name, name)
        need.name = name = _WITH_A_GPU.get(name, name) if gpu else name
    if gpu and name in _CUDA_EXTRAS and not any("cuda" in extra for extra in need.extras):
        need.extras.add(_CUDA_EXTRAS[name])
    # `==2.9` also accepts `2.9+cpu`, where an index has it.
    if cpu := re.search(r"==([^,+]+)(\+cpu[^,]*)", str(need.specifier)):
        need.specifier = SpecifierSet(f"=={cpu[1]}" + f",!={cpu[1]}{cpu[2]}" * gpu)
    return str(need)
