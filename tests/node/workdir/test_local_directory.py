"""A local job: in place, or in a directory of its own that links to the user's folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import Gate, git, logged, runner_pid, wait_for, write

import farside

pytestmark = pytest.mark.slow


def fetched(job, paths=None):
    """Download a job's files into a new folder, and return their texts by path."""
    folder = Path("..", f"got-{os.urandom(4).hex()}")
    return {str(path.relative_to(folder)): path.read_text() for path in job.download(folder, paths)}


def until(path):
    """A shell line that waits for a file outside the project."""
    return f"until [ -e {os.path.abspath(path)} ]; do sleep 0.01; done"


@pytest.fixture(params=["git", "no project"])
def project(request, home):
    if request.param == "git":
        git("init", "-q")


@pytest.fixture
def gate(home):
    return Gate("../gate")


def test_a_job_with_no_outputs_runs_in_place(home):
    job = farside.command(f"pwd -P; echo 1 > log; echo up; {until('../go')}").submit()
    logged(job, "up")
    assert Path("log").read_text() == "1\n"
    write("../go", "")
    job.wait()
    assert next(job.logs()) == os.getcwd()
    assert job.files() == {"log": 2}


def test_calls_that_overlap_keep_their_own_output(home):
    first_wrote = Gate("../first")
    second_wrote = Gate("../second")

    def train(number):
        if number == 2:
            first_wrote()
        Path("model.txt").write_text(f"model {number}")
        if number == 1:
            first_wrote.open()
        else:
            second_wrote.open()
        second_wrote()
        return Path("model.txt").read_text()

    write("model.txt", "old")
    group = farside.task(train, outputs=["model.txt"]).map([1, 2])
    assert list(group) == ["model 1", "model 2"]
    assert [fetched(job) for job in group.jobs] == [{"model.txt": f"model {n}"} for n in (1, 2)]
    assert Path("model.txt").read_text() in ("model 1", "model 2")


def test_a_script_that_writes_beside_itself_has_its_own_output(project, user):
    script = """
        from pathlib import Path
        import farside

        ROOT = Path(__file__).resolve().parent

        def train(number):
            (ROOT / "model.txt").write_text(str(number))

        for job in farside.task(train, outputs="model.txt").map([1, 2]).jobs:
            job.wait()
            print(job.download(f"../{job.id}")[0].read_text())
        """
    assert user.script(script).stdout == "1\n2\n"


def test_an_output_that_is_written_by_its_full_path_is_kept(home):
    job = farside.command(f"echo new > {os.getcwd()}/model", outputs="model").submit()
    job.wait()
    assert fetched(job) == {"model": "new\n"}


def test_a_sweeps_best_trial_has_its_own_model(home):
    def train(x):
        Path("model.txt").write_text(str(x))
        return {"loss": abs(x - 2)}

    sweep = farside.sweep(
        farside.task(train, outputs="model.txt"), {"x": [1, 2, 3, 4]}, minimize="loss", parallel=2
    )
    sweep.wait()
    assert fetched(sweep.best.job) == {"model.txt": "2"}


def test_each_job_keeps_only_the_runs_that_it_added(home):
    task = farside.command("mkdir -p runs/$1; echo $1 > runs/$1/loss", outputs="runs")
    for number in range(4):
        task.run(number)
    assert fetched(farside.jobs()[0]) == {"runs/3/loss": "3\n"}
    assert farside.jobs()[1].files() == {"runs/2/loss": 2}
    assert sorted(os.listdir("runs")) == ["0", "1", "2", "3"]


def test_jobs_that_wait_read_the_config_that_they_were_submitted_with(project, gate, user):
    first = farside.task(gate).submit()
    logged(first, "at the gate")
    write("run.sh", "cat config.yaml conf/model/size.yaml")
    jobs = []
    for rate in ("0.1", "0.01", "0.001"):
        write("config.yaml", f"lr: {rate}\n")
        write("conf/model/size.yaml", f"size: {rate}\n")
        jobs.append(farside.command(["sh", "run.sh"], after=first).submit())
    write("run.sh", "echo edited")
    gate.open()
    expected = [[f"lr: {rate}", f"size: {rate}"] for rate in ("0.1", "0.01", "0.001")]
    assert [list(job.logs(follow=True)) for job in jobs] == expected
    assert user.farside("rerun", jobs[0].id).stdout.splitlines() == expected[0]
    assert Path("config.yaml").read_text() == "lr: 0.001\n"


def test_any_program_reads_the_code_as_it_was_submitted(project, gate):
    write("model.py", "print('old')\n")
    first = farside.task(gate).submit()
    job = farside.command("cat model.py; python -I model.py; echo 1 > result", after=first).submit()
    write("model.py", "print('new')\n")
    gate.open()
    assert list(job.logs(follow=True)) == ["print('old')", "old"]
    assert Path("result").read_text() == "1\n"


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("writer", ["python", "shell", "with outputs"])
def test_a_step_reads_what_the_one_before_it_wrote(home, gate, writer, exists):
    git("init", "-q")
    write("config.yaml", "as submitted\n")
    if exists:
        write("stats.json", "from an earlier run\n")
    if writer == "python":
        first = farside.task(lambda: gate() or Path("stats.json").write_text("fresh\n"))
    else:
        outputs = "stats.json" if writer == "with outputs" else None
        line = f"echo at the gate; {until(gate.path)}; echo fresh > stats.json"
        first = farside.command(line, outputs=outputs)
    job = first.submit()
    logged(job, "at the gate")
    second = farside.command("cat stats.json config.yaml", after=job).submit()
    write("config.yaml", "edited while the first ran\n")
    gate.open()
    assert list(second.logs(follow=True)) == ["fresh", "as submitted"]


def test_steps_that_update_one_output_all_count(home, gate):
    job = farside.task(gate).submit()
    for _ in range(3):
        job = farside.command("echo row >> table.csv", outputs="table.csv", after=job).submit()
    gate.open()
    assert (job.result(), Path("table.csv").read_text()) == (0, "row\n" * 3)


@pytest.mark.parametrize("edited", ["while it waits", "while it runs"])
def test_joblib_files_a_result_under_the_code_that_made_it(home, gate, edited):
    git("init", "-q")
    source = """
        import joblib

        @joblib.Memory("cache", verbose=0).cache
        def scale(x):
            return x * {}
        """
    write("maths.py", source.format(2))
    call = "import maths; print(maths.scale(10))"
    if edited == "while it waits":
        job = farside.command(["python", "-c", call], after=farside.task(gate).submit()).submit()
    else:
        line = f"echo up >&2; {until(gate.path)}; python -c '{call}'"
        job = farside.command(line).submit()
        logged(job, "up")
    write("maths.py", source.format(1000))
    gate.open()
    assert list(job.logs(follow=True))[-1] == "20"
    assert subprocess.check_output([sys.executable, "-c", call], text=True) == "10000\n"


def test_relative_paths_reach_the_real_data(user):
    git("init", "-q")
    write("../sets/a", "above\n")
    write("data/deep/b", "below\n")
    write("history.csv", "first\n")
    write("scratch/old", "")
    script = """
        import pathlib, shutil
        print(open("../sets/a").read(), *map(pathlib.Path.read_text, pathlib.Path().rglob("b")))
        open("history.csv", "a").write("second\\n")
        open("data/deep/new", "w").write("written")
        shutil.rmtree("scratch")
        """
    job = farside.command([write("job.py", script)], outputs="model").submit()
    assert list(job.logs(follow=True)) == ["above", " below", ""]
    assert Path("history.csv").read_text() == "first\nsecond\n"
    assert Path("data/deep/new").read_text() == "written"
    assert Path("scratch/old").exists()  # The job had only a link to it, and its log says so.
    assert "Kept your scratch/old" in user.farside("logs", job.id).stderr
    assert job.files().keys() == {"history.csv", "data/deep/new"}


def test_a_large_folder_is_linked_whole_and_its_outputs_are_still_found(home, monkeypatch):
    for number in range(2100):
        write(f"shards/{number}", "")
    job = farside.command("test -L shards && echo 1 > shards/index", outputs="model").submit()
    assert (job.result(), Path("shards/index").read_text()) == (0, "1\n")
    assert job.files() == {"shards/index": 2}


def test_jobs_that_run_in_place_side_by_side_list_their_own_files(home):
    gates = Gate("../first"), Gate("../second")

    def work(number):
        Path(f"result-{number}").write_text("x")
        gates[number].open()
        gates[1 - number]()

    group = farside.task(work).map([0, 1])
    list(group)
    assert [job.files() for job in group.jobs] == [{"result-0": 1}, {"result-1": 1}]

    first, second = group.jobs
    os.truncate(home / "jobs" / first.id / "attempt-1/runner.jsonl", 0)
    assert second.files() == {"result-1": 1}  # Though nothing says any more when the other ran.


def test_a_killed_runners_files_are_put_in_place(home):
    job = farside.command("echo 1 > model; echo up; exec sleep 600", outputs="model").submit()
    logged(job, "up")
    os.kill(runner_pid(job), 9)
    assert job.wait().reason == "lost"
    assert (Path("model").read_text(), fetched(job)) == ("1\n", {"model": "1\n"})


def test_a_job_that_a_job_submits_sees_its_parents_files(home):
    def parent():
        Path("config.yaml").write_text("from the parent\n")
        return list(farside.command("cat config.yaml").submit().logs(follow=True))

    assert farside.task(parent, outputs="model").run() == ["from the parent"]
    wait_for(Path("config.yaml").exists)


def test_a_step_replaces_the_output_that_the_one_before_it_wrote_in_place(home, gate):
    first = farside.task(gate).submit()
    pretrain = farside.command("echo pretrained > model.pt", after=first).submit()
    tune = farside.command("echo tuned >> model.pt", outputs="model.pt", after=pretrain).submit()
    use = farside.command("cat model.pt", after=tune).submit()
    gate.open()
    assert list(use.logs(follow=True)) == ["pretrained", "tuned"]


def test_a_failed_job_spares_the_file_behind_an_output_that_is_a_link(home):
    write("ck/e1.pt", "whole\n")
    os.symlink("ck/e1.pt", "last.pt")
    job = farside.command("echo cut > last.pt; exit 1", outputs="last.pt").submit()
    assert job.wait().exit_code == 1
    assert Path("ck/e1.pt").read_text() == "whole\n"
    assert fetched(job, "ck") == {"ck/e1.pt": "cut\n"}


@pytest.mark.parametrize("has_code", [False, True])
def test_a_walk_finds_every_file_of_a_large_folder(project, has_code):
    for number in range(3000):
        write(f"data/{number % 3}/{number}.jpg", "")
    if has_code:
        write("data/prepare.py", "")

    def count():
        walked = sum(name.endswith(".jpg") for _, _, names in os.walk("data") for name in names)
        return walked, len(list(Path("data").rglob("*.jpg")))

    assert farside.task(count, outputs="model").run() == (3000, 3000)


def test_tools_that_keep_links_are_given_the_files(home):
    write("data/x.bin", "data\n")
    write("best/w.bin", "v1\n")
    line = "tar cf out.tar data; find data -type f; cp -r best prev; echo v2 > best/w.bin"
    job = farside.command(line, outputs="out.tar").submit()
    assert next(job.logs(follow=True)) == "data/x.bin"
    job.wait()
    assert subprocess.check_output(["tar", "xOf", "out.tar", "data/x.bin"]) == b"data\n"
    assert (Path("prev/w.bin").read_text(), Path("best/w.bin").read_text()) == ("v1\n", "v2\n")


def test_a_deep_working_directory_has_its_whole_project(home, monkeypatch):
    git("init", "-q")
    write("a/data.bin", "found\n")
    os.makedirs("a/b/c/d/e")
    monkeypatch.chdir("a/b/c/d/e")
    job = farside.command("cat ../../../../data.bin > model", outputs="model").submit()
    assert (job.result(), Path("model").read_text()) == (0, "found\n")


@pytest.mark.parametrize("language", ["python", "shell"])
def test_rows_that_jobs_append_side_by_side_all_count(home, gate, language):
    def add_row(number):
        is_new = not os.path.exists("results.csv")
        with open("results.csv", "a") as table:
            if is_new:
                table.write("header\n")
            table.write(f"{number}\n")
        gate()

    def submit(number):
        if language == "python":
            return farside.task(add_row, outputs="model").submit(number)
        rows = f"test -e results.csv || echo header >> results.csv; echo {number} >> results.csv"
        line = f"{rows}; echo at the gate; {until(gate.path)}"
        return farside.command(line, outputs="model").submit()

    jobs = [submit(1), submit(2)]
    for job in jobs:
        logged(job, "at the gate")
    gate.open()
    for job in jobs:
        job.wait()
    assert Path("results.csv").read_text() in ("header\n1\n2\n", "header\n2\n1\n")


def test_git_sees_a_clean_tree_as_clean(home):
    git("init", "-q")
    for name in ("README.md", "docs/figure.png", "requirements.txt", "train.py"):
        write(name, "text\n")
    git("add", ".")
    git("-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "first")
    farside.command("git status --short --untracked-files=no > seen", outputs="seen").run()
    assert Path("seen").read_text() == ""


def test_a_job_in_place_resumes_from_a_state_file_that_looks_like_a_config(user):
    write("state.json", "0")
    script = """
        import pathlib
        state = pathlib.Path("state.json")
        state.write_text(str(int(state.read_text()) + 5))
        print(state.read_text())
        """
    assert user.farside("run", write("train.py", script)).stdout == "5\n"
    assert user.farside("rerun", "--resume", "train.py").stdout == "10\n"


def test_a_cancelled_job_is_not_said_to_have_written_the_files_of_others(user):
    with open("../elsewhere", "w"):
        job = farside.command("echo up; sleep 60", outputs="model").submit()
        logged(job, "up")
        job.cancel()
    stderr = user.farside("logs", job.id).stderr
    assert "matched no file" in stderr
    assert "killed while it wrote" not in stderr


def test_a_tracked_database_is_shared(home):
    git("init", "-q")
    write("study.db", "")
    git("add", "study.db")
    farside.command("printf row | dd of=study.db; exit 1", outputs="model").submit().wait()
    assert Path("study.db").read_text() == "row"
