"""The depthwise kernel: a vector of groups slides along a row of windows, and loads each pixel once.

Its weights stay in registers, and so do the sums of the windows in progress. Each step loads the next pixels
of every row of taps, adds them to all the windows that hold them, and stores the sum that is then complete.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up, steps_within
from numcol.cpu.conv.common import configs, epilogue, geometry, prefetch, vectors
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.schedule import Commands, Strided, loop_words, turns, zeros
from numcol.cpu.conv.direct import indirection
from numcol.cpu.primitives.loops import changed_if, first_match, fold, repeat
from numcol.jit import host
from numcol.jit.memory import emit_load, fetch_line
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.conv.plan import ConvPlan, PassDim

_MOST_HEIGHT = 9  # each row of taps takes a general register
_SPARE_REGISTERS = 4  # for a pixel, a weight, the bias and the floor
_LEAST_STEPS, _MOST_STEPS = 2, 4  # longer windows need no unrolling
ROW_WORDS = 4  # its rows of taps, their table's offset, and its offsets in the pixels and the sums


class WindowShape(NamedTuple):
    dtype: np.dtype
    width: int  # the taps along a row
    advance: int  # the stride, in dilations
    height: int  # the rows of taps, at most

    @property
    def pending(self) -> int:
        """The windows in progress at a time."""
        return ceil_div(self.width, self.advance)

    @property
    def steps(self) -> int:
        """How far the main loop is unrolled. After `pending` steps, each sum is back in its register."""
        return round_up(_LEAST_STEPS, self.pending) if self.pending <= _MOST_STEPS else 1


class Row(NamedTuple):
    """What all the rows of a tile share. *Places* are the pixels along a row, a dilation apart."""

    windows: int
    first_place: int  # those before it are constant padding
    places: int  # and so are those after so many
    pixel_step: int
    weight_step: int
    sums_step: int
    first_clear: int  # the windows that the unrolled loop takes, without checks
    clear_stop: int


class _Record(NamedTuple):
    first_row: Any
    rows: Any
    row: Any
    floor: Any
    non_temporal: Any
    repeats: Any  # of each row
    repeat_steps: Any  # in the pixels, the weights, the sums and the bias


def window_shape(dtype: np.dtype, dims: Sequence[PassDim]) -> WindowShape | None:
    """None where the windows of a row share no pixels, or the registers are too few."""
    *outer, last = dims
    advance, uneven = divmod(last.stride, last.dilation)
    if uneven or advance >= last.kernel or dtypes.is_complex(dtype):
        return None
    found = WindowShape(dtype, last.kernel, advance, math.prod(dim.kernel for dim in outer))
    fits = found.height <= _MOST_HEIGHT and found.width + _SPARE_REGISTERS <= vectors.REGISTERS
    return found if fits else None


def _slide(
    builder: Any, window: WindowShape, record: _Record, cursors: Value, rows: list[Value], taps: list[Value],
    target: Value, bias: Value,
) -> None:  # fmt: skip
    """`rows` has the address of the first place in each row of taps, and `taps` that of its first weight."""
    row, kind = record.row, vectors.number_type(window.dtype, vectors.lanes_of(window.dtype))
    addresses = [vectors.spaced(builder, first, row.weight_step, window.width) for first in taps]
    in_registers = len(taps) * window.width + window.pending + _SPARE_REGISTERS <= vectors.REGISTERS
    weights = {at: emit_load(builder, at, kind) for line in addresses for at in line} if in_registers else {}
    bias, floor = (emit_load(builder, bias, kind), epilogue.floor_vector(builder, record.floor, window.dtype))
    non_temporal = epilogue.can_bypass_cache(builder, record.non_temporal, target)

    def add_place(offset: Value, phase: int, sums: list[Value]) -> list[Value]:
        sums = list(sums)
        for start in rows[-window.advance :]:  # for the next groups; the other rows were read before
            fetch_line(builder, builder.add(builder.add(start, offset), I64(host.LINE)))
        for start, line in zip(rows, addresses, strict=True):
            pixel = emit_load(builder, builder.add(start, offset), kind)
            for age, at in enumerate(line[phase :: window.advance]):
                weight = weights.get(at) or emit_load(builder, at, kind)
                sums[age] = vectors.multiply_add(builder, pixel, weight, sums[age])
        return sums

    def step(checked: bool, output: Value, offset: Value, target: Value, *older: Value) -> list[Value]:
        """It completes the window `output`. If `checked`, it minds the padding and the row's start."""
        sums, place = [kind(None), *older], builder.add(builder.mul(output, I64(window.advance)), ahead)
        for phase in range(window.advance):
            add = functools.partial(add_place, offset, phase, sums)
            inside = builder.icmp_unsigned("<", builder.add(place, I64(phase)), row.places)
            sums = changed_if(builder, inside, sums, add) if checked else add()
            offset = builder.add(offset, row.pixel_step)
        with builder.if_then(builder.icmp_signed(">=", output, I64(0))) if checked else nullcontext():
            total = vectors.at_least(builder, vectors.add(builder, sums[-1], bias), floor, window.dtype)
            epilogue.store(builder, non_temporal, [target], [total])
        return [offset, builder.add(target, row.sums_step), *sums[:-1]]

    def unrolled(output: Value, *before: Value) -> list[Value]:
        prefetch.make_request(builder, cursors)
        state = list(before)
        for _ in range(window.steps):
            state = step(False, output, *state)
        return state

    first, checked_step = I64(1 - window.pending), functools.partial(step, True)
    ahead = builder.sub(I64((window.pending - 1) * window.advance), row.first_place)
    target = builder.add(target, builder.mul(first, row.sums_step))
    state = [I64(0), target, *[kind(None)] * (window.pending - 1)]
    prefetch.make_request(builder, cursors)
    if 2 * len(taps) > window.height:  # rows with fewer taps are too rare to unroll
        state = fold(builder, first, row.first_clear, 1, state, checked_step)
        state = fold(builder, row.first_clear, row.clear_stop, window.steps, state, unrolled)
        first = row.clear_stop
    fold(builder, first, row.windows, 1, state, checked_step)


@microkernel
def _kernel(builder: Any, address: Value, cursors: Value, window: WindowShape) -> None:
    words = words_at(builder, address, len(Row._fields) + 9)
    record = _Record._make([*words[:2], Row(*words[2:-7]), *words[-7:-4], words[-4:]])
    *operands, table = words_at(builder, cursors, 5)
    first = builder.add(table, record.first_row)
    with repeat(builder, record.rows, [first], [I64(8 * ROW_WORDS)]) as (row,):
        height, terms, pixel_offset, sums_offset = words_at(builder, row, ROW_WORDS)
        pixels, weights, sums, bias = operands
        starts = builder.add(pixels, pixel_offset), weights, builder.add(sums, sums_offset), bias
        with first_match(builder) as case:
            for count in range(window.height, -1, -1):
                with (
                    case((height, "==", count)),
                    repeat(builder, record.repeats, starts, record.repeat_steps) as here,
                ):
                    offsets = words_at(builder, builder.add(table, terms), 2 * count)
                    rows, taps = ([builder.add(here[i], at) for at in offsets[i::2]] for i in (0, 1))
                    _slide(builder, window, record, cursors, rows, taps, *here[2:])
    epilogue.fence_if(builder, record.non_temporal)


def candidates(plan: ConvPlan) -> list[configs.Config]:
    dtype = plan.product.accumulator
    if plan.weight.shape[2] > 1 or not window_shape(dtype, geometry.view_of(plan, plan.passes[-1]).dims):
        return []
    return [configs.plain(dtype, configs.ALONG_GROUPS)[0]._replace(kernel=configs.DEPTHWISE)]


class Multiplier(indirection.Multiplier):
    """Its regions span all axes but the last. Each of their terms is a row of taps."""

    @functools.cached_property
    def window(self) -> WindowShape:
        return cast(WindowShape, window_shape(self.shape.dtype, self.view.dims))

    def _row(self, chunk: indirection.Chunk) -> Row:
        window, dim, span = self.window, self.view.dims[-1], chunk.box[-1]
        low, high = 0, (len(span) - 1) * window.advance + window.width
        if self.skips and not self.is_dynamic:
            start = span.start * dim.stride - dim.before
            low, high = steps_within(start, dim.dilation, 0, self.view.sizes[-1], high)
        first = min(max(ceil_div(low, window.advance) + 1 - window.pending, 0), len(span))
        clear = max(min(high // window.advance + 1 - window.pending, len(span)) - first, 0)
        terms = self.k_loop(chunk)
        steps = terms.left_step, terms.right_step, chunk.sums.steps[-1]
        return Row(len(span), low, high - low, *steps, first, first + clear - clear % window.steps)

    def multiply(self, commands: Commands, chunk: indirection.Chunk, call: Callable[..., None]) -> Strided:
        parts, first_tap = [], self.view.tap_numbers[-1][0] * chunk.panels.tap_step
        for region in self._regions(chunk, chunk.box[geometry.FIRST_PIXEL : -1]):
            terms = commands.grid.add(np.column_stack([region.left_terms, region.right_terms + first_tap]))
            columns = len(region.left_terms), terms, region.left_rows, region.sums_rows
            parts.append(np.column_stack(np.broadcast_arrays(*columns)))
        table, row, loops, fused = np.concatenate(parts), self._row(chunk), self._loops(chunk), chunk.fused
        unrolled_turns = (row.clear_stop - row.first_clear) // self.window.steps
        commands.prefetch_slots += len(table) * turns(loops) * (1 + unrolled_turns)
        rows = commands.grid.add(table[table[:, -1].argsort()]), len(table), *row
        record = *rows, fused.floor(self.shape.dtype), fused.non_temporal, *loop_words(loops[:1], 4)
        operands = chunk.access.first, chunk.weights, chunk.sums, fused.bias or zeros(0), Strided(TABLE, 0)
        call(_kernel(self.window), operands, record, loops[1:])
        return chunk.sums
