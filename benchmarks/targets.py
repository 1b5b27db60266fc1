"""Measures the targets beyond `local` on the testbed, each beside the bare tool that it drives.

Every function yields rows of (work, ours, baseline's name, baseline).
"""

import functools
import http.server
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import farside
from benchmarks.report import mebibytes, rewrite, seconds, table

GIB = 2**30


def side_by_side(*calls, rounds=15):
    """The median time of each, taken in turns after two to warm up."""
    times = [[] for _ in calls]
    for _ in range(rounds + 2):
        for call, taken in zip(calls, times):
            began = time.perf_counter()
            call()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[2:]) for taken in times]


def runs(*words):
    return lambda: subprocess.run(words, check=True, capture_output=True)


def docker():
    image = os.environ["TESTBED_IMAGE"]
    command = farside.command(["python", "-c", "pass"], on="docker", image=image)
    function = farside.task(lambda x: x + 1, on="docker", image=image)
    base, *ours = side_by_side(
        runs("docker", "run", "--label=benchmark", image, "python", "-c", "pass"),
        lambda: command.submit().result(),
        lambda: function.submit(1).result(),
    )
    runs("docker", "container", "prune", "--force", "--filter=label=benchmark")()
    for kind, taken in zip(("command", "function"), ours):
        yield f"a {kind} in a cached image", taken, "`docker run IMAGE python -c pass`", base


def snapshot():
    from farside.client.targets import current_home
    from farside.model.record import Destination
    from farside.model.spec import JobSpec
    from farside.pack.luggage import Luggage
    from farside.pack.snapshot import Leads

    for number in range(10_000):
        path = Path(f"part{number // 1000}/folder{number // 50}/file{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n" * 50)
    for words in ("init", "add .", "-c user.name=b -c user.email=b@example.org commit -m all"):
        runs("git", *words.split())()
    arguments = current_home(), os.getcwd(), Leads([], [], set(), {}), JobSpec(), Destination(True)
    base, ours = side_by_side(runs("git", "status"), lambda: Luggage(*arguments).code(), rounds=41)
    yield "snapshot of 10,000 unchanged files", ours, "`git status`", base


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


MEASUREMENTS = {docker: seconds, snapshot: seconds, large_input: mebibytes}


def main(*wanted):
    """With names, it takes only those measurements, and prints them."""
    rows = []
    for measure, show in MEASUREMENTS.items():
        if wanted and measure.__name__ not in wanted:
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FARSIDE_HOME"] = f"{folder}/home"
            os.mkdir(f"{folder}/project")
            os.chdir(f"{folder}/project")
            for work, ours, name, base in measure():
                rows.append([work, show(ours), f"{name}: {show(base)}", f"{ours / base:.2f}"])
                print(*rows[-1], sep=" | ", flush=True)
            os.chdir("/")
    if not wanted:
        rewrite("targets", (), table(["work", "farside", "baseline", "ratio"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
