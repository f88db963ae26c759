"""What some tests need. Without torch, KerasHub or the compiled module, only CI fails theirs."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HUB_PYTHON = Path(sys.prefix, "hub/bin/python")  # The Makefile installs it.

needs_hub = pytest.mark.skipif(
    not HUB_PYTHON.exists() and not os.environ.get("CI"), reason="needs KerasHub"
)
needs_torch = pytest.mark.skipif(
    find_spec("torch") is None and not os.environ.get("CI"), reason="needs torch"
)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
needs_speedups = pytest.mark.skipif(
    find_spec("tfmpload.samples._speedups") is None and not os.environ.get("CI"),
    reason="needs the compiled module",
)
