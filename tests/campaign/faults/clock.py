"""Sets the time of day of the submitter's machine."""

import subprocess
import sys
from pathlib import Path

from support import write

from campaign.faults import last_a_while

# libfaketime 0.9.10 takes a deadline on the monotonic clock for a time of day.
STEADY_SLEEP = b"""#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int clock_nanosleep(int clock, int flags, const void *until, void *left) {
    return syscall(SYS_clock_nanosleep, clock, flags, until, left) ? errno : 0;
}"""


class Clock:
    """A Python whose time of day, and that of all that it starts, can be set by libfaketime."""

    def __init__(self, folder):
        self._offset = write(folder / "offset", "+0")
        (library,) = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
        steady = folder / "steady.so"
        subprocess.run(["cc", "-shared", "-xc", "-o", steady, "-"], input=STEADY_SLEEP, check=True)
        # It passes for the environment's own, so that farside starts it again for its agent.
        self.python = write(
            folder / "bin/python",
            f"""\
            #!/bin/bash
            export LD_PRELOAD={steady}:{library} FAKETIME_TIMESTAMP_FILE={self._offset}
            export FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1
            exec -a "$0" {sys.executable} "$@"
            """,
        )
        self.python.chmod(0o755)
        (folder / "bin/python3").symlink_to("python")
        for name in ("lib", "pyvenv.cfg", "bin/uv"):
            (folder / name).symlink_to(Path(sys.prefix, name))

    def jump(self, chance):
        """Move it by an hour or by two days, either way, and later back."""
        self._set(chance.choice(["+1h", "-1h", "+2d", "-2d"]))
        last_a_while(chance)
        self._set("+0")
        last_a_while(chance)
        return True

    def _set(self, offset):
        write(self._offset.with_name("draft"), offset).replace(self._offset)
