"""A user's program. It keeps a few jobs going until it is killed, and reports all that it learns.

Its one argument is its order, in JSON, which also names the jobs that a killed client left.
"""

import itertools
import json
import random
import sys
import threading
import time
import traceback

import reporting
from workloads import Workloads

import farside

AT_ONCE = 3


class Client:
    def __init__(self, order):
        self._order = order
        self._chance = random.Random(order["name"])
        self._under_way = []  # The ids of the jobs that have not been seen to end.
        self._one_ended = threading.Condition()

    def run(self):
        for token, job_id in self._order["left"]:
            self._start_following(token, job_id, cancel=False)
        for number, workload in enumerate(itertools.cycle(self._order["workloads"])):
            with self._one_ended:
                self._one_ended.wait_for(lambda: len(self._under_way) < AT_ONCE)
            self._submit(f"{self._order['name']}-{number}", workload)

    def _submit(self, name, workload):
        workloads = Workloads(name, self._order, self._chance, list(self._under_way))
        try:
            for token, job in getattr(workloads, workload)():
                reporting.report(token, id=job.id, workload=workload)
                self._start_following(token, job.id, workloads.cancel)
        except farside.Error as refusal:
            reporting.report(name, refused=str(refusal), workload=workload)
            time.sleep(0.2)
        except Exception:
            reporting.report(name, crash=traceback.format_exc(), workload=workload)
            time.sleep(0.2)

    def _start_following(self, token, job_id, cancel):
        self._under_way.append(job_id)
        threading.Thread(target=self._follow, args=(token, job_id, cancel), daemon=True).start()

    def _follow(self, token, job_id, cancel):
        def to_its_end():
            job = farside.job(job_id)
            if cancel:
                job.cancel()
            reporting.report(token, seen=reporting.follow(job))

        reporting.insist(to_its_end, token)
        with self._one_ended:
            self._under_way.remove(job_id)
            self._one_ended.notify()


if __name__ == "__main__":
    Client(json.loads(sys.argv[1])).run()
