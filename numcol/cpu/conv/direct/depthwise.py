"""The kernel of depthwise layers. One vector of groups marches along a row of windows.

Its weights stay in registers, and so do the few sums that are under way. Each step loads the next pixels of
every row of taps, adds them to all the windows that hold them, and stores the sum that is then complete.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import prefetch, register_epilogue, schedule, vectors
from numcol.cpu.conv.common.igemm import Region, changed_if
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.register_epilogue import RegisterEpilogue
from numcol.cpu.conv.common.schedule import CommandList, Loop, Strided, TileGrid
from numcol.cpu.primitives.loops import first_match, fold, repeat
from numcol.cpu.primitives.simd import fetch_line
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import host
from numcol.jit.memory import emit_load
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.conv.plan import PassDim

_MOST_HEIGHT = 9  # each row of taps takes a general register
_SPARE_REGISTERS = 4  # for a pixel, a weight, the bias and the floor
_LEAST_STEPS, _MOST_STEPS = 2, 4  # longer windows need no unrolling
ROW_WORDS = 4  # depth, where its terms are listed, and its offsets in the pixels and in the sums


class WindowShape(NamedTuple):
    dtype: np.dtype
    width: int  # the taps along a row
    advance: int  # how many taps apart its windows are
    height: int  # the rows of taps, at most

    @property
    def pending(self) -> int:
        """The sums that one step adds to."""
        return ceil_div(self.width, self.advance)

    @property
    def steps(self) -> int:
        """Of a turn of the main loop. After `pending` steps, each sum is back in its register."""
        return schedule.round_up(_LEAST_STEPS, self.pending) if self.pending <= _MOST_STEPS else 1


class Row(NamedTuple):
    """What all the rows of a tile share. Its places are a tap apart, and count from the first tap."""

    windows: int
    first_place: int  # those before it are constant padding
    places: int  # and so are those after so many
    pixel_step: int
    weight_step: int
    sums_step: int
    first_clear: int = 0  # the windows whose steps need no checks, in whole turns
    clear_stop: int = 0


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
    fits = found.height <= _MOST_HEIGHT and found.width + _SPARE_REGISTERS <= vectors.registers()
    return found if fits else None


def _slide(
    builder: Any, window: WindowShape, record: _Record, cursors: Value, rows: list[Value], taps: list[Value],
    target: Value, bias: Value,
) -> None:  # fmt: skip
    """`rows` has the address of the first place in each row of taps, and `taps` that of its first weight."""
    row, kind = record.row, vectors.number_type(window.dtype, vectors.lanes_of(window.dtype))
    addresses = [vectors.spaced(builder, first, row.weight_step, window.width) for first in taps]
    in_registers = len(taps) * window.width + window.pending + _SPARE_REGISTERS <= vectors.registers()
    weights = {at: emit_load(builder, at, kind) for line in addresses for at in line} if in_registers else {}
    bias, floor = (
        emit_load(builder, bias, kind),
        register_epilogue.floor_vector(builder, record.floor, window.dtype),
    )
    non_temporal = register_epilogue.can_bypass_cache(builder, record.non_temporal, target)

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
        """`window` is the one that this step completes."""
        sums, place = [kind(None), *older], builder.add(builder.mul(output, I64(window.advance)), ahead)
        for phase in range(window.advance):
            add = functools.partial(add_place, offset, phase, sums)
            inside = builder.icmp_unsigned("<", builder.add(place, I64(phase)), row.places)
            sums = changed_if(builder, inside, sums, add) if checked else add()
            offset = builder.add(offset, row.pixel_step)
        with (
            builder.if_then(builder.icmp_signed(">=", output, I64(0)))
            if checked
            else contextlib.nullcontext()
        ):
            total = vectors.add(builder, sums[-1], bias)
            register_epilogue.store(
                builder, non_temporal, [target], [vectors.at_least(builder, total, floor, window.dtype)]
            )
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
    if 2 * len(taps) > window.height:  # few rows lose more to the padding
        state = fold(builder, first, row.first_clear, 1, state, checked_step)
        state, first = (
            fold(builder, row.first_clear, row.clear_stop, window.steps, state, unrolled),
            row.clear_stop,
        )
    fold(builder, first, row.windows, 1, state, checked_step)


@functools.cache
def compiled(window: WindowShape) -> Compiled:
    def emit(builder: Any, address: Value, cursors: Value) -> None:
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
                        case(builder.icmp_signed("==", height, I64(count))),
                        repeat(builder, record.repeats, starts, record.repeat_steps) as here,
                    ):
                        offsets = words_at(builder, builder.add(table, terms), 2 * count)
                        rows, taps = ([builder.add(here[i], at) for at in offsets[i::2]] for i in (0, 1))
                        _slide(builder, window, record, cursors, rows, taps, *here[2:])
        register_epilogue.fence_if(builder, record.non_temporal)

    return microkernel(emit, "depthwise", window)


class Rows(NamedTuple):
    """A tile's rows, as the kernel reads them."""

    window: WindowShape
    first_row: int
    rows: int
    row: Row

    def multiply(
        self, commands: CommandList, operands: Sequence[Strided], inner: Loop, outer: Sequence[Loop],
        fused: RegisterEpilogue, call: Callable[..., None],
    ) -> None:  # fmt: skip
        """The operands are the pixels, the weights and the sums. Each row runs through `inner` on its own."""
        turns = self.rows * math.prod(loop[0] for loop in (inner, *outer))
        commands.prefetch_slots += turns * (
            1 + (self.row.clear_stop - self.row.first_clear) // self.window.steps
        )
        call(
            compiled(self.window),
            [*operands, fused.bias or schedule.zeros(0), Strided(TABLE, 0)],
            [
                self.first_row,
                self.rows,
                *self.row,
                fused.floor(self.window.dtype),
                fused.non_temporal,
                *inner,
            ],
            [(*loop, 0) for loop in outer],
        )


def plan_rows(grid: TileGrid, window: WindowShape, regions: Iterable[Region], row: Row) -> Rows:
    """Each of a region's rows is the first window of a march, and each of its terms a row of taps."""
    parts = []
    for region in regions:
        terms = grid.add(np.column_stack([region.left_terms, region.right_terms]))
        columns = len(region.left_terms), terms, region.left_rows, region.sums_rows
        parts.append(np.column_stack(np.broadcast_arrays(*columns)))
    table = np.concatenate(parts)
    first = min(max(ceil_div(row.first_place, window.advance) + 1 - window.pending, 0), row.windows)
    stop = min((row.first_place + row.places) // window.advance + 1 - window.pending, row.windows)
    row = row._replace(
        first_clear=first, clear_stop=first + max(stop - first, 0) // window.steps * window.steps
    )
    return Rows(window, grid.add(table[table[:, -1].argsort()]), len(table), row)
