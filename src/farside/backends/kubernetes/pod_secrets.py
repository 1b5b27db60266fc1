"""The Secrets in which a pod is sent farside itself, a job's code, its call and its instructions.

Each of these is cut into files named KIND-0, KIND-1 and so on, which the pod joins again.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from functools import cache

from farside.backends.kubernetes.api import Api, Json
from farside.backends.kubernetes.manifest import MANAGED_LABELS
from farside.backends.kubernetes.node import contract
from farside.backends.kubernetes.node.contract import PodInstructions, job_name
from farside.model.stored import to_fields
from farside.model.units import MIB
from farside.pack.runtime_bundle import runtime_bundle_files, runtime_bundle_key
from farside.state.files import read_bytes, write_whole
from farside.state.home import runtime_folder

Secrets = dict[str, dict[str, bytes]]  # By the name of each Secret, its files by name.

MOST_IN_SECRETS = 3 * MIB  # Of a job's code and arguments, zipped.
_SECRET_CAPACITY = MIB - 2**14
_NAME_SUFFIXES = ("", "-b", "-c", "-d", "-e", "-f", "-g", "-h")


def _shared_name(first_job: str) -> str:
    return f"{job_name(first_job)}-code"


def _pack_runtime_bundle() -> bytes:
    """A zip that is compressed as a whole. File by file, it would be a quarter larger."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        for name, path in sorted(runtime_bundle_files().items()):
            archive.write(path, name)
    return zlib.compress(data.getvalue())


def _label_of(packed: bytes) -> bytes:
    return f"{runtime_bundle_key()} {zlib.crc32(packed)}".encode()


@cache
def _packed_runtime_bundle() -> bytes:
    """The packed bundle. The last one is kept on this host, since packing it is slow."""
    path = f"{runtime_folder()}/packed-bundle"
    label, _, packed = read_bytes(path).partition(b"\n")
    if label == _label_of(packed):
        return packed
    packed = _pack_runtime_bundle()
    with contextlib.suppress(OSError):
        write_whole(path, [_label_of(packed), b"\n", packed])
    return packed


def shared_secrets(first_job: str, code: bytes) -> Secrets:
    """The Secrets that the jobs of a batch share."""
    contents = {contract.RUNTIME_BUNDLE: _packed_runtime_bundle(), contract.CODE: code}
    return _pack(_shared_name(first_job), contents)


def own_secrets(job: str, instructions: PodInstructions, call: bytes) -> Secrets:
    """The Secrets that are one job's alone."""
    contents = {
        contract.INSTRUCTIONS: json.dumps(to_fields(instructions)).encode(),
        contract.CALL: call,
    }
    return _pack(job_name(job), contents)


def _pack(name: str, contents: Mapping[str, bytes]) -> Secrets:
    """Cut each kind of content into files, in as few Secrets as will hold them."""
    secrets: list[dict[str, bytes]] = [{}]
    for kind, data in contents.items():
        number = 0
        while data:
            files = secrets[-1]
            room = _SECRET_CAPACITY - sum(len(part) for part in files.values())
            files[f"{kind}-{number}"] = data[:room]
            data = data[room:]
            number += 1
            if data:
                secrets.append({})
    return {name + _NAME_SUFFIXES[index]: files for index, files in enumerate(secrets)}


def files_by_secret(secrets: Secrets) -> dict[str, list[str]]:
    """The names of each Secret's files."""
    return {name: list(files) for name, files in secrets.items()}


def files_of_a_small_job(job: str) -> dict[str, list[str]]:
    """The names of each Secret's files, for a job with nothing of its own that must be cut."""
    return {
        **files_by_secret(shared_secrets(job, code=b"small")),
        job_name(job): [f"{contract.INSTRUCTIONS}-0", f"{contract.CALL}-0"],
    }


def create(api: Api, secrets: Secrets, owners: list[Json]) -> None:
    for name, files in secrets.items():
        data = {file: base64.b64encode(content).decode() for file, content in files.items()}
        metadata = {"name": name, "labels": MANAGED_LABELS, "ownerReferences": owners}
        api.create("secrets", {"metadata": metadata, "immutable": True, "data": data})
