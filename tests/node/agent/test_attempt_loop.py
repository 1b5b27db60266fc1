"""The loop that runs an attempt in an allocation or a pod."""

import errno
from types import SimpleNamespace

from farside.node.agent.attempt_loop import run_attempt
from farside.state.job_folder import JobFolder, Progress


def test_a_request_to_stop_is_heard_while_the_disk_is_too_full_to_start(tmp_path):
    def start(job, share):
        raise OSError(errno.ENOSPC, "No space left on device")

    launcher = SimpleNamespace(start=start, hopeless=lambda job: None)
    job = SimpleNamespace(folder=JobFolder(str(tmp_path)), progress=Progress())
    ticks = []
    ending = run_attempt(
        launcher, job, {}, is_called_off=lambda: len(ticks) == 2, tick=lambda: ticks.append(1)
    )
    assert (ending, len(ticks)) == (None, 2)
