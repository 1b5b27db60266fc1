"""What the tests share: waiting on conditions, gates that hold jobs, and a user at a shell."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

MIB = 2**20
ROOT = Path(__file__).parent.parent

# Some machines choose OpenBLAS's kernel by these variables, and that changes a sum's last bits.
# The testbed's targets have this machine's processor, so their jobs need the same choice.
BLAS_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}


def wait_for(condition, seconds=60):
    """The first true value of `condition()`. Jobs import this file, so it needs no pytest."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.01)
    return value


def shared_data():
    """The folder of public data that lies beside the checkout; the test is skipped without it."""
    import pytest

    folder = Path(os.environ.get("TEST_DATA", ROOT.parent / "shared/data"))
    return folder if folder.is_dir() else pytest.skip(f"needs {folder}")


def reaches(job, state):
    wait_for(lambda: job.status().state == state)
    return job


def logged(job, text):
    """The first whole line of a job's log that has `text`, once there is one."""
    return next(line for line in job.logs(follow=True) if text in line)


def alive(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


class Gate:
    """A job that calls it stays running until the test opens it."""

    def __init__(self, name="gate"):
        self.path = Path(name).absolute()

    def __call__(self, value=None):
        print("at the gate")
        wait_for(self.path.exists, seconds=100)
        return value

    def open(self):
        self.path.touch()


class _Process(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # A failed test must not wait for a process that is waiting for it.
            self.kill()
        super().__exit__(kind, *rest)


class User:
    """Runs scripts and the `farside` command in new processes."""

    def __init__(self, python=sys.executable, **popen):
        self.python = python
        self.popen = popen

    def start(self, *args, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return _Process(
            [self.python, *map(os.fspath, args)], **{**pipes, "text": True, **self.popen, **options}
        )

    def run(self, *args, status=0, **options):
        with self.start(*args, **options) as process:
            out, err = process.communicate(timeout=240)
        assert status in (None, process.returncode), f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def farside(self, *args, **options):
        return self.run("-m", "farside", *args, **options)

    def json(self, command, *args):
        return json.loads(self.farside(command, "--json", *args).stdout)

    def script(self, text, **options):
        return self.run(write("main.py", text), **options)


def agent_pid():
    from farside.client.targets import current_home
    from farside.node.agent.agent_client import ask

    return ask(current_home(), "start")["pid"]


def runner_pid(job):
    folder = Path(os.environ["FARSIDE_HOME"], "jobs", job.id)
    events = folder / f"attempt-{job.status().attempt}" / "runner.jsonl"
    return json.loads(events.read_text().splitlines()[0])["runner"]


def processes_of(*homes):
    """The agents, interpreters, runners and jobs that serve some state folders."""
    import psutil

    paths = set(map(str, homes))
    prefixes = tuple(f"{path}/" for path in paths)
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if paths.intersection(process.info["cmdline"] or ())
        or (process.info["environ"] or {}).get("FARSIDE_ATTEMPT_DIR", "").startswith(prefixes)
    ]


def processes_running(text, home):
    """Those of a state folder's processes whose command had this text when they were listed."""
    return [each for each in processes_of(home) if text in str(each.info["cmdline"])]


def containers(engine="docker", stopped=True):
    """Those of the current state folder's jobs."""
    words = [engine, "ps", f"--all={stopped}", "--format={{.Names}}"]
    listed = subprocess.check_output(words, text=True)
    jobs = os.listdir(Path(os.environ["FARSIDE_HOME"], "jobs"))
    return [name for name in listed.split() if any(job in name for job in jobs)]


def free_port():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(port, uid=None):
    """The page at a local port as some user gets it, or None if there is no answer."""
    request = "exec 3<>/dev/tcp/127.0.0.1/$0; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    command = ["bash", "-c", request, str(port)]
    done = subprocess.run(command, user=uid, cwd="/", capture_output=True, timeout=60)
    return done.stdout.partition(b"\r\n\r\n")[2].decode(errors="replace") or None


def git(*words, cwd="."):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *words], cwd=cwd, text=True)


def wheel(folder, name, version="1.0", requires=(), code=""):
    """Write a wheel of one module, which has the package's name and knows its VERSION."""
    import zipfile

    stem, info = f"{name}-{version}", f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := Path(folder, f"{stem}-py3-none-any.whl"), "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path.absolute()


def shut_down(home):
    """Remove a state folder, whereupon all that serves it must leave."""
    import farside
    from farside.client.waiting import cancel_all

    with contextlib.suppress(farside.Error):
        live = [job for state in ("queued", "starting", "running") for job in farside.jobs(state)]
        cancel_all([job._handle for job in live])
    shutil.rmtree(home, ignore_errors=True)


def fake_tool(name, program):
    """Put a Python program on the PATH. GPUs are the one thing that the tests fake."""
    path = write(Path(os.environ["PATH"].split(os.pathsep)[0], name), program)
    path.write_text(f"#!{sys.executable} -S\nimport sys\n{path.read_text()}")
    path.chmod(0o755)


def fake_nvidia(*models):
    """An nvidia-smi for a machine with idle cards of these models. Returns the cards' UUIDs."""
    import cards

    return cards.install(cards.Host(tuple(cards.Card(model) for model in models)))


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)


def kill_watcher(home):
    import psutil

    for process in processes_running("client.watcher", home):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            process.wait()


def add_target(home, name, **settings):
    lines = "".join(f"{key} = {_toml(value)}\n" for key, value in settings.items())
    with open(home / "config.toml", "a") as config:
        config.write(f"[targets.{name}]\n{lines}")
    return name


def stored_bytes(folder):
    """The bytes in the files below a folder. One with several links counts once."""
    files = [path.lstat() for path in Path(folder).rglob("*") if not path.is_dir()]
    return sum({file.st_ino: file.st_size for file in files}.values())
