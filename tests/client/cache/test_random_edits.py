"""Edits a project at random. The cache must give what a plain run does, and keep what it can."""

import json
import os
import random
import re
import shutil
import textwrap
from typing import NamedTuple

import pytest
from support import write

from tests.client.cache.script_keys import key_of, script

# In these files, <NAME> is a number that is edited. Blocks that `# --` separates may change places.
STEPS = """
@farside.task(cache=True, cpus=1, timeout=<resource>00)
def own_code(x):
    return x * <code>
# --
def nested_helper():
    return <nested>
# --
def helper(x):
    return x + <helper> + 10 * nested_helper()
# --
@farside.task(cache=True)
def calls_helper(x):
    return helper(x)
# --
SCALE = <global>
TABLE = {"a": [<table>], "b": {"p", "q", "r"}}
# --
@farside.task(cache=True)
def reads_globals(x):
    return x * SCALE + 10 * TABLE["a"][0]
# --
@farside.task(cache=True)
def has_defaults(x, y=<default>, *, z=<keyword>):
    return x + y + 10 * z
# --
def adder(amount):
    return lambda x: x + amount
add = functools.partial(lambda f, x: f(x), adder(<closure>))
# --
@farside.task(cache=True)
def uses_closure(x):
    return add(x)
# --
def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return <wrapper> * function(x)
    return wrapper
@doubled
@functools.lru_cache(maxsize=None)
def wrapped(x):
    return x + <wrapped>
# --
@farside.task(cache=True)
def calls_wrapped(x):
    return wrapped(x)
# --
class Mode(enum.Enum):
    FAST = <member>
class Base:
    offset = <attribute>
    def apply(self, x):
        return x * <method> + self.offset
@dataclasses.dataclass
class Model(Base):
    width: int = <field>
# --
@farside.task(cache=True)
def uses_classes(x):
    return Model().apply(x) + 10 * Model().width + 100 * Mode.FAST.value
# --
@farside.task(cache=True)
def uses_module(x):
    return tools.maths.scale(x)
# --
@farside.task(cache=True)
def imports_inside(x):
    from lazy import REGISTRY
    return REGISTRY["shift"](x)
# --
@farside.task(cache=True)
def looks_up_by_name(x):
    import choices
    return getattr(choices, "fir" + "st")(x)
# --
@farside.task(cache=True)
def reads_file(x):
    with open("data/numbers.txt") as file:
        return x + int(file.read())
# --
@farside.task(cache=True)
def uses_package(x):
    import gadget
    return x + gadget.VALUE
# --
@farside.task(cache=True, env={"LEVEL": "<variable>"})
def reads_variable(x):
    return x + int(os.environ["LEVEL"])
# --
@farside.task(cache=True)
def echo(x):
    return repr(x)
# --
@farside.task(cache=True)
def gather(values):
    return [<gather>, *values]
# --
def unused():
    return <unused>
"""
IMPORTS = "import dataclasses, enum, functools, os\nimport farside\nimport tools.maths\n"
FILES = {
    "tools/__init__.py": "",
    "tools/maths.py": """
        from tools.constants import FACTOR
        def scale(x):
            return x * <module> + 10 * FACTOR
        def other(x):
            return <unused_in_module>
    """,
    "tools/constants.py": "FACTOR = <constant>\nOTHER = <unused_constant>",
    "lazy.py": """
        REGISTRY = {}
        def register(function):
            REGISTRY[function.__name__] = function
            return function
        @register
        def shift(x):
            return x + <registered>
    """,
    "choices.py": "def first(x):\n    return x + <computed>",
    "data/numbers.txt": "<data>",
    "notes.txt": "<unused_file>",
}
# For each step, the edits that change its result.
DEPENDS_ON = {
    "own_code": {"code"},
    "calls_helper": {"helper", "nested"},
    "reads_globals": {"global", "table"},
    "has_defaults": {"default", "keyword"},
    "uses_closure": {"closure"},
    "calls_wrapped": {"wrapper", "wrapped"},
    "uses_classes": {"member", "attribute", "method", "field"},
    "uses_module": {"module", "constant"},
    "imports_inside": {"registered"},
    "looks_up_by_name": {"computed"},
    "reads_file": {"data"},
    "uses_package": {"package"},
    "reads_variable": {"variable"},
    "echo": {"argument"},
}
NO_WORK = {"resource", "unused", "unused_in_module", "unused_constant", "unused_file", "layout"}
EDITS = sorted({"gather", *NO_WORK}.union(*DEPENDS_ON.values()))
ARGUMENTS = ("1", "1.0", "True")

MAIN = """
import os, sys
sys.path.append(os.path.abspath("../site-packages"))
{steps}
os.environ["LEVEL"] = "<variable>"  # For the plain call.
CALLS = {{name: (globals()[name], <an_argument> if name == "echo" else 7) for name in {names}}}
"""
PIPELINE = """
import json
jobs = {name: step.submit(x) for name, (step, x) in CALLS.items()}
cached = gather.submit(list(jobs.values())).result()
plain = gather([step(x) for step, x in CALLS.values()])
print(json.dumps([cached, plain, {name: job.id for name, job in jobs.items()}]))
"""


class Project(NamedTuple):
    """The files of a pipeline, whose steps are in its script or in a module."""

    chance: random.Random
    is_in_module: bool
    ending: str
    numbers: dict

    def edit(self, count):
        """Make some edits, and return their names. With three values each, old states recur."""
        edits = set(self.chance.sample(EDITS, count))
        for name in sorted(edits):
            self.numbers[name] = self.chance.choice(sorted({1, 2, 3} - {self.numbers[name]}))
        self.write()
        return edits

    def write(self):
        steps = IMPORTS + self._laid_out()
        if self.is_in_module:
            self._write("steps.py", steps)
            steps = "from steps import *"
        self._write("main.py", MAIN.format(steps=steps, names=list(DEPENDS_ON)) + self.ending)
        for path, text in FILES.items():
            self._write(path, text)
        installed = f"../site-packages/gadget-{self.numbers['package']}.0.dist-info"
        if not os.path.exists(installed):
            shutil.rmtree("../site-packages", ignore_errors=True)
            os.makedirs(installed)
            self._write("../site-packages/gadget.py", "VALUE = <package>")

    def _laid_out(self):
        """The steps, with comments and blank lines between them and in another order."""
        chance = random.Random(self.numbers["layout"])
        blocks = STEPS.split("# --\n")
        tasks = [block for block in blocks if "@farside.task" in block]
        chance.shuffle(tasks)
        others = [block for block in blocks if block not in tasks]
        return "".join("\n# A remark.\n" * chance.randrange(3) + each for each in others + tasks)

    def _write(self, path, text):
        text = text.replace("<an_argument>", ARGUMENTS[self.numbers["argument"] - 1])
        text = re.sub(r"<(\w+)>", lambda name: str(self.numbers[name[1]]), text)
        write(path, textwrap.dedent(text))

    def steps_to_redo(self, edits):
        """The steps that some edits may make run again."""
        # A call at the top level of the steps' module may bear on them all, as any package may.
        if "package" in edits or (self.is_in_module and "closure" in edits):
            return set(DEPENDS_ON)
        return {step for step, causes in DEPENDS_ON.items() if causes & edits}


def new_project(seed, *, is_in_module, ending=""):
    project = Project(random.Random(seed), is_in_module, ending, dict.fromkeys(EDITS, 1))
    project.write()
    return project


def check_keys(project, rounds):
    results = {}  # By key.
    earlier = {}  # Keys, by step.
    edits = {"package"}
    for _ in range(rounds):
        with script() as main:
            keys = {name: key_of(step, x).digest for name, (step, x) in main.CALLS.items()}
            for name, (step, x) in main.CALLS.items():
                result = step(x)
                assert results.setdefault(keys[name], result) == result, (name, edits)
        missed = {name for name in keys if keys[name] != earlier.get(name)}
        assert missed == project.steps_to_redo(edits), edits
        earlier = keys
        edits = project.edit(project.chance.randint(1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("is_in_module", [False, True], ids=["script", "module"])
def test_a_key_changes_just_when_its_result_may(home, monkeypatch, is_in_module):
    monkeypatch.setenv("LEVEL", "0")
    seed = int(os.environ.get("TEST_SEED", 0))
    check_keys(new_project(seed, is_in_module=is_in_module), rounds=25)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_module", [False, True], ids=["script", "module"])
def test_a_cached_pipeline_gives_what_a_plain_run_gives(user, monkeypatch, is_in_module):
    # Python takes a file of the same size and second for unchanged.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    seed = int(os.environ.get("TEST_SEED", 0))
    project = new_project(seed + is_in_module, is_in_module=is_in_module, ending=PIPELINE)
    earlier = {}  # Jobs, by step.
    edits = {"package"}
    for _ in range(6):
        cached, plain, jobs = json.loads(user.run("main.py").stdout)
        assert cached == plain, edits
        others = {name for name in jobs if jobs[name] != earlier.get(name)}
        assert others == project.steps_to_redo(edits), edits
        earlier = jobs
        edits = project.edit(5)
