"""Calls to AWS through boto3, with its errors turned into farside's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from farside.backends.cloud.providers.translation import first_match
from farside.model.debug_log import debug
from farside.model.errors import TargetError, Unreachable, missing_extra
from farside.model.wrong_clock import clock_outage
from farside.state.aws_login import AwsLogin, aws_login, date_of_refusal

REGION = re.compile(r"[a-z]+(?:-[a-z]+)+-[0-9]+")
# Patterns of errors' codes, to `tolerate`.
NOT_FOUND = r"[\w.]+NotFound"
DENIED = "UnauthorizedOperation|AccessDenied"

_WORD_BREAK = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"  # As in GetAWSDefault.
_PAGE_SIZES = {"LaunchTemplates": 200, "RouteTables": 100, "InstanceTypes": 100}  # Else 500.

# Found in an error's class name, a space, and its message.
_TRANSIENT = r"^\w*(Connect|Timeout|HTTP|SSL|Stream|Read)| (RequestLimit|Throttl|TooMany)"
_CURES = {
    rf"^({DENIED})": "Ask for that right; `farside doctor TARGET` prints all that a user needs.",
    r"(?i)instance ?profile": "Run `farside provision`, or set `instance_profile`.",
    r"ServiceLinkedRole|iamFleetRole": "Run `farside provision`, which makes EC2 Fleet's roles.",
    r"(?i)default VPC": "Set `subnet`, or run `aws ec2 create-default-vpc` for this region.",
    r"Unauth|Denied|NotPermitted": "Ask an administrator for that right.",
    r"VPCId|Subnet|InvalidGroup": "Set `subnet` and `security_group` to ones of this region.",
    r"AMI|ParameterNotFound": "Set `machine_image` to an image of this region.",
    r"(?i)auth|token|credentials": "Sign in, as with `aws login` or `aws sso login`.",
}


class AwsRefusal(TargetError):
    """AWS refused a call. `cause` is its error's code and message."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause

    def matches(self, codes: str) -> bool:
        """Whether its code matches a pattern, such as `DENIED`."""
        return bool(re.match(codes, self.cause))


class AwsApi:
    """AWS, with the user's credentials."""

    def __init__(self, endpoint: str | None, storage_endpoint: str | None) -> None:
        self._endpoint = endpoint
        self._storage_endpoint = storage_endpoint

    @cached_property
    def login(self) -> AwsLogin:
        try:
            return aws_login()
        except ImportError as error:
            raise TargetError(missing_extra("ec2", "An ec2 target")) from error

    def client(self, service: str, region: str) -> Any:
        """boto3's own client."""
        url = self._storage_endpoint if service == "s3" else self._endpoint
        return self.login.client(service, region, url)

    def call(self, action: str, place: str, /, *, tolerate: str = "", **parameters: Any) -> Any:
        """The whole reply to `service:Action` in a region or zone.

        It is {} for an error whose code matches the pattern `tolerate`.
        """
        debug(f"AWS: {action} in {place}")
        service, method = re.sub(_WORD_BREAK, "_", action).lower().split(":")
        try:
            client = self.client(service, REGION.findall(place)[0])
            if client.can_paginate(method):
                return client.get_paginator(method).paginate(**parameters).build_full_result()
            return getattr(client, method)(**parameters)
        except TargetError:
            raise
        except Exception as error:  # boto3's errors have no other parent in common.
            reply = getattr(error, "response", None) or {}
            cause = _error_in(reply) or str(error)
            if outage := clock_outage("AWS", cause, date_of_refusal(error)):
                raise outage from error
            if tolerate and re.match(tolerate, cause):
                return {}
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status >= 500 or re.search(_TRANSIENT, f"{type(error).__name__} {cause}"):
                raise Unreachable(f"AWS did not answer {action} in {place} ({cause}).") from error
            message = f"AWS refused {action} ({cause}). {cure_for(cause)}"
            raise AwsRefusal(message, cause) from error

    def describe(self, kind: str, place: str, filters: Mapping[str, str], **more: str) -> list[Any]:
        """All of EC2's things of a kind that pass some filters, whose values commas separate."""
        wanted = [{"Name": name, "Values": values.split(",")} for name, values in filters.items()]
        size = _PAGE_SIZES.get(kind, 500)
        reply = self.call(f"ec2:Describe{kind}", place, Filters=wanted, MaxResults=size, **more)
        if kind != "Instances":
            return reply.get(kind) or []
        instances = []
        for reservation in reply.get("Reservations", ()):
            instances += reservation["Instances"]
        return instances


def cure_for(cause: str) -> str:
    """What a user can do about one of AWS's errors, or "" if that is not known."""
    return first_match(_CURES, cause, "")


def _error_in(reply: Any) -> str:
    """A reply's error as "CODE: MESSAGE", or "" if it has none."""
    error = reply.get("Error", {})
    parts = [error.get("Code"), error.get("Message")]
    return ": ".join(filter(None, parts)).rstrip(".")
