"""Which files travel. Nothing here needs a container."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import git, write

import farside
from farside.client.command_payload import command_payload
from farside.client.function_payload import function_payload
from farside.client.targets import current_home
from farside.model.environment import name_of
from farside.model.record import Destination
from farside.model.spec import parse_options, spec_of
from farside.node.runner.project_copy import snapshot_files
from farside.pack.import_graph import mentions
from farside.pack.project_bundle import ProjectBundle


def bundle_of(command, options, bare=False):
    """The bundle of a command for another machine, which with `bare` has no packages."""
    cwd = os.getcwd()
    no_arguments = [[((), {})]]
    references = command_payload(command, no_arguments, cwd, os.environ).references
    spec = spec_of(parse_options(options))
    destination = Destination(copied=True, other_python=True, bare=bare)
    return ProjectBundle(current_home(), cwd, references, spec, destination)


def packed(*words, **options):
    return bundle_of(words or ["true"], options).code()


def travelling(*words, **options):
    """The entries of the files that travel with a command, by relative path."""
    files = snapshot_files(packed(*words, **options), current_home().blobs)
    return {os.path.relpath(path): entry for path, entry in files.items()}


@pytest.fixture(params=["git", "no git"])
def project(request, home):
    write("pyproject.toml", "")
    if request.param == "git":
        git("init", "-q")


def test_what_git_would_add_travels(project):
    write(".gitignore", "dataset/*\n*.log\n!keep.log\n")
    write("sub/.gitignore", "/local.txt\n")
    write(".farsideignore", "docs/\n*.png\n")
    write("sub/.farsideignore", "!logo.png\n")
    kept = ["pkg/utils/dataset/__init__.py", "keep.log", "sub/deep/local.txt", "sub/logo.png"]
    kept += [".env.example", "node_modules/x.js", "a b/é\n.txt"]
    left = ["dataset/x.csv", "run.log", "sub/local.txt", "docs/a.md", "plot.png", "a/__pycache__/x"]
    left += [".env", "sub/.env.local", "venv/pyvenv.cfg", "venv/lib/x.py", "c/conda-meta/history"]
    for name in (*kept, *left):
        write(name, name)
    rules = [".gitignore", "sub/.gitignore", ".farsideignore", "sub/.farsideignore"]
    assert travelling().keys() == {*kept, *rules, "pyproject.toml"}


def test_run_bits_and_links_travel_and_pipes_do_not(project):
    write("run.sh", "#!/bin/sh").chmod(0o755)
    os.utime(write("old.txt", "1970"), (0, 0))
    Path("loop").symlink_to(".")
    Path("dangling").symlink_to("/no/such/place")
    os.mkfifo("pipe")
    files = travelling()
    assert files.keys() == {"pyproject.toml", "run.sh", "old.txt", "loop", "dangling"}
    assert (files["run.sh"]["executable"], files["old.txt"]["executable"]) == (True, False)
    assert (files["loop"], files["dangling"]) == ({"link": "."}, {"link": "/no/such/place"})


def test_gits_index_and_nested_repositories_decide_with_the_disk(home):
    git("init", "-q")
    for name in ("forced.log", "deleted.txt", "moved/a.txt", "inner/b.txt", "inner/c.tmp"):
        write(name, name)
    git("init", "-q", "inner")
    write("inner/.gitignore", "*.tmp")
    write(".gitignore", "*.log")
    git("add", "-f", "forced.log", "deleted.txt", "moved")
    os.unlink("deleted.txt")
    os.rename("moved", "../elsewhere")
    os.symlink("../elsewhere", "moved")
    expected = {"forced.log", ".gitignore", "moved", "inner/b.txt", "inner/.gitignore"}
    assert travelling().keys() == expected


def test_one_edit_stores_one_file(project, home):
    for number in range(20):
        write(f"f{number}.txt", str(number))
    first = packed()
    before = set(os.listdir(home / "blobs"))
    assert packed() == first
    write("f7.txt", "x")  # The same size, and very likely within the clock's same tick.
    second = packed()
    new = set(os.listdir(home / "blobs")) - before - {second.snapshot}
    assert [(home / "blobs" / name).read_text() for name in new] == ["x"]


def test_a_new_ignore_file_holds_for_files_that_were_stored_before(project):
    for number in range(20):
        write(f"f{number}.txt", str(number))
    packed()
    write(".farsideignore", "f1*")
    assert len(travelling()) == 11


def test_a_large_project_is_refused_with_its_largest_paths(project, home):
    for name, size in {"data/raw/a.bin": 200, "data/raw/b.bin": 100, "model.pt": 50}.items():
        os.truncate(write(name, ""), size * 2**20)
    with pytest.raises(farside.SpecError) as refusal:
        packed()
    assert "350 MiB, and at most 250 MiB" in str(refusal.value)
    assert "data/raw/ (300 MiB), model.pt (50 MiB)." in str(refusal.value)
    assert not (home / "blobs").exists()
    write(".farsideignore", "data")
    with pytest.raises(farside.SpecError, match="at most 10 MiB"):
        packed(max_project_size="10M")
    assert "model.pt" in travelling()


def test_the_state_folder_stays(project, monkeypatch):
    monkeypatch.setenv("FARSIDE_HOME", "state")
    assert travelling().keys() == travelling().keys() == {"pyproject.toml"}


def test_with_no_project_only_what_is_imported_travels(home):
    write("train.py", "import helper, json\nprint('secrets')\ndef f():\n    from pkg import a")
    write("helper.py", "from space.inner import (\n    one as uno,  # first\n    two,\n)")
    for name in ("pkg/__init__.py", "pkg/table.csv", "space/inner/one.py", "space/inner/two.py"):
        write(name, "")
    for name in ("secrets.py", "taxes.pdf", "space/inner/three.py"):
        write(name, "")
    assert travelling("python", "train.py").keys() == {
        "train.py",
        "helper.py",
        "pkg/__init__.py",
        "pkg/table.csv",
        "space/inner/one.py",
        "space/inner/two.py",
    }


def test_code_from_outside_the_project_travels_if_imported(project, monkeypatch):
    write("../lib/shared/__init__.py", "")
    write("../lib/unrelated.py", "")
    write("../real.py", "")
    os.symlink("../real.py", "linked.py")
    write("main.py", "import shared, linked")
    monkeypatch.setenv("PYTHONPATH", "../lib")
    outside = {name for name in travelling("python", "main.py") if name.startswith("..")}
    assert outside == {"../lib/shared/__init__.py", "../real.py"}
    assert packed("python", "main.py").path == [os.path.realpath("../lib")]


def test_an_input_is_not_counted_or_sent_twice(project):
    os.truncate(write("big/a.bin", ""), 300 * 2**20)
    write("docs/conda-meta-notes/a.md", "")
    kept = travelling(inputs={"big": os.path.realpath("big")}).keys()
    assert kept == {"pyproject.toml", "docs/conda-meta-notes/a.md"}


def test_an_imported_module_travels_though_git_ignores_it(project):
    write(".gitignore", "*_pb2.py\nprivate.py\n")
    write(".farsideignore", "private.py\n")
    for name in ("__init__.py", "clock_pb2.py", "unused_pb2.py", "private.py"):
        write(f"rpc/{name}", "")
    write("main.py", "from rpc import clock_pb2, private")
    sent = {name for name in travelling("main.py") if name.startswith("rpc/")}
    assert sent == {"rpc/__init__.py", "rpc/clock_pb2.py"}


def test_an_import_in_a_docstring_is_not_certain():
    text = '"""Use it so:\n\nimport torch\n"""\nimport numpy\n'
    assert mentions(text).modules == {"torch": False, "numpy": True}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("options", [{}, {"packages": "main.py"}])
def test_a_scripts_own_block_names_its_packages(project, home, options, newline):
    write("requirements.txt", "rich\n")
    block = ["# /// script", "# dependencies = [", '#   "tqdm>=4",', "# ]", "# ///", "print(1)"]
    Path("main.py").write_bytes(newline.join(block).encode("utf-8-sig"))
    blob = bundle_of(["main.py"], options, bare=True).environment()
    environment = json.loads((home / "blobs" / blob).read_text())
    assert environment["required"] == ["tqdm>=4"]


@pytest.mark.parametrize("name", ["environment.yml", "setup.py", "s.py"])
def test_a_file_is_never_taken_for_a_packages_name(home, name):
    write("s.py", "import numpy\n")
    with pytest.raises(farside.SpecError, match=f"cannot read packages from {name}"):
        farside.command("true", packages=name).submit()


def test_an_exclamation_mark_takes_back_what_git_ignores(project):
    write(".gitignore", "*.pkl\ndata/\n")
    for name in ("vocabulary.pkl", "sub/vocabulary.pkl", "other.pkl"):
        write(name, "")
    for name in ("data/labels/a.txt", "data/images/a.png", "data/vocabulary.pkl"):
        write(name, "")
    assert not [name for name in travelling() if name.endswith(".pkl")]
    Path(".farsideignore").write_bytes("!vocabulary.pkl\r\n!data/labels/\r\n".encode("utf-8-sig"))
    added = {name for name in travelling() if name.endswith((".pkl", ".txt", ".png"))}
    assert added == {"vocabulary.pkl", "sub/vocabulary.pkl", "data/labels/a.txt"}


def preview(code):
    write("main.py", code)
    return bundle_of(["main.py"], {}, bare=True).preview()


@pytest.mark.parametrize(
    ("library", "code", "companion"),
    [
        ("hydra_plugins.hydra_colorlog", "import hydra", "hydra-colorlog"),
        ("pyarrow", "import pandas", "pyarrow"),
        ("fsspec", "import fsspec", "aiohttp"),
        ("sklearn", "from sklearn import datasets; datasets.load_iris(as_frame=True)", "pandas"),
        ("torch", "import torch", "numpy"),
        ("torch", "from torch.utils.tensorboard import SummaryWriter", "tensorboard"),
        ("accelerate", "from transformers import Trainer", "accelerate"),
    ],
)
def test_what_a_library_loads_by_itself_comes_too(project, library, code, companion):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    assert companion in map(name_of, preview(code).environment.optional)


def test_no_large_framework_or_test_tool_comes_on_a_guess(project):
    environment = preview("import optuna, pandas, sklearn").environment
    assert not {"torch", "jax", "pytest", "mypy"} & set(map(name_of, environment.optional))


def test_a_plan_lists_the_packages_and_files_and_stores_nothing(project, engines, home, user):
    write("main.py", "import tqdm")
    write("id_ed25519", "")
    text = user.farside("plan", "--on", "docker", "main.py").stdout
    assert re.search(r"(?m)^packages +tqdm==", text)
    assert re.search(r"(?m)^files +2 files, 11 B: main.py, pyproject.toml$", text)
    assert "credentials: id_ed25519" in text
    planned = user.json("plan", "--on", "docker", "main.py")
    assert planned["files"][0] == {"path": "main.py", "size": 11}
    assert not (home / "blobs").exists()


def test_the_finders_files_stay_behind(project):
    for name in ("conf/a.yaml", "conf/._a.yaml", "conf/.DS_Store", ".DS_Store", "a._b.py"):
        write(name, "")
    names = travelling().keys()
    assert {"conf/a.yaml", "a._b.py"} <= names
    assert not {"conf/._a.yaml", "conf/.DS_Store", ".DS_Store"} & names


def test_a_module_is_required_if_any_part_of_a_function_counts_on_it(home):
    # Many, since the parts of a function are kept in a set.
    lines = ["def work():"]
    for number in range(20):
        lines += [
            f"    def needs_{number}(): import module_{number}",
            f"    def tries_{number}():",
            f"        try: import module_{number}, extra",
            "        except ImportError: pass",
        ]
    namespace = {"__name__": "__main__"}
    exec("\n".join(lines), namespace)
    payload = function_payload(namespace["work"], [[((), {})]], os.getcwd(), "", current_home())
    modules = payload.references.modules
    assert all(modules[f"module_{number}"] for number in range(20))
    assert not modules["extra"]
