"""The things that hold on every target, as tests for any backend.

See docs/reference/backends.md.
"""

import pytest

# Before they are imported, so that their failed assertions show values, as a test file's do.
pytest.register_assert_rewrite(
    "farside.testing.conformance",
    "farside.testing.scheduling_promises",
    "farside.testing.workdir_promises",
)

from farside.testing.conformance import Conformance  # noqa: E402
from farside.testing.harness import Harness  # noqa: E402

__all__ = ["Conformance", "Harness"]
