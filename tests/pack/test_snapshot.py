"""A job runs the project's code as it was at submit."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import write

import farside
from farside.pack.name_scan import find_needs


@pytest.fixture(params=["git", "pyproject", "no project"])
def project(request, home):
    if request.param == "git":
        subprocess.run(["git", "init", "-q"], check=True)
    elif request.param == "pyproject":
        write("pyproject.toml", "")
    return request.param


def frozen_files(home, job):
    code = json.loads((home / "jobs" / job.id / "job.json").read_text())["code"]
    folders = json.loads((home / "blobs" / code["snapshot"]).read_text())["folders"]
    return {os.path.normpath(f"{folder}/{name}") for folder in folders for name in folders[folder]}


@pytest.mark.parametrize("change", ["edited", "deleted"])
@pytest.mark.slow
def test_commands_run_frozen_code_as_a_plain_run_would(project, home, gate, change):
    write("pkg/__init__.py", "")
    write("pkg/__main__.py", "from pkg.space import deep; print(deep.WORD)")
    write("pkg/space/deep.py", "WORD = 'old'")
    write(
        "train.py",
        """
        import multiprocessing, sys
        from pkg.space import deep

        def child():
            print("child", deep.WORD)

        if __name__ == "__main__":
            print(__file__, __spec__, sys.argv, sys.path[0], deep.__file__)
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            raise ValueError("the old line")
        """,
    )
    commands = [
        ["python", "train.py", "-x"],
        ["python", "-m", "pkg"],
        ["sh", "-c", "python train.py"],
    ]
    plain = [subprocess.run(words, capture_output=True, text=True) for words in commands]
    first = farside.task(gate).submit()
    jobs = [farside.command(words, after=first).submit() for words in commands]
    if change == "edited":
        for path in Path().rglob("*.py"):
            path.write_text("\n" * 5 + "broken (\n" * 20)
    else:
        shutil.rmtree("pkg")
        os.unlink("train.py")
    gate.open()
    for job, expected in zip(jobs, plain):
        assert job.wait().exit_code == expected.returncode
        own_directory = f"{home}/jobs/{job.id}/work"
        printed = (line.replace(own_directory, "") for line in job.logs())
        assert sorted(printed) == sorted((expected.stdout + expected.stderr).splitlines())


def test_a_functions_traceback_quotes_the_frozen_lines(project, user, gate):
    first = farside.task(gate).submit()
    write("helper.py", "def fail():\n    raise KeyError('old helper')")
    user.script(
        f"""
        import farside
        def work():
            import helper
            helper.fail()  # old script
        farside.task(work, after="{first.id}").submit()
        """
    )
    write("helper.py", "\n# new\n")
    write("main.py", "# new\n" * 9)
    gate.open()
    with pytest.raises(KeyError) as caught:
        farside.job("work").result()
    trace = str(caught.value.__cause__)
    assert "# old script" in trace
    assert f'File "{os.getcwd()}/helper.py", line 2, in fail\n    raise KeyError' in trace


def test_each_submit_sees_the_latest_edit(project, user):
    """Every version has the same size and time, which fools Python's own bytecode cache."""
    script = """
        import importlib, os, farside

        def edit(version):
            with open("model.py", "w") as file:
                file.write(f"def version(): return {version}")
            os.utime("model.py", (0, 0))

        edit(0)
        import model
        seen = []
        for version in range(1, 6):
            edit(version)
            importlib.reload(model)
            seen.append(farside.task(model.version).run())
        print(seen)
        """
    assert user.script(script).stdout == "[1, 2, 3, 4, 5]\n"


def test_the_projects_code_and_what_is_imported_are_frozen(project, home):
    write(".gitignore", "dataset/*\nlocal_*.py\n")
    write("run.py", "import local_settings, pkg.utils.dataset")
    for name in (
        "local_settings",
        "local_unused",
        "unused",
        "dataset/x",
        "pkg/utils/dataset/__init__",
    ):
        write(f"{name}.py", "")
    write("env/pyvenv.cfg", "")
    write("env/lib/thing.py", "")
    os.symlink(".", "loop")
    job = farside.command(["run.py"]).submit()
    assert job.result() == 0
    needed = {"run.py", "local_settings.py", "pkg/utils/dataset/__init__.py"}
    if project == "pyproject":
        needed.add("pyproject.toml")
    if project != "no project":
        needed.add("unused.py")
    harmless = {"dataset/x.py"}
    assert needed <= frozen_files(home, job) <= needed | harmless


def test_a_nested_repository_is_frozen_too(home):
    write("vendor/lib.js/part.py", "")
    for folder in (".", "vendor/lib.js"):
        subprocess.run(["git", "init", "-q", folder], check=True)
    assert frozen_files(home, farside.command(["true"]).submit()) == {"vendor/lib.js/part.py"}


def test_one_edit_stores_one_file(home):
    write("pyproject.toml", "")
    for number in range(20):
        write(f"m{number}.py", f"N = {number}")
    stored = []
    for text in ("N = 0", "N = 0", "N = -1"):
        write("m0.py", text)
        farside.command(["true"]).run()
        stored.append(len(list((home / "blobs").iterdir())))
    assert stored == [22, 22, 24]  # With the manifests, and pyproject.toml.


def test_data_files_are_the_real_ones(project, gate):
    write("read.py", "print(open('data.txt').read())")
    job = farside.command(["read.py"], after=farside.task(gate).submit()).submit()
    write("data.txt", "written after submit")
    gate.open()
    assert list(job.logs(follow=True)) == ["written after submit"]


def test_the_users_own_sitecustomize_still_runs(home, monkeypatch):
    write("custom/sitecustomize.py", "print('customized')")
    monkeypatch.setenv("PYTHONPATH", "custom")
    job = farside.command(["python", "-c", "import os; print(os.cpu_count())"], cpus=1).submit()
    assert list(job.logs(follow=True)) == ["customized", "1"]


def test_a_jobs_children_run_its_frozen_code(project, gate):
    write("trial.py", "print('old')")

    def drive():
        gate()
        return farside.command(["trial.py"]).run()

    driver = farside.task(drive).submit()
    write("trial.py", "print('new')")
    gate.open()
    assert "old" in list(driver.logs(follow=True))


def test_a_folder_on_pythonpath_and_a_module_that_became_a_package(project, gate, tmp_path):
    write(tmp_path / "outside/shared.py", "WORD = 'old'")
    write("part.py", "WORD = 'old'")
    write("show.py", "import part, shared; print(part.WORD, shared.WORD)")
    options = {"env": {"PYTHONPATH": tmp_path / "outside"}, "after": farside.task(gate).submit()}
    job = farside.command(["show.py"], **options).submit()
    for path in (tmp_path / "outside/shared.py", "part/__init__.py"):
        write(path, "WORD = 'new'")
    gate.open()
    assert list(job.logs(follow=True)) == ["old old"]


def test_a_command_that_replaces_pythonpath_runs_the_frozen_code(project, gate):
    write("lib/part.py", "WORD = 'old'")
    write("show.py", "import part; print(part.WORD)")
    first = farside.task(gate).submit()
    job = farside.command("PYTHONPATH=lib python show.py", after=first).submit()
    write("lib/part.py", "WORD = 'new'")
    gate.open()
    assert list(job.logs(follow=True)) == ["old"]


@pytest.mark.parametrize("words", [["typo.py"], ["-m", "typo"]])
def test_a_traceback_has_the_hints_and_frames_of_a_plain_run(home, words):
    write("typo.py", "epochs = 1\nprint(epoch)")
    plain = subprocess.run(["python", *words], capture_output=True, text=True)
    job = farside.command(["python", *words]).submit()
    job.wait()
    assert "Did you mean: 'epochs'?" in plain.stderr
    assert list(job.logs()) == plain.stderr.splitlines()


def test_a_state_folder_beside_the_code_is_not_searched(home):
    write("state/blobs.py", "import model")
    write("model.py", "")
    here = os.getcwd()
    assert len(find_needs([here], ["state", "blobs"], []).files) == 2
    assert not find_needs([here], ["state", "blobs"], [], without=[f"{here}/state"]).files
