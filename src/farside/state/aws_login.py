"""The user's login to AWS, which a process resolves once for all its clients and buckets.

To resolve it may mean running the user's `credential_process`, or asking for an MFA code.
"""

from __future__ import annotations

import os
import threading
import time
import warnings
from typing import Any, NamedTuple

from farside.model.errors import TargetError, Unreachable
from farside.model.wrong_clock import clock_outage, is_far_from_now

_ROLE_CACHE = "~/.aws/cli/cache"  # The AWS CLI's, so that one MFA code serves both.
_RENEWED_HERE = ("assume-role", "shared-credentials-file")  # boto3's names for the methods.
# The codes that refuse credentials and do not say why. The answer to a HEAD has only its status.
_BARE_REFUSALS = ("AuthFailure", "RequestExpired", "ExpiredToken", "ExpiredTokenException", "403")
_SIGNED_AT = "farside_signed_at"  # A key in the context of a request.
_SIGN_IN = "Sign in, as with `aws login`, `aws sso login` or `aws configure`."
_NO_TERMINAL = (
    "Your AWS profile needs an MFA code, and there is no terminal to ask in. Run `farside doctor "
    "TARGET` or any `aws` command in a terminal; its code then serves every process."
)


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


class AwsLogin:
    """One boto3 session and its clients, for any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A session is not safe for threads, though its clients are.
        self._session: Any = None
        self._credentials: Any = None
        self._profile: str | None = None  # The one to sign in with again.
        self._file_time = 0.0
        self._clients: dict[tuple[str, str | None, str | None], Any] = {}

    @property
    def region(self) -> str | None:
        """The region that the environment or the profile names. It needs no credentials."""
        with self._lock:
            self._session = self._session or _new_session(self._profile)
            region: str | None = self._session.get_config_variable("region")
            return region

    def client(self, service: str, region: str | None, endpoint: str | None = None) -> Any:
        """boto3's client. Ask for it at each use, since a new login brings new clients."""
        key = (service, region, endpoint)
        with self._lock:
            self._sign_in(region)
            if key not in self._clients:
                self._clients[key] = self.new_client(service, region, endpoint_url=endpoint)
            return self._clients[key]

    def new_client(self, service: str, region: str | None, **options: Any) -> Any:
        """A client that is the caller's own."""
        with self._lock:
            self._sign_in(region)
            return self._session.create_client(service, region, **options)

    def keys(self) -> Keys | None:
        """The keys as they are now, or None if nobody is signed in."""
        with self._lock:
            self._sign_in(None)
            if not self._credentials:
                return None
            frozen = self._credentials.get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def _sign_in(self, region: str | None) -> None:
        """Resolve the credentials, if that is due. `region` serves a profile that has none."""
        if self._credentials and not self._is_outdated():
            return
        is_unused = self._session and not self._credentials
        session = self._session if is_unused else _new_session(self._profile)
        self._session = None  # boto3 lets a session ask for a code only once, even in vain.
        self._credentials = None
        self._clients = {}
        self._file_time = _time_of_credentials_file()
        try:
            self._credentials = _resolve(session, region)
        except TargetError as problem:
            if not self._profile:
                raise
            # A login that has worked will again, once it is renewed. No job is to fail meanwhile.
            raise Unreachable(str(problem)) from problem
        self._session = session
        if self._credentials and self._credentials.method in _RENEWED_HERE:
            self._profile = _profile_of(session)

    def _is_outdated(self) -> bool:
        """Whether it has credentials that are due, and that boto3 would not renew by itself."""
        if self._credentials.method == "assume-role":  # It renews none that took an MFA code.
            return bool(self._credentials.refresh_needed())
        if self._credentials.method == "shared-credentials-file":  # Some tools rewrite the file.
            return self._file_time != _time_of_credentials_file()
        return False


_logins: dict[object, AwsLogin] = {}


def aws_login() -> AwsLogin:
    """This process's login for the environment as it is now. Raises `ImportError` without boto3."""
    import boto3  # noqa: F401

    variables = frozenset(
        (name, os.environ.get(name)) for name in list(os.environ) if name.startswith("AWS_")
    )
    key = (os.getpid(), os.getenv("HOME"), variables)
    return _logins.setdefault(key, AwsLogin())


def not_signed_in() -> TargetError:
    return TargetError(f"No AWS credentials were found. {_SIGN_IN}")


def date_of_refusal(error: Exception) -> str | None:
    """The Date header, if an error is boto3's for credentials that AWS has not accepted."""
    reply = getattr(error, "response", None)
    if not isinstance(reply, dict) or reply.get("Error", {}).get("Code") not in _BARE_REFUSALS:
        return None
    date: str | None = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date")
    return date


def _note_signing_time(request: Any, **_: object) -> None:
    request.context[_SIGNED_AT] = time.time()


def _retry_if_clock_was_set(
    response: Any, request_dict: dict[str, Any], attempts: int, **_: object
) -> int | None:
    """Have boto3 sign a refused request again, if the clock has been set since it was signed.

    The refusal's date agrees with the clock by then, so the credentials would get the blame.
    Returns the seconds before the retry, or None to leave the decision to boto3.
    """
    signed_at = request_dict["context"].get(_SIGNED_AT)
    if not response or not signed_at or attempts > 2:
        return None
    reply = response[1]  # As boto3 has parsed it.
    if reply.get("Error", {}).get("Code") not in _BARE_REFUSALS:
        return None
    return 0 if is_far_from_now(signed_at) else None


def _new_session(profile: str | None) -> Any:
    import boto3

    botocore = boto3.session.botocore
    session = botocore.session.Session(profile=profile)
    session.register("before-sign", _note_signing_time)
    session.register("needs-retry", _retry_if_clock_was_set)
    # boto3 itself reads only AWS_DEFAULT_REGION. AWS's other tools put AWS_REGION first.
    if region := os.getenv("AWS_REGION"):
        session.set_config_variable("region", region)
    try:
        session.get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        raise TargetError(f"{error}. Check AWS_PROFILE and ~/.aws/config.") from error
    return session


def _profile_of(session: Any) -> str:
    return str(session.get_config_variable("profile") or "default")


def _needs_mfa(name: str, profiles: dict[str, Any]) -> bool:
    """Whether a profile, or one that it takes its keys from, asks for an MFA code."""
    unseen = dict(profiles)
    while profile := unseen.pop(name, None):
        if "mfa_serial" in profile:
            return True
        name = profile.get("source_profile", "")
    return False


def _resolve(session: Any, region: str | None) -> Any:
    """A session's credentials, once any code has been asked for. None if it has none."""
    import getpass

    import boto3

    botocore = boto3.session.botocore
    errors = botocore.exceptions
    cache = None
    if _needs_mfa(_profile_of(session), session.full_config["profiles"]):
        cache = botocore.credentials.JSONFileCache(os.path.expanduser(_ROLE_CACHE))
    sts_region = session.get_config_variable("region") or region or "us-east-1"
    chain = botocore.credentials.create_credential_resolver(session, cache, sts_region)
    session.register_component("credential_provider", chain)
    try:
        credentials = session.get_credentials()
        if credentials:
            with warnings.catch_warnings():
                # Without a terminal, the code would be read from the input, which is the job's.
                warnings.simplefilter("error", getpass.GetPassWarning)
                credentials.get_frozen_credentials()
    except (getpass.GetPassWarning, EOFError):
        raise TargetError(_NO_TERMINAL) from None
    except (errors.ConnectionError, errors.HTTPClientError):
        raise  # The caller knows these for ones that may pass.
    except (errors.BotoCoreError, errors.ClientError) as error:
        if outage := clock_outage("AWS", str(error), date_of_refusal(error)):
            raise outage from error
        cause = " ".join(str(error).split()).rstrip(".")
        raise TargetError(f"Your AWS login cannot be used ({cause}). {_SIGN_IN}") from error
    return credentials


def _time_of_credentials_file() -> float:
    path = os.getenv("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    try:
        return os.path.getmtime(os.path.expanduser(path))
    except OSError:
        return 0.0
