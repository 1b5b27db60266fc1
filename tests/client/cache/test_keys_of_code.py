"""Which edits of a function's code, and which values, make other work."""

import collections
import os
import textwrap
import threading
from pathlib import Path

import pytest
from support import write

import farside
from farside.client.cache.key import Uncacheable
from tests.client.cache.script_keys import differing, key_of, keys_of, script


def key_with(number, files, argv=()):
    """The key of the script's `step(*ARGUMENTS)`, with a number for each `NUMBER` in its files."""
    for path, text in files.items():
        write(path, textwrap.dedent(text).replace("NUMBER", str(number)))
    with script(argv=argv) as main:
        return key_of(farside.task(main.step), *getattr(main, "ARGUMENTS", ()))


def edited_parts(files):
    """The parts that an edit changes. The same text must give the same key."""
    first, second, again = (key_with(number, files) for number in (1, 2, 1))
    assert first == again
    return differing(first, second)


IN_MODULE = {"main.py": "from steps import step"}
# For each way to reach code: the files, and the parts that differ after an edit.
REACHED = {
    "the function itself": ({"main.py": "def step(): return NUMBER"}, {"function step"}),
    "a global": ({"main.py": "LR = NUMBER\ndef step(): return LR"}, {"global LR"}),
    "a global as it is now": (
        {"main.py": "C = {}\ndef step(): return C\nC['lr'] = NUMBER"},
        {"global C"},
    ),
    "a global in a comprehension": (
        {"main.py": "A = NUMBER\ndef step(): return [A for _ in 'x']"},
        {"global A"},
    ),
    "functions that call each other": (
        {"main.py": "def other(): return step() + NUMBER\ndef step(): return other()"},
        {"function other"},
    ),
    "a function that has lost its name": (
        {"main.py": "def f(): return NUMBER\nold = f\ndef f(): pass\ndef step(): old(), f()"},
        {"global old"},
    ),
    "a docstring": ({"main.py": "def step():\n 'NUMBER'\n return 0"}, {"function step"}),
    "a property": (
        {"main.py": "class A:\n @property\n def x(self): return NUMBER\ndef step(): A().x"},
        {"class A"},
    ),
    "a callable object": (
        {"main.py": "class A:\n def __call__(self): pass\nstep = A()\nstep.lr = NUMBER"},
        {"function"},
    ),
    "a generic abstract dataclass": (
        {
            "main.py": """
                import abc, dataclasses, typing
                T = typing.TypeVar("T")
                @dataclasses.dataclass(frozen=True, slots=True)
                class A(abc.ABC, typing.Generic[T]):
                    f: typing.Optional["A"] = lambda: NUMBER
                def step(): A()
            """
        },
        {"class A"},
    ),
    "the class of an argument": (
        {
            "main.py": "import shapes\nARGUMENTS = [shapes.A()]\ndef step(a): return a.f()",
            "shapes.py": "class A:\n def f(self): return NUMBER",
        },
        {"class A"},
    ),
    "a function that is an argument": (
        {"main.py": "ARGUMENTS = [lambda: NUMBER]\ndef step(f): return f()"},
        {"argument f"},
    ),
    "a registered case of singledispatch": (
        {
            "main.py": """
                import functools
                @functools.singledispatch
                def f(x): pass
                f.register(int, lambda x: NUMBER)
                def step(): f(0)
            """
        },
        {"function f"},
    ),
    "a task that it submits": (
        {
            "main.py": """
                import farside
                @farside.task(env={"A": "NUMBER"})
                def inner(): pass
                def step(): inner.run()
            """
        },
        {"function inner"},
    ),
    "a module's global that is changed at its top level": (
        {**IN_MODULE, "steps.py": "C = {}\ndef step(): return C\nC['a'] = NUMBER"},
        {"top level of steps"},
    ),
    "the top level of a module that is only imported": (
        {
            **IN_MODULE,
            "steps.py": "import seeding\ndef step(): pass",
            "seeding.py": "import random\nrandom.Random(NUMBER)",
        },
        {"top level of seeding"},
    ),
    "a relative import of a name that a package passes on": (
        {
            "main.py": "from pkg.steps import step",
            "pkg/__init__.py": "from .scale import scale",
            "pkg/scale.py": "def scale(): return NUMBER",
            "pkg/steps.py": "def step():\n from . import scale as s\n return s()",
        },
        {"function scale"},
    ),
    "a star import": (
        {**IN_MODULE, "steps.py": "from a import *\ndef step(): f()", "a.py": "def f(): NUMBER"},
        {"function f"},
    ),
    "a namespace package": (
        {"main.py": "def step():\n import a.b as c\n c.f()", "a/b.py": "def f(): return NUMBER"},
        {"function f"},
    ),
    "a module in a closure": (
        {
            "main.py": "def make():\n import a\n return lambda: a.f()\nstep = make()",
            "a.py": "def f(): return NUMBER",
        },
        {"function f"},
    ),
    "a module on a path that the function adds": (
        {
            "pyproject.toml": "",
            "main.py": "def step():\n import sys\n sys.path.append('x' + 'y')\n import a\n a.f()",
            "lib/a.py": "def f(): return NUMBER",
        },
        {"function f"},
    ),
    "a module that hides another, on a path that the function adds": (
        {
            "main.py": "def step():\n import sys\n sys.path.insert(0, 'lib')\n import a\n a.f()",
            "a.py": "def f(): pass",
            "lib/a.py": "def f(): return NUMBER",
        },
        {"function f"},
    ),
    "a module with a namesake beside a script that it runs": (
        {
            "main.py": "import a\ndef step(): a.f('jobs/run.py')",
            "a.py": "def f(_): return NUMBER",
            "jobs/run.py": "import a",
            "jobs/a.py": "def f(_): pass",
        },
        {"function f"},
    ),
    "a module's __getattr__": (
        {
            "main.py": "import a\ndef step(): a.x",
            "a.py": "def __getattr__(_): raise KeyError(NUMBER)",
        },
        {"function __getattr__"},
    ),
    "globals()": (
        {**IN_MODULE, "steps.py": "def f(): NUMBER\ndef step(): globals()[input()]()"},
        {"function f"},
    ),
    "a subclass that registers itself": (
        {
            **IN_MODULE,
            "steps.py": """
                ALL = []
                class Base:
                    def __init_subclass__(cls): ALL.append(cls)
                class Middle(Base): pass
                class A(Middle): x = NUMBER
                def step(): return ALL[-1].x
            """,
        },
        {"class A", "top level of steps"},
    ),
    "__subclasses__": (
        {
            **IN_MODULE,
            "steps.py": "class B: pass\nclass A(B): x = NUMBER\nstep = lambda: B.__subclasses__()",
        },
        {"class A"},
    ),
    "an import by a computed name": (
        {
            "main.py": "from importlib import import_module as load\ndef step(): load(input())",
            "plugin.py": "x = NUMBER",
        },
        {"code of the project"},
    ),
    "a dotted name in an argument": (
        {
            "main.py": "ARGUMENTS = [{'_target_': 'nets.Net'}]\ndef step(config): pass",
            "nets.py": "class Net: x = NUMBER",
        },
        {"class Net"},
    ),
    "a script that it runs": (
        {
            "main.py": "import os\ndef step(): os.system('python other.py --fast')",
            "other.py": "import a\nif __name__ == '__main__': a.f()",
            "a.py": "def f(): NUMBER",
        },
        {"function f"},
    ),
    "a compiled module": (
        {"main.py": "def step():\n import fast", "fast.so": "NUMBER"},
        {"module fast"},
    ),
}
NOT_REACHED = {
    "another function of a module, under a plain decorator": """
        from tools import retry
        @retry(3)
        def other(): return NUMBER
        def step(): pass
    """,
    "another class of a module": """
        import enum
        class Base: pass
        class Other(Base, enum.Enum): A = NUMBER
        def step(): Base()
    """,
    "a local variable with a function's name": "def f(): NUMBER\ndef step(f=0): return f",
    "the main block of a module": "def step(): pass\nif __name__ == '__main__': print(NUMBER)",
    "a task's resources": "from farside import task\n@task(gpus=NUMBER)\ndef step(): pass",
    "a comment": "def step():\n # NUMBER\n return 0",
    "a method that is called eval": "def f(): NUMBER\ndef step(model=0): model.eval()",
}
RETRY = """
    import functools
    def retry(times):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(): return function()
            return wrapper
        return decorate
"""


@pytest.mark.parametrize("way", REACHED)
def test_an_edit_of_what_is_reached_is_other_work(home, way):
    files, parts = REACHED[way]
    assert edited_parts(files) == parts


@pytest.mark.parametrize("way", NOT_REACHED)
def test_an_edit_of_what_is_not_reached_is_the_same_work(home, way):
    assert not edited_parts({**IN_MODULE, "steps.py": NOT_REACHED[way], "tools.py": RETRY})


def test_a_script_that_names_its_own_folder_does_not_count_whole(home):
    text = """
        from pathlib import Path
        HERE = Path(__file__).parent
        def step(): return HERE, __file__, "/".join("ab"), "."
        def other(): return NUMBER
    """
    assert not edited_parts({"main.py": text})


def test_what_the_script_has_set_in_a_module_counts(home):
    write("steps.py", "CONFIG = {}\ndef step(): return CONFIG")
    text = """
        import farside, steps
        from tests.client.cache.script_keys import key_of
        keys = []
        for lr in (1, 2):
            steps.CONFIG["lr"] = lr
            keys.append(key_of(farside.task(steps.step)))
    """
    with script(write("main.py", text)) as main:
        assert differing(*main.keys) == {"global steps.CONFIG"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_classes_in_a_named_pickle_count(home, protocol):
    files = {
        "main.py": "def step(): open('model.pkl')",
        "nets.py": "class Layer: pass\nclass Net: x = NUMBER",
    }
    key_with(0, files)
    saving = "import pickle, nets\ndata = pickle.dumps([nets.Layer(), nets.Net()], %d)"
    with script(write("save.py", saving % protocol)) as main:
        Path("model.pkl").write_bytes(main.data)
    assert edited_parts(files) == {"class Net"}


def test_the_order_of_a_modules_assignments_counts(home):
    before = key_with(0, {**IN_MODULE, "steps.py": "A = 1\nB = A\nA = 2\ndef step(): return B"})
    after = key_with(0, {**IN_MODULE, "steps.py": "A = 1\nA = 2\nB = A\ndef step(): return B"})
    assert before.digest != after.digest


def test_a_module_counts_as_its_file_is_and_not_as_it_was_imported(home):
    files = {**IN_MODULE, "steps.py": "def step(): return NUMBER"}
    edited = key_with(2, files)
    write("steps.py", "def step(): return 1")
    with script() as main:
        assert key_of(farside.task(main.step)) != edited
        write("steps.py", "def step(): return 2")
        assert key_of(farside.task(main.step)) == edited


@pytest.mark.parametrize(("body", "counts"), [("sys.argv[1]", True), ("sys.platform", False)])
def test_the_scripts_arguments_count_if_the_code_reads_them(home, body, counts):
    files = {"main.py": f"import sys\ndef step(): return {body}"}
    assert (key_with(0, files, ["a"]) != key_with(0, files, ["b"])) == counts


# Values.


# Lambdas travel by value, so the rest of this file is no part of their work.
pair, keywords = (lambda a, b=None: (a, b)), (lambda **given: list(given))


def test_values_that_could_act_otherwise_have_other_keys(home):
    shared = []
    values = [
        *(1, 1.0, True, 1 + 0j, "1", b"1", 0.0, -0.0, None, Path("1")),
        *([1], (1,), {1}, frozenset({1}), [1.0], [[1]], bytearray(b"1"), range(1)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
        *([shared, shared], [[], []], ValueError(1), ValueError(2), KeyError(1)),
    ]
    assert len({key_of(farside.task(pair), value).digest for value in values}) == len(values)


def test_one_object_as_two_arguments_is_not_two_equal_ones(home):
    shared = []
    task = farside.task(pair)
    assert differing(key_of(task, shared, shared), key_of(task, [], [])) == {"shared objects"}


def test_an_argument_is_the_same_by_position_and_by_name(home):
    task = farside.task(pair)
    assert key_of(task, 1, 2) == key_of(task, b=2, a=1)
    assert differing(key_of(task, 1, 2), key_of(task, 1, 3)) == {"argument b"}


def test_the_order_of_keywords_counts_where_the_function_can_see_it(home):
    task = farside.task(keywords)
    assert key_of(task, a=1, b=2) != key_of(task, b=2, a=1)


def test_an_item_of_a_map_has_the_key_of_a_single_call(home):
    task = farside.task(pair)
    shared = {"lr": [0.1]}
    batch = [[((number, shared), {})] for number in range(3)]
    assert keys_of(task, batch) == [key_of(task, number, shared) for number in range(3)]


def test_a_value_that_cannot_be_read_is_not_cached(home):
    key = key_of(farside.task(pair), threading.Lock())
    assert key == Uncacheable("argument a cannot be compared (TypeError)")


PRINT_KEYS = """
    import dataclasses, enum, sys
    import farside
    from tests.client.cache.script_keys import key_of

    class Mode(enum.Flag):
        A = 1
        B = 2

    @dataclasses.dataclass(frozen=True)
    class Point:
        name: str

    def step(x):
        return x in {{"a", "b", "c", "d"}}

    {setup}
    for value in values:
        print(key_of(farside.task(step), value).digest)
"""


def keys_in_two_processes(user, setup):
    """The keys for some `values`, which must not depend on the process or its hash seed."""
    text = textwrap.dedent(PRINT_KEYS).format(setup=textwrap.dedent(setup))
    root = str(Path(__file__).parents[3])
    first, second = (user.script(text, env={**os.environ, "PYTHONPATH": root}) for _ in "12")
    assert first.stdout == second.stdout
    return first.stdout.split()


@pytest.mark.slow
def test_plain_values_have_the_same_key_in_another_process(user):
    setup = """
        words = list("abcdefgh")
        values = [set(words), {Point(word) for word in words}, {(word, Mode.A) for word in words}]
        values += [Mode.A | Mode.B, ["lr"] * 2, ["lr", "".join("lr")]]
    """
    *others, shared, apart = keys_in_two_processes(user, setup)
    assert shared == apart
    assert len({*others, shared}) == 5


@pytest.mark.slow
def test_the_values_of_libraries_count_by_their_contents(user):
    for library in ("pandas", "pydantic", "torch"):
        pytest.importorskip(library)
    setup = """
        import numpy, pandas, pydantic, torch

        class Config(pydantic.BaseModel):
            lr: float

            @pydantic.field_validator("lr")
            @classmethod
            def positive(cls, lr):
                return abs(lr)

        class Net(torch.nn.Linear):
            pass

        values = [numpy.zeros(4, "int32"), numpy.zeros(4, "float32"), numpy.zeros((2, 2), "int32")]
        for n in (1, 2):
            torch.manual_seed(n)
            values += [numpy.full(10**6, n), numpy.full(9, n)[::2], numpy.float32(n), Config(lr=n)]
            values += [pandas.DataFrame({"a": [n], "b": ["x"]}), Net(2, 2), torch.arange(4)[n:]]
            values += [torch.full((2,), n, dtype=torch.bfloat16), numpy.random.default_rng(n)]
    """
    keys = keys_in_two_processes(user, setup)
    assert len(set(keys)) == len(keys) == 21
