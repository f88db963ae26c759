"""torch is large, and `_speedups` needs a compiler. Without them, only CI fails their tests."""

import os
from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(
    find_spec("torch") is None and not os.environ.get("CI"), reason="needs torch"
)
needs_speedups = pytest.mark.skipif(
    find_spec("tfmpload._speedups") is None and not os.environ.get("CI"),
    reason="needs the compiled module",
)
