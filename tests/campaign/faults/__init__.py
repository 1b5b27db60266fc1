"""The faults. Each takes a `Random`, and returns false if it found nothing to strike."""

import time

LONGEST = 2.0  # Seconds for which a disk stays full, a clock wrong or a connection cut.


def last_a_while(chance):
    time.sleep(LONGEST * chance.random())
