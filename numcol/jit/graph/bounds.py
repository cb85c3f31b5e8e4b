"""Interval arithmetic on integers. It proves indices safe, and lets 64 bits be computed in 32."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.jit.graph.nodes import INT32

Bounds = tuple[int, int]  # the least and the greatest value
range_of: Callable[[np.dtype], Bounds] = functools.cache(dtypes.integer_range)

# Each of these is monotonic in either argument, where `bounds_of` lets it be used.
_AT_CORNERS: dict[str, Callable[..., int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg,
    "maximum": max, "minimum": min, "floor_divide": operator.floordiv, "left_shift": operator.lshift,
    "right_shift": operator.rshift, "positive": operator.pos, "invert": operator.invert,
    "sign": lambda value: (value > 0) - (value < 0),
}  # fmt: skip


def hull(*bounds: Bounds) -> Bounds:
    lows, highs = zip(*bounds, strict=True)
    return min(lows), max(highs)


def holds(dtype: np.dtype, *bounds: Bounds) -> bool:
    least, most = range_of(dtype)
    return all(least <= low and high <= most for low, high in bounds)


def narrowed(dtype: np.dtype, *bounds: Bounds) -> np.dtype:
    """In which to compute integers of a dtype."""
    return INT32 if dtype.itemsize == 8 and holds(INT32, *bounds) else dtype


def shifted(bounds: Bounds, step: Bounds, times: int = 1) -> Bounds:
    return bounds[0] + times * step[0], bounds[1] + times * step[1]


def all_shifted(drift: Mapping[Any, Bounds], step: Bounds, times: int = 1) -> dict[Any, Bounds]:
    return {origin: shifted(bounds, step, times) for origin, bounds in drift.items()}


def bounds_of(name: str, given: list[Bounds]) -> Bounds | None:
    """Of a ufunc's exact result, for integers within some bounds. None if they are not known."""
    low, high = given[-1]
    if name in ("floor_divide", "remainder") and low <= 0:
        return None
    if "shift" in name and not 0 <= low <= high < 64:
        return None
    if name in _AT_CORNERS:
        corners = list(itertools.starmap(_AT_CORNERS[name], itertools.product(*given)))
        return min(corners), max(corners)
    if name == "remainder":
        return 0, high - 1
    if name in ("absolute", "square"):
        return 0, max(-low, high) ** (1 + (name == "square"))
    highest = [each[1] for each in given if each[0] >= 0]
    if name == "bitwise_and" and highest:
        return 0, min(highest)
    if name.startswith("bitwise") and len(highest) == 2:
        return 0, 2 ** max(highest).bit_length() - 1
    return None
