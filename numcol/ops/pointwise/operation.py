"""`Pointwise`, declared. The result may be one of the inputs, if it has the same strides and dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32
from numcol.core.window import Shape
from numcol.jit.epilogue.formula import Formula, check
from numcol.ops.operation import Operation, Placed, broadcast_axes
from numcol.ops.pointwise.plan import Buffer, PointwisePlan, in_order_of
from numcol.ops.program import RESULT, input_slot

MOST_INPUTS = 8
_DTYPES = "float32", "float16", "bfloat16"


class OnFloats(Operation):
    """Of arrays that broadcast, whose dtypes may differ. The arithmetic is in float32."""

    arrays = ("input",)

    def checked_dtype(self, result: np.dtype) -> np.dtype:
        """The result's, once those of the inputs have passed too."""
        for index, each in enumerate(self.inputs):
            if each is None or each.scalar:
                raise TypeError(f"{self.input_name(index)} must be an array; a formula may have constants")
        named = {self.input_name(index): each.dtype for index, each in enumerate(self.inputs)}
        for name, dtype in (named | {"the result": result}).items():
            if dtype.name not in _DTYPES:
                raise TypeError(f"{name} must be float32, float16 or bfloat16; got {dtype}")
        return result

    def check_formula(self, formula: Formula) -> None:
        if formula.inputs != len(self.inputs) or formula.inputs > MOST_INPUTS:
            raise ValueError(
                f"formula must have an input for each of the {len(self.inputs)} arrays, and at most "
                f"{MOST_INPUTS}; got {formula.inputs}"
            )
        check(formula)

    def loops(self, shape: Shape, placed: Sequence[Placed]) -> list[LoopDim]:
        """One for each axis of `shape`, with the steps of the inputs and then of the result."""
        shapes, steps = [*(each.shape for each in self.inputs), self.shape], []
        for index, (own, where) in enumerate(zip(shapes, placed, strict=True)):
            axes = broadcast_axes(self.input_name(index), own, shape)
            steps.append([0 if axis is None else where.strides[axis] for axis in axes])
        return [*map(LoopDim, shape, zip(*steps, strict=True))]

    def buffers(self, placed: Sequence[Placed]) -> tuple[Buffer, ...]:
        inputs = [
            Buffer(input_slot(at), each.dtype, placed[at].alignment) for at, each in enumerate(self.inputs)
        ]
        return *inputs, Buffer(RESULT, self.dtype, placed[-1].alignment)


class PointwiseSpec(NamedTuple):
    formula: Formula


class Pointwise(OnFloats):
    name, Spec = "pointwise", PointwiseSpec

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        self.check_formula(self.spec.formula)
        given = {each.dtype for each in self.inputs if each}
        dtype = self.checked_dtype(dtype or (given.pop() if len(given) == 1 else FLOAT32))
        shapes = [each.shape for each in self.inputs]
        try:
            return np.broadcast_shapes(*shapes), dtype
        except ValueError:
            raise ValueError(f"input and operands must broadcast together; got shapes {shapes}") from None

    def plan(self, placed: Sequence[Placed]) -> PointwisePlan:
        dims = in_order_of(-1, self.loops(self.shape, placed), len(placed))
        return PointwisePlan(self.spec.formula, dims, self.buffers(placed))

    @staticmethod
    def algorithm(plan: PointwisePlan) -> Any:
        from numcol.ops.pointwise import algorithm

        return algorithm.pointwise(plan)
