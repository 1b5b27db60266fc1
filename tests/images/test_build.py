"""`farside build`, checked by running what it pushed."""

import os
import shutil
import subprocess

import pytest
from support import wheel, write

import farside


@pytest.fixture
def registry(engines, testbed):
    write("pyproject.toml", '[project]\ndependencies = ["alpha"]')
    wheel("../wheels", "alpha")
    write("pkg/__init__.py", "WORD = 'first'")
    program = """
        import alpha, farside, pkg
        open("written", "w")
        print(alpha.VERSION, pkg.WORD, farside.context().attempt)
    """
    write("main.py", program)
    return f"{testbed('REGISTRY')}/built/{os.urandom(4).hex()}"


def run(image, *words):
    return subprocess.check_output(["docker", "run", "--rm", "-u1234", image, *words], text=True)


def test_an_image_is_pushed_with_no_daemon(registry, testbed, user, home, monkeypatch):
    write(home / "config.toml", f"[targets.docker]\nregistry = '{registry}'")
    words = "build", "--on", "docker", "--image", testbed("IMAGE"), "--packages", "alpha", "main.py"

    def build(**options):
        done = user.farside(*words, env={**os.environ, "DOCKER_HOST": "unix:///none"}, **options)
        return done.stdout.strip(), done.stderr

    image, stderr = build()
    assert "environment: sent" in stderr
    assert run(image) == "1.0 first 1\n"

    again = user.farside("build", "--registry", registry, "--image", image, status=125)
    assert "was built by farside; build on its base" in again.stderr

    shutil.copytree(".", "../clone")
    write("../other home/config.toml", (home / "config.toml").read_text())
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("FARSIDE_HOME", os.path.realpath("../other home"))
        of_clone, stderr = build(cwd="../clone")
    assert of_clone == image
    assert "sent" not in stderr

    write("pkg/__init__.py", "WORD = 'second'")
    edited, stderr = build()
    assert [line.split(": ")[1] for line in stderr.splitlines() if ": sent" in line] == ["code"]
    assert run(edited) == "1.0 second 1\n"
    task = farside.task(lambda: __import__("alpha").VERSION, on="docker", image=edited)
    assert task.run() == "1.0"


def test_a_dockerfile_builds_through_the_daemon(registry, testbed, user):
    write("Dockerfile", f"FROM {testbed('BARE_IMAGE')}\nRUN echo made >/tmp/proof\n")
    image = user.farside("build", "--registry", registry, "--image", "Dockerfile").stdout.strip()
    assert run(image, "cat", "/tmp/proof", "pkg/__init__.py") == "made\nWORD = 'first'"


def test_a_dockerfile_that_fails_is_named(registry, testbed, user):
    write("Dockerfile", f"FROM {testbed('BARE_IMAGE')}\nRUN exit 7\n")
    failed = user.farside("build", "--registry", registry, "--image", "Dockerfile", status=125)
    assert "Dockerfile could not be built" in failed.stderr.splitlines()[-1]


def test_build_says_where_to_push(home, user):
    assert "give --registry" in user.farside("build", status=125).stderr


def test_a_registry_with_no_name_is_refused(home, user):
    stderr = user.farside("build", "--registry", "localhost:1", status=125).stderr
    assert "such as localhost:1/train" in stderr
