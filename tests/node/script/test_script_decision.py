"""Which commands may start warm, and which libraries are then imported ahead."""

import pytest

from farside.node.script.decision import script_command, variables_allow_warm_start
from farside.node.script.leading_imports import leading_imports


def ahead(files, command="python main.py"):
    def read(path):
        text = files.get(path.removeprefix("/project/"))
        return None if text is None else text.encode()

    found = leading_imports(script_command(command.split()), "/project", ["/project"], read)
    return " ".join(found.libraries)


@pytest.mark.parametrize(
    ("script", "libraries"),
    [
        ('"""Text."""\nfrom __future__ import annotations\nimport os, numpy as np', "numpy"),
        ("import torch\nimport json\nimport pandas", "torch pandas"),
        (
            "from sklearn.svm import SVC\nfrom sklearn import tree",
            "sklearn sklearn.svm sklearn.tree",
        ),
        (
            "import torch.nn.functional as F\nfrom numpy.random import rand",
            "torch numpy numpy.random",
        ),
        ("__version__ = '1'\nimport numpy", "numpy"),
        ("import numpy\nprint()\nimport torch", "numpy"),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport numpy", ""),
        ("import sys\nsys.dont_write_bytecode = True\nimport numpy", ""),
        ("lazy import numpy", ""),
        ("import comet_ml\nimport torch", ""),
        ("import sqlite3\nimport torch", ""),
        ("from torch.utils import tensorboard\nimport pandas", "torch"),
        ("try:\n    import torch\nexcept ImportError:\n    pass", ""),
        ("def main():\n    import torch", ""),
        ("from . import sibling\nimport torch", ""),
        ("import torch\nthis is not (Python", ""),
        ("import torch\n\0", ""),
    ],
)
def test_only_the_leading_imports_are_made_ahead(script, libraries):
    assert ahead({"main.py": script}) == libraries


@pytest.mark.parametrize(
    ("own", "libraries"),
    [
        ("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''", ""),
        ("import sys\nsys.path.insert(0, 'vendor')", ""),
        ("import torch\nclass Net(torch.nn.Module): pass", "torch"),
        ("import torch\nimport own", "torch numpy"),
        ("RATE = 0.1", "numpy"),
    ],
)
def test_a_projects_module_is_followed_as_far_as_it_only_imports(own, libraries):
    assert ahead({"main.py": "import own\nimport numpy", "own.py": own}) == libraries


@pytest.mark.parametrize(
    ("module", "init", "libraries"),
    [
        ("pkg", "", "pandas"),
        ("pkg.train", "", "numpy"),
        ("pkg.train", None, "numpy"),
        ("pkg.train", "from . import model", "torch"),
        ("pkg", "from .model import Net", "torch"),
        ("pkg.train", "configure()", ""),
        ("pkg.train", "from . import compiled", ""),
        ("pkg.absent", "", ""),
    ],
)
def test_a_module_comes_after_its_packages(module, init, libraries):
    files = {
        "pkg/__init__.py": init,
        "pkg/__main__.py": "import pandas",
        "pkg/train.py": "import numpy",
        "pkg/model.py": "import torch\nclass Net: pass",
    }
    assert ahead(files, f"python -m {module}") == libraries


@pytest.mark.parametrize(
    ("command", "is_script"),
    [
        ("python a.py -m b", True),
        ("/env/bin/python3.12 -u -m a", True),
        ("python", False),
        ("python -m", False),
        ("python -O a.py", False),
        ("python -X importtime a.py", False),
        ("python -c a.py", False),
        ("python a.zip", False),
        ("./a.py", False),
        ("ipython a.py", False),
    ],
)
def test_only_a_plain_python_runs_a_script_warm(command, is_script):
    assert bool(script_command(command.split())) == is_script


@pytest.mark.parametrize(
    ("variables", "allowed"),
    [
        ({"PYTHONPATH": "src", "PYTHON_VERSION": "3.12", "LD_LIBRARY_PATH": "/cuda:"}, True),
        ({"PYTHONUNBUFFERED": ""}, False),
        ({"PYTHONINSPECT": "1"}, False),
        ({"PYTHONSAFEPATH": "1"}, False),
        ({"LD_LIBRARY_PATH": "/cuda:lib"}, False),
        ({"LD_PRELOAD": "/profiler.so"}, False),
        ({"COVERAGE_PROCESS_START": ".coveragerc"}, False),
        ({"TORCH_LOGS_OUT": "torch.log"}, False),
    ],
)
def test_some_variables_need_a_python_of_the_jobs_own(variables, allowed):
    assert variables_allow_warm_start({"PYTHONUNBUFFERED": "1", **variables}) == allowed
