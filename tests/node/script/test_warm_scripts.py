"""A script that starts warm cannot be told from one that starts cold."""

import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from support import write

import farside

pytestmark = pytest.mark.slow

# Only a fork of a forkserver has thousands of frozen objects.
HEAD = "import gc, os, sys\nimport numpy.random\nprint(gc.get_freeze_count() > 10_000)\n"


class Run(NamedTuple):
    was_warm: bool
    lines: list
    exit_code: int


def script(text="", name="main.py"):
    return write(name, HEAD + textwrap.dedent(text))


def run(words="main.py", **options):
    job = farside.command(words.split(), **options).submit()
    status = job.wait()
    lines = list(job.logs())
    marks = [index for index, line in enumerate(lines) if line in ("True", "False")]
    assert marks, (status, lines)
    return Run(lines.pop(marks[0]) == "True", lines, status.exit_code)


def same_both_ways(words="main.py", **options):
    warm = run(words, **options)
    assert warm.was_warm
    assert run(words, preload=False, **options) == warm._replace(was_warm=False)
    return warm


LOOK = """
    import atexit, faulthandler, inspect, pickle, signal, tempfile, threading, warnings

    class Point:
        pass

    own = ("FARSIDE_JOB_ID", "_DIR", "_FILE", "_OUTER", "_SCOPE", "_PORT")
    job = os.environ["FARSIDE_JOB_ID"]
    for fact in (
        [sys.executable, sys.argv, sys.orig_argv, sys.path, sys.flags, sys.exc_info()],
        [list(globals()), __file__, __package__, __spec__ and __spec__.name],
        [type(__loader__), __loader__.path, type(__builtins__), globals().get("__cached__")],
        [frame[1:4] for frame in inspect.stack()],
        sorted(item for item in os.environ.items() if not item[0].endswith(own)),
        [getattr(signal.getsignal(n), "__name__", signal.getsignal(n)) for n in range(1, 60)],
        [sorted(os.listdir("/proc/self/fd")), signal.set_wakeup_fd(-1), os.cpu_count()],
        [(s.encoding, s.seekable(), s.line_buffering) for s in (sys.stdin, sys.stdout, sys.stderr)],
        [gc.isenabled(), faulthandler.is_enabled(), threading.active_count(), tempfile.tempdir],
        threading.main_thread().native_id == os.getpid(),
        [warnings.filters, sys.excepthook.__name__, len(sys.meta_path), len(sys.path_hooks)],
        sorted({name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names),
        type(pickle.loads(pickle.dumps(Point()))) is Point and "pickled",
    ):
        print(str(fact).replace(job, "JOB"))
    """


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("main.py --rate 1", {"cpus": 1, "secrets": "TOKEN"}),
        ("python3 -u ./pkg/__main__.py", {"env": {"PYTHONPATH": "src::/opt/absent"}}),
        ("python -m pkg one", {"outputs": "*"}),
    ],
)
def test_the_process_looks_the_same(home, monkeypatch, words, options):
    monkeypatch.setenv("TOKEN", "secret")
    script(LOOK)
    script(LOOK, "pkg/__main__.py")
    write("pkg/__init__.py", '"""A package."""')
    assert same_both_ways(words, **options).lines[-1] == "pickled"


ENDINGS = {
    "sys.exit(3)": 3,
    "sys.exit('why')": 1,
    "def fail():\n    1 / 0\nfail()": 1,
    "sys.excepthook = lambda kind, error, trace: print(trace.tb_frame.f_back)\n1 / 0": 1,
    "raise KeyboardInterrupt": 128 + signal.SIGINT,
    "os.kill(os.getpid(), 15)": 128 + signal.SIGTERM,
    "import warnings\nwarnings.warn('from above', stacklevel=2)\n1 is 1": 0,
    "sys.stdout = open(2, 'w', closefd=False)\nprint('before the traceback')\n1 / 0": 1,
}


def test_it_ends_the_same(home):
    for ending, exit_code in ENDINGS.items():
        script(ending)
        assert same_both_ways().exit_code == exit_code, ending


def test_an_uncaught_exception_is_named_and_a_syntax_error_is_pythons_own(home):
    script("raise ValueError('bad rate')")
    assert "ValueError: bad rate" in farside.command(["main.py"]).submit().wait().message
    script("return")
    jobs = [farside.command(["main.py"], preload=preload).submit() for preload in (True, False)]
    warm, cold = (list(job.logs(follow=True)) for job in jobs)
    assert warm == cold
    assert warm[-1] == "SyntaxError: 'return' outside function"


@pytest.mark.parametrize("holder", ["sys.modules[__name__]", "numpy"])
def test_shutdown_loses_nothing(home, holder):
    script(f"""
        import atexit, threading
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        atexit.register(print, "atexit")
        {holder}.file = open(sys.argv[1], "w")
        {holder}.file.write("never closed")
        """)
    warm, cold = run("main.py warm"), run("main.py cold", preload=False)
    assert warm == (True, ["thread", "atexit"], 0)
    assert cold == (False, ["thread", "atexit"], 0)
    assert Path("warm").read_text() == Path("cold").read_text()
    if holder != "numpy":  # Python itself promises no more.
        assert Path("warm").read_text() == "never closed"


def test_the_scripts_globals_are_freed_at_the_exit(home):
    """A compiled object with no `__del__` may write its file only then."""
    script("""
        import weakref
        def main(): pass
        array = numpy.zeros(1)
        numpy.watcher = weakref.ref(array, print)
        """)
    (line,) = run().lines
    assert "dead" in line


@pytest.fixture
def user_site(tmp_path, monkeypatch):
    """The folder of `pip install --user`, not yet made, for a `python` with a stub of NumPy."""
    venv.create(tmp_path / "venv", system_site_packages=True, symlinks=True)
    site = "lib/python{}.{}/site-packages".format(*sys.version_info)
    write(tmp_path / "venv" / site / "numpy/__init__.py", "")
    write(tmp_path / "venv" / site / "numpy/random.py", "def seed(): pass")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    return tmp_path / ".local" / site


def test_an_unclosed_file_is_written_when_a_pth_file_has_an_exit_handler(home, user_site):
    write(user_site / "tool.pth", "import atexit; atexit.register(int)\n")
    script("def main(): pass\nfile = open('result', 'w')\nfile.write('never closed')")
    assert run("python main.py") == (True, [], 0)
    assert Path("result").read_text() == "never closed"


def test_a_module_is_found_as_soon_as_it_is_installed(home, user_site, tmp_path):
    def finds(name):
        script(f"import {name}")
        return run("python main.py", env={"PYTHONPATH": tmp_path / "target"}) == (True, [], 0)

    assert finds("os")
    write(user_site / "for_user.py", "")
    write(user_site / "conda.pth", "")
    assert finds("for_user")
    write(tmp_path / "checkout/developed.py", "")
    (user_site / "conda.pth").write_text(f"{tmp_path}/checkout\n")
    assert finds("developed")
    write(tmp_path / "target/in_target.py", "")
    assert finds("in_target")


def test_children_find_the_script_and_each_run_draws_its_own_numbers(home):
    script("""
        import multiprocessing, random

        def square(number):
            return number**2

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(square, [3]) == 9
            print(random.random())
            print(numpy.random.rand())
        """)
    first, second = run(), run()
    assert (first.was_warm, first.exit_code) == (second.was_warm, second.exit_code) == (True, 0)
    assert not set(first.lines[-2:]) & set(second.lines[-2:])


def test_it_runs_the_code_as_it_was_at_submit(gate):
    script("import helper\nprint(helper.ANSWER)\nhelper.fail()")
    write("helper.py", "ANSWER = 'as submitted'\ndef fail():\n    raise OSError  # Frozen.")
    job = farside.command(["main.py"], after=farside.task(gate).submit()).submit()
    write("main.py", "this is no longer Python")
    os.remove("helper.py")
    gate.open()
    lines = list(job.logs(follow=True))
    assert lines[:2] == ["True", "as submitted"]
    assert {"    helper.fail()", "    raise OSError  # Frozen."} <= set(lines)


def test_a_module_that_comes_first_configures_the_library(home):
    write("settings.py", "import os\nos.environ['OPENBLAS_NUM_THREADS'] = '1'")
    report = "import threadpoolctl\nprint(threadpoolctl.threadpool_info()[0]['num_threads'])"
    write("main.py", f"import settings\n{HEAD}{report}")
    assert run(cpus=2) == (False, ["1"], 0)


@pytest.mark.parametrize(
    ("file", "is_warm"),
    [
        ("secrets.py", False),  # NumPy imports the standard one.
        ("lib/secrets/__init__.py", False),
        ("lib/sitecustomize.py", False),
        ("secrets/notes.py", True),
    ],
)
def test_a_projects_own_module_wins(home, file, is_warm):
    script("print(getattr(sys.modules['secrets'], 'WHOSE', 'standard'))")
    write(file, "WHOSE = 'mine'\nrandbits = lambda bits: 4")
    whose = "mine" if "secrets" in file and not is_warm else "standard"
    assert run(env={"PYTHONPATH": "lib"}) == (is_warm, [whose], 0)


@pytest.mark.parametrize(
    ("library", "last_line"),
    [
        ("import warnings\nwarnings.warn('old', DeprecationWarning, stacklevel=2)", "import torch"),
        ("raise ImportError('broken')", "ImportError: broken"),
    ],
)
def test_what_a_library_says_at_import_is_in_each_jobs_log(home, tmp_path, library, last_line):
    write(tmp_path / "site-packages/torch.py", library)
    write("main.py", "import torch")
    task = farside.command(["main.py"], env={"PYTHONPATH": tmp_path / "site-packages"})
    for _ in range(2):
        assert list(task.submit().logs(follow=True))[-1].strip() == last_line


def test_an_upgraded_library_is_never_stale(home, tmp_path):
    site = tmp_path / "site-packages"
    write("main.py", f"import pandas\n{HEAD}print(pandas.VERSION)")
    for version in ("1", "22"):
        write(site / "pandas/__init__.py", f"VERSION = {version}")
        write(site / f"pandas-{version}.dist-info/METADATA", "")
        assert run(env={"PYTHONPATH": site}) == (True, [version], 0)


def test_a_variable_that_a_library_sets_is_set(home, tmp_path):
    write(tmp_path / "site-packages/pandas.py", "import os\nos.environ['KMP_SET'] = 'by it'")
    write("main.py", f"import pandas\n{HEAD}print(os.environ['KMP_SET'])")
    assert run(env={"PYTHONPATH": tmp_path / "site-packages"}) == (True, ["by it"], 0)


def test_it_starts_cold_in_any_doubt(home, tmp_path, monkeypatch):
    script()
    write(tmp_path / "bin/python3.99", f'#!/bin/sh\nexec {sys.executable} "$@"').chmod(0o755)
    monkeypatch.setenv("OMP_PLACES", "cores")
    assert not run("python3.99 main.py").was_warm
    assert not run(secrets="OMP_PLACES").was_warm
    assert not run(keep_warm=0).was_warm


def test_a_script_that_is_not_text_is_refused(home):
    script()
    Path("main.py").write_bytes(HEAD.encode() + b"# caf\xe9\n")
    plain = subprocess.run([sys.executable, "main.py"], capture_output=True)
    assert farside.command(["main.py"]).submit().wait().exit_code == plain.returncode


def test_a_script_that_reads_its_stdin_gets_it(user):
    script("print(sys.stdin.seekable(), input())")
    with user.start("-m", "farside", "run", "-i", "main.py", stdin=subprocess.PIPE) as process:
        assert process.communicate("typed\n")[0].splitlines()[-1] == "False typed"


def test_a_cached_script_is_run_again_when_a_file_that_it_read_changes(home):
    script("print(open('rate.txt').read())")
    for rate in ("0.1", "0.25"):
        write("rate.txt", rate)
        assert run(cache=True) == (True, [rate], 0)
