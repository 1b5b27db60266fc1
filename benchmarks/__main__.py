"""Takes every measurement, in namespaces with loopback only, and writes the docs' table.

With words as arguments, it takes only the measurements whose names have one, and prints them.
"""

import ast
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import work
from benchmarks.launchers import LAUNCHERS
from benchmarks.measure import median_time
from benchmarks.report import mebibytes, ratio, rewrite, seconds, table

ROOT = Path(__file__).parent.parent
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


def isolate():
    """Become the first process of new namespaces: all others there are ours, and end with us."""
    if os.getpid() != 1:
        user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        os.environ.pop(name, None)
    os.environ.update(QUIET, PYTHONPATH=str(ROOT))


@contextlib.contextmanager
def started(*arguments):
    """A Python in a new folder, with nothing running before it or after it."""
    folder = tempfile.mkdtemp(prefix="fb")
    shutil.copytree(ROOT / "benchmarks", f"{folder}/project/benchmarks")
    Path(folder, "project/pyproject.toml").touch()
    state = {"TMPDIR": folder, "FARSIDE_HOME": f"{folder}/home", "PYTHONPATH": f"{folder}/project"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    began = time.time()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=f"{folder}/project", env={**os.environ, **state}, **pipes
    )
    process.began = began
    try:
        yield process
    finally:
        while others := [other for other in psutil.process_iter() if other.pid != 1]:
            for other in others:
                with contextlib.suppress(psutil.NoSuchProcess):
                    other.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
        shutil.rmtree(folder)


def figures(module, *arguments):
    with started("-m", f"benchmarks.{module}", *map(str, arguments)) as process:
        line = next(line for line in process.stdout if line.startswith(b"figures"))
        return {**ast.literal_eval(line.decode().partition(" ")[2]), "began": process.began}


def first_result(launcher):
    run = figures("measure", launcher, "first_result")
    return [run["ended"] - run["began"]]


def timed(measurement):
    return lambda launcher: [figures("measure", launcher, measurement)["seconds"]]


def large_array(launcher):
    run = figures("measure", launcher, "large_array")
    return [run[key] for key in ("seconds", "again", "changed", "peak")]


def _lines_from(*arguments):
    """Seconds until the last output arrives, and how many lines had not after 20 seconds."""
    with started(*arguments) as process:
        began = float(next(line for line in process.stdout if b"began" in line).split()[-1])
        text, last = bytearray(), f"line {work.LINES - 1}\n".encode()
        stop = subprocess.Popen(["sh", "-c", f"sleep 20; kill {process.pid}"])
        while last not in text[-4096:] and (data := process.stdout.read1(2**16)):
            text += data
            arrived = time.time()
        stop.kill()
        return arrived - began, work.LINES - len(set(re.findall(rb"line (\d+)\n", text)))


def printed_lines(launcher, measurement="printed_lines"):
    arguments = ["-m", "benchmarks.measure", launcher, measurement]
    if launcher is None:
        program = "import time; from benchmarks import work; print('began', time.time())"
        arguments = ["-u", "-c", f"{program}; work.chatter(1)"]
    runs = [_lines_from(*arguments) for _ in range(3)]
    return [statistics.median(seconds for seconds, _ in runs), max(lost for _, lost in runs)]


def idle(launcher):
    with started("-m", "benchmarks.measure", launcher, "idle") as process:
        next(line for line in process.stdout if line.startswith(b"ready"))
        others = [p for p in psutil.process_iter() if p.pid not in (1, process.pid)]
        live = [p for p in others if p.status() != psutil.STATUS_ZOMBIE]
        agents = [p.memory_info().rss for p in live if "agent.boot" in " ".join(p.cmdline())]
        return [sum(p.memory_full_info().pss for p in live), *agents]


# For each measurement: how to take it, the method that it needs, and its rows.
MEASUREMENTS = {
    "first": (first_result, "__init__", [("script start to first result", seconds)]),
    "one": (timed("one_more"), "fresh", [("one more job, fresh process", seconds)]),
    "sklearn": (timed("one_more_sklearn"), "fresh", [("the same, with scikit-learn", seconds)]),
    "jobs": (timed("thousand_jobs"), "many_fresh", [("1,000 jobs, for each", seconds)]),
    "calls": (timed("thousand_calls"), "chunked", [("1,000 calls in shared processes", seconds)]),
    "sweep": (timed("short_trials"), "searched", [("a sweep of 200 short trials", seconds)]),
    "array": (
        large_array,
        "shared",
        [
            ("256 MiB array in and out, first time", seconds),
            ("the same, repeated", seconds),
            ("the same, with new contents each time", seconds),
            ("the caller's peak, first time", mebibytes),
        ],
    ),
    "lines": (printed_lines, "shown", [("200,000 printed lines", seconds), ("lines lost", str)]),
    "idle": (idle, "__init__", [("idle, all helper processes", mebibytes)]),
}
ROUNDS = {"first": 7, "array": 3}


def in_turns(take, launchers, rounds):
    """Each launcher's medians. The machine's speed drifts, so none has its rounds together."""
    runs = [{each: take(each) for each in launchers} for _ in range(rounds)]
    return {
        each: [statistics.median(figure) for figure in zip(*(run[each] for run in runs))]
        for each in launchers
    }


def beside_peers(names):
    rows, results = [], {}
    for name in names:
        take, method, labels = MEASUREMENTS[name]
        able = [each for each, kind in LAUNCHERS.items() if hasattr(kind, method)]
        found = in_turns(take, able, ROUNDS.get(name, 1))
        results[name] = found["farside"]
        for n, (label, show) in enumerate(labels):
            peers = [v[n] for each, v in found.items() if each not in ("farside", "forkserver")]
            ours, best = found["farside"][n], min(filter(None, peers), default=0)
            cells = [show(found[each][n]) if each in found else "" for each in LAUNCHERS]
            rows.append([label, *cells, ratio(best / ours) if best and ours else ""])
            print(*rows[-1], sep=" | ", flush=True)
    return table(["work", *LAUNCHERS, "best peer ÷ farside"], rows), results


def beside_baselines(results, wanted):
    def run(*words):
        return median_time(lambda: subprocess.run(words, capture_output=True, check=True), 41)

    rows = []

    def row(label, ours, base, baseline, show=seconds):
        rows.append([label, show(ours), f"{baseline}: {show(base)}", f"{ours / base:.2f}"])
        print(*rows[-1], sep=" | ", flush=True)

    if "lines" in results:
        row("200,000 printed lines", results["lines"][0], printed_lines(None)[0], "`python -u`")
    if wanted("masking"):
        masked = printed_lines("farside", "masked_lines")[0]
        row("the same, with two secrets to mask", masked, printed_lines(None)[0], "`python -u`")
    if wanted("start"):
        bare, command = run(sys.executable, "-c", "pass"), Path(sys.executable).with_name("farside")
        row(
            "`import farside`",
            run(sys.executable, "-c", "import farside"),
            bare,
            "`python -c pass`",
        )
        row("`farside --help`", run(command, "--help"), bare, "`python -c pass`")
        times = figures("start")
        row("`farside run true`", times["run"], times["python"], "`python -c pass`")
        row("the same, with a flag", times["run with a flag"], times["python"], "`python -c pass`")
    if wanted("scripts"):
        for library, times in figures("scripts")["by library"].items():
            label = f"`farside run` of a script with {library}, again"
            row(label, times["farside"], times["plain"], "`python script.py`")
    if wanted("cache"):
        cached = figures("cached")
        shapes = {"apart": "100 cached steps", "chain": "a chain of 100 cached steps"}
        for shape, label in shapes.items():
            times = cached[shape]
            row(f"a script of {label}", times["farside"], times["executorlib"], "executorlib")
    if wanted("chain"):
        times = figures("scale", "chain", 100)
        row("a chain of 100 steps, for each", times["step"], times["job"], "one more job")
    if wanted("shared"):
        disk = figures("measure", "farside", "shared_array")
        row("disk, for a 10 MiB array given to 40 calls", disk[40], disk[4], "4 calls", mebibytes)
    if wanted("past"):
        few, many = (figures("scale", "past", count) for count in (100, 100_000))
        row("a job, after 100,000 others", many["submit"], few["submit"], "after 100")
        row("`farside ls`, after 100,000 jobs", many["ls"], few["ls"], "after 100")
    if wanted("page"):
        few, many = (figures("scale", "page", count)["open"] for count in (100, 10_000))
        row("the dashboard opens, with 10,000 jobs", many, few, "with 100")
    if wanted("queue"):
        few, many = (figures("scale", "queue", count)["each"] for count in (1000, 10_000))
        row("10,000 queued jobs, for each", many, few, "1,000")
    return table(["work", "farside", "baseline", "ratio"], rows)


def main():
    isolate()

    def wanted(name):
        return not sys.argv[1:] or name in sys.argv[1:]

    peers, results = beside_peers(filter(wanted, MEASUREMENTS))
    baselines = beside_baselines(results, wanted)
    if sys.argv[1:]:
        return
    agent = (
        f"Of farside's idle memory, the agent's resident size is {mebibytes(results['idle'][1])}."
    )
    packages = ("ray", "dask", "submitit", "torchx", "executorlib", "scikit-learn")
    rewrite("measured", packages, peers, agent, baselines)


main()
