"""A user at a second computer, who finds the jobs of a target and follows each until killed."""

import sys
import threading
import time

import reporting

import farside

SEARCH_INTERVAL = 1.0


def follow(job_id):
    job = farside.job(job_id)
    ending = reporting.follow(job)
    files = job.files() if ending[0] == "succeeded" else None
    reporting.report(job_id, seen=ending, files=files)


def main(target):
    followed = set()

    def search():
        for job in farside.jobs(on=target):
            if job.id not in followed:
                followed.add(job.id)
                arguments = (lambda job_id=job.id: follow(job_id), job.id)
                threading.Thread(target=reporting.insist, args=arguments, daemon=True).start()

    while True:
        reporting.insist(search, "search")
        time.sleep(SEARCH_INTERVAL)


if __name__ == "__main__":
    main(sys.argv[1])
