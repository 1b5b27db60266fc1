"""Sets up a virtual environment in the checkout, and runs something in it. Needs only Python.

python3 scripts/dev.py example     train a model as a job
python3 scripts/dev.py test        run the tests; further arguments go to pytest
python3 scripts/dev.py testbed     as root: install and start real services, and run every test
python3 scripts/dev.py programs    as root: compare real programs' plain runs with their jobs
python3 scripts/dev.py faults      as root: 1,000 faults on the testbed; --help has the options
python3 scripts/dev.py faults-table   add up its pieces, and rewrite docs/internals/faults.md
python3 scripts/dev.py guest       as root: the tests in virtual machines: systemd, NFS, cloud-init
python3 scripts/dev.py lint        ruff, mypy and the import contracts
python3 scripts/dev.py docs        build the manual into site/; `docs serve` shows it at localhost
python3 scripts/dev.py benchmark   measure, and rewrite the table in docs/internals/performance.md
python3 scripts/dev.py benchmark-targets   the same for the targets of the testbed
python3 scripts/dev.py pip ...     pip, in the environment of the first eight
python3 scripts/dev.py gpu         the tests that need a real GPU; it installs nothing
"""

import hashlib
import os
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EDITABLE = ["--no-compile", "--constraint", "constraints.txt", "--editable"]
PYTEST = ["-m", "pytest", "--numprocesses=3", "--dist=worksteal"]
GUEST_TESTS = ["tests/end_to_end/test_guest.py", "tests/backends/cloud/test_real_boot.py"]
# For each job: what to install, and the arguments of each Python to run.
JOBS = {
    "example": ([*EDITABLE, ".[examples]"], [["examples/train.py"]]),
    "test": ([*EDITABLE, ".[test]"], [PYTEST]),
    "testbed": ([*EDITABLE, ".[test]"], [[*PYTEST, "--dist=loadgroup", "--testbed", "-m", ""]]),
    "programs": (
        [*EDITABLE, ".[programs]"],
        [[*PYTEST, "--dist=loadgroup", "--testbed", "-m", "", "tests/end_to_end/test_programs.py"]],
    ),
    "faults": ([*EDITABLE, ".[test]"], [["tests/run_campaign.py", "run"]]),
    "faults-table": ([*EDITABLE, ".[test]"], [["tests/run_campaign.py", "table"]]),
    "guest": (
        [*EDITABLE, ".[test]"],
        [
            ["tests/guest.py", "tests/backends/test_conformance.py::TestLocal"],
            ["-m", "pytest", "--testbed", "-m", "", *GUEST_TESTS],
        ],
    ),
    "lint": (
        [*EDITABLE, ".[lint]"],
        [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-m", "mypy", "--platform=darwin"],
            ["-c", "from importlinter.cli import lint_imports_command as lint; lint()"],
        ],
    ),
    "docs": ([*EDITABLE, ".[docs]"], [["-m", "mkdocs"]]),
    "benchmark": (["--requirement", "benchmarks/requirements.txt", "."], [["-m", "benchmarks"]]),
    "benchmark-targets": (
        [*EDITABLE, ".[test]", "submitit==1.5.4", "torch==2.13.0"],
        [["-m", "benchmarks.targets"]],
    ),
    "pip": ([*EDITABLE, "."], [["-m", "pip"]]),
}
GPU_TESTS_SECONDS = 570
GPU_TESTS_IMPORT = [
    "torch",
    "pytest",
    "hypothesis",
    "psutil",
    "click",
    "cloudpickle",
    "packaging",
    "pathspec",
    "platformdirs",
    "rich",
]


def run(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def run_gpu_tests(*arguments):
    """Run the tests that need an NVIDIA card, on this checkout and with this Python's packages."""
    source = str(ROOT / "src")
    sys.path.insert(0, source)
    from farside.model.errors import TargetError
    from farside.node.gpus import find_gpus

    try:
        gpus = find_gpus(os.environ)
    except TargetError as problem:
        sys.exit(str(problem))
    if not any(gpu.id.startswith("GPU-") for gpu in gpus):
        print("Skipped: this machine has no whole NVIDIA card.")
        return
    if missing := [name for name in GPU_TESTS_IMPORT if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; use a Python that has them.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source, os.getenv("PYTHONPATH")]))
    tests = [sys.executable, "-m", "pytest", "-m", "", "tests/node/test_real_gpu.py", *arguments]
    # An interrupt has pytest end its jobs, and report what it has found.
    run("timeout", "--signal=INT", "--kill-after=20", str(GPU_TESTS_SECONDS), *tests)


def main(job=None, *arguments):
    if job == "gpu":
        run_gpu_tests(*arguments)
        return
    if job not in JOBS:
        sys.exit(__doc__)
    requirements, commands = JOBS[job]
    measuring = job == "benchmark"  # With its peers, and farside installed as users have it.
    folder = ROOT / (".venv-benchmarks" if measuring else os.environ.get("VENV", ".venv"))
    python = folder / "bin/python"
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    installed = folder / f".{job}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if measuring or not installed.exists():
        print(f"Installing into {folder.name} ...", file=sys.stderr, flush=True)
        run(python, "-m", "pip", "install", "--quiet", *requirements)
        installed.touch()
    if job == "docs":
        arguments = arguments or ("build",)
    inside = []
    if job in ("testbed", "programs", "faults", "benchmark-targets"):
        run("testbed/testbed", "up")
        inside = ["testbed/testbed", "enter" if job == "faults" else "exec", "--"]
    if job == "guest":
        run("testbed/testbed", "up", "guest", "rented")
        inside = ["testbed/testbed", "exec", "--"]
    for command in commands:
        run(*inside, python, *command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
