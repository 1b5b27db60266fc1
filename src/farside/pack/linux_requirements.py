"""Turns a laptop's requirements into those of a Linux job, with or without a GPU."""

from __future__ import annotations

import re

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from farside.model.environment import canonical_name, name_of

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

_CPU_WHEEL_URL = r"/whl/cpu/.*?-(?P<version>[\d.]+)"
_CPU_PIN = r"==(?P<version>[^,+]+)(?P<label>\+cpu[^,]*)"
_OTHER_LABEL = r"\+(?!cpu)[^,]*"  # Such as +cu126.


def for_linux(line: str, gpu: bool, has_own_index: bool) -> str | None:
    """A requirement as a Linux job needs it. None if Linux has no use for it.

    A label such as +cu126 is dropped unless the project has its own index, as no other has those.
    """
    if not name_of(line):
        return line
    requirement = Requirement(line)
    name = canonical_name(requirement.name)
    if re.fullmatch(_NOT_FOR_LINUX, name):
        return None

    cpu_wheel = re.search(_CPU_WHEEL_URL, requirement.url or "")
    if gpu and cpu_wheel:  # It becomes a pin, which is turned away from that build below.
        requirement.url = None
        requirement.specifier = SpecifierSet(f"=={cpu_wheel['version']}+cpu")
    if not has_own_index:
        requirement.specifier = SpecifierSet(re.sub(_OTHER_LABEL, "", str(requirement.specifier)))
    if not requirement.url:
        name = _suitable_build(name, gpu)
        requirement.name = name
    has_cuda_extra = any("cuda" in extra for extra in requirement.extras)
    if gpu and name in _CUDA_EXTRAS and not has_cuda_extra:
        requirement.extras.add(_CUDA_EXTRAS[name])
    requirement.specifier = _without_cpu_label(requirement.specifier, gpu)
    return str(requirement)


def _suitable_build(name: str, gpu: bool) -> str:
    name = _ON_LINUX.get(name, name)
    return _WITH_A_GPU.get(name, name) if gpu else name


def _without_cpu_label(specifier: SpecifierSet, gpu: bool) -> SpecifierSet:
    """Turn `==2.9+cpu` into `==2.9`."""
    pin = re.search(_CPU_PIN, str(specifier))
    if not pin:
        return specifier
    version = pin["version"]
    if gpu:  # `==2.9` also accepts `2.9+cpu`, where an index has it.
        return SpecifierSet(f"=={version},!={version}{pin['label']}")
    return SpecifierSet(f"=={version}")
