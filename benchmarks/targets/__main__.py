"""Takes every measurement of the targets, and writes the docs' table.

With words as arguments, it takes only the measurements of those names, and prints them.
"""

import os
import sys
import tempfile

from benchmarks.report import mebibytes, microseconds, rewrite, seconds, table
from benchmarks.targets import docker, kubernetes, local, new_server, slurm, ssh

MEASUREMENTS = {
    local.distributed: seconds,
    kubernetes.kubernetes: seconds,
    docker.docker: seconds,
    local.snapshot: seconds,
    docker.large_input: mebibytes,
    ssh.ssh: seconds,
    ssh.script: seconds,
    new_server.new_server: seconds,
    ssh.get: seconds,
    ssh.get_many: microseconds,
    slurm.slurm: seconds,
    slurm.array: str,
    kubernetes.watches: str,  # Last, since the cluster takes minutes to clear its jobs away.
}


def main(*wanted):
    names = [measure.__name__ for measure in MEASUREMENTS]
    if unknown := [word for word in wanted if word not in names]:
        sys.exit(f"There is no measurement {unknown[0]!r}. Choose from: {', '.join(names)}.")
    rows = []
    for measure, show in MEASUREMENTS.items():
        if wanted and measure.__name__ not in wanted:
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FARSIDE_HOME"] = f"{folder}/home"
            os.mkdir(f"{folder}/project")
            os.chdir(f"{folder}/project")
            for work, ours, name, base in measure():
                rows.append([work, show(ours), f"{name}: {show(base)}", f"{ours / base:.3g}"])
                print(*rows[-1], sep=" | ", flush=True)
            os.chdir("/")
    if not wanted:
        rewrite(
            "targets", ["submitit", "torch"], table(["work", "farside", "baseline", "ratio"], rows)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
