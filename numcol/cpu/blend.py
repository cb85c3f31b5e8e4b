"""Adds large patches straight into an image, each pixel weighted by its share, which is known beforehand.

A thread owns rows of the image. It takes every patch that crosses a row while that is in the cache, and
clears what no earlier call has reached, so the image is passed over once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import register_jitable

from numcol import host
from numcol.cpu import threads
from numcol.cpu.compiler import Compiled, compile_function
from numcol.cpu.loops import fold
from numcol.indexmath import steps_within
from numcol.jit import casts, tables
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, compiled_only, rename, splat, typed
from numcol.plan import Kernel


class Axis(NamedTuple):
    """Window w puts its tap t on the pixel ``start + w * stride + t``."""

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
    shares: int  # the address of an array (windows, kernel)


_read_axis, _AXIS_WORDS = tables.reader(Axis), tables.words_in(Axis)


@register_jitable
def _covering(axis: Axis, pixel: int) -> tuple[int, int]:
    return steps_within(axis.start, axis.stride, pixel - axis.kernel + 1, pixel + 1, axis.windows)


def _each(builder: Any, count: Value, dtype: np.dtype, body: Any) -> None:
    """Calls `body(offset, type)` for whole vectors, and then for single numbers."""
    size, at = builder.mul(count, I64(dtype.itemsize)), I64(0)
    for step in 2 * host.VECTOR_BYTES, dtype.itemsize:
        kind, stop = (
            ir.VectorType(casts.number_type(dtype), step // dtype.itemsize),
            builder.and_(size, I64(-step)),
        )
        fold(builder, at, stop, step, [], functools.partial(body, kind=kind))
        at = stop


@functools.cache
def _kernel(dtype: np.dtype) -> Compiled:
    number, itemsize, one, long = numba.from_dtype(dtype), dtype.itemsize, dtype.type(1), numba.int64

    def emit_add(builder: Any, row: Value, patch: Value, shares: Value, factor: Value, count: Value) -> None:
        def body(at: Value, kind: Any) -> list[Value]:
            old, value, share = (
                emit_load(builder, builder.add(base, at), kind) for base in (row, patch, shares)
            )
            share = builder.fmul(share, splat(builder, factor, kind.count))
            emit_store(builder, builder.add(row, at), builder.fadd(old, builder.fmul(value, share)))
            return []

        _each(builder, count, dtype, body)

    def emit_clear(builder: Any, row: Value, count: Value) -> None:
        def body(at: Value, kind: Any) -> list[Value]:
            emit_store(builder, builder.add(row, at), kind(None))
            return []

        _each(builder, count, dtype, body)

    add = compiled_only(typed(numba.none, long, long, long, number, long), emit_add)
    clear = compiled_only(typed(numba.none, long, long), emit_clear)
    load = compiled_only(
        typed(number, long), lambda builder, at: emit_load(builder, at, casts.number_type(dtype))
    )

    def kernel(
        table: int, patches: int, image: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        rows, axes, last = tables.word(table, 0), tables.word(table, 1), _read_axis(table, 2)
        end = last.first + last.pixels
        for row in range(rows * thread // threads, rows * (thread + 1) // threads):
            target, crossings, fresh, rest = image, 1, True, row
            for index in range(1, axes):
                axis = _read_axis(table, 2 + index * _AXIS_WORDS)
                pixel, rest = axis.first + rest % axis.pixels, rest // axis.pixels
                low, high = _covering(axis, pixel)
                target, crossings = target + pixel * axis.pixel_step, crossings * (high - low)
                fresh &= pixel >= axis.fresh
            if fresh and last.fresh < end:
                clear(target + last.fresh * itemsize, end - last.fresh)
            for crossing in range(crossings):
                source, factor, rest, others = patches, one, row, crossing
                for index in range(1, axes):
                    axis = _read_axis(table, 2 + index * _AXIS_WORDS)
                    pixel, rest = axis.first + rest % axis.pixels, rest // axis.pixels
                    low, high = _covering(axis, pixel)
                    window, others = low + others % (high - low), others // (high - low)
                    tap = pixel - axis.start - window * axis.stride
                    source += window * axis.window_step + tap * axis.tap_step
                    factor *= load(axis.shares + (window * axis.kernel + tap) * itemsize)
                for window in range(last.windows):
                    at = last.start + window * last.stride
                    skipped, stop = max(last.first - at, 0), min(end - at, last.kernel)
                    patch, shares = (
                        source + window * last.window_step,
                        last.shares + window * last.kernel * itemsize,
                    )
                    ahead = skipped * itemsize
                    add(
                        target + at * itemsize + ahead,
                        patch + ahead,
                        shares + ahead,
                        factor,
                        max(stop - skipped, 0),
                    )

    return compile_function(rename(kernel, dtype.name), light=True)


def blender(axes: Sequence[Axis], dtype: np.dtype) -> Kernel:
    """Innermost first. Along the first, pixels and taps lie side by side."""
    rows, entries = (
        math.prod(axis.pixels for axis in axes[1:]),
        math.prod(axis.windows * axis.kernel for axis in axes),
    )
    table = np.array([rows, len(axes), *tables.flatten(axes)], np.int64)
    return threads.launcher(_kernel(dtype), table, 0, rows, 2 * entries * dtype.itemsize)
