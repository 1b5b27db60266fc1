"""Measures the targets beyond `local` on the testbed, each beside the bare tool that it drives.

Every function yields rows of (work, ours, baseline's name, baseline).
"""

import contextlib
import functools
import http.server
import itertools
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import unittest.mock
from pathlib import Path

import psutil

import farside
from benchmarks.report import mebibytes, microseconds, rewrite, seconds, table

GIB = 2**30
WARM_UP_ROUNDS = 2


def side_by_side(*calls, rounds=15):
    """The median time of each, taken in turns after two to warm up."""
    times = [[] for _ in calls]
    for _ in range(rounds + WARM_UP_ROUNDS):
        for call, taken in zip(calls, times):
            began = time.perf_counter()
            call()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[WARM_UP_ROUNDS:]) for taken in times]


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


def snapshot():
    from farside.client.targets import current_home
    from farside.model.record import Destination
    from farside.model.spec import JobSpec
    from farside.pack.project_bundle import ProjectBundle
    from farside.pack.snapshot import CodeReferences

    for number in range(10_000):
        path = Path(f"part{number // 1000}/folder{number // 50}/file{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n" * 50)
    for words in ("init", "add .", "-c user.name=b -c user.email=b@example.org commit -m all"):
        runs("git", *words.split())()
    arguments = (
        current_home(),
        os.getcwd(),
        CodeReferences([], [], set(), {}),
        JobSpec(),
        Destination(True),
    )
    base, ours = side_by_side(
        runs("git", "status"), lambda: ProjectBundle(*arguments).code(), rounds=41
    )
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


def _edit_and_rerun(**options):
    Path("pyproject.toml").touch()
    task, edits = farside.task(lambda: __import__("model").EDIT, **options), itertools.count()
    sys.path.insert(0, os.getcwd())

    def rerun():
        Path("model.py").write_text(f"EDIT = {(edit := next(edits))}")
        assert task.run() == edit

    return rerun


def ssh():
    config, home = os.environ["TESTBED_SSH_CONFIG"], Path(os.environ["FARSIDE_HOME"])
    home.mkdir()
    (home / "config.toml").write_text(f"[targets.a]\nurl='ssh://host-a'\nssh_config='{config}'")
    shared = "-F", config, "-oControlMaster=auto", f"-oControlPath={home}/c", "-oControlPersist=5"
    bare = runs("ssh", *shared, "host-a", "python3 -c pass")
    base, ours = side_by_side(bare, _edit_and_rerun(on="a"), rounds=41)
    yield "edit and rerun on a server", ours, "`ssh HOST python3 -c pass`", base


WRITE_SMALL_FILES = """
import os, sys
os.mkdir("small")
for number in range(int(sys.argv[1])):
    with open(f"small/{number}.bin", "wb") as file:
        file.write(os.urandom(2048))
"""


@contextlib.contextmanager
def _scratch_server():
    """Set up the target `server` in a new folder on host-a, which is removed afterwards.

    Yields an `ssh HOST` command that shares farside's connection, and the folder.
    """
    home = Path(os.environ["FARSIDE_HOME"])
    home.mkdir()
    config = home / "ssh_config"
    config.write_text(
        "ControlMaster auto\n"
        f"ControlPath {home}/connection\n"
        "ControlPersist 10m\n"
        f"Include {os.environ['TESTBED_SSH_CONFIG']}\n"
    )
    ssh_command = ["ssh", "-F", str(config), "host-a"]
    folder = f"benchmark-{os.urandom(4).hex()}"
    (home / "config.toml").write_text(
        f"[targets.server]\nurl='ssh://host-a'\nssh_config='{config}'\nhome='~/{folder}/home'\n"
    )
    runs(*ssh_command, f"mkdir {folder}")()
    try:
        yield ssh_command, folder
    finally:
        runs(*ssh_command, f"rm -rf {folder}")()
        runs(*ssh_command, "-O", "exit")()


def _count_small_files(folder):
    return sum(1 for _ in Path(folder).rglob("*.bin"))


class _Downloads:
    """Makes a new folder for each download, so that none can skip files that it already has."""

    def __init__(self, count):
        self._count = count
        self._folders = []

    def new_folder(self):
        folder = tempfile.mkdtemp(dir=Path.cwd().parent)  # Outside the project, which jobs copy.
        self._folders.append(folder)
        return folder

    def check(self):
        """Check that every download brought every file."""
        for folder in self._folders:
            assert _count_small_files(folder) == self._count, folder


def _prepare_gets(count, rounds, downloads):
    """Run a job with `count` small outputs for each round, and return a call that gets the next.

    Each job is fetched only once, since a second `get` could be served from the state folder.
    """
    words = ["python3", "-c", WRITE_SMALL_FILES, str(count)]
    command = farside.command(words, on="server", outputs="small", packages=[])
    jobs = []
    for _ in range(rounds + WARM_UP_ROUNDS):
        job = command.submit()
        assert job.wait().state == "succeeded", job.status()
        jobs.append(job)
    assert _count_small_files(os.environ["FARSIDE_HOME"]) == 0, "the outputs are already here"

    def get_next():
        runs(sys.executable, "-m", "farside", "get", jobs.pop().id, downloads.new_folder())()

    return get_next


def get():
    """Compare `farside get` of 2,000 small files with tar, which reads its own copy of them."""
    count, rounds = 2000, 7
    downloads = _Downloads(count)
    with _scratch_server() as (ssh_command, folder):
        write_files = shlex.join(["python3", "-c", WRITE_SMALL_FILES, str(count)])
        runs(*ssh_command, f"cd {folder} && {write_files}")()
        send = shlex.join([*ssh_command, f"tar c -C {folder} small"])
        # The login's rc file prints one line ahead of the archive.
        pipeline = f'{send} | {{ read -r greeting; tar x -C "$0"; }}'

        def tar():
            runs("bash", "-o", "pipefail", "-c", pipeline, downloads.new_folder())()

        base, ours = side_by_side(tar, _prepare_gets(count, rounds, downloads), rounds=rounds)
    downloads.check()
    yield "`farside get` of 2,000 small files from a server", ours, "`ssh HOST tar`", base


def get_many():
    """Compare the time for each file in a `farside get` of 20,000 small files and of 2,000."""
    few, many, rounds = 2000, 20_000, 3
    few_downloads = _Downloads(few)
    many_downloads = _Downloads(many)
    with _scratch_server():
        get_few_files = _prepare_gets(few, rounds, few_downloads)
        get_many_files = _prepare_gets(many, rounds, many_downloads)
        base, ours = side_by_side(get_few_files, get_many_files, rounds=rounds)
    few_downloads.check()
    many_downloads.check()
    yield "`farside get` of 20,000 small files, for each", ours / many, "2,000", base / few


def slurm():
    import submitit

    peer = submitit.SlurmExecutor(folder=f"{os.environ['FARSIDE_HOME']}-submitit")
    peer.update_parameters(time=5, mem="500M")
    cold = farside.task(abs, on="slurm", memory="500M")
    theirs = lambda: peer.submit(abs, -1).result()  # noqa: E731
    base, ours = side_by_side(theirs, lambda: cold.run(-1), rounds=9)
    yield "a job on Slurm", ours, "submitit", base
    (ours,) = side_by_side(_edit_and_rerun(on="slurm", memory="500M", keep_warm=3))
    yield "edit and rerun in a warm allocation", ours, "submitit", base


def array():
    """Ours counts the commands; the baseline is the number of calls."""
    log = Path("sbatch.log").resolve()
    Path("sbatch").write_text(f'#!/bin/sh\necho >>{log}\nexec {shutil.which("sbatch")} "$@"')
    Path("sbatch").chmod(0o755)
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    group = farside.task(abs, on="slurm", memory="200M").map(range(1000))
    assert list(group) == list(range(1000))
    yield "`sbatch` commands for a `map`", len(log.read_text()), "jobs", 1000


def _quiet_cluster():
    runs(os.environ["TESTBED_KUBECTL"], "delete", "jobs", "--all", "--cascade=foreground")()


def kubernetes():
    import kubernetes as library

    from farside.model.record import DEFAULT_IMAGE

    library.config.load_kube_config()
    batch = library.client.BatchV1Api()
    container = {"name": "bare", "image": DEFAULT_IMAGE, "command": ["python", "-c", "pass"]}
    spec = {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}

    def bare():
        body = {"metadata": {"generateName": "bare-"}, "spec": spec}
        own = f"metadata.name={batch.create_namespaced_job('default', body).metadata.name}"
        for event in library.watch.Watch().stream(
            batch.list_namespaced_job, "default", field_selector=own
        ):
            if event["object"].status.completion_time:
                return

    small = {"on": "k8s", "cpus": "0.5..1", "memory": "500M"}
    cold = farside.task(abs, **small)
    words = "-m farside run --on=k8s --cpus=0.5..1 --memory=500M python -c pass"
    calls = bare, lambda: cold.submit(-1).result(), runs(sys.executable, *words.split())
    base, *ours = side_by_side(*calls, rounds=9)
    ours += side_by_side(_edit_and_rerun(**small, keep_warm=5))
    works = "a job on Kubernetes", "`farside run` on Kubernetes", "edit and rerun in a warm pod"
    yield from ((work, taken, "a bare Job", base) for work, taken in zip(works, ours))
    _quiet_cluster()


def watches():
    """Ours is how many more watches on pods the API server counts open, at the most."""
    from farside.client import watcher

    def open_now():
        said = runs(os.environ["TESTBED_KUBECTL"], "get", "--raw", "/metrics")().stdout.decode()
        lines = re.findall(
            r'apiserver_longrunning_requests{.*"(?:pods|jobs)".*"WATCH".* (\d+)', said
        )
        return sum(map(int, lines))

    with unittest.mock.patch.object(watcher, "watch_jobs"):  # It is a second client.
        before, most = open_now(), 0
        group = farside.task(abs, on="k8s", cpus=1, memory="200M").map(range(200))
        for number, value in enumerate(group):
            assert value == number
            most = max(most, open_now() - before) if number % 10 == 0 else most
    yield "watches, to follow a `map` on Kubernetes", most, "jobs", 200
    _quiet_cluster()


def distributed():
    Path("rank.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1))\n"
        "dist.destroy_process_group()\n"
    )
    theirs = runs(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "rank.py")
    ours = runs(sys.executable, "-m", "farside", "run", "--processes=2", "rank.py")

    def all_reduce():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    function = farside.task(all_reduce, processes=2)
    base, *taken = side_by_side(theirs, ours, lambda: function.submit().result(), rounds=7)
    for kind, each in zip(("`farside run`", "a function"), taken):
        yield f"two PyTorch processes, by {kind}", each, "`torchrun`", base


MEASUREMENTS = {
    distributed: seconds,
    watches: str,
    kubernetes: seconds,
    docker: seconds,
    snapshot: seconds,
    large_input: mebibytes,
    ssh: seconds,
    get: seconds,
    get_many: microseconds,
    slurm: seconds,
    array: str,
}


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
                rows.append([work, show(ours), f"{name}: {show(base)}", f"{ours / base:.3g}"])
                print(*rows[-1], sep=" | ", flush=True)
            os.chdir("/")
    if not wanted:
        rewrite(
            "targets", ["submitit", "torch"], table(["work", "farside", "baseline", "ratio"], rows)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
