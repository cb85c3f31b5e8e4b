"""Convolutions with their arguments checked, for one set of shapes and dtypes. Each keeps its programs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.axes import contiguous_strides
from numcol.jit import arithmetic, epilogue
from numcol.jit.arithmetic import OutputStage, Product, working
from numcol.ops.conv.geometry import ConvGeometry, Options, Shape, padded_out
from numcol.ops.conv.plan import ConvPlan, Pass, View
from numcol.ops.program import Program
from numcol.runtime.selector import Backend

FORWARD, TRANSPOSE, GRAD_IMAGE, GRAD_WEIGHT = "conv", "conv_transpose", "conv_grad_image", "conv_grad_weight"
FACTORS = {
    FORWARD: ("image", "weight"),
    TRANSPOSE: ("image", "weight"),
    GRAD_IMAGE: ("grad", "weight"),
    GRAD_WEIGHT: ("grad", "image"),
}
Placed = tuple[Shape, int]  # an array's strides, and what divides its address
_FEW_PHASES, _FEW_FORMS = 64, 8  # passes that are quick to plan, and those that differ beyond their starts
_PHASE_NUMBERS = 1 << 17  # a pass that makes so many repays its planning
_MOST_OVERLAP, _FEW_NUMBERS = 16, 1 << 23  # of columns: beside the result, or in any case


class Typed(NamedTuple):
    shape: Shape
    dtype: Any  # of a Python number, its class: that adapts to the arrays, as in NumPy
    scalar: bool = False


def _broadcast(name: str, shape: Shape, result: Shape) -> tuple[int | None, ...]:
    """For each axis of the result, the operand's axis along it, if it has one."""
    extra = len(result) - len(shape)
    if extra < 0 or any(size not in (1, full) for size, full in zip(shape, result[extra:], strict=True)):
        raise ValueError(f"{name} must broadcast to the result's shape {result}; got shape {shape}")
    return (None,) * extra + tuple(None if size == 1 else axis for axis, size in enumerate(shape))


def _scalar_dtype(kind: Any, beside: np.dtype) -> np.dtype:
    if isinstance(kind, np.dtype):
        return kind
    return np.dtype(kind) if kind in (bool, int) else np.result_type(beside, kind(0))


class Convolution:
    """What `conv_dispatch.run` needs to know of a call. Its inputs are two factors, a bias, and operands."""

    def __init__(
        self, kind: str, types: tuple[Any, ...], biased: bool, options: Options, extra: Any, taken: Any,
        dtype: np.dtype | None,
    ) -> None:  # fmt: skip
        """`extra` is the argument that only this kind has: a shape, or the output padding."""
        inputs = tuple(map(Typed._make, types))
        self.kind, self.inputs, self.biased = kind, inputs, biased
        self.fastmath, self.pad_mode = options.fastmath, options.pad_mode
        self.programs: dict[Any, Program] = {}
        self.names = [*FACTORS[kind], *["bias"] * biased]
        self.names += [f"operands[{index}]" for index in range(len(inputs) - len(self.names))]
        for name, given in zip(self.names, inputs, strict=True):
            if isinstance(given.dtype, np.dtype):
                dtypes.check_summable(name, given.dtype)
        self._set_shapes(options, extra)
        self._set_dtypes(options.rounding, taken, dtype)

    def _set_shapes(self, options: Options, extra: Any) -> None:
        first, second = (given.shape for given in self.inputs[:2])
        if self.kind == FORWARD:
            geometry = ConvGeometry(first, second, options)
        elif self.kind == TRANSPOSE:
            geometry = ConvGeometry(first, second, options, extra)
        else:
            image, weight = (extra, second) if self.kind == GRAD_IMAGE else (second, extra)
            geometry = ConvGeometry(image, weight, options)
            if first != geometry.result_shape:
                raise ValueError(
                    f"grad must have shape {geometry.result_shape}, that of the convolution of an image of "
                    f"shape {image} with a weight of shape {weight}; got {first}"
                )
        self.geometry, self.transposed = geometry, self.kind in (TRANSPOSE, GRAD_IMAGE)
        self.shape = {FORWARD: geometry.result_shape, GRAD_WEIGHT: geometry.weight_shape}.get(
            self.kind, geometry.image_shape
        )
        self.operand_axes = [
            _broadcast(name, given.shape, self.shape)
            for name, given in list(zip(self.names, self.inputs, strict=True))[2 + self.biased :]
        ]
        if self.biased:
            groups, each = geometry.groups, geometry.channels if self.transposed else geometry.filters
            allowed = [
                (groups * each,),
                *[(groups, each)] * ("G" in geometry.layout + geometry.weight_layout),
            ]
            if self.inputs[2].shape not in (*allowed, ()):
                raise ValueError(
                    f"bias must have shape {' or '.join(map(str, allowed))}, one number for each channel of "
                    f"the result, with a weight of shape {second}; got shape {self.inputs[2].shape}"
                )
        # One filter for every channel has one gradient, the sum of theirs.
        self.pools = self.kind == GRAD_WEIGHT and geometry.shared and geometry.groups != 1

    # These two wait until the call runs: PyTorch's tracers ask only for shapes, whose sizes may be symbols.
    @functools.cached_property
    def folds(self) -> bool:
        """Under a pad mode, a transposed convolution yields the padding too, which must be folded back."""
        return self._mirrors_padding() or self.by_columns

    @functools.cached_property
    def by_columns(self) -> bool:
        return self.transposed and self._prefers_columns()

    def _mirrors_padding(self) -> bool:
        padded = any(dim.before or dim.after for dim in self.geometry.short_dims)
        return self.transposed and padded and self.geometry.border != indexmath.CONSTANT

    def _prefers_columns(self) -> bool:
        """Whether a transposed convolution had better yield every tap of every window, for col2im to add up:
        where a pass for each phase of the stride would take long to plan, or the padding would be larger."""
        geometry, dims = self.geometry, self.geometry.short_dims
        padded = [padded_out(dim) for dim in dims]
        if 0 in (*self.shape, *self.inputs[0].shape) or any(
            indexmath.window_count(*s[:4]) != s.windows for s in padded
        ):
            return False
        taps = math.prod(dim.kernel * dim.windows for dim in dims)
        if self._mirrors_padding() and 2 * taps < math.prod(dim.size for dim in padded):
            return True
        (phases, forms), numbers = (
            geometry.count_phases(),
            taps * geometry.batch * geometry.groups * geometry.channels,
        )
        room = min(phases * _PHASE_NUMBERS, max(_MOST_OVERLAP * math.prod(self.shape), _FEW_NUMBERS))
        return (phases > _FEW_PHASES or forms > _FEW_FORMS) and numbers <= room

    def _set_dtypes(self, rounding: str | None, taken: Any, dtype: np.dtype | None) -> None:
        first, second, *others = (given.dtype for given in self.inputs)
        natural = arithmetic.default_result(first, second)
        if rounding and dtypes.is_integer(natural):
            natural = dtypes.FLOAT32
        if self.biased and not isinstance(others[0], np.dtype):
            others[0] = np.result_type(working(natural), others[0](0))
            natural = natural if others[0] == working(natural) else others[0]
        elif self.biased:
            natural = arithmetic.promote(natural, others[0])
        self.dtype = natural if dtype is None else dtype
        dtypes.check_summable("the result (dtype or out)", self.dtype)
        accumulator = arithmetic.accumulator(first, second, self.dtype, bool(rounding))
        finish = OutputStage(accumulator, self.dtype, tuple(others[: self.biased]), self.biased)
        operands = [_scalar_dtype(other, finish.value) for other in others[self.biased :]]
        if operands and (taken is None or isinstance(taken, str)):
            raise ValueError(f"operands need an epilogue that is a function of them; got epilogue={taken!r}")
        chosen = taken and epilogue.specialise(taken, (finish.value, *map(working, operands)))
        for number in chosen.numbers if chosen else ():  # to the kernels, these are scalar operands
            operands.append(number)
            self.inputs += (Typed((), number, True),)
            self.names.append("epilogue")
            self.operand_axes.append((None,) * len(self.shape))
        self.output_stage = finish._replace(operands=(*finish.operands, *operands), epilogue=chosen)
        if dtypes.is_complex(self.output_stage.returned) and not dtypes.is_complex(self.dtype):
            raise TypeError(
                f"dtype, or out's, must be complex for {self.output_stage.returned} values; got {self.dtype}"
            )

        conjugated = {GRAD_IMAGE: "weight", GRAD_WEIGHT: "image"}.get(self.kind)
        image, weight = (second, first) if self.kind == GRAD_WEIGHT else (first, second)
        self.product = Product(
            image, weight, accumulator, rounding, conjugated if dtypes.is_complex(second) else None
        )

    def as_image(self, shape: Shape, dtype: np.dtype, placed: Placed) -> View:
        return View(*self.geometry.image_axes(shape, placed[0]), dtype, placed[1])

    def as_weight(self, dtype: np.dtype, placed: Placed) -> View:
        """Gradients that have yet to be pooled have the groups as a first axis."""
        strides, alignment = placed
        shape, steps = self.geometry.weight_axes(strides[-len(self.geometry.weight_shape) :])
        return View(shape, (strides[0], *steps[1:]) if self.pools else steps, dtype, alignment)

    def operand_views(self, placed: Sequence[Placed], result: View) -> tuple[View, ...]:
        views = []
        for index, dtype in enumerate(self.output_stage.operands):
            (strides, alignment), given = placed[2 + index], self.inputs[2 + index]
            if index >= self.biased:
                axes = self.operand_axes[index - self.biased]
                spread = tuple(0 if axis is None else strides[axis] for axis in axes)
                _, steps = self.geometry.image_axes(self.shape, spread)
            else:
                plain = strides if len(strides) == 2 else contiguous_strides(result.shape[1:3], sum(strides))
                steps = 0, *(step * (size > 1) for step, size in zip(plain, result.shape[1:3], strict=True))
                steps += (0,) * (len(result.shape) - 3)
            views.append(View(result.shape, steps, dtype, alignment, given.scalar))
        return tuple(views)

    def build(self, backend: Backend, device: int, placed: Sequence[Placed]) -> Program:
        """`placed` has the inputs, and then the result."""
        geometry, (first, second) = self.geometry, self.inputs[:2]
        numbers = self.product, self.output_stage, self.fastmath
        pass_dim: tuple[tuple[Pass, ...], int, bool] = (geometry.forward_pass(),), geometry.border, True
        image = self.as_image(first.shape, first.dtype, placed[0])
        if self.kind == GRAD_WEIGHT:
            grad, image = image, self.as_image(second.shape, second.dtype, placed[1])
            plan = ConvPlan(image, self.as_weight(self.dtype, placed[-1]), grad, (), *pass_dim, *numbers)
            return backend.weight_gradient(plan, device)
        weight = self.as_weight(second.dtype, placed[1])
        result = self.as_image(self.shape, self.dtype, placed[-1])
        if self.transposed:
            pass_dim = geometry.transposed_passes(self.folds), indexmath.CONSTANT, False
            weight = weight.transposed(0, 2, 1)
        operands = self.operand_views(placed, result)
        return backend.conv(ConvPlan(image, weight, result, operands, *pass_dim, *numbers), device)


convolution = functools.lru_cache(maxsize=256)(Convolution)
