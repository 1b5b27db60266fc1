"""Which packages a job gets. `local` builds them too, so only some of this needs Docker."""

import os
import site
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import uv
from support import User, fake_nvidia, git, wheel, write

import farside
from farside.client.targets import current_home
from farside.node.machine import pin_to_cores, usable_cores
from farside.node.staging.indexes import Indexes
from farside.node.staging.precompile import should_precompile_packages
from farside.pack.environment import PackageChooser
from farside.pack.indexes import user_indexes
from farside.pack.lockfiles import read_packages_option
from farside.state.home import Home
from farside.state.staging_spec import Engine, Staging

VERSIONS = "import sys; print(*(__import__(name).VERSION for name in sys.argv[1:]))"


@pytest.fixture
def wheels(home):
    """A folder with alpha, beta and gamma, each in two versions. Alpha needs beta."""
    for version in ("1.0", "2.0"):
        wheel("../wheels", "alpha", version, ["beta", "maconly; sys_platform == 'darwin'"])
        wheel("../wheels", "beta", version)
        wheel("../wheels", "gamma", version)
    return Path("../wheels").resolve()


@pytest.fixture
def caller(wheels, engines):
    """A user whose Python has farside, and version 1.0 of each of those."""

    def install(*words):
        command = [uv.find_uv_bin(), "pip", "install", "-q", "--no-index", "-f", wheels, *words]
        subprocess.run([*command, "-p", user.python], check=True)

    subprocess.run([uv.find_uv_bin(), "venv", "-q", "-p", sys.executable, "../env"], check=True)
    user = User(str(Path("../env").resolve() / "bin/python"))
    user.site = next(Path("../env").resolve().glob("lib/*/site-packages"))
    write(user.site / "outer.pth", f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    user.install = install
    install("alpha==1.0", "beta==1.0", "gamma==1.0")
    write("pyproject.toml", "")
    return user


def in_docker(user, *words, **options):
    return user.farside("run", "--on", "docker", *words, **options)


def chosen(*packages, gpu=False):
    """The environment that a Linux job would get for the option `packages`."""
    chooser = PackageChooser(
        current_home(), read_packages_option(packages, os.getcwd()), os.getcwd()
    )
    return chooser.choose(gpu=gpu, linux=True, like_here=False)


def test_packages_are_added_to_this_python(wheels, home):
    def look():
        import alpha
        import beta
        import psutil

        return alpha.VERSION, beta.VERSION, psutil.__file__

    task = farside.task(look, packages=["alpha<2"])
    jobs = [task.submit() for _ in range(4)]
    assert {job.result() for job in jobs} == {("1.0", "2.0", find_spec("psutil").origin)}
    built = [path for path in (home / "environments").glob("[!.]*") if path.is_dir()]
    assert len(built) == 1


def test_packages_are_precompiled_where_a_job_cannot_compile_or_would_be_slower(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    on_host = Staging(key="", helper="")
    assert not should_precompile_packages(on_host, cpus=2)
    assert should_precompile_packages(on_host, cpus=32)
    assert should_precompile_packages(on_host._replace(runs_here=False), cpus=2)
    assert should_precompile_packages(on_host._replace(engine=Engine("docker", "python")), cpus=2)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert should_precompile_packages(on_host, cpus=2)


@pytest.mark.slow
def test_a_small_machine_compiles_only_what_a_job_imports(wheels, home, request):
    request.addfinalizer(partial(pin_to_cores, usable_cores()))
    pin_to_cores(usable_cores()[:2])
    farside.command(["python", "-c", "import alpha"], packages=["alpha", "gamma"]).run()
    compiled = (home / "environments").glob("[!.]*/lib/*/site-packages/__pycache__/[!_]*")
    assert [path.name.partition(".")[0] for path in compiled] == ["alpha"]
    assert not list(home.glob("kits/*/farside/cli/__pycache__"))


@pytest.mark.slow
def test_a_job_that_may_write_no_bytecode_finds_its_packages_compiled(wheels, home, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    farside.command(["python", "-c", "import alpha"], packages=["alpha"]).run()
    assert list(home.glob("environments/*/lib/*/site-packages/__pycache__/alpha.*"))


@pytest.mark.slow
def test_a_package_that_cannot_be_installed_is_named(wheels):
    fake_nvidia("NVIDIA L4")
    job = farside.command(["true"], packages=["alpha", "no-such-thing"], gpus=1).submit()
    status = job.wait()
    assert (status.reason, status.exit_code) == ("setup", 125)
    assert "no-such-thing was not found" in status.message
    assert job._handle._progress.granted is None


@pytest.mark.slow
def test_set_up_holds_no_resources_and_can_be_cancelled(home):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as silent:
        write("slow.txt", f"-f http://127.0.0.1:{silent.getsockname()[1]}/\nalpha")
        job = farside.command(["true"], packages="slow.txt", cpus=2).submit()
        connection, _ = silent.accept()
        assert farside.task(lambda: 1, cpus=2).run() == 1
        assert (job.status().state, job.status().message) == ("queued", "Building its environment.")
        job.cancel()
        with connection:
            while connection.recv(4096):  # Until uv is gone.
                pass
    assert job.status().state == "cancelled"


def test_a_laptops_requirements_suit_linux(home):
    write("more.txt", "tqdm>=4 \\\n    --hash=sha256:00\n")
    text = """
        --extra-index-url https://example.org/whl/cpu
        -r more.txt  # nested
        numpy @ file:///croot/numpy_and_numpy_base_1708638617955/work
        pyobjc-core==10.1
        tensorflow-macos==2.15.0
        Torch==2.9.0+cpu
        jax
        farside>=0.1
    """
    Path("requirements.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    plain = chosen("requirements.txt")
    cuda = chosen("requirements.txt", gpu=True)
    assert plain.required == ["jax", "tensorflow==2.15.0", "torch==2.9.0", "tqdm>=4"]
    assert plain.optional == [f"numpy=={__import__('numpy').__version__}"]
    assert cuda.required[:3] == [
        "jax[cuda12]",
        "tensorflow[and-cuda]==2.15.0",
        "torch!=2.9.0+cpu,==2.9.0",
    ]
    assert "UV_INDEX" in Indexes(plain.indexes, gpu=False).variables()
    assert "UV_INDEX" not in Indexes(cuda.indexes, gpu=True).variables()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("numpy\nnumpy=1.2", "line 2: 'numpy=1.2' is not a requirement"),
        ("-r r.txt", "line 1: r.txt is missing, or includes this file again"),
        ("--nonsense", "line 1: --nonsense is not an option"),
        ("./nowhere", "line 1: there is no file or folder"),
    ],
)
def test_a_wrong_requirements_file_is_refused_by_line(home, text, message):
    write("r.txt", text)
    with pytest.raises(farside.SpecError, match=message):
        farside.command(["true"], packages="r.txt").submit()


def test_index_settings_come_from_pip_and_uv(home, monkeypatch):
    pip = write("pip.conf", "[global]\nindex_url = https://a/\nextra-index-url =\n  https://b/\n")
    table = write("uv.toml", '[[index]]\nname = "my-c"\nurl = "https://c/"')
    settings = {"PIP_CONFIG_FILE": str(pip), "UV_CONFIG_FILE": str(table), "PIP_TRUSTED_HOST": "b"}
    monkeypatch.setenv("UV_INDEX_MY_C_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_C_PASSWORD", "p@ss")
    found = Indexes(user_indexes(settings), gpu=False).variables()
    assert found["UV_DEFAULT_INDEX"] == "https://a/"
    assert found["UV_INDEX"].startswith("https://me:p%40ss@c/ ")
    assert found["UV_INDEX"].endswith(" https://b/")
    assert found["UV_INSECURE_HOST"] == "b"


def test_own_package_and_scikit_learn_need_no_setting(engines, index, user):
    import sklearn

    git("init", "-q")
    write("mine/__init__.py", "from sklearn import __version__, linear_model")
    program = """
        import farside, mine

        def fit():
            return mine.linear_model.LinearRegression().fit([[1], [2]], [2, 4]), mine.__version__

        model, version = farside.task(fit, on="docker").run()
        print(round(model.coef_[0]), version)
    """
    assert user.script(program).stdout == f"2 {sklearn.__version__}\n"


def test_imports_come_at_the_callers_versions(caller):
    caller.install(wheel("../elsewhere", "private", "3.0"))
    write(caller.site / "lonely.py", "")
    write(caller.site / "lonely-1.0.dist-info/METADATA", "Name: lonely\nVersion: 1.0\n")
    write(caller.site / "lonely-1.0.dist-info/RECORD", "lonely.py,,\n")
    program = """
        import importlib.util
        import alpha, private
        try:
            import lonely
        except ImportError:
            print(alpha.VERSION, __import__("be" + "ta").VERSION, private.VERSION)
        print(importlib.util.find_spec("gamma"))
    """
    done = in_docker(caller, write("main.py", program))
    assert done.stdout == "1.0 1.0 3.0\nNone\n"
    assert "Left out lonely==1.0" in done.stderr

    failed = in_docker(caller, write("main.py", "import lonely"), status=125)
    assert "failed (setup)" in failed.stderr
    assert "lonely==1.0" in failed.stderr.splitlines()[-1]

    failed = in_docker(caller, write("main.py", "__import__('gam' + 'ma')"), status=1)
    assert "environment has no gamma; install it here and import it" in failed.stderr

    overridden = in_docker(caller, "--packages", "gamma==2.0", "python", "-c", VERSIONS, "gamma")
    assert overridden.stdout == "2.0\n"


LOCKED = '[[package]]\nname = "alpha"\nversion = "2.0"\n[[package]]\nname = "beta"\nversion = "2.0"'
DECLARATIONS = {
    "requirements": ({"requirements.txt": "alpha==2.0"}, "2.0 1.0"),
    "pyproject": ({"pyproject.toml": '[project]\ndependencies = ["alpha>1"]'}, "2.0 1.0"),
    "poetry": (
        {"pyproject.toml": '[tool.poetry.dependencies]\nalpha = "^2"', "poetry.lock": LOCKED},
        "2.0 2.0",
    ),
    "pylock": ({"pylock.toml": LOCKED.replace("package", "packages")}, "2.0 2.0"),
    "pipenv": ({"Pipfile.lock": '{"default": {"alpha": {"version": "==2.0"}}}'}, "2.0 1.0"),
    "uv": (
        {"pyproject.toml": '[project]\nname = "p"\nversion = "0"\ndependencies = ["alpha"]'},
        "2.0 2.0",
    ),
}


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_what_the_project_declares_wins(caller, wheels, kind):
    files, expected = DECLARATIONS[kind]
    for name, text in files.items():
        write(name, text)
    if kind == "uv":
        wheel(wheels, "maconly")
        lock = ["lock", "-q", "--no-index", "-f", wheels, "-p", sys.executable]
        subprocess.run([uv.find_uv_bin(), *lock], check=True)
    write("main.py", "import alpha, beta, gamma\nprint(alpha.VERSION, beta.VERSION, gamma.VERSION)")
    assert in_docker(caller, "main.py").stdout == f"{expected} 1.0\n"


def test_an_editable_install_travels_as_source(caller):
    source = Path("../library").resolve()
    info = caller.site / "shared_lib-0.3.dist-info"
    write(info / "METADATA", "Name: shared-lib\nVersion: 0.3\nRequires-Dist: gamma\n")
    write(
        info / "direct_url.json", f'{{"url": "file://{source}", "dir_info": {{"editable": true}}}}'
    )
    write(info / "entry_points.txt", "[console_scripts]\nshared-tool = shared:main\n")
    write(info / "top_level.txt", "shared\n")
    write(info / "RECORD", "../../../bin/shared-tool,,\nshared.pth,,\n")
    write("../env/bin/shared-tool", "")
    write(caller.site / "shared.pth", f"{source}/src\n")
    program = """
        from importlib.metadata import version
        def main():
            print(version("shared-lib"), version("gamma"), "edited")
    """
    write(source / "src/shared/__init__.py", program)
    expected = "0.3 1.0 edited\n"
    assert in_docker(caller, write("main.py", "import shared; shared.main()")).stdout == expected
    assert in_docker(caller, "shared-tool").stdout == expected


def test_an_image_keeps_its_packages_and_gains_only_those_named(caller, wheels):
    site = "/usr/lib/python3/dist-packages"
    write("beta/beta.py", "VERSION = 'of the image'")
    write("beta/beta-0.1+nv.dist-info/METADATA", "Name: beta\nVersion: 0.1+nv\n")
    write("Dockerfile", f"FROM python:{os.environ['TESTBED_PYTHON']}\nCOPY beta {site}\n")
    words = "--image", "Dockerfile", "--packages", "alpha", "python", "-c", VERSIONS
    assert in_docker(caller, *words, "alpha", "beta").stdout == "2.0 of the image\n"
    failed = in_docker(caller, "--image", "Dockerfile", write("main.py", "import alpha"), status=1)
    assert "has no alpha; add its package to `packages`" in failed.stderr


def test_another_python_version_is_caught_before_unpickling(home, request):
    other = request.config.getoption("--python39")
    if not other:
        pytest.skip("needs --python39")
    write(home / "config.toml", f"[targets.local]\npython = {other!r}")
    status = farside.task(lambda: 1).submit().wait()
    assert status.reason == "setup"
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    assert f"from Python {ours}, and the job has Python 3.9" in status.message
    assert "Use an image or a `python` of the same version" in status.message
    assert farside.task(os.path.basename).run("a/b") == "b"


def test_a_dependency_from_git_or_a_path_is_never_the_indexs(home):
    wheel("vendor", "forked")
    text = """
        [project]
        dependencies = ["forked>=1", "mine[fast]"]
        [tool.uv.sources]
        forked = { path = "vendor/forked-1.0-py3-none-any.whl" }
        mine = { git = "git@example.org:team/mine", tag = "v1" }
        [tool.poetry.dependencies]
        python = "^3.10"
        a = "^1.2.3"
        b = "^0.2"
        c = { version = "~1.2.3", extras = ["x"] }
        d = "1.16.0"
        e = { git = "https://example.org/e", branch = "main" }
    """
    write("pyproject.toml", text)
    lock = """
        [[package]]
        name = "a"
        version = "1.5"
        [[package]]
        name = "e"
        version = "1"
        source = { type = "git", resolved_reference = "abc" }
    """
    write("poetry.lock", lock)
    found = chosen("poetry.lock")
    assert [line.replace(" ", "") for line in found.required] == [
        "a<2,>=1.2.3",
        "b<0.3,>=0.2",
        "c[x]<1.3,>=1.2.3",
        "d==1.16.0",
        "e@git+https://example.org/e@abc",
        "forked",
        "mine[fast]@git+ssh://git@example.org/team/mine@v1",
    ]
    assert found.constraints == ["a==1.5"]
    assert list(found.wheels) == os.listdir("vendor")


@pytest.mark.slow
def test_an_outage_of_the_index_leaves_no_environment_behind(home, monkeypatch):
    import http.server
    import threading

    class Down(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    write("r.txt", "alpha @ file:///conda/build")  # Which is optional.
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with http.server.HTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
        status = farside.command("true", packages="r.txt").submit().wait()
        server.shutdown()
    assert status.reason == "setup"
    assert "503" in status.message


def test_imports_are_followed_through_scripts_paths_and_aliases(caller):
    write("../code/__init__.py", "import beta")
    finder = f"""
        import importlib.util, sys
        MAPPING = {{"ns.mapped": {os.path.realpath("../code")!r}}}
        class Finder:
            def find_spec(name, *rest): pass
        sys.meta_path.append(Finder)
    """
    write(caller.site / "editable_finder.py", finder)
    write(caller.site / "editable.pth", "import editable_finder")
    write("lib/helper.py", "import alpha")
    write("other.py", "import gamma; print(gamma.VERSION)")
    program = """
        import subprocess, sys
        sys.path.append("lib")
        import helper, ns.mapped
        print(helper.alpha.VERSION, ns.mapped.beta.VERSION)
        subprocess.run([sys.executable, "other.py"])
    """
    assert in_docker(caller, write("main.py", program)).stdout == "1.0 1.0\n1.0\n"


def test_a_set_up_says_why_it_failed_although_the_agents_log_is_full(home):
    log = Path(Home(str(home)).log)
    log.parent.mkdir(parents=True)
    log.symlink_to("/dev/full")
    write(home / "environments", "not a folder")
    status = farside.command(["true"], packages=["tqdm"]).submit().wait()
    assert status.reason == "setup"
    assert f"{home}/environments" in status.message
