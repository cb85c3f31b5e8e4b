"""What the convolution kernels share: from sums in registers, through the epilogue, to the result.

A thread keeps its row's offset in each array, and finishes one vector of columns at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from numcol.cuda.conv.records import (
    BY_VALUE,
    TARGET_WORDS,
    VECTOR,
    GemmConfig,
    Outputs,
    Recomputing,
    Storing,
    Target,
)
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import no_op, pick, registers, rolled, unrolled
from numcol.jit import kahan, memory, scalars, tables
from numcol.jit.arguments import unpacker
from numcol.jit.arithmetic import OutputStage, working
from numcol.jit.primitives import inlined, jitable
from numcol.jit.tables import Divisor, Table, divide, word
from numcol.ops.algorithm import address_count
from numcol.ops.conv import algorithm

read_outputs, read_target = tables.reader(Outputs, Int32), tables.reader(Target)
_read_divisor = tables.reader(Divisor, Int32)
_DIVISOR_WORDS, _ROW_STEPS = tables.words_in(Divisor), tables.words_in(Target)


_KAHAN_BLOCK = 384  # additions between compensations, at most; the steps are a power of two, so often 256


@functools.cache
def running_sums(dtype: np.dtype, count: int, compensated: bool, step_additions: int) -> tuple[Any, ...]:
    """Compensated sums move into a second array every `period` steps (see `kahan`). Returns the makers of
    both arrays, the period, the function that compensates, and the one that adds them up at the end."""
    makers = [vectors.number_registers(dtype, length) for length in (count, count * compensated)]
    period = 1 << (_KAHAN_BLOCK // step_additions).bit_length() - 1
    if not compensated:
        return *makers, period, no_op, no_op
    add, rest = scalars.adder(dtype), kahan.compensator(dtype)

    @inlined(dtype, count)
    def compensate(totals: list[Any], earlier: list[Any]) -> None:
        for index in unrolled(count):
            joined = add(earlier[index], totals[index])
            earlier[index], totals[index] = joined, rest(earlier[index], joined, totals[index])

    @inlined(dtype, count)
    def conclude(totals: list[Any], earlier: list[Any]) -> None:
        for index in unrolled(count):
            totals[index] = add(earlier[index], totals[index])

    return *makers, period, compensate, conclude


@register_jitable
def _is_output(outputs: Outputs, row: int) -> bool:
    return (row < outputs.rows) & (divide(row, outputs.period)[1] < outputs.kept)


@functools.cache
def row_finder(at: int, first: int, count: int) -> Callable[[Table, int, int, int, list[int]], None]:
    """For the `Outputs` at `at`, and `count` targets from the word `first` on."""
    divisors = at + tables.words_in(Outputs)

    @inlined(at, first, count)
    def find_row(table: Table, row: int, group: int, split: int, offsets: list[int]) -> None:
        last = read_outputs(table, at).row_dims - 1
        for array in unrolled(count):
            target = read_target(table, first + array * TARGET_WORDS)
            offsets[array] = target.start + group * target.group_step + split * target.split_step
        for index in rolled(last):
            row, value = divide(row, _read_divisor(table, divisors + index * _DIVISOR_WORDS))
            for array in unrolled(count):
                offsets[array] += value * word(table, first + array * TARGET_WORDS + _ROW_STEPS + index)
        for array in unrolled(count):
            offsets[array] += row * word(table, first + array * TARGET_WORDS + _ROW_STEPS + last)

    return find_row


@functools.cache
def mover(
    itemsize: int, lanes: int, vector: bool, stores: bool, at: int, target_at: int
) -> Callable[..., None]:
    """Its function loads or stores a vector of columns of one array, up to the last column."""
    access = vectors.accesses(itemsize, lanes if vector else 1)
    move = access.store if stores else access.load

    @inlined(itemsize, lanes, vector, stores, at, target_at)
    def move_vector(table: Table, units: vectors.Units, row: int, column: int, wanted: bool) -> None:
        step = itemsize if vector else read_target(table, target_at).column_step
        for lane in unrolled(1 if vector else lanes):
            address = row + column * step + lane * step
            move(units, lane, address, wanted & (column + lane < read_outputs(table, at).columns))

    return move_vector


def _last_link(storing: Storing) -> Callable[..., None]:
    finish, lanes, at = storing.output_stage, storing.lanes, storing.first_record
    activate, encode = scalars.activator(finish), vectors.encoder(finish.returned, finish.result, lanes)
    new_numbers = vectors.number_registers(finish.returned, lanes)
    new_units = vectors.unit_registers(finish.result.itemsize, lanes)
    store = mover(finish.result.itemsize, lanes, storing.access[0] == VECTOR, True, at, storing.targets_at)

    @inlined(storing)
    def store_vector(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, held: Any
    ) -> None:
        numbers, units = new_numbers(), new_units()
        for lane in unrolled(lanes):
            numbers[lane] = activate(totals[lane], pick(held, lane))
        encode(numbers, units)
        store(table, units, word(table, read_outputs(table, at).slot) + offsets[0], column, wanted)

    return store_vector


def _link(storing: Storing, index: int) -> Callable[..., None]:
    """Chains a function for each operand, which loads it and calls the next: an array of registers lasts only
    as long as the function that made it."""
    if index == len(storing.output_stage.operands):
        return _last_link(storing)
    following, lanes, array = _link(storing, index + 1), storing.lanes, index + 1
    dtype, access = storing.output_stage.operands[index], storing.access[array]
    slot = address_count(index)
    new_numbers = vectors.number_registers(working(dtype), lanes)
    new_units = vectors.unit_registers(dtype.itemsize, lanes)
    decode = scalars.decoder(dtype, working(dtype))
    from_table, by_value = memory.units(dtype.itemsize).from_table, access == BY_VALUE
    target_at = storing.targets_at + array * TARGET_WORDS
    load = mover(dtype.itemsize, lanes, access == VECTOR, False, storing.first_record, target_at)

    @inlined(storing, index)
    def with_operand(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, held: Any
    ) -> None:
        numbers, units = new_numbers(), new_units()
        load(table, units, word(table, slot) + offsets[array], column, wanted & (not by_value))
        for lane in unrolled(lanes):
            numbers[lane] = decode(from_table(table, slot) if by_value else units[lane])
        following(table, offsets, column, wanted, totals, held + (numbers,))  # noqa: RUF005

    return with_operand


def _convolver(form: Recomputing, stage: OutputStage, at: int) -> Callable[[Table, int, int], None]:
    """The algorithm, for outputs that came out NaN. It counts in 32 bits: a GPU divides longer integers by a
    call, which would hold up its tensor cores."""
    body, (column_at, arguments_at, _) = jitable(algorithm.conv_output(stage, rolled)), form.ends
    of_row, of_column, arguments = (unpacker(kind, Int32) for kind in form.kinds)

    @inlined(form, stage, at)
    def convolve(table: Table, row: int, column: int) -> None:
        """`row` counts through the batch and its windows, and `column` through the groups' filters."""
        index = of_row(table, at, table, row) + of_column(table, at + column_at, table, column)
        body(index, *arguments(table, at + arguments_at, table, row))

    return convolve


class Writer(NamedTuple):
    offsets: Callable[[], list[int]]
    find_row: Callable[[Table, int, int, int, list[int]], None]  # (table, row, group, split, offsets)
    finish: Callable[..., None]  # (table, offsets, first column, wanted, sums, ())
    recompute: Callable[[Table, int, int, int], None]  # (table, row, group, column), by the general algorithm


@functools.cache
def writer(storing: Storing) -> Writer:
    at, arrays, general_at = storing.first_record, len(storing.access), storing.general_at
    counters = storing.targets_at + arrays * TARGET_WORDS
    find_counters, new_counters = row_finder(at, counters, 2), registers(types.int64, 2)
    convolve: Any = storing.recompute and _convolver(storing.recompute, storing.output_stage, general_at)

    @inlined(storing)
    def recompute(table: Table, row: int, group: int, column: int) -> None:
        outputs, found = read_outputs(table, at), new_counters()
        if _is_output(outputs, row) and column < outputs.columns:
            find_counters(table, row, group, i32(0), found)
            pixel = found[0] + column * read_target(table, counters).column_step
            number = found[1] + column * read_target(table, counters + TARGET_WORDS).column_step
            convolve(table, i32(pixel), i32(number))

    find_row = row_finder(at, storing.targets_at, arrays)
    return Writer(
        registers(types.int64, arrays), find_row, _link(storing, 0), recompute if convolve else no_op
    )


@functools.cache
def tile_writer(storing: Storing, gemm: GemmConfig) -> Callable[..., None]:
    """A warp's sums lie in fragments of 16 rows by 8 columns, of which a thread has two neighbouring columns
    in two rows. The warps take turns down the rows."""
    (down, across), warps_down, lanes = gemm.tile.fragments, gemm.tile.warps_down, storing.lanes
    (rows, columns), at, recomputes = gemm.tile[:2], storing.first_record, bool(storing.recompute)
    new_offsets, find_row, finish, recompute = writer(storing)
    new_vector, vectors_across = vectors.number_registers(gemm.accumulator, lanes), 2 * across // lanes
    add, zero = scalars.adder(gemm.accumulator), gemm.accumulator.type(0)

    @inlined(storing, gemm)
    def write_tile(
        table: Table, totals: Any, warp: int, lane: int, top: int, left: int, group: int, split: int
    ) -> None:
        top = top * rows + warp % warps_down * 16 + (lane >> 2)
        left = left * columns + warp // warps_down * across * 8 + (lane & 3) * lanes
        offsets, vector, checksum = new_offsets(), new_vector(), zero
        for half in unrolled(i32(down) * 2):
            row = top + (half >> 1) * warps_down * 16 + (half & 1) * 8
            find_row(table, row, group, split, offsets)
            wanted = _is_output(read_outputs(table, at), row)
            for index in unrolled(vectors_across):
                for at_lane in unrolled(lanes):
                    fragment = (half >> 1) * across + ((index * lanes + at_lane) >> 1)
                    vector[at_lane] = totals[fragment * 4 + (half & 1) * 2 + (at_lane & 1)]
                    checksum = add(checksum, vector[at_lane])
                finish(table, offsets, left + index * lanes * 4, wanted, vector, ())
        if recomputes and checksum != checksum:
            for output in rolled(i32(down) * across * 4):
                half, index = output // across >> 1, output % (i32(across) * 2)
                row = top + (half >> 1) * warps_down * 16 + (half & 1) * 8
                recompute(table, row, group, left + index // lanes * lanes * 4 + index % lanes)

    return write_tile
