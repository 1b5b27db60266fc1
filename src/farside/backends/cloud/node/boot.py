"""A rented machine's first Python, carried by its boot script beside `fetch_uv` and `metadata`.

With `serve` it fetches farside and becomes a worker. With `end` it gives the machine back.
"""

import contextlib
import importlib
import io
import json
import os
import subprocess
import sys
import time
import urllib.parse
import zipfile
from pathlib import Path
from typing import Any

FAILED = "farside: this machine could not start"
PID = "worker.pid"
_LIBRARY = "obstore>=0.8,<0.13"
_FOR_THE_CONSOLE = 180  # Seconds to stay, if only the console can say what went wrong.


def _bucket(facts: Any) -> Any:
    if not os.path.exists("lib/obstore"):
        importlib.import_module("fetch_uv").fetch_uv(facts["indexes"], "uv")
        words = ["./uv", "pip", "install", "--no-config", "--python", sys.executable, *facts["uv"]]
        subprocess.run([*words, "--target=lib", _LIBRARY], check=True)
    sys.path.append(os.path.abspath("lib"))
    url, _, query = facts["store"].partition("?")
    settings = {**dict(urllib.parse.parse_qsl(query)), **facts["login"]}
    stores = importlib.import_module("obstore.store")
    return stores.from_url(url, client_options={"allow_http": True}, **settings)


def _serve(facts: Any) -> None:
    runtime_bundle = os.path.abspath("kit")
    zipfile.ZipFile(io.BytesIO(_bucket(facts).get(facts["kit"]).bytes())).extractall(runtime_bundle)
    sys.path.insert(0, runtime_bundle)
    worker = importlib.import_module("farside.backends.cloud.node.worker")
    Path(PID).write_text(str(os.getpid()))
    worker.serve_rented(facts, os.path.abspath("uv"))


def _report(facts: Any) -> None:
    said = Path("log").read_text(errors="replace")[-4000:]
    with contextlib.suppress(Exception):
        heartbeat = json.dumps({"ended": "failed", "detail": said}).encode()
        _bucket(facts).put(f"machines/{facts['name']}.json", heartbeat)
        return
    print(said, FAILED, sep="\n", flush=True)
    time.sleep(_FOR_THE_CONSOLE)


if __name__ == "__main__":
    told = json.loads(Path("facts.json").read_text())
    if sys.argv[1] == "serve":
        _serve(told)
    else:
        if sys.argv[2] != "0":
            _report(told)
        importlib.import_module("metadata").KINDS[told["cloud"]](told["machine"]).end()
