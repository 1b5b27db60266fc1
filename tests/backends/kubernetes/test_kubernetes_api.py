"""The client for an API server, against a stand-in for one."""

import http.server
import json
import threading

import pytest
from support import write

from farside.backends.kubernetes.api import Api


class OnlyNewLogins(http.server.BaseHTTPRequestHandler):
    """Refuses every request but those under /new."""

    def do_GET(self):
        self.send_response(200 if self.path.startswith("/new/") else 401)
        self.end_headers()
        self.wfile.write(b'{"gitVersion": "v1.31.0"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def server_url():
    with http.server.HTTPServer(("127.0.0.1", 0), OnlyNewLogins) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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
