"""Checks a job's files against what docs/reference/files.md promises for its target and faults."""

import tempfile
from pathlib import Path

import farside
from campaign.audit.jobs import ended_as_due
from campaign.programs.work import saved_files

NO_SAVE = dict.fromkeys(saved_files("", 0))


def whole(save):
    """The files of a save that was completed."""
    return dict.fromkeys(NO_SAVE, save)


def check(report, status, runs, circumstances, unknown_writers=()):
    """Check what each attempt found at its start, and what the job has at its end.

    A job in the user's own folder lists what changed there, less what another job is known to have
    written. `unknown_writers` are the tokens of the jobs whose note of that has been destroyed.
    """
    job = farside.job(report.id)
    listed = job.files()
    with tempfile.TemporaryDirectory() as folder:
        if listed:
            job.download(folder, paths=".")
        fetched = _read_all(Path(folder))
    sizes = {name: len(text) for name, text in fetched.items()}
    assert listed == sizes, f"it lists {listed}, and gives {sizes}"
    theirs = tuple(f"{token}." for token in unknown_writers)
    fetched = {name: text for name, text in fetched.items() if not name.startswith(theirs)}

    if ended_as_due(status):
        expected = _all_that_it_wrote(report, status, runs)
        assert fetched == expected, f"it wrote {expected}, and has {fetched}"
    else:
        strange = fetched.keys() - _all_that_it_may_write(report)
        assert not strange, f"it has files that it never wrote: {strange}"

    for rank in range(report.nodes):
        paths = saved_files(report.key, rank)
        left = {file: fetched.get(path) for file, path in paths.items()}
        own_runs = [run for run in runs if run.rank == rank]
        check_saves(own_runs, left, report.nodes, circumstances)


def check_saves(runs, left, nodes, circumstances):
    """Check that each of a rank's runs, and then its user, got the save of the run before."""
    first = runs[0].found if runs else left
    assert first == NO_SAVE, f"it had files before it wrote any: {first}"
    found_next = [*(run.found for run in runs[1:]), left]
    for run, found in zip(runs, found_next):
        if not circumstances.saves_files:
            is_right = _is_all_that_reached_the_disk(found, run)
        elif circumstances.gave_no_notice or run.ended_in_a_save or nodes > 1:
            is_right = _is_a_whole_save(found, run)
            if run is runs[-1]:
                is_right = is_right or _is_half_of_its_first(found, run)
        else:
            is_right = found == _last_save(run)
        assert is_right, f"after {run}, the job had {found}"


def _last_save(run):
    return whole(run.saved[-1]) if run.saved else run.found


def _is_all_that_reached_the_disk(found, run):
    """A disk that lasts loses nothing. It keeps a file that was being overwritten as that was."""
    last = _last_save(run)
    if not run.ended_in_a_save:
        return found == last
    new = run.begun[-1]
    stages = [
        last,
        {**last, "weights": ""},
        {**last, "weights": "", "optimizer": ""},
        {**last, "weights": new, "optimizer": ""},
        {**last, "weights": new, "optimizer": new},
        whole(new),
    ]
    return found in stages


def _is_a_whole_save(found, run):
    """Each folder is as the run found it, or as one of its saves left it, and never half way."""
    states = [run.found, *map(whole, run.begun)]
    folders = [(state["weights"], state["optimizer"]) for state in states]
    checkpoints = [state["checkpoint"] for state in states]
    return (found["weights"], found["optimizer"]) in folders and found["checkpoint"] in checkpoints


def _is_half_of_its_first(left, run):
    """A job that is not retried keeps a half-written file that replaces none, but no checkpoint."""
    had_no_save = run.found["weights"] is None
    is_as_on_its_disk = _is_all_that_reached_the_disk(
        {**left, "checkpoint": _last_save(run)["checkpoint"]}, run
    )
    return had_no_save and is_as_on_its_disk and left["checkpoint"] in (None, *run.begun)


def _read_all(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def _all_that_it_wrote(report, status, runs):
    """The text of each file of a job that finished its work."""
    files = {}
    for run in runs:
        if run.attempt == status.attempt:
            files[f"outputs/token.{run.rank}"] = report.key
            for path in saved_files(report.key, run.rank).values():
                files[path] = run.saved[-1]
    return files


def _all_that_it_may_write(report):
    names = set()
    for rank in range(report.nodes):
        paths = saved_files(report.key, rank)
        names.update(paths.values(), [f"{paths['checkpoint']}.draft", f"outputs/token.{rank}"])
    return names
