"""What a rented machine asks of its cloud. `secret` is None only if the store says so."""

import base64
import contextlib
import json
import subprocess
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Optional, Union
from urllib import error, request


@dataclass
class Ec2Machine:
    facts: dict[str, str]
    LIBRARY = "boto3"  # For `secret` alone.

    def _metadata(self, path: str) -> str:
        base, header = f"{self.facts['metadata']}/latest", "X-aws-ec2-metadata-token"
        token = _http("PUT", f"{base}/api/token", {f"{header}-ttl-seconds": "60"})
        return _http("GET", f"{base}/meta-data/{path}", {header: token})

    def preempted(self) -> bool:
        with contextlib.suppress(OSError, HTTPException):
            return bool(self._metadata("spot/instance-action"))
        return False

    def secret(self, name: str) -> Optional[str]:
        import boto3

        folder = "iam/security-credentials/"
        role = json.loads(self._metadata(folder + self._metadata(folder).strip()))
        keys = role["AccessKeyId"], role["SecretAccessKey"], role["Token"], self.facts["region"]
        ssm = boto3.Session(*keys).client("ssm", endpoint_url=self.facts.get("endpoint"))
        with contextlib.suppress(ssm.exceptions.ParameterNotFound):
            found = ssm.get_parameter(Name=f"/farside/{name}", WithDecryption=True)
            return _decoded(found["Parameter"]["Value"])
        return None

    def end(self) -> None:
        subprocess.run(["poweroff"])


@dataclass
class GceMachine:
    facts: dict[str, str]
    LIBRARY = None  # So one whose set-up failed can still delete itself.

    def _metadata(self, path: str) -> str:
        url = f"{self.facts['metadata']}/computeMetadata/v1/instance/{path}"
        return _http("GET", url, {"Metadata-Flavor": "Google"})

    def _call(self, method: str, api: str, path: str) -> Any:
        token = json.loads(self._metadata("service-accounts/default/token"))["access_token"]
        root = self.facts.get("endpoint", f"https://{api}.googleapis.com").rstrip("/")
        url = f"{root}{'/compute' * (api == 'compute')}/v1/projects/{self.facts['project']}/{path}"
        return json.loads(_http(method, url, {"Authorization": f"Bearer {token}"}) or "{}")

    def preempted(self) -> bool:
        with contextlib.suppress(OSError, HTTPException):
            return self._metadata("preempted").strip() == "TRUE"
        return False

    def secret(self, name: str) -> Optional[str]:
        found = self._call("GET", "secretmanager", f"secrets/farside-{name}/versions/latest:access")
        return _decoded(base64.b64decode(found["payload"]["data"])) if found else None

    def end(self) -> None:
        with contextlib.suppress(OSError, HTTPException, ValueError):
            zone, name = self._metadata("zone").rpartition("/")[2], self._metadata("name")
            if self._call("DELETE", "compute", f"zones/{zone}/instances/{name}"):
                return
        subprocess.run(["poweroff"])  # This leaves the disk for `farside gc`.


Machine = Union[Ec2Machine, GceMachine]
KINDS: dict[str, type[Machine]] = {"ec2": Ec2Machine, "gce": GceMachine}


def _http(method: str, url: str, headers: dict[str, str]) -> str:
    opener = request.build_opener(request.ProxyHandler(None if url.startswith("https:") else {}))
    try:
        with opener.open(request.Request(url, headers=headers, method=method), timeout=15) as reply:
            return str(reply.read().decode())
    except error.HTTPError as refusal:
        if refusal.code == 404:
            return ""
        raise


def _decoded(secret: Any) -> str:
    return zlib.decompress(base64.b64decode(secret)).decode(errors="surrogateescape")
