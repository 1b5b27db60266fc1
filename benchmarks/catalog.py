"""A choice from a warm cache, in a new process. Usage: python -m benchmarks.catalog FOLDER.

FOLDER holds the CSV files of a catalog. They also stand in for the providers, with
a spot price of its own for each of EC2's zones. Imports are not counted.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from unittest.mock import patch

from farside.catalog import ec2, gce
from farside.catalog.choice import Requirements, fits
from farside.model.resources import parse_gpus

REGIONS = {
    "ec2": ["us-east-1", "us-east-2", "us-west-2", "eu-west-1"],
    "gce": ["us-central1", "us-east1", "us-west1", "europe-west4"],
}
REQUESTS = {
    "2 CPUs": Requirements(2, 2**32),
    "2 CPUs, spot": Requirements(2, 2**32, spot=True),
    "a GPU, spot": Requirements(None, None, parse_gpus(1), spot=True),
}


def load(provider, regions, cache, folder=None):
    if folder:
        return (ec2 if provider == "ec2" else gce).from_folder(regions, cache, folder)
    if provider == "ec2":
        return ec2.from_api(regions, cache, connect=None)
    return gce.from_api(regions, cache, connect=None, project=None)


def warm(provider, regions, cache, folder):
    catalog = load(provider, regions, cache, folder)
    machines, quotes = list(catalog.machines), {region: {} for region in regions}
    for index, m in enumerate(machines if provider == "ec2" else ()):
        zones = [m.region + letter for letter in "abcd"]
        machines[index] = m._replace(zones=zones, prices=(m.prices[0], None))
        if m.prices[0]:
            quotes[m.region][m.name] = {z: m.prices[0] / (2 + n) for n, z in enumerate(zones)}
    rows = [machines, catalog.rates, catalog.cards]
    source = ec2 if provider == "ec2" else gce
    with (
        patch.object(source, "fetch", lambda *_: rows),
        patch.object(ec2, "quotes", lambda *_: quotes),
    ):
        load(provider, regions, cache)


def choose(provider, count, cache, folder, request):
    began = time.perf_counter()
    regions = REGIONS[provider][: int(count)]
    fits(load(provider, regions, cache, folder), REQUESTS[request])
    print(time.perf_counter() - began)


def median(*arguments):
    command = [sys.executable, "-m", "benchmarks.catalog", *arguments]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(7))


def main(folder):
    for provider, count in ((provider, count) for provider in REGIONS for count in (1, 4)):
        with tempfile.TemporaryDirectory() as cache:
            warm(provider, REGIONS[provider][:count], cache, folder)
            for request in REQUESTS:
                cached, read = (
                    median(provider, str(count), cache, f, request) for f in ("", folder)
                )
                figures = f"from the API {cached * 1000:5.1f} ms, from CSV {read * 1000:5.1f} ms"
                print(f"{provider}, regions: {count}, {request:<12}  {figures}")


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else choose)(*sys.argv[1:])
