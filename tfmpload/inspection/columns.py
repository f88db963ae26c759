"""Takes a batch apart for `show`, and tells by each leaf's shape and values how to draw it."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmpload.inspection.leaves import all_finite
from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.composites import RaggedBatch, is_sparse
from tfmpload.samples.spec import child_name

_CHANNELS = (1, 3, 4)
_LEAST_SIDE, _LEAST_SIGNAL = 8, 32
_MOST_CLASSES = 200  # In a mask.
_MOST_DENSE = 4096  # The values of a sparse row that are shown.


class Kind(enum.Enum):
    IMAGE = enum.auto()
    HEAT_MAP = enum.auto()  # Such as a spectrogram.
    MASK = enum.auto()
    SIGNAL = enum.auto()
    SEQUENCE = enum.auto()  # Such as tokens.
    LABEL = enum.auto()  # Whatever fits into a caption.


@dataclass
class Column:
    """One leaf. The rows of an image are `(height, width, channels)`, and those of a mask 2-D."""

    name: str
    rows: list[Array]
    description: str  # Its dtype, shape and range.
    low: float
    high: float
    kind: Kind = Kind.LABEL


def columns_of(batch: Any) -> list[Column]:
    columns = [_column(name, value) for name, value in _leaves(batch, "")]
    for column in columns:
        column.kind = _kind_of(column) if column.rows else Kind.LABEL
        if column.kind is Kind.IMAGE:
            column.rows = list(map(_as_image, column.rows))
    images = [each for each in columns if each.kind is Kind.IMAGE]
    if images:  # The one with the most values is the picture, whatever its place in the batch.
        base = max(images, key=lambda each: len(np.unique(each.rows[0])))
        for column in columns:
            if column is not base and (masks := _as_masks(column, base)) is not None:
                column.rows, column.kind = masks, Kind.MASK
    for column in columns:
        if column.kind is Kind.IMAGE and _is_heat_map(column):
            column.kind = Kind.HEAT_MAP
    return columns


def rows_not_finite(columns: list[Column], count: int) -> list[int]:
    by_row = [each for each in columns if len(each.rows) == count]
    return [row for row in range(count) if not all(all_finite(c.rows[row]) for c in by_row)]


def class_of(row: Array) -> int | None:
    """For a one-hot or a smoothed label."""
    is_vector = row.ndim == 1 and row.size > 2 and row.dtype != TEXT
    is_label = is_vector and row.min() >= 0 and abs(row.sum() - 1) < 1e-3 and row.max() >= 0.5
    return int(row.argmax()) if is_label else None


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, Mapping)) and not isinstance(value, RaggedBatch):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, child_name(name, type(value), key))
    else:
        yield name or "batch", value


def _column(name: str, value: Any) -> Column:
    shape: Any = getattr(value, "shape", "ragged")
    if isinstance(value, RaggedBatch):
        splits, value = value.row_splits, value.values
        while isinstance(value, RaggedBatch):
            splits, value = value.row_splits[splits], value.values
    elif is_sparse(value):
        value = value.reshape((shape[0], -1)).tocsr()[:, :_MOST_DENSE].toarray()
    dtype = "string" if value.dtype == TEXT else value.dtype.name
    if value.dtype.kind == "c" or value.dtype.type.__module__ == "ml_dtypes":
        value = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float32)
    if shape == "ragged":
        rows = [value[start:stop] for start, stop in itertools.pairwise(splits)]
    else:
        rows = [value[row, ...] for row in range(len(value))] if value.ndim else []
    finite = value[np.isfinite(value)] if value.dtype.kind == "f" else value
    if value.dtype == TEXT or not finite.size:
        return Column(name, rows, f"{name}: {dtype} {shape}", 0, 0)
    low, high = float(finite.min()), float(finite.max())
    form = ".4g" if value.dtype.kind == "f" else ".0f"
    description = f"{name}: {dtype} {shape} from {low:{form}} to {high:{form}}"
    return Column(name, rows, description, low, high)


def _kind_of(column: Column) -> Kind:
    row = max(column.rows, key=np.size)
    if row.dtype == TEXT or row.size <= 4 or all(class_of(r) is not None for r in column.rows):
        return Kind.LABEL
    if _has_image_shape(row.shape) and all(each.size for each in column.rows):
        return Kind.IMAGE
    is_sound = row.dtype.kind == "i" and row.dtype.itemsize <= 4 and column.low < -128
    is_long = row.ndim <= 2 and max(row.shape) >= _LEAST_SIGNAL
    has_steps = all(np.isin(each, (0, 1)).all() for each in column.rows)  # As a mask of tokens.
    is_signal = is_long and (row.dtype.kind == "f" or is_sound) and not has_steps
    return Kind.SIGNAL if is_signal else Kind.SEQUENCE


def _has_image_shape(shape: tuple[int, ...]) -> bool:
    if len(shape) == 4:  # A clip or a volume.
        shape = shape[1:]
    if len(shape) == 3:
        shape = shape[1:] if shape[0] in _CHANNELS and shape[2] not in _CHANNELS else shape[:2]
    return len(shape) == 2 and min(shape) >= _LEAST_SIDE


def _as_image(row: Array) -> Array:
    """Of a clip its middle frame."""
    row = row[len(row) // 2] if row.ndim == 4 else row
    if row.ndim == 2:
        return row[..., None]
    is_first = row.shape[0] in _CHANNELS and row.shape[2] not in _CHANNELS
    return np.moveaxis(row, 0, 2) if is_first else row


def _as_masks(column: Column, base: Column) -> list[Array] | None:
    """A class for each of the picture's pixels, if that is what the column has."""
    if column.kind is not Kind.IMAGE or len(column.rows) != len(base.rows):
        return None
    masks = []
    for row, image in zip(column.rows, base.rows, strict=True):
        if row.shape[:2] != image.shape[:2] or not all_finite(row):
            return None
        values = np.unique(row)
        if row.shape[2] > 1 and set(values.tolist()) <= {0, 1} and row.sum(2).max() <= 1:
            masks.append(row.argmax(2))
        elif row.shape[2] == 1 and len(values) <= _MOST_CLASSES and not (values % 1.0).any():
            masks.append(row[..., 0].astype(np.int64))
        else:
            return None
    # A grey photo has whole numbers too, but its neighbouring pixels are seldom equal.
    is_flat = np.mean([np.mean(each[1:] == each[:-1]) for each in masks]) > 0.7
    return masks if is_flat or len(np.unique(masks[0])) <= _LEAST_SIDE else None


def _is_heat_map(column: Column) -> bool:
    """One channel of floats that are in no photo's range: decibels, logarithms or magnitudes."""
    row = column.rows[0]
    if row.shape[2] != 1 or row.dtype.kind != "f" or row.shape[0] == row.shape[1]:
        return False
    is_peaked = column.high > 1 and np.nanmedian(row) < column.high / 50 and (row % 1).any()
    return bool(column.low < -4 or column.high > 256 or is_peaked)
