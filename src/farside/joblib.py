"""Importing this gives joblib the backend "farside". See docs/reference/joblib.md."""

from farside.model.errors import missing_extra

try:
    import joblib
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(missing_extra("joblib", "farside.joblib")) from _missing

from farside.integrations.joblib_backend import FarsideBackend

if not hasattr(joblib.ParallelBackendBase, "submit"):
    raise ImportError(
        f"farside.joblib needs joblib 1.5 or later, and this is {joblib.__version__}. Upgrade it."
    )

joblib.register_parallel_backend("farside", FarsideBackend)

__all__: "list[str]" = []
