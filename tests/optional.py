"""torch is too large for the `test` extra. Its tests are skipped without it, except in CI."""

import os
from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(
    find_spec("torch") is None and not os.environ.get("CI"), reason="needs torch"
)
