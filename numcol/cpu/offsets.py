"""Offsets in several axes, from those along each."""

from collections.abc import Iterable

import numpy as np


def outer_sum(axes: Iterable[np.ndarray], *width: int) -> np.ndarray:
    """Every sum of one entry of each axis, the last counting fastest. With `width`, an entry is a row."""
    total = np.zeros((1, *width), np.int64)
    for axis in axes:
        total = (total[:, None] + axis).reshape(-1, *width)
    return total
