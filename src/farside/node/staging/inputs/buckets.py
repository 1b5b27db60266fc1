"""Objects and prefixes from S3 and Google Cloud Storage. Each object is kept once, and linked."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import boto3

from farside.model.errors import TargetError
from farside.model.units import MIB, format_progress
from farside.state.build_once import key_of, once
from farside.state.files import link_or_copy

WORKERS = 8
TRIES = 3


class Object(NamedTuple):
    key: str
    size: int
    etag: str


class S3:
    """Through boto3: obstore neither finds a bucket's region nor tells keys as they are."""

    def __init__(self, bucket: str, signed: bool = True) -> None:
        session, botocore = boto3.Session(), boto3.session.botocore
        signing = None if signed and session.get_credentials() else botocore.UNSIGNED
        self.client = session.client("s3", config=botocore.config.Config(signature_version=signing))
        self.bucket, self.place = bucket, f"{self.client.meta.endpoint_url}/{bucket}"

    def head(self, key: str) -> Object | None:
        try:
            found = self.client.head_object(Bucket=self.bucket, Key=key)
        except self.client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("403", "404"):  # The listing will say which.
                return None
            raise
        return Object(key, found["ContentLength"], found["ETag"])

    def below(self, prefix: str) -> Iterator[Object]:
        pages = self.client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self.bucket, Prefix=prefix):
            for found in page.get("Contents", ()):
                yield Object(found["Key"], found["Size"], found["ETag"])

    def read(self, item: Object) -> Iterator[bytes]:
        body = self.client.get_object(Bucket=self.bucket, Key=item.key, IfMatch=item.etag)["Body"]
        with contextlib.closing(body):
            yield from body.iter_chunks(MIB)


class Google:
    def __init__(self, bucket: str, signed: bool = True) -> None:
        from obstore.store import GCSStore

        self.store: Any = GCSStore(
            bucket, skip_signature=not signed, client_options={"timeout": "5m"}
        )
        self.place = f"gs://{bucket}"

    def head(self, key: str) -> Object | None:
        try:
            found = self.store.head(key)
        except FileNotFoundError:
            return None
        return Object(key, found["size"], found["e_tag"])

    def below(self, prefix: str) -> Iterator[Object]:
        for page in self.store.list(prefix or None):
            for found in page:
                # obstore drops the slash of a folder marker, which then looks like an empty file.
                if found["size"] or self.head(found["path"]):
                    yield Object(found["path"], found["size"], found["e_tag"])

    def read(self, item: Object) -> Iterator[bytes]:
        for start in range(0, item.size, 8 * MIB):  # The time limit is for a whole request.
            options = {"range": (start, start + 8 * MIB), "if_match": item.etag}
            yield self.store.get(item.key, options=options).bytes()


def _look(bucket: S3 | Google, key: str) -> tuple[S3 | Google, Object | None, str, list[Object]]:
    """The object at the key if there is one, the prefix, and the objects to fetch."""
    single = bucket.head(key) if key and not key.endswith("/") else None
    prefix = key[: key.rfind("/") + 1] if single else key and key.removesuffix("/") + "/"
    return bucket, single, prefix, [single] if single else sorted(bucket.below(prefix))


def fetch(source: str, cache: str, progress: Callable[[str], None]) -> str:
    name, _, key = source.partition("://")[2].partition("/")
    kind = S3 if source.lower().startswith("s3") else Google
    with _explained(source):
        try:
            bucket, single, prefix, items = _look(kind(name), key)
        except Exception as refusal:  # A narrow role may be denied what is open to anyone.
            if not re.search(r"AccessDenied|403 Forbidden", str(refusal)):
                raise
            try:
                bucket, single, prefix, items = _look(kind(name, signed=False), key)
            except Exception:
                raise refusal from None
    files = {
        item.key[len(prefix) :]: item
        for item in items
        if item.key.startswith(prefix) and not item.key.endswith("/")
    }
    if not files:
        raise TargetError(f"There is no object at or below {source}. Check its spelling.")
    for path, item in files.items():
        steps = path.split("/")
        parents = ("/".join(steps[:depth]) for depth in range(1, len(steps)))
        if {"", ".", ".."}.intersection(steps) or any(parent in files for parent in parents):
            raise TargetError(
                f"The key {item.key!r} cannot be a file inside the input's folder. "
                "Rename the object, or choose a prefix without it."
            )

    def link(draft: str) -> None:
        copies = _download(bucket, list(files.values()), f"{cache}/objects", progress)
        for path, copy in zip(files, copies):
            os.makedirs(os.path.dirname(f"{draft}/{path}"), exist_ok=True)
            link_or_copy(copy, f"{draft}/{path}")

    folder = once(f"{cache}/{key_of(bucket.place, files)}", link)
    return f"{folder}/{key[len(prefix) :]}" if single else folder


def _download(
    bucket: S3 | Google, items: list[Object], cache: str, progress: Callable[[str], None]
) -> list[str]:
    paths = {item: f"{cache}/{key_of(bucket.place, item)}" for item in items}
    missing = [item for item in items if not os.path.exists(paths[item])]
    done, total = 0, sum(item.size for item in missing)
    turn, stopped = threading.Lock(), threading.Event()

    def chunks(item: Object) -> Iterator[bytes]:
        with _explained(f"The object {item.key!r}"):
            yield from bucket.read(item)

    def save(item: Object, draft: str, tries: int = TRIES) -> None:
        nonlocal done
        try:
            with open(draft, "wb") as file:
                for chunk in chunks(item):
                    if stopped.is_set():
                        raise SystemExit
                    with turn:
                        done += len(chunk)
                        progress(format_progress(min(done, total), total))
                    file.write(chunk)
        except TargetError:  # The libraries repeat a request, but not a body that broke off.
            if tries == 1 or stopped.is_set():
                raise
            save(item, draft, tries - 1)
        os.chmod(draft, 0o444)

    with ThreadPoolExecutor(WORKERS) as pool:
        try:
            list(pool.map(lambda item: once(paths[item], lambda to: save(item, to)), missing))
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
    return list(paths.values())


@contextlib.contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # The libraries' errors have no other parent in common.
        said = " ".join(str(error).partition("\n\n")[0].split())
        raise TargetError(
            f"{subject} could not be read ({said}). "
            "Check the name and the credentials, or try again if it was being written."
        ) from error
