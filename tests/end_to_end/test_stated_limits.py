"""The limits of docs/reference/limits.md, and text that must not drive a terminal."""

import itertools
import json
import mmap
import os
import pickle
import shutil
from pathlib import Path

import pytest
from support import MIB, wait_for, write

import farside
from farside.config.documents import read_toml
from farside.config.env_file import read_env_file
from farside.config.job_file import read_job_file
from farside.model import limits
from farside.node.runner.log_limit import Log
from farside.state.log_frames import NOTE, STDOUT, frame, whole_frames

# YAML in which each alias stands for twice as much as the one before.
DOUBLING = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_job_file, DOUBLING, "aliases written out, the file is over 200,000 values"),
        (read_job_file, f"name: &a {'x' * 20_000}\ncommand: [{'*a,' * 900}]", "or 16 MiB"),
        (read_job_file, "env: &a {<<: *a}", "aliases have no end"),
        (read_toml, "a = " + "[" * 5000, "nested too deeply"),
        (read_env_file, "#" * (MIB + 1), "larger than 1 MiB"),
    ],
    ids=["values", "characters", "cycle", "nesting", "size"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, read, text, message):
    with pytest.raises(farside.SpecError, match=message):
        read(write(tmp_path / "file", text))


def test_what_the_kernel_takes_runs_and_more_is_refused(home):
    longest = "é" * (limits.ARGUMENT // 2) + "x"
    task = farside.command('echo ${#A} $#; printf %s "$1" | wc -c', env={"A": "x" * 131_069})
    job = task.submit(*[longest] * 14)
    assert job.result() == 0
    assert list(job.logs()) == ["131069 14", "131071"]

    with pytest.raises(farside.SpecError, match="A word of the command has 131,072 bytes"):
        task.submit(longest + "x")
    with pytest.raises(farside.SpecError, match="The variable A has 131,072 bytes"):
        task.options(env={"A": "x" * 131_070})
    with pytest.raises(farside.SpecError, match=r"words and variables come to 2\S* MiB"):
        task.submit(*[longest] * 15)
    assert farside.jobs() == [job]


def test_an_endless_map_is_refused(home):
    with pytest.raises(farside.SpecError, match="at most 100,000 jobs"):
        farside.task(abs).map(itertools.count())


def test_a_huge_argument_is_refused(home):
    with open("sparse", "w+b") as file:
        file.truncate(limits.PICKLES + 1)
        huge = pickle.PickleBuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with pytest.raises(farside.SpecError, match=r"at most 32 GiB.* `inputs`"):
        farside.task(len).plan(huge)


@pytest.mark.slow
def test_a_full_queue_takes_no_more(home, user):
    # It is the agent that counts, so this takes a copy of farside whose limit is small.
    shutil.copytree(Path(farside.__file__).parent, "../copy/farside")
    with open("../copy/farside/model/limits.py", "a") as file:
        file.write("JOBS = 2\n")
    env = {**os.environ, "PYTHONPATH": os.path.abspath("../copy")}
    for _ in range(2):
        user.farside("run", "-d", "sleep", "100", env=env)
    assert "The queue is full" in user.farside("run", "touch", "ran", status=125, env=env).stderr
    assert len(farside.jobs()) == 2
    assert not os.path.exists("ran")
    farside.jobs()[0].cancel()
    user.farside("run", "true", env=env)


@pytest.mark.parametrize(("count", "kept"), [(10, 10), (20, 20), (50, 20)])
def test_a_log_keeps_its_beginning_and_its_last_words(tmp_path, count, kept):
    pieces = [bytes([n]) * 100_000 for n in range(count)]
    log = Log(str(tmp_path / "log"), MIB)
    for piece in pieces:
        log.keep(frame(STDOUT, piece))
    log.write_tail()
    frames = whole_frames((tmp_path / "log").read_bytes())
    stored = [data for stream, data in frames if stream != NOTE]
    head = pieces[:10]  # As many as fit in the limit.
    tail_length = kept - len(head)
    assert stored == head + pieces[count - tail_length :]
    assert bool(log.losses) == (kept < count)


def test_run_does_not_pass_a_part_of_the_output_for_the_whole(user):
    script = "echo first; head -c 9000000 /dev/zero; echo last"
    done = user.farside("run", "-q", "--max-log-size=1M", "sh", "-c", script, status=125)
    assert done.stdout.startswith("first\n")
    assert done.stdout.endswith("last\n")
    assert len(done.stdout) <= 2 * MIB
    assert "log was cut short" in done.stderr
    assert "`max_log_size`" in done.stderr
    assert farside.jobs()[0].status().state == "succeeded"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_job_that_prints_and_reports_without_end_goes_on(home, ranks):
    script = """yes '{"a": 1}' | head -c 5000000 | tee -a "$FARSIDE_METRICS_FILE"; sleep 100"""
    job = farside.command(script, max_log_size="1M", processes=ranks).submit()
    wait_for(lambda: "log was cut short" in job.status().message)
    wait_for(lambda: "metrics reached 1 MiB" in job.status().message)
    assert job.status().state == "running"
    job.cancel()
    sizes = [path.stat().st_size for path in (home / "jobs" / job.id / "attempt-1").iterdir()]
    assert max(sizes) <= 2 * MIB + 1000
    assert job.metrics()[0] == {"a": 1, "attempt": 1}


def test_report_stops_at_the_limit(home):
    def work():
        for step in range(50):
            farside.report(step=step, text="x" * 100_000)
        return "finished"

    job = farside.task(work, max_log_size="1M").submit()
    assert job.result() == "finished"
    assert [row["step"] for row in job.metrics()] == list(range(11))
    assert "metrics reached 1 MiB" in job.status().message


def test_no_text_drives_the_terminal(home, monkeypatch):
    from click.testing import CliRunner

    from farside.cli.commands import root

    odd = "a\x1b]0;b\x07\r\x9b\u202e"

    def work():
        farside.report(**{odd: odd})
        raise ValueError(odd)

    work.__name__ = odd
    write(home / "config.toml", f'[targets.{json.dumps(odd)}]\nurl = "local"')
    monkeypatch.setenv("FARSIDE_ON", odd)
    job = farside.task(work, labels={"a": odd}).submit()
    job.wait()
    for words in (["ls"], ["show", job.id], ["wait", job.id], ["plan", odd], ["run", "-d", odd]):
        output = CliRunner().invoke(root, words, color=True).output
        assert r"a\x1b]0;b\x07" in output, words
        assert not set(output) & set("\x07\r\x9b\u202e"), words
