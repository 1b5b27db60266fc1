"""The image to build on."""

from __future__ import annotations

import gzip
import re
import tarfile
import zlib
from collections.abc import Callable
from posixpath import join
from typing import Any, NamedTuple

from farside.images.contents import Files, describe_python, read_layer
from farside.images.reference import Reference
from farside.images.registry import Json, Registry, retried
from farside.model.errors import SpecError, TargetError
from farside.model.interpreter import Python
from farside.state.build_once import key_of, once
from farside.state.files import read_json, write_json
from farside.state.staging_spec import DEFAULT_PATH

_USUAL_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


class Base(NamedTuple):
    reference: Reference
    digest: str
    manifest: Json
    config: Json

    @property
    def environment(self) -> dict[str, str]:
        settings = (self.config.get("config") or {}).get("Env") or ()
        return dict(setting.partition("=")[::2] for setting in settings)

    @property
    def hosted_layers(self) -> list[Json]:
        """All but the foreign ones, which whoever pulls the image fetches from their `urls`."""
        return [
            layer
            for layer in self.manifest["layers"]
            if not (layer.get("urls") and re.search("foreign|nondistrib", layer["mediaType"]))
        ]

    def python(
        self, cache: str, progress: Callable[[str], None], executable: str | None = None
    ) -> Python | None:
        """`executable`, or else the first Python on the PATH. None if it is not there, or is a
        script that hides its version. Only the first call downloads the image.
        """

        def search(draft: str) -> None:
            if not (machine := _MACHINES.get(self.config["architecture"])):
                raise SpecError("Packages can be installed only for linux/amd64 and linux/arm64.")
            files = self._files(progress)
            folders = self.environment.get("PATH", DEFAULT_PATH).split(":")
            names = [executable] if executable else ["python3", "python"]
            paths = (join("/", folder, name) for folder in folders for name in names)
            found = next((path for path in paths if isinstance(files.at(path), bytes)), None)
            write_json(draft, found and describe_python(files, found, machine))

        facts = read_json(once(f"{cache}/python-{key_of(self.digest, executable)}.json", search))
        return Python(*facts) if facts else None

    def _files(self, progress: Callable[[str], None]) -> Files:
        registry, files, layers = Registry(self.reference), Files(), self.hosted_layers
        if any("zstd" in layer["mediaType"] for layer in layers):
            raise TargetError(
                f"{self.reference} has zstd layers, which farside cannot look into; "
                "use a copy of it that is compressed with gzip."
            )

        @retried
        def read(layer: Json, title: str) -> dict[str, Any]:
            with registry.download(layer, lambda done: progress(f"{title}: {done}")) as stream:
                entries = read_layer(stream, packed="gzip" in layer["mediaType"])
                while stream.read():  # The digest is checked at the end.
                    pass
            return entries

        try:
            for number, layer in enumerate(layers, 1):
                files.apply(read(layer, f"reading base layer {number} of {len(layers)}"))
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise TargetError(f"A layer of {self.reference} cannot be read: {error}.") from error
        return files


def find_base(reference: Reference, platform: str) -> Base:
    """The image of `reference` for a platform such as `linux/amd64` or `linux/arm64/v8`."""
    if not re.fullmatch(r"\w+/\w+(/[\w.]+)?", platform):
        raise SpecError(f"{platform!r} is not a platform; write linux/amd64 or linux/arm64.")
    wanted = _platform(dict(zip(("os", "architecture", "variant"), platform.split("/"))))

    def choose(offers: list[tuple[str, str]]) -> str:
        for name, digest in offers:
            if name == wanted:
                return digest
        names = ", ".join(sorted({name for name, _ in offers} - {"unknown/unknown"})) or "none"
        raise TargetError(f"{reference} is not made for {platform}; its platforms are: {names}.")

    registry = Registry(reference)
    manifest, digest = registry.manifest(reference.digest or reference.tag or "latest")
    if listed := "manifests" in manifest:
        offers = [(_platform(m.get("platform", {})), m["digest"]) for m in manifest["manifests"]]
        manifest, digest = registry.manifest(choose(offers))
    config = registry.config(manifest["config"]) if "config" in manifest else {}
    if "rootfs" not in config:
        raise TargetError(f"{reference} is not an OCI or Docker schema 2 image; choose another.")
    if not listed:
        choose([(_platform(config), digest)])
    return Base(reference, digest, manifest, config)


def _platform(facts: Json) -> str:
    architecture, variant = facts.get("architecture", "unknown"), facts.get("variant")
    unusual = variant and variant != _USUAL_VARIANTS.get(architecture)
    return f"{facts.get('os', 'unknown')}/{architecture}" + (f"/{variant}" if unusual else "")
