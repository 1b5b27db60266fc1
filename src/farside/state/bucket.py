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

from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unreachable, missing_extra
from farside.model.wrong_clock import clock_outage
from farside.state.aws_login import aws_login, date_of_refusal, not_signed_in

_CLIENT_OPTIONS = {"allow_http": True, "timeout": "5m"}
# The libraries' words for a failure that may pass.
_TRANSIENT = r"(?i)connect|timed? ?out|sending request|body error|\b(429|5\d\d) [A-Z]"
_LONGEST_CAUSE = 400  # Characters.
_SMALLEST_PART = 5 * 2**20  # Of an upload in parts.
_MOST_PARTS = 9000  # An object has at most 10,000.
_CREDENTIALS_TTL = datetime.timedelta(minutes=9)  # boto3 renews what has less than ten left.
# The pauses add up to over a second, since Google takes one write of an object in that time.
_RETRIES = {
    "max_retries": 4,
    "retry_timeout": datetime.timedelta(seconds=30),
    "backoff": {"init_backoff": datetime.timedelta(seconds=0.3)},
}


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    """Turn the libraries' errors into farside's, except for `FileNotFoundError`."""
    try:
        yield
    except ImportError:
        raise TargetError(missing_extra("buckets", f"The store {url}")) from None
    except (FileNotFoundError, TargetError):
        raise
    except Exception as error:  # The libraries' errors have no other parent in common.
        first_paragraph = str(error).partition("\n\n")[0]
        cause = " ".join(first_paragraph.split())[:_LONGEST_CAUSE]
        if outage := clock_outage(f"the store {url}", str(error), date_of_refusal(error)):
            raise outage from error
        if re.search(_TRANSIENT, cause):
            raise Unreachable(f"The store {url} cannot be reached ({cause}).") from error
        advice = "check its name, and the credentials for it"
        raise TargetError(f"The store {url} cannot be used ({cause}); {advice}.") from error


def with_region(url: str) -> str:
    """The URL with the region and endpoint that this user's settings give it, once it answers."""
    return _located(url, os.getenv("AWS_PROFILE"), os.getenv("AWS_ENDPOINT_URL"))


@cache
def _located(url: str, profile: str | None, endpoint: str | None) -> str:
    """Ask S3 where a bucket is. boto3 reads the two settings itself; here they key the cache."""
    bare_url, _, query = url.partition("?")
    if not bare_url.startswith("s3:"):
        return url
    with _explained(bare_url):
        given = dict(urllib.parse.parse_qsl(query))
        s3 = aws_login().client("s3", given.get("region"), given.get("endpoint"))
        bucket = bare_url.split("/")[2]
        headers = s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    found = {"region": headers.get("x-amz-bucket-region") or s3.meta.region_name or "us-east-1"}
    if not s3.meta.endpoint_url.endswith(".amazonaws.com"):
        found["endpoint"] = s3.meta.endpoint_url
    full_query = urllib.parse.urlencode({**found, **given}, safe=":/")
    return f"{bare_url}?{full_query}"


def own_login() -> dict[str, str]:
    """This user's AWS credentials as they are now, by the names of their variables."""
    keys = aws_login().keys()
    if not keys:
        return {}
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    return {name: value for name, value in zip(names, keys) if value}


class _AwsKeys:
    """The user's AWS login, as one of obstore's credential providers."""

    def __init__(self) -> None:
        self._login = aws_login()
        self.config = {"region": self._login.region} if self._login.region else {}
        self()  # A login that fails does so here, and not in one of obstore's threads.

    def __call__(self) -> dict[str, object]:
        keys = self._login.keys()
        if not keys:
            raise not_signed_in()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.datetime.now(datetime.timezone.utc) + _CREDENTIALS_TTL,
        }


class Bucket:
    """A `Store` under a prefix of a bucket.

    With no `login`, it has the submitter's credentials; with an empty one, the machine's.
    """

    def __init__(self, url: str, login: Mapping[str, str] | None = None) -> None:
        self.url, _, query = url.partition("?")
        settings: dict[str, Any] = dict(urllib.parse.parse_qsl(query))
        with _explained(self.url):
            from obstore.store import from_url

            if login is None and url.startswith("s3:"):
                settings["credential_provider"] = _AwsKeys()
            if login is None and url.startswith("gs:"):
                from farside.state.google_login import obstore_login

                settings.update(obstore_login())
            if login:
                settings.update({name.lower(): value for name, value in login.items()})
            settings.update(client_options=_CLIENT_OPTIONS, retry_config=_RETRIES)
            self._store: Any = from_url(self.url, **settings)

    @contextlib.contextmanager
    def _writing(self, source: bytes | str) -> Iterator[None]:
        """Explain a write's errors. All that one can fail to find is its source, or the bucket."""
        try:
            with _explained(self.url):
                yield
        except FileNotFoundError as error:
            if isinstance(source, str) and not os.path.exists(source):
                raise
            raise TargetError(
                f"The bucket of the store {self.url} does not exist. Check its name, or create "
                "it; for a cloud, `farside provision` does."
            ) from error

    def put(self, name: str, source: bytes | str) -> None:
        debug(f"{self.url}: put {name}")
        with self._writing(source):
            if isinstance(source, bytes):
                self._store.put(_key(name), source)
            else:
                path = Path(source)
                part_size = max(_SMALLEST_PART, path.stat().st_size // _MOST_PARTS)
                self._store.put(_key(name), path, chunk_size=part_size, max_concurrency=3)

    def create(self, name: str, data: bytes) -> bool:
        """Store some bytes by a conditional write. False if the name is taken."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        debug(f"{self.url}: create {name}")
        with self._writing(data), contextlib.suppress(AlreadyExistsError, PreconditionError):
            self._store.put(_key(name), data, mode="create")
            return True
        return False

    def delete(self, name: str) -> None:
        debug(f"{self.url}: delete {name}")
        with contextlib.suppress(FileNotFoundError), _explained(self.url):
            self._store.delete(_key(name))

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes | None:
        debug(f"{self.url}: get {name}")
        options: dict[str, object] | None = None
        if size > 0:
            options = {"range": (offset, offset + size)}
        elif offset:
            options = {"range": {"offset": offset}}
        with contextlib.suppress(FileNotFoundError), _explained(self.url):
            reply = self._store.get(_key(name), options=options)
            return bytes(reply.bytes())
        return None

    def size(self, name: str) -> int:
        debug(f"{self.url}: head {name}")
        with _explained(self.url):
            from obstore.exceptions import PermissionDeniedError

            try:
                return int(self._store.head(_key(name))["size"])
            except PermissionDeniedError:  # Only the refusal of a GET says why.
                return int(self._store.get(_key(name)).meta["size"])

    def _sizes_by_key(self, folder: str) -> dict[str, int]:
        debug(f"{self.url}: list {folder}")
        with _explained(self.url):
            pages = self._store.list(_key(folder), chunk_size=1000)
            return {found["path"]: found["size"] for page in pages for found in page}

    def sizes(self, folder: str) -> dict[str, int]:
        prefix_length = len(f"{_key(folder)}/")
        return {key[prefix_length:]: size for key, size in self._sizes_by_key(folder).items()}

    def remove(self, folder: str) -> None:
        keys = list(self._sizes_by_key(folder))
        debug(f"{self.url}: delete all {len(keys)} under {folder}")
        with contextlib.suppress(FileNotFoundError), _explained(self.url):
            self._store.delete(keys)


@cache
def _bucket(url: str, pid: int) -> Bucket:
    """A cached bucket. `pid` is in the key, so that a fork makes one of its own."""
    return Bucket(url)


def bucket_at(url: str) -> Bucket:
    """This process's one `Bucket` for a URL, with the submitter's credentials."""
    return _bucket(url, os.getpid())


def _key(name: str) -> str:
    """A name with its unusual characters escaped, since libraries and servers differ on those."""
    return re.sub(r"[^A-Za-z0-9_./=,@-]", lambda found: f"!{ord(found[0]):x}!", name)
