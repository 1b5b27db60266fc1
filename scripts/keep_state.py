"""Runs jobs of every kind, and keeps their state folder for later releases to open.

Usage: python -m scripts.keep_state [NAME], with the `test` extra, while the testbed is up. It
replaces tests/states/NAME, where NAME is by default the version. See docs/internals/testing.md.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import boto3
import pytest

import farside
from farside.state.cache_index import SUBMITTER_WRITES

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from far import Servers, whole_cluster  # noqa: E402
from kept import HOST, NOWHERE, PROJECT, PYTHON, STATES, seen  # noqa: E402
from kube import Namespace  # noqa: E402
from renting import Account  # noqa: E402
from support import logged, shut_down, wait_for, write  # noqa: E402

SECRET = "not-for-the-record"
CONFIG = """\
[targets.local]
cpus = 2
grace = "1s"

[targets.small]
url = "local"
defaults = { cpus = 1, memory = "256M", timeout = "10m" }
"""
JOB_FILE = """\
name: command
on: small
command: echo "$GREETING"; echo warning >&2; echo 1 > score.txt
env: {GREETING: hello}
labels: {team: vision}
outputs: [score.txt]
"""
WORK = """\
import os
from pathlib import Path

import farside


def train(rate):
    job = farside.context()
    print("training at", rate)
    farside.report(step=1, loss=rate)
    (job.output_dir / "model.txt").write_text("weights")
    return {"loss": rate, "shape": (2, 3), "raw": b"\\xff"}


def invert(number):
    return 1 / number


def resume():
    job = farside.context()
    print("attempt", job.attempt)
    farside.report(attempt=job.attempt)
    if not (saved := job.checkpoint_dir / "step").exists():
        saved.write_text("7")
        os._exit(1)
    return int(saved.read_text())


def prepare():
    path = Path("data.txt")
    path.write_text("rows")
    return path


def read(path):
    return path.read_text()


def count(table, number):
    return len(table) + number


def rank():
    print("rank", farside.context().rank)
    return farside.context().rank
"""


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def ends(job, headline="succeeded"):
    assert (status := job.wait()).headline == headline, f"{job}: {status.message}"
    return job


def run_here(work):
    from farside.config.job_file import read_job_file

    def submit(function, name, *arguments, **options):
        return farside.task(function, name=name, **options).submit(*arguments)

    ends(submit(work.train, "function", 0.5, cpus="1..2", secrets=["TOKEN"]))
    ends(submit(work.invert, "exception", 0), "failed (exception)")
    ends(submit(work.resume, "retried", retries=1, retry_on="exit"))
    ends(submit(work.rank, "ranks", processes=2))
    command, options = read_job_file("job.yaml")
    first = ends(farside.command(command, **options).submit())
    inputs = {"score": f"job:{first.id}/score.txt"}
    ends(farside.command('cat "$FARSIDE_INPUT_SCORE"', name="input", inputs=inputs).submit())
    ends(farside.command("exit 3", name="exit").submit(), "failed (exit)")
    ends(farside.command("sleep 600", name="timeout", timeout=1).submit(), "failed (timeout)")
    running = farside.command("echo up; sleep 600", name="cancelled").submit()
    waiting = farside.command(["true"], name="never-started", after=running).submit()
    logged(running, "up")
    running.cancel()
    ends(running, "cancelled")
    ends(waiting, "cancelled")
    farside.task(work.invert, name="map").map([1, 2, 0], chunksize=2, return_exceptions=True).wait()
    ends(farside.sweep(work.train, {"rate": [0.1, 0.2]}, minimize="loss", name="sweep").job)
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"json://127.0.0.1:{server.server_port}/{SECRET}"
        told = ends(farside.command(["true"], name="notified", notify=url).submit())
        wait_for(lambda: seen(told)["show"]["notifications"][0]["state"] == "delivered")


def run_composed(work):
    """Run cached steps, calls that share a large argument, and a grid."""
    prepared = farside.task(work.prepare, name="step", cache=True).submit()
    ends(farside.task(work.read, name="next-step", cache=True).submit(prepared))
    large = bytes(300_000)
    farside.task(work.count, name="shared").map([large, large], [1, 2]).wait()
    farside.sweep(work.invert, {"number": [1, 2]}, name="grid").wait()


def run_elsewhere(work, home, stack):
    def testbed(name):
        return os.environ[f"TESTBED_{name}"]

    def run(name, on):
        ends(farside.task(work.train, name=name, on=on, packages=[]).submit(0.25))

    servers = stack.enter_context(contextlib.closing(Servers(home, testbed)))
    kube = stack.enter_context(contextlib.closing(Namespace(home, testbed)))
    run("docker", "docker")
    run("ssh", servers.target("server", "ssh://host-a"))
    run("kubernetes", kube.target("pods", kubeconfig=str(kube.kubeconfig)))
    with whole_cluster():
        run("slurm", servers.target("cluster", "slurm://login", home=f"{home.parent}/cluster"))
    (bucket := boto3.resource("s3").Bucket(f"jobs-{os.urandom(4).hex()}")).create()
    variables = stack.enter_context(pytest.MonkeyPatch.context())
    variables.setenv("PIP_INDEX_URL", testbed("INDEX"))
    for cloud in ("ec2", "gce"):
        stack.enter_context(Account(cloud, home, f"s3://{bucket.name}", testbed("IP"), variables))
        run(cloud, cloud)
    return servers


def leave_unfinished(work):
    """The folder is copied while these are under way, as a power cut would leave it."""
    few = {"PATH": os.defpath, "FARSIDE_HOME": os.environ["FARSIDE_HOME"]}  # A ticket has them.
    with patch.dict(os.environ, few, clear=True):
        running = farside.command("echo up; sleep 600", name="interrupted", cpus=2).submit()
        logged(running, "up")
        return [farside.task(work.train, name="waiting").submit(0.125).id, running.id]


def scrubbed(path, neutral):
    """A file's bytes, with nothing of this machine. `neutral` has a path for each of its own."""
    data = path.read_bytes()
    is_document = path.suffix in (".toml", ".json", ".jsonl") or path.parent.name == "queue"
    is_list_of_paths = path.name in ("writes", "opens", "cache-opens")
    is_text = is_document or is_list_of_paths
    for real in sorted(neutral, key=len, reverse=True):
        # Frames and pickles hold lengths, so there a path is filled up with slashes.
        other = neutral[real] if is_text else neutral[real].rjust(len(real), "/")
        assert is_text or len(other) == len(real) or real.encode() not in data, f"{real} is short"
        data = data.replace(real.encode(), other.encode())
    if is_text:
        data = data.replace(f'"{socket.gethostname()}"'.encode(), f'"{HOST}"'.encode())
        data = re.sub(rb'/sys/fs/cgroup/[^"]*/', b"/cgroup/", data)
        served = re.escape(os.environ["TESTBED_IP"]) + r":\d+|(?<=//)[\w.-]+(?=/simple)"
        data = re.sub(served.encode(), NOWHERE.encode(), data)
    for private in (SECRET, os.environ["TESTBED_IP"], f"{Path.home()}/", "/tmp/"):
        assert private.encode() not in data, f"{path} has {private}"
    return data


def keep(home, project, dest, neutral):
    """Copy the state folder, less what farside can make again."""
    wanted = (
        "*.toml",
        "*.yaml",
        "*.json",
        "index.jsonl",
        "groups/*",
        "cache.salt",
        "cache/*/*",
        "blobs/" + "?" * 64,
        "jobs/**/*",
        "hosts/*/queue/*",
    )
    found = (path for pattern in wanted for path in home.glob(pattern) if path.is_file())
    # The log of a submitter's writes would name this script's temporary files. No result needs it.
    files = {path: scrubbed(path, neutral) for path in found if path.name != SUBMITTER_WRITES}
    assert all(files[path] == path.read_bytes() for path in files if path.parent.name == "blobs")
    shutil.rmtree(dest, ignore_errors=True)
    for path, data in files.items():
        # A job's own directory has each file under its full path.
        copy = dest / str(path.relative_to(home)).replace(str(project), PROJECT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    (dest / "hosts" / socket.gethostname()).rename(dest / "hosts" / HOST)


def main(name=farside.__version__):
    if "TESTBED_IP" not in os.environ:
        inside = [ROOT / "testbed/testbed", "exec", "--", sys.executable]
        os.execv(inside[0], [*inside, "-m", __spec__.name, name])
    for variable in [each for each in os.environ if each.startswith(("FARSIDE_", "PIP_", "UV_"))]:
        del os.environ[variable]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farside-")))
        home, project = scratch / "state", scratch / "project"
        stack.callback(shut_down, home)
        os.environ.update(FARSIDE_HOME=str(home), FARSIDE_CLAIMS=f"{scratch}/claims", TOKEN=SECRET)
        os.environ["PIP_CONFIG_FILE"] = os.devnull
        write(home / "config.toml", CONFIG)
        for file, text in {"pyproject.toml": "", "work.py": WORK, "job.yaml": JOB_FILE}.items():
            write(project / file, text)
        shutil.copy(project / "job.yaml", home)
        os.chdir(project)
        ours = str(ROOT), str(ROOT / "tests")  # Or their modules might travel.
        sys.path[:] = [str(project), *(path for path in sys.path if path not in ours)]
        work = import_module("work")
        run_here(work)
        run_composed(work)
        servers = run_elsewhere(work, home, stack)
        groups = {path.stem: farside.group(path.stem) for path in home.glob("groups/*.json")}
        expected = {
            "jobs": {job.id: seen(job) for job in farside.jobs()},
            "groups": {id: repr(list(group)) for id, group in groups.items()},
            "unfinished": leave_unfinished(work),
        }
        write(home / "expected.json", json.dumps(expected, indent=1) + "\n")
        neutral = {
            str(project): PROJECT,
            str(scratch): "/home/ada",
            str(servers.folder): "/srv/ada",
            str(servers.homes): "/home",
            "/tmp/farside-claims": "/claims",  # A rented machine's.
            os.environ["TESTBED_DIR"]: "/srv",
            sys.executable: PYTHON,
            sys.prefix: "/env",
            sys.base_prefix: "/usr",
            str(Path(farside.__file__).parent.parent): "/src",
            str(ROOT): "/src",
        }
        keep(home, project, STATES / name, neutral)
    print(f"kept {len(expected['jobs'])} jobs in {(STATES / name).relative_to(ROOT)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
