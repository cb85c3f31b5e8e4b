"""reduce_windows_grad, declared."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.window import Shape, WindowDim, explicit_window
from numcol.jit import arithmetic
from numcol.ops import halo
from numcol.ops.halo import FromWindows, Halo, Region
from numcol.ops.operation import Compiler, Namespace, Operation, Placed
from numcol.ops.program import Program
from numcol.ops.stacking import Stacked
from numcol.ops.windows import derivatives, gathering
from numcol.ops.windows.base import Sliding
from numcol.ops.windows.reduce import ReduceSpec, ReduceWindows


class _WithPixels(NamedTuple):
    """An axis of `grad`, or of the image, for blocks that need both. A block is a smaller call that has the
    same windows around its pixels, with their real padding."""

    dim: WindowDim
    border: int
    of_image: bool

    def chunks(self, given: halo.Chunks) -> halo.Chunks:
        return FromWindows(self.dim).chunks(given)

    def region(self, pixels: range) -> Region:
        dim = self.dim
        windows = halo.windows_over(dim, pixels)
        reached = halo.positions(dim, windows)
        padding = max(-reached.start, 0), max(reached.stop - dim.size, 0)
        margin = max(dim.before, dim.after) + 1  # the padding shows no pixel farther from an end
        at_start, at_end = pixels.start < margin or padding[0], pixels.stop > dim.size - margin or padding[1]
        if self.border == CONSTANT or margin == 1 or not (at_start or at_end):
            held = range(max(reached.start, 0), max(min(reached.stop, dim.size), pixels.stop))
            kept = slice(pixels.start - held.start, pixels.stop - held.start)
            return Region((held if self.of_image else windows,), len(held), padding, kept)

        # The padding may show the far end, so only the middle is dropped. The windows across that seam see
        # the wrong pixels, and must reach none that matter.
        head = range(max(margin, pixels.stop if at_start else 0))
        tail = range(min(dim.size - margin, dim.size if at_start and not at_end else pixels.start), dim.size)
        stop = halo.windows_over(dim, head).stop + ceil_div(
            indexmath.span(dim.kernel, dim.dilation), dim.stride
        )
        resume = halo.windows_over(dim, tail).start
        dropped, seam = max(resume - stop, 0) * dim.stride, stop * dim.stride - dim.before
        ends = (seam, seam + dropped, dim.size) if self.of_image else (stop, resume, dim.windows)
        runs = (range(ends[0]), range(*ends[1:])) if dropped else (range(ends[2]),)
        shift = 0 if at_start else dropped
        kept = slice(pixels.start - shift, pixels.stop - shift)
        return Region(runs, dim.size - dropped, (dim.before, dim.after), kept)


class ReduceWindowsGrad(Operation):
    """It is linear in `grad`, and constant in the image wherever it has a derivative."""

    name, Spec, arrays = "reduce_windows_grad", ReduceSpec, ("grad", "image")

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        (grad, image), spec = self.inputs, self.spec
        dtypes.check_summable("grad", grad.dtype)
        derivatives.check_differentiable(spec.reduce)
        self.forward = ReduceWindows(derivatives.without_skipped_padding(spec), [image], None)
        self.unread = () if ReduceWindows.inputs_to_keep(spec) else (1,)
        if grad.shape != self.forward.shape:
            raise ValueError(
                f"grad must have the shape of reduce_windows' result, {self.forward.shape}; got {grad.shape}"
            )
        if dtype is None:
            dtype = dtypes.default_result(grad.dtype, "mean" if spec.reduce == "mean" else "sum", False)
        dtypes.check_summable("the result (dtype or out)", dtype)
        if dtypes.is_complex(grad.dtype) and not dtypes.is_complex(dtype):
            raise TypeError(f"dtype, or out's, must be complex for a {grad.dtype} grad; got {dtype}")
        return image.shape, dtype

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        footprint = self.forward.footprint
        return np.concatenate(gathering.tables(footprint)) if footprint.packed else None

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        return gathering.Gathering(self.forward, self.inputs[0].dtype, self.dtype, compile, placed).program()

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        spec, image = self.forward.explicit(xp, inputs[1])
        grad = xp.astype(inputs[0], arithmetic.promote(self.inputs[0].dtype, self.dtype))
        return xp.astype(xp.apply(ReduceWindowsGrad, spec, grad, image), self.dtype)

    @staticmethod
    def adjoint(xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]) -> Any:
        return derivatives.linearised(xp, spec, inputs[1], grad) if needed[0] else None, None

    @classmethod
    def tangent(cls, xp: Namespace, spec: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(
            cls, spec, xp.zeros_like(inputs[0]) if tangents[0] is None else tangents[0], inputs[1]
        )

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked:
        spec, _, axis = self.forward.stacked(count, varying[1:])
        return Stacked(spec, [axis, axis], axis)

    def halo(self) -> Halo:
        forward = self.forward
        windows, pixels = (
            {
                letter: _WithPixels(dim, border, of_image)
                for letter, dim, border in zip(forward.spatial, forward.dims, forward.borders, strict=True)
            }
            for of_image in (False, True)
        )
        sliding = Sliding(*explicit_window(forward.dims), forward.layout, self.spec.sliding.pad_mode)
        axes = [(letter,) for letter in forward.layout]
        return Halo(
            axes, axes, windows, self.spec._replace(sliding=sliding), alike=[0], alike_windowed=pixels
        )

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        padding = tuple(region.padding for region in regions.values())
        return spec._replace(sliding=spec.sliding._replace(padding=padding))
