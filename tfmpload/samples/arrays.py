"""From one value in a sample to one array, without changing it silently."""

from __future__ import annotations

import enum
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else.
TEXT = np.dtype(object)  # NumPy's own string types would cut trailing zero bytes.

_DEEPEST = 100
_NUMBERS = (int, float, complex, np.number, np.bool_)
_STRINGS = (str, bytes, bytearray, os.PathLike)
_PYTHON_DTYPES = {"b": np.bool_, "i": np.int64, "f": np.float32, "c": np.complex64}

# For memory that this process won't read again: the compiled one writes past the CPU's caches.
# It copies bytes, so the value must have the row's dtype, and hold no objects.
set_row: Callable[[Array, int, Array], None]
try:
    from tfmpload.samples._speedups import set_row
except ImportError:
    set_row = np.ndarray.__setitem__


class Unfit(ValueError):
    """A value that can't be part of a batch. The text goes on from 'sample 3 ...'."""

    place: int | None = None  # A `collate` may say which of its samples is meant.


class Inference(enum.IntEnum):
    """Why an array has the form that it has. For all but the first, see `hints.py`."""

    OWN = 0
    PYTHON = 1  # It is int64 or float32, for Python's numbers.
    EMPTY = 2  # It is a batch of empty lists.
    STACKED = 3  # `Ragged` has taken it for images.


class Padded(np.ndarray[Any, Any]):
    """A batch's array that says which of its axes will have other sizes in other batches.

    `Ragged` gives them too.
    """

    free_axes: tuple[int, ...] = ()
    origin = Inference.OWN


def collated(array: Array, free_axes: tuple[int, ...], origin: Inference = Inference.OWN) -> Padded:
    view = array.view(Padded)
    view.free_axes, view.origin = free_axes, origin
    return view


def origin_of(value: Any, array: Array) -> Inference:
    """Of the array that `to_array` has made from the value."""
    if (kind := type(value)) is Padded:
        return value.origin  # type: ignore[no-any-return]
    is_python = (type(value[0]) if kind is list and value else kind) in (int, float)
    return (
        Inference.PYTHON if is_python and array.dtype in (np.int64, np.float32) else Inference.OWN
    )


def as_floats(array: Array) -> Array:
    """As float32, if that changes no value."""
    floats = array.astype(np.float32)
    return floats if floats.tolist() == array.tolist() else array


def deeper(depth: int) -> int:
    """The depth inside one more container of a sample. Raises `Unfit` beyond the limit."""
    if depth >= _DEEPEST:
        raise Unfit(
            f"is nested more than {_DEEPEST} levels deep, or contains itself.\n"
            "Return a flat tuple or dict of arrays."
        )
    return depth + 1


def is_one_array(values: list[Any]) -> bool:
    """Whether a list is one array, and not a tuple of separate parts."""
    kinds = set(map(type, values))
    return any(all(issubclass(kind, group) for kind in kinds) for group in (_NUMBERS, _STRINGS))


def is_plain_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


def to_array(value: Any, name: str, declared: np.dtype[Any] | None = None, depth: int = 0) -> Array:
    """Arrays keep their dtype. Python's numbers take the `declared` one if that loses nothing."""
    if type(value) in (np.ndarray, Padded) and is_plain_number(value.dtype):
        return np.asarray(value)
    if isinstance(value, _STRINGS):
        return _text(np.array(_string(value), TEXT), name)
    if isinstance(value, (list, tuple)):
        return _from_list(value, name, declared, deeper(depth))
    if isinstance(value, (int, float, complex)) and not isinstance(value, np.generic):
        return _from_python(value, name, declared)
    array = _from_array_like(value, name)
    if array.dtype.kind in "OSUT":
        return _text(array.astype(TEXT), name)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def may_be_rounded(array: Array, original_type: Any) -> bool:
    """Whether a library may have changed integers, by giving them as this array of floats."""
    if array.dtype != np.float64 or not (abs(array) >= 2**53).any():
        return False
    return "int" in str(original_type).lower()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    if array.nbytes < 1 << 14:  # Aligning it would cost more than TensorFlow's copy.
        return array.copy()
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned_size(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def is_small_part(array: Array, block_bytes: int) -> bool:
    """Such a part is copied out of its block: who keeps the labels must not keep the images."""
    return array.nbytes * 16 < block_bytes


def unpinned(array: Array, block_bytes: int) -> Array:
    return aligned_copy(array) if is_small_part(array, block_bytes) else array


def _string(value: Any) -> str | bytes:
    if isinstance(value, os.PathLike):
        return os.fspath(value)  # type: ignore[no-any-return]
    return str.__str__(value) if isinstance(value, str) else bytes(value)


def _text(array: Array, name: str) -> Array:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flatten()
    for place, value in enumerate(flat):
        if type(value) not in (str, bytes):
            if not isinstance(value, _STRINGS):
                raise Unfit(
                    f"has {name} with a {type(value).__name__} in an array of objects.\n"
                    "Return numbers in an array with a numeric dtype."
                )
            flat[place] = _string(value)
    return flat.reshape(array.shape)


def _from_array_like(value: Any, name: str) -> Array:
    if type(value) is np.ndarray:
        return value
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray):
        if value.dtype.names or masked.is_masked(value):
            raise Unfit(
                f"has {name} as a masked array with masked values.\n"
                "Return its .filled() and its mask apart."
            )
        return np.asarray(value)
    if not any(hasattr(value, way) for way in ("__array__", "__array_interface__")):
        what = "None" if value is None else f"a {type(value).__name__}"
        if inspect.iscoroutine(value):
            value.close()
            raise Unfit(f"has a coroutine as {name}.\nDefine load with async def, and await it.")
        raise Unfit(
            f"has {what} as {name}.\n"
            "Return arrays, numbers or strings, nested in tuples or dicts if you like."
        )
    try:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return value.numpy(force=True)  # type: ignore[no-any-return]
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unfit(f"has {name} that NumPy can't read: {error}") from error
    if hasattr(value, "columns") and may_be_rounded(array, getattr(value, "dtypes", "")):
        raise Unfit(
            f"has {name} as a frame, whose large integers one array of floats would round.\n"
            "Return a dict of its columns."
        )
    return array


def _from_list(values: Any, name: str, declared: np.dtype[Any] | None, depth: int) -> Array:
    kinds = set(map(type, values))
    if not kinds:
        return np.empty(0, np.float32 if declared is None else declared)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        typed = [kind for kind in kinds if issubclass(kind, np.generic)]
        if len(typed) == len(kinds) == 1:
            return np.array(values)
        if typed:  # Python's numbers join NumPy's, as long as that loses nothing.
            declared = np.result_type(*typed)
            if declared.kind in "iu" and float in kinds:
                declared = None
            values = [value.item() if isinstance(value, np.generic) else value for value in values]
        return _from_python(values, name, declared)
    if kinds <= {str, bytes}:
        return np.fromiter(values, TEXT, len(values))
    parts = [to_array(value, name, declared, depth) for value in values]
    if len({(part.dtype, part.shape) for part in parts}) > 1:
        raise Unfit(f"has {name} as a list of unequal parts.\nReturn one array.")
    return np.stack(parts)


def _from_python(values: Any, name: str, declared: np.dtype[Any] | None) -> Array:
    exact = np.array(values)
    if declared is None and exact.dtype in (np.int64, np.bool_):  # NumPy has lost nothing.
        return exact
    whole = isinstance(values, int) or (
        isinstance(values, (list, tuple)) and all(isinstance(value, int) for value in values)
    )
    if whole and exact.dtype.kind not in "bi":  # NumPy turns integers beyond int64 into floats.
        exact = np.array(values, object)
    usual = np.dtype(_PYTHON_DTYPES.get(exact.dtype.kind, np.int64))
    dtype = usual if declared is None or declared.kind not in "iufcV" else declared
    if usual.kind == "c" and dtype.kind != "c":
        dtype = usual
    try:
        with np.errstate(all="ignore"):
            array = exact.astype(dtype)
        # Floats are rounded by the rule for them, but may not overflow.
        rounds = usual.kind in "fc" and dtype.kind in "fcV"
        fits = (np.isinf(array) == np.isinf(exact)).all() if rounds else (array == exact).all()
        if dtype.kind == "f":  # Only Python compares an integer with a float exactly.
            pairs = zip(array.ravel().tolist(), values if array.ndim else [values], strict=True)
            fits = fits and all(new == old for new, old in pairs if isinstance(old, int))
    except (OverflowError, TypeError):
        fits = False
    if not fits:
        raise Unfit(
            f"has {name} {values!r:.60}, which {dtype} can't hold.\n"
            "Return a NumPy value of the dtype that you want."
        )
    return array
