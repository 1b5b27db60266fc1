"""A function's exceptions, and what cannot be pickled or loaded."""

import sys
import threading

import numpy
import pytest
from support import write

import farside


def test_a_global_that_cannot_be_pickled_is_named_at_submit(user, home):
    script = """
        import threading, farside

        class Client:
            def __init__(self): self.lock = threading.Lock()

        client = Client()
        def fetch(n): return fetch(n - 1) if n else client
        def work(): return fetch(1)

        farside.task(work).submit()
        """
    error = user.script(script, status=1).stderr.splitlines()[-1]
    assert error.startswith("farside.SpecError: ")
    assert "the global variable `client.lock` that fetch uses" in error
    assert "Create that object inside the function" in error
    assert not (home / "jobs").exists()


def test_other_holders_of_what_cannot_be_pickled_are_named(home):
    class Scaler:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, x):
            return self.weight * x

    lock = threading.Lock()
    cases = {
        r"the argument `config\['locks'\]\[1\]`": (lambda size, config: 0, 1, {"locks": [0, lock]}),
        "the enclosing variable `lock`": (lambda: lock,),
        "the default of `guard`": (lambda guard=lock: 0,),
        "the object `self.weight`": (Scaler(lock).__call__,),
    }
    for holder, (function, *args) in cases.items():
        with pytest.raises(farside.SpecError, match=holder):
            farside.task(function).submit(*args)


def test_a_result_that_cannot_be_pickled_is_named(home):
    job = farside.task(lambda: {"ok": 1, "rows": (n for n in [1])}).submit()
    with pytest.raises(farside.Error, match=r"`result\['rows'\]` cannot be pickled"):
        job.result()
    assert job.status().reason == "exception"


def test_a_result_that_cannot_be_loaded_is_kept(home, monkeypatch, tmp_path):
    write(tmp_path / "elsewhere/exotic.py", "class Tensor: size = 3")

    def work():
        sys.path.append(str(tmp_path / "elsewhere"))
        return __import__("exotic").Tensor()

    job = farside.task(work).submit()
    with pytest.raises(farside.Error, match=f"No module named 'exotic'. It is kept in {home}"):
        job.result()
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    assert job.result().size == 3


class Fixed(Exception):
    def __init__(self):
        super().__init__("a fixed message")


class Formatted(OSError):
    def __init__(self, path, *, code):
        super().__init__(code, f"cannot use {path}")
        self.path = path


@pytest.mark.parametrize(
    "make",
    [
        Fixed,
        lambda: Formatted("x", code=5),
        lambda: KeyError("k"),
        lambda: FileNotFoundError(2, "No such file", "a.txt"),
        lambda: numpy.exceptions.AxisError(3, 2),
        lambda: __import__("subprocess").CalledProcessError(3, ["ls"], b"out"),
        lambda: __import__("json").JSONDecodeError("bad", "{", 1),
    ],
)
def test_an_exception_returns_as_itself(home, make):
    def work():
        raise make()

    job = farside.task(work).submit()
    expected = make()
    with pytest.raises(type(expected)) as caught:
        job.result()
    error = caught.value
    assert (type(error), str(error), vars(error)) == (type(expected), str(expected), vars(expected))
    assert "raise make()" in str(error.__cause__)
    assert "farside/node" not in str(error.__cause__)
    assert type(expected).__name__ in job.status().message
    assert "    raise make()" in job.logs()


def test_an_exception_that_cannot_be_rebuilt_shows_type_text_and_traceback(home):
    def work():
        error = RuntimeError("held a lock")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(
        farside.JobFailed, match=r"(?s)raise error.*RuntimeError: held a lock"
    ) as caught:
        farside.task(work).run()
    assert caught.value.status.reason == "exception"


def test_a_function_that_cannot_be_loaded_fails_as_setup(user):
    write(
        "fragile.py", "import os\nassert 'FARSIDE_JOB_ID' not in os.environ, 'not here'\ndef f(): 0"
    )
    error = user.script("import farside, fragile; farside.task(fragile.f).run()", status=1).stderr
    assert "failed (setup)" in error
    assert "AssertionError: not here" in error
