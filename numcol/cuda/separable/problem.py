"""One launch's problem: the axes of its arrays, in the roles of a tile's planes, rows and columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.dtypes import is_complex
from numcol.core.indexmath import EDGE, reach
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import check_short
from numcol.cuda.separable.records import Access, Place, Taps
from numcol.jit.arithmetic import OutputStage
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT
from numcol.ops.separable.plan import SeparablePlan

_FEW_CHANNELS = 8  # which are merged with the columns


class Axis(NamedTuple):
    size: int
    windows: int
    steps: tuple[int, ...]  # in the image, the result and the operands
    kernel: int = 0  # none for an axis without weights
    stride: int = 1
    dilation: int = 1
    before: int = 0
    border: int = EDGE
    weight_step: int = 0
    first_weight: int = 0
    whole_padding: int = 0  # of the axis that this is a slab of

    @property
    def padding(self) -> int:
        """At the end that has more."""
        return max(self.before, self.reach(self.windows) - self.before - self.size, self.whole_padding)

    @property
    def is_plain(self) -> bool:
        """Whether each pixel is its own window."""
        return (self.kernel, self.stride, self.before, self.windows) == (0, 1, 0, self.size)

    def reach(self, windows: int, kernel: int | None = None) -> int:
        return reach(windows, max(kernel or self.kernel, 1), self.stride, self.dilation)

    def taps(self, unrolled: int, looped: int, weight: np.dtype) -> Taps:
        """At most `unrolled` taps go without a loop."""
        looped *= self.kernel > unrolled
        rest = (self.kernel - 1) % looped + 1 if looped else self.kernel
        border = self.border if self.padding > 0 else EDGE
        step = self.weight_step * (abs(self.weight_step) == weight.itemsize)
        return Taps(looped, rest, self.stride, self.dilation, step, border, self.padding < self.size)


class Array(NamedTuple):
    slot: int
    dtype: np.dtype
    alignment: int
    scalar: bool = False
    start: int = 0


def arrays_of(plan: ConvPlan | SeparablePlan) -> tuple[list[Array], list[View]]:
    """Of a plan that the kernels can take: the image, the result and the operands."""
    stage, views = plan.output_stage, [plan.image, plan.result, *plan.operands]
    numbers = stage.accumulator, stage.returned, stage.result, *stage.operands
    if plan.product.rounding or not plan.image.size or any(map(is_complex, numbers)):
        raise Unsuitable
    slots = IMAGE, RESULT, *range(FIRST_OPERAND, FIRST_OPERAND + len(plan.operands))
    return [Array(slot, *view[2:]) for slot, view in zip(slots, views, strict=True)], views


def plain_axes(views: Sequence[View]) -> list[Axis]:
    """Each axis of the views, as yet without a window."""
    steps = zip(*(view.strides for view in views), strict=True)
    return [*map(Axis, views[0].shape, views[1].shape, steps)]


def innermost_first(axes: Sequence[Axis]) -> list[Axis]:
    """Without the plain ones of one pixel."""
    kept = [axis for axis in axes if axis.size > 1 or not axis.is_plain]
    return sorted(kept, key=lambda axis: abs(axis.steps[0] or axis.steps[1]) or math.inf)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Joins the plain axes that continue each other in every array."""
    found: list[Axis] = []
    for axis in axes:
        last = found[-1] if found and found[-1].is_plain and axis.is_plain else None
        if last and axis.steps == tuple(step * last.size for step in last.steps):
            found[-1] = Axis(last.size * axis.size, last.size * axis.size, last.steps)
        else:
            found.append(axis)
    return found


def has_few_channels(axes: Sequence[Axis]) -> bool:
    """Of axes that are innermost first."""
    return len(axes) > 1 and axes[0].is_plain and axes[0].size <= _FEW_CHANNELS


class Problem(NamedTuple):
    axes: tuple[Axis, Axis, Axis]  # planes, rows and columns
    channels: Axis
    batch: list[Axis]
    arrays: Sequence[Array]
    weight: np.dtype
    stage: OutputStage
    pad: bytes = b""
    earlier: Sequence[Axis] = ()  # whose sums of weights scale the pad value

    @property
    def has_batch_inside(self) -> bool:
        """Whether the columns lie further apart in the image than the elements of another axis."""
        *others, columns = *self.batch, *self.axes
        return any(0 < abs(axis.steps[0]) < abs(columns.steps[0]) for axis in others)

    def access(self, index: int, most_lanes: int, count: int) -> Access:
        """The widest aligned vectors of an array, which divide `count`."""
        array, size = self.arrays[index], self.arrays[index].dtype.itemsize
        dense = [(self.channels, size), (self.axes[-1], size * self.channels.size)]
        has_gaps = any(axis.steps[index] != step for axis, step in dense if max(axis.size, axis.windows) > 1)
        if array.scalar or has_gaps:
            return Access(array.slot, array.dtype, int(not array.scalar))
        steps = [axis.steps[index] for axis in (*self.axes[:-1], *self.batch)]
        aligned = max(math.gcd(array.alignment, array.start, *steps) // size, 1)
        return Access(array.slot, array.dtype, math.gcd(aligned, most_lanes, count))

    def place(self, index: int) -> tuple[Place, list[int]]:
        steps = [axis.steps[index] for axis in (*self.axes, self.channels)]
        check_short(*steps[1:])
        return Place(self.arrays[index].start, *steps), [axis.steps[index] for axis in self.batch]


def in_roles(
    axes: Sequence[Axis], columns: Axis | None = None
) -> tuple[tuple[Axis, Axis, Axis], Axis, list[Axis]]:
    """The first fields of a `Problem`, from axes that are innermost first. By default the columns are the
    innermost, but for a few channels."""
    rest, unit = merged(axes), Axis(1, 1, (0,) * len(axes[0].steps))
    is_next = columns is None or rest[1:2] == [columns]
    channels = rest.pop(0) if has_few_channels(rest) and is_next else unit
    along = rest.pop(0 if columns is None else rest.index(columns))
    rest.sort(key=lambda axis: (axis.is_plain, not axis.kernel))
    rows, planes, *batch = rest + [unit] * (2 - len(rest))
    if not all(axis.is_plain for axis in batch):
        raise Unsuitable
    return (planes, rows, along), channels, batch
