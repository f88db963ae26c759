"""The environment variables that a worker starts with."""

from __future__ import annotations

import os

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
