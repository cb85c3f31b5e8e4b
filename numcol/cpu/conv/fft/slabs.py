"""Cuts large arrays into *slabs*, for threads to share. The cuts do not depend on the number of threads."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.runtime.workers import in_parallel
from numcol.ops.conv.costs import LINES

Slab = tuple[slice, ...]
Result = TypeVar("Result")
_LEAST_SLABS = 3
_LEAST_RUN, _LARGEST_NUMBER = 32, 16  # the numbers of a slab along the innermost axis, and the bytes of one


@functools.lru_cache(maxsize=256)
def _cut(shape: tuple[int, ...], strides: tuple[int, ...], whole: tuple[int, ...], points: int) -> list[Slab]:
    count = math.prod(shape) // points
    others = [axis for axis in range(len(shape)) if axis not in whole]
    if count < _LEAST_SLABS or not others:
        return [(slice(None),) * len(shape)]
    least = [_LEAST_RUN if abs(step) <= _LARGEST_NUMBER else LINES for step in strides]
    cuts = {axis: max(min(shape[axis] // least[axis], count), 1) for axis in others}
    axis = max(others, key=lambda axis: (cuts[axis], abs(strides[axis])))
    step = round_up(ceil_div(shape[axis], cuts[axis]), LINES)
    return [
        tuple(slice(at, at + step) if each == axis else slice(None) for each in range(len(shape)))
        for at in range(0, shape[axis], step)
    ]


class Slabs(NamedTuple):
    points: int  # in each, about
    threads: int = 0  # at most; by default, all

    def of(self, array: np.ndarray, *whole: int) -> list[Slab]:
        """They cut an outer axis, other than those that must stay `whole`."""
        return _cut(array.shape, array.strides, whole, self.points)

    def map(self, function: Callable[[Slab], Result], array: np.ndarray, *whole: int) -> list[Result]:
        return in_parallel(function, self.of(array, *whole), self.threads)
