"""Google's errors as farside's, each with its cure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from farside.backends.cloud.providers.account import NotPermitted, NotYetInEffect
from farside.backends.cloud.providers.translation import first_match
from farside.model.errors import Shortage, TargetError, Unreachable
from farside.model.wrong_clock import clock_outage
from farside.state.google_login import HOW_TO_SIGN_IN

QUOTAS_PAGE = "https://console.cloud.google.com/iam-admin/quotas"
BAD_REQUEST = 400
UNAUTHORIZED = 401
FORBIDDEN = 403
NOT_FOUND = 404
ALREADY_EXISTS = 409
UNAVAILABLE = 503

_TOO_MANY_REQUESTS = 429
_GCLOUDS_OWN_PROJECT = "764086051850"  # Which is asked for quota if a person's login names none.
# The patterns are looked for in a method's name, a space, and its error.
# A quota of requests is refused with a 403, like a missing right.
_TRANSIENT = r"(?i)rate.?(limit|exceeded)|limit '[^']* per (minute|\d* ?second)|not.ready"
_NOT_YET_IN_EFFECT = (
    r"(?i)setIamPolicy .*(does not exist|concurrent policy changes|precondition)|"
    r"service agent does not exist"
)
_SHORTAGE_SCOPES = {
    r"_ALL_REGIONS": "all",
    r"IP_SPACE_EXHAUSTED": "region",
    r"QUOTA_EXCEEDED|Quota '\w+' exceeded": "type",  # Each family and card has its own.
    r"POOL_EXHAUSTED|UNSUPPORTED_OPERATION|resource.machineType|acceleratorTypes/": "zone",
}
_CURES = {
    r"vmExternalIpAccess": (
        "Your organization forbids external addresses. Set `public_ip = false`, with a `subnet` "
        "that has Cloud NAT."
    ),
    r"constraints/": "That is a policy of your organization; ask its administrator.",
    r"(?i)billing (account|must be|to be) ": (
        "Give the project a billing account, with `gcloud billing projects link`."
    ),
    r"^workflowexecutions\.": (
        "A job that is replaced or waits with no client needs farside's workflow. Run `farside "
        "provision` for this target again, and ask for the rights workflows.executions.create "
        "and .list."
    ),
    r"access to service account|serviceAccounts\.actAs": (
        "Ask for the role roles/iam.serviceAccountUser on that service account."
    ),
    r"/images/": "Set `machine_image` to one that exists, as PROJECT/FAMILY.",
    r"(?i)^(iam\.|workflows\.|serviceusage\.services\.batch|\S*IamPolicy ).*permission": (
        "No job needs that right, but the administrator who runs `farside provision` does."
    ),
    r"(?i) .*permission": "Ask for that right; `farside doctor` names all that a job needs.",
    r"(?i) .*service.?account": "Run `farside provision`, or set `service_account`.",
    r"(?i)run.?duration|termination.?time": (
        "A deadline must be from 30 seconds to 120 days away. Check this computer's clock, or "
        "lower `timeout` or `budget`."
    ),
    r"(?i)network": "Set `network` or `subnet` to one of this region.",
}


class ServiceDisabled(NotYetInEffect):
    """An API is off in the target's project. It also seems so for a while after it is enabled."""


class Refusal(NamedTuple):
    """What Google has answered to a call that failed."""

    action: str
    status: int
    cause: str
    reason: str = ""  # The code of its `ErrorInfo`, if it has one.
    metadata: Mapping[str, str] = {}  # Of the same.
    date: str | None = None  # The header, if it has refused the credentials.


def refusal_of(action: str, error: Exception) -> Refusal:
    """The refusal in an error of the client library, of google-auth, or of the connection."""
    from google.auth.exceptions import GoogleAuthError, TransportError

    if isinstance(error, GoogleAuthError):
        may_pass = isinstance(error, TransportError) or error.retryable
        return Refusal(action, UNAVAILABLE if may_pass else UNAUTHORIZED, str(error))
    status = getattr(error, "status_code", UNAVAILABLE)
    is_reply = hasattr(error, "status_code")  # The `reason` of a TLS error is only its code.
    refusal = Refusal(action, status, str(getattr(error, "reason", error) if is_reply else error))
    if status == UNAUTHORIZED:
        refusal = refusal._replace(date=getattr(error, "resp", {}).get("date"))
    details: Any = getattr(error, "error_details", ())
    for detail in details:
        if isinstance(detail, dict) and detail.get("@type", "").endswith(".ErrorInfo"):
            return refusal._replace(reason=detail["reason"], metadata=detail.get("metadata", {}))
    return refusal


def explained(refusal: Refusal, project: str, quota_project: str | None) -> TargetError:
    """farside's error for one of Google's. `quota_project` is that of the user's login."""
    action, status, cause = refusal.action, refusal.status, refusal.cause
    if outage := clock_outage("Google", cause, refusal.date):
        return outage
    if refusal.reason == "SERVICE_DISABLED":
        return _disabled_service(refusal, project, quota_project)
    scope = first_match(_SHORTAGE_SCOPES, cause, "")
    if action == "compute.instances.insert" and scope:
        message = f"GCE refused the machine ({cause.rstrip('.')})."
        if quota := re.search(r"Quota '(\w+)'", cause):
            message += f" Ask for more of {quota[1]} at {QUOTAS_PAGE}."
        return Shortage(message, scope)

    words = f"{action} {cause}"
    try_again = f"Google cannot do {action} now ({cause}). Try again in a minute."
    if status == _TOO_MANY_REQUESTS or status >= 500 or re.search(_TRANSIENT, words):
        return Unreachable(try_again)
    if re.search(_NOT_YET_IN_EFFECT, words):
        return NotYetInEffect(try_again)

    message = f"Google refused {action} ({cause})."
    if status == UNAUTHORIZED:
        return TargetError(f"{message} {HOW_TO_SIGN_IN}")
    if refusal.reason == "USER_PROJECT_DENIED":
        return TargetError(
            f"{message} Ask for serviceusage.services.use on {quota_project}, your login's quota "
            f"project, or run {_set_quota_project(project)}."
        )
    kind = NotPermitted if status == FORBIDDEN else TargetError
    return kind(f"{message} {first_match(_CURES, words, '')}".rstrip())


def _disabled_service(refusal: Refusal, project: str, quota_project: str | None) -> TargetError:
    """The error for an API that is off. A person's calls count against their quota project."""
    service = refusal.metadata.get("service", "an API")
    consumer = refusal.metadata.get("consumer", "").removeprefix("projects/")
    if consumer == _GCLOUDS_OWN_PROJECT:
        return TargetError(
            f"{service} needs a quota project, and your login has none. "
            f"Run {_set_quota_project(project)}."
        )
    if quota_project and quota_project != project:
        return TargetError(
            f"{service} is not enabled in the project {consumer}, and your login's quota project "
            f"is {quota_project}. Run `gcloud services enable {service} --project {consumer}`, "
            f"or {_set_quota_project(project)}."
        )
    return ServiceDisabled(
        f"{service} is not enabled in the project {consumer}. Run `farside provision`, or "
        f"`gcloud services enable {service} --project {consumer}`."
    )


def _set_quota_project(project: str) -> str:
    return f"`gcloud auth application-default set-quota-project {project}`"
