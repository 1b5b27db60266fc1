"""The same work from a script that imports NumPy, for which farside keeps a warm interpreter."""

import sys

import numpy
import work

if __name__ == "__main__":
    assert numpy.arange(4).sum() == 6
    work.work(*sys.argv[1:])
