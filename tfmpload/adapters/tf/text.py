"""Strings as the bytes that TensorFlow holds."""

from __future__ import annotations

import numpy as np

from tfmpload.errors import Error
from tfmpload.samples.arrays import TEXT, Array


def encoded(array: Array) -> Array:
    """TensorFlow's own encoding fails on a file name that is not UTF-8, and doesn't say which."""
    try:
        values = [
            value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
            for value in array.flat
        ]
    except UnicodeEncodeError as error:
        raise Error(
            f"A sample has the string {error.object!a:.200}, with half a surrogate pair at "
            f"position {error.start}. TensorFlow holds only bytes, and UTF-8 has none for that. "
            'Encode it in load(), for example with errors="replace".'
        ) from None
    return np.array(values, TEXT).reshape(array.shape)
