"""Splits a small convolution's tiles further, so that the threads finish together.

No sum's order depends on a tile's extents, so the extents may depend on the number of threads.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.runtime import threads

_PLENTY = 12  # tiles for each thread: with more, an uneven share costs little
_SEARCHED_AXES = 4  # the search is exponential in them
_STRAGGLING = 0.05  # of a tile: how long the threads wait for one that started late or runs slowly


def _choices(size: int, extent: int, unit: int, most_parts: int) -> np.ndarray:
    """Whole units, up to `extent`, that cut `size` as evenly as they can."""
    units, parts = ceil_div(size, unit), ceil_div(size, extent)
    return np.unique(-(-units // np.arange(parts, parts + most_parts)))[::-1] * unit


def evenly(
    sizes: Sequence[int],
    extents: Sequence[int],
    units: Sequence[int],
    cost: Callable[..., np.ndarray],
    copies: int = 1,
) -> tuple[list[int], float]:
    """The extents, in whole `units` and up to `extents`, that finish soonest; and their time.

    `cost` gives a tile's time, from an array for each extent. Each tile runs `copies` times.
    """
    count = threads.available()
    scarce = count > 1 and copies * math.prod(map(ceil_div, sizes, extents)) < _PLENTY * count
    axes = [axis for axis, extent in enumerate(extents) if scarce and extent > units[axis]][:_SEARCHED_AXES]
    choices = [
        _choices(size, extent, unit, 4 * count) if axis in axes else np.array([extent])
        for axis, (size, extent, unit) in enumerate(zip(sizes, extents, units, strict=True))
    ]
    grids = np.ix_(*choices)
    parts = [-(-size // grid) for size, grid in zip(sizes, grids, strict=True)]
    largest = cost(*map(np.minimum, grids, sizes))
    mean = cost(*map(np.divide, sizes, parts))
    times = (copies * math.prod(parts) - 1) // count * mean + largest * (1 + _STRAGGLING)
    best = np.unravel_index(np.argmin(times), times.shape)
    return [int(own[index]) for own, index in zip(choices, best, strict=True)], float(times[best])
