"""How the campaign's clients say what they learn: a line of JSON for each new fact about a job."""

import json
import os
import time
import traceback

import farside


def report(key, **facts):
    os.write(1, json.dumps({"key": key, **facts}).encode() + b"\n")


def insist(action, key):
    """Call `action`, and again after a `TargetError`, as a user would. Report any other error."""
    while True:
        try:
            action()
        except farside.TargetError:
            time.sleep(0.2)
            continue
        except farside.Error as error:
            report(key, error=str(error))
        except Exception:
            report(key, crash=traceback.format_exc())
        return


def follow(job):
    """Read a job's log to its end, and return its state, reason and attempt."""
    for _ in job.logs(follow=True):
        pass
    status = job.wait()
    return [status.state, status.reason, status.attempt]
