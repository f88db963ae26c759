"""The environment variables that a worker starts with."""

from __future__ import annotations

import os
import platform

import psutil

# glibc would give each decoded image back to the kernel, and fault its pages in again for the next.
MALLOC_KEEPS_BYTES = 128 << 20
_OLD_GLIBC_MMAP_LIMIT = 32 << 20

_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def worker_environment() -> dict[str, str]:
    """What to set on top of the parent's environment."""
    defaults = dict.fromkeys(_ONE_THREAD, "1")
    defaults["PYTHONHASHSEED"] = "0"  # Or `hash(word)` and the order of a set vary by worker.
    defaults["TF_CPP_MIN_LOG_LEVEL"] = "2"
    defaults["MALLOC_MMAP_THRESHOLD_"] = str(_mmap_threshold())
    defaults["MALLOC_TRIM_THRESHOLD_"] = str(MALLOC_KEEPS_BYTES)
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    # JAX has older and newer ways to pin a platform, and fails if it can't have that.
    pinned = [name for name in ("JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE") if name in os.environ]
    on_cpu = dict.fromkeys(["JAX_PLATFORMS", *pinned], "cpu")
    return {**chosen, **on_cpu, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def set_by_the_script() -> dict[str, str]:
    """For workers that don't inherit this process's environment."""
    first = psutil.Process().environ()
    changed = {name: value for name, value in os.environ.items() if first.get(name) != value}
    return {name: value for name, value in changed.items() if not name.startswith("RAY_")}


def _mmap_threshold() -> int:
    """Blocks below this size are reused. Before 2.35, glibc ignores a value above its limit."""
    name, version = platform.libc_ver()
    takes_any = name == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 35)
    return MALLOC_KEEPS_BYTES // 2 if takes_any else _OLD_GLIBC_MMAP_LIMIT
