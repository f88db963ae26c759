from typing import Any

def set_row(target: Any, row: int, value: Any, /) -> None:
    """`target[row] = value`, for a separate array of the row's dtype and shape, without objects."""

def fill_state(memory: memoryview, key: int, number: int, /) -> None:
    """Writes the Mersenne Twister's state for a key and a number. See `order/twister.py`."""
