"""The libraries that are safe to import once and fork from, and what a fork must renew in them."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Container

# Only whole, public parts whose import has no side effect. The tests fork after each.
_PARTS = {
    "numpy": "fft linalg ma polynomial random",
    "scipy": "cluster fft integrate interpolate io linalg ndimage optimize signal sparse spatial "
    "special stats",
    "pandas": "",
    "sklearn": "calibration cluster compose covariance datasets decomposition "
    "discriminant_analysis dummy ensemble feature_extraction feature_selection gaussian_process "
    "impute inspection linear_model manifold metrics mixture model_selection multiclass "
    "multioutput naive_bayes neighbors neural_network pipeline preprocessing svm tree",
    "torch": "_dynamo",
}


def _module_names() -> list[str]:
    """Each library, followed by its parts."""
    names = []
    for library, parts in _PARTS.items():
        names.append(library)
        names.extend(f"{library}.{part}" for part in parts.split())
    return names


FORK_SAFE = _module_names()
# Matches the variables that these libraries read once, as they are imported.
IMPORT_TIME_VARIABLES = (
    r"\b(?:OMP|GOMP|KMP|MKL|OPENBLAS|NUMEXPR|NPY|NUMPY|SCIPY|SKLEARN|JOBLIB|LOKY|PANDAS"
    r"|ATEN|TORCH[A-Z]*|PYTORCH)_[A-Z]|_NUM_THREADS"
)
# Matches those, and the ones that Python and the system's libraries read as a process starts.
READ_AT_START = rf"^(?:PYTHON|LD_|MALLOC_|LC_|LANG$|TZ$|TMPDIR$)|{IMPORT_TIME_VARIABLES}"


def fork_safe(modules: Container[str]) -> list[str]:
    """The fork-safe ones among the names of some modules."""
    return [name for name in FORK_SAFE if name in modules]


def named_by(words: Container[str]) -> list[str]:
    """The fork-safe modules whose every part is among the words of some code."""
    return [name for name in FORK_SAFE if all(part in words for part in name.split("."))]


def renew() -> None:
    """Give a fork what a fresh import would have drawn. `random` does so by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if threading := sys.modules.get("threading"):  # Older Pythons leave it the forkserver's.
        threading.main_thread()._native_id = threading.get_native_id()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
        vars(process)["ORIGINAL_DIR"] = os.getcwd()
    if logging := sys.modules.get("logging"):  # A record's `relativeCreated` counts from this.
        is_in_nanoseconds = isinstance(logging._startTime, int)
        vars(logging)["_startTime"] = time.time_ns() if is_in_nanoseconds else time.time()
