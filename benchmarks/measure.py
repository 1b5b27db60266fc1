"""Takes one measurement of one launcher, in a process of its own.

Usage: python -m benchmarks.measure LAUNCHER MEASUREMENT. The figures are the last line of stdout.
"""

import sys
import time

from benchmarks import work
from benchmarks.launchers import LAUNCHERS


def median_time(action, rounds, warm_up=2):
    times = []
    for _ in range(warm_up + rounds):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return sorted(times[warm_up:])[rounds // 2]


def expect(got, wanted):
    assert got == wanted, got


def first_result(launcher):
    call = getattr(launcher, "shared", None) or launcher.fresh
    expect(call(work.trivial, 1), 2)
    return {"ended": time.time()}


def one_more(launcher):
    return {"seconds": median_time(lambda: expect(launcher.fresh(work.trivial, 1), 2), 21)}


def one_more_sklearn(launcher):
    return {"seconds": median_time(lambda: expect(launcher.fresh(work.with_sklearn, 1), 2), 7)}


def one_more_large(launcher):
    """One more job, with an argument of 256 MiB."""
    import numpy

    array = numpy.ones(2**28 // 8)
    seconds = median_time(lambda: expect(launcher.fresh(work.length, array), array.size), 7, 2)
    return {"seconds": seconds}


def one_more_in_git(launcher):
    """One more job, from a clean repository of 200 modules and 200 other files."""
    import subprocess
    from pathlib import Path

    Path("lab").mkdir()
    for number in range(200):
        Path(f"lab/module_{number}.py").write_text(f"NUMBER = {number}\n")
        Path(f"lab/notes_{number}.txt").write_text(f"{number}\n")
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]
    for words in (["init", "-q"], ["add", "lab"], ["commit", "-qm", "Add a project"]):
        subprocess.run(["git", *identity, *words], check=True)
    return one_more(launcher)


def _thousand(method, rounds):
    items, answers = range(1000), list(range(1, 1001))
    method(work.trivial, items[:4])
    return median_time(lambda: expect(method(work.trivial, items), answers), rounds, warm_up=0)


def thousand_jobs(launcher):
    return {"seconds": _thousand(launcher.many_fresh, 1) / 1000}


def thousand_calls(launcher):
    return {"seconds": _thousand(launcher.chunked, 3)}


def short_trials(launcher):
    """Ray is already running when the clock starts; farside's agent is not."""
    items = list(range(200))
    began = time.perf_counter()
    best, returned = launcher.searched(work.trial, items)
    seconds = time.perf_counter() - began
    expect(best, 7)
    expect(len({each["pid"] for each in returned}), len(items))
    return {"seconds": seconds}


def large_array(launcher):
    """Random numbers, which are the same in the first five rounds and new in each of the rest."""
    import resource

    import numpy

    random = numpy.random.default_rng(0)
    array = random.random(2**28 // 8)

    def there_and_back(*, is_new):
        if is_new:
            random.random(out=array)
        wanted = array.sum()
        began = time.perf_counter()
        result = numpy.require(launcher.shared(work.echo, array), requirements="W")
        assert abs(result.sum() - wanted) < 1e-3  # Dask's copy is summed with other rounding.
        del result
        return time.perf_counter() - began

    def repeated(*, is_new):
        _, *times = (there_and_back(is_new=is_new) for _ in range(4))
        return sorted(times)[1]

    launcher.shared(work.echo, array[:10])
    first = there_and_back(is_new=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    again = repeated(is_new=False)
    return {"seconds": first, "peak": peak, "again": again, "changed": repeated(is_new=True)}


def _disk_used(folder):
    """The bytes that a folder takes up. A file with several links counts once."""
    from pathlib import Path

    found = [path.lstat() for path in Path(folder).rglob("*")]
    return sum({each.st_ino: each.st_blocks * 512 for each in found}.values())


def shared_array(launcher):
    """The disk that the state folder takes after 4 calls with one array, and after 40."""
    import os

    import numpy

    array = numpy.random.default_rng(0).random(10 * 2**20 // 8)
    used = {}
    for calls in range(1, 41):
        expect(launcher.fresh(work.length, array), array.size)
        if calls in (4, 40):
            used[calls] = _disk_used(os.environ["FARSIDE_HOME"])
    return used


def printed_lines(launcher):
    """The caller of this process times the arrival of the last line."""
    launcher.shown(work.trivial, 1)
    print("began", time.time(), flush=True)
    launcher.shown(work.chatter, 1)
    sys.stdin.read()
    return {}


def masked_lines(launcher):
    launcher.shown = launcher.shown_with_secrets
    return printed_lines(launcher)


def idle(launcher):
    """The caller of this process looks at what is running."""
    first_result(launcher)
    print("ready", flush=True)
    sys.stdin.read()
    return {}


if __name__ == "__main__":
    figures = globals()[sys.argv[2]](LAUNCHERS[sys.argv[1]]())
    print("\nfigures", figures, flush=True)
