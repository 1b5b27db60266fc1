"""Copying a job's files to a store: whole saves only, and only what has changed."""

import os
import time
from pathlib import Path

import pytest
from support import MIB, write

from farside.backends.sync.node.mirror import Mirror
from farside.backends.sync.node.restore import restore_files, resume_at
from farside.backends.sync.node.stored import StoredJob
from farside.backends.sync.replica import Replica
from farside.model import endings
from farside.model.errors import TargetError
from farside.model.record import Code, Record
from farside.node.workdir import saves
from farside.node.workdir.baseline import Baseline
from farside.node.workdir.open_files import note_ending, note_lost_runner, note_open_files
from farside.node.workdir.stream import FileRequest
from farside.state.home import Home
from farside.state.job_folder import RUNNER_EVENTS
from farside.state.object_store import FolderStore

FIRST = {"ckpt/a": "first a", "ckpt/b": "first b"}


class CountingStore(FolderStore):
    def __init__(self, path):
        super().__init__(path)
        self.sent = 0
        self.requests = 0
        self.meanwhile = lambda: None

    def put(self, name, source):
        self.meanwhile()
        self.requests += 1
        if "/data/" in name and "index" not in name:
            self.sent += len(source)
        super().put(name, source)


class Attempt:
    """A job's folder on a machine that will not last, with `cwd` as its working directory."""

    def __init__(self, top, limit=100 * MIB):
        options = {"outputs": ["named"]}
        self.record = Record("0aaaaaaz", "job", "", "", 0, options, "/p", Code("/p", "", True))
        home = Home(str(top / "home"))
        resume_at(home, self.record, 1, {})
        self.folder = home.job(self.record.id)
        self.attempt = self.folder / "attempt-1"
        self.cwd = Path(self.folder / "work/p")
        self.cwd.mkdir(parents=True)
        Baseline(files={}, links={}, folders={"/p"}).write(self.folder / "work")
        self.store = CountingStore(str(top / "store"))
        self.mirror = Mirror(self.store, self.folder, 1, limit)

    def save(self, over=False):
        """Make a save, and return the texts that the store then has."""
        self.mirror._next_save = 0
        self.mirror.copy(over=over)
        job = StoredJob(self.store, self.record.id)
        _, index = job.last_index(1)
        texts = dict.fromkeys(index.chunks, "")
        for part in job.parts(index, map(FileRequest, index.chunks)):
            texts[part.name] += part.data.decode()
        return {name.removeprefix("work/p/"): text for name, text in texts.items()}

    def end(self, retry):
        self.folder.end(RUNNER_EVENTS, endings.preempted(), retry)


@pytest.fixture
def job(tmp_path):
    job = Attempt(tmp_path)
    for name, text in FIRST.items():
        write(job.cwd / name, text)
    assert job.save() == FIRST
    return job


def test_a_save_waits_for_all_of_its_files(job):
    write(job.cwd / "ckpt/a", "second a")
    with open(job.cwd / "ckpt/b", "w") as file:
        assert [job.save(), job.save(), job.save()] == [FIRST] * 3
        file.write("second b")
    assert job.save() == {"ckpt/a": "second a", "ckpt/b": "second b"}


def test_an_old_checkpoint_stays_until_the_next_is_whole(job):
    (job.cwd / "ckpt/a").unlink()
    with open(job.cwd / "ckpt/c", "w"):
        assert job.save() == FIRST


def test_a_file_that_is_being_written_holds_up_no_other_folder(job):
    write(job.cwd / "plots/loss", "curve")
    with open(job.cwd / "ckpt/b", "w"):
        assert job.save() == {**FIRST, "plots/loss": "curve"}


def test_a_file_that_changes_as_it_is_copied_spoils_the_save(job):
    write(job.cwd / "ckpt/a", "x" * 20 * MIB)
    job.store.meanwhile = lambda: write(job.cwd / "ckpt/a", "cut")
    assert job.save() == FIRST


def test_a_file_that_may_not_be_read_holds_up_no_other(job, monkeypatch):
    def refusing(path, mode):  # Root, who may run this test, can read any file.
        if path.endswith("/secret"):
            raise PermissionError(path)
        return open(path, mode)

    monkeypatch.setattr(saves, "open", refusing, raising=False)
    write(job.cwd / "ckpt/a", "second a")
    write(job.cwd / "ckpt/secret", "")
    job.end(None)
    assert job.save(over=True) == {**FIRST, "ckpt/a": "second a"}
    sentence = "Permissions kept 1 file from being saved, such as ckpt/secret."
    assert job.folder.progress().ended.message.endswith(sentence)


def test_logs_hold_up_nothing(job):
    with open(job.cwd / "ckpt/train.log", "w"), open(job.cwd / "ckpt/appended", "a"):
        (job.cwd / "ckpt/b").unlink()
        assert job.save() == {"ckpt/a": "first a", "ckpt/appended": "", "ckpt/train.log": ""}


@pytest.mark.parametrize(
    ("name", "warned", "full"), [("c", True, False), ("b", False, False), ("c", False, True)]
)
def test_what_a_killed_job_was_writing_is_not_saved(job, name, warned, full):
    with open(job.cwd / "ckpt" / name, "w"):
        if warned:
            note_open_files(job.folder, job.attempt)
    os.utime(job.cwd / "ckpt" / name, ns=(0, time.time_ns()))
    note_open_files(job.folder, job.attempt)  # SIGKILL is sent again.
    torn = note_ending(job.attempt, killed=True, out_of_memory=full)
    assert torn == (["work/p/ckpt/c"] if warned else [])
    assert job.save(over=True) == FIRST


def test_what_a_job_wrote_just_as_its_runner_was_killed_is_not_saved(job):
    write(job.cwd / "ckpt/a", "second a")
    write(job.cwd / "first/weights", "half")
    os.utime(write(job.cwd / "plots/loss", "curve"), (0, time.time() - 10))
    note_lost_runner(job.attempt)
    job.end(retry={})
    assert job.save(over=True) == {**FIRST, "plots/loss": "curve"}


def test_a_file_that_was_open_long_before_its_runner_was_killed_is_not_saved(job):
    with open(job.cwd / "ckpt/b", "w") as file:
        print("half of the second b", file=file, flush=True)
        assert job.save() == FIRST
    os.utime(job.cwd / "ckpt/b", (0, time.time() - 10))
    note_lost_runner(job.attempt)
    assert job.save(over=True) == FIRST


@pytest.mark.parametrize(("retry", "is_kept"), [(None, True), ({}, False)])
def test_an_unfinished_file_that_replaces_nothing_is_kept_unless_a_retry_follows(
    job, retry, is_kept
):
    with open(job.cwd / "results.h5", "w"):
        note_open_files(job.folder, job.attempt)
    note_ending(job.attempt, killed=True, out_of_memory=False)
    job.end(retry)
    assert ("results.h5" in job.save(over=True)) == is_kept


@pytest.mark.parametrize("has_ending", [True, False])
def test_changes_that_a_memory_kill_has_cost_are_told(job, has_ending):
    write(job.cwd / "ckpt/b", "second b")
    note_ending(job.attempt, killed=True, out_of_memory=True)
    if has_ending:
        job.end(retry=None)
    assert job.save(over=True) == FIRST
    told = Path(job.attempt, RUNNER_EVENTS if has_ending else "output").read_bytes()
    assert b"its last changes to 1 file were not kept, such as ckpt/b." in told


def test_a_save_that_was_finished_after_the_signal_counts(job):
    with open(job.cwd / "ckpt/b", "w") as file:
        note_open_files(job.folder, job.attempt)
        file.write("last b")
    assert note_ending(job.attempt, killed=False, out_of_memory=False) == []
    assert job.save(over=True) == {"ckpt/a": "first a", "ckpt/b": "last b"}


def test_a_change_that_keeps_size_and_time_is_saved(job):
    job.save()
    before = (job.cwd / "ckpt/a").stat()
    write(job.cwd / "ckpt/a", "other a")
    os.utime(job.cwd / "ckpt/a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job.save()["ckpt/a"] == "other a"


def test_only_what_changed_is_sent(job):
    write(job.cwd / "train.log", os.urandom(6 * MIB).hex())
    job.save()
    job.store.sent = 0
    with open(job.cwd / "train.log", "a") as log:
        log.write("one more line")
    os.rename(job.cwd / "ckpt/a", job.cwd / "ckpt/renamed")
    (job.cwd / "ckpt/b").touch()
    assert job.save()["ckpt/renamed"] == "first a"
    assert job.store.sent == len("one more line")


def test_many_small_files_take_few_requests(job):
    for number in range(2000):
        write(job.cwd / f"samples/{number}", str(number))
    job.store.requests = 0
    assert len(job.save()) == 2002
    assert job.store.requests == 3  # A pack, the index and the summary.


def test_the_store_keeps_nothing_of_earlier_saves(job):
    for _ in range(3):
        write(job.cwd / "ckpt/a", os.urandom(MIB).hex())
        job.save()
    job.save(over=True)
    assert sum(job.store.sizes(f"jobs/{job.record.id}").values()) < 3 * MIB


def test_passing_the_limit_is_said_at_once_and_spares_the_newest_and_the_named(tmp_path):
    job = Attempt(tmp_path, limit=10)
    for age, name in enumerate(["new", "old", "named"]):
        os.utime(write(job.cwd / name, "x" * 8), (1000 - age,) * 2)
    assert job.save().keys() == {"new", "named"}
    sentence = (
        "leaves out 1 file (8 B), such as old. Name them in `outputs`, or raise `max_kept_size`."
    )
    assert sentence.encode() in Path(job.attempt, "output").read_bytes()
    job.end(None)
    job.save(over=True)
    assert job.folder.progress().ended.message.endswith(sentence)


def test_a_store_of_format_1_gives_a_retry_its_files(tmp_path):
    job = Attempt(tmp_path)
    prefix = tmp_path / "store/jobs" / job.record.id
    files = '"outputs": {"m": [3, false]}, "checkpoint": {"s": [4, false, "v1", 7]}'
    write(
        prefix / "attempt-1/summary.json",
        f'{{"attempt": 1, "events": {{}}, "sizes": {{}}, {files}}}',
    )
    write(prefix / "outputs/m", "model")  # It was overwritten after that summary.
    write(prefix / "checkpoint/v1/s", "step")
    restore_files(job.store, Home(str(tmp_path / "home")), job.record, 2)
    restored = Path(job.folder / "restored")
    assert (restored / "outputs/m").read_text() == "model"
    assert (restored / "checkpoint/s").read_text() == "step"
    assert (restored / "checkpoint/s").stat().st_mtime_ns == 7


@pytest.mark.parametrize("name", ["job.json", "attempt-1/../job.json", "replaced/p/model"])
def test_another_machine_writes_only_in_a_jobs_attempts(tmp_path, name):
    replica = Replica(Home(str(tmp_path)), "0aaaaaaz", None)
    with pytest.raises(TargetError, match="outside its attempts"):
        replica.keep(name, b"{}")
    assert not any(tmp_path.iterdir())
