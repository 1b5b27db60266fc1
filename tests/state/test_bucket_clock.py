"""A bucket, from a machine whose clock is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from farside.state.bucket import bucket_at, with_region

PROGRAM = """
import sys
from farside.model.errors import Unreachable
from farside.state.bucket import bucket_at, with_region

bare_url, full_url = sys.argv[1:]
store = bucket_at(full_url)
for request, argument in [(with_region, bare_url), (store.read, "a"), (store.size, "a")]:
    try:
        request(argument)
    except Unreachable as problem:
        print(problem)
"""


# Sets the clock right as soon as the first request has been signed.
PROGRAM_THAT_SETS_THE_CLOCK = """
import os, sys, time
from farside.state.aws_login import aws_login
from farside.state.bucket import with_region

def set_clock(**_):
    os.environ["FAKETIME"] = "+0"

time.sleep = lambda seconds: None  # It fails under libfaketime 0.9.10.
aws_login().client("s3", None).meta.events.register("before-send", set_clock)
print(with_region(sys.argv[1]))
"""


def run_an_hour_ahead(program, *arguments):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
    wrong_clock = {
        "LD_PRELOAD": library,
        "FAKETIME": "+1h",
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env={**os.environ, **wrong_clock}, text=True)


@pytest.mark.slow
def test_a_wrong_clock_is_an_outage_that_names_its_cause(bucket):
    full_url = with_region(bucket)
    bucket_at(full_url).put("a", b"1")
    printed = run_an_hour_ahead(PROGRAM, bucket, full_url)
    assert printed.count("Set this machine's clock") == 3


@pytest.mark.slow
def test_a_request_is_signed_again_if_the_clock_is_set_while_it_is_on_its_way(bucket):
    printed = run_an_hour_ahead(PROGRAM_THAT_SETS_THE_CLOCK, bucket)
    assert printed.strip() == with_region(bucket)
