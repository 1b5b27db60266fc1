"""What a new process loads, and how the command's process ends."""

import re

import platformdirs
import pytest
from support import write

from farside.config.user_folders import config_folder, state_folder

# Each of these costs milliseconds, and no plain job on this machine needs it.
HEAVY = {
    "asyncio",
    "concurrent.futures",
    "dotenv",
    "email",
    "farside.backends.batch",
    "farside.backends.cloud",
    "farside.backends.kubernetes",
    "farside.backends.rpc",
    "farside.backends.sync",
    "farside.client.cache",
    "farside.client.download",
    "farside.node.agent.server",
    "farside.node.gpus.nvidia",
    "farside.node.runner.supervisor",
    "farside.pack.project_bundle",
    "farside.tuning",
    "http",
    "importlib.metadata",
    "packaging",
    "pathlib",
    "pathspec",
    "platformdirs",
    "random",
    "rich",
    "ruamel",
    "shutil",
    "ssl",
    "tempfile",
    "urllib.request",
}
FOR_FUNCTIONS = {"cloudpickle", "logging", "pickle"}
# Some room above today's count. A module costs each `farside run` a third of a millisecond.
MOST_OWN_MODULES = 120


def loaded_by(user, *arguments):
    """The modules that Python imports with these arguments, beyond those that it always does."""

    def imports(*words):
        report = user.run("-v", *words).stderr
        return set(re.findall(r"(?m)^import '([\w.]+)' #", report))

    return imports(*arguments) - imports("-c", "pass")


def own(modules):
    return {name for name in modules if name.startswith("farside")}


def test_importing_farside_loads_nothing_else(user):
    assert loaded_by(user, "-c", "import farside") == {"farside"}


def test_help_loads_no_client(user):
    loaded = loaded_by(user, "-m", "farside", "--help")
    assert "farside.cli.doctor" in loaded
    assert {"rich", "cloudpickle", "farside.client", "farside.node"} & loaded == set()


def test_a_run_loads_only_what_it_uses(user):
    loaded = loaded_by(user, "-m", "farside", "run", "true")
    assert "farside.client.submission" in loaded
    assert {*HEAVY, *FOR_FUNCTIONS, "click"} & loaded == set()
    assert len(own(loaded)) <= MOST_OWN_MODULES


@pytest.mark.slow
def test_a_run_with_flags_loads_no_other_command(user):
    loaded = loaded_by(user, "-m", "farside", "run", "--on", "local", "true")
    assert "farside.cli.running" in loaded
    assert {*HEAVY, *FOR_FUNCTIONS, "farside.cli.listing", "farside.cli.doctor"} & loaded == set()


@pytest.mark.slow
def test_the_ssh_backend_loads_no_staging_or_cleaning(user):
    loaded = loaded_by(user, "-c", "import farside.backends.ssh.backend")
    assert {"farside.node.garbage", "farside.node.staging.venv", "packaging"} & loaded == set()


def test_a_first_function_loads_only_what_it_uses(user):
    # `-v` would pass to the job's Python too, so the script reports by itself.
    script = """
        import sys
        before = set(sys.modules)
        import farside
        assert farside.task(lambda: 1).submit().result() == 1
        print(*set(sys.modules) - before)
        """
    loaded = set(user.script(script).stdout.split())
    assert "cloudpickle" in loaded
    assert {*HEAVY, "click", "farside.cli"} & loaded == set()


def test_finding_the_usual_folders_loads_no_library(user, monkeypatch, tmp_path):
    monkeypatch.delenv("FARSIDE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    program = "from farside.client import targets; targets.current_home(); targets.config_path()"
    assert HEAVY & loaded_by(user, "-c", program) == set()


@pytest.mark.parametrize("user_home", ["/home/ada", "/home/ada/", "/", "", None])
@pytest.mark.parametrize("base", ["/data/ada", "/data/ada/", "relative", "", " ", None])
def test_the_usual_folders_are_those_of_platformdirs(base, user_home, monkeypatch):
    variables = {"HOME": user_home, "XDG_STATE_HOME": base, "XDG_CONFIG_HOME": base}
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            if value is None:
                patch.delenv(name, raising=False)
            else:
                patch.setenv(name, value)
        assert state_folder() == platformdirs.user_state_dir("farside")
        assert config_folder() == platformdirs.user_config_dir("farside")


@pytest.mark.slow
def test_a_job_that_compiles_a_module_imports_no_other(user):
    """Each warm job would otherwise pay for that import."""
    write("helper.py", "")
    script = """
        import sys
        import farside

        def newly_loaded():
            before = set(sys.modules)
            import helper
            return set(sys.modules) - before

        print(*farside.task(newly_loaded).submit().result())
        """
    assert user.script(script).stdout == "helper\n"


def test_the_quick_exit_waits_for_threads_and_runs_handlers(user):
    script = """
        import atexit, sys, threading
        from farside.cli.exiting import without_teardown

        def outlast_main():
            threading.main_thread().join()
            print("thread")

        class Witness:
            def __del__(self):
                print("freed")

        sys.stdout.reconfigure(write_through=False)
        witness = Witness()
        atexit.register(print, "handler")
        threading.Thread(target=outlast_main).start()
        with without_teardown():
            sys.exit(3)
        """
    assert user.script(script, status=3).stdout == "thread\nhandler\n"
