"""EC2's `Guest`, which asks the machine's metadata server. It counts towards the user data."""

from __future__ import annotations

import base64
import json
import subprocess
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from urllib import error, request

_TOKEN = "X-aws-ec2-metadata-token"
_ROLES = "iam/security-credentials/"


class Ec2Guest:
    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = settings

    def _metadata(self, path: str) -> str:
        base = f"{self._settings['metadata']}/latest"
        token = _http("PUT", f"{base}/api/token", {f"{_TOKEN}-ttl-seconds": "60"})
        return _http("GET", f"{base}/meta-data/{path}", {_TOKEN: token})

    def preempted(self) -> bool:
        try:
            return bool(self._metadata("spot/instance-action"))
        except (OSError, HTTPException):
            return False

    def secret(self, name: str) -> str | None:
        import boto3

        role = self._metadata(_ROLES).strip()
        keys = json.loads(self._metadata(_ROLES + role))
        session = boto3.Session(
            keys["AccessKeyId"], keys["SecretAccessKey"], keys["Token"], self._settings["region"]
        )
        ssm = session.client("ssm", endpoint_url=self._settings.get("endpoint"))
        try:
            reply = ssm.get_parameter(Name=f"/farside/{name}", WithDecryption=True)
        except ssm.exceptions.ParameterNotFound:
            return None
        packed = base64.b64decode(reply["Parameter"]["Value"])
        return zlib.decompress(packed).decode(errors="surrogateescape")

    def end(self) -> None:
        subprocess.run(["poweroff"])  # It was launched to terminate at that.


def _http(method: str, url: str, headers: dict[str, str]) -> str:
    """The reply's text, or "" for a 404. Plain HTTP is the metadata server's, past any proxy."""
    proxies = request.ProxyHandler(None if url.startswith("https:") else {})
    query = request.Request(url, headers=headers, method=method)
    try:
        with request.build_opener(proxies).open(query, timeout=15) as reply:
            return str(reply.read().decode())
    except error.HTTPError as refusal:
        if refusal.code == 404:
            return ""
        raise
