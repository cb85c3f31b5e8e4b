"""The depthwise kernel: a *block* of windows in a row keeps its sums in registers, for a vector of groups.

For each row of taps it loads the weights, and then each pixel once, for all the windows that hold it. A block
goes through all its groups before the next one starts, so channels-last memory is read in order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, steps_within
from numcol.cpu.conv.common import configs, epilogue, geometry, igemm, prefetch, vectors
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.schedule import Commands, Strided, even_extent, loop_words, turns, zeros
from numcol.cpu.conv.direct import indirection
from numcol.cpu.primitives.loops import changed_if, first_match, fold, following, repeat
from numcol.cpu.primitives.words import Word
from numcol.jit import host
from numcol.jit.memory import emit_load, fetch_line
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.conv.plan import ConvPlan, PassDim, bytes_in

BLOCK = 8  # windows: so many sums hide the latency of two FMA units
MOST_TAPS = vectors.REGISTERS - BLOCK - 1  # in registers at a time
_MOST_PLACES = 48  # of a block: each has a bit in a word
ROW_WORDS = 4  # its rows of taps, their table's offset, and its offsets in the pixels and the sums
_SHARERS = host.LINE // host.VECTOR_BYTES  # the vectors of a line


class WindowShape(NamedTuple):
    dtype: np.dtype
    width: int  # the taps along a row
    advance: int  # the stride, in dilations

    @property
    def places(self) -> int:
        return (BLOCK - 1) * self.advance + self.width

    @property
    def kind(self) -> Any:
        return vectors.number_type(self.dtype, vectors.lanes_of(self.dtype))

    @property
    def tap_groups(self) -> list[range]:
        count = even_extent(self.width, MOST_TAPS)
        return [range(self.width)[first : first + count] for first in range(0, self.width, count)]


class Row(NamedTuple):
    """What all the rows of a tile share. *Places* are the pixels along a row, a dilation apart."""

    windows: int
    first_place: int  # those before it are constant padding
    place_stop: int  # and so are those from here on
    pixel_step: int
    weight_step: int
    sums_step: int


class _Record(NamedTuple):
    first_row: Any
    rows: Any
    row: Any
    bounds: Any
    non_temporal: Any
    repeats: Any  # of each block
    repeat_steps: Any  # in the pixels, the weights, the sums and the bias


class Block(NamedTuple):
    """A block of windows in one vector of groups, as a kernel sees it."""

    row: Any
    terms: tuple[Value, Value]  # the ends of the table of its rows of taps
    starts: list[Value]  # in the pixels, the weights, the sums and the bias
    ahead: Value  # from a place to what it prefetches
    inside: Value  # a bit for each place that is not padding; None for a whole block without padding
    windows: Value  # that the row has left
    bounds: epilogue.Bounds
    non_temporal: Value


def window_shape(dtype: np.dtype, dims: Sequence[PassDim]) -> WindowShape | None:
    """None where the windows of a row leave gaps, or a sum is long."""
    last, taps = dims[-1], math.prod(dim.kernel for dim in dims)
    advance, uneven = divmod(last.stride, last.dilation)
    found = WindowShape(dtype, last.kernel, advance)
    shares = not uneven and advance < last.kernel if last.kernel > 1 else last.stride == last.dilation == 1
    if len(dims) < 2 or not shares or dtypes.is_complex(dtype):
        return None
    return found if found.places <= _MOST_PLACES and taps <= igemm.KAHAN_TERMS else None


def over_places(
    builder: Any, window: WindowShape, block: Block, pixel: Value, taps: range, sums: list[Value],
    add: Callable[[Value, dict[int, int], list[Value]], list[Value]],
) -> list[Value]:  # fmt: skip
    """`sums = add(value, uses, sums)` for each pixel of one row that these taps meet. `uses` has the tap of
    each window that holds it."""

    def add_place(address: Value, place: int, before: list[Value]) -> list[Value]:
        uses = {index: tap for index in range(BLOCK) if (tap := place - index * window.advance) in taps}
        return add(emit_load(builder, address, window.kind), uses, before)

    address = builder.add(pixel, builder.mul(block.row.pixel_step, I64(taps.start)))
    for place in range(taps.start, (BLOCK - 1) * window.advance + taps.stop):
        if not taps.start and place % _SHARERS == 0:
            fetch_line(builder, builder.add(address, block.ahead))
        added = functools.partial(add_place, address, place, sums)
        if block.inside is None:
            sums = added()
        else:
            bit = builder.and_(block.inside, I64(1 << place))
            sums = changed_if(builder, builder.icmp_unsigned("!=", bit, I64(0)), sums, added)
        address = following(builder, address, block.row.pixel_step)
    return sums


def over_blocks(
    builder: Any, address: Value, cursors: Value, window: WindowShape, emit: Callable[..., None]
) -> None:
    """A kernel's loops, round `emit(builder, window, block)`."""
    words = words_at(builder, address, len(Row._fields) + 12)
    bounds = epilogue.Bounds(*words[-10:-6])
    record = _Record._make([*words[:2], Row(*words[2:-10]), bounds, *words[-6:-4], words[-4:]])
    (pixels, weights, sums, bias, table), row = words_at(builder, cursors, 5), record.row

    def each_vector(
        terms: tuple[Value, Value], firsts: Sequence[Value], inside: Value, windows: Value
    ) -> None:
        with repeat(builder, record.repeats, firsts, record.repeat_steps) as starts:
            for _ in range(window.advance):
                prefetch.make_request(builder, cursors)
            # The vectors of one line take turns at prefetching each place's next line.
            turn = Word(builder, starts[0]) // host.VECTOR_BYTES % _SHARERS
            ahead = (turn * Word(builder, row.pixel_step) + host.LINE).value
            emit(builder, window, Block(row, terms, starts, ahead, inside, windows, *record[3:5]))

    blocks, back = (Word(builder, row.windows) + BLOCK - 1) // BLOCK, I64(-BLOCK * window.advance)
    by_pixels = builder.mul(row.pixel_step, I64(BLOCK * window.advance))
    steps = by_pixels, builder.mul(row.sums_step, I64(BLOCK)), I64(-BLOCK), back, back
    first_row = builder.add(table, record.first_row)
    with repeat(builder, record.rows, [first_row], [I64(8 * ROW_WORDS)]) as (entry,):
        height, first_term, pixel_offset, sums_offset = words_at(builder, entry, ROW_WORDS)
        first_term = builder.add(table, first_term)
        terms = first_term, builder.add(first_term, builder.mul(height, I64(16)))
        starts = builder.add(pixels, pixel_offset), builder.add(sums, sums_offset), *row[:3]
        with repeat(builder, blocks.value, starts, steps) as (first, target, windows, low, high):
            firsts = first, weights, target, bias
            with first_match(builder) as case:
                with case((windows, ">=", BLOCK), (low, "<=", 0), (high, ">=", window.places)):
                    each_vector(terms, firsts, None, windows)
                ends = (Word(builder, end).at_least(0).at_most(window.places) for end in (low, high))
                below, inside = (builder.sub(builder.shl(I64(1), end.value), I64(1)) for end in ends)
                each_vector(terms, firsts, builder.and_(inside, builder.not_(below)), windows)
    epilogue.fence_if(builder, record.non_temporal)


def _store(builder: Any, window: WindowShape, block: Block, sums: list[Value]) -> None:
    *_, target, bias = block.starts
    bias = emit_load(builder, bias, window.kind)
    sums = block.bounds.applied(builder, [vectors.add(builder, total, bias) for total in sums], window.dtype)
    places = [target]
    for _ in sums[1:]:
        places.append(following(builder, places[-1], block.row.sums_step))
    # Only a vector that is a whole line may bypass the cache.
    non_temporal = epilogue.can_bypass_cache(builder, block.non_temporal if _SHARERS == 1 else I64(0), target)
    if block.inside is None:
        epilogue.store(builder, non_temporal, places, sums)
        return
    for index, (at, total) in enumerate(zip(places, sums, strict=True)):
        with builder.if_then(builder.icmp_signed(">", block.windows, I64(index))):
            epilogue.store(builder, non_temporal, [at], [total])


def _convolve(builder: Any, window: WindowShape, block: Block) -> None:
    def add_row(term: Value, *before: Value) -> list[Value]:
        pixel, weight = map(builder.add, block.starts, words_at(builder, term, 2))
        weights: dict[int, Value] = {}

        def add(value: Value, uses: dict[int, int], sums: list[Value]) -> list[Value]:
            return [
                vectors.multiply_add(builder, value, weights[uses[index]], total) if index in uses else total
                for index, total in enumerate(sums)
            ]

        sums = list(before)
        for taps in window.tap_groups:
            for tap in taps:
                weights[tap] = emit_load(builder, weight, window.kind)
                weight = following(builder, weight, block.row.weight_step)
            sums = over_places(builder, window, block, pixel, taps, sums, add)
        return sums

    _store(builder, window, block, fold(builder, *block.terms, 16, [window.kind(None)] * BLOCK, add_row))


@microkernel
def _kernel(builder: Any, address: Value, cursors: Value, window: WindowShape) -> None:
    over_blocks(builder, address, cursors, window, _convolve)


def needs_prefetch(plan: ConvPlan) -> bool:
    """AMD's cores stream from their last-level cache faster unaided."""
    return not host.IS_AMD or bytes_in(plan.image, plan.result) > host.CACHE_BYTES


def candidates(plan: ConvPlan) -> list[configs.Config]:
    dtype = plan.product.accumulator
    if plan.weight.shape[2] > 1 or not window_shape(dtype, geometry.view_of(plan, plan.passes[-1]).dims):
        return []
    return [configs.plain(dtype, configs.ALONG_GROUPS)[0]._replace(kernel=configs.DEPTHWISE)]


class Multiplier(indirection.Multiplier):
    """Its regions span all axes but the last. Each of their terms is a row of taps."""

    kernel, row_unit = staticmethod(_kernel), BLOCK

    @functools.cached_property
    def window(self) -> WindowShape:
        return cast(WindowShape, window_shape(self.shape.dtype, self.view.dims))

    def _row(self, chunk: indirection.Chunk) -> Row:
        window, dim, span = self.window, self.view.dims[-1], chunk.box[-1]
        low, high = 0, (len(span) - 1) * window.advance + window.width
        if self.skips and not self.is_dynamic:
            start = span.start * dim.stride - dim.before
            low, high = steps_within(start, dim.dilation, 0, self.view.sizes[-1], high)
        taps = chunk.access.taps[-1]  # a dynamic tile's own steps leave out the stride
        pixel_step = int(taps[1] - taps[0]) if window.width > 1 else chunk.access.first.steps[-1]
        weight_step = self.view.tap_places[-1].step * chunk.panels.tap_step
        return Row(len(span), low, high, pixel_step, weight_step, chunk.sums.steps[-1])

    def multiply(self, commands: Commands, chunk: indirection.Chunk, call: Callable[..., None]) -> Strided:
        parts, first_tap = [], self.view.tap_numbers[-1][0] * chunk.panels.tap_step
        for region in self._regions(chunk, chunk.box[geometry.FIRST_PIXEL : -1]):
            terms = commands.grid.add(np.column_stack([region.left_terms, region.right_terms + first_tap]))
            columns = len(region.left_terms), terms, region.left_rows, region.sums_rows
            parts.append(np.column_stack(np.broadcast_arrays(*columns)))
        table, row = np.concatenate(parts), self._row(chunk)
        rows = commands.grid.add(table[table[:, -1].argsort()]), len(table), *row
        for piece in self._pieces(chunk):
            loops, fused = self._loops(piece), piece.fused
            requests = ceil_div(row.windows, BLOCK) * self.window.advance
            commands.prefetch_slots += len(table) * turns(loops) * requests
            record = *rows, *fused.bounds(self.shape.dtype), fused.non_temporal, *loop_words(loops[:1], 4)
            operands = (
                piece.access.first,
                piece.weights,
                piece.sums,
                fused.bias or zeros(0),
                Strided(TABLE, 0),
            )
            call(self.kernel(self.window), operands, record, loops[1:])
        return chunk.sums
