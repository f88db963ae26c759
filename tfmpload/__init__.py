"""Feeds TensorFlow and Keras from ordinary Python loading code, run in worker processes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfmpload.errors import Error, SampleError, SampleTimeout, StatusError, WorkerError
from tfmpload.samples.draws import rng, sample_info
from tfmpload.system import effects  # noqa: F401  Its exit handler must come before those of later imports.

if TYPE_CHECKING:
    from tfmpload.adapters.keras.checkpoint.callback import CheckpointCallback
    from tfmpload.adapters.keras.data import for_keras
    from tfmpload.adapters.keras.monitor.callback import Monitor
    from tfmpload.adapters.tf.dataset import make_dataset
    from tfmpload.batchers.pack import Pack
    from tfmpload.batchers.pad import Pad
    from tfmpload.batchers.ragged import Ragged
    from tfmpload.calls.pool import Pool
    from tfmpload.loader import Loader, check
    from tfmpload.plans.samplers import Balanced, Blocks, Buckets, Weighted
    from tfmpload.plans.streams.mix import Mix
    from tfmpload.plans.streams.stream import Stream
    from tfmpload.preloading.cached import Cached
    from tfmpload.preloading.preload import preload
    from tfmpload.samples.augment import random_flip
    from tfmpload.sources.folders import class_folders

__all__ = [
    "Balanced",
    "Blocks",
    "Buckets",
    "Cached",
    "CheckpointCallback",
    "Error",
    "Loader",
    "Mix",
    "Monitor",
    "Pack",
    "Pad",
    "Pool",
    "Ragged",
    "SampleError",
    "SampleTimeout",
    "StatusError",
    "Stream",
    "Weighted",
    "WorkerError",
    "check",
    "class_folders",
    "for_keras",
    "make_dataset",
    "preload",
    "random_flip",
    "rng",
    "sample_info",
]

# Workers import this package, and must not import TensorFlow with it. They start sooner without
# the parent's half, too.
_LAZY = {
    "Loader": "tfmpload.loader",
    "check": "tfmpload.loader",
    "Mix": "tfmpload.plans.streams.mix",
    "Pack": "tfmpload.batchers.pack",
    "Stream": "tfmpload.plans.streams.stream",
    "Cached": "tfmpload.preloading.cached",
    "for_keras": "tfmpload.adapters.keras.data",
    "make_dataset": "tfmpload.adapters.tf.dataset",
    "CheckpointCallback": "tfmpload.adapters.keras.checkpoint.callback",
    "Monitor": "tfmpload.adapters.keras.monitor.callback",
    "Balanced": "tfmpload.plans.samplers",
    "Blocks": "tfmpload.plans.samplers",
    "Buckets": "tfmpload.plans.samplers",
    "Weighted": "tfmpload.plans.samplers",
    "Pad": "tfmpload.batchers.pad",
    "Ragged": "tfmpload.batchers.ragged",
    "random_flip": "tfmpload.samples.augment",
    "class_folders": "tfmpload.sources.folders",
    "Pool": "tfmpload.calls.pool",
    "preload": "tfmpload.preloading.preload",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tfmpload' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
