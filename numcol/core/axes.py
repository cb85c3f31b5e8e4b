"""Strided axes: what remains of a layout, an order or a flip by the time that a kernel is chosen."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class LoopDim(NamedTuple):
    """One loop of a nest over some arrays. CuTe calls it a mode."""

    extent: int
    steps: tuple[int, ...]  # in each array


def coalesce(dims: Iterable[LoopDim]) -> list[LoopDim]:
    """Innermost first. Drops loops of one turn, and merges those that continue each other in every array."""
    merged: list[LoopDim] = []
    following = None  # the steps of a loop that would continue the last
    for extent, steps in dims:
        if extent != 1:
            inner = merged.pop() if steps == following else None
            merged.append(LoopDim(inner.extent * extent, inner.steps) if inner else LoopDim(extent, steps))
            following = tuple([step * extent for step in steps])
    return merged


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def ordered_strides(shape: Sequence[int], order: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    """Of an array without gaps. `order` has its axes as they lie in memory, the outermost first."""
    steps = dict(zip(order, contiguous_strides([shape[axis] for axis in order], itemsize), strict=True))
    return tuple(steps[axis] for axis in range(len(shape)))
