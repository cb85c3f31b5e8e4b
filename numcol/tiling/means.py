"""The epilogues that make a mean of a pixel's weighted sum. Its weights sum to `down * across`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core import dtypes


@functools.cache
def of_floats(dtype: np.dtype) -> Callable[..., Any]:
    largest = np.finfo(dtype).max

    def real(total: Any, down: Any, across: Any) -> Any:
        """Rounding must not carry the mean of the largest numbers past them."""
        share = down * across
        mean = total / share if share != 0 else total * share
        return min(max(mean, -largest), largest) if abs(total) <= largest else mean

    def complex_(total: Any, down: Any, across: Any) -> Any:
        share = down * across
        return total * (1 / share if share != 0 else share)

    return complex_ if dtypes.is_complex(dtype) else real


@functools.lru_cache(maxsize=64)
def of_long_integers(dtype: np.dtype, terms: int) -> Callable[..., Any]:
    """float64 lacks their last digits. Those come from `low`, the sum of their low 32 bits.

    The two means agree modulo 2**32 unless the terms are far apart. So the second corrects the first, but by
    no more than that can have erred.
    """
    kind, tolerance = dtype.type, (2 * terms + 8) * 2.0**-52
    start, stop = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max + 1)
    last = float(np.nextafter(stop, 0))

    def whole(total: Any, down: Any, across: Any, low: Any) -> Any:
        share = down * across
        if share == 0:
            return kind(0)
        mean = np.rint(total / share)
        near = min(max(mean, start), last)
        apart = np.int64(np.rint(low / share)) - (np.int64(kind(near)) & 0xFFFFFFFF)
        gap = np.float64(((apart + 0x80000000) & 0xFFFFFFFF) - 0x80000000)
        gap = gap if abs(gap) <= tolerance * abs(near) else mean - near
        return kind(near) + kind(np.int64(min(max(gap, start - near), stop - near - 1)))

    return whole
