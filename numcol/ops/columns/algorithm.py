"""im2col and col2im as plain loops. This is the code that the CPU and the GPU compile as their general path.

The image is `image[plain, y, x]`, and the columns are `cols[plain, window_y, tap_y, window_x, tap_x]`, where
`plain` stands for the batch and the channel. Each function loops along one axis, and calls itself for the
others: Numba turns that into nested loops, for any number of axes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, Lattice, lattice, next_place, next_showing, source_pixel, taps_at
from numcol.jit.arguments import View
from numcol.jit.primitives import inlined, rename
from numcol.jit.sums import pixel_sums
from numcol.jit.tables import element_words
from numcol.ops.algorithm import Array, LoopNest, in_threes
from numcol.ops.columns.plan import Col2imPlan, Im2colPlan, Plan, plain_axis
from numcol.ops.program import IMAGE, RESULT, WEIGHT

Ints = tuple[int, ...]
Index = tuple[Ints, Ints]  # along the plain axes, and along the spatial ones


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int  # the padding
    windows: int
    stop: int  # no tap reads this position, or a later one
    border: int  # the pad mode
    lattice: Lattice  # gcd(stride, dilation) and Bezout's coefficient, from Euclid's algorithm


Axes = tuple[Axis, ...]


@inlined()
def copy_taps(window: Ints, image: View, cols: View, axes: Axes, pad: Any, inside: bool) -> None:
    """im2col: each tap of a window gets the pixel under it, or the pad value."""
    if len(axes) == 0:
        cols[()] = image[()] if inside else pad
        return
    axis = axes[0]
    for tap in range(axis.kernel):
        position = window[0] * axis.stride + tap * axis.dilation - axis.before
        pixel = source_pixel(position, axis.size, axis.border)  # -1 in constant padding
        pixels, entries = image[pixel, ...], cols[window[0], tap, ...]
        copy_taps(window[1:], pixels, entries, axes[1:], pad, inside and pixel >= 0)


def im2col_window(index: Index, image: View, cols: View, axes: Axes, pad: Any) -> None:
    plain, window = index
    copy_taps(window, image[plain], cols[plain], axes, pad, True)


@register_jitable(forceinline=False)  # a copy for each axis would triple the time to compile
def taps_reading(pixel: int, start: int, axis: Axis) -> tuple[int, int, int, int]:
    """Finds the first position from `start` on where taps read a pixel. That is the pixel's own, or one in
    padding that mirrors or repeats it. Returns the position, the first tap and its window, and the count."""
    while True:
        position = next_showing(pixel, start, axis.stop, axis.size, axis.border)
        if position >= axis.stop:
            return position, 0, 0, 0
        # Solve  window * stride + tap * dilation = place.  There are solutions only if gcd(stride, dilation)
        # divides the place. Bezout's identity then gives the first, and the others follow at equal steps.
        place = position + axis.before
        tap, window, count = taps_at(place, axis.lattice, axis.kernel, 0, axis.windows)
        if count > 0 or axis.border == CONSTANT:
            return position, tap, window, count
        # Leap over the padding that no tap reads: with a long stride, that is nearly all of it.
        start = next_place(place + 1, axis.windows, axis.kernel, axis.stride, axis.dilation) - axis.before


@functools.cache
def col2im_pixel(reduction: Reduction) -> Callable[..., None]:
    """col2im gathers: each pixel sums the taps that read it, so no two threads write the same memory."""
    start, add, store = pixel_sums(reduction)

    @inlined(reduction)
    def add_taps(total: Any, pixel: Ints, cols: View, weights: View, axes: Axes) -> tuple[Any, bool]:
        """Also tells whether any tap reads the pixel."""
        if len(axes) == 0:
            return add(total, cols, weights), True
        axis, is_read = axes[0], False
        position, tap, window, count = taps_reading(pixel[0], -axis.before, axis)
        while count > 0:
            for _ in range(count):
                entries, factors = cols[window, tap, ...], weights[window, tap, ...]
                total, is_read = add_taps(total, pixel[1:], entries, factors, axes[1:])
                if not is_read:  # along another axis, it lies between the windows
                    return total, False
                tap, window = tap + axis.lattice.period, window - axis.lattice.retreat
            position, tap, window, count = taps_reading(pixel[0], position + 1, axis)
        return total, is_read

    def gather(index: Index, cols: View, weights: View, image: View, axes: Axes, fill: int) -> None:
        plain, pixel = index
        total, _ = add_taps(start(), pixel, cols[plain], weights[plain], axes)
        store(total, image[plain, pixel, ...], fill)

    return rename(gather, reduction)


# What remains tells the backends what to run these loops on.

BITS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}  # a copy needs no dtype
_STEPS_TO_FIND_A_TAP = 4


def im2col(plan: Im2colPlan) -> list[LoopNest]:
    # Threads share out the windows. Taps and windows enter the formula alike, so the more numerous play them.
    spatial = [axis.transposed() if axis.kernel > axis.windows else axis for axis in plan.loops.spatial]
    loops, bits = _filled(plan.loops, spatial), np.dtype(BITS[plan.loops.pixel_bytes])
    image, cols = _image(IMAGE, loops, bits), _cols(RESULT, loops, bits)
    windows = tuple(axis.windows for axis in loops.plain), tuple(axis.windows for axis in loops.spatial)
    arguments = image, cols, _axes(loops), np.frombuffer(plan.pad, bits)[0]
    return [LoopNest(im2col_window, windows, arguments, loops.entries, image.strides)]


def col2im(plan: Col2imPlan) -> list[LoopNest]:
    outermost_first = sorted(plan.loops.spatial, key=lambda axis: abs(axis.pixel_step))[::-1]
    loops, reduction = _filled(plan.loops, outermost_first), plan.reduction
    image, cols = _image(RESULT, loops, reduction.result), _cols(IMAGE, loops, reduction.source)
    strides = [axis.window_weight_step for axis in loops.plain]
    strides += [step for axis in loops.spatial for step in (axis.window_weight_step, axis.tap_weight_step)]
    weights = Array(WEIGHT, cols.shape, strides, reduction.accumulator, loops.weights_start)
    pixels = tuple(axis.size for axis in loops.plain), tuple(axis.size for axis in loops.spatial)
    arguments = cols, weights, image, _axes(loops), element_words(plan.fill).low
    steps = _STEPS_TO_FIND_A_TAP * (loops.entries + loops.pixels)
    return [LoopNest(col2im_pixel(reduction), pixels, arguments, steps, image.strides)]


def _filled(plan: Plan, spatial: list[Any]) -> Plan:
    unit = plain_axis(1, 0, 0)
    return plan._replace(plain=in_threes(plan.plain, unit), spatial=in_threes(spatial, unit))


def window_axis(axis: Any) -> Axis:
    """Of an axis of a plan."""
    steps = lattice(axis.stride, axis.dilation)
    return Axis._make((*axis[:6], axis.reach - axis.before, axis.border, steps))


def _axes(plan: Plan) -> Axes:
    return tuple(map(window_axis, plan.spatial))


def _image(slot: int, plan: Plan, dtype: np.dtype) -> Array:
    return Array(slot, [axis.size for axis in plan.axes], [axis.pixel_step for axis in plan.axes], dtype)


def _cols(slot: int, plan: Plan, dtype: np.dtype) -> Array:
    dims = [(axis.windows, axis.window_step) for axis in plan.plain]
    for axis in plan.spatial:
        dims += (axis.windows, axis.window_step), (axis.kernel, axis.tap_step)
    shape, strides = zip(*dims, strict=True)
    return Array(slot, shape, strides, dtype, plan.cols_start)
