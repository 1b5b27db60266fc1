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
from farside.images.cloud_registries import ensure_repository
from farside.images.registry import Registry

ECR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
GAR = "us-docker.pkg.dev"
KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
)
DENIED = 403, {"error": {"message": "Denied."}, "__type": "AccessDeniedException"}


class Handler(http.server.BaseHTTPRequestHandler):
    """Google's token server, a registry, and a cloud's API that gives the server's `replies`."""

    def choose_reply(self):
        server = self.server
        authorization = self.headers["Authorization"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self.path == "/token":
            return 200, {"access_token": "ya29", "expires_in": 3600}
        if self.path.startswith(("/v2/", "/realm")):
            if authorization in (f"Basic {server.login}", "Bearer pass"):
                return 200, {"token": "pass"}
            return (403 if authorization else 401), {}
        server.calls.append(f"{authorization} {self.command} {self.path} {body}".strip())
        return server.replies.pop(0)

    def answer(self):
        status, reply = self.choose_reply()
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", self.server.challenge)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    def loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(host)
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback)
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_", "REGISTRY_")):
            monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.calls = []
        server.replies = []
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
    assert str(ensure_repository(f"{ECR}/full")) == f"{ECR}/full"
    with pytest.raises(TargetError, match="set AWS_REGION"):
        ensure_repository("ecr")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert str(ensure_repository("ecr")) == str(ensure_repository("ecr")) == f"{ECR}/farside"
    assert str(ensure_repository("ecr:team/train:v1")) == f"{ECR}/team/train:v1"
    ecr = boto3.Session().client("ecr", "eu-west-1")
    names = {made["repositoryName"] for made in ecr.describe_repositories()["repositories"]}
    assert names == {"full", "farside", "team/train"}


def test_artifact_registry_is_waited_for(server):
    server.replies += [(404, {}), (200, {"name": "operations/1"}), (200, {"done": True}), (200, {})]
    assert str(ensure_repository("gar")) == f"{GAR}/lab/farside/farside"
    assert ensure_repository("gar:asia").host == "asia-docker.pkg.dev"
    place = "/v1/projects/lab/locations/us/repositories"
    assert server.calls[:3] == [
        f"Bearer ya29 GET {place}/farside",
        f'Bearer ya29 POST {place}?repositoryId=farside {{"format": "DOCKER"}}',
        "Bearer ya29 GET /v1/operations/1",
    ]


@pytest.mark.parametrize("name", [f"{ECR}/train", f"{GAR}/example.org/lab/team/train"])
def test_a_denied_create_is_fatal_only_if_the_repository_is_missing(server, name):
    server.replies += [DENIED, DENIED, (404, {"__type": "RepositoryNotFoundException"}), DENIED]
    assert str(ensure_repository(name)) == name
    with pytest.raises(TargetError, match=r"could not be created.*Denied"):
        ensure_repository(name)


@pytest.mark.parametrize("name", ["ecr:5000/train", f"{ECR}.example.org/train"])
def test_a_host_that_only_resembles_a_clouds_is_left_alone(server, name):
    assert str(ensure_repository(name)) == name
    assert server.calls == []


@pytest.mark.parametrize(
    ("name", "advice"), [("a.b", "a.b/train"), ("gar:a/b", "gar:us"), (f"{GAR}/a/b", "PROJECT")]
)
def test_a_malformed_setting_is_refused_with_advice(name, advice):
    with pytest.raises(Error, match=advice):
        ensure_repository(name)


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
        return Registry(ensure_repository(f"{host}/lab/team/train")).manifest("latest")

    monkeypatch.setenv("AWS_ENDPOINT_URL_ECR", moto)
    server.login = base64.b64encode(login).decode()
    server.replies = [(200, {})] * 3
    server.challenge = "Basic" if host == ECR else f'Bearer realm="{server.url}/realm"'
    own = {host: {"auth": base64.b64encode(b"ann:sesame").decode()}}
    assert pull() == pull(auths=own) == pull(credHelpers={host: "not-installed"})
    monkeypatch.setitem(sys.modules, sdk, None)
    with pytest.raises(TargetError, match=r"refused a pull .*pip install .*boto3"):
        pull(auths=own)
    server.login = own[host]["auth"]
    assert pull(auths=own)
