"""Measurements in Docker."""

import functools
import http.server
import os
import subprocess
import sys
import threading
import time

import psutil

import farside
from benchmarks.targets.timing import runs, side_by_side

GIB = 2**30


def docker():
    image = os.environ["TESTBED_IMAGE"]
    command = farside.command(["python", "-c", "pass"], on="docker", image=image)
    function = farside.task(lambda x: x + 1, on="docker", image=image)
    base, *ours = side_by_side(
        runs("docker", "run", "--label=benchmark", image, "python", "-c", "pass"),
        lambda: command.submit().result(),
        lambda: function.submit(1).result(),
        runs(
            sys.executable,
            "-m",
            "farside",
            "run",
            "--on=docker",
            f"--image={image}",
            "python",
            "-c",
            "pass",
        ),
    )
    runs("docker", "container", "prune", "--force", "--filter=label=benchmark")()
    for kind, taken in zip(("a command", "a function", "`farside run`"), ours):
        yield f"{kind} in a cached image", taken, "`docker run IMAGE python -c pass`", base


def large_input():
    """Ours is the peak of the resident sizes of all of farside's processes together."""
    with open("large", "wb") as file:
        file.truncate(2 * GIB)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    handler.func.log_message = lambda *_: None
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    words = ["run", "--on=docker", f"--inputs=data=http://127.0.0.1:{server.server_port}/large"]
    words += ["--outputs=copy", "cp", "data", "copy"]
    client, peak = subprocess.Popen([sys.executable, "-m", "farside", *words]), 0
    while client.poll() is None:
        peak = max(peak, _held(client.pid))
        time.sleep(0.02)
    assert client.returncode == 0 and os.path.getsize("copy") == 2 * GIB
    yield "memory, to fetch 2 GiB and bring it home", peak, "the file", 2 * GIB


def _held(client):
    held = 0
    for process in psutil.process_iter(["cmdline", "memory_info"]):
        if process.pid == client or os.environ["FARSIDE_HOME"] in (process.info["cmdline"] or ()):
            held += process.info["memory_info"].rss
    return held
