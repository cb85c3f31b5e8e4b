"""What the GPU does before, between and after cuFFT's transforms. The host never waits to learn anything.

A step is a function of (index, thread, threads, ...). The index ends in a *part*: so many turns of the
threads over a block's points. Each thread returns a *summary* of what it saw, from which later steps tell
which blocks are accurate. `repair` computes the others directly.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import CONSTANT, EDGE, WRAP, border_period, mirror_image, round_up
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.jit import kahan, scalars
from numcol.jit.arguments import View, elements_at
from numcol.jit.arithmetic import OutputStage
from numcol.jit.primitives import inlined, rename
from numcol.jit.tables import Divisor, divide, divisor
from numcol.ops.conv.algorithm import product_adder
from numcol.ops.conv.overlap_save import block_error, reach_of
from numcol.ops.conv.plan import PassDim

Summary = tuple[float, float, float, float, float]
SQUARES, REAL, IMAGINARY, PEAK, KEPT = range(5)  # its fields: three sums, and two maxima
SUMS, FIELDS = 3, 5
AT_ONCE = 4  # points that a thread loads in a turn, so that their latencies overlap
_CLEAR_OFFSET = 8.0  # times the spread of its samples: any less may be noise, and add to the error
Step = Callable[..., Summary]


class Source(NamedTuple):
    """An axis of a block, as it lies in the image. Positions are moved on by whole periods.

    Every border is a clamp, a remainder and a mirror: `source_pixel`'s branches take NVVM many minutes.
    """

    place: Divisor  # its place value in the number of a point
    step: int
    start: int
    end: int  # the first position beyond every window
    last: int  # of the clamp
    period: Divisor
    mirror: int
    has_zeros: int


def source(place: Divisor, step: int, dim: PassDim, size: int, border: int) -> Source:
    end = reach_of(dim) - dim.before
    if border in (CONSTANT, EDGE):
        return Source(place, step, -dim.before, end, size - 1, divisor(size), 2 * size, border == CONSTANT)
    period = border_period(size, border)
    shift, mirror = (
        round_up(dim.before, period),
        2 * size if border == WRAP else period + mirror_image(0, border),
    )
    return Source(
        place, step, shift - dim.before, shift + end, shift + end - 1, divisor(period), mirror, False
    )


class Spacing(NamedTuple):
    """An axis of a block, with a window at every `stride` points. Or a tap, at every dilation."""

    place: Divisor
    stride: Divisor
    each: int  # of a block
    total: int


class Extent(NamedTuple):
    points: int  # of a block
    turns: int  # of a part


class Search(NamedTuple):
    """For the blocks to repair. Each *lane* looks at every so many."""

    lanes: int
    units: int
    axes: tuple[Spacing, ...]  # of their numbers: the batch, the blocks and the group
    origin: tuple[int, ...]
    points: int
    threads: int  # of a lane and a filter


@inlined()
def _turns(first: int, step: int, stop: int) -> int:
    return (stop - first + step - 1) // step


@inlined()
def _first_point(part: int, turn: int, thread: int, threads: int, extent: Extent) -> int:
    return (part * extent.turns + turn) * AT_ONCE * threads + thread


@inlined()
def _split(point: int, axes: Any) -> tuple[int, int]:
    """A point's coordinate along the first of the axes, and its number within the others."""
    if len(axes) == 1:
        return point, point
    return divide(point, axes[0].place)


@inlined()
def _pixel(image: Any, block: Any, point: int, axes: Any) -> tuple[Any, bool, bool]:
    """A point's pixel, whether it shows that and not constant padding, and whether any window has it."""
    if len(axes) == 0:
        return image, True, True
    axis, (own, rest) = axes[0], _split(point, axes)
    position = block[0] * axis.step + own + axis.start
    clamped = min(max(position, 0), axis.last)
    pixel = divide(clamped, axis.period)[1]
    value, inside, used = _pixel(image[min(pixel, axis.mirror - pixel)], block[1:], rest, axes[1:])
    return value, inside & ((clamped == position) | (axis.has_zeros == 0)), used & (position < axis.end)


@inlined()
def _window(block: Any, point: int, axes: Any) -> tuple[Any, bool]:
    """The window at a point, and whether there is one."""
    if len(axes) == 0:
        return (), True
    axis, (own, rest) = axes[0], _split(point, axes)
    within, remainder = divide(own, axis.stride)
    window, (others, kept) = block[0] * axis.each + within, _window(block[1:], rest, axes[1:])
    return (window,) + others, kept & (remainder == 0) & (within < axis.each) & (window < axis.total)  # noqa: RUF005


@inlined()
def _square(number: Any) -> float:
    return np.float64(number.real) * number.real + np.float64(number.imag) * number.imag


@inlined()
def _median(a: Any, b: Any, c: Any) -> Any:
    if (a.real <= b.real) == (b.real <= c.real):
        return b
    return a if (b.real <= a.real) == (a.real <= c.real) else c


def stage_weight(
    index: Any, thread: int, threads: int, weight: View, blocks: View, origin: Any, axes: Any, extent: Extent
) -> Summary:
    """A cross-correlation multiplies by the conjugate spectrum of the conjugate weight."""
    (kernel, part), squares, real, imaginary = index, 0.0, 0.0, 0.0
    for turn in rolled(extent.turns * AT_ONCE):
        point = _first_point(part, i32(0), thread, threads, extent) + turn * threads
        if point < extent.points:
            tap, is_tap = _window(origin, point, axes)
            blocks[kernel, point] = 0
            if is_tap:
                blocks[kernel, point] = value = weight[kernel, tap].conjugate()
                squares, real, imaginary = squares + _square(value), real + value.real, imaginary + value.imag
    return squares, real, imaginary, 0.0, 0.0


def scale_spectrum(
    index: Any,
    thread: int,
    threads: int,
    spectra: View,
    taps: View,
    scale: float,
    extent: Extent,
) -> Summary:
    """Its peak is the square of the weight's gain, and what it keeps that of the norm.

    The first bin becomes the taps' sum in float64: it multiplies the blocks' offsets, which may be huge.
    """
    (kernel, part), gain, squares = index, 0.0, 0.0
    for turn in rolled(extent.turns * AT_ONCE):
        point = _first_point(part, i32(0), thread, threads, extent) + turn * threads
        if point < extent.points:
            real, imaginary = np.float64(spectra[kernel, point].real), np.float64(spectra[kernel, point].imag)
            if point == 0:
                squares, real, imaginary = taps[kernel, SQUARES], taps[kernel, REAL], taps[kernel, IMAGINARY]
            gain = max(gain, real * real + imaginary * imaginary)
            spectra[kernel, point] = complex(real * scale, -imaginary * scale)
    return squares, 0.0, 0.0, gain, squares


@functools.cache
def image_stager(dtype: np.dtype) -> Step:
    zero, new_values = dtype.type(0), registers(numba.from_dtype(dtype), AT_ONCE)
    new_inside, new_used = (registers(numba.boolean, AT_ONCE) for _ in range(2))

    def stage_image(
        index: Any, thread: int, threads: int, image: View, blocks: View, offsets: View, samples: Any,
        axes: Any, extent: Extent,
    ) -> Summary:  # fmt: skip
        """A typical pixel is taken off the block as its *offset*, since the error grows with what is left."""
        (n, block, group, channel, part), squares = index, 0.0
        pixels, target = image[n, group, channel], blocks[n, block, group, channel]
        first, second = _pixel(pixels, block, samples[0], axes)[0], _pixel(pixels, block, samples[1], axes)[0]
        third = _pixel(pixels, block, samples[2], axes)[0]
        offset = _median(first, second, third)
        if _square(offset) < _CLEAR_OFFSET**2 * (_square(first - second) + _square(second - third)):
            offset = zero
        if (part == 0) & (thread == 0):
            offsets[n, block, group, channel] = offset
        values, inside, used = new_values(), new_inside(), new_used()
        for turn in rolled(extent.turns):
            start = _first_point(part, turn, thread, threads, extent)
            for at in unrolled(AT_ONCE):
                point = min(start + at * threads, extent.points - 1)
                values[at], inside[at], used[at] = _pixel(pixels, block, point, axes)
            for at in unrolled(AT_ONCE):
                if start + at * threads < extent.points:
                    value = (values[at] if inside[at] else zero) - offset if used[at] else zero
                    target[start + at * threads] = value
                    squares += _square(value)
        return squares, 0.0, 0.0, 0.0, 0.0

    return rename(stage_image, dtype.name)


@functools.cache
def multiplier(dtype: np.dtype) -> Step:
    """For spectra of this dtype."""
    new_totals, multiply_add = registers(numba.from_dtype(dtype), AT_ONCE), scalars.multiply_add(dtype)
    zero, kind = dtype.type(0), dtype.type

    def multiply(
        index: Any, thread: int, threads: int, spectra: View, weights: View, products: View, offsets: View,
        points: Any, channels: int, extent: Extent,
    ) -> Summary:  # fmt: skip
        """With one channel and one filter it works in place."""
        (n, block, group, filter, part), totals = index, new_totals()
        for turn in rolled(extent.turns):
            start = _first_point(part, turn, thread, threads, extent)
            for at in unrolled(AT_ONCE):
                totals[at] = zero
            for channel in rolled(channels):
                spectrum, weight = spectra[n, block, group, channel], weights[group, filter, channel]
                for at in unrolled(AT_ONCE):
                    point = start + at * threads
                    if point < extent.points:
                        totals[at] = multiply_add(spectrum[point], weight[point], totals[at])
                if start == 0:
                    totals[0] = multiply_add(
                        kind(offsets[n, block, group, channel] * points), weight[0], totals[0]
                    )
            for at in unrolled(AT_ONCE):
                if start + at * threads < extent.points:
                    products[n, block, group, filter, start + at * threads] = totals[at]
        return 0.0, 0.0, 0.0, 0.0, 0.0

    return rename(multiply, dtype.name)


@functools.cache
def finisher(stage: OutputStage) -> Step:
    new_values, activate = registers(numba.from_dtype(stage.accumulator), AT_ONCE), scalars.activator(stage)
    zero = dtypes.real_part(stage.accumulator).type(0)

    def finish(
        index: Any,
        thread: int,
        threads: int,
        sums: View,
        result: View,
        operands: Any,
        axes: Any,
        extent: Extent,
    ) -> Summary:
        """Its total only tells whether all sums are finite."""
        (n, block, group, filter, part), values = index, new_values()
        own, total, peak, largest = sums[n, block, group, filter], zero, zero, zero
        for turn in rolled(extent.turns):
            start = _first_point(part, turn, thread, threads, extent)
            for at in unrolled(AT_ONCE):
                values[at] = own[min(start + at * threads, extent.points - 1)]
            for at in unrolled(AT_ONCE):
                value, point = values[at], start + at * threads
                size, (window, kept) = max(abs(value.real), abs(value.imag)), _window(block, point, axes)
                total, peak = total + value.real + value.imag, max(peak, size)
                if kept & (point < extent.points):
                    output, largest = (n, group, filter, window), max(largest, size)
                    result[output] = activate(value, elements_at(operands, output))
        return 0.0, np.float64(total), 0.0, np.float64(peak), np.float64(largest)

    return rename(finish, stage)


def fold(index: Any, thread: int, threads: int, summaries: View, count: int) -> Summary:
    """Of one row of summaries."""
    squares = real = imaginary = peak = kept = 0.0
    for turn in rolled(_turns(thread, threads, count)):
        each = summaries[index, turn * threads + thread]
        squares, real, imaginary = squares + each[SQUARES], real + each[REAL], imaginary + each[IMAGINARY]
        peak, kept = max(peak, each[PEAK]), max(kept, each[KEPT])
    return squares, real, imaginary, peak, kept


def judge(
    index: Any, thread: int, threads: int, blocks: View, weight: View, errors: View, count: int,
    points: float, precision: Any,
) -> Summary:  # fmt: skip
    """Notes each block's error, and their peak. It keeps the largest sum that cannot be an error itself."""
    norm, gain, worst, largest = math.sqrt(weight[KEPT]), math.sqrt(weight[PEAK]), 0.0, 0.0
    for turn in rolled(_turns(thread, threads, count)):
        own = blocks[turn * threads + thread]
        error = block_error(math.sqrt(own[SQUARES] / points), own[PEAK], norm, gain, *precision)
        if not math.isfinite(error + own[REAL] + weight[SQUARES]):  # the maxima pass over NaN
            error = math.inf
        errors[turn * threads + thread], worst = error, max(worst, error)
        if own[KEPT] - error > largest:
            largest = own[KEPT] - error
    return 0.0, 0.0, 0.0, worst, largest


@functools.cache
def repairer(stage: OutputStage, wide: np.dtype) -> Step:
    """It sums in the `wide` dtype: the blocks that an FFT cannot do are those whose sums cancel."""
    (empty, *_, value_of), add_products = kahan.dot_product(wide), product_adder(wide, rolled)
    activate, narrow = scalars.activator(stage), stage.accumulator.type

    def repair(
        index: Any, thread: int, threads: int, errors: View, verdict: View, tolerance: float, search: Search,
        factors: Any, result: View, operands: Any, axes: Any,
    ) -> Summary:  # fmt: skip
        """All parts share each bad block of their lane, so that even a single one fills the GPU."""
        (lane, filter, part), (image, weight, taps, channels) = index, factors
        allowed, first = tolerance * verdict[KEPT], part * threads + thread
        units = i32(0) if verdict[PEAK] <= allowed else search.units
        for visit in rolled(_turns(lane, search.lanes, units)):
            unit = visit * search.lanes + lane
            place = _window(search.origin, unit, search.axes)[0]
            n, block, group = place[0], place[1:-1], place[-1]
            points = i32(0) if errors[unit] <= allowed else search.points
            for turn in rolled(_turns(first, search.threads, points)):
                window, kept = _window(block, turn * search.threads + first, axes)
                if kept:
                    own, output = weight[group, filter], (n, group, filter, window)
                    total = value_of(add_products(empty, window, image[n, group], own, taps, channels, True))
                    result[output] = activate(narrow(total), elements_at(operands, output))
        return 0.0, 0.0, 0.0, 0.0, 0.0

    return rename(repair, stage)
