"""`map` and `Executor`."""

import asyncio
import concurrent.futures as cf
import os
import signal
from pathlib import Path

import pytest
from support import logged, processes_of, wait_for

import farside


def states(group):
    return [job.status().state for job in group.jobs]


def test_results_in_order_or_as_completed(gate, capfd):
    def add(a, b):
        if a == 0:
            gate()
        return a + b

    group = farside.task(add).map([0, 1, 2], [10, 20, 30])
    completed = group.as_completed()
    assert [next(completed), next(completed)] == [21, 32]
    gate.open()
    assert list(completed) == [10]
    assert list(group) == [10, 21, 32]
    assert list(farside.group(group.id)) == [10, 21, 32]
    assert len(group) == 3
    assert capfd.readouterr().out == "at the gate\n" * 2


def test_a_map_over_nothing_has_no_results(home):
    assert list(farside.task(abs).map([])) == []


def test_each_job_has_its_own_process_and_one_cpu(home):
    seen = list(farside.task(lambda _: (os.getpid(), os.cpu_count())).map(range(6)))
    assert len({pid for pid, _ in seen}) == 6
    assert {cpus for _, cpus in seen} == {1}


def test_the_function_is_stored_once(home):
    weights = os.urandom(10**6)
    assert list(farside.task(lambda n: weights[n]).map(range(5))) == list(weights[:5])
    assert len({path.stat().st_ino for path in home.glob("jobs/*/function")}) == 1


def test_parallel_holds_back_only_its_own_group(gate):
    group = farside.task(gate).map(range(3), parallel=1)
    logged(group.jobs[0], "at the gate")
    assert states(group) == ["running", "queued", "queued"]
    assert "runs 1 at a time" in group.jobs[1].status().message
    assert farside.task(abs).run(-1) == 1
    with pytest.raises(farside.WaitTimeout, match="3 jobs"):
        group.wait(0)
    group.cancel()
    assert states(group) == ["cancelled"] * 3


def test_chunks_share_a_process_and_fail_call_by_call(home):
    task = farside.task(lambda n: (os.getpid(), 6 // n))
    group = task.map([1, 0, 2, 3, 6], chunksize=3, return_exceptions=True)
    first, error, third, fourth, fifth = group
    assert isinstance(error, ZeroDivisionError)
    assert [result[1] for result in (first, third, fourth, fifth)] == [6, 3, 2, 1]
    assert first[0] == third[0] != fourth[0] == fifth[0]
    assert states(group) == ["failed", "succeeded"]


def test_a_chunk_gives_its_results_up_to_a_call_that_raises(home):
    results = iter(farside.task(lambda n: 6 // n).map([1, 0, 2], chunksize=3))
    assert next(results) == 6
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_crash_is_the_failure_of_its_call_and_the_later_ones_of_its_job(home):
    task = farside.task(lambda n: os.kill(os.getpid(), signal.SIGKILL) if n == 0 else n)
    results = list(task.map(range(3), chunksize=2, return_exceptions=True))
    assert [type(result) for result in results] == [farside.JobFailed, farside.JobFailed, int]


def test_only_failures_are_rerun(user):
    def work(name):
        with open("runs", "a") as runs:
            runs.write(name)
        return Path(name).read_text()

    Path("a").write_text("A")
    group = farside.task(work).map("abc")
    assert [status.state for status in group.wait()] == ["succeeded", "failed", "failed"]
    Path("b").write_text("B")
    assert [status.state for status in group.rerun(memory=1).wait()][1:] == ["succeeded", "failed"]
    Path("c").write_text("C")
    assert len(user.farside("rerun", group.id).stdout.split()) == 1
    user.farside("wait", group.id)
    assert list(farside.group(group.id)) == ["A", "B", "C"]
    assert sorted(Path("runs").read_text()) == list("abbccc")
    assert len(user.json("ls", "--group", group.id)) == 6
    assert "nothing is rerun" in user.farside("rerun", group.id).stderr


def test_a_command_maps_over_its_last_words(home, capfd):
    assert list(farside.command('echo "<$1>"').map(["a b", 2])) == [0, 0]
    assert capfd.readouterr().out == "<a b>\n<2>\n"


def test_a_bad_argument_anywhere_starts_nothing(home):
    with pytest.raises(farside.SpecError, match="argument `item`"):
        farside.task(lambda item: item).map([1, 2, (n for n in [])])
    assert farside.jobs() == []


@pytest.mark.slow
def test_queued_jobs_need_no_process(home, gate):
    group = farside.task(gate).map(range(300))
    logged(group.jobs[1], "at the gate")
    assert len(processes_of(home)) <= 6  # The agent, an interpreter, two runners and two jobs.
    assert group.jobs[-1].status().message.endswith("298th in the queue.")


def test_executor_works_with_the_standard_functions(gate):
    with farside.Executor(cpus=1) as executor:
        assert isinstance(executor, cf.Executor)
        slow = executor.submit(gate, 1)
        quick = executor.submit(abs, -2)
        failing = executor.submit(int, "x")
        called = []
        slow.add_done_callback(lambda future: called.append(future.result()))
        assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED).done == {quick}
        assert isinstance(failing.exception(), ValueError)
        with pytest.raises(cf.TimeoutError):
            slow.result(0.01)
        gate.open()
        assert set(cf.as_completed([slow, quick])) == {slow, quick}
    assert called == [1]


def test_an_executor_maps_with_and_without_chunks(home):
    with farside.Executor(cpus=1) as executor:
        assert list(executor.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert list(executor.map(abs, range(-5, 0), chunksize=2)) == [5, 4, 3, 2, 1]


def test_an_executor_takes_no_call_after_its_block(home):
    with farside.Executor(cpus=1) as executor:
        executor.submit(abs, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_a_future_can_be_cancelled_only_before_it_runs(gate):
    executor = farside.Executor(max_workers=1)
    running, waiting, last = (executor.submit(gate, n) for n in range(3))
    wait_for(running.running)
    assert running.cancel() is False
    assert waiting.cancel() is True
    assert waiting.cancel() is True  # Again.
    assert cf.wait([waiting], 0).done == {waiting}
    executor.shutdown(wait=False, cancel_futures=True)
    assert last.cancelled()
    gate.open()
    executor.shutdown()
    assert running.result(0) == 0
    assert [job.status().state for job in farside.jobs()] == ["cancelled", "cancelled", "succeeded"]


def test_a_future_learns_that_its_job_was_cancelled_elsewhere(gate):
    with farside.Executor(max_workers=1) as executor:
        running = executor.submit(gate)
        waiting = executor.submit(gate)
        wait_for(running.running)
        for job in farside.jobs():
            job.cancel()
    assert waiting.cancelled()
    assert isinstance(running.exception(), farside.JobCancelled)


def test_run_in_executor(home):
    async def main():
        loop = asyncio.get_running_loop()
        with farside.Executor() as executor:
            return await asyncio.gather(
                *(loop.run_in_executor(executor, abs, -n) for n in range(4))
            )

    assert asyncio.run(main()) == [0, 1, 2, 3]


def test_a_program_waits_for_its_futures_at_exit(user):
    script = """
        import farside
        future = farside.Executor().submit(abs, -3)
        future.add_done_callback(lambda future: print(future.result()))
        """
    assert user.script(script).stdout == "3\n"


def test_submitting_from_many_threads(home):
    def run_job(number):
        return farside.task(abs).submit(-number).result()

    with cf.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(run_job, range(18))) == list(range(18))


def test_a_cancelled_future_never_runs(home):
    with farside.Executor(1) as executor:
        futures = [executor.submit(Path(str(n)).touch) for n in range(30)]
        futures[0].result()
        cancelled = [future.cancel() for future in futures]
    assert [not Path(str(n)).exists() for n in range(30)] == cancelled


def test_an_executor_outlives_a_failure_of_its_own(gate, monkeypatch):
    with farside.Executor() as executor:
        first = executor.submit(gate)
        with monkeypatch.context() as patch:
            patch.setattr("socket.socket", lambda *_: os.open("/no/descriptors/left", os.O_RDONLY))
            assert isinstance(first.exception(), OSError)
        assert executor.submit(abs, -1).result() == 1


def test_ctrl_c_in_an_executors_block_cancels_its_jobs(gate):
    with pytest.raises(KeyboardInterrupt), farside.Executor(1) as executor:
        first = executor.submit(gate)
        executor.submit(gate)
        wait_for(first.running)
        raise KeyboardInterrupt
    assert [job.status().state for job in farside.jobs()] == ["cancelled"] * 2


def test_a_slow_consumer_is_no_timeout(gate):
    group = farside.task(lambda n: gate(n) if n else n).map([0, 1])
    group.jobs[0].wait()
    results = group.as_completed(timeout=0)
    assert next(results) == 0
    gate.open()
    farside.job(group.jobs[1].id).wait()
    assert list(results) == [1]
