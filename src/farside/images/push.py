"""Putting layers on a base image, in a registry."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from farside.images.base import BaseImage
from farside.images.layers import Layer
from farside.images.reference import Reference, short_id
from farside.images.registry import DOCKER, OCI, BlobStream, Json, Registry, body_of, digest_of
from farside.model.errors import SpecError
from farside.model.units import format_size

# By the media type of the manifest.
_LAYER_TYPES = {
    OCI: "application/vnd.oci.image.layer.v1.tar+gzip",
    DOCKER: "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


def check_push(to: Reference) -> None:
    """Raise if a push would be refused. Nothing is stored."""
    _open_for_push(to).try_upload()


def push(
    base: BaseImage,
    layers: Sequence[Layer],
    changes: Mapping[str, Any],
    to: Reference,
    on_note: Callable[[str], object],
    on_progress: Callable[[str], object],
) -> Reference:
    """Push `base` with `layers` on top. The same input gives the same digest. Safe to repeat.

    `changes` replace fields of the base's container config, but for `Env`, a dict that is merged.
    """
    registry = _open_for_push(to)
    media_type = base.manifest.get("mediaType", OCI)  # Only an OCI manifest may leave it out.
    config = _encode(_new_config(base, layers, changes))
    config_blob = _descriptor(base.manifest["config"]["mediaType"], digest_of(config), len(config))
    layer_blobs = [
        _descriptor(_LAYER_TYPES[media_type], layer.digest, layer.size) for layer in layers
    ]
    manifest = _encode(
        {
            "schemaVersion": 2,
            "mediaType": media_type,
            "config": config_blob,
            "layers": base.manifest["layers"] + layer_blobs,
        }
    )

    sent = _send_base(base, registry, to, on_progress)
    on_note(_note_on_upload("base", sent))
    for layer, blob in zip(layers, layer_blobs):
        sent = _send_layer(layer, blob, registry, on_progress)
        on_note(_note_on_upload(layer.title, sent))
    if not registry.has(config_blob):
        registry.upload(config_blob, body_of(config))

    digest = digest_of(manifest)
    tag = to.tag or short_id(digest)
    registry.publish(tag, manifest, media_type)
    return to._replace(tag=tag, digest=digest)


def _open_for_push(to: Reference) -> Registry:
    if to.digest:
        raise SpecError(f"Cannot push to {to}: an image's content decides its digest; give a tag.")
    return Registry(to, push=True)


def _new_config(base: BaseImage, layers: Sequence[Layer], changes: Mapping[str, Any]) -> Json:
    """The base's config, with the further layers and the changes."""
    variables = {**base.environment, **changes.get("Env", {})}
    container_config = {**(base.config.get("config") or {}), **changes}
    container_config["Env"] = [f"{name}={value}" for name, value in sorted(variables.items())]
    diff_ids = base.config["rootfs"]["diff_ids"] + [layer.diff_id for layer in layers]
    config = {
        **base.config,
        "config": container_config,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    }
    if history := config.get("history"):  # It must account for every layer or for none.
        created = config.get("created", "1980-01-01T00:00:00Z")
        steps = [{"created": created, "created_by": f"farside: {layer.title}"} for layer in layers]
        config["history"] = history + steps
    return config


def _send_base(
    base: BaseImage, registry: Registry, to: Reference, on_progress: Callable[[str], object]
) -> int:
    """Give `to` the base's layers. Returns the bytes that had to pass through this machine."""

    def report(done: str) -> None:
        on_progress(f"sending base: {done}")

    source = Registry(base.reference)
    # It has a token of its own, so that a refusal to share the source does not stop the push.
    mounter = Registry(to, push=True, source=base.reference.repository)
    sent = 0
    for blob in base.hosted_layers:
        if registry.has(blob):
            continue
        if to.host == base.reference.host and mounter.mount(blob):
            continue
        registry.upload(blob, partial(source.download, blob, report))
        sent += blob["size"]
    return sent


def _send_layer(
    layer: Layer, blob: Json, registry: Registry, on_progress: Callable[[str], object]
) -> int:
    """Upload a layer unless the registry has it. Returns the bytes that were sent."""

    @contextmanager
    def open_layer() -> Iterator[BlobStream]:
        with open(layer.path, "rb") as file:
            yield BlobStream(file, blob, lambda done: on_progress(f"sending {layer.title}: {done}"))

    if registry.has(blob):
        return 0
    registry.upload(blob, open_layer)
    return layer.size


def _descriptor(media_type: str, digest: str, size: int) -> Json:
    """A blob's entry in a manifest."""
    return {"mediaType": media_type, "digest": digest, "size": size}


def _encode(value: Json) -> bytes:
    """JSON that is the same bytes, and so has the same digest, for equal values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _note_on_upload(title: str, sent: int) -> str:
    return f"{title}: sent {format_size(sent)}" if sent else f"{title}: already there"
