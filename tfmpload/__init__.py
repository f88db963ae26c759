"""Feeds TensorFlow and Keras from ordinary Python loading code, run in worker processes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfmpload import effects  # noqa: F401  Its exit handler must come before those of later imports.
from tfmpload.errors import Error, SampleError, SampleTimeout, StatusError, WorkerError
from tfmpload.samples.draws import rng, sample_info

if TYPE_CHECKING:
    from tfmpload.keras.checkpoint.callback import CheckpointCallback
    from tfmpload.keras.data import for_keras
    from tfmpload.keras.monitor.callback import Monitor
    from tfmpload.loader import Loader
    from tfmpload.order.samplers import Balanced, Blocks, Buckets, Weighted
    from tfmpload.pool import Pool
    from tfmpload.preloading.cached import Cached
    from tfmpload.preloading.preload import preload
    from tfmpload.samples.augment import random_flip
    from tfmpload.samples.pad import Pad
    from tfmpload.samples.ragged import Ragged
    from tfmpload.sources.folders import class_folders
    from tfmpload.streams.mix import Mix
    from tfmpload.streams.pack import Pack
    from tfmpload.streams.stream import Stream
    from tfmpload.tf.dataset import make_dataset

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
    "Mix": "tfmpload.streams.mix",
    "Pack": "tfmpload.streams.pack",
    "Stream": "tfmpload.streams.stream",
    "Cached": "tfmpload.preloading.cached",
    "for_keras": "tfmpload.keras.data",
    "make_dataset": "tfmpload.tf.dataset",
    "CheckpointCallback": "tfmpload.keras.checkpoint.callback",
    "Monitor": "tfmpload.keras.monitor.callback",
    "Balanced": "tfmpload.order.samplers",
    "Blocks": "tfmpload.order.samplers",
    "Buckets": "tfmpload.order.samplers",
    "Weighted": "tfmpload.order.samplers",
    "Pad": "tfmpload.samples.pad",
    "Ragged": "tfmpload.samples.ragged",
    "random_flip": "tfmpload.samples.augment",
    "class_folders": "tfmpload.sources.folders",
    "Pool": "tfmpload.pool",
    "preload": "tfmpload.preloading.preload",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tfmpload' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
