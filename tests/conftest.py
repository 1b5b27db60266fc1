import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest
from far import Servers, whole_cluster
from kube import Namespace
from support import Gate, User, processes_of, shut_down, wait_for, write

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Under `nohup` or in the background these are ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# The tests start thousands of Pythons, each of which would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A cloud's SDK that finds no credentials would otherwise ask the machine's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

NOBODY = 65534
SETTINGS = "[targets.local]\ncpus = 2\ngrace = 1\n"


def pytest_addoption(parser):
    parser.addoption("--testbed", action="store_true", help="fail where a service is missing")
    parser.addoption("--brief", action="store_true", help="leave out those in tests/thorough.txt")
    parser.addoption("--faults", type=int, help="how many the fault campaign has, on all backends")
    parser.addoption("--seed", type=int, default=0, help="the fault campaign's")
    parser.addoption("--kinds", default="all", help="the campaign's faults: all, private, or names")
    parser.addoption("--faults-folder", default=".faults", help="for its figures and evidence")
    parser.addoption("--other-python", help="a Python of another version, which has this farside")
    parser.addoption("--python39", help="a Python 3.9, on which to test the agent and the runner")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--brief"):
        lines = Path(__file__).with_name("thorough.txt").read_text().splitlines()
        thorough = re.compile("|".join(line for line in lines if line and line[0] != "#"))
        config.hook.pytest_deselected(items=[i for i in items if thorough.search(i.nodeid)])
        items[:] = [item for item in items if not thorough.search(item.nodeid)]
    for item in items:  # These take turns in any case.
        for shared in {"cluster", "kube"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(shared))


@pytest.fixture(scope="session")
def testbed(request):
    """`testbed("REGISTRY")` is the variable TESTBED_REGISTRY, and skips the test if it is unset."""

    def variable(name):
        if f"TESTBED_{name}" not in os.environ:
            give_up = pytest.fail if request.config.getoption("--testbed") else pytest.skip
            give_up("needs the testbed: python3 scripts/dev.py testbed")
        return os.environ[f"TESTBED_{name}"]

    return variable


@pytest.fixture(scope="session")
def used_homes():
    homes = []
    yield homes
    wait_for(lambda: not processes_of(*homes))


@pytest.fixture
def home(tmp_path, monkeypatch, used_homes):
    """A new state folder and working directory, on a machine of two CPUs and no GPU."""
    for name in [n for n in os.environ if n.startswith("FARSIDE_") or n.endswith("_DEVICES")]:
        monkeypatch.delenv(name)
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    path = tmp_path / "home"
    write(path / "config.toml", SETTINGS)
    for tool in ("nvidia-smi", "amd-smi", "rocm-smi"):
        write(tmp_path / "bin" / tool, "#!/bin/sh\n").chmod(0o755)
    (tmp_path / "work").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.defpath}")
    monkeypatch.setenv("FARSIDE_HOME", str(path))
    monkeypatch.setenv("FARSIDE_CLAIMS", str(tmp_path / "claims"))
    monkeypatch.chdir(tmp_path / "work")
    used_homes.append(path)
    yield path
    monkeypatch.setenv("FARSIDE_HOME", str(path))
    monkeypatch.chdir(tmp_path)
    write(path / "config.toml", SETTINGS)
    shut_down(path)


@pytest.fixture
def patient(home, monkeypatch):
    """Listings wait for their targets, however busy this machine is."""
    monkeypatch.setenv("FARSIDE_LS_TIMEOUT", "2m")


@pytest.fixture
def engines(home, testbed, patient):
    """Docker and Podman, in which the testbed's image has the name of the official one."""
    assert testbed("PYTHON") == "{}.{}".format(*sys.version_info), "the image has another Python"


@pytest.fixture
def servers(home, engines, testbed):
    with contextlib.closing(Servers(home, testbed)) as servers:
        yield servers


@pytest.fixture
def cluster(home, testbed, patient):
    """The whole of Slurm's; it gives the folder of farside's state there."""
    testbed("APPTAINER")
    with whole_cluster():
        yield home / "slurm"


@pytest.fixture
def kube(home, engines, testbed, monkeypatch):
    """A namespace of Kubernetes, with only the rights that `farside doctor` asks for."""
    with contextlib.closing(Namespace(home, testbed)) as namespace:
        monkeypatch.setenv("KUBECONFIG", str(namespace.kubeconfig))
        yield namespace


@pytest.fixture
def bucket(testbed):
    """The URL of a new one."""
    import boto3

    made = boto3.resource("s3", endpoint_url=testbed("S3")).Bucket(f"b{os.urandom(6).hex()}")
    made.create()
    yield f"s3://{made.name}"
    with contextlib.suppress(made.meta.client.exceptions.ClientError):  # A late write may come.
        made.objects.delete()
        made.delete()


@pytest.fixture
def rent(home, engines, index, bucket, testbed, monkeypatch):
    """`rent("ec2")` starts that cloud's double, whose machines boot, and makes it the target."""
    from renting import Account

    with contextlib.ExitStack() as stack:
        yield lambda kind, **options: stack.enter_context(
            Account(kind, home, bucket, testbed("IP"), monkeypatch, **options)
        )


@pytest.fixture
def index(home, testbed, monkeypatch):
    """The testbed's package index, beside the folder `../wheels` that every test has."""
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", testbed("INDEX"))


@pytest.fixture
def user(home):
    return User()


@pytest.fixture
def gate(home):
    return Gate()


@pytest.fixture(scope="session")
def readable_install():
    """A Python and a copy of farside that `nobody` can use, which root's own may not be."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name in (
            "farside",
            "click",
            "cloudpickle",
            "packaging",
            "pathspec",
            "platformdirs",
            "tomli",
        ):
            if spec := find_spec(name):
                shutil.copytree(Path(spec.origin).parent, Path(folder, name))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        for python in (sys.executable, "/usr/bin/python3"):
            check = [python, "-c", "import sys; assert sys.version_info >= (3, 10)"]
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                subprocess.run(check, user=NOBODY, cwd="/", check=True, capture_output=True)
                yield python, folder
                return
    pytest.skip("there is no Python that a user other than root can run")


@pytest.fixture
def plain_user(home, request, monkeypatch, used_homes):
    """A user who is not root and has no systemd session."""
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    if os.geteuid() != 0:
        yield User()
        return
    python, packages = request.getfixturevalue("readable_install")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        monkeypatch.chdir(folder)
        used_homes.append(f"{folder}/home")
        environment = {"PATH": os.defpath, "PYTHONPATH": packages, "FARSIDE_HOME": used_homes[-1]}
        yield User(python, user=NOBODY, group=NOBODY, extra_groups=[], env=environment)


@pytest.fixture(scope="session")
def libraries(testbed):
    """This Python's, in a folder that the testbed's machines can read."""
    with tempfile.TemporaryDirectory(dir=testbed("HOMES")) as folder:
        os.chmod(folder, 0o755)
        site = sysconfig.get_path("purelib")
        for name in ["torch", "torchgen", "functorch", "sympy", "mpmath", "typing_extensions.py"]:
            if subprocess.run(
                ["cp", "-al", f"{site}/{name}", folder], capture_output=True
            ).returncode:
                subprocess.run(["cp", "-a", f"{site}/{name}", folder], check=True)
        yield folder
