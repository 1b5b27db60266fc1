"""The fault campaign's audit fails when a promise is broken, and its pieces add up truly."""

import json
import os
import signal
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from campaign import pieces, table
from campaign.audit import files
from campaign.audit.circumstances import Circumstances
from campaign.audit.round import Audit
from campaign.clients import Report, lay_out_project
from campaign.programs.work import digest
from campaign.scenarios import SCENARIOS, faults_by_scenario
from campaign.witness import Run, Witness
from support import runner_pid, write

import farside


class KillingWitness(Witness):
    """Kills the runner of a job that has made its first save, after a call of `meddle`."""

    def hold(self, run, event, connection):
        if (run.attempt, event) == (1, "saved"):
            (job,) = farside.jobs()
            self.meddle()
            os.kill(runner_pid(job), signal.SIGKILL)
            connection.recv(1)  # Until the job's process has gone.


def do_nothing():
    pass


def lose_the_checkpoint():
    (checkpoint,) = Path(os.environ["FARSIDE_HOME"]).glob("jobs/*/checkpoint/state.0")
    checkpoint.unlink()


def add_a_file():
    write("job.0/strange", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("meddle", "complaint"),
    [(do_nothing, None), (lose_the_checkpoint, "'checkpoint': None"), (add_a_file, "it wrote")],
)
def test_the_audit_notices_what_was_done_to_a_real_job(home, meddle, complaint):
    lay_out_project()
    with KillingWitness("127.0.0.1", longest=0) as witness:
        witness.meddle = meddle
        job = farside.command(["python3", "work.py", "job", witness.address], retries=1).submit()
        assert job.wait().attempt == 2
        report = Report("job", id=job.id, is_command=True, retries=1, given=digest(None))

        def violations(*faults):
            audit = Audit([report], witness, Circumstances(list(faults)))
            audit.run(leftovers=list)
            return "".join(audit.violations)

        if complaint:
            assert complaint in violations("runner")
            return
        assert not violations("runner")
        assert "a needless retry" in violations("agent")
        write(home / f"jobs/{job.id}/outputs/token.0", "bad")
        assert "it wrote" in violations("runner")


FIRST = files.whole("first")
SECOND = files.whole("second")
TORN = {**FIRST, "weights": "second", "optimizer": ""}
BETWEEN_SAVES = Run("job", 1, 0, files.NO_SAVE, "", ["first", "second"], ["first", "second"])
IN_A_SAVE = replace(BETWEEN_SAVES, saved=["first"])
RESUMED = replace(IN_A_SAVE, attempt=2, found=FIRST, begun=["second"], saved=[])
LASTING = Circumstances(["runner"])
SAVED = Circumstances(["eviction"], saves_files=True)
MACHINE_LOST = Circumstances(["spot loss"], saves_files=True)


@pytest.mark.parametrize(
    ("circumstances", "runs", "allowed", "forbidden"),
    [
        (LASTING, [BETWEEN_SAVES], [SECOND], [FIRST, files.NO_SAVE]),
        (LASTING, [IN_A_SAVE], [FIRST, TORN], [files.NO_SAVE, {**FIRST, "checkpoint": ""}]),
        (SAVED, [BETWEEN_SAVES], [SECOND], [FIRST, files.NO_SAVE]),
        (SAVED, [IN_A_SAVE], [FIRST], [TORN]),
        (MACHINE_LOST, [BETWEEN_SAVES], [SECOND, FIRST, files.NO_SAVE], [TORN]),
        (MACHINE_LOST, [IN_A_SAVE, RESUMED], [FIRST], [files.NO_SAVE]),
        (LASTING, [], [files.NO_SAVE], [FIRST]),
    ],
)
def test_a_retry_may_find_only_the_saves_that_are_promised(circumstances, runs, allowed, forbidden):
    def check(found):
        retry = Run("job", len(runs) + 1, 0, found, "")
        files.check_saves([*runs, retry], found, 1, circumstances)

    for found in allowed:
        check(found)
    for found in forbidden:
        with pytest.raises(AssertionError):
            check(found)


PLAN = pieces.Plan(faults=3000, pieces=7, seed=2, kinds="all", scenarios=list(SCENARIOS))


def test_the_pieces_have_all_the_faults_and_a_seed_each():
    numbers = range(1, PLAN.pieces + 1)
    dealt = [faults_by_scenario(PLAN.faults_of(number)) for number in numbers]
    assert sum(sum(counts.values()) for counts in dealt) == 3000
    assert len({PLAN.seed_of(number) for number in numbers}) == 7


def store_piece(folder, number, **changes):
    figures = {
        "faults": {"agent": number},
        "workloads": {},
        "jobs": {"as due": 5},
        "violations": [],
    }
    plan = replace(PLAN, pieces=2)
    piece = pieces.Piece(plan, number, "abc1234", "source", "2026-12-31", 2, 30, {"local": figures})
    write(folder / f"piece-{number}-of-2.json", json.dumps(asdict(replace(piece, **changes))))


def test_pieces_add_up_in_the_manual(tmp_path):
    store_piece(tmp_path, 1)
    store_piece(tmp_path, 2)
    page = write(tmp_path / "faults.md", table.PAGE.read_text())
    table.rewrite(pieces.load_all(tmp_path), page)
    text = page.read_text()
    assert "| local | 3 | 10 | 0 | 0 | 0 | 0 | 0 | agent 3 |" in text
    assert "commit abc1234" in text
    assert text.count("\n| all |") == 1
    assert text.endswith(table.PAGE.read_text().partition(table.END)[2])


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"source": "other"}, "on other source"),
        ({"plan": replace(PLAN, pieces=2, kinds="private")}, "pieces of one campaign"),
        ({"breakdowns": ["It broke down."]}, "Run piece 2 again"),
        (None, "2/2, which is missing"),
    ],
)
def test_pieces_that_are_not_one_whole_campaign_are_refused(tmp_path, changes, refusal):
    store_piece(tmp_path, 1)
    if changes:
        store_piece(tmp_path, 2, **changes)
    with pytest.raises(pieces.Mismatch, match=refusal):
        pieces.load_all(tmp_path)
