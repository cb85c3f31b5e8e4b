"""Overlap-add of large patches straight into an image, with weights that are normalised beforehand.

A thread owns rows of the image. It adds every patch that crosses a strip of them while that is in the cache,
and first zeroes the pixels that no earlier batch has reached, so the image is passed over once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import register_jitable

from numcol.core.indexmath import steps_within
from numcol.cpu.primitives.loops import fold
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import casts, tables
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I64, Value, compiled_only, constant, rename, splat, typed

_STRIP_BYTES = 16 << 10  # stays in the first-level cache


class _Header(NamedTuple):
    rows: int
    axes: int


class Axis(NamedTuple):
    """One axis of a batch. Window w puts its tap t on the pixel ``start + w * stride + t``."""

    first: int  # of the pixels that are added to
    pixels: int
    fresh: int  # the first pixel that no earlier window has reached
    start: int
    stride: int
    kernel: int
    windows: int
    pixel_step: int
    window_step: int
    tap_step: int
    shares: int  # the address of the normalised weights, an array (windows, kernel)


_read_header, _read_axis = tables.reader(_Header), tables.reader(Axis)
_FIRST_AXIS, _AXIS_WORDS = tables.words_in(_Header), tables.words_in(Axis)


@register_jitable
def _covering(axis: Axis, low: int, high: int) -> tuple[int, int]:
    """The windows that reach any of the pixels from low to high - 1."""
    return steps_within(axis.start, axis.stride, low - axis.kernel + 1, high, axis.windows)


@register_jitable
def _taps(axis: Axis, window: int, low: int, high: int) -> tuple[int, int, int]:
    """Of a window's taps on those pixels: the first, its pixel, and their count."""
    start = axis.start + window * axis.stride
    pixel = max(low, start)
    return pixel - start, pixel, max(min(high, start + axis.kernel) - pixel, 0)


def _each(builder: Any, count: Value, dtype: np.dtype, body: Any) -> None:
    """Calls `body(offset, type)` for whole cache lines, and then for single numbers."""
    size, at = builder.mul(count, I64(dtype.itemsize)), I64(0)
    for step in LINE, dtype.itemsize:
        kind = ir.VectorType(casts.number_type(dtype), step // dtype.itemsize)
        stop = builder.and_(size, I64(-step))
        fold(builder, at, stop, step, [], functools.partial(body, kind=kind))
        at = stop


def _saturating_sum(builder: Any, dtype: np.dtype, first: Value, second: Value) -> Value:
    """Rounded shares may add up to more than one, which must not make an infinity of finite numbers."""

    def pick(comparison: str, one: Value, other: Value) -> Value:
        return builder.select(builder.fcmp_ordered(comparison, one, other), one, other)

    larger, smaller = functools.partial(pick, ">"), functools.partial(pick, "<")
    largest = float(np.finfo(dtype).max)
    top, bottom = constant(first.type, largest), constant(first.type, -largest)
    top, bottom = larger(first, larger(second, top)), smaller(first, smaller(second, bottom))
    return larger(bottom, smaller(top, builder.fadd(first, second)))


def _emit_add(
    dtype: np.dtype, builder: Any, row: Value, patch: Value, shares: Value, factor: Value, count: Value,
    row_ahead: Value, patch_ahead: Value,
) -> None:  # fmt: skip
    def body(at: Value, kind: Any) -> list[Value]:
        if kind.count > 1:
            fetch_line(builder, builder.add(builder.add(row, row_ahead), at), level=2)
            fetch_line(builder, builder.add(builder.add(patch, patch_ahead), at), level=2)
        old, value, share = (emit_load(builder, builder.add(base, at), kind) for base in (row, patch, shares))
        share = builder.fmul(share, splat(builder, factor, kind.count))
        total = _saturating_sum(builder, dtype, old, builder.fmul(value, share))
        emit_store(builder, builder.add(row, at), total)
        return []

    _each(builder, count, dtype, body)


def _emit_clear(dtype: np.dtype, builder: Any, row: Value, count: Value) -> None:
    def body(at: Value, kind: Any) -> list[Value]:
        emit_store(builder, builder.add(row, at), kind(None))
        return []

    _each(builder, count, dtype, body)


@functools.cache
def _kernel(dtype: np.dtype) -> Compiled:
    number, itemsize, one, long = numba.from_dtype(dtype), dtype.itemsize, dtype.type(1), numba.int64
    add = compiled_only(
        typed(numba.none, long, long, long, number, long, long, long), functools.partial(_emit_add, dtype)
    )
    clear = on_words(functools.partial(_emit_clear, dtype))
    load = compiled_only(
        typed(number, long), lambda builder, at: emit_load(builder, at, casts.number_type(dtype))
    )

    def kernel(
        table: int, patches: int, image: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header = _read_header(table, 0)
        across, down = _read_axis(table, _FIRST_AXIS), _read_axis(table, _FIRST_AXIS + _AXIS_WORDS)
        left, right = across.first, across.first + across.pixels
        cleared, strip = min(across.fresh, right), max(_STRIP_BYTES // (across.pixels * itemsize), 1)
        row, stop = header.rows * thread // threads, header.rows * (thread + 1) // threads
        while row < stop:
            plane, top = row // down.pixels, down.first + row % down.pixels
            bottom = min(top + min(strip, stop - row), down.first + down.pixels)
            row += bottom - top

            target, overlaps, fresh, rest = image, 1, True, plane
            for index in range(2, header.axes):
                axis = _read_axis(table, _FIRST_AXIS + index * _AXIS_WORDS)
                pixel, rest = axis.first + rest % axis.pixels, rest // axis.pixels
                low, high = _covering(axis, pixel, pixel + 1)
                target, overlaps = target + pixel * axis.pixel_step, overlaps * (high - low)
                fresh &= pixel >= axis.fresh
            for pixel in range(max(top, down.fresh) if fresh else bottom, bottom):
                clear(target + pixel * down.pixel_step + cleared * itemsize, right - cleared)

            first, last = _covering(down, top, bottom)
            for overlap in range(overlaps * (last - first)):
                above, others = first + overlap % (last - first), overlap // (last - first)
                source, factor, rest = patches + above * down.window_step, one, plane
                for index in range(2, header.axes):
                    axis = _read_axis(table, _FIRST_AXIS + index * _AXIS_WORDS)
                    pixel, rest = axis.first + rest % axis.pixels, rest // axis.pixels
                    low, high = _covering(axis, pixel, pixel + 1)
                    window, others = low + others % (high - low), others // (high - low)
                    tap = pixel - axis.start - window * axis.stride
                    source += window * axis.window_step + tap * axis.tap_step
                    factor *= load(axis.shares + (window * axis.kernel + tap) * itemsize)
                row_tap, row_pixel, rows = _taps(down, above, top, bottom)
                source += row_tap * down.tap_step
                row_shares = down.shares + (above * down.kernel + row_tap) * itemsize
                for window in range(across.windows):
                    tap, pixel, count = _taps(across, window, left, right)
                    for step in range(rows):
                        add(
                            target + (row_pixel + step) * down.pixel_step + pixel * itemsize,
                            source + step * down.tap_step + window * across.window_step + tap * itemsize,
                            across.shares + (window * across.kernel + tap) * itemsize,
                            factor * load(row_shares + step * itemsize),
                            count, strip * down.pixel_step, strip * down.tap_step,
                        )  # fmt: skip

    return compile_function(rename(kernel, dtype.name), light=True)


class Blender:
    """For batches that have so many axes, and at most `most` elements."""

    def __init__(self, axes: int, dtype: np.dtype, most: int) -> None:
        self.table = np.empty(_FIRST_AXIS + axes * _AXIS_WORDS, np.int64)
        self.launch = threads.launcher(_kernel(dtype), self.table, 0, most, 2 * most * dtype.itemsize)

    def add(self, axes: Sequence[Axis], patches: int, image: int) -> None:
        """The axes are innermost first. Along the first, pixels and taps must be contiguous."""
        if axes[0].pixels and (rows := math.prod(axis.pixels for axis in axes[1:])):
            self.table[:] = *_Header(rows, len(axes)), *itertools.chain(*axes)
            self.launch(patches, image, 0, 0)
