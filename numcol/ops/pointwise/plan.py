"""What a backend learns of a pointwise call: a formula, and loops over some arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim, coalesce
from numcol.jit.epilogue.formula import Formula
from numcol.ops.algorithm import Array, in_threes
from numcol.ops.program import FIRST_OPERAND

Dims = tuple[LoopDim, ...]  # innermost first


class Buffer(NamedTuple):
    """An array without its steps, which the loops have."""

    slot: int
    dtype: np.dtype
    alignment: int = 16  # divides the address of its first element
    start: int = 0

    def array(self, dims: Sequence[LoopDim], at: int) -> Array:
        """For an algorithm. `at` is its place among the loops' steps."""
        shape, strides = tuple(dim.extent for dim in dims), tuple(dim.steps[at] for dim in dims)
        return Array(self.slot, shape, strides, self.dtype, self.start)


class PointwisePlan(NamedTuple):
    formula: Formula
    dims: Dims  # at least one
    buffers: tuple[Buffer, ...]  # the inputs, and then the result

    @property
    def operands(self) -> list[Array]:
        return [each.array((), 0) for each in self.buffers if each.slot >= FIRST_OPERAND]

    @property
    def size(self) -> int:
        return size_of(self.dims)

    def crossing(self) -> tuple[int, int] | None:
        """If the call transposes: an input that is strided along the innermost loop, and its dense loop."""
        for at, buffer in enumerate(self.buffers[:-1]):
            steps = [dim.steps[at] for dim in self.dims]
            if abs(steps[0]) > buffer.dtype.itemsize and buffer.dtype.itemsize in steps:
                return at, steps.index(buffer.dtype.itemsize)
        return None


def size_of(dims: Iterable[LoopDim]) -> int:
    return math.prod(dim.extent for dim in dims)


def once(arrays: int) -> LoopDim:
    return LoopDim(1, (0,) * arrays)


def in_order_of(at: int, dims: Iterable[LoopDim], arrays: int) -> Dims:
    """As few loops as there can be, but at least one, in the order of one array's memory."""
    ordered = sorted(dims, key=lambda dim: abs(dim.steps[at]) or math.inf)
    return tuple(coalesce(ordered)) or (once(arrays),)


def nested(dims: Dims) -> Dims:
    """Outermost first, as an algorithm has them."""
    return in_threes(dims[::-1], once(len(dims[0].steps)))
