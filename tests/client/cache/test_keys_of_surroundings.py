"""Which files, options, variables, packages and images make other work."""

import http.server
import json
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest
from support import add_target, git, logged, write

import farside
from farside.client.cache.key import Uncacheable
from farside.client.cache.parts import options as key_options
from farside.client.cache.parts.named_files import names_made_of
from farside.model.spec import OPTIONS
from tests.client.cache.script_keys import differing, key_of, script


def key(*args, **options):
    return key_of(farside.task(max, **options), *args)


def parts_that_differ(path, get_key):
    """The parts that follow the contents of a file, and not its time."""
    keys = []
    for text in ("x = 1", "x = 2", "x = 1"):
        write(path, text)
        keys.append(get_key())
    assert keys[0] == keys[2]
    return differing(keys[0], keys[1])


def key_of_script(text):
    write("main.py", text)
    with script() as main:
        return key_of(farside.task(main.step))


# Files.


@pytest.mark.parametrize(
    ("argument", "part"),
    [
        ("data/a.csv", "file data/a.csv"),
        (Path("data/a.csv"), "file data/a.csv"),
        ({"train": ["./data"]}, "folder data"),
    ],
)
def test_a_file_that_an_argument_names_counts(home, argument, part):
    assert parts_that_differ("data/a.csv", lambda: key(argument)) == {part}


@pytest.mark.parametrize(
    "path",
    [
        "'data/a.csv'",
        "HERE / 'data' / 'a.csv'",
        "f'data/{input()}.csv'",
        "f'data/a{input()}'",
        "'data/{}.csv'.format(input())",
        "'data/*.csv'",
        "'data/**/*.csv'",
        "'select * from \"data/a.csv\"'",
        "'config.yaml'",
        "f'{HERE}/data/a.csv'",
        "'**/*.csv'",
        "'*/a.csv'",
        "'data/[a-c].csv'",
        "'sqlite:///data/a.csv'",
    ],
)
def test_a_file_that_the_code_names_counts(home, path):
    write("config.yaml", "train: data/a.csv")
    text = f"import pathlib\nHERE = pathlib.Path(__file__).parent\ndef step(): open({path})"
    assert parts_that_differ("data/a.csv", lambda: key_of_script(text))


@pytest.mark.parametrize("beside", ["config.yaml", "loader.py"])
def test_a_named_folder_counts_though_it_holds_code_or_a_config(home, beside):
    write(f"data/{beside}", "")
    text = "def step():\n import data.loader\n return 'data'"
    assert parts_that_differ("data/a.csv", lambda: key_of_script(text)) == {"folder data"}


def test_an_argument_names_a_file_with_an_ending_that_the_code_adds(home):
    task = farside.task(lambda split: f"{split}_set.csv")
    assert parts_that_differ("a_set.csv", lambda: key_of(task, "a")) == {"file a_set.csv"}


def test_a_file_that_nothing_names_does_not_count(home):
    assert not parts_that_differ("data/a.csv", lambda: key(".", "/", "/tmp", "", "a\0b", "~\0"))


@pytest.mark.parametrize("texts", [{"fold_", ".csv"}, {"fold_{}.csv"}, {"fold_%d.csv"}])
def test_the_names_that_code_may_put_together_are_found(home, texts):
    for name in ("fold_1.csv", "fold_1.txt", "other.csv"):
        write(name, "")
    assert names_made_of(texts, os.getcwd()) == {"fold_1.csv"}


def test_a_new_file_in_a_named_folder_counts(home):
    write("data/a.csv", "1")
    before = key("data")
    write("data/b.csv", "1")
    assert differing(before, key("data")) == {"folder data"}


WRITER = """
    import os, random
    import farside

    @farside.task(cache=True)
    def train(name):
        os.makedirs("runs", exist_ok=True)
        with open(f"runs/{name}.txt", "w") as file:
            file.write(str(random.random()) + open("data.txt").read())

    jobs = %s
    print([job.id for job in jobs if job.result() is None])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "jobs",
    ["[train.submit(name) for name in 'abcd']", "(train.submit(name) for name in 'abcd')"],
    ids=["together", "in turn"],
)
def test_what_jobs_write_to_a_folder_that_they_name_does_not_make_them_miss(user, jobs):
    write("data.txt", "1")
    first, second = (user.script(WRITER % jobs).stdout for _ in "12")
    write("data.txt", "2")
    third, fourth = (user.script(WRITER % jobs).stdout for _ in "34")
    assert first == second != third == fourth


@pytest.mark.slow
def test_a_file_that_an_earlier_step_rewrote_makes_its_reader_miss(user):
    text = """
        import farside

        @farside.task(cache=True)
        def prepare(text):
            with open("data.txt", "w") as file:
                file.write(text)

        @farside.task(cache=True)
        def train():
            return open("data.txt").read()

        for text in "1", "2", "1":
            prepare.run(text)
            print(train.run())
    """
    assert user.script(text).stdout.split() == ["1", "2", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "look",
    [
        "open('data/log', 'w').write('') + len(open('data/a').read())",
        "open('data/log', 'w').write('') + len(os.listdir('data'))",
        "os.path.getsize('data/a')",
    ],
    ids=["read", "listed", "unseen"],
)
def test_a_later_call_that_changes_what_an_earlier_one_saw_makes_that_miss(user, look):
    text = f"""
        import os
        import farside

        @farside.task(cache=True)
        def step(kind):
            if kind == "look":
                return {look}
            open("data/" + kind, "w").write("new")

        print(step.run("look"))
        step.run("a"), step.run("b")
    """
    write("data/a", "")
    assert user.script(text).stdout != user.script(text).stdout


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"outputs": "epochs.txt"}], ids=["in place", "apart"])
def test_a_job_that_changes_a_file_which_it_has_read_runs_again(home, options):
    def go_on():
        file = Path("epochs.txt")
        return file.write_text(file.read_text() + "x")

    write("epochs.txt", "")
    assert [farside.task(go_on, cache=True, **options).run() for _ in "123"] == [1, 2, 3]


@pytest.mark.slow
def test_a_job_that_reads_back_what_it_has_written_is_a_hit(home):
    def train():
        Path("best.txt").write_text(os.urandom(8).hex())
        return Path("best.txt").read_text()

    write("best.txt", "old")
    task = farside.task(train, cache=True)
    assert task.run() == task.run()


@pytest.mark.slow
def test_a_config_that_was_edited_while_its_job_ran_makes_a_miss(home):
    def read(path):
        text = Path(path).read_text()
        print("read", flush=True)
        while not os.path.exists("denepo/.."[::-1]):  # Which no key can see.
            time.sleep(0.01)
        return text

    task = farside.task(read, cache=True)
    write("config.yaml", "old")
    first = task.submit("config.yaml")
    logged(first, "read")
    write("config.yaml", "new")
    write("../opened", "")
    assert first.result() == "old"
    assert task.run("config.yaml") == "new"


# Options.


def test_each_option_that_is_not_the_work_exists():
    assert not key_options.NOT_THE_WORK - OPTIONS.keys()


def test_resources_names_and_targets_are_not_the_work(home):
    add_target(home, "lab", url="ssh://lab")
    assert key() == key(
        on="lab", cpus=2, gpus=1, memory="1G", name="a", labels={"a": "b"}, retries=2
    )


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"env": {"A": "1"}}, "variable A"),
        ({"outputs": "*.pt"}, "option outputs"),
        ({"processes": 2}, "option processes"),
        ({"nodes": 2}, "option nodes"),
        ({"after": "1234567x"}, "option after"),
        ({"resume_from": "1234567x"}, "option resume_from"),
        ({"inputs": {"data": "job:1234567x/a"}}, "input data"),
        ({"packages": "numpy==1.0"}, "option packages"),
        ({"image": f"python@sha256:{'0' * 64}"}, "image"),
        ({"workdir": ".."}, "working directory"),
        ({"docker": {"arguments": "--env=A=1"}}, "setting docker.arguments"),
    ],
)
def test_an_option_that_changes_the_result_is_the_work(home, options, part):
    assert differing(key(), key(**options)) == {part}


def test_the_number_of_gpus_counts_if_each_has_a_process(home):
    assert key(processes="gpu", gpus=1) != key(processes="gpu", gpus=2)


def test_a_targets_setup_counts(home):
    add_target(home, "lab", url="ssh://lab", setup="module load cuda/12")
    assert differing(key(), key(on="lab")) == {"setting setup"}


def test_the_values_of_an_env_file_count(home):
    assert parts_that_differ(".env", lambda: key(env_file=".env")) == {"secrets and env_file"}


def test_a_guess_at_a_secret_cannot_be_tested_without_the_salt(home, monkeypatch):
    monkeypatch.setenv("PIN", "1234")
    stored = key(secrets="PIN")
    (home / "cache.salt").unlink()
    assert key(secrets="PIN").parts["secrets and env_file"] != stored.parts["secrets and env_file"]


@pytest.mark.parametrize(
    ("name", "counts"), [("LR", True), ("APP_LR", True), ("JAX_ENABLE_X64", True), ("OTHER", False)]
)
def test_an_inherited_variable_counts_if_it_may_be_read(home, monkeypatch, name, counts):
    text = "import os\ndef step(): os.getenv('LR'), os.getenv(f'APP_{input()}')"
    before = key_of_script(text)
    monkeypatch.setenv(name, "1")
    assert differing(before, key_of_script(text)) == ({f"variable {name}"} if counts else set())


# Inputs.


def test_an_input_counts_by_its_contents(home):
    assert parts_that_differ("data/a", lambda: key(inputs="data")) == {"input data"}


def test_a_mount_on_this_machine_counts_with_its_code(home, tmp_path):
    mounts = f"{tmp_path}/tools:/opt/tools:ro"
    assert parts_that_differ(tmp_path / "tools/a.py", lambda: key(mounts=mounts))


def test_a_mount_on_another_machine_is_not_cached(home):
    add_target(home, "lab", url="ssh://lab")
    assert "the mount /sets has on lab" in key(on="lab", mounts="/sets:/data:ro").reason


class Server(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        if self.path == "/tagged":
            self.send_header("ETag", f'"{Path("served").read_text()}"')
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def url(home, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url_counts_by_its_version(url):
    assert parts_that_differ("served", lambda: key(inputs=f"{url}/tagged")) == {"input tagged"}


def test_a_url_with_no_version_is_cached_only_with_a_pin(url):
    assert "add #sha256=" in key(inputs=f"{url}/plain").reason
    assert key(inputs=f"{url}/plain#sha256={'0' * 64}").digest


def test_a_branch_counts_by_its_commit(home, tmp_path):
    git("init", "-q", tmp_path / "tools")
    keys = []
    for message in ("one", "two"):
        git("commit", "--allow-empty", "-m", message, cwd=tmp_path / "tools")
        keys.append(key(inputs=f"git+file://{tmp_path}/tools"))
    assert differing(*keys) == {"input tools"}


def test_a_source_that_does_not_answer_is_not_cached(home, tmp_path):
    assert isinstance(key(inputs=f"git+file://{tmp_path}/missing"), Uncacheable)


@pytest.mark.slow
def test_a_bucket_counts_by_its_objects(home, bucket):
    from farside.state.bucket import Bucket

    def uploaded():
        Bucket(bucket).put("data/a", Path("served").read_bytes())
        return key(inputs=f"{bucket}/data")

    assert parts_that_differ("served", uploaded) == {"input data"}


# Packages and images.


def test_declared_packages_that_are_installed_are_the_same_on_every_target(home):
    add_target(home, "lab", url="ssh://lab")
    write("requirements.txt", "click>=1")
    assert key() == key(on="lab")


def test_declared_packages_that_are_not_installed_differ_between_targets(home):
    add_target(home, "lab", url="ssh://lab")
    write("requirements.txt", "click==0.1")
    assert differing(key(), key(on="lab")) == {"declared packages"}


def test_a_file_of_packages_counts_by_what_it_names(home):
    keys = []
    for text in ("click==1", "click==1  # A remark.", "click==2"):
        write("more.txt", text)
        write("needs.txt", "-r more.txt")
        keys.append(key(packages="needs.txt"))
    assert keys[0] == keys[1] != keys[2]


def test_a_package_from_a_branch_is_not_cached(home):
    assert "whole commit" in key(packages="a @ git+file:///a@main").reason


@pytest.mark.parametrize("copied", ["tools", "."])
def test_what_a_dockerfile_copies_counts(home, copied):
    write("Dockerfile", f"FROM python\nCOPY {copied} /opt")
    assert parts_that_differ("tools/a.txt", lambda: key(image="Dockerfile"))


@pytest.mark.slow
def test_a_tag_counts_by_the_image_that_it_has_now(engines, testbed):
    tag = f"moving-{os.getpid()}:latest"
    keys = []
    try:
        for image in (testbed("IMAGE"), testbed("BARE_IMAGE")):
            unpulled = key(on="docker", image=image)
            subprocess.run(["docker", "pull", "-q", image], check=True)
            subprocess.run(["docker", "tag", image, tag], check=True)
            keys.append(key(on="docker", image=tag))
            assert keys[-1] == unpulled
    finally:
        subprocess.run(["docker", "rmi", tag], check=False)
    assert differing(*keys) == {"image"}


@pytest.mark.slow
def test_a_tag_that_only_its_registry_knows_has_the_key_that_it_has_in_docker(kube, testbed):
    image = testbed("IMAGE")
    subprocess.run(["docker", "pull", "-q", image], check=True)
    assert key(on="k8s", image=image) == key(on="docker", image=image)


# Commands.


def command_key(*words):
    return key_of(farside.command(words[0] if " " in words[0] else words))


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("tools.py", {"global x"}),
        ("conf/db/mysql.yaml", {"folder conf"}),
        ("data.csv", {"file data.csv"}),
        ("other.py", set()),
        ("notes.txt", set()),
    ],
)
def test_a_script_counts_with_what_it_imports_and_names(home, path, parts):
    write("tools.py", "x = 0")
    write("train.py", "import tools\nif __name__ == '__main__': print(tools.x, 'conf')")
    assert parts_that_differ(path, lambda: command_key("train.py", "--data=data.csv")) == parts


def test_a_comment_in_a_script_does_not_count_and_its_words_do(home):
    write("train.py", "print(1)")
    before = command_key("train.py", "--lr", 1)
    write("train.py", "# A remark.\nprint(1)")
    assert command_key("train.py", "--lr", 1) == before
    assert differing(before, command_key("train.py", "--lr", 2)) == {"command"}


def test_a_module_that_is_run_counts_with_its_relative_imports(home):
    write("app/__init__.py", "")
    write("app/__main__.py", "from .core import x\nprint(x)")
    assert parts_that_differ("app/core.py", lambda: command_key("python", "-m", "app")) == {
        "global x"
    }


@pytest.mark.parametrize("words", [["make"], ["sh run.sh"], ["python", "-m", "pytest", "a.py"]])
def test_any_other_command_counts_with_the_whole_project(home, words):
    write("a.py", "")
    assert parts_that_differ("notes.txt", lambda: command_key(*words)) == {"files of the project"}


def test_a_notebook_counts_by_its_cells_and_not_their_outputs(home):
    def with_cell(source, outputs):
        cell = {"cell_type": "code", "source": [source], "outputs": outputs, "metadata": {}}
        write("a.ipynb", json.dumps({"cells": [cell]}))
        return command_key("a.ipynb")

    assert with_cell("1", []) == with_cell("1", ["old"]) != with_cell("2", [])
    assert parts_that_differ("tools.py", lambda: with_cell("from tools import x\nx", []))


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train.py"], ["sh", "run.sh"]])
def test_a_command_that_writes_in_its_project_hits_when_it_is_run_again(user, command):
    write("run.sh", "python train.py > log.txt\ncat log.txt")
    text = """
        import random
        open("metrics.json", "w").write(str(random.random()))
        print(random.random())  # %s
    """
    outputs = []
    for edit in ("", "", "\n        0", "\n        0"):
        write("train.py", text % edit)
        outputs.append(user.farside("run", "--cache", *command).stdout)
    assert outputs[0] == outputs[1] != outputs[2] == outputs[3]


@pytest.mark.slow
def test_a_checkpoint_that_compiled_code_writes_does_not_make_its_job_miss(user):
    text = """
        import random, sqlite3
        with sqlite3.connect("model.db") as file:
            file.execute(f"create table t{random.getrandbits(60)} (x)")
        print(random.random(), %d)
    """
    outputs = []
    for edit in (1, 1, 2, 2):
        write("train.py", text % edit)
        outputs.append(user.farside("run", "--cache", "train.py").stdout)
    assert outputs[0] == outputs[1] != outputs[2] == outputs[3]
