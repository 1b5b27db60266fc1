"""How time and memory grow from a usual size to ten times that. Writes docs/reference/limits.md.

With names as arguments, it takes only those measurements, and prints them.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import farside
from benchmarks import work
from benchmarks.report import DOCS, LIMITS_DOC, mebibytes, rewrite, seconds, table
from farside.client.targets import named_targets
from farside.config.env_file import read_env_file
from farside.config.job_file import read_job_file
from farside.convert.detect import convert_file
from farside.pack.lockfiles import read_packages_option

MIB = 2**20


def _saved(path, head, line, count):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(head + "".join(line.replace("#", str(n)) for n in range(count)))
    return path


# Each of these prepares its work, and returns a function that does it and checks the outcome.


def job_file(count):
    path = _saved("job.yaml", "name: &n a\nenv:\n", "  A#: *n\n", count)
    return lambda: len(read_job_file(path)[1]["env"]) == count


def foreign_file(count):
    path = _saved("pod.yaml", "image: a\nenv:\n", "- {name: A#, value: b}\n", count)
    return lambda: convert_file(path).text().count(": b\n") == count


def config(count):
    def read():  # Saved each time, since an unchanged file is not read again.
        _saved(f"{os.environ['FARSIDE_HOME']}/config.toml", "", target, count)
        return f"t{count - 1}" in named_targets()

    target = '[targets.t#]\nurl = "local"\ndefaults = { memory = "2G" }\n'
    return read


def requirements(count):
    path = _saved("requirements.txt", "", "package#>=1.2\n", count)
    return lambda: len(read_packages_option((path,), ".").requirements) == count


def env_file(count):
    path = _saved(".env", "", 'A#="some text"\n', count)
    return lambda: len(read_env_file(path)) == count


def words(count):
    command = ["sh", "-c", f"test $# = {count}", "sh", *(f"data/{n}.png" for n in range(count))]
    return lambda: farside.command(command).submit().result() == 0


def argument(size):
    return lambda: farside.task(len).submit(b"x" * size * MIB).result() == size * MIB


def output(size):
    def run():
        job = farside.command(f"yes {'x' * 1023} | head -c {size * MIB}").submit()
        return sum(1 for _ in job.logs(follow=True)) == size * 1024

    return run


def endless_output(size):
    task = farside.command(f"yes | head -c {size * MIB}", max_log_size="1M")
    return lambda: task.submit().result() == 0


def metrics(count):
    def report():
        for step in range(count):
            farside.report(step=step, loss=0.5)

    def run():
        job = farside.task(report).submit()
        job.wait()
        return len(job.metrics()) == count

    return run


def queue(count):
    def run():
        blocker = farside.command(["sleep", "1000"], cpus=farside.context().cpus).submit()
        try:
            group = farside.task(work.trivial).map(range(count))
        finally:
            blocker.cancel()
        return sum(group) == count * (count + 1) // 2

    return run


MEASUREMENTS = {
    job_file: ("a job file of {:,} aliases", 500),
    foreign_file: ("converting a container with {:,} variables", 200),
    config: ("a `config.toml` of {:,} targets", 100),
    requirements: ("{:,} requirements", 1000),
    env_file: ("an env file of {:,} lines", 1000),
    words: ("running a command of {:,} words", 2000),
    argument: ("running a function with {} MiB of arguments", 20),
    output: ("printing and following {} MiB", 20),
    endless_output: ("printing {} MiB past the log's limit", 50),
    metrics: ("making and reading {:,} reports", 10_000),
    queue: ("queueing and running {:,} jobs", 200),
}


def _farsides():
    """The agent, interpreters and runners of this state folder."""
    home = os.environ["FARSIDE_HOME"]
    return [p for p in psutil.process_iter(["cmdline"]) if home in (p.info["cmdline"] or ())]


def _peak():
    total = 0
    for process in (psutil.Process(), *_farsides()):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += int(status.split("VmHWM:")[1].split()[0]) * 1024
    return total


def _measure(name, size):
    prepare, times = globals()[name], []
    assert prepare(10 if prepare is queue else 1)()
    before, action = _peak(), prepare(size)
    for _ in range(1 if prepare is queue else 3):
        began = time.perf_counter()
        assert action()
        times.append(time.perf_counter() - began)
    return min(times), max(MIB, _peak() - before)


def _apart(name, size):
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(project := f"{folder}/project")
        own = {"FARSIDE_HOME": f"{os.path.realpath(folder)}/home", "FARSIDE_ON": "local"}
        program = f"from benchmarks.growth import _measure; print(list(_measure({name!r}, {size})))"
        environment = {**os.environ, **own, "PYTHONPATH": str(DOCS.parent)}
        command = [sys.executable, "-c", program]
        return json.loads(subprocess.check_output(command, cwd=project, env=environment))


def main(*wanted):
    rows = []
    for measure, (title, size) in MEASUREMENTS.items():
        if not wanted or measure.__name__ in wanted:
            rows.append([title.format(size)])
            figures = zip(_apart(measure.__name__, size), _apart(measure.__name__, 10 * size))
            for show, (usual, tenfold) in zip((seconds, mebibytes), figures):
                rows[-1] += [show(usual), f"{tenfold / usual:.1f}"]
            print(*rows[-1], sep=" | ", flush=True)
    if not wanted:
        heading = ["usual work", "time", "ratio at ten times", "memory", "ratio at ten times"]
        rewrite("growth", ["ruamel.yaml"], table(heading, rows), doc=LIMITS_DOC)


if __name__ == "__main__":
    main(*sys.argv[1:])
