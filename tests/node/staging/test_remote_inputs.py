"""Remote inputs, from real web servers, repositories and an S3 server."""

import base64
import hashlib
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import MIB, ROOT, write

from farside.model.errors import TargetError
from farside.node.staging.inputs import fetch as inputs
from farside.node.staging.inputs import http

DATES = ["Mon, 01 Jan 2024 00:00:00 GMT", "Tue, 02 Jan 2024 00:00:00 GMT"]
PIN = "#sha256=" + hashlib.sha256(b"one").hexdigest()
HELPER = """import signal, sys; from farside.node.staging.inputs.fetch import fetch
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
print(fetch(sys.argv[1], sys.argv[2], lambda text: print(text, flush=True)))"""


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    for name in [n for n in os.environ if n.lower().endswith("_proxy") or n.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(http, "PAUSES", (0, 0, 0))

    def fetch_into_cache(source, progress=ignore):
        return Path(inputs.fetch(source, f"{tmp_path}/cache", progress))

    return fetch_into_cache


def ignore(progress_text):
    pass


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def reply(body=b"one", status=200, stall=False, **headers):
    """One answer of a scripted server. With `stall`, the server then keeps the connection open."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"Content-Length": len(body), **headers}, body, stall


class Handler(BaseHTTPRequestHandler):
    """Gives the server's replies in turn, and the last one for ever."""

    def do_GET(self):
        replies = self.server.replies
        status, headers, body, stall = replies.pop(0) if len(replies) > 1 else replies[0]
        conditions = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
        for validator, condition in conditions.items():
            if validator in headers and headers[validator] == self.headers[condition]:
                status = 304
                body = b""
        self.server.statuses.append(status)
        self.server.logins.append(self.headers["Authorization"])
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        if stall:
            self.rfile.read()


@pytest.fixture
def serve():
    servers = []

    def start(*replies):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.replies = list(replies)
        server.statuses = []
        server.logins = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/a/b.csv?x=1", "b.csv"),
        ("/é 1%20.txt", "é 1 .txt"),
        ("/..%2F..%2Fx%00", ".._.._x_"),
        ("/%2E%2E", "download"),
        ("", "download"),
        pytest.param("/" + "é" * 200 + ".gz", "é" * 126 + ".gz", id="long"),
    ],
)
def test_a_download_keeps_its_name(fetch, serve, path, name):
    progress = []
    got = fetch(serve(reply()).url + path, progress.append)
    assert (got.name, got.read_text(), got.stat().st_mode & 0o777) == (name, "one", 0o444)
    assert progress[-1] == "3 B of 3 B"


@pytest.mark.parametrize(("header", "again"), [("ETag", 304), ("Last_Modified", 304), ("X", 200)])
def test_a_new_version_has_a_new_path(fetch, serve, header, again):
    old = reply(**{header: DATES[0]})
    new = reply(b"two", **{header: DATES[1]})
    server = serve(old, old, new)
    first, same, second = (fetch(server.url) for _ in range(3))
    assert (first, first.read_text(), second.read_text()) == (same, "one", "two")
    assert server.statuses == [200, again, 200]
    subprocess.run(["rm", "-rf", second.parent], check=True)
    assert fetch(server.url).read_text() == "two"


def test_validators_do_not_follow_a_redirect_that_moved(fetch, serve):
    files = serve(reply(ETag="1"), reply(ETag="1"), reply(b"two", ETag="1"))
    latest = serve(*(reply(status=302, Location=files.url + p) for p in ("/a?1", "/a?2", "/b")))
    assert [fetch(latest.url).read_text() for _ in range(3)] == ["one", "one", "two"]
    assert files.statuses == [200, 304, 200]


@pytest.mark.parametrize("pin", ["", PIN])
def test_fetches_at_one_moment_download_once(fetch, serve, pin):
    server = serve(reply(ETag="1"))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(fetch, [server.url + pin] * 4))) == 1
    assert server.statuses == ([200] if pin else [200, 304, 304, 304])


@pytest.mark.parametrize(
    ("answer", "pin", "words", "requests"),
    [
        (reply(status=404), "", "HTTP 404 Not Found", 1),
        (reply(status=403), "", "netrc", 1),
        (reply(status=503), "", "HTTP 503", 3),
        (reply(Content_Length=9), "", "ended after 3 B of 9 B", 3),
        (reply(b"9\r\none", Transfer_Encoding="chunked"), "", "IncompleteRead", 3),
        (reply(b"two"), PIN, "SHA-256 is 3fc4", 1),
        (reply(), "#sha256=12", "64 hex digits", 0),
    ],
)
def test_a_failed_download_is_explained_and_spoils_no_later_one(
    fetch, serve, answer, pin, words, requests
):
    server = serve(answer)
    source = server.url.replace("//", "//me:secret@") + "/f?key=secret"
    with pytest.raises(TargetError, match=words) as caught:
        fetch(source + pin)
    assert "secret" not in str(caught.value)
    assert len(server.statuses) == requests
    server.replies = [reply(status=500), reply(Content_Length=9), reply()]
    assert fetch(source + PIN).read_text() == "one"


def test_a_stalled_server_times_out(fetch, serve, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT", 0.05)
    with pytest.raises(TargetError, match="timed out"):
        fetch(serve(reply(Content_Length=9, stall=True)).url)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_cut_transfer_never_looks_whole(fetch, serve, tmp_path, request, ending):
    server = serve(reply(b"o", ETag="1", Content_Length=3, stall=True), reply(ETag="1"))
    python = request.config.getoption("--python39") or sys.executable
    argv = [python, "-S", "-c", HELPER, server.url, tmp_path / "cache"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=ROOT / "src") as helper:
        line = helper.stdout.readline()
        helper.send_signal(ending)
    assert (line, fetch(server.url).read_text()) == (b"1 B of 3 B\n", "one")


def test_a_download_is_streamed(fetch, serve):
    server = serve(reply(bytes(32 * MIB)))
    tracemalloc.start()
    try:
        assert fetch(server.url).stat().st_size == 32 * MIB
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("entry", ["machine 127.0.0.1", "default"])
def test_a_login_stays_with_its_server(fetch, serve, tmp_path, entry):
    write(tmp_path / ".netrc", f"{entry} login me password secret\n")
    other = serve(reply())
    first = serve(reply(status=302, Location="/next"), reply(status=302, Location=other.url))
    assert fetch(first.url).read_text() == "one"
    login = "Basic " + base64.b64encode(b"me:secret").decode()
    assert (first.logins, other.logins) == ([login, login], [None])


def test_a_download_goes_through_the_users_proxy(fetch, serve, monkeypatch):
    monkeypatch.setenv("http_proxy", serve(reply(b"proxied")).url)
    assert fetch(serve(reply()).url).read_text() == "proxied"


def git(folder, *arguments):
    settings = ["user.name=a", "user.email=a@example.org", "protocol.file.allow=always"]
    argv = ["git", "-C", folder]
    for setting in settings:
        argv += ["-c", setting]
    argv += arguments
    return subprocess.check_output(argv, text=True, stderr=subprocess.PIPE).strip()


def commit(folder, text):
    write(folder / "data/version", text)
    git(folder, "init", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", text)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def repo(fetch, tmp_path):
    folder = tmp_path / "repo"
    write(folder / "run", "#!/bin/sh").chmod(0o755)
    (folder / "outside").symlink_to(tmp_path)
    commit(folder, "old")
    git(folder, "tag", "-am", "first", "v1")
    git(folder, "branch", "topic/x")
    commit(folder, "new")
    return folder


@pytest.mark.parametrize(
    ("revision", "version"),
    [
        ("", "new"),
        ("@main", "new"),
        ("@topic/x", "old"),
        ("@v1", "old"),
        ("@{}", "old"),  # The first commit, whole and then short.
        ("@{:.7}", "old"),
    ],
)
def test_a_revision_gives_its_tree_read_only(fetch, repo, revision, version):
    got = fetch(f"git+file://{repo}" + revision.format(git(repo, "rev-parse", "HEAD~")))
    assert (got / "data/version").read_text() == version
    assert sorted(os.listdir(got)) == ["data", "outside", "run"]
    assert [(got / n).stat().st_mode & 0o777 for n in ("run", "data/version")] == [0o555, 0o444]


def test_a_branch_moves_and_a_commit_needs_no_repository(fetch, repo, tmp_path):
    source = f"git+file://{repo}@%s#subdirectory=data"
    before = fetch(source % "main")
    newest = commit(repo, "newer")
    after = fetch(source % "main")
    assert (contents(before), contents(after)) == ({"version": "new"}, {"version": "newer"})
    repo.rename(tmp_path / "gone")
    assert fetch(source % newest) == after


def test_submodules_and_ssh_from_a_hook(fetch, repo, tmp_path, monkeypatch):
    commit(tmp_path / "part", "inner")
    git(repo, "submodule", "add", "../part")
    commit(repo, "outer")
    ssh = write(tmp_path / "ssh", '#!/bin/sh\n[ "$1" = git@host ] && exec sh -c "$2"')
    ssh.chmod(0o755)
    monkeypatch.setenv("GIT_SSH", str(ssh))
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))
    for start in ("git+file://", "git+ssh://git@host"):
        assert contents(fetch(f"{start}{repo}") / "part") == {"data/version": "inner"}


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("@absent", "no branch or tag 'absent'"),
        ("@x", "no branch or tag 'x'"),
        ("@--upload-pack=false", "no branch or tag"),
        ("@abcdef0", "no commit abcdef0"),
        ("@" + "a" * 40, "no commit"),
        ("/absent", "git failed .*not appear to be a git repository"),
        ("#egg=x", "Write a repository as"),
        *((f"#subdirectory={path}", "Check #subd") for path in ("absent", "..", "/", "outside")),
    ],
)
def test_a_failed_clone_is_explained(fetch, repo, end, words):
    with pytest.raises(TargetError, match=words):
        fetch(f"git+file://{repo}{end}")


def test_git_never_asks(fetch, serve, tmp_path, monkeypatch):
    write(tmp_path / "ask", f"#!/bin/sh\ntouch {tmp_path}/asked").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "ask"))
    with pytest.raises(TargetError, match="without a prompt"):
        fetch(f"git+{serve(reply(status=401, WWW_Authenticate='Basic')).url}/repo")
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("ftp://x/y", "must start with"),
        ("http://[", "spelling"),
        ("s3://b/k", "pip install .boto3"),
    ],
)
def test_a_source_that_cannot_be_used_is_explained(fetch, monkeypatch, source, words):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "farside.node.staging.inputs.buckets", raising=False)
    monkeypatch.delattr("farside.node.staging.inputs.buckets", raising=False)
    with pytest.raises(TargetError, match=words):
        fetch(source)


@pytest.fixture
def bucket(testbed, fetch):
    import boto3

    made = boto3.resource("s3", endpoint_url=testbed("S3")).Bucket(uuid.uuid4().hex)
    made.create()
    yield made
    made.objects.delete()
    made.delete()


def put(bucket, objects):
    for key, text in objects.items():
        bucket.put_object(Key=key, Body=text.encode())


@pytest.mark.parametrize("library", ["boto3", "obstore"])
def test_objects_and_prefixes(fetch, bucket, monkeypatch, library):
    from obstore.store import S3Store

    from farside.node.staging.inputs import buckets

    if library == "obstore":  # Google's reader, on the one kind of server that is at hand.
        reader = object.__new__(buckets.Google)
        reader.store = S3Store(bucket.name, client_options={"allow_http": True})
        reader.place = ""
        monkeypatch.setattr(buckets, "S3", lambda name: reader)
    files = {"a": "1", "deep/b #?é": "2" * 9 * MIB, "empty": ""}
    put(bucket, {"data/": "", "data/hollow/": "", "data2/c": "3"})
    put(bucket, {f"data/{name}": text for name, text in files.items()})
    root = f"s3://{bucket.name}"
    before = fetch(f"{root}/data")
    single = fetch(f"{root}/data/a")
    assert (contents(before), fetch(f"{root}/data/")) == (files, before)
    assert (single.name, single.read_text(), single.stat().st_mode & 0o777) == ("a", "1", 0o444)
    assert len(contents(fetch(root))) == 4
    put(bucket, {"data/a": "9"})
    progress = []
    after = fetch(f"{root}/data", progress.append)
    assert (contents(before), contents(after)) == (files, {**files, "a": "9"})
    assert progress == ["1 B of 1 B"]
    with pytest.raises(TargetError, match="no object at or below"):
        fetch(f"{root}/dat")


def test_wrong_credentials_are_explained(fetch, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(TargetError, match=r"SignatureDoesNotMatch.*credentials"):
        fetch(f"s3://{bucket.name}/data")


@pytest.fixture
def public(fetch, serve, monkeypatch):
    """A scripted S3 server, for what a real one will not do, and a user with no credentials."""
    for name in [n for n in os.environ if n.startswith("AWS_") and "METADATA_DISABLED" not in n]:
        monkeypatch.delenv(name)
    server = serve()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


def page(*keys, more=False):
    rows = [f"<Contents><Key>{k}</Key><Size>3</Size><ETag>1</ETag></Contents>" for k in keys]
    if more:
        rows += ["<IsTruncated>true</IsTruncated><NextContinuationToken>2</NextContinuationToken>"]
    return reply(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())


def test_a_public_bucket_with_pages_and_a_broken_body(fetch, public):
    public.replies = [page("a", more=True), page("b"), reply(b"o", Content_Length=3), reply()]
    assert contents(fetch("s3://bucket")) == {"a": "one", "b": "one"}
    assert public.logins == [None] * 5


def test_a_public_bucket_is_read_with_a_role_that_is_denied_it(fetch, public, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "testing")
    denied = reply(b"<Error><Code>AccessDenied</Code></Error>", status=403)
    public.replies = [denied, page("a"), reply()]
    assert contents(fetch("s3://bucket")) == {"a": "one"}
    assert [bool(login) for login in public.logins] == [True, False, False]


@pytest.mark.parametrize("key", ["../../x", "/abs", "a/../../x", "b//c", "file/below"])
def test_a_key_that_is_no_path_is_refused(fetch, public, tmp_path, key):
    public.replies = [page("file", key)]
    with pytest.raises(TargetError, match=f"The key '{key}'"):
        fetch("s3://bucket")
    assert contents(tmp_path) == {}
