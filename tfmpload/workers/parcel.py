"""Pickles the user's code and data for the workers."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import random
import sys
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfmpload.order.draws import torch_generator
from tfmpload.samples.arrays import Array

SHARED_FROM_BYTES = 1 << 12


class Parcel(NamedTuple):
    """A pickle whose large arrays stand apart, so that they can be shared and not copied."""

    data: bytes | memoryview
    buffers: list[memoryview]

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


def pack(value: Any, what: str) -> Parcel:
    """Raises a TypeError that calls the value `what`, if it can't be pickled."""
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SHARED_FROM_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5, buffer_callback=stays_inside).dump(value)
    except Exception as error:
        raise TypeError(
            f"{what} can't be sent to the workers: {type(error).__name__}: {error}\n"
            "It holds or refers to something that can't be pickled, such as an open file, a lock "
            "or a connection. Create that inside setup() or load(), or pass num_workers=0."
        ) from error
    return Parcel(file.getvalue(), buffers)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # After `from random import choice`, a copy of the generator behind it would go unseeded.
        if isinstance(value, random.Random) and value is _python_generator():
            return _python_generator, ()
        if isinstance(value, np.random.RandomState) and value is _numpy_generator():
            return _numpy_generator, ()
        if isinstance(value, np.ndarray):
            return _reduce_array(value)
        if (torch := sys.modules.get("torch")) and (reduced := _reduce_torch(value, torch)):
            return reduced
        return super().reducer_override(value)


def _python_generator() -> Any:
    return random.seed.__self__  # type: ignore[attr-defined]


def _numpy_generator() -> Any:
    return np.random.rand.__self__  # type: ignore[attr-defined]


def _reduce_array(array: Array) -> Any:
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if (
        isinstance(owner, np.memmap)
        and isinstance(owner.base, mmap.mmap)
        and type(array) in (np.ndarray, np.memmap)
        and owner.mode != "c"  # Its changes are not in the file.
        and os.path.isfile(owner.filename or "")
        and array.size
    ):
        offset = owner.offset + array.ctypes.data - owner.ctypes.data
        return _mapped, (str(owner.filename), array.shape, array.dtype, offset, array.strides)
    # NumPy puts only plain, contiguous arrays outside the pickle.
    is_shareable = type(array) is np.ndarray and (
        array.flags.c_contiguous or array.flags.f_contiguous
    )
    if type(array) in (np.ndarray, np.memmap) and not is_shareable and not array.dtype.hasobject:
        return np.asarray, (np.array(array, order="C"),)
    return NotImplemented


def _mapped(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def _reduce_torch(value: Any, torch: Any) -> Any:
    if value is torch_generator():
        return _torch_generator, ()
    if type(value) is getattr(torch, "Tensor", None):
        try:
            return _tensor, (value.numpy(),)
        except (TypeError, RuntimeError):  # On a GPU, with a gradient, or of a dtype NumPy lacks.
            return None
    return None


def _torch_generator() -> Any:
    return __import__("torch").default_generator


def _tensor(array: Array) -> Any:
    return __import__("torch").from_numpy(array)
