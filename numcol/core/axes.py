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
    for extent, steps in dims:
        if merged and steps == tuple(step * merged[-1].extent for step in merged[-1].steps):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * extent)
        elif extent != 1:
            merged.append(LoopDim(extent, steps))
    return merged


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
