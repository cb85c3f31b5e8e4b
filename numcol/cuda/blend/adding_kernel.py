"""A thread gathers the batch's windows over its pixels, and then reads and writes the canvas once."""

import functools
from typing import Any

from numcol.core.indexmath import ceil_div
from numcol.core.patch_dim import ended_before, served, start_of, started_before
from numcol.cuda.blend.adding import AXES, FIRST_SPAN, THREADS, Axis, Header, Shape
from numcol.cuda.primitives import dependent_launch, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import scalars
from numcol.jit.arithmetic import working
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import Table, reader, word, words_in
from numcol.ops.blend.adding import combiner
from numcol.ops.blend.plan import CHOSEN, FACTORS, FIRST_NUMBER, SLOT, SLOTS, Piece, Span, weight_dtype
from numcol.ops.program import IMAGE, RESULT, WEIGHT

_read_piece, _read_span = reader(Piece, Int32, FIRST_NUMBER), reader(Span, Int32, FIRST_SPAN)


@functools.cache
def _loader(dtype: Any) -> Any:
    """Its function gives the number at an address, or zero if that is not wanted."""
    new, decode = vectors.unit_registers(dtype.itemsize, 1), scalars.decoder(dtype, working(dtype))
    load = vectors.accesses(dtype.itemsize, 1).load

    @inlined(dtype)
    def number_at(address: int, wanted: bool) -> Any:
        unit = new()
        load(unit, 0, address, wanted)
        return decode(unit[0])

    return number_at


@functools.cache
def build(shape: Shape) -> Any:
    reduce, source, canvas, given, rows, channels, has_weights, normalises = shape
    number, real, absent, count = working(canvas), weight_dtype(reduce, canvas), AXES - given, rows * channels
    sums, nearest, copies = reduce == "sum", reduce == "nearest", reduce in ("copy", "nearest")
    first = FIRST_SPAN + given * words_in(Span)
    read_header, read_axis = reader(Header, Int32, first), reader(Axis, Int32, first + words_in(Header))
    tap_at, pixel_at, weight_at, slot_at = map(_loader, (source, canvas, real, SLOT))
    new_numbers, new_weights = vectors.number_registers(number, count), vectors.number_registers(real, rows)
    new_values, new_units = (
        vectors.number_registers(working(source), count),
        vectors.unit_registers(canvas.itemsize, count),
    )
    encode, store = vectors.encoder(number, canvas, count), vectors.accesses(canvas.itemsize, 1).store
    combine, one, half = combiner(reduce, number), real.type(1), real.type(0.5)
    multiply_add, kind = scalars.multiply_add(real), real.type

    @inlined(shape)
    def span_of(table: Table, axis: int) -> Span:
        return (
            _read_span(table, axis - absent)
            if axis >= absent
            else Span(i32(0), i32(1), i32(0), i32(0), i32(1))
        )

    @inlined(shape)
    def windows_over(axis: Axis, span: Span, low: int, high: int) -> tuple[int, int]:
        """The first and their count. To normalise, those outside the box are needed too."""
        start, stop = i32(ended_before(axis.dim, low)), i32(started_before(axis.dim, high))
        if not normalises:
            start, stop = max(start, span.window), min(stop, span.window + span.windows)
        return start, stop - start

    @inlined(shape)
    def factor_at(table: Table, axis: Axis, window: int, tap: int) -> int:
        return word(table, FACTORS) + (
            axis.factor.start + window * axis.factor.window_step + tap * axis.factor.tap_step
        )

    @inlined(shape)
    def gather(table: Table, pixel: Any, taps: int, left: int, totals: Any, shares: Any) -> tuple[int, int]:
        """`left` channels remain. Returns bits for the rows that a patch reaches, and that are fresh."""
        (n, z, y, x, end_y), header, piece = pixel, read_header(table), _read_piece(table)
        deep, down, across = read_axis(table, 1), read_axis(table, 2), read_axis(table, 3)
        images, planes, lines, columns = (
            span_of(table, 0),
            span_of(table, 1),
            span_of(table, 2),
            span_of(table, 3),
        )
        first_z, count_z = windows_over(deep, planes, z, z + 1)
        first_y, count_y = windows_over(down, lines, y, end_y)
        first_x, count_x = windows_over(across, columns, x, x + 1)
        # The first factor, that of N, scales all weights. Halved, their rounding cannot overflow a total.
        scale = half * (weight_at(word(table, FACTORS), sums) if has_weights or absent == 0 else one)
        weights, values, reached, fresh = new_weights(), new_values(), i32(0), i32(0)
        for turn_z in rolled(count_z):
            window_z = first_z + turn_z
            begin_z, new_z, stop_z = served(deep.dim, window_z, z, z + 1, nearest)
            tap_z, own_z = z - i32(start_of(deep.dim, window_z)), window_z - planes.window
            for turn_y in rolled(count_y if begin_z < stop_z else i32(0)):
                window_y = first_y + turn_y
                begin_y, new_y, stop_y = served(down.dim, window_y, y, end_y, nearest)
                tap_y, own_y = y - i32(start_of(down.dim, window_y)), window_y - lines.window
                mask = (i32(1) << i32(stop_y - y)) - (i32(1) << i32(begin_y - y))
                for turn_x in rolled(count_x):
                    window_x = first_x + turn_x
                    begin_x, new_x, stop_x = served(across.dim, window_x, x, x + 1, nearest)
                    tap_x, own_x = x - i32(start_of(across.dim, window_x)), window_x - columns.window
                    in_box = is_within(own_z, planes.windows) & is_within(own_y, lines.windows)
                    in_box &= is_within(own_x, columns.windows)
                    slot = (
                        ((n - images.window) * planes.windows + own_z) * lines.windows + own_y
                    ) * columns.windows + own_x
                    if piece.masked != 0:
                        slot = i32(slot_at(word(table, SLOTS) + 4 * i64(slot), in_box))
                    runs = in_box & (piece.first <= slot) & (slot < piece.stop) & (begin_x < stop_x)
                    patch = taps + (slot - piece.origin) * header.patch_step + tap_z * deep.tap_step
                    patch += tap_y * down.tap_step + tap_x * across.tap_step
                    if runs:
                        for row in unrolled(rows):
                            for channel in unrolled(channels):
                                at = patch + row * down.tap_step + channel * header.channels.patch_step
                                values[row * channels + channel] = tap_at(
                                    at, (mask >> row & 1 != 0) & (channel < left)
                                )
                    if sums and (runs or normalises):
                        factor = scale
                        if normalises:
                            at = (
                                window_z * deep.chosen_step
                                + window_y * down.chosen_step
                                + window_x * across.chosen_step
                            )
                            factor = scale if slot_at(word(table, CHOSEN) + at, True) == 0 else one - one
                        if has_weights:
                            at = word(table, WEIGHT) + tap_z * deep.weight_step + tap_x * across.weight_step
                            at, step = at + i64(tap_y) * down.weight_step, down.weight_step
                        else:
                            factor *= weight_at(factor_at(table, across, window_x, tap_x), True)
                            if absent < 2:
                                factor *= weight_at(factor_at(table, deep, window_z, tap_z), True)
                            at, step = factor_at(table, down, window_y, tap_y), down.factor.tap_step
                        for row in unrolled(rows):
                            weights[row] = factor * weight_at(at + row * step, mask >> row & 1 != 0)
                            shares[row] += weights[row]
                    if runs:
                        for row in unrolled(rows):
                            for channel in unrolled(channels):
                                own, value = row * channels + channel, values[row * channels + channel]
                                if sums:
                                    if weights[row] != 0:  # or a NaN would count
                                        totals[own] = multiply_add(weights[row], kind(value), totals[own])
                                elif mask >> row & 1 != 0:
                                    totals[own] = combine(
                                        totals[own] if reached >> row & 1 != 0 else value, value, one
                                    )
                        reached |= mask
                        if (new_z == z) & (new_x == x):
                            fresh |= mask & -(i32(1) << i32(new_y - y))
        return reached, fresh if header.overwrites != 0 else i32(0)

    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        header, down, across = read_header(table), read_axis(table, 2), read_axis(table, 3)
        images, planes, lines, columns = (
            span_of(table, 0),
            span_of(table, 1),
            span_of(table, 2),
            span_of(table, 3),
        )
        width, chunks = (
            columns.pixels * header.lanes.extent,
            i32(ceil_div(header.channels.extent, i32(channels))),
        )
        in_plane = width * i32(ceil_div(lines.pixels, i32(rows)))
        blocks, tile = i32(ceil_div(in_plane, i32(cuda.blockDim.x))), i32(cuda.blockIdx.x)
        while tile < blocks * chunks * planes.pixels * images.pixels * header.groups.extent:
            thread, rest = tile % blocks * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x), tile // blocks
            tile += i32(cuda.gridDim.x)
            if thread >= in_plane:
                continue
            channel, rest = rest % chunks * channels, rest // chunks
            z, rest = planes.low + rest % planes.pixels, rest // planes.pixels
            n, group = images.low + rest % images.pixels, rest // images.pixels
            y, rest = lines.low + thread // width * rows, thread % width
            x, lane = columns.low + rest // header.lanes.extent, rest % header.lanes.extent
            taps = word(table, IMAGE) + group * header.groups.patch_step + lane * header.lanes.patch_step
            totals, shares, left = new_numbers(), new_weights(), header.channels.extent - channel
            pixel = n, z, y, x, min(y + rows, lines.low + lines.pixels)
            reached, fresh = gather(
                table, pixel, taps + channel * header.channels.patch_step, left, totals, shares
            )

            target = word(table, RESULT) + group * header.groups.canvas_step + lane * header.lanes.canvas_step
            target += (n - images.corner) * read_axis(
                table, 0
            ).pixel_step + channel * header.channels.canvas_step
            target += (z - planes.corner) * read_axis(table, 1).pixel_step
            target += (y - lines.corner) * down.pixel_step + (x - columns.corner) * across.pixel_step
            olds, units, kept = new_numbers(), new_units(), reached - (reached & fresh)
            for row in unrolled(0 if copies else rows):
                for own in unrolled(channels):
                    at = target + row * down.pixel_step + own * header.channels.canvas_step
                    olds[row * channels + own] = pixel_at(at, (kept >> row & 1 != 0) & (own < left))
            for row in unrolled(0 if copies else rows):
                weight = one / shares[row] if normalises and shares[row] != 0 else one + one
                for own in unrolled(channels):
                    if sums or kept >> row & 1 != 0:
                        entry = row * channels + own
                        totals[entry] = combine(olds[entry], totals[entry], weight)
            encode(totals, units)
            for row in unrolled(rows):
                for own in unrolled(channels):
                    at = target + row * down.pixel_step + own * header.channels.canvas_step
                    store(units, row * channels + own, at, (reached >> row & 1 != 0) & (own < left))

    return jit(kernel, THREADS, blocks=5)
