"""The environment variables that a worker starts with."""

from __future__ import annotations

import contextlib
import os

_STREAMED_FROM_BYTES = 512 << 10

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
    # Or glibc gives each decoded image back to the kernel, and faults its pages in again.
    defaults["MALLOC_MMAP_THRESHOLD_"] = str(32 << 20)
    defaults["MALLOC_TRIM_THRESHOLD_"] = str(64 << 20)
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {**chosen, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def copy_tuning() -> dict[str, str]:
    """Has glibc write large samples past the caches, which they would only flush anyway.

    An ordinary store first reads the memory that it overwrites, so on an AMD EPYC this doubles
    the rate. Other processors have not been measured, and are left alone.
    """
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as file:
        if b"AuthenticAMD" in file.read(256):
            ours = f"glibc.cpu.x86_non_temporal_threshold={_STREAMED_FROM_BYTES}"
            theirs = os.environ.get("GLIBC_TUNABLES")  # Of two values, the later one counts.
            return {"GLIBC_TUNABLES": f"{ours}:{theirs}" if theirs else ours}
    return {}
