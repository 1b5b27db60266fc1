"""What a submit with `cache` finds, what it says, and what it leaves in the user's folder."""

import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import add_target, logged, reaches, wait_for, write

import farside
from farside.client.targets import current_home
from farside.state.cache_index import CacheIndex, Entry, read_note

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("home")]


def shell(line, **options):
    return farside.command(["sh", "-c", line, "sh"], cache=True, **options)


def held(**options):
    """A task whose jobs run until `release`. No key sees a file in the state folder."""

    def wait(*words):
        print("waiting", flush=True)
        while not os.path.exists(os.environ["FARSIDE_HOME"] + "/released"):
            time.sleep(0.02)
        return 0

    return farside.task(wait, cache=True, **options)


def release():
    Path(os.environ["FARSIDE_HOME"], "released").touch()


def finished(job):
    assert job.wait().state == "succeeded", list(job.logs())
    return job


def digest_of(job):
    return read_note(current_home().job(job.id)).digest


def test_the_same_call_gives_the_earlier_job_and_says_so(capsys):
    double = farside.task(lambda x: 2 * x, cache=True)
    first = finished(double.submit(4))
    again = double.options(cpus=1, name="other").submit(4)
    assert (again, again.result()) == (first, 8)
    assert double.submit(5).result() == 10
    assert capsys.readouterr().err.count(f"cached: job {first.id}") == 1


def test_a_job_without_the_option_neither_finds_nor_is_found():
    plain = finished(farside.command(["true"]).submit())
    cached = finished(farside.command(["true"], cache=True).submit())
    assert len({plain, cached, farside.command(["true"]).submit()}) == 3


def test_a_targets_default_turns_it_on_and_a_flag_off(home, user):
    add_target(home, "lab", url="local", defaults={"cache": True})
    first, again, fresh = (
        user.farside("run", "-d", "--on", "lab", *flags, "true").stdout
        for flags in ([], [], ["--no-cache"])
    )
    assert first == again != fresh


def test_a_hit_starts_no_agent_and_asks_for_no_offer(home, monkeypatch):
    first = finished(shell("true").submit())
    with monkeypatch.context() as patch:
        patch.setattr("farside.backends.host.local.LocalBackend.offers", None)
        patch.setattr("farside.node.agent.agent_client.open_request", None)
        assert shell("true").submit() == first


def test_a_hit_is_the_newest_job_of_its_name():
    echo = shell('echo "$1"', name="prepare")
    first = finished(echo.submit("a"))
    finished(echo.submit("b"))
    echo.submit("a")
    assert farside.job("prepare") == first


def test_a_long_run_of_hits_has_one_summary(user):
    script = """
        import farside
        for job in [farside.task(abs, cache=True).submit(x) for x in range(6)]:
            job.result()
    """
    assert user.script(script).stderr == ""
    lines = user.script(script).stderr.splitlines()
    assert lines[3:] == ["farside: cached: 3 more submits found an earlier job"]


# Jobs that are never hits.


def test_a_failure_runs_again_and_show_says_why(user):
    failed = shell("exit 3").submit()
    failed.wait()
    again = shell("exit 3").submit()
    assert again != failed
    reason = f"job {failed.id} had the same work, but it ended as failed (exit)"
    assert f"miss: {reason}" in user.farside("show", again.id).stdout


def test_a_cancelled_job_runs_again():
    cancelled = held().submit()
    cancelled.cancel()
    assert held().submit() != cancelled


def test_a_job_whose_value_is_gone_runs_again(home):
    first = finished(farside.task(abs, cache=True).submit(-1))
    (home / "jobs" / first.id / "attempt-1/result").unlink()
    assert farside.task(abs, cache=True).submit(-1).result() == 1


def test_rm_takes_a_jobs_entry_with_it(home, user):
    first = finished(shell("true").submit())
    user.farside("rm", first.id)
    assert not os.listdir(home / "cache")
    assert shell("true").submit() != first


def test_gc_deletes_the_entries_whose_jobs_are_gone(home, user):
    kept, gone = (finished(shell(line).submit()) for line in ("true", ":"))
    shutil.rmtree(home / "jobs" / gone.id)
    user.farside("gc", "--yes")
    assert os.listdir(home / "cache") == [digest_of(kept)]
    assert shell("true").submit() == kept


def test_a_damaged_entry_is_passed_over(home):
    first = finished(shell("true").submit())
    (home / "cache" / digest_of(first) / "0").write_text("{")
    second = finished(shell("true").submit())
    assert second != first
    assert shell("true").submit() == second


def test_an_interactive_job_is_not_cached(user):
    for text in ("one", "two"):
        with open(write("../stdin", text)) as stdin:
            done = user.farside("run", "--cache", "-i", "cat", stdin=stdin)
        assert done.stdout == text
        assert "not cached: it is interactive" in done.stderr
    assert user.json("show", "cat")["cache"]["outcome"] == "uncacheable"


# Files.


def test_run_gives_the_output_and_a_deleted_file_again(user):
    words = ["run", "--cache", "--outputs", "out.bin", "sh", "-c", "echo $$ | tee out.bin"]
    first = user.farside(*words)
    os.unlink("out.bin")
    assert user.farside(*words).stdout == first.stdout == Path("out.bin").read_text()


def test_a_hit_replaces_the_output_of_a_later_job():
    train = shell('rm -f model.pt; echo "$1" > model.pt', outputs="model.pt")
    first = finished(train.submit("a"))
    finished(train.submit("b"))
    assert train.submit("a") == first
    assert Path("model.pt").read_text() == "a\n"


def test_run_replaces_a_later_jobs_file_of_the_output_folder():
    def train(word):
        (farside.context().output_dir / "model.pt").write_text(word)

    for word in "aba":
        farside.task(train, cache=True).run(word)
    assert Path("outputs/model.pt").read_text() == "a"
    assert len(farside.jobs()) == 2


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: write(path, "other")])
def test_a_file_that_was_written_in_place_must_be_as_it_was_left(spoil):
    train = shell("head -c 5 /dev/zero | dd of=model.pt")  # No log has this write.
    first = finished(train.submit())
    assert train.submit() == first
    spoil("model.pt")
    assert finished(train.submit()) != first
    assert Path("model.pt").read_bytes() == bytes(5)


def test_a_file_that_was_rewritten_with_more_lines_is_not_a_shared_log():
    def count(lines):
        Path("OUT.TXT.".lower()[:-1]).write_text("line\n" * lines)  # The key does not see it.

    for lines in (1, 2, 1):
        farside.task(count, cache=True).submit(lines).result()
    assert Path("out.txt").read_text() == "line\n"


@pytest.mark.parametrize("options", [{}, {"outputs": "model.pt"}], ids=["in place", "apart"])
def test_jobs_that_append_to_one_log_stay_cached(options):
    def note(x):
        with open("RUNS.TXT.".lower()[:-1], "a") as log:  # A name that the key does not see.
            print(x, file=log)

    for x in (1, 2, 1, 2):
        farside.task(note, cache=True, **options).submit(x).result()
    assert Path("runs.txt").read_text() == "1\n2\n"


def test_what_the_script_writes_meanwhile_is_not_the_jobs():
    first = held().submit()
    logged(first, "waiting")
    write("results.bin", "so far")
    release()
    finished(first)
    write("results.bin", "so far, and more")
    assert held().submit() == first


def test_a_redirection_that_is_still_open_is_not_the_jobs():
    first = held().submit()
    logged(first, "waiting")
    words = ["sh", "-c", "exec cat > run.out"]
    with subprocess.Popen(words, stdin=subprocess.PIPE) as tee:
        wait_for(Path("run.out").exists)
        release()
        finished(first)
        tee.communicate(b"done")
    assert held().submit() == first


# Jobs that are under way.


def test_a_running_job_is_joined_whatever_its_resources():
    first = reaches(held().submit(), "running")
    assert held(memory="1G").submit() == first


def test_a_waiting_job_is_joined_only_with_the_same_resources(capsys):
    reaches(held(cpus=2).submit(), "running")
    small = shell("true", memory="100M").submit()
    assert shell("true", memory="100M").submit() == small
    assert shell("true", memory="200M").submit() != small
    assert f"another `memory`; `farside cancel {small.id}`" in capsys.readouterr().err


def test_ctrl_c_leaves_a_job_that_was_only_joined(user):
    line = "echo waiting; exec sleep 100"
    id = user.farside("run", "-d", "--cache", "sh", "-c", line).stdout.strip()
    with user.start("-m", "farside", "run", "--cache", "sh", "-c", line) as joined:
        assert joined.stdout.readline() == "waiting\n"
        joined.send_signal(signal.SIGINT)
        assert f"`farside cancel {id}`" in joined.communicate()[1]
    assert farside.job(id).status().state == "running"


def test_processes_that_submit_at_once_get_one_job_for_each_item(user):
    script = """
        import sys, farside
        task = farside.task(abs, cache=True)
        print(flush=True)
        sys.stdin.read()
        print(*(job.id for job in task.map(range(5)).jobs))
    """
    write("main.py", script)
    processes = [user.start("main.py", stdin=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    printed = set()
    for process in processes:
        with process:
            printed.add(process.stdout.read())
    assert len(printed) == 1
    assert len(farside.jobs()) == 5


@pytest.mark.parametrize(
    "step",
    [
        "farside.state.job_index:JobStore.add",
        "farside.backends.host.local:LocalBackend.start",
        "farside.client.cache.claims:Claims.give_up_unused",
    ],
    ids=["before storing", "before queueing", "after queueing"],
)
def test_the_work_of_a_submitter_that_is_killed_is_done_once(user, step):
    words = ["sh", "-c", "echo ran >> ../runs"]
    script = f"""
        import os, pkgutil, farside
        owner, _, method = {step!r}.rpartition(".")
        setattr(pkgutil.resolve_name(owner), method, lambda *args: os.kill(os.getpid(), 9))
        farside.command({words}, cache=True).submit()
    """
    user.script(script, status=-signal.SIGKILL)
    user.farside("run", "--cache", *words)
    assert Path("../runs").read_text() == "ran\n"


def test_the_claim_of_a_silent_process_on_another_host_lapses(home):
    first = finished(shell("true").submit())
    mark = write(home / "holds/submit.1.elsewhere.1.0_0", "")
    os.utime(mark, (0, 0))
    CacheIndex(current_home()).add(digest_of(first), Entry(1, "0000000z", submitter=mark.name))
    assert shell("true").submit() == first


# Maps and executors.


def test_a_map_runs_only_its_new_items_and_equal_ones_once(capsys):
    square = farside.task(lambda x: x * x, cache=True)
    assert list(square.map([1, 2, 2], parallel=1)) == [1, 4, 4]
    group = square.map([3, 2, 1, 3], parallel=1)
    assert list(group) == list(farside.group(group.id)) == [9, 4, 1, 9]
    assert len(farside.jobs()) == 3
    assert capsys.readouterr().err.count("cached: 2 of 4 jobs") == 1


def test_a_map_in_chunks_runs_only_its_new_chunks():
    square = farside.task(lambda x: x * x, cache=True)
    square.map(range(4), chunksize=2).wait()
    assert list(square.map(range(5), chunksize=2)) == [0, 1, 4, 9, 16]
    assert len(farside.jobs()) == 3


def test_cancelling_a_group_leaves_the_jobs_that_it_joined(user):
    first = held().map(["a"])
    second = held().map(["a", "b"])
    second.cancel()
    user.farside("cancel", second.id)
    release()
    assert [status.state for status in second.wait()] == ["succeeded", "cancelled"]
    assert list(first) == [0]


def test_a_shared_job_goes_with_the_last_group_that_has_it(user):
    first, second = shell("true").map(["a", "b"]), shell("true").map(["b", "c"])
    first.wait(), second.wait()
    user.farside("rm", first.id)
    assert set(farside.jobs()) == set(second.jobs)
    assert len(user.json("ls", "--group", second.id)) == 2
    user.farside("rm", second.id)
    assert farside.jobs() == []


def test_an_executor_finds_earlier_and_equal_calls():
    for _ in range(2):
        with farside.Executor(cache=True) as executor:
            assert list(executor.map(abs, [-1, -2, -1])) == [1, 2, 1]
    assert len(farside.jobs()) == 2


def test_a_future_cannot_cancel_a_job_that_it_joined():
    reaches(held(cpus=2).submit(), "running")
    waiting = farside.task(abs, cache=True).submit(-1)
    with farside.Executor(cache=True) as executor:
        future = executor.submit(abs, -1)
        assert not future.cancel()
        release()
    assert future.result() == waiting.result() == 1


def test_a_running_job_is_not_joined_once_a_file_that_it_read_has_changed():
    def load(fold):
        print(Path(f"fold{fold}.csv").read_text(), flush=True)
        time.sleep(600)

    task = farside.task(load, cache=True)
    write("fold1.csv", "old")
    first = task.submit(1)
    logged(first, "old")
    assert task.submit(1) == first
    write("fold1.csv", "new")
    assert task.submit(1) != first


def test_a_miss_is_explained_by_the_job_with_the_same_arguments(user):
    task = farside.task(lambda rate: Path("config.yaml").read_text(), cache=True)
    for text in ("old", "new"):
        write("config.yaml", text)
        jobs = [finished(task.submit(rate)) for rate in (1, 2)]
    assert user.json("show", jobs[1].id)["cache"]["differing"] == ["file config.yaml"]


def test_hits_that_take_turns_at_one_file_keep_one_copy_of_what_they_replace(home):
    save = shell('echo "$1" >model.pt', outputs="model.pt")
    for rate in "121212":
        job = finished(save.submit(rate))
        assert Path("model.pt").read_text() == f"{rate}\n"
    assert len(list((home / "jobs" / job.id / "replaced").rglob("model.pt*"))) == 1


# Reruns.


def test_a_rerun_runs_and_becomes_the_entry():
    first = finished(shell("true").submit())
    again = finished(first.rerun(memory="1G"))
    assert first != again == shell("true").submit()


def test_a_rerun_of_a_step_in_a_chain_becomes_the_entry():
    def count(x):
        return x + len(Path("data.txt").read_text())

    write("data.txt", "abc")
    step = farside.task(count, cache=True)
    second = finished(step.submit(step.submit(0)))
    again = finished(second.rerun())
    assert second != again == step.submit(step.submit(0))


def test_a_chain_that_was_mended_by_a_rerun_is_found_whole(home):
    def flaky():
        return os.stat(os.environ["FARSIDE_HOME"] + "/mended").st_size

    def chain():
        first = farside.task(flaky, cache=True).submit()
        second = farside.task(str, cache=True).submit(first)
        return first, second, shell("true", after=second).submit()

    first, second, third = chain()
    assert third.wait().state == "cancelled"
    (home / "mended").touch()
    mended = first.rerun()
    last = finished(third.rerun())
    assert chain() == (mended, second.rerun(), last)

    other_value = finished(first.rerun())
    again = chain()
    assert again[0] == other_value
    assert again[2] != last


def test_a_rerun_that_fails_leaves_the_earlier_success(home):
    check = shell('test ! -e "$FARSIDE_HOME/broken"')
    first = finished(check.submit())
    (home / "broken").touch()
    assert first.rerun().wait().state == "failed"
    assert check.submit() == first


def test_a_rerun_with_another_variable_does_not_stand_for_the_old_work():
    first = finished(shell("echo $A", env={"A": "1"}).submit())
    finished(first.rerun(env={"A": "2"}))
    assert shell("echo $A", env={"A": "1"}).submit() == first


def test_a_rerun_on_changed_data_does_not_stand_for_the_old_work():
    read = shell("cat data", inputs={"data": write("../data", "old")})
    first = finished(read.submit())
    write("../data", "new")
    finished(first.rerun())
    write("../data", "old")
    assert read.submit() == first


# What `show` and `plan` say.


def test_show_names_what_differs_from_the_nearest_job(user):
    train = farside.task(lambda lr, depth: lr, cache=True)
    nearest = train.submit(1, 1)
    train.submit(3, 3)
    cache = user.json("show", train.submit(1, 2).id)["cache"]
    assert (cache["outcome"], cache["job"]) == ("miss", nearest.id)
    assert cache["differing"] == ["argument depth"]


def test_plan_says_whether_it_would_hit_and_creates_nothing(home, user):
    assert user.json("plan", "--cache", "true")["cache"]["outcome"] == "miss"
    assert not (home / "cache").exists()
    id = user.farside("run", "-d", "--cache", "true").stdout.strip()
    assert f"hit: job {id}" in user.farside("plan", "--cache", "true").stdout


@pytest.mark.parametrize(
    "writer", ["farside.client.cache.parts.digests.create_whole", "farside.state.blobs.put"]
)
def test_a_disk_that_is_full_for_a_key_refuses_the_submit(monkeypatch, writer):
    task = shell("cat data.txt", inputs=[write("data.txt", "rows")])
    with monkeypatch.context() as full_for_a_moment:

        def refuse_once(*_):
            full_for_a_moment.undo()
            raise OSError(errno.ENOSPC, "No space left on device")

        full_for_a_moment.setattr(writer, refuse_once)
        with pytest.raises(farside.TargetError, match=r"could not be stored.*No space left"):
            task.submit()
    assert farside.jobs() == []
    assert task.submit().id == task.submit().id
