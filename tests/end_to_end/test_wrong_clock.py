"""Each library's refusal for a wrong clock is an outage. The servers' clocks are set here."""

import contextlib
import datetime
import http.server
import ipaddress
import json
import ssl
import threading
import time
from email.utils import formatdate

import pytest
from support import write

from farside.backends.cloud.providers.aws_api import AwsApi
from farside.backends.cloud.providers.google_api import GoogleApi
from farside.backends.cloud.providers.google_errors import explained, refusal_of
from farside.backends.kubernetes import exec_channel
from farside.backends.kubernetes.api import Api
from farside.model.errors import TargetError, Unreachable
from farside.state.aws_login import aws_login
from farside.state.bucket import bucket_at, with_region

pytestmark = pytest.mark.slow

HOUR = 3600


@pytest.fixture(autouse=True)
def _dummy_login(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@contextlib.contextmanager
def refusing(status=401, body="{}", *, ahead=0, certificate=None):
    """The URL of a server that refuses every request, and whose clock is `ahead` seconds."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response_only(status)
            self.send_header("Date", formatdate(time.time() + ahead, usegmt=True))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.001], daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def write_certificate(path, *, begins_in_days):
    """A self-signed certificate for one day, with its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=lab")
    begins = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(begins_in_days)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, begins, begins + datetime.timedelta(1)
    )
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


def cluster_at(folder, url, authority=None):
    cluster = {"server": url, **({"certificate-authority": authority} if authority else {})}
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me"}}],
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "me", "user": {"token": "token"}}],
    }
    return Api(str(write(folder / "kubeconfig", json.dumps(config))), place="")


def requests_to(cluster):
    return [
        lambda: cluster.version,
        lambda: exec_channel._connect(cluster, "pod", ["true"], terminal=False),
    ]


def blames_the_clock(request):
    with pytest.raises(TargetError) as refusal:
        request()
    is_outage = isinstance(refusal.value, Unreachable)
    assert is_outage == ("Set this machine's clock" in str(refusal.value)), refusal.value
    return is_outage


@pytest.mark.parametrize("begins_in_days", [2, -3])
def test_a_certificate_that_is_not_valid_now(tmp_path, monkeypatch, begins_in_days):
    certificate = write_certificate(tmp_path / "lab.pem", begins_in_days=begins_in_days)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    monkeypatch.setattr("httplib2.CA_CERTS", certificate)
    monkeypatch.setattr("farside.state.bucket._RETRIES", {"max_retries": 0})
    with refusing(certificate=certificate) as url:
        store = f"s3://bucket?region=us-east-1&endpoint={url}"
        for request in [
            *requests_to(cluster_at(tmp_path, url, authority=certificate)),
            lambda: with_region(store),
            lambda: bucket_at(store).read("a"),
            lambda: AwsApi(url, None).call("sts:GetCallerIdentity", "us-east-1"),
        ]:
            assert blames_the_clock(request)

        import httplib2

        with pytest.raises(ssl.SSLError) as failure:
            httplib2.Http().request(url)
        refusal = refusal_of("compute.zones.get", failure.value)
        assert "clock" in str(explained(refusal, "project", None))


def test_a_certificate_of_another_authority_is_no_outage(tmp_path):
    certificate = write_certificate(tmp_path / "lab.pem", begins_in_days=-0.5)
    other = write_certificate(tmp_path / "other.pem", begins_in_days=-0.5)
    with refusing(certificate=certificate) as url:
        assert not blames_the_clock(lambda: cluster_at(tmp_path, url, authority=other).version)


@pytest.mark.parametrize("ahead", [HOUR, 0])
def test_a_token_that_is_refused(tmp_path, ahead):
    with refusing(ahead=ahead) as url:
        for request in requests_to(cluster_at(tmp_path, url)):
            assert blames_the_clock(request) == bool(ahead)


@pytest.mark.parametrize("ahead", [-HOUR, 0])
def test_credentials_that_google_refuses(monkeypatch, ahead):
    monkeypatch.setattr("google.auth.credentials.AnonymousCredentials.refresh", lambda *_: None)
    with refusing(ahead=ahead) as url:
        google = GoogleApi("project", url)
        assert blames_the_clock(lambda: google.project_number) == bool(ahead)


def test_a_sign_in_that_google_refuses_for_its_time():
    from google.auth.exceptions import RefreshError

    error = RefreshError("invalid_grant: Invalid JWT: … Check your iat and exp values in the JWT")
    assert isinstance(explained(refusal_of("compute.zones.get", error), "p", None), Unreachable)


def aws_error(code, message):
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return f"<ErrorResponse>{error}</ErrorResponse>"


@pytest.mark.parametrize(
    ("code", "ahead", "is_clock"),
    [("AuthFailure", HOUR, True), ("RequestExpired", 0, False), ("AccessDenied", HOUR, False)],
)
def test_a_request_that_aws_refuses(code, ahead, is_clock):
    with refusing(400, aws_error(code, "No."), ahead=ahead) as url:
        aws = AwsApi(url, None)
        assert blames_the_clock(lambda: aws.call("sts:GetCallerIdentity", "us-east-1")) == is_clock


def test_a_role_that_sts_refuses_for_the_time_of_a_signature(tmp_path, monkeypatch):
    write(
        tmp_path / "aws-config",
        """\
        [default]
        role_arn = arn:aws:iam::123456789012:role/lab
        source_profile = keys
        [profile keys]
        aws_access_key_id = key
        aws_secret_access_key = secret
        """,
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    with refusing(403, aws_error("SignatureDoesNotMatch", "Signature not yet current")) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert blames_the_clock(aws_login().keys)
