"""A plan: all that a backend learns of a call. Layout, order and flip have become steps in bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.axes import LoopDim, coalesce
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div

# Called with the addresses of the source, the target and the weights, and with a stream.
Kernel = Callable[[int, int, int, int], None]


class Axis(NamedTuple):
    """One axis of the image. A *plain* axis (batch, group, channel) has a one-tap window on every pixel."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    windows: int
    pixel_step: int  # in the image
    tap_step: int  # in the columns
    window_step: int  # in the columns
    tap_weight_step: int = 0
    window_weight_step: int = 0
    border: int = CONSTANT

    @property
    def reach(self) -> int:
        return indexmath.reach(self.windows, self.kernel, self.stride, self.dilation)

    @property
    def taps_on_a_pixel(self) -> int:
        """At most, apart from those that padding brings there."""
        return indexmath.most_taps(self.kernel, self.stride, self.dilation)

    @property
    def padded(self) -> bool:
        """Whether any tap falls outside the image."""
        return self.before > 0 or self.reach > self.size

    @property
    def pads_with_pixels(self) -> bool:
        return self.border != CONSTANT and self.padded

    def as_stored(self) -> tuple[int, int]:
        """(dilation, before) for taps counted as they lie in memory: flipped ones start at the far end."""
        if self.tap_step >= 0:
            return self.dilation, self.before
        return -self.dilation, self.before - (self.kernel - 1) * self.dilation

    def transposed(self) -> "Axis":
        """The same entries, with the taps as windows and the windows as taps."""
        return Axis(
            self.size, self.windows, self.dilation, self.stride, self.before, self.kernel, self.pixel_step,
            self.window_step, self.tap_step, self.window_weight_step, self.tap_weight_step, self.border,
        )  # fmt: skip

    def thinned(self, every: int) -> "Axis":
        """The axis of one pixel in `every`, which must divide the steps that its windows and taps take."""
        return self._replace(
            size=ceil_div(self.size, every),
            stride=ceil_div(self.stride, every),
            dilation=ceil_div(self.dilation, every),
            before=ceil_div(self.before, every),
            pixel_step=self.pixel_step * every,
        )


def image_order(axes: Sequence[Axis]) -> list[int]:
    """Innermost first; an axis of one pixel has no say."""
    return sorted(range(len(axes)), key=lambda index: (axes[index].size == 1, abs(axes[index].pixel_step)))


def plain_axis(size: int, pixel_step: int, cols_step: int, weight_step: int = 0) -> Axis:
    return Axis(size, 1, 1, 1, 0, size, pixel_step, 0, cols_step, 0, weight_step)


class Plan(NamedTuple):
    plain: tuple[Axis, ...]  # outermost in the image first
    spatial: tuple[Axis, ...]
    pixel_bytes: int
    cols_bytes: int
    cols_start: int = 0  # where tap 0 lies: flipped taps step backwards
    weights_start: int = 0

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.plain + self.spatial

    @property
    def borders(self) -> tuple[int, ...]:
        return tuple(axis.border for axis in self.spatial)

    @property
    def is_constant(self) -> bool:
        """Whether all padding is the pad value, at any size of the image."""
        return all(axis.border == CONSTANT for axis in self.spatial)

    @property
    def cols_low(self) -> int:
        """Where the tap lies that is first in memory."""
        return self.cols_start + sum((axis.kernel - 1) * min(0, axis.tap_step) for axis in self.spatial)

    @property
    def pixels(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def entries(self) -> int:
        """The number of elements in the columns."""
        return math.prod(axis.windows * axis.kernel for axis in self.axes)


class Im2colPlan(NamedTuple):
    loops: Plan
    pad: bytes  # the pad value, as an element
    alignment: int  # divides the addresses of both arrays


class Col2imPlan(NamedTuple):
    loops: Plan
    reduction: Reduction
    fill: bytes  # the fill value, as an element
    alignment: int


def plain_axes(plain: Iterable[Axis]) -> tuple[Axis, ...]:
    """Merges plain axes as dimensions, and puts them in a plan's order."""
    inward = sorted(plain, key=lambda axis: -abs(axis.pixel_step))
    dimensions = [LoopDim(a.size, (a.pixel_step, a.window_step, a.window_weight_step)) for a in inward]
    return tuple(plain_axis(size, *steps) for size, steps in coalesce(dimensions[::-1])[::-1])


def copy_plan(shape: Iterable[int], source: Iterable[int], target: Iterable[int], itemsize: int) -> Plan:
    """The im2col that copies an array from one set of strides to another."""
    return Plan(plain_axes(map(plain_axis, shape, source, target)), (), itemsize, itemsize)


def is_aligned(plan: Plan, alignment: int) -> bool:
    """Whether every element lies on a multiple of its size, if `alignment` divides both addresses."""
    image = [axis.pixel_step for axis in plan.axes if axis.size > 1]
    cols = [axis.window_step for axis in plan.axes if axis.windows > 1]
    cols += [axis.tap_step for axis in plan.axes if axis.kernel > 1]
    return (
        math.gcd(alignment, *image) % plan.pixel_bytes
        == math.gcd(alignment, plan.cols_start, *cols) % plan.cols_bytes
        == 0
    )


def merge_channels(plan: Plan) -> Plan:
    """Makes one axis of the last spatial axis and the channels, where both arrays interleave them."""
    if not plan.plain or not plan.spatial:
        return plan
    channels, axis = plan.plain[-1], plan.spatial[-1]
    count = channels.size
    steps = channels.pixel_step, channels.window_step, channels.window_weight_step
    interleaved = (axis.pixel_step, axis.tap_step, axis.tap_weight_step) == tuple(s * count for s in steps)
    if not interleaved or axis.dilation != 1 or axis.pads_with_pixels:
        return plan
    merged = Axis(
        axis.size * count, axis.kernel * count, axis.stride * count, 1, axis.before * count, axis.windows,
        steps[0], steps[1], axis.window_step, steps[2], border=axis.border,
    )  # fmt: skip
    return plan._replace(plain=plan.plain[:-1], spatial=(*plan.spatial[:-1], merged))


def widen_channels(plan: Plan, factor: int) -> Plan | None:
    """The plan whose elements are `factor` neighbouring channels, if both arrays keep those together."""
    sizes = plan.pixel_bytes, plan.cols_bytes
    axis = plan.plain[-1] if plan.plain else None
    if axis is None or (axis.pixel_step, axis.window_step) != sizes or axis.size % factor:
        return None
    pixel_bytes, cols_bytes, weight_step = (step * factor for step in (*sizes, axis.window_weight_step))
    return plan._replace(
        plain=plain_axes(
            [*plan.plain[:-1], plain_axis(axis.size // factor, pixel_bytes, cols_bytes, weight_step)]
        ),
        pixel_bytes=pixel_bytes,
        cols_bytes=cols_bytes,
    )


def widen_rows(plan: Plan, factor: int) -> Plan | None:
    """The plan whose elements are `factor` neighbours in a row, if no window or padding ever parts them."""
    plan, sizes = merge_channels(plan), (plan.pixel_bytes, plan.cols_bytes)
    axis = plan.spatial[-1] if plan.spatial else None
    if axis is None or axis.pads_with_pixels or axis.tap_weight_step:
        return None
    lengths = axis.size, axis.kernel, axis.stride, axis.before
    if (axis.pixel_step, axis.tap_step, axis.dilation) != (*sizes, 1) or math.gcd(*lengths) % factor:
        return None
    pixels, kernel, stride, before = (length // factor for length in lengths)
    pixel_bytes, cols_bytes = (size * factor for size in sizes)
    joined = Axis(
        pixels, kernel, stride, 1, before, axis.windows, pixel_bytes, cols_bytes, axis.window_step,
        border=axis.border,
    )  # fmt: skip
    return plan._replace(spatial=(*plan.spatial[:-1], joined), pixel_bytes=pixel_bytes, cols_bytes=cols_bytes)
