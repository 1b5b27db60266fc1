"""A store in S3, at any endpoint, or in Google Cloud Storage."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from farside.model.errors import TargetError, Unreachable, missing_extra

_CONNECTION = {"allow_http": True, "timeout": "5m"}
_PASSING = r"(?i)connect|timed? ?out|sending request|body error|\b(429|5\d\d) [A-Z]"
# The pauses add up to over a second, since Google takes one write of an object in that time.
_PATIENCE = {
    "max_retries": 4,
    "retry_timeout": datetime.timedelta(seconds=30),
    "backoff": {"init_backoff": datetime.timedelta(seconds=0.3)},
}


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise TargetError(missing_extra("buckets", f"The store {url}")) from None
    except FileNotFoundError:
        raise
    except Exception as error:  # The libraries' errors have no other parent in common.
        said = " ".join(str(error).partition("\n\n")[0].split())[:400]
        if re.search(_PASSING, said):
            raise Unreachable(f"The store {url} cannot be reached ({said}).") from error
        cure = "check its name, and the credentials for it"
        raise TargetError(f"The store {url} cannot be used ({said}); {cure}.") from error


def located(url: str) -> str:
    """The URL with the region and endpoint that this user's settings give it, once it answers."""
    return _located(url, *map(os.getenv, ("AWS_PROFILE", "AWS_ENDPOINT_URL")))


@cache
def _located(url: str, *settings: str | None) -> str:
    plain, _, query = url.partition("?")
    if not plain.startswith("s3:"):
        return url
    with explained(plain):
        import boto3

        given = dict(urllib.parse.parse_qsl(query))
        s3 = boto3.client("s3", given.get("region"), endpoint_url=given.get("endpoint"))
        said = s3.head_bucket(Bucket=plain.split("/")[2])["ResponseMetadata"]["HTTPHeaders"]
    found = {"region": said.get("x-amz-bucket-region") or s3.meta.region_name or "us-east-1"}
    if not s3.meta.endpoint_url.endswith(".amazonaws.com"):
        found["endpoint"] = s3.meta.endpoint_url
    return f"{plain}?{urllib.parse.urlencode({**found, **given}, safe=':/')}"


def own_login() -> dict[str, str]:
    """This user's AWS credentials as they are now, by the names of their variables."""
    import boto3

    if not (found := boto3.Session().get_credentials()):
        return {}
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
    return {name: value for name, value in zip(names, found.get_frozen_credentials()) if value}


class Bucket:
    """With no `login`, it has the submitter's credentials; with an empty one, the machine's."""

    def __init__(self, url: str, login: Mapping[str, str] | None = None) -> None:
        self.url, _, query = url.partition("?")
        settings: dict[str, Any] = dict(urllib.parse.parse_qsl(query))
        with explained(self.url):
            from obstore.store import from_url

            if login is None and url.startswith("s3:"):
                from obstore.auth.boto3 import Boto3CredentialProvider

                soon = datetime.timedelta(minutes=9)  # boto3 renews what has less than ten left.
                settings["credential_provider"] = Boto3CredentialProvider(ttl=soon)
            settings.update({name.lower(): value for name, value in (login or {}).items()})
            settings.update(client_options=_CONNECTION, retry_config=_PATIENCE)
            self._store: Any = from_url(self.url, **settings)

    @contextlib.contextmanager
    def _writing(self, source: bytes | str) -> Iterator[None]:
        """All that a write can fail to find is its source, or the bucket."""
        try:
            with explained(self.url):
                yield
        except FileNotFoundError as error:
            if isinstance(source, str) and not os.path.exists(source):
                raise
            raise TargetError(
                f"The bucket of the store {self.url} does not exist. Check its name, or create "
                "it; for a cloud, `farside provision` does."
            ) from error

    def put(self, name: str, source: bytes | str) -> None:
        with self._writing(source):
            if isinstance(source, bytes):
                self._store.put(_key(name), source)
            else:  # An object has at most 10,000 parts.
                part = max(5 * 2**20, Path(source).stat().st_size // 9000)
                self._store.put(_key(name), Path(source), chunk_size=part, max_concurrency=3)

    def create(self, name: str, data: bytes) -> bool:
        """A conditional write. False if the name is taken."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        with self._writing(data), contextlib.suppress(AlreadyExistsError, PreconditionError):
            self._store.put(_key(name), data, mode="create")
            return True
        return False

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), explained(self.url):
            self._store.delete(_key(name))

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        wanted = {"range": (offset, offset + size)} if size > 0 else {"range": {"offset": offset}}
        with contextlib.suppress(FileNotFoundError), explained(self.url):
            found = self._store.get(_key(name), options=wanted if offset or size > 0 else None)
            return bytes(found.bytes())
        return None

    def size(self, name: str) -> int:
        with explained(self.url):
            return int(self._store.head(_key(name))["size"])

    def _keys(self, folder: str) -> dict[str, int]:
        with explained(self.url):
            pages = self._store.list(_key(folder), chunk_size=1000)
            return {found["path"]: found["size"] for page in pages for found in page}

    def sizes(self, folder: str) -> dict[str, int]:
        return {key[len(_key(folder)) + 1 :]: size for key, size in self._keys(folder).items()}

    def remove(self, folder: str) -> None:
        keys = list(self._keys(folder))
        with contextlib.suppress(FileNotFoundError), explained(self.url):
            self._store.delete(keys)


@cache
def _bucket(url: str, pid: int) -> Bucket:
    return Bucket(url)


def bucket_at(url: str) -> Bucket:
    """This process's own, with the submitter's credentials."""
    return _bucket(url, os.getpid())


def _key(name: str) -> str:
    """Libraries and servers differ on what other characters mean."""
    return re.sub(r"[^A-Za-z0-9_./=,@-]", lambda found: f"!{ord(found[0]):x}!", name)
