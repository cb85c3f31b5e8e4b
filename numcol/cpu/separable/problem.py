"""A filter as the kernel sees it: *planes* of *rows* of a *line* of pixels, in the order of memory.

Each *stage* sums along some of those three axes. Channels that come last are part of the line, so a vector
holds neighbouring numbers of the result. Any further axes are plain loops round the tiles.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core import dtypes, indexmath
from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import CONSTANT
from numcol.core.tiles import Unsuitable
from numcol.jit.arithmetic import OutputStage, Product
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import IMAGE, RESULT, WEIGHT
from numcol.ops.separable.plan import SeparablePlan

PLANES, ROWS, LINE = range(3)
_MOST_CHANNELS = 256  # more are better a line of their own


class Dim(NamedTuple):
    size: int
    windows: int
    steps: tuple[int, ...]  # in bytes, in each of a program's arrays
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    border: int = CONSTANT
    first_weight: int = 0  # in bytes too
    weight_step: int = 0
    stage: int | None = None  # axes with the same number are summed together

    @property
    def span(self) -> int:
        return indexmath.span(self.kernel, self.dilation)

    def reach(self, windows: int) -> int:
        return indexmath.reach(windows, self.kernel, self.stride, self.dilation)

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.reach(self.windows) - self.before > self.size


class Problem(NamedTuple):
    dims: tuple[Dim, ...]  # the planes, the rows and the line
    channels: Dim
    outer: tuple[Dim, ...]
    pad: bytes
    product: Product
    output_stage: OutputStage

    @property
    def stages(self) -> list[tuple[int, ...]]:
        """The axes of each. The outermost goes first, while its rows are aligned and need no padding."""
        numbers = dict.fromkeys(dim.stage for dim in self.dims if dim.stage is not None)
        return [tuple(at for at, dim in enumerate(self.dims) if dim.stage == number) for number in numbers]


def _arranged(dims: Sequence[Dim], pad: bytes, product: Product, output_stage: OutputStage) -> Problem:
    if dtypes.is_complex(product.accumulator) or any(dim.size == 0 for dim in dims):
        raise Unsuitable
    dims = [dim for dim in dims if dim.stage is not None or dim.windows > 1]
    leading = RESULT if all(dim.windows > 1 for dim in dims) else IMAGE  # an axis of one window has no step
    dims.sort(key=lambda dim: abs(dim.steps[leading]) or math.inf)
    if dims[0].steps[WEIGHT]:  # a tile has one filter
        raise Unsuitable
    found: list[Dim] = []  # innermost first
    for dim in (dim for dim in dims if not dim.steps[WEIGHT]):
        if found and found[-1].stage is dim.stage is None:
            merged = coalesce(LoopDim(each.size, each.steps) for each in (found.pop(), dim))
            found += [Dim(extent, extent, steps) for extent, steps in merged]
        else:
            found.append(dim)
    channels = unit = Dim(1, 1, (0,) * len(found[0].steps))
    spare = 3 - sum(dim.stage is not None for dim in found)
    if (
        found[0].stage is None
        and found[1].stage is not None
        and (found[0].size <= _MOST_CHANNELS or not spare)
    ):
        channels = found.pop(0)
    if spare < (found[0].stage is None):
        raise Unsuitable
    outer = [at for at, dim in enumerate(found) if dim.stage is None][spare:]
    inner = [dim for at, dim in enumerate(found) if at not in outer] + [unit] * 2
    loops = *(found[at] for at in outer), *(dim for dim in dims if dim.steps[WEIGHT])
    return Problem(tuple(inner[2::-1]), channels, loops, pad, product, output_stage)


def _steps(image: View, weights: Sequence[int], others: Sequence[View]) -> list[tuple[int, ...]]:
    """For each axis. `others` are the result and the operands."""
    axes = zip(image.strides, *(view.strides for view in others), strict=True)
    return [
        (pixel, weights[at] if at < len(weights) else 0, result, 0, 0, *operands)
        for at, (pixel, result, *operands) in enumerate(axes)
    ]


def of_separable(plan: SeparablePlan) -> Problem:
    every, step = _steps(plan.image, (), (plan.result, *plan.operands)), plan.weights.strides[0]
    dims = [Dim(size, size, steps) for size, steps in zip(plan.image.shape[:3], every, strict=False)]
    for at, (axis, size, steps) in enumerate(zip(plan.axes, plan.image.shape[3:], every[3:], strict=True)):
        if axis.first_tap is not None:
            taps = axis.first_tap * step, axis.tap_stride * step
            dims.append(Dim(size, axis.windows, steps, *axis[:4], axis.border, *taps, at))
        elif axis.windows == size and (axis.stride, axis.before) == (1, 0):
            dims.append(Dim(size, size, steps))
        else:
            raise Unsuitable
    return _arranged(dims, plan.pad, plan.product, plan.output_stage)


def of_dense(plan: ConvPlan) -> Problem:
    """For one pass that writes all of the result, with one channel in each group."""
    (passed, *more), (_, filters, channels, *_) = plan.passes, plan.weight.shape
    if more or channels != 1 or any((dim.first_output, dim.output_stride) != (0, 1) for dim in passed):
        raise Unsuitable
    every = _steps(plan.image, (0, *plan.weight.strides[:2]), (plan.result, *plan.operands))
    dims = [Dim(size, size, steps) for size, steps in zip(plan.result.shape[:3], every, strict=False)]
    axes = zip(passed, plan.image.shape[3:], every[3:], plan.weight.strides[3:], strict=True)
    for dim, size, steps, step in axes:
        is_plain = (dim.kernel, dim.stride, dim.before, dim.windows, dim.first_tap) == (1, 1, 0, size, 0)
        taps = dim.first_tap * step, dim.tap_stride * step
        dims.append(Dim(size, dim.windows, steps, *dim[:4], plan.border, *taps, None if is_plain else 0))
    if filters != 1 or all(dim.stage is None for dim in dims) or not all(dim.kernel for dim in dims):
        raise Unsuitable
    return _arranged(dims, bytes(plan.image.dtype.itemsize), plan.product, plan.output_stage)
