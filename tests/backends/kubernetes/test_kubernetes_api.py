"""The client for an API server, against a stand-in for one."""

import contextlib
import http.server
import json
import sys
import threading

import pytest
from support import write

from farside.backends.kubernetes.api import Api
from farside.backends.kubernetes.exec_channel import ExecTransport, PodPython
from farside.model.errors import TargetError


class OnlyNewLogins(http.server.BaseHTTPRequestHandler):
    """Refuses every request but those under /new."""

    def do_GET(self):
        self.send_response(200 if self.path.startswith("/new/") else 401)
        self.end_headers()
        self.wfile.write(b'{"gitVersion": "v1.31.0"}')

    def log_message(self, *_):
        pass


class JustStarted(http.server.BaseHTTPRequestHandler):
    """Has no roles for its first two requests. It then allows all but the nodes."""

    def do_GET(self):
        self.server.requests += 1
        path = self.path.partition("?")[0]
        is_allowed = self.server.requests > 2 and not path.endswith("/nodes")
        answer = {"items": [{"kind": "Pod"}], "metadata": {"resourceVersion": "1"}}
        if not is_allowed:
            answer = {"message": f'forbidden: User "me" cannot get path "{path}"'}
        self.send_response(200 if is_allowed else 403)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class JustStartedWithNoPods(JustStarted):
    """Once it has its roles, it has no pod to enter."""

    def do_GET(self):
        if self.server.requests >= 2 and "/exec" in self.path:
            self.send_error(404)
        else:
            super().do_GET()


@contextlib.contextmanager
def serving(handler):
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def server_url():
    with serving(OnlyNewLogins) as url:
        yield url


def write_kubeconfig(path, server):
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me"}}],
        "clusters": [{"name": "lab", "cluster": {"server": server}}],
        "users": [{"name": "me", "user": {"token": "token"}}],
    }
    return str(write(path, json.dumps(config)))


def test_a_refused_request_is_repeated_by_all_that_the_kubeconfig_now_says(tmp_path, server_url):
    pytest.importorskip("kubernetes")
    api = Api(write_kubeconfig(tmp_path / "config", f"{server_url}/old"), place="")
    write_kubeconfig(tmp_path / "config", f"{server_url}/new")
    assert api.version == "v1.31.0"


@pytest.mark.parametrize(("path", "found"), [("pods", [{"kind": "Pod"}]), ("/api/v1/nodes", None)])
def test_a_refusal_counts_only_once_the_server_has_its_roles(tmp_path, path, found):
    pytest.importorskip("kubernetes")
    with serving(JustStarted) as url:
        api = Api(write_kubeconfig(tmp_path / "config", url), place="")
        assert api.list_if_allowed(path) == found


def test_a_refused_exec_is_tried_again_once_the_server_has_its_roles(tmp_path):
    pytest.importorskip("kubernetes")
    with serving(JustStartedWithNoPods) as url:
        api = Api(write_kubeconfig(tmp_path / "config", url), place="")
        transport = ExecTransport("a pod", api, lambda: PodPython("gone", "python3"))
        with pytest.raises(TargetError, match="The pod gone cannot be entered"):
            transport.start("pass", sys.stderr.buffer)
