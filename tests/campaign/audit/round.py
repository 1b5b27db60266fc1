"""Audits a whole round: each job, each sweep, the cache, the second computer and what is left."""

import contextlib
import traceback
from collections import Counter

from support import User, wait_for

import farside
from campaign.audit import files, jobs
from campaign.faults.kinds import Cost

UNFINISHED = ("queued", "starting", "running")


class Audit:
    """`run` notes each broken promise in `violations`, and counts the jobs in `counts`."""

    def __init__(self, reports, witness, circumstances):
        self._reports = {report.key: report for report in reports}
        self._witness = witness
        self._circumstances = circumstances
        self._damaged = set()  # The ids of the jobs that a truncation has reached.
        self._without_ledger = set()  # The tokens of a damaged driver, which may repeat them.
        self._endings = {}  # The status of each other job, by its id.
        self._lost_attempts = Counter()
        self.counts = Counter()
        self.violations = []

    def run(self, leftovers):
        """`leftovers()` lists what still runs on the target."""
        reports = list(self._reports.values())
        for driver in (report for report in reports if report.trials and report.id):
            with self._checking(driver):
                self._check_sweep(driver)
        for report in reports:
            with self._checking(report):
                if not report.id:
                    self._check_submit(report)
                elif not report.trials:
                    self._check_job(report)
        with self._checking("the round"):
            self._check_lost_attempts()
            self._check_listing()
            self._check_nothing_is_left(leftovers)
        for report in reports:
            with self._checking(report):
                self._check_ran_once(report)

    def check_second_computer(self, second, keeps_jobs):
        """It must agree on every job. If the target `keeps_jobs`, it must find each that ran."""
        ran = {report.id for report in self._reports.values() if self._witness.runs_of(report.key)}
        due = ran & self._endings.keys() if keeps_jobs else set()

        def missing():
            reports = second.reports()
            return due - {each.key for each in reports if each.seen or each.error or each.crash}

        with self._checking("the second computer"):
            with contextlib.suppress(AssertionError):
                wait_for(lambda: not missing(), jobs.PATIENCE)
            assert not missing(), f"it has not followed {missing()} to the end"
        for report in second.reports():
            with self._checking(report):
                assert not report.crash, report.crash
                if report.key == "search":
                    assert not report.error, report.error
                if report.key in self._endings:
                    jobs.check_seen(report, self._endings[report.key])
                    here = farside.job(report.key).files()
                    assert report.files in (None, here), f"the first computer has {here}"
                    self.counts["followed"] += 1

    @contextlib.contextmanager
    def _checking(self, subject):
        try:
            yield
        except Exception:
            status = self._endings.get(getattr(subject, "id", None), "")
            self.violations.append(f"{subject}\n{status}\n{traceback.format_exc(limit=-3)}")

    def _check_submit(self, report):
        """Check a submit that gave no job."""
        assert not report.crash, report.crash
        if report.refused:
            met_damage = "damaged" in report.refused and self._circumstances.blob_was_damaged
            assert met_damage or self._circumstances.may_refuse_submits, report.refused

    def _check_job(self, report):
        if self._is_damaged(report):
            self._check_damaged(report)
            return
        status = self._endings[report.id] = jobs.ending_of(report.id)
        self._lost_attempts[report.id] = jobs.lost_attempts(status)
        if report.submitted_again and not self._check_cache(report, status):
            return
        runs = self._witness.runs_of(report.key)
        jobs.check(report, status, runs, self._circumstances)
        files.check(report, status, runs, self._circumstances, self._unknown_writers(report))
        self.counts["failed" if status.reason in jobs.BY_A_FAULT else "as due"] += 1
        self.counts["resumed"] += sum(run.found != files.NO_SAVE for run in runs)

    def _check_damaged(self, report):
        self._damaged.add(report.id)
        jobs.check_damaged(report, self._witness.runs_of(report.key))
        self.counts["damaged"] += 1

    def _unknown_writers(self, own):
        """The other jobs in the user's folder, of whose writes a fault may have left no note."""
        circumstances = self._circumstances
        if not circumstances.runs_in_place:
            return []
        return [
            report.key
            for report in self._reports.values()
            if report is not own
            and (circumstances.disk_was_full or f"jobs/{report.id}/writes" in circumstances.damaged)
        ]

    def _check_cache(self, report, status):
        """Check the second submit of some work. False if that has rightly started another job."""
        if report.second_id == report.id:
            self.counts["cache hits"] += 1
            return True
        if not self._may_run_twice(report):
            assert report.second_id is None, "the cache ran the same work again"
            return True
        # The witness cannot tell the two jobs apart, so only their results are checked.
        jobs.check_seen(report, status)
        if report.second_id:
            jobs.check_damaged(report, [])
        return False

    def _may_run_twice(self, report):
        """Whether the second submit of cached work could not use the first one's job."""
        if not report.submitted_again or report.second_id == report.id:
            return False
        status = self._endings.get(report.id)
        lost_its_entry = any(name.startswith("cache/") for name in self._circumstances.damaged)
        return not status or status.state != "succeeded" or lost_its_entry

    def _check_sweep(self, driver):
        """Check a driver, and give each trial's report the id of its job."""
        if self._is_damaged(driver):
            self._check_damaged(driver)
            self._without_ledger.update(driver.trials)
            return
        status = jobs.ending_of(driver.id)
        sweep = farside.Sweep(driver.id)
        trials = sweep.trials
        tokens = [trial.params["token"] for trial in trials]
        ids = {row["trial"]: row["job"] for row in sweep.job.metrics() if "job" in row}
        for token, trial in zip(tokens, trials):
            self._reports[token].id = ids[trial.number]
        if any(self._is_damaged(self._reports[token]) for token in tokens):
            self._check_damaged(driver)  # It waits for them.
            return
        jobs.check_seen(driver, status)
        assert sorted(tokens) == driver.trials, f"its trials are {tokens}; it is {status}"
        for token, trial in zip(tokens, trials):
            value = self._reports[token].size if trial.status.state == "succeeded" else None
            assert trial.value == value, f"a wrong value: {trial}"
        has_a_value = any(trial.value for trial in trials)
        assert (status.state == "succeeded") == has_a_value, f"the driver is {status}"
        self.counts["sweeps"] += 1

    def _is_damaged(self, report):
        """Whether a truncation has reached a job, or one that it waits for."""
        ids = [report.id, *report.needs]
        if any(job_id in name for job_id in ids for name in self._circumstances.damaged):
            return True
        if self._damaged.intersection(report.needs):
            return True
        if not self._circumstances.blob_was_damaged:
            return False
        # A blob is found to be damaged by the next jobs that need it, and then stored again.
        status = jobs.ending_of(report.id)
        return "damaged" in " ".join([status.message, *farside.job(report.id).logs()])

    def _check_lost_attempts(self):
        circumstances = self._circumstances
        if circumstances.count(Cost.ANY_ATTEMPTS) or circumstances.disk_was_full:
            return
        lost = +self._lost_attempts
        assert lost.total() <= circumstances.count(Cost.ONE_ATTEMPT), f"too many were lost: {lost}"

    def _check_listing(self):
        """`ls` has every sound job. Those whose submit was cut off must end too."""
        while True:
            listed = User().json("ls", "--limit=1000")
            left_out = self._endings.keys() - {job["id"] for job in listed}
            assert not left_out, f"`ls` leaves out {left_out}"
            unfinished = [job["id"] for job in listed if job["state"] in UNFINISHED]
            if not unfinished:
                return
            for job_id in unfinished:  # A driver among them may submit more.
                jobs.ending_of(job_id)

    def _check_nothing_is_left(self, leftovers):
        def running():
            return [*self._witness.running, *leftovers()]

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not running(), 90)
        assert not running(), f"these still run: {running()}"

    def _check_ran_once(self, report):
        if not self._may_run_twice(report) and report.key not in self._without_ledger:
            jobs.check_ran_once(self._witness.runs_of(report.key))
