"""Separable convolution, declared."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes, pad_modes
from numcol.core.arguments import as_number
from numcol.core.layout import PLAIN_LETTERS, parse_layout, spatial_letters
from numcol.core.tiles import Unsuitable
from numcol.core.window import (
    Shape,
    WindowDim,
    checked_window,
    explicit_window,
    window_dims,
    without_idle_steps,
)
from numcol.jit.arithmetic import INT32
from numcol.ops.columns.operation import element
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.geometry import shortened
from numcol.ops.conv.plan import View
from numcol.ops.conv.spec import as_epilogue
from numcol.ops.halo import FromPixels, Halo, Region
from numcol.ops.operation import Compiler, Namespace, Placed, broadcast_axes
from numcol.ops.program import Program
from numcol.ops.separable import derivatives, passes
from numcol.ops.separable.plan import Axis, SeparablePlan
from numcol.ops.separable.spec import Options, SeparableSpec
from numcol.ops.stacking import Stacked, with_batch_axis


def _short(dim: WindowDim, border: int) -> WindowDim:
    """Without steps far longer than the image. Windows and taps can trade places, so both steps shrink."""
    for _ in range(2):
        size, kernel, stride, dilation, before, after, windows = shortened(dim, border)
        dim = WindowDim(size, windows, dilation, stride, before, after, kernel)
    return dim


class Separable(Convolution):
    """It has a convolution's dtypes and epilogue. Its bias is always None."""

    name, Spec, linear = "conv_separable", SeparableSpec, False
    arrays, optional, roles = ("image", "weights"), ("bias",), "iwbi"
    small_weights = True

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        self.check_dtypes()
        image, _, self.bias, *operands = self.inputs
        self.shape = self._lay_out(image.shape)
        self.addends = operands
        self.operand_axes = [
            broadcast_axes(f"operands[{index}]", given.shape, self.shape)
            for index, given in enumerate(operands)
        ]
        self.pad = element("pad_value", self.spec.options.pad_value, image.dtype)
        dtype = self._settle_dtypes(dtype)
        if self.product.accumulator == INT32 and sum(map(bool, self.spec.lengths)) > 1:
            # A product of several axes' weights no longer fits a byte.
            self.product = self.product._replace(accumulator=dtypes.INT64)
            self.output_stage = self.output_stage._replace(accumulator=dtypes.INT64)
        return self.shape, dtype

    def _lay_out(self, shape: Shape) -> Shape:
        """Sets `layout`, `dims` and `borders` from the image's shape, and returns the result's."""
        (_, lengths, options, _), given = self.spec, self.spec.options.layout
        self.layout = parse_layout(given, shape, None if given else len(lengths))
        self.spatial, sizes = spatial_letters(self.layout), dict(zip(self.layout, shape, strict=True))
        if len(self.spatial) != len(lengths):
            raise ValueError(
                f"weights must have an array or None for each of the {len(self.spatial)} spatial axes of "
                f"layout {given!r}; got {len(lengths)}"
            )
        window = checked_window(tuple(length or 1 for length in lengths), *options[:3])
        pixels = tuple(sizes[letter] for letter in self.spatial)
        self.dims = tuple(map(without_idle_steps, window_dims(window, pixels)))
        self.borders = pad_modes.borders_over(options.pad_mode, self.dims, shape)
        sizes |= {letter: dim.windows for letter, dim in zip(self.spatial, self.dims, strict=True)}
        return tuple(sizes.values())

    def _view(self, shape: Shape, strides: Shape, *rest: Any) -> View:
        found = dict(zip(self.layout, zip(shape, strides, strict=True), strict=True))
        axes = [found.get(letter, (1, 0)) for letter in PLAIN_LETTERS + self.spatial]
        return View(tuple(size for size, _ in axes), tuple(step * (size > 1) for size, step in axes), *rest)

    def plan(self, placed: Sequence[Placed]) -> SeparablePlan:
        (image, weights, *_), (starts, lengths, options, _) = self.inputs, self.spec
        axes = []
        dims = map(_short, self.dims, self.borders)
        for dim, border, start, length in zip(dims, self.borders, starts, lengths, strict=True):
            taps = (start + length - 1, -1) if options.flip else (start, 1)
            axes.append(Axis(*dim[1:5], dim.windows, border, *(taps if length else (None, 1))))
        operands = []
        for at, (dtype, own) in enumerate(zip(self.output_stage.operands, self.operand_axes, strict=True)):
            strides, alignment = placed[2 + at]
            spread = tuple(0 if axis is None else strides[axis] for axis in own)
            operands.append(self._view(self.shape, spread, dtype, alignment, self.addends[at].scalar))
        return SeparablePlan(
            self._view(image.shape, placed[0].strides, image.dtype, placed[0].alignment),
            View(weights.shape, placed[1].strides, weights.dtype, placed[1].alignment),
            self._view(self.shape, placed[-1].strides, self.dtype, placed[-1].alignment),
            tuple(operands), tuple(axes), self.pad, self.product, self.output_stage, bool(options.fastmath),
        )  # fmt: skip

    @staticmethod
    def algorithm(plan: Any) -> Any:
        """It has no loops of its own: see `passes`."""
        raise Unsuitable

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        plan = self.plan(placed)
        if not passes.prefers_fft(plan, compile.is_gpu):
            with contextlib.suppress(Unsuitable):
                return compile(Separable, plan)
        return passes.one_axis_at_a_time(compile, plan)

    @property
    def flops(self) -> int:  # type: ignore[override]
        return 2 * math.prod(self.shape) * sum(self.spec.lengths)

    def _explicit(self, padded: bool = True) -> Options:
        options, pad = self.spec.options, np.frombuffer(self.pad, self.inputs[0].dtype).item()
        return Options(
            *explicit_window(self.dims, padded)[1:], self.layout, options.pad_mode,
            as_number("pad_value", pad) if any(self.pad) else 0, bool(options.flip), bool(options.fastmath),
        )  # fmt: skip

    def halo(self) -> Halo:
        pad, axes = np.frombuffer(self.pad, self.inputs[0].dtype)[0], [(letter,) for letter in self.layout]
        windowed = {
            letter: FromPixels(dim, border, pad)
            for letter, dim, border in zip(self.spatial, self.dims, self.borders, strict=True)
        }
        # A snapshot would not reach another process, so each block takes its own of the function.
        epilogue = getattr(self.spec.epilogue, "function", self.spec.epilogue)
        spec = self.spec._replace(options=self._explicit(padded=False), epilogue=epilogue)
        operands = [self.layout[len(self.layout) - len(each.shape) :] for each in self.inputs[3:]]
        return Halo(axes, axes, windowed, spec, others=[(), (), *operands])

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        return spec._replace(epilogue=as_epilogue(spec.epilogue))

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        dtype = self.common_dtype
        image = xp.padded_for(xp.astype(inputs[0], dtype), self.spec.options.padding, self.layout, self.dims)
        spec = SeparableSpec(self.spec.starts, self.spec.lengths, self._explicit())
        return self.finished(xp, xp.apply(Separable, spec, image, xp.placed(inputs[1], dtype, image), None))

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        image, weights, _ = inputs
        return [
            derivatives.of_image(xp, Separable, spec, grad, image.shape, weights) if needed[0] else None,
            derivatives.of_weights(xp, Separable, spec, grad, image, weights) if needed[1] else None,
            None,
        ]

    @classmethod
    def tangent(cls, xp: Namespace, spec: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return derivatives.tangent(xp, cls, spec, *inputs[:2], *tangents[:2])

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked | None:
        """Images join along any axis that is not spatial."""
        if varying[1]:
            return None
        layout, axis = with_batch_axis(self.layout)
        spec = self.spec._replace(options=self.spec.options._replace(layout=layout))
        return Stacked(spec, [axis, None, None, *self.operand_axes_for(axis, varying, 3)], axis)
