"""The things that hold on every target, as tests for any backend. See docs/backends.md."""

import pytest

pytest.register_assert_rewrite(
    "farside.testing.promises",
    "farside.testing.scheduling_promises",
    "farside.testing.workdir_promises",
)

from farside.testing.harness import Harness  # noqa: E402
from farside.testing.promises import Conformance  # noqa: E402

__all__ = ["Conformance", "Harness"]
