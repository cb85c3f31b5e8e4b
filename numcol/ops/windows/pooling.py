"""A max pool for training: one pass finds each maximum and its tap, so the gradient need not search again.

Both operations take the `ReduceSpec` of PyTorch's max pool, on floats: whole boxes, and padding that does not
count.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.window import Shape
from numcol.jit.arithmetic import working
from numcol.jit.graph import folds
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.nodes import INT32, Node, bits_dtype
from numcol.ops.operation import Compiler, Operation, Placed, Typed
from numcol.ops.program import Program
from numcol.ops.windows import padding
from numcol.ops.windows.gathering import Gathering
from numcol.ops.windows.plan import Window, WindowsPlan, plain_axis
from numcol.ops.windows.reduce import ReduceWindows

MOST_SIZE, MOST_TAPS = 2**29, 2**16  # positions have 32 bits, and a tap as many as the narrowest value


class MaximumAndTap(NamedTuple):
    """Gives the one or the other, by its position along an axis of two phases. The pad value is -inf."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    padded: tuple[bool, ...]  # before the image. The plan's numbers say by how much
    dtype: np.dtype

    can_fault, constant_bytes = False, 0  # type: ignore[misc]

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        return [(self._either(window), None) for window in windows]

    def _first_inside(self, window: Window, axis: int) -> Node:
        if not self.padded[axis]:
            return window.graph.constant(0, INT32)
        outside = window.number(axis, INT32) - window.position(axis, INT32) * self.strides[axis]
        return padding.taps_before(outside, self.dilations[axis])

    def _either(self, window: Window) -> Node:
        graph, rank = window.graph, len(self.kernel)

        def step(state: State, index: Index) -> State:
            value, (best, tap) = window.tap(0, (*index, graph.constant(0, INT32))), state
            wins = (value > best) | value.is_nan()
            return wins.where(value, best), wins.where(folds.flat_index(graph, self.kernel, index), tap)

        # Padding beats nothing, so the taps need no masks. The first pixel wins if all are -inf.
        first = tuple(self._first_inside(window, axis) for axis in range(rank))
        start = (
            graph.constant(-math.inf, working(self.dtype)),
            folds.flat_index(graph, self.kernel, first),
        )
        best, tap = folds.scanned(graph, self.kernel, start, step)
        is_value = window.position(rank, INT32).equals(0)
        return is_value.where(best.encoded(self.dtype), tap.astype(bits_dtype(self.dtype)))


class MaxPoolWithTaps(Operation):
    """Its result stacks the maxima and their taps, which are integers in the bits of that dtype."""

    name, arrays = "max_pool_with_taps", ("input",)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        self.forward = ReduceWindows(self.spec, self.inputs, None)
        return (2, *self.forward.shape), self.forward.dtype

    def plan(self, placed: Sequence[Placed]) -> WindowsPlan:
        image, ((between, *strides), alignment) = placed
        _, kernel, stride, dilation, before, *_ = zip(*self.forward.dims, strict=True)
        function = MaximumAndTap(kernel, stride, dilation, tuple(map(bool, before)), self.dtype)
        pads = [dtypes.scalar_bytes("pad_value", -math.inf, self.dtype)]
        plan = self.forward.planned([image, Placed(tuple(strides), alignment)], pads, function, before, 0)
        plan, phases = plan.with_rank(len(plan.axes) + 1), plain_axis(2)._replace(spatial=len(kernel))
        result = plan.result._replace(steps=(between, *plan.result.steps[1:]))
        return plan._replace(axes=(phases, *plan.axes[1:]), result=result)

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        return compile(ReduceWindows, self.plan(placed))


class GradFromTaps(Operation):
    """Its spec is a pair: the pool's, and the image's shape."""

    name, arrays = "max_pool_grad", ("grad", "taps")

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        spec: Any = self.spec
        self.forward = ReduceWindows(spec[0], [Typed(spec[1], self.inputs[1].dtype)], None)
        assert self.inputs[0].shape == self.inputs[1].shape == self.forward.shape
        return spec[1], self.inputs[0].dtype

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        return Gathering(self.forward, self.dtype, self.dtype, compile, placed).program(has_taps=True)
