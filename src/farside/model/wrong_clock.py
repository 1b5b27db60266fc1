"""Recognizes the refusals that come from this machine's clock being wrong.

Such a refusal passes once the clock is set. So it is an outage, which waits and sweeps outlast.
"""

from __future__ import annotations

import re
import time

from farside.model.errors import Unreachable

_LARGEST_SKEW = 5 * 60  # Seconds. EC2 and Google accept no more.
_OUTSIDE_VALIDITY = (
    r"certificate (is not yet valid|has expired)"  # OpenSSL's words.
    r"|InvalidCertificate\(\s*(NotValidYet|Expired)"  # Those of rustls, in obstore.
)
_WRONG_TIME_IN_REQUEST = (
    r"RequestTimeTooSkewed|Signature (expired|not yet current)"  # AWS's words.
    r"|Check your iat and exp values"  # Google's.
)


def clock_outage(server: str, cause: str, date: str | None = None) -> Unreachable | None:
    """The error for a failure that this machine's clock explains, or None for any other.

    `cause` is the whole text of the failure. `date` is the Date header of a reply that has refused
    the credentials, since many such replies do not say why.
    """
    if re.search(_OUTSIDE_VALIDITY, cause):
        return Unreachable(
            f"The certificate of {server} is not valid at this machine's time. Set this machine's "
            "clock. If that is right, the server needs a new certificate."
        )
    if re.search(_WRONG_TIME_IN_REQUEST, cause) or _is_date_far_from_now(date):
        return Unreachable(
            f"Requests to {server} are refused, since its clock and this machine's differ. "
            "Set this machine's clock."
        )
    return None


def is_far_from_now(timestamp: float) -> bool:
    """Whether a time differs from this machine's by more than a server allows."""
    return abs(timestamp - time.time()) > _LARGEST_SKEW


def _is_date_far_from_now(date: str | None) -> bool:
    from email.utils import mktime_tz, parsedate_tz

    parsed = parsedate_tz(date) if date else None
    return parsed is not None and is_far_from_now(mktime_tz(parsed))
