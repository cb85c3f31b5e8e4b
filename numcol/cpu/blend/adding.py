"""Adds patches to a canvas whose rows are contiguous, as theirs are.

A thread owns tiles of the canvas, and adds every patch that crosses one while that is in the nearest cache.
"""

import array
import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.patch_dim import (
    PatchDim,
    ended_before,
    served,
    start_of,
    started_before,
)
from numcol.core.tiles import Unsuitable
from numcol.cpu.blend import rows
from numcol.cpu.primitives.loops import first_match, repeat
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import casts, tables
from numcol.jit.arithmetic import working
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I32, Value, compiled_only, rename, splat, typed
from numcol.jit.tables import word
from numcol.ops.blend.plan import (
    FACTORS,
    FIRST_NUMBER,
    PLAIN,
    SLOTS,
    BlendPlan,
    Factor,
    Piece,
    Span,
    has_rows,
    row_parts,
    weight_dtype,
)
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Addresses, Program

_TILE_BYTES, _TILE_ROW_BYTES = 16 << 10, 8 << 10
_AHEAD_BYTES = 2 << 10  # of rows that are prefetched: the hardware does not see from one row to the next
_LEAST_TILES = 64  # if there are that many rows, so that threads get even shares


class _Plain(NamedTuple):
    """An axis of channels that are not parts of a row."""

    extent: int
    patch_step: int
    canvas_step: int


class _Header(NamedTuple):
    axes: int  # the last axis comes first, and N last
    parts: int  # elements in a pixel of a row
    patch_step: int
    has_weights: int
    overwrites: int
    groups: _Plain
    channels: _Plain


class _Axis(NamedTuple):
    dim: PatchDim
    factor: Factor
    pixel_step: int
    tap_step: int
    weight_step: int


_read_header, _read_axis = tables.reader(_Header), tables.reader(_Axis, first=tables.words_in(_Header))
_read_piece, _read_span = tables.reader(Piece), tables.reader(Span)
_FIRST_SPAN, _SPAN_WORDS = FIRST_NUMBER + tables.words_in(Piece), tables.words_in(Span)
_load_slot = compiled_only(typed(numba.int32, numba.int64), lambda builder, at: emit_load(builder, at, I32))


@register_jitable
def _span(call: int, axes: int, index: int) -> Span:
    return _read_span(call, _FIRST_SPAN + (axes - 1 - index) * _SPAN_WORDS)


@register_jitable
def _crossing(dim: PatchDim, span: Span, low: int, high: int) -> tuple[int, int]:
    """The box's windows that reach any of the pixels from low to high - 1."""
    first = max(ended_before(dim, low), span.window)
    return first, max(min(started_before(dim, high), span.window + span.windows), first)


def _emit_block(
    reduce: str, source: np.dtype, dtype: np.dtype, builder: Any, fresh: Value, height: Value, width: Value,
    factor: Value, *addresses_and_steps: Value,
) -> None:  # fmt: skip
    """Some rows of one patch. The addresses are of the canvas, the patch, the weights and a row's factor."""
    starts, steps, ahead = addresses_and_steps[:4], addresses_and_steps[4:8], addresses_and_steps[8]
    number, sums = working(dtype), reduce == "sum"

    def loops(is_fresh: bool) -> None:
        with repeat(builder, height, starts, steps) as (row, patch, weights, own):
            scale = builder.fmul(factor, emit_load(builder, own, factor.type)) if sums else None

            def body(index: Value, lanes: int) -> None:
                target, taps = (
                    rows.element(builder, row, index, dtype),
                    rows.element(builder, patch, index, source),
                )
                if lanes * dtype.itemsize == LINE:
                    for at, step in (target, steps[0]), (taps, steps[1]):
                        fetch_line(builder, builder.add(at, builder.mul(ahead, step)), level=2)
                value = rows.numbers(builder, taps, source, lanes)
                if sums:
                    share = rows.numbers(builder, rows.element(builder, weights, index, dtype), dtype, lanes)
                    share = builder.fmul(share, splat(builder, scale, lanes))
                    value = casts.weighted(
                        builder, casts.convert(builder, value, working(source), dtype), share
                    )
                if not is_fresh:
                    old = rows.numbers(builder, target, dtype, lanes)
                    new = casts.combine(builder, old, value, Reduction(number, number, reduce, False, False))
                    value = rows.saturated(builder, new, dtype, old, value) if sums else new
                emit_store(builder, target, casts.encode(builder, value, number, None, dtype))

            rows.along(builder, width, max(number.itemsize, source.itemsize), body)

    with first_match(builder) as case:
        for empty in height, width:
            with case((empty, "<=", 0)):
                pass
        if reduce in ("sum", "min", "max"):
            with case((fresh, "==", 0)):
                loops(False)
        with case():
            loops(True)


@functools.cache
def _kernel(reduce: str, source: np.dtype, dtype: np.dtype) -> Compiled:
    real, nearest, long = weight_dtype(reduce, dtype), reduce == "nearest", numba.int64
    number, one, size = numba.from_dtype(real), real.type(1), dtype.itemsize
    block = compiled_only(
        typed(numba.none, long, long, long, number, *[long] * 9),
        functools.partial(_emit_block, reduce, source, dtype),
    )
    load = compiled_only(
        typed(number, long), lambda builder, at: emit_load(builder, at, casts.number_type(real))
    )

    def kernel(table: int, call: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
        header, piece = _read_header(table, 0), _read_piece(call, FIRST_NUMBER)
        across, down, parts = _read_axis(table, 0), _read_axis(table, 1), header.parts
        columns, lines = _span(call, header.axes, 0), _span(call, header.axes, 1)
        planes = header.groups.extent * header.channels.extent
        for index in range(2, header.axes):
            planes *= _span(call, header.axes, index).pixels
        abreast = ceil_div(columns.pixels * parts * size, _TILE_ROW_BYTES)
        width = ceil_div(columns.pixels, abreast)
        height = min(_TILE_BYTES // (width * parts * size), planes * abreast * lines.pixels // _LEAST_TILES)
        strips = ceil_div(lines.pixels, max(height, 1))
        height, tiles = ceil_div(lines.pixels, strips), planes * strips * abreast
        ahead = ceil_div(_AHEAD_BYTES, width * parts * size)

        # Channels come first, as in a patch, so a thread gets the part that a model's own thread has written.
        for tile in range(tiles * thread // threads, tiles * (thread + 1) // threads):
            rest, left = divmod(tile, abreast)
            rest, top = divmod(rest, strips)
            rest, plane = divmod(rest, planes // (header.groups.extent * header.channels.extent))
            group, channel = divmod(rest, header.channels.extent)
            left, top = columns.low + left * width, lines.low + top * height
            right = min(left + width, columns.low + columns.pixels)
            bottom = min(top + height, lines.low + lines.pixels)
            canvas = (
                word(call, RESULT) + group * header.groups.canvas_step + channel * header.channels.canvas_step
            )
            patches = (
                word(call, IMAGE) + group * header.groups.patch_step + channel * header.channels.patch_step
            )

            overlaps, rest = 1, plane
            for index in range(2, header.axes):
                axis, span = _read_axis(table, index), _span(call, header.axes, index)
                pixel, rest = span.low + rest % span.pixels, rest // span.pixels
                low, high = _crossing(axis.dim, span, pixel, pixel + 1)
                canvas, overlaps = canvas + (pixel - span.corner) * axis.pixel_step, overlaps * (high - low)
            first_row, stop_row = _crossing(down.dim, lines, top, bottom)
            first, stop = _crossing(across.dim, columns, left, right)

            for overlap in range(overlaps):
                # One window along each of the outer axes.
                taps, weights, factor, rest, others = patches, word(call, WEIGHT), one, plane, overlap
                slots, place, fresh, serves = 0, lines.windows * columns.windows, header.overwrites != 0, True
                for index in range(2, header.axes):
                    axis, span = _read_axis(table, index), _span(call, header.axes, index)
                    pixel, rest = span.low + rest % span.pixels, rest // span.pixels
                    low, high = _crossing(axis.dim, span, pixel, pixel + 1)
                    window, others = low + others % (high - low), others // (high - low)
                    begin, unreached, end = served(axis.dim, window, pixel, pixel + 1, nearest)
                    serves, fresh = serves and begin < end, fresh and unreached == pixel
                    tap = pixel - start_of(axis.dim, window)
                    taps, weights = taps + tap * axis.tap_step, weights + tap * axis.weight_step
                    slots, place = slots + (window - span.window) * place, place * span.windows
                    own = axis.factor.start + window * axis.factor.window_step + tap * axis.factor.tap_step
                    factor *= load(word(call, FACTORS) + own)

                for row in range(first_row, stop_row if serves else first_row):
                    y, fresh_y, end_y = served(down.dim, row, top, bottom, nearest)
                    tap_y, row_slots = (
                        y - start_of(down.dim, row),
                        slots + (row - lines.window) * columns.windows,
                    )
                    factors = word(call, FACTORS) + down.factor.start + row * down.factor.window_step
                    for column in range(first, stop):
                        slot = row_slots + column - columns.window
                        slot = _load_slot(word(call, SLOTS) + 4 * slot) if piece.masked else slot
                        if not piece.first <= slot < piece.stop:
                            continue
                        x, fresh_x, end_x = served(across.dim, column, left, right, nearest)
                        tap_x = x - start_of(across.dim, column)
                        target = canvas + (y - lines.corner) * down.pixel_step
                        target += (x - columns.corner) * across.pixel_step
                        patch = taps + (slot - piece.origin) * header.patch_step
                        patch += tap_y * down.tap_step + tap_x * across.tap_step
                        shares = weights + tap_y * down.weight_step + tap_x * across.weight_step
                        if not header.has_weights:
                            shares = word(call, FACTORS) + across.factor.start
                            shares += column * across.factor.window_step + tap_x * across.factor.tap_step
                        # The rows that an earlier window reaches; then of the others, two parts likewise.
                        for third in range(3 if fresh else 1):
                            skipped = fresh_y - y if third else 0
                            shift = fresh_x - x if third == 2 else 0
                            block(
                                third // 2,
                                fresh_y - y if fresh and not third else end_y - y - skipped,
                                (fresh_x - x if third == 1 else end_x - x - shift) * parts,
                                factor,
                                target + skipped * down.pixel_step + shift * across.pixel_step,
                                patch + skipped * down.tap_step + shift * across.tap_step,
                                shares + skipped * down.weight_step + shift * parts * size,
                                factors + (tap_y + skipped) * down.factor.tap_step,
                                down.pixel_step, down.tap_step, down.weight_step, down.factor.tap_step,
                                ahead,
                            )  # fmt: skip

    return compile_function(rename(kernel, reduce, source.name, dtype.name), light=True)


def blend(plan: BlendPlan) -> Program:
    patches, canvas, dims = plan.patches, plan.canvas, plan.dims
    parts, size = row_parts(canvas), canvas.dtype.itemsize
    along_row = plan.weights[-1] if plan.weights else plan.factors[-1].tap_step
    if (
        not has_rows(patches, parts)
        or plan.normalises
        or any(dim.dilation > 1 for dim in dims)
        or (plan.reduce == "nearest" and plan.has_chosen)
        or (plan.reduce == "sum" and along_row != parts * size and dims[-1].kernel > 1)
    ):
        raise Unsuitable
    groups, channels = (_Plain(canvas.shape[at], patches.strides[at], canvas.strides[at]) for at in (0, 1))
    channels = channels._replace(extent=1) if parts > canvas.shape[2] else channels
    header = _Header(
        len(dims), parts, patches.strides[PLAIN], bool(plan.weights), plan.overwrites, groups, channels
    )
    steps = (
        canvas.strides[PLAIN:],
        (0, *patches.strides[PLAIN + 1 :]),
        (0, *(plan.weights or [0] * (len(dims) - 1))),
    )
    axes = list(map(_Axis, dims, plan.factors, *steps))[::-1]
    table, entries = np.array(list(tables.flatten((header, axes))), np.int64), math.prod(patches.shape)
    kernel = _kernel(plan.reduce, patches.dtype, canvas.dtype)
    launch = threads.launcher(kernel, table, 0, entries, entries * (patches.dtype.itemsize + size))

    def run(addresses: Addresses, stream: int) -> None:
        call = array.array("q", addresses)
        launch(call.buffer_info()[0], 0, 0, stream)

    return Program(run)
