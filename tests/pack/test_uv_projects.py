"""A job's environment is the one that uv would make, and has the files that were locked."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from support import git, wheel, write

import farside

pytestmark = pytest.mark.slow

PROJECT = '[project]\nname = "{}"\nversion = "0"\nrequires-python = ">=3.10"\ndependencies = {}\n'
OUR_INDEX = """
[tool.uv.sources]
alpha = { index = "ours" }
[[tool.uv.index]]
name = "ours"
url = "../private"
explicit = true
"""


@pytest.fixture(autouse=True)
def indexes(home, monkeypatch):
    """A public and a private index, which both have alpha and beta. Alpha needs beta."""
    publish("public", "alpha", "2.0", ["beta"])
    publish("public", "beta", "2.0")
    publish("private", "alpha", "1.0", ["beta"])
    publish("private", "beta", "3.0")
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("UV_DEFAULT_INDEX", Path("../public").resolve().as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(Path("../uv-cache").resolve()))
    git("init", "-q")


def publish(place, name, version, requires=(), code=""):
    """Make a wheel the only one that an index lists for its package, and return its hash."""
    folder = Path(os.environ["FARSIDE_HOME"]).parent / place / name
    made = wheel(folder, name, version, requires, code)
    digest = hashlib.sha256(made.read_bytes()).hexdigest()
    write(folder / "index.html", f'<a href="{made.name}#sha256={digest}">{made.name}</a>')
    return digest


def list_every_wheel(folder):
    """Have a package's page in an index list all its versions."""
    links = [f'<a href="{path.name}">x</a>' for path in Path(folder).glob("*.whl")]
    write(f"{folder}/index.html", "".join(links))


def lock(*words, cwd="."):
    subprocess.run(
        [uv.find_uv_bin(), "lock", "-q", "-p", sys.executable, *words], cwd=cwd, check=True
    )


def versions(*names, **options):
    """The versions that a job has of some packages; None for one that it lacks."""

    def look():
        import importlib.util

        return [importlib.util.find_spec(name) and __import__(name).VERSION for name in names]

    return farside.task(look, **options).run()


@pytest.mark.parametrize("file", ["pyproject.toml", "uv.lock"])
def test_an_explicit_index_serves_its_package_and_no_other(file):
    write("pyproject.toml", PROJECT.format("mine", ["alpha"]) + OUR_INDEX)
    if file == "uv.lock":
        lock()
        publish("public", "alpha", "1.0", code="VERSION = 'an impostor'")
    assert versions("alpha", "beta", packages=file) == ["1.0", "2.0"]


def test_an_index_that_is_not_defined_is_refused():
    write("pyproject.toml", PROJECT.format("mine", ["alpha"]) + OUR_INDEX.partition("[[")[0])
    with pytest.raises(farside.SpecError, match=r"alpha is to come from the index 'ours'"):
        versions(packages="pyproject.toml")


@pytest.mark.parametrize("is_locked", [False, True])
def test_an_extra_of_a_project_that_is_not_installed(is_locked):
    extras = "[project.optional-dependencies]\ntrain = ['mine[data]']\ndata = ['alpha']\n"
    write("pyproject.toml", PROJECT.format("mine", []) + extras + OUR_INDEX)
    if is_locked:
        lock()
    assert versions("alpha", packages=".[train]") == ["1.0"]
    with pytest.raises(farside.SpecError, match="trian"):
        versions(packages=".[trian]")


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_member_of_a_workspace(is_locked, monkeypatch):
    members = "[tool.uv.workspace]\nmembers = ['parts/*']\n"
    write("pyproject.toml", PROJECT.format("root", []) + members + OUR_INDEX)
    sibling = "[tool.uv.sources]\nshared = { workspace = true }\n"
    write("parts/app/pyproject.toml", PROJECT.format("app", ["shared"]) + sibling)
    write("parts/shared/pyproject.toml", PROJECT.format("shared", ["alpha"]))
    if is_locked:
        lock()
        publish("public", "beta", "2.5")
        list_every_wheel("../public/beta")
    monkeypatch.chdir("parts/app")
    assert versions("alpha", "beta", packages="pyproject.toml") == ["1.0", "2.0"]


def test_a_lock_brings_the_extras_and_groups_that_are_installed_here():
    publish("public", "pytest", pytest.__version__)
    publish("public", "absent", "1.0")
    more = "[dependency-groups]\ncheck = ['pytest']\nother = ['absent']\ndev = ['beta']\n"
    write("pyproject.toml", PROJECT.format("mine", []) + more)
    lock()
    planned = farside.command("true", packages="uv.lock").plan()._json()["packages"]
    assert planned == ["beta==2.0", f"pytest=={pytest.__version__}"]


def test_uvs_overrides_and_default_groups_hold_with_no_lock():
    settings = "[dependency-groups]\ndev = ['alpha']\n[tool.uv]\noverride-dependencies = ['beta<1']"
    publish("public", "alpha", "2.0", ["beta>=2"])
    publish("public", "beta", "0.5")
    write("pyproject.toml", PROJECT.format("mine", []) + settings)
    assert versions("alpha", "beta", packages="pyproject.toml") == ["2.0", "0.5"]


def test_a_scripts_own_lock_holds():
    write("main.py", "# /// script\n# dependencies = ['beta']\n# ///\n")
    lock("--script", "main.py")
    assert farside.command("true", packages="main.py").plan()._json()["packages"] == ["beta==2.0"]


LOCKS = {
    "uv.lock": None,
    "requirements.txt": "beta==2.0 \\\n    --hash=sha256:{}",
    "Pipfile.lock": '{{"default": {{"beta": {{"version": "==2.0", "hashes": ["sha256:{}"]}}}}}}',
    "poetry.lock": '[[package]]\nname = "beta"\nversion = "2.0"\nfiles = [{{hash = "sha256:{}"}}]',
    "pylock.toml": '[[packages]]\nname = "beta"\nversion = "2.0"\n'
    'wheels = [{{name = "beta-2.0-py3-none-any.whl", hashes = {{sha256 = "{}"}}}}]',
}


@pytest.mark.parametrize("file", LOCKS)
def test_a_file_that_is_not_the_locked_one_is_not_installed(file):
    write("pyproject.toml", PROJECT.format("mine", ["beta"]))
    digest = publish("public", "beta", "2.0")
    (genuine,) = Path("../public/beta").glob("*.whl")
    contents = genuine.read_bytes()
    if LOCKS[file]:
        write(file, LOCKS[file].format(digest))
    else:
        lock()
    publish("public", "beta", "2.0", code="VERSION = 'changed'")
    with pytest.raises(farside.JobFailed, match="Hash mismatch for `beta"):
        versions("beta", packages=file)
    genuine.write_bytes(contents)
    write("../public/beta/index.html", f'<a href="{genuine.name}">x</a>')
    assert versions("beta", packages=file) == ["2.0"]


def test_a_package_that_was_left_out_is_named_and_tried_again(home):
    write("r.txt", "beta\nlate @ file:///conda/build")  # Which is optional.
    task = farside.command(["python", "-c", "import beta"], packages="r.txt")
    for _ in range(2):
        assert "lacks late, which could not be installed" in task.submit().wait().message
    assert len(list(home.glob("environments/*/bin"))) == 1
    publish("public", "late", "1.0")
    assert "late" not in task.submit().wait().message
    assert versions("late", packages="r.txt") == ["1.0"]


@pytest.mark.parametrize("file", ["pyproject.toml", "uv.toml"])
def test_a_projects_index_comes_before_those_of_pip(file, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", Path("../public").resolve().as_uri())
    write("pyproject.toml", PROJECT.format("mine", ["alpha"]))
    table = "[[index]]" if file == "uv.toml" else "[[tool.uv.index]]"
    with open(file, "a") as settings:
        settings.write(f'{table}\nurl = "../private"\n')
    assert versions("alpha", packages="pyproject.toml") == ["1.0"]


def test_a_lock_that_lacks_a_new_dependency_is_refused():
    write("pyproject.toml", PROJECT.format("mine", ["beta"]))
    lock()
    for needs in (["beta", "alpha"], ["beta>2"]):
        write("pyproject.toml", PROJECT.format("mine", needs))
        with pytest.raises(farside.SpecError, match=f"the dependency {needs[-1]}; run `uv lock`"):
            versions(packages="uv.lock")


def test_a_lock_is_read_whatever_version_of_uv_the_project_requires():
    groups = "[dependency-groups]\nmore = ['alpha']\n[tool.uv]\ndefault-groups = ['more']\n"
    text = PROJECT.format("mine", ["beta"]) + groups
    write("pyproject.toml", text)
    lock()
    write("pyproject.toml", text + "required-version = '==0.1'")
    assert versions("alpha", "beta", packages="uv.lock") == ["2.0", "2.0"]


def test_each_of_two_conflicting_extras_has_its_own_source():
    settings = """
        [project.optional-dependencies]
        cpu = ["alpha"]
        gpu = ["alpha"]
        [tool.uv]
        conflicts = [[{ extra = "cpu" }, { extra = "gpu" }]]
        """
    index = OUR_INDEX.replace('{ index = "ours" }', '[{ index = "ours", extra = "cpu" }]')
    write("pyproject.toml", PROJECT.format("mine", []) + settings + index)
    lock()
    assert versions("alpha", packages=".[cpu]") == ["1.0"]
    assert versions("alpha", packages=".[gpu]") == ["2.0"]


def test_uvs_way_of_resolving_holds_with_no_lock():
    wheel("../public/beta", "beta", "0.5")
    list_every_wheel("../public/beta")
    write("pyproject.toml", PROJECT.format("mine", ["beta"]) + "[tool.uv]\nresolution = 'lowest'")
    assert versions("beta", packages="pyproject.toml") == ["0.5"]


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_project_that_is_not_installed_has_its_code_version_and_commands(is_locked):
    more = "[project.scripts]\ntool = 'mine:main'\n[build-system]\nrequires = []\n"
    write("pyproject.toml", PROJECT.format("mine", ["beta"]) + more)
    write(
        "src/mine/__init__.py",
        "from importlib.metadata import version\nmain = lambda: print(version('mine'))",
    )
    if is_locked:
        lock()
    job = farside.command(["tool"], packages="uv.lock" if is_locked else "pyproject.toml").submit()
    assert list(job.logs(follow=True)) == ["0"]
