"""A warm job cannot be told from a cold one: the same jobs run both ways."""

import functools
import importlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import processes_running, wait_for, write

import farside
from farside.node.agent.forkserver_pool import MOST_FORKSERVERS
from farside.node.function.fork_safety import FORK_SAFE


def both(function, **options):
    """What a function returns when forked, twice over, and when started cold."""
    task = farside.task(function, **options)
    return task.run(), task.run(), task.options(preload=False).run()


@pytest.mark.slow
def test_libraries_that_a_function_names_are_ready(home):
    def work():
        ready = "sklearn.svm" in sys.modules, "pandas" in sys.modules and "torch" in sys.modules
        from sklearn import svm

        return ready, svm.SVC().fit([[0], [1]], [0, 1]).predict([[0.9]]).tolist()

    assert both(work) == (((True, False), [1]), ((True, False), [1]), ((False, False), [1]))


@pytest.mark.slow
def test_libraries_that_a_function_used_are_ready_next_time(home, monkeypatch):
    write("indirect.py", "import scipy.sparse")
    monkeypatch.syspath_prepend(Path.cwd())

    def work():
        ready = "scipy.sparse" in sys.modules
        __import__("indirect")
        return ready

    first, second, cold = both(work)
    assert (first, second, cold) == (False, True, False)
    assert not farside.task(lambda: "scipy" in sys.modules).run()


@pytest.mark.parametrize("libraries", [("numpy", "scipy", "pandas", "sklearn"), ("torch",)])
@pytest.mark.slow
def test_every_listed_library_works_after_a_fork_with_its_own_random_state(home, libraries):
    if not find_spec(libraries[0]):
        pytest.skip(f"{libraries[0]} is not installed")
    modules = [name for name in FORK_SAFE if name.partition(".")[0] in libraries]

    def work():
        import random

        assert set(modules) <= sys.modules.keys()
        if "torch" in libraries:
            import torch

            assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3
            return torch.rand(1).item(), random.random(), torch.get_num_threads()
        import numpy
        import pandas
        import scipy.linalg
        import sklearn.cluster

        points = scipy.linalg.qr(numpy.ones((300, 300)) @ numpy.random.rand(300, 300))[0]
        sklearn.cluster.KMeans(2, n_init=1).fit(pandas.DataFrame(points))
        return points[0, 0] + numpy.random.rand(), random.random(), os.cpu_count()

    draws = [farside.task(work, cpus=2, preload=modules).run() for _ in range(3)]
    assert [len(set(column)) for column in zip(*draws)] == [3, 3, 1]
    assert draws[0][2] == 2


def test_the_process_looks_the_same(home, monkeypatch):
    def look():
        import faulthandler
        import gc
        import multiprocessing
        import resource
        import signal
        import threading
        import warnings

        import numpy

        own = ("FARSIDE_JOB_ID", "_DIR", "_FILE", "_OUTER")
        streams = (sys.stdin, sys.stdout, sys.stderr)
        handlers = [signal.getsignal(number) for number in range(1, 32)]
        return {
            "environment": {k: v for k, v in os.environ.items() if not k.endswith(own)},
            "signals": [getattr(handler, "__qualname__", str(handler)) for handler in handlers],
            "mask": (signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1)),
            "descriptors": sorted(os.listdir("/proc/self/fd")),
            "streams": [(s.encoding, s.errors, s.seekable(), s.write_through) for s in streams],
            "python": (
                sys.executable,
                sys.argv,
                sys.path,
                tuple(sys.flags),
                sys.getrecursionlimit(),
            ),
            "switches": (gc.isenabled(), faulthandler.is_enabled(), numpy.geterr()),
            "warnings": sorted(map(str, warnings.filters)),
            "threads": [thread.name for thread in threading.enumerate()],
            "process": (multiprocessing.parent_process(), os.cpu_count(), os.getcwd()),
            "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        }

    monkeypatch.setenv("TOKEN", "secret")
    first, second, cold = both(look, cpus=1, secrets="TOKEN", env={"A": "b"})
    assert first == second == cold


def test_one_job_leaves_nothing_to_the_next(home, monkeypatch):
    def work():
        import numpy

        found = hasattr(numpy, "mark"), os.environ.get("MARK"), os.environ.get("TOKEN")
        numpy.mark = "left"
        os.environ["MARK"] = "left"
        return found

    monkeypatch.setenv("TOKEN", "first")
    assert farside.task(work, secrets="TOKEN").run() == (False, None, "first")
    monkeypatch.delenv("TOKEN")
    assert farside.task(work).run() == farside.task(work).run() == (False, None, None)


@pytest.mark.parametrize("leftover", ["nothing", "a module's", "a library's"])
def test_shutdown_is_the_same(user, leftover):
    write(
        "held.py",
        """
        class Noisy:
            def __del__(self, print=print):
                print("finalized")
        """,
    )
    script = f"""
        import atexit, ctypes, json, tempfile, threading, farside

        def work(name):
            import held
            def late():
                threading.main_thread().join()
                print("thread")
            threading.Thread(target=late).start()
            atexit.register(print, "atexit")
            ctypes.CDLL(None).fputs(b"from C", ctypes.c_void_p(open_in_c(name + ".c")))
            holder = {{"nothing": lambda: 0, "a module's": held, "a library's": json}}[{leftover!r}]
            holder.file, holder.noisy = open(name, "w"), held.Noisy()
            holder.file.write("never closed")

        def open_in_c(name):
            fopen = ctypes.CDLL(None).fopen
            fopen.restype = ctypes.c_void_p
            return fopen(name.encode(), b"w")

        for name, preload in (("warm", True), ("cold", False)):
            job = farside.task(work, preload=preload).submit(name)
            print(sorted(job.logs(follow=True)), open(name).read(), open(name + ".c").read())
        """
    warm, cold = user.script(script).stdout.splitlines()
    assert warm == cold
    assert "'atexit'" in warm
    assert "'thread'" in warm
    assert warm.endswith("from C")
    # Python itself promises no more than this of objects that outlive the function.
    if leftover == "nothing":
        assert warm == "['atexit', 'finalized', 'thread'] never closed from C"


@pytest.mark.parametrize("where", ["function", "module"])
def test_code_that_configures_a_library_before_importing_it(home, monkeypatch, where):
    write("settings.py", "import os\nos.environ['OPENBLAS_NUM_THREADS'] = '1'")
    monkeypatch.syspath_prepend(Path.cwd())

    def threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return threadpoolctl.threadpool_info()[0]["num_threads"]

    def in_function():
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        return threads()

    def in_module():
        __import__("settings")
        return threads()

    assert both(in_function if where == "function" else in_module, cpus=2) == (1, 1, 1)


@pytest.fixture
def installed(user, tmp_path):
    """A user with an environment of their own, and its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    folders = {Path(find_spec(name).origin).parent.parent for name in ("farside", "cloudpickle")}
    write(site / "outer.pth", "\n".join(map(str, folders)))
    user.python = tmp_path / "env/bin/python"
    return site


ASK = """
    import sys, farside
    def ask():
        ready = "library" in sys.modules
        import library.part
        return ready, library.part.VERSION
    task = farside.task(ask, preload=["library.part"])
    print(task.run(), task.run())
    """


@pytest.mark.slow
def test_an_upgraded_package_is_never_stale(user, installed):
    write(installed / "library/__init__.py", "")
    for version in (1, 22):
        write(installed / "library/part.py", f"VERSION = {version}")
        write(installed / f"library-{version}.dist-info/METADATA", "")
        assert user.script(ASK).stdout == f"(True, {version}) (True, {version})\n"
    write(installed / "library/part.py", "VERSION = 'by hand'")
    assert user.script(ASK).stdout == "(True, 'by hand') (True, 'by hand')\n"


@pytest.mark.slow
def test_a_function_has_the_variables_that_its_libraries_set(user, installed):
    write(installed / "library.py", "import os; os.environ['SET'] = os.environ.pop('HOME')")
    script = """
        import os, farside
        look = lambda: (os.environ.get("SET"), os.environ.get("HOME"))
        print(farside.task(look, preload="library").run() == (os.environ["HOME"], None))
        """
    assert user.script(script).stdout == "True\n"


def test_a_link_to_a_package_is_no_change(user, installed):
    write(installed / "library.py", "import os; IMPORTED_BY = os.getpid()")
    script = f"""
        import os, farside
        task = farside.task(lambda: __import__("library").IMPORTED_BY, preload="library")
        first = task.run()
        os.link("{installed}/library.py", "../linked")  # As uv does for each new environment.
        print(task.run() == first)
        """
    assert user.script(script).stdout == "True\n"


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=time.sleep, args=[100], daemon=True).start()",
        "c = ctypes.CDLL(None); c.pthread_create((ctypes.c_long * 1)(), None, c.pause, None)",
    ],
)
def test_a_library_that_starts_threads_starts_cold(user, installed, start):
    write(installed / "library/__init__.py", f"import ctypes, threading, time\n{start}")
    write(installed / "library/part.py", "VERSION = 1")
    assert user.script(ASK).stdout == "(False, 1) (False, 1)\n"


@pytest.mark.slow
def test_a_projects_own_module_wins_over_a_library(user):
    write("numpy.py", "WHOSE = 'mine'")
    script = """
        import farside
        def work():
            import numpy
            return numpy.WHOSE
        print(farside.task(work).run(), farside.task(work).run())
        """
    assert user.script(script).stdout == "mine mine\n"


def test_preloaded_project_code_is_that_of_each_submit(gate, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    look = farside.task(lambda: sys.modules["heavy"].VERSION, preload="heavy")
    first = farside.task(gate).submit()
    jobs = []
    for version in (1, 2):
        write("heavy.py", f"VERSION = {version}")
        importlib.invalidate_caches()
        jobs.append(look.options(after=first).submit())
    gate.open()
    assert [job.result() for job in jobs] == [1, 2]


def test_a_warm_function_imports_from_the_servers_python_path(servers):
    write("pyproject.toml", "")
    write(servers.folder / "of_the_site.py", "NAME = 'found'")
    far = servers.target("far", "ssh://host-a", setup=[f"export PYTHONPATH={servers.folder}"])
    look = farside.task(lambda: __import__("of_the_site").NAME, on=far)
    assert look.run() == "found"


@pytest.mark.slow
def test_interpreters_are_capped(home):
    def interpreters():
        (agent,) = processes_running("agent.boot", home)
        return [child for child in agent.children() if child.status() != "zombie"]

    for number in range(MOST_FORKSERVERS + 2):
        farside.task(abs, env={"N": number}).run(1)
    assert wait_for(lambda: len(interpreters()) == MOST_FORKSERVERS)


@pytest.mark.slow
def test_a_job_can_be_cancelled_while_its_interpreter_imports(gate, monkeypatch, tmp_path):
    began = tmp_path / "began"
    write(
        "slow.py", f"import support\nopen({str(began)!r}, 'w')\nsupport.Gate({str(gate.path)!r})()"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    job = farside.task(Path("ran").touch, preload="slow").submit()
    wait_for(began.exists)
    job.cancel()
    gate.open()
    assert farside.task(Path("ran").exists, preload="slow").run() is False
    assert job.status().state == "cancelled"


@pytest.mark.slow
def test_thread_pools_follow_the_submitters_cores_and_not_the_agents(user):
    script = """
        import farside
        def threads():
            import numpy, threadpoolctl
            return threadpoolctl.threadpool_info()[0]["num_threads"]
        print(farside.task(threads).run(), farside.task(threads, preload=False).run())
        """
    cores = sorted(os.sched_getaffinity(0))
    for count in (1, 2):
        pin = functools.partial(os.sched_setaffinity, 0, cores[:count])
        assert user.script(script, preexec_fn=pin).stdout == f"{count} {count}\n"
