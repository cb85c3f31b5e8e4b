"""`Mean` and `Normalize`, declared. The result of `Normalize` may be an input, as that of `Pointwise` may."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.core.window import Shape
from numcol.jit.epilogue.formula import Formula
from numcol.ops.normalize import steps
from numcol.ops.normalize.plan import MomentsPlan, RowsPlan
from numcol.ops.operation import Compiler, Placed, broadcast_axes
from numcol.ops.pointwise.operation import OnFloats
from numcol.ops.pointwise.plan import PointwisePlan, in_order_of, size_of
from numcol.ops.program import Program

_LONGEST_ROW = 8192  # that a GPU's block keeps in its registers, and a CPU's core in its first cache


class _OverAxes(OnFloats):
    def checked_axes(self) -> set[int]:
        rank, axes = len(self.inputs[0].shape), self.spec.axes
        found = {axis % rank for axis in axes if -rank <= axis < rank}
        if len(found) != len(axes):
            raise ValueError(f"axes must be different axes among the input's {rank}; got {axes}")
        return found

    def kept_and_reduced(self, placed: Sequence[Placed]) -> tuple[list[LoopDim], list[LoopDim]]:
        axes, loops = self.checked_axes(), self.loops(self.inputs[0].shape, placed)
        return [dim for axis, dim in enumerate(loops) if axis not in axes], [
            loops[axis] for axis in sorted(axes)
        ]


class MeanSpec(NamedTuple):
    axes: tuple[int, ...]  # they stay, with length 1


class Mean(_OverAxes):
    name, Spec = "mean", MeanSpec

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        if len(self.inputs) != 1:
            raise TypeError("a mean takes no operands")
        (source,), axes = self.inputs, self.checked_axes()
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
        return shape, self.checked_dtype(dtype or source.dtype)

    def plan(self, placed: Sequence[Placed]) -> MomentsPlan:
        kept, reduced = (in_order_of(0, dims, 2) for dims in self.kept_and_reduced(placed))
        source, result = self.buffers(placed)
        return MomentsPlan(kept, reduced, source, result, size_of(reduced))

    @staticmethod
    def algorithm(plan: MomentsPlan) -> Any:
        from numcol.ops.normalize import algorithm

        return algorithm.moments(plan)


class NormalizeSpec(NamedTuple):
    axes: tuple[int, ...]
    eps: float
    formula: Formula  # of (input - mean) / sqrt(biased variance + eps), and then the operands


class Normalize(_OverAxes):
    name, Spec = "normalize", NormalizeSpec

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        self.check_formula(self.spec.formula)
        self.checked_axes()
        if not self.spec.eps >= 0:
            raise ValueError(f"eps must not be negative; got {self.spec.eps}")
        shape, dtype = self.inputs[0].shape, self.checked_dtype(dtype or self.inputs[0].dtype)
        for index, operand in enumerate(self.inputs):
            broadcast_axes(self.input_name(index), operand.shape, shape)
        return shape, dtype

    def plan(self, placed: Sequence[Placed]) -> RowsPlan:
        """Only short, dense rows have a plan of their own. All else takes several steps."""
        kept, (row, *further) = (in_order_of(0, dims, len(placed)) for dims in self.kept_and_reduced(placed))
        if further or row.extent > _LONGEST_ROW or row.steps[0] != self.inputs[0].dtype.itemsize:
            raise Unsuitable
        return RowsPlan(PointwisePlan(self.spec.formula, (row, *kept), self.buffers(placed)), self.spec.eps)

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        if 0 in self.shape:
            return Program(lambda addresses, stream: None)
        try:
            plan = self.plan(placed)
        except Unsuitable:
            loops = self.kept_and_reduced(placed)
            return steps.program(
                compile, Mean, *loops, self.buffers(placed), self.spec.eps, self.spec.formula
            )
        return compile(Normalize, plan)

    @staticmethod
    def algorithm(plan: RowsPlan) -> Any:
        from numcol.ops.normalize import algorithm

        return algorithm.rows(plan)
