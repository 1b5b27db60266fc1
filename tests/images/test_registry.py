"""Images are read from and pushed to real registries, with no daemon."""

import base64
import contextlib
import gzip
import http.client
import http.server
import io
import json
import os
import socket
import subprocess
import tarfile
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from support import wait_for, write

from farside import SpecError, TargetError
from farside.images.auth import INSECURE
from farside.images.base import find_base
from farside.images.layers import make_layer
from farside.images.push import check_push, push
from farside.images.reference import Reference
from farside.images.registry import DOCKER, OCI, Registry, digest_of

PLATFORM = "linux/arm64" if os.uname().machine == "aarch64" else "linux/amd64"
DIGEST = "sha256:" + "a" * 64
LOGIN = base64.b64encode(b"ann:sesame").decode()
HTPASSWD = "ann:$2b$04$qSVRvtFexVIHA/FC1o5QGuhg.7YA1lmzzMJp7vjVN3UsO4wxaZ/DW\n"
GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"


@pytest.fixture(autouse=True)
def no_logins(tmp_path, monkeypatch):
    for name in ("DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("REGISTRY_AUTH_FILE", INSECURE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bare(testbed):
    return find_base(Reference.parse(testbed("BARE_IMAGE")), PLATFORM)


@pytest.fixture
def send(bare, tmp_path):
    """Pushes a base with one small layer. Returns the image and what was said."""

    def send(to, base=bare, **changes):
        layer = make_layer(str(tmp_path), "hi", "code", lambda root: write(f"{root}/app/hi", "hi"))
        said = []
        return push(base, [layer], changes, to, said.append, str), [s.split(" ")[1] for s in said]

    return send


@pytest.fixture
def serve(testbed, tmp_path):
    """Starts a registry of the test's own, and returns its host."""
    testbed("REGISTRY")

    def serve(ip="127.0.0.1", storage=(), tls=None, **settings):
        folder, port = tmp_path / uuid.uuid4().hex, free_port()
        settings["storage"] = {"filesystem": {"rootdirectory": str(folder)}, **dict(storage)}
        settings["http"] = {"addr": f"{ip}:{port}", "relativeurls": True, "tls": tls}
        config = write(folder / "config.yml", json.dumps({"version": "0.1", **settings}))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(
            subprocess.Popen(["docker-registry", "serve", config], **quiet)
        )
        stack.callback(process.kill)
        wait_for(lambda: listening(ip, port))
        return f"{ip}:{port}"

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.fixture
def locked(serve, tmp_path):
    auth = {"htpasswd": {"realm": "test", "path": str(write(tmp_path / "htpasswd", HTPASSWD))}}
    return lambda *ip, **settings: serve(*ip, auth=auth, **settings)


@pytest.fixture
def front(testbed):
    """Starts a proxy of the testbed's registry. `rule` may answer a request in its place."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = self.server.rule(self) or self.forward()
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def forward(self, **headers):
            with contextlib.closing(http.client.HTTPConnection(testbed("REGISTRY"))) as link:
                link.request(self.command, self.path, self.body, {**self.headers, **headers})
                reply = link.getresponse()
                return reply.status, dict(reply.headers), reply.read()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *args):
            pass

    def front(rule):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.rule = rule
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as stack:
        yield front


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening(ip, port):
    with socket.socket() as probe:
        return probe.connect_ex((ip, port)) == 0


def new(host, tag=None):
    return Reference(host, f"test/{uuid.uuid4().hex}", tag)


def log_in(name="config.json", **config):
    return write(Path(os.environ["DOCKER_CONFIG"], name), json.dumps(config))


def docker_run(image, *options):
    command = ["docker", "run", "--rm", "--network=none", *options, str(image)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def tar(files):
    """A text that starts with `->` makes a link. The gzip has two members, as eStargz's has."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            if text.startswith("->"):
                entry.type, entry.linkname = tarfile.SYMTYPE, text[2:]
            else:
                entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(buffer.getvalue()[:512]) + gzip.compress(buffer.getvalue()[512:])


def publish(to, *layers, kind=GZIP, foreign=(), path="/usr/local/bin:/usr/bin", **facts):
    """Make an OCI image from dicts of files, and return its entry for an index."""
    registry = Registry(to, push=True)

    def blob(kind, data):
        described = {"mediaType": kind, "digest": digest_of(data), "size": len(data)}
        registry.upload(described, lambda: contextlib.nullcontext(data))
        return described

    platform = {"os": "linux", "architecture": "amd64", **facts}
    config = {**platform, "config": {"Env": [f"PATH={path}"]}, "rootfs": {"diff_ids": []}}
    config = blob("application/vnd.oci.image.config.v1+json", json.dumps(config).encode())
    layers = [*foreign, *(blob(kind, tar(files)) for files in layers)]
    data = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
    registry.publish("latest", data, OCI)
    return {"mediaType": OCI, "digest": digest_of(data), "size": len(data), "platform": platform}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("python", ("docker.io", "library/python", None, None)),
        ("index.docker.io/python:3.12", ("docker.io", "library/python", "3.12", None)),
        ("team/a__b", ("docker.io", "team/a__b", None, None)),
        ("localhost:5000", ("docker.io", "library/localhost", "5000", None)),
        ("localhost/a", ("localhost", "a", None, None)),
        (f"[::1]:5000/a/b:V_1@{DIGEST}", ("[::1]:5000", "a/b", "V_1", DIGEST)),
    ],
)
def test_references(text, parts):
    assert Reference.parse(text) == parts == Reference.parse(str(Reference(*parts)))


@pytest.mark.parametrize("text", ["", "Python", "a:", "a//b", "http://a.b/c", "a@sha256:1", "a\n"])
def test_bad_references(text):
    with pytest.raises(SpecError, match="not the name of an image"):
        Reference.parse(text)


def test_layers_are_reproducible_and_made_once(tmp_path):
    def fill(root):
        write(f"{root}/b/run", "x").chmod(0o700)
        os.link(write(f"{root}/b/data", "y"), f"{root}/b/twin")
        os.symlink("b", f"{root}/a")
        os.mkdir(f"{root}/open")
        os.chmod(f"{root}/open", 0o777)

    layer = make_layer(str(tmp_path), "one", "code", fill)
    assert make_layer(str(tmp_path), "one", "code", pytest.fail) == layer
    umask = os.umask(0)
    try:
        assert make_layer(str(tmp_path), "two", "code", fill)[1:] == layer[1:]
    finally:
        os.umask(umask)
    with tarfile.open(layer.path) as archive:
        assert {(e.uid, e.gid, e.mtime) for e in archive} == {(0, 0, 315532800)}
        listing = " ".join(f"{e.name}:{e.mode:o}:{e.linkname or e.size}" for e in archive)
    assert listing == "a:777:b b:755:0 b/data:644:1 b/run:755:1 b/twin:644:1 open:777:0"
    for odd in (lambda root: os.mkfifo(f"{root}/pipe"), lambda root: write(f"{root}/.wh.etc", "")):
        with pytest.raises(SpecError):
            make_layer(str(tmp_path), "odd", "code", odd)


def test_a_pushed_image_runs_and_is_not_sent_twice(testbed, send):
    to = new(testbed("REGISTRY"))
    changes = {"Entrypoint": [], "Cmd": ["sh", "-c", "cat hi; echo $A $LANG"], "WorkingDir": "/app"}
    check_push(to)
    image, said = send(to, Env={"A": "!", "B": ""}, **changes)
    assert (image.tag, said) == (image.digest[7:19], ["already", "sent"])
    assert docker_run(image, "--user=1234") == "hi! C.UTF-8\n"
    again = send(to._replace(tag="v1"), Env={"B": "", "A": "!"}, **changes)
    assert again == (image._replace(tag="v1"), ["already", "already"])
    assert find_base(to._replace(tag="v1"), PLATFORM).manifest["mediaType"] == DOCKER
    with pytest.raises(SpecError, match="give a tag"):
        check_push(image)


def test_an_index_gives_the_image_of_the_platform(testbed, send):
    to = new(testbed("REGISTRY"))
    arm = publish(to, {}, architecture="arm64", variant="v8")
    with pytest.raises(TargetError, match=r"its platforms are: linux/arm64\.$"):
        find_base(to, "linux/amd64")
    entries = [publish(to, {}, os="unknown", architecture="unknown"), arm, publish(to, {})]
    index = json.dumps({"schemaVersion": 2, "manifests": entries}).encode()
    Registry(to, push=True).publish("latest", index, "application/vnd.oci.image.index.v1+json")
    base = find_base(to, "linux/arm64")
    assert base.digest == arm["digest"] == find_base(to, "linux/arm64/v8").digest
    assert find_base(send(to, base)[0], "linux/arm64").manifest["layers"][-1]["mediaType"] == GZIP
    with pytest.raises(TargetError, match=r"are: linux/amd64, linux/arm64\.$"):
        find_base(to, "linux/s390x")
    with pytest.raises(SpecError, match="not a platform"):
        find_base(to, "arm64")


def test_foreign_layers_stay_where_they_are(serve, send, tmp_path):
    to = new(serve(validation={"disabled": True}))
    kind = "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip"
    foreign = {"mediaType": kind, "digest": DIGEST, "size": 1, "urls": [f"http://{to.host}/x"]}
    publish(to, {}, foreign=[foreign])
    base = find_base(to, "linux/amd64")
    assert base.python(str(tmp_path), str) is None
    assert find_base(send(new(to.host), base)[0], "linux/amd64").manifest["layers"][0] == foreign


def test_the_python_of_a_real_image(testbed, bare, tmp_path):
    base, told = find_base(Reference.parse(testbed("IMAGE")), PLATFORM), []
    python = base.python(str(tmp_path), told.append)
    assert python[:3] == ("/usr/bin/python3", "3.11", f"{os.uname().machine}-manylinux_2_36")
    ask = "import sys; print(*(p for p in sys.path if p.endswith('-packages')))"
    command = ["docker", "run", "--rm", "--network=none", testbed("IMAGE"), "python3", "-c", ask]
    assert python.sites == subprocess.check_output(command, text=True).split()
    assert told and base.python(str(tmp_path), pytest.fail) == python
    assert bare.python(str(tmp_path), str) is None


def test_python_is_found_through_links_and_whiteouts(testbed, tmp_path):
    site, own = "usr/local/lib/python3.12/site-packages", "venv/lib/python3.12/site-packages"
    kept = "Name: a\nVersion: 2\nRequires-Dist: b\n"
    lower = {
        "usr/local/bin/python3.12": "",
        "usr/local/bin/python3": "->../bin/python3.12",
        "gone/python3": "->/usr/local/bin/python3",
        "loop/python3": "->python3",
        "lib": "->usr/lib",
        "usr/lib/x86_64-linux-gnu/libc.so.6": "GNU C Library stable release version 2.30.",
        f"{site}/a-1.dist-info/METADATA": "Name: a\nVersion: 1\n",
        f"{site}/b-1.egg-info": "Name: b\nVersion: 1\n",
        f"{own}/old-1.dist-info/METADATA": "Name: old\nVersion: 1\n",
    }
    upper = {
        f"{own}/a-2.dist-info/METADATA": f"Summary: s\n{kept}\nName: in the description\n",
        "venv/.wh..wh..opq": "",
        ".wh.gone": "",
        "venv/bin/python": "->/usr/local/bin/python3",
        "venv/lib64": "->lib",
        "venv/pyvenv.cfg": "home = /usr/local/bin\ninclude-system-site-packages = true\n",
        "copy/bin/python": "",
        "copy/pyvenv.cfg": "home = /usr/local/bin\nversion = 3.12.1\n",
        "opt/conda/bin/python": "",
        "opt/conda/lib/python3.10/os.py": "",
        "opt/conda/lib/python3.1": "->python3.10",
        "opt/conda/lib/python3.10/site-packages/README": "",
        "pyenv/shims/python": "#!/bin/sh",
    }
    publish(
        to := new(testbed("REGISTRY")), lower, upper, path="/gone:/loop:/venv/bin:/usr/local/bin"
    )

    def python(executable=None):
        return find_base(to, "linux/amd64").python(str(tmp_path), str, executable)

    sites, installed = [f"/{own}", f"/{site}"], [kept, "Name: b\nVersion: 1\n"]
    assert python() == ("/venv/bin/python", "3.12", "x86_64-manylinux_2_28", sites, installed)
    assert python("python3.12").sites == [f"/{site}"]
    assert python("/copy/bin/python")[1::2] == ("3.12", [])
    conda = ("3.10", ["/opt/conda/lib/python3.10/site-packages"])
    assert python("/opt/conda/bin/python")[1::2] == conda
    assert python("/pyenv/shims/python") is python("python2") is None
    publish(to, lower, {"usr/.wh.lib": "", "lib/ld-musl-x86_64.so.1": ""})
    assert python().platform == "x86_64-unknown-linux-musl"
    publish(to, lower, kind=GZIP.replace("gzip", "zstd"))
    with pytest.raises(TargetError, match="zstd"):
        python()


def test_failures_name_their_cause(testbed, serve, front):
    with pytest.raises(TargetError, match="There is no image"):
        find_base(new(testbed("REGISTRY")), PLATFORM)
    with pytest.raises(TargetError, match=r"Cannot reach .*Connection refused"):
        check_push(new(f"127.0.0.1:{free_port()}"))
    with pytest.raises(TargetError, match="does not answer as a registry"):
        find_base(new(front(lambda request: (200, {}, b"<html>"))), PLATFORM)
    host = front(lambda request: (200, {}, b"{}") if "/blobs/" in request.path else None)
    with pytest.raises(TargetError, match="damaged"):
        find_base(Reference(host, "bare"), PLATFORM)
    host = serve(storage={"maintenance": {"readonly": {"enabled": True}}})
    with pytest.raises(TargetError, match=f"refused a push .*`docker login {host}`"):
        check_push(new(host))


def test_passwords_from_files_and_helpers(locked, send, tmp_path, monkeypatch):
    to = new(locked())
    with pytest.raises(TargetError, match=f"refused a push .*`docker login {to.host}`"):
        check_push(to)
    log_in("containers/auth.json", auths={to.host: {"auth": LOGIN}})
    assert send(to)[1] == ["sent", "sent"]
    log_in(credHelpers={to.host: "test"})
    with pytest.raises(TargetError, match="docker-credential-test not installed"):
        check_push(to)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    helper = write(tmp_path / "docker-credential-test", "#!/bin/sh\necho locked; exit 1")
    helper.chmod(0o755)
    with pytest.raises(TargetError, match=r"Cannot get the login .*locked"):
        check_push(to)
    (tmp_path / "containers/auth.json").unlink()
    write(helper, """#!/bin/sh\necho '{"Username": "ann", "Secret": "sesame"}'""")
    check_push(to)


def test_passwords_cross_a_network_in_the_clear_only_if_allowed(testbed, locked, monkeypatch):
    to = new(locked(testbed("IP")))
    log_in(auths={to.host: {"auth": LOGIN}})
    with pytest.raises(TargetError, match=f"list {to.host} in {INSECURE}"):
        check_push(to)
    monkeypatch.setenv(INSECURE, f"localhost, {to.host}")
    check_push(to)


def test_a_named_host_needs_tls_unless_listed(testbed, monkeypatch):
    resolve, ip = socket.getaddrinfo, testbed("IP")
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: resolve(ip, *rest))
    to = new(testbed("REGISTRY").replace(ip, "registry.test"))
    with pytest.raises(TargetError, match=f"does not offer HTTPS.*{INSECURE}"):
        check_push(to)
    monkeypatch.setenv(INSECURE, "registry.test")
    check_push(to)


def test_tls(testbed, locked, send, tmp_path, monkeypatch):
    ip, key, certificate = testbed("IP"), f"{tmp_path}/key", f"{tmp_path}/certificate"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:{ip}"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    to = new(locked(ip, tls={"key": key, "certificate": certificate}))
    log_in(auths={to.host: {"auth": LOGIN}})
    with pytest.raises(TargetError, match="not trusted"):
        check_push(to)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    assert send(to)[1] == ["sent", "sent"]


@pytest.mark.parametrize("login", [{"auth": LOGIN}, {"identitytoken": "sesame"}])
def test_tokens_that_run_out_after_one_request(front, send, login):
    tokens = {}

    def rule(request):
        path, query = urlsplit(request.path)[2:4]
        asked, shown = parse_qs(query or request.body.decode("latin-1")), request.headers
        if path == "/token":
            known = shown["Authorization"] == f"Basic {LOGIN}" or "refresh_token" in asked
            token = uuid.uuid4().hex
            tokens[f"Bearer {token}"] = (
                " ".join(asked["scope"]) if known else "repository:bare:pull"
            )
            return (
                200,
                {},
                json.dumps({"access_token" if request.body else "token": token}).encode(),
            )
        scopes = tokens.pop(shown["Authorization"], "")
        needed = ["bare:pull" if "/bare/" in path else f"{to.repository}:pull,push"]
        if all(scope in scopes for scope in needed + ["bare:pull"] * ("mount" in asked)):
            return None
        challenges = f'Basic realm="a", Bearer realm="http://{to.host}/token", Basic realm="b"'
        return 401, {"WWW-Authenticate": challenges}, b""

    to = new(front(rule))
    base = find_base(Reference(to.host, "bare"), PLATFORM)
    with pytest.raises(TargetError, match="docker login"):
        check_push(to)
    log_in(auths={to.host: login})
    assert send(to, base)[1] == ["already", "sent"]


def test_a_registry_is_given_the_pause_that_it_asks_for(front, monkeypatch):
    asked, pauses = ["3600", "30", "soon"], []
    monkeypatch.setattr("farside.images.registry.time", SimpleNamespace(sleep=pauses.append))

    def rule(request):
        busy = request.command == "POST"
        return (429, {"Retry-After": asked.pop()}, b"") if busy else (200, {}, b"")

    to = new(front(rule))
    with pytest.raises(TargetError, match="try again in 1h"):
        check_push(to)
    assert pauses == [0.25, 30]


def test_a_moody_registry_that_keeps_its_blobs_elsewhere(testbed, front, send):
    seen, moods = [], {"HEAD": 429, "PUT": 503}
    elsewhere = front(
        lambda request: seen.append((request.command, request.headers["Authorization"]))
    )

    def rule(request):
        if request.headers["Authorization"] != f"Basic {LOGIN}":
            return 401, {"WWW-Authenticate": 'Basic realm="test"'}, b""
        if request.command in moods:
            return moods.pop(request.command), {}, b""
        if request.command == "GET" and "/blobs/" in request.path:
            if moods.pop("cut", None):
                return 200, {"Content-Length": 2**30}, b"half"
            return 307, {"Location": f"http://{elsewhere}{request.path}"}, b""
        request.path = request.path.partition("?")[0]  # This declines mounts.
        return request.forward(Host=elsewhere)

    to = new(front(rule))
    log_in(auths={to.host: {"auth": LOGIN}})
    base = find_base(Reference(to.host, "bare"), PLATFORM)
    moods["cut"] = True
    image, said = send(to, base, Entrypoint=["cat", "/app/hi"])
    assert (said, moods) == (["sent", "sent"], {})
    assert set(seen) == {("GET", None), ("PUT", None), ("DELETE", None)}
    assert docker_run(image._replace(host=testbed("REGISTRY"))) == "hi"
