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


@pytest.mark.slow
def test_a_wrong_clock_is_an_outage_that_names_its_cause(bucket):
    full_url = with_region(bucket)
    bucket_at(full_url).put("a", b"1")
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
    wrong_clock = {"LD_PRELOAD": library, "FAKETIME": "+1h", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    command = [sys.executable, "-c", PROGRAM, bucket, full_url]
    printed = subprocess.check_output(command, env={**os.environ, **wrong_clock}, text=True)
    assert printed.count("Set this machine's clock") == 3
