"""`random_flip`: one draw for several arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tfmpload.samples.draws import rng


def random_flip(*arrays: Any, axis: int = 1) -> Any:
    """Flips all of the arrays or none, by `rng()`, so an image and its mask stay paired.

    Returns a NumPy array for one argument, and a tuple of them for several. The default axis
    is the width of a (height, width) or (height, width, channels) array.
    """
    if not arrays:
        raise TypeError("random_flip needs at least one array.")
    given = [np.asarray(array) for array in arrays]
    # The checks come before the draw: a wrong call must not work half of the time.
    for place, array in enumerate(given):
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(
                f"random_flip's argument {place} has the shape {array.shape}, without axis {axis}. "
                "Pass the arrays one by one, as in random_flip(image, mask), and no label."
            )
    for image, mask in itertools.permutations([array.shape for array in given], 2):
        if mask in (image[:-1], image[1:]) and image[axis] != mask[axis]:
            raise ValueError(
                f"axis={axis} is not the same axis in the shapes {image} and {mask}. For the "
                "width, pass axis=1 if the channels come last, and axis=-1 if they come first."
            )
    if rng().random() < 0.5:
        # OpenCV and torch refuse the negative strides of a view.
        given = [np.flip(array, axis).copy() for array in given]
    return given[0] if len(given) == 1 else tuple(given)
