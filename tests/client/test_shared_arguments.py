"""A large value that many jobs have is stored once, and each job gets its own."""

import functools
import linecache
import os
import shutil
import types
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
from support import stored_bytes

import farside
from farside.client.cells import cells_of
from farside.client.function_payload import function_payload
from farside.node.function import unpickling
from farside.state import segments
from farside.state.home import Home
from farside.state.job_folder import ARGUMENTS, FUNCTION, JobFolder, is_segment

MIB = 2**20
slow = pytest.mark.slow


def noise(size=MIB):
    return numpy.frombuffer(bytearray(os.urandom(size)), "uint8")


def rows(count=30_000):
    return [{"id": number, "text": f"row {number:020}"} for number in range(count)]


def first_and(data, extra):
    return int(data[0]), extra


def frame():
    import pandas

    return pandas.DataFrame({"x": noise(), "y": numpy.arange(MIB), "z": ["a", "b"] * (MIB // 2)})


def tensor(**options):
    import torch

    return torch.rand(MIB, **options)


def bfloat16():
    import torch

    return tensor(dtype=torch.bfloat16)


@dataclass
class Config:
    rate: object
    data: object


class Cache:
    """Leaves its rows out of its pickle."""

    def __init__(self):
        self.rows = rows()

    def __getstate__(self):
        return {"rows": None}


class Counted:
    """Reads its list as it is loaded."""

    def __init__(self, items):
        self.items = items

    def __setstate__(self, state):
        self.count = len(state["items"])


def files_of(function, *calls):
    """For each call, the files of its job by name."""
    batch = [[(args, {})] for args in calls]
    payload = function_payload(function, batch, os.getcwd(), "", Home(os.environ["FARSIDE_HOME"]))
    return [{**payload.shared_files, **own} for own in payload.own_files]


def size_of(*jobs):
    """The bytes in the files of some jobs, with each segment counted once."""
    files = {
        name if is_segment(name) else (number, name): chunks
        for number, own in enumerate(jobs)
        for name, chunks in own.items()
    }
    return sum(len(chunk) for chunks in files.values() for chunk in chunks)


def loaded(files, name=ARGUMENTS):
    for each, chunks in files.items():
        Path(each).write_bytes(b"".join(chunks))
    with open(os.path.abspath(name), "rb") as file:
        value = unpickling.load_in_job(file, {})
    return value[0][0] if name == ARGUMENTS else value


# What is shared.

VALUES = {
    "array": noise,
    "fortran": lambda: noise().reshape(1024, -1).T,
    "strided": lambda: noise(2 * MIB)[::2],
    "bytes": lambda: os.urandom(MIB),
    "bytearray": lambda: bytearray(os.urandom(MIB)),
    "text": lambda: "é" * MIB,
    "rows": rows,
    "many small arrays": lambda: {number: noise(2**16) for number in range(20)},
    "many large arrays": lambda: [noise(2**18) for _ in range(20)],
    "frame": frame,
    "tensor": tensor,
    "bfloat16": bfloat16,
}
SLOW_VALUES = ("frame", "tensor", "bfloat16")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[slow] * (kind in SLOW_VALUES)) for kind in VALUES]
)
def test_a_value_among_other_arguments_is_one_set_of_files(home, kind):
    value = VALUES[kind]()
    jobs = files_of(print, (1, value), (["a", "b"], value), ("c" * 999, {"x": 0.5, "y": value}))
    assert size_of(*jobs) < 1.05 * size_of(jobs[0])
    assert repr(loaded(jobs[1])) == repr((["a", "b"], value))


@pytest.mark.parametrize("holder", [Config, types.SimpleNamespace, dict])
def test_rows_are_shared_from_within_an_object_that_varies(home, holder):
    data = rows()
    jobs = files_of(print, *[(holder(rate=rate, data=data),) for rate in (1, ["a"], "b")])
    assert size_of(*jobs) < 1.05 * size_of(jobs[0])
    assert loaded(jobs[1]) == (holder(rate=["a"], data=data),)


@slow
def test_rows_are_shared_beside_longer_ones_that_differ(home):
    shared = rows(10_000)
    own = [rows(11_000 + number) for number in range(4)]
    jobs = files_of(print, *[(each, shared) for each in own])
    assert set(jobs[1]) & set(jobs[2]) & set(jobs[3]) > {FUNCTION, ARGUMENTS}


def test_small_arguments_stay_in_one_file(home):
    (files,) = files_of(print, (noise(2**17), rows(10)))
    assert set(files) == {FUNCTION, ARGUMENTS}


# What the job gets.


def test_an_object_that_a_call_has_twice_is_one_object(home):
    data = rows()
    array = noise()
    (files,) = files_of(print, (data[5], data, {"again": data}, array, array, array.copy()))
    row, first, second, one, same, equal = loaded(files)
    assert row is first[5] and first is second["again"] and one is same
    one += 1
    assert (equal == array).all()


def test_a_cycle_is_entered_where_a_plain_pickle_enters_it(home):
    owner = Config(rate=None, data=rows())
    owner.rate, owner.data = owner.data, Counted(owner.data)
    owner.rate.insert(0, owner)
    (got,) = loaded(*files_of(print, (owner,)))
    assert got.data.count == len(owner.rate) and got.rate[0] is got


def test_what_an_object_leaves_out_of_its_pickle_is_not_sent(home):
    assert size_of(*files_of(print, (Cache(), noise()))) < 1.05 * MIB


def test_a_range_too_long_for_len_is_sent(home):
    call = (range(10**20), *(str(digit) * 60_000 for digit in range(6)))
    assert loaded(*files_of(print, call)) == call


def test_arrays_that_differ_in_one_byte_are_told_apart(home):
    arrays = [numpy.zeros(MIB, "uint8") for _ in range(3)]
    arrays[1][1] = 1
    jobs = files_of(print, *[(array,) for array in arrays])
    assert [loaded(files)[0].sum() for files in jobs] == [0, 1, 0]
    assert size_of(*jobs) < 2.05 * MIB


def test_a_segment_that_was_cut_short_is_an_error(home):
    (files,) = files_of(print, (noise(),))
    (segment,) = filter(is_segment, files)
    with pytest.raises(Exception, match="has been cut short"):
        loaded({**files, segment: [b"short"]})


def test_the_cells_of_a_function_with_a_large_global_are_found(home, monkeypatch):
    cell = "def look(n):\n    return DATA[n]\n"
    monkeypatch.setitem(linecache.cache, "cell-1", (len(cell), None, [cell], "cell-1"))
    namespace = {"DATA": noise(), "__name__": "__main__"}
    exec(compile(cell, "cell-1", "exec"), namespace)
    (files,) = files_of(namespace["look"], (1,))
    assert loaded(files, FUNCTION)(1) == namespace["DATA"][1]
    assert cell in cells_of(JobFolder(os.getcwd()))


# Jobs.


@slow
def test_every_way_to_give_an_array_stores_it_once(home):
    data = noise(4 * MIB)
    wanted = [(data[0], number) for number in range(2)]
    task = farside.task(first_and)

    assert [task.submit(data, number).result() for number in range(2)] == wanted
    assert list(task.map([data] * 2, range(2))) == wanted
    assert list(task.map([data] * 2, range(2), chunksize=2)) == wanted
    assert list(farside.task(functools.partial(first_and, data)).map(range(2))) == wanted
    assert list(farside.sweep(lambda n: first_and(data, n), {"n": [0, 1]})) == wanted
    with farside.Executor() as executor:
        assert list(executor.map(first_and, [data] * 2, range(2))) == wanted
    assert stored_bytes(home) < 5 * MIB


@slow
def test_a_scripts_global_and_rows_are_stored_once_over_two_runs(home, user):
    script = """
        import farside, functools
        ROWS = [{"id": n, "text": f"{n:060}"} for n in range(30_000)]
        def look(n, name):
            ROWS.pop()
            return len(ROWS), ROWS[n]["id"], name
        for name in ("a", ["b", "c"]):
            print(farside.task(functools.partial(look, name=name)).run(7))
        """
    for _ in range(2):
        assert user.script(script).stdout == "(29999, 7, 'a')\n(29999, 7, ['b', 'c'])\n"
    assert 2 * MIB < stored_bytes(home) < 3 * MIB


@slow
def test_a_search_keeps_its_trials_array_once(home):
    data = noise(4 * MIB)
    sweep = farside.sweep(lambda n: int(data[0]) + n, {"n": [1, 2, 3]}, minimize="loss")
    sweep.wait()
    assert sweep.best.job.result() == int(data[0]) + 1
    assert stored_bytes(home) < 5 * MIB


@slow
@pytest.mark.parametrize("size", [2 * MIB, 32 * MIB])
def test_each_job_has_its_own_value_as_of_its_submit(home, gate, size):
    def add_one(array):
        array += 1
        return int(array[0]), int(array[1])

    blocker = farside.task(gate).submit()
    task = farside.task(add_one, after=blocker)
    data = numpy.zeros(size, "uint8")
    jobs = [task.submit(data), task.submit(data)]
    data[1] = 5  # Which the fingerprint does not see.
    jobs.append(task.submit(data))
    data[1] = 0
    jobs.append(task.submit(data))
    data[:] = 9
    gate.open()
    assert [job.result() for job in jobs] == [(1, 1), (1, 1), (1, 6), (1, 1)]
    assert stored_bytes(home) < 2.5 * size


@slow
def test_the_room_is_freed_with_the_last_job(home, user):
    data = noise(4 * MIB)
    first, second = (farside.task(first_and).submit(data, number) for number in range(2))
    first.wait(), second.wait()
    user.farside("rm", first.id)
    user.farside("gc", "--yes")
    again = second.rerun()
    assert again.result() == (data[0], 1)
    assert farside.task(first_and).run(data, 2) == (data[0], 2)
    assert 4 * MIB < stored_bytes(home) < 5 * MIB

    assert not [each for each in user.json("gc", "--dry-run", "--max-size=5M") if each["name"]]
    jobs = [each for each in user.json("gc", "--yes", "--max-size=3M") if each["kind"] == "job"]
    assert len(jobs) == 3 and 4 * MIB < sum(job["size"] for job in jobs) < 5 * MIB
    assert stored_bytes(home) < MIB and not os.listdir(home / "segments")


@slow
def test_a_damaged_segment_spoils_no_later_job_and_gc_takes_a_stray_one(home, user):
    data = noise()
    job = farside.task(first_and).submit(data, 1)
    job.wait()
    (segment,) = (home / "jobs" / job.id).glob("segment-*")
    segment.write_bytes(bytes(MIB))
    assert farside.task(bytes).run(data) == bytes(data)

    shutil.rmtree(home / "jobs" / job.id)
    user.farside("gc", "--yes")
    assert len(list(home.glob("segments/*/*"))) == 1


def test_a_far_home_gives_no_job_a_segment_that_was_cut_short(home):
    far = Home(str(home))
    (files,) = files_of(print, (noise(),))
    (name,) = filter(is_segment, files)
    whole = b"".join(files[name])

    def store_for(job):
        far.make(far.job(job).path)
        segments.store(far, far.job(job) / name, [whole], len(whole))
        return Path(far.job(job) / name)

    os.truncate(store_for("first"), 1000)
    second = store_for("second")
    assert second.read_bytes() == whole and store_for("third").samefile(second)


def test_a_worker_keeps_only_the_segments_of_its_last_job(home):
    worker = Home(str(home))
    for job in ("first", "second"):
        (files,) = files_of(print, (noise(),))
        (name,) = filter(is_segment, files)
        worker.make(worker.job(job).path)
        segments.store(worker, worker.job(job) / name, files[name], size_of({name: files[name]}))
        segments.remove_passing_job(worker, worker.job(job))
        assert [path.name for path in home.glob("segments/*/*")] == [name]


@slow
def test_a_mapped_value_outlasts_its_job(home, user):
    data = noise(40 * MIB)
    job = farside.task(lambda array: array[1:]).submit(data)
    value = job.result()
    user.farside("rm", job.id)
    value += 1
    assert (value == data[1:] + 1).all() and stored_bytes(home) < MIB


@slow
def test_a_spawned_child_finds_a_large_global_of_instances(home, user):
    script = """
        import dataclasses, multiprocessing, farside
        @dataclasses.dataclass
        class Row:
            text: str
        ROWS = [Row(f"{n:099}") for n in range(10_000)]
        def look(n):
            return int(ROWS[n].text)
        def work(n):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(look, [n])
        print([farside.task(work).run(n) for n in (3, 4, 5)])
        """
    assert user.script(script).stdout == "[[3], [4], [5]]\n"
    assert len({path.stat().st_ino for path in home.glob("jobs/*/segment-*")}) == 1
