"""What some tests need. Without torch or the compiled module, only CI fails theirs."""

import os
from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(
    find_spec("torch") is None and not os.environ.get("CI"), reason="needs torch"
)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
needs_speedups = pytest.mark.skipif(
    find_spec("tfmpload.samples._speedups") is None and not os.environ.get("CI"),
    reason="needs the compiled module",
)
