"""What the tests of running sweeps share."""

from support import User, wait_for

# Run inside a job, it kills the process of that job's function.
KILLER = """
import glob, os
for path in glob.glob("/proc/[0-9]*/"):
    try:
        if b"farside.node.function.call\\x20import" in open(path + "cmdline", "rb").read():
            if os.environ["FARSIDE_ATTEMPT_DIR"].encode() in open(path + "environ", "rb").read():
                os.kill(int(path[6:-1]), 9)
    except OSError:
        pass
"""


def finished(sweep):
    """The sweep, once it has succeeded."""
    assert sweep.wait().state == "succeeded", "\n".join(sweep.job.logs())
    return sweep


def study_of(sweep):
    """Download a sweep's outputs, and open the Optuna study among them."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    sweep.job.download(sweep.id)
    storage = JournalStorage(JournalFileBackend(f"{sweep.id}/study.log"))
    return optuna.load_study(study_name=None, storage=storage)


def running_jobs(sweep, count):
    """The jobs of a sweep's running trials, once there are so many."""

    def jobs():
        running = [trial for trial in sweep.trials if trial.job and trial.status.state == "running"]
        return [trial.job for trial in running] if len(running) == count else None

    return wait_for(jobs, 90)


def kill_driver(sweep):
    User().farside("exec", sweep.id, "python3", "-c", KILLER, status=None)
