"""ECR is moto; Google and the registries are a local server. No other host can be reached."""

import base64
import http.server
import json
import os
import socket
import sys
import threading

import boto3
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa
from support import write

from farside import Error, TargetError
from farside.images.cloud_registries import repository
from farside.images.registry import Registry

ECR, GAR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com", "us-docker.pkg.dev"
KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
)
DENIED = 403, {"error": {"message": "Denied."}, "__type": "AccessDeniedException"}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        server, shown = self.server, self.headers["Authorization"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.path == "/token":
            status, reply = 200, {"access_token": "ya29", "expires_in": 3600}
        elif self.path.startswith(("/v2/", "/realm")):
            known = shown in (f"Basic {server.login}", "Bearer pass")
            status, reply = (200, {"token": "pass"}) if known else (403 if shown else 401, {})
        else:
            server.calls.append(f"{shown} {self.command} {self.path} {body}".strip())
            status, reply = server.replies.pop(0)
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", server.challenge)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    def loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        return resolve(host, *rest, **options) if host == "127.0.0.1" else pytest.fail(host)

    monkeypatch.setattr(socket, "getaddrinfo", loopback)
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_", "REGISTRY_")):
            monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.calls, server.replies = f"http://127.0.0.1:{server.server_port}", [], []
        account = {"type": "service_account", "project_id": "lab", "client_email": "a@lab.test"}
        account |= {"private_key": KEY.decode(), "token_uri": f"{server.url}/token"}
        settings = {
            **dict.fromkeys(["HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR"], tmp_path),
            **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            "AWS_ENDPOINT_URL": server.url,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_ARTIFACTREGISTRY": f"{server.url}/",
            "GOOGLE_APPLICATION_CREDENTIALS": write(tmp_path / "key.json", json.dumps(account)),
            "no_proxy": "*",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(Registry, "_origin", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def moto():
    moto = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield "http://{}:{}".format(*moto.get_host_and_port())
    moto.stop()


@pytest.mark.slow
def test_ecr_repositories_are_created(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_ECR", moto)
    assert str(repository(f"{ECR}/full")) == f"{ECR}/full"
    with pytest.raises(TargetError, match="set AWS_REGION"):
        repository("ecr")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert str(repository("ecr")) == str(repository("ecr")) == f"{ECR}/farside"
    assert str(repository("ecr:team/train:v1")) == f"{ECR}/team/train:v1"
    ecr = boto3.Session().client("ecr", "eu-west-1")
    names = {made["repositoryName"] for made in ecr.describe_repositories()["repositories"]}
    assert names == {"full", "farside", "team/train"}


def test_artifact_registry_is_waited_for(server):
    server.replies += [(404, {}), (200, {"name": "operations/1"}), (200, {"done": True}), (200, {})]
    assert str(repository("gar")) == f"{GAR}/lab/farside/farside"
    assert repository("gar:asia").host == "asia-docker.pkg.dev"
    place = "/v1/projects/lab/locations/us/repositories"
    assert server.calls[:3] == [
        f"Bearer ya29 GET {place}/farside",
        f'Bearer ya29 POST {place}?repositoryId=farside {{"format": "DOCKER"}}',
        "Bearer ya29 GET /v1/operations/1",
    ]


@pytest.mark.parametrize("name", [f"{ECR}/train", f"{GAR}/example.org/lab/team/train"])
def test_a_denied_create_is_fatal_only_if_the_repository_is_missing(server, name):
    server.replies += [DENIED, DENIED, (404, {"__type": "RepositoryNotFoundException"}), DENIED]
    assert str(repository(name)) == name
    with pytest.raises(TargetError, match=r"could not be created.*Denied"):
        repository(name)


def test_other_settings(server):
    for name in ("ecr:5000/train", f"{ECR}.example.org/train"):
        assert (str(repository(name)), server.calls) == (name, [])
    for name, cure in {"a.b": "a.b/train", "gar:a/b": "gar:us", f"{GAR}/a/b": "PROJECT"}.items():
        with pytest.raises(Error, match=cure):
            repository(name)


@pytest.mark.parametrize(
    ("host", "login", "sdk"),
    [
        (ECR, b"AWS:123456789012-auth-token", "boto3"),
        (GAR, b"oauth2accesstoken:ya29", "google.auth"),
    ],
)
def test_the_registry_is_shown_the_token(server, moto, tmp_path, monkeypatch, host, login, sdk):
    def pull(**config):
        write(tmp_path / "config.json", json.dumps(config))
        return Registry(repository(f"{host}/lab/team/train")).manifest("latest")

    monkeypatch.setenv("AWS_ENDPOINT_URL_ECR", moto)
    server.login, server.replies = base64.b64encode(login).decode(), [(200, {})] * 3
    server.challenge = "Basic" if host == ECR else f'Bearer realm="{server.url}/realm"'
    own = {host: {"auth": base64.b64encode(b"ann:sesame").decode()}}
    assert pull() == pull(auths=own) == pull(credHelpers={host: "not-installed"})
    monkeypatch.setitem(sys.modules, sdk, None)
    with pytest.raises(TargetError, match=r"refused a pull .*pip install 'farside\[images\]'"):
        pull(auths=own)
    server.login = own[host]["auth"]
    assert pull(auths=own)
