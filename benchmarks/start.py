"""Times `farside run true` in an empty directory, in turns with a Python that does nothing.

Usage: python -m benchmarks.start. The figures are the last line of stdout.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 41
WARM_UP = 2  # The first run starts the agent, which then stays as it does for a user.

FARSIDE = Path(sys.executable).with_name("farside")
COMMANDS = {
    "python": [sys.executable, "-c", "pass"],
    "run": [FARSIDE, "run", "true"],
    "run with a flag": [FARSIDE, "run", "--on", "local", "true"],
}


def seconds_of(command, folder):
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - began


def main():
    times = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(WARM_UP + ROUNDS):
            for name, command in COMMANDS.items():
                times[name].append(seconds_of(command, folder))
    figures = {name: statistics.median(taken[WARM_UP:]) for name, taken in times.items()}
    print("figures", figures, flush=True)


if __name__ == "__main__":
    main()
