"""What the four convolutions share: the checks of their inputs, their dtypes, and their arrays as `View`s."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import Number, as_number
from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import CONSTANT
from numcol.core.window import Shape, explicit_window
from numcol.jit import arithmetic, epilogue
from numcol.jit.arithmetic import OutputStage, Product, working
from numcol.ops.columns.operation import element
from numcol.ops.conv import padding
from numcol.ops.conv.geometry import ConvGeometry
from numcol.ops.conv.plan import ConvPlan, Pass, View
from numcol.ops.conv.spec import Options
from numcol.ops.operation import Compiler, Namespace, Operation, Placed, Typed, UserFunction, broadcast_axes
from numcol.ops.program import Program
from numcol.ops.stacking import NEW_AXIS, Stacked, stacked_shape, with_batch_axis


def _scalar_dtype(kind: Any, beside: np.dtype) -> np.dtype:
    if isinstance(kind, np.dtype):
        return kind
    return np.dtype(kind) if kind in (bool, int) else np.result_type(beside, kind(0))


class Convolution(Operation):
    """Its inputs are two *factors*, and then perhaps a bias and operands."""

    name, linear = "conv", True  # any of them may run the plan of a forward convolution
    roles: str  # of each factor, the bias and the result: an image, a weight or a bias, by its first letter
    conjugated: str | None = None  # the factor of `Product` that enters conjugated if it is complex
    padded: int | None = None  # the factor that is padded with `spec.pad_value`

    def laid_out(self, first: Shape, second: Shape) -> tuple[ConvGeometry, Shape]:
        """From the factors' shapes: the geometry of the forward convolution, and the shape of this result."""
        raise NotImplementedError

    def check_dtypes(self) -> None:
        for index, given in enumerate(self.inputs):
            if given and isinstance(given.dtype, np.dtype):
                dtypes.check_summable(self.input_name(index), given.dtype)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        self.check_dtypes()
        first, second, *others = self.inputs
        self.bias, operands = others[0] if others else None, others[1:]
        self.geometry, self.shape = self.laid_out(first.shape, second.shape)
        if self.padded is not None:
            self.pad = element("pad_value", self.spec.pad_value, self.inputs[self.padded].dtype)
        self.operand_axes = [
            broadcast_axes(f"operands[{index}]", given.shape, self.shape)
            for index, given in enumerate(operands)
        ]
        self.addends: list[Typed] = [each for each in others if each]  # all that the epilogue reads
        if self.bias:
            self._check_bias(self.bias.shape)
        return self.shape, self._settle_dtypes(dtype)

    def _check_bias(self, shape: Shape) -> None:
        geometry = self.geometry
        groups, each = geometry.groups, geometry.filters if self.name == "conv" else geometry.channels
        allowed = [(groups * each,), *[(groups, each)] * ("G" in geometry.layout + geometry.weight_layout)]
        if shape not in (*allowed, ()):
            raise ValueError(
                f"bias must have shape {' or '.join(map(str, allowed))}, one number for each channel of "
                f"the result, with a weight of shape {geometry.weight_shape}; got shape {shape}"
            )

    def _settle_dtypes(self, dtype: np.dtype | None) -> np.dtype:
        """Sets `product` and `output_stage`, and returns the result's."""
        first, second = (given.dtype for given in self.inputs[:2])
        others = [each.dtype for each in self.addends]
        biased, rounding = self.bias is not None, arithmetic.rounding(self.spec.options.compute_dtype)
        natural = arithmetic.default_result(first, second)
        if rounding and dtypes.is_integer(natural):
            natural = dtypes.FLOAT32
        if biased and not isinstance(others[0], np.dtype):
            others[0] = np.result_type(working(natural), others[0](0))
            natural = natural if others[0] == working(natural) else others[0]
        elif biased:
            natural = arithmetic.promote(natural, others[0])
        dtype = natural if dtype is None else dtype
        dtypes.check_summable("the result (dtype or out)", dtype)
        accumulator = arithmetic.accumulator(first, second, dtype, bool(rounding))
        output_stage = OutputStage(accumulator, dtype, tuple(others[:biased]), biased)
        operands = [_scalar_dtype(other, output_stage.value) for other in others[biased:]]
        chosen = self._epilogue((output_stage.value, *map(working, operands)), dtypes.is_small_float(dtype))
        for number in chosen.numbers if chosen else ():  # to the kernels, these are scalar operands
            operands.append(number)
            self.addends.append(Typed((), number, True))
            self.operand_axes.append((None,) * len(self.shape))
        self.output_stage = output_stage._replace(
            operands=(*output_stage.operands, *operands), epilogue=chosen
        )
        if dtypes.is_complex(self.output_stage.returned) and not dtypes.is_complex(dtype):
            raise TypeError(
                f"dtype, or out's, must be complex for {self.output_stage.returned} values; got {dtype}"
            )
        factors = (second, first) if self.roles[-1] == "w" else (first, second)
        conjugated = self.conjugated if dtypes.is_complex(second) else None
        self.product = Product(*factors, accumulator, rounding, conjugated)
        return dtype

    def _epilogue(self, arguments: tuple[np.dtype, ...], rough: bool) -> epilogue.Epilogue | None:
        given = getattr(self.spec, "epilogue", None)
        if not isinstance(given, UserFunction):
            if len(arguments) > 1 and not isinstance(given, epilogue.Formula):
                raise ValueError(
                    f"operands need an epilogue that is a function of them; got epilogue={given!r}"
                )
            return given and epilogue.specialise(given, arguments, rough)
        try:
            return epilogue.specialise(given.snapshot, arguments)
        except epilogue.NeedsConstants:
            self.spec = self.revised(self.spec)
            return self._epilogue(arguments, rough)

    def revised(self, spec: Any) -> Any:
        snapshot = epilogue.settled(spec.epilogue.snapshot.whole)
        return spec._replace(epilogue=UserFunction(snapshot, spec.epilogue.function))

    def captured(self, spec: Any) -> Sequence[np.ndarray]:
        chosen = self.output_stage.epilogue
        return (
            list(map(np.array, spec.epilogue.snapshot.values, chosen.numbers))
            if chosen and chosen.numbers
            else ()
        )

    def number(self, index: int, value: Any) -> np.ndarray:
        dtype = self.output_stage.operands[index - 2 - (self.bias is None)]
        if isinstance(value, int):
            dtypes.scalar_bytes(self.input_name(index), value, dtype)
        with np.errstate(over="ignore"):
            return np.array(value, dtype)

    @functools.cached_property
    def flops(self) -> int:  # type: ignore[override]
        """A product and a sum for each tap, and none for the bias. A gradient counts the same."""
        taps = math.prod(dim.kernel for dim in self.geometry.dims)
        return 2 * math.prod(self.geometry.result_shape) * self.geometry.channels * taps

    @staticmethod
    def algorithm(plan: ConvPlan) -> Any:
        from numcol.ops.conv import algorithm

        return algorithm.conv(plan)

    def as_image(self, shape: Shape, dtype: np.dtype, placed: Placed) -> View:
        return View(*self.geometry.image_axes(shape, placed.strides), dtype, placed.alignment)

    def as_weight(self, dtype: np.dtype, placed: Placed) -> View:
        return View(*self.geometry.weight_axes(placed.strides), dtype, placed.alignment)

    def factor(self, index: int, placed: Sequence[Placed]) -> View:
        """One that has the image's layout."""
        return self.as_image(self.inputs[index].shape, self.inputs[index].dtype, placed[index])

    def forward_plan(self, image: View, weight: View, result: View, addends: tuple[View, ...]) -> ConvPlan:
        passes, numbers = (self.geometry.forward_pass(),), (self.product, self.output_stage)
        fastmath = self.spec.options.fastmath
        border = self.geometry.borders[0]  # `padded_program` sees to any others
        return ConvPlan(image, weight, result, addends, passes, border, True, *numbers, fastmath)

    def padded_program(self, compile: Compiler, plan: ConvPlan) -> Program:
        """Of a `forward_plan`, with the pad value and each axis' border."""
        return padding.program(compile, type(self), plan, self.geometry.borders, self.pad)

    def transposed_plan(self, placed: Sequence[Placed], result: View, passes: tuple[Pass, ...]) -> ConvPlan:
        """Without addends."""
        weight = self.as_weight(self.inputs[1].dtype, placed[1]).transposed(0, 2, 1)
        plan = self.forward_plan(self.factor(0, placed), weight, result, ())
        return plan._replace(passes=passes, border=CONSTANT, real_zeros=False)

    def addend_views(self, placed: Sequence[Placed], result: View) -> tuple[View, ...]:
        """The bias and the operands, broadcast to the result. `placed` has all the inputs."""
        views, biased = [], self.bias is not None
        for index, (dtype, given) in enumerate(zip(self.output_stage.operands, self.addends, strict=True)):
            strides, alignment = placed[2 + index]
            if index >= biased:
                spread = tuple(
                    0 if axis is None else strides[axis] for axis in self.operand_axes[index - biased]
                )
                _, steps = self.geometry.image_axes(self.shape, spread)
            else:
                plain = strides if len(strides) == 2 else contiguous_strides(result.shape[1:3], sum(strides))
                steps = 0, *(step * (size > 1) for step, size in zip(plain, result.shape[1:3], strict=True))
                steps += (0,) * (len(result.shape) - 3)
            views.append(View(result.shape, steps, dtype, alignment, given.scalar))
        return tuple(views)

    @property
    def has_derivative(self) -> bool:
        return not isinstance(getattr(self.spec, "epilogue", None), UserFunction | epilogue.Formula)

    def explicit_options(self) -> Options:
        options, geometry = self.spec.options, self.geometry
        return Options(
            *explicit_window(geometry.dims)[1:], options.groups, geometry.layout, geometry.weight_layout,
            options.pad_mode, bool(options.flip), options.compute_dtype, bool(options.fastmath),
        )  # fmt: skip

    def promoted_pad_value(self) -> Number:
        """As the image's own dtype has rounded it, in `common_dtype`."""
        if self.padded is None or not any(self.pad):
            return 0
        value = np.frombuffer(self.pad, self.inputs[self.padded].dtype).astype(self.common_dtype)
        return as_number("pad_value", value.item())

    def bare_sums(self, xp: Namespace, first: Any, second: Any) -> Any:
        """The differentiable product of factors that have one dtype."""
        return xp.apply(type(self), self.spec._replace(options=self.explicit_options()), first, second)

    @classmethod
    def linear_part(cls, spec: Any, index: int) -> Any:
        return spec._replace(pad_value=0) if index == cls.padded else spec

    @functools.cached_property
    def common_dtype(self) -> np.dtype:
        return functools.reduce(arithmetic.promote, (self.inputs[0].dtype, self.inputs[1].dtype, self.dtype))

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        factors = (xp.astype(factor, self.common_dtype) for factor in inputs[:2])
        value = self.bare_sums(xp, *factors)
        return self.finished(xp, value + self._bias_in_layout(inputs[2]) if self.bias else value)

    def finished(self, xp: Namespace, value: Any) -> Any:
        name = getattr(self.spec, "epilogue", None)
        return xp.astype(xp.activation(name, value) if name else value, self.dtype)

    def _bias_in_layout(self, bias: Any) -> Any:
        if not getattr(bias, "ndim", 0):
            return bias
        layout = self.geometry.layout
        lengths = {letter: size for letter, size in zip(layout, self.shape, strict=True) if letter in "GC"}
        bias = bias.reshape([lengths[letter] for letter in "GC" if letter in lengths])
        return (bias.T if list(lengths) == ["C", "G"] else bias).reshape(
            [lengths.get(letter, 1) for letter in layout]
        )

    def _stacked_roles(self, count: int, as_batch: bool) -> tuple[Options, dict[str, Any]] | None:
        """The options for `stacked`, and the axis of each role."""
        layout, weights, groups = self.geometry.layout, self.geometry.weight_layout, self.spec.options.groups
        axes: tuple[int | None, ...]
        if as_batch:
            layout, axis = with_batch_axis(layout, "N")
            axes = axis, None, None
        elif "G" in layout and "G" in weights:
            groups, axes = 1, (layout.index("G"), weights.index("G"), 0)
        elif "C" in layout and "O" in weights and "G" not in layout + weights:
            groups, axes = groups * count, (layout.index("C"), weights.index("O"), 0)
        elif self.geometry.shared and not {"G", "C"} & set(layout):
            layout, weights, axes = "G" + layout, "G" + weights, (NEW_AXIS, NEW_AXIS, 0)
        else:
            return None
        options = self.spec.options._replace(layout=layout, weight_layout=weights, groups=groups)
        return options, dict(zip("iwb", axes, strict=True))

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked | None:
        """As a larger batch where the weight and the bias are shared, and otherwise as more groups."""
        roles, result = self.roles[:-1], self.roles[-1]
        found = self._stacked_roles(count, result == "i" and not any(varying[1:3]))
        has_one_bias = self.bias is not None and not self.bias.shape
        if not found or (has_one_bias and varying[2]):
            return None
        spec, along = self.spec._replace(options=found[0]), found[1]
        if has_one_bias:
            along["b"] = None
        if "b" not in roles:  # a gradient, which is told its shape
            spec = self.Spec(stacked_shape(self.shape, along[result], count), *spec[1:])
        operands = self.operand_axes_for(along[result], varying, len(roles))
        return Stacked(spec, [*(along[role] for role in roles), *operands], along[result])
