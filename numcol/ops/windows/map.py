"""map_windows, declared."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import Number
from numcol.core.window import Shape
from numcol.jit.epilogue import snapshot
from numcol.jit.unpatched import unpatched
from numcol.ops.halo import Halo
from numcol.ops.operation import Compiler, Placed, UserFunction, broadcast_axes
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Program
from numcol.ops.windows.base import OfWindows, Sliding, pad_bytes
from numcol.ops.windows.plan import WindowsPlan

MOST_INPUTS = 16


class FunctionOfWindows(UserFunction):
    @staticmethod
    def whole(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"func must be a function of a window; got {type(function).__name__}")
        try:
            return snapshot.take(function, with_arrays=True)
        except snapshot.Uncapturable as error:
            raise TypeError(f"func cannot be compiled: it {error}") from None

    @classmethod
    def of(cls, function: Any) -> UserFunction:
        return cls(cls.whole(function), function)


class MapSpec(NamedTuple):
    sliding: Sliding
    func: UserFunction
    pad_value: Number
    images: int
    operands: tuple[Number | None, ...]  # None for an array, which is among the inputs
    output: int | None = None  # which of a tuple's numbers; None for all that the function returns
    outputs: int | None = None  # how many the caller expects: 0 for one number that is no tuple


class MapWindows(OfWindows):
    name, Spec, arrays = "map_windows", MapSpec, ("image",)
    trace: Any  # a `Trace`; or a `Refusal`, and then there is an `Untraced`
    untraced: Any
    numbers: Sequence[int]

    @classmethod
    def input_name(cls, index: int) -> str:
        return "one of the operands or further images" if index else "image"

    @property
    def images(self) -> int:
        return int(self.spec.images)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        spec = self.spec
        images, operands = self.inputs[: spec.images], iter(self.inputs[spec.images :])
        if len(self.inputs) > MOST_INPUTS:
            raise ValueError(
                f"image and operands may hold {MOST_INPUTS} arrays in all; got {len(self.inputs)}"
            )
        for index, image in enumerate(images):
            dtypes.check_summable(f"image[{index}]" if len(images) > 1 else "image", image.dtype)
            if image.shape != images[0].shape:
                raise ValueError(
                    f"image[{index}] must have the shape of image[0], {images[0].shape}; got {image.shape}"
                )
        shape, kinds = self.lay_out(images[0].shape), []
        self.pads = [pad_bytes(spec.pad_value, image.dtype) for image in images]
        for index, number in enumerate(spec.operands):
            if number is None:
                operand = next(operands)
                dtypes.check_summable(f"operands[{index}]", operand.dtype)
                broadcast_axes(f"operands[{index}]", operand.shape, shape)
            kinds.append(operand.dtype if number is None else number)
        natural = self._compile(tuple(image.dtype for image in images), tuple(kinds))
        dtype = natural if dtype is None else dtype
        dtypes.check_summable("the result (dtype or out)", dtype)
        if dtypes.is_complex(natural) and not dtypes.is_complex(dtype):
            raise TypeError(f"dtype, or out's, must be complex for func's {natural}; got {dtype}")
        return shape, dtype

    @unpatched()
    def _compile(self, images: tuple[np.dtype, ...], operands: tuple[Any, ...]) -> np.dtype:
        """Sets `trace`, `untraced`, `numbers` and `results`. Returns the dtype of what the function gives."""
        from numcol.ops.windows import traced

        spec, arguments = self.spec, traced.Arguments(self.kernel, images, operands)
        found = self.trace = traced.trace(spec.func.snapshot, arguments)
        if isinstance(found, traced.Refusal):
            from numcol.ops.windows.untraced import Untraced

            self.untraced, self.numbers = Untraced.of(spec.func.snapshot, arguments, found.reason)
            found = self.untraced.jitted
        else:
            self.untraced, self.numbers = None, found.numbers
        self.may_fail = bool(self.untraced) or self.trace.fault.known != 0
        count = len(found.dtypes) * found.is_tuple
        if spec.outputs not in (None, count):
            returns = f"a tuple of {count} numbers" if count else "one number"
            given = f"a tuple of {spec.outputs}" if spec.outputs else "one"
            raise ValueError(f"func returns {returns}, so out and dtype must match; got {given}")
        if count and spec.output is None:
            self.results = [spec._replace(output=index) for index in range(count)]
        return found.dtypes[spec.output or 0]

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        has_constants = not self.untraced and self.trace.constants
        return np.frombuffer(self.trace.constants, np.uint8) if has_constants else None

    def plan(self, placed: Sequence[Placed], part: int = 0) -> WindowsPlan:
        from numcol.ops.windows.traced import Traced

        output = self.spec.output or 0
        if self.untraced:
            function = self.untraced._replace(output=output, part=part)
        else:
            function = Traced.of(self.trace, output, dtypes.real_part(self.dtype), part)
        return self.planned(placed, self.pads, function, self.numbers, part)

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        """Plans find the constant at WEIGHT, and every further input among the operands."""
        plans = [self.plan(placed, part) for part in range(1 + dtypes.is_complex(self.dtype))]
        slots = [(slot, 0) for slot in (WEIGHT, *range(FIRST_OPERAND, FIRST_OPERAND + len(self.inputs) - 1))]
        constant = slots[-1] if self.constant(None) is not None else (WEIGHT, 0)
        program, chain = compile(MapWindows, plans[0]), Chain()
        if len(self.inputs) + len(plans) > 2:
            for plan in plans:
                chain.add(compile(MapWindows, plan), (IMAGE, 0), constant, (RESULT, 0), *slots[:-1])
            program = chain.program()
        if not plans[0].function.can_fault:
            return program
        return program._replace(workspace_bytes=max(program.workspace_bytes, 8), on_fault=self._raise_fault)

    def _raise_fault(self, fault: int) -> None:
        from numcol.ops.windows.traced import error_of

        if self.untraced:  # its own exception would have come by now
            raise RuntimeError("func raised an exception on a window, but not when it got that one again")
        raise error_of(*self.trace.faults[fault - 1])

    @staticmethod
    def algorithm(plan: WindowsPlan) -> Any:
        from numcol.ops.windows import algorithm, traced

        if isinstance(plan.function, traced.Traced):
            return algorithm.windows(plan)
        from numcol.ops.windows import untraced

        return untraced.windows(plan)

    def halo(self) -> Halo:
        spec = self.spec._replace(func=FunctionOfWindows(self.spec.func.snapshot, print))
        others = [self.layout[len(self.layout) - len(each.shape) :] for each in self.inputs[1:]]
        pad = np.frombuffer(self.pads[0], self.inputs[0].dtype)[0]
        alike = [
            np.frombuffer(each, image.dtype)[0]
            for each, image in zip(self.pads[1:], self.inputs[1:], strict=False)
        ]
        return self.halo_with(spec, pad, others=others, alike=alike)
