"""What the convolution kernels share: from sums in registers, through the epilogue, to the result.

A thread keeps its row's offset in each array, and finishes one vector of columns at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numcol.cuda.conv.bounds import is_inside
from numcol.cuda.conv.records import (
    BY_VALUE,
    FETCHED,
    MOST_DIMS,
    SHARED,
    STRIDED,
    TARGET_WORDS,
    VECTOR,
    Outputs,
    Recomputing,
    Storing,
    Target,
)
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import no_op, pick, registers, rolled, unrolled
from numcol.cuda.runtime.launch import SECTOR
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


@functools.cache
def row_finder(
    at: int, first: int, count: int, per_column: tuple[int, ...] = ()
) -> Callable[[Table, int, int, int, list[int]], None]:
    """For the `Outputs` at `at`, and `count` targets from the word `first` on. The compiler sees that those
    `per_column` have one offset in all rows, and loads them once."""
    divisors, fixed = at + tables.words_in(Outputs), sum(1 << array for array in per_column)

    @inlined(first, count, fixed)
    def advance(table: Table, index: int, value: int, offsets: list[int]) -> None:
        for array in unrolled(count):
            if fixed >> array & 1 == 0:
                offsets[array] += value * word(table, first + array * TARGET_WORDS + _ROW_STEPS + index)

    @inlined(at, first, count, fixed)
    def find_row(table: Table, row: int, group: int, split: int, offsets: list[int]) -> None:
        last = read_outputs(table, at).row_dims - 1
        for array in unrolled(count):
            target = read_target(table, first + array * TARGET_WORDS)
            offsets[array] = target.start + group * target.group_step + split * target.split_step
        for index in rolled(last):
            row, value = divide(row, _read_divisor(table, divisors + index * _DIVISOR_WORDS))
            advance(table, index, value, offsets)
        advance(table, last, row, offsets)

    return find_row


@functools.cache
def mover(
    itemsize: int, lanes: int, vector: bool, stores: bool, at: int, target_at: int, merges: bool = False
) -> Callable[..., None]:
    """Its function loads or stores a vector of columns of one array, up to the last column."""
    access = vectors.accesses(itemsize, lanes if vector else 1, merges=merges)
    move = access.store if stores else access.load

    @inlined(itemsize, lanes, vector, stores, at, target_at, merges)
    def move_vector(table: Table, units: vectors.Units, row: int, column: int, wanted: bool) -> None:
        step = itemsize if vector else read_target(table, target_at).column_step
        for lane in unrolled(1 if vector else lanes):
            address = row + column * step + lane * step
            move(units, lane, address, wanted & (column + lane < read_outputs(table, at).columns))

    return move_vector


@functools.cache
def column_finder(
    at: int, targets_at: int, outer: int, count: int
) -> Callable[[Table, int, list[int]], tuple[int, bool]]:
    """For the `Outputs` at `at` with so many `outer` dimensions of columns, and the first `count` targets."""
    divisors = at + tables.words_in(Outputs) + (MOST_DIMS - outer) * _DIVISOR_WORDS
    steps = targets_at + _ROW_STEPS + MOST_DIMS - outer

    @inlined(at, outer, count)
    def find_column(table: Table, column: int, offsets: list[int]) -> tuple[int, bool]:
        """Adds the offsets of the column's outer dimensions. Returns its index in the innermost one, and
        whether it exists, as far as that index cannot tell."""
        if outer == 0:
            return column, True
        rest, inner = divide(column, _read_divisor(table, divisors))
        for index in unrolled(outer):
            value = rest
            if index + 1 < outer:
                rest, value = divide(rest, _read_divisor(table, divisors + (index + 1) * _DIVISOR_WORDS))
            for array in unrolled(count):
                offsets[array] += value * word(table, steps + array * TARGET_WORDS + index)
        return inner, column < read_outputs(table, at).columns

    return find_column


def _last_link(storing: Storing) -> Callable[..., None]:
    stage, lanes = storing.output_stage, storing.lanes
    activate, encode = scalars.activator(stage), vectors.encoder(stage.returned, stage.result, lanes)
    new_numbers = vectors.number_registers(stage.returned, lanes)

    @inlined(storing)
    def encode_vector(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, results: Any, held: Any
    ) -> None:
        numbers = new_numbers()
        for lane in unrolled(lanes):
            numbers[lane] = activate(totals[lane], pick(held, lane))
        encode(numbers, results)

    return encode_vector


@functools.cache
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
    in_all_rows, given_at = array in storing.per_column, lanes * storing.access[: array + 1].count(FETCHED)
    load = mover(dtype.itemsize, lanes, access == VECTOR, False, storing.first_record, target_at, in_all_rows)
    load_shared = vectors.accesses(dtype.itemsize, lanes).load_shared

    def with_shared(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, results: Any, held: Any
    ) -> None:
        numbers, units = new_numbers(), new_units()
        load_shared(units, 0, i32(offsets[array]))
        for lane in unrolled(lanes):
            numbers[lane] = decode(units[lane])
        following(table, offsets, column, wanted, totals, results, held + (numbers,))  # noqa: RUF005

    def with_fetched(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, results: Any, held: Any
    ) -> None:
        numbers = new_numbers()
        for lane in unrolled(lanes):
            numbers[lane] = decode(results[given_at + lane])
        following(table, offsets, column, wanted, totals, results, held + (numbers,))  # noqa: RUF005

    def with_operand(
        table: Table, offsets: list[int], column: int, wanted: bool, totals: Any, results: Any, held: Any
    ) -> None:
        numbers, units = new_numbers(), new_units()
        load(
            table, units, word(table, slot) + offsets[array], column, (wanted | in_all_rows) & (not by_value)
        )
        for lane in unrolled(lanes):
            numbers[lane] = decode(from_table(table, slot) if by_value else units[lane])
        following(table, offsets, column, wanted, totals, results, held + (numbers,))  # noqa: RUF005

    return inlined(storing, index)({FETCHED: with_fetched, SHARED: with_shared}.get(access, with_operand))


@functools.cache
def _convolver(form: Recomputing, stage: OutputStage, at: int) -> Callable[[Table, int, int], None]:
    """The algorithm, for outputs that came out NaN. It counts in 32 bits: a GPU divides longer integers by a
    call, which would hold up its tensor cores."""
    body, (column_at, arguments_at, _) = jitable(algorithm.conv_output(stage, rolled, form.spaced)), form.ends
    of_row, of_column, arguments = (unpacker(kind, Int32) for kind in form.kinds)

    @inlined(form, stage, at)
    def convolve(table: Table, row: int, column: int) -> None:
        """`row` counts through the batch and its windows, and `column` through the groups' filters."""
        index = of_row(table, at, table, row) + of_column(table, at + column_at, table, column)
        body(index, *arguments(table, at + arguments_at, table, row))

    return convolve


class Writer(NamedTuple):
    """Its functions take the table first. The `offsets` lack only the innermost dimension of the columns,
    and a `column` is the index there of a vector's first."""

    new_offsets: Callable[[], list[int]]
    find_row: Callable[[Table, int, int, int, list[int]], None]  # (row, group, split, offsets)
    finish: Callable[..., None]  # (offsets, column, wanted, sums): `encode`, and then store
    # (offsets, column, wanted, sums, results, ()) applies the epilogue. The caller puts a vector of each
    # `FETCHED` operand after that of the results. The offset of a `SHARED` one is the place of its vector.
    encode: Callable[..., None]
    is_output: Callable[[Table, list[int], int], bool]  # (offsets, column)


def writer(storing: Storing) -> Writer:
    return _writer(storing._replace(recompute=None, outer_columns=0, exchange=""))


@functools.cache
def _writer(storing: Storing) -> Writer:
    at, targets_at, result = storing.first_record, storing.targets_at, storing.output_stage.result
    cropped, counter, encode = storing.cropped, len(storing.access), _link(storing._replace(cropped=False), 0)
    new_results = vectors.unit_registers(result.itemsize, storing.lanes)
    store = mover(result.itemsize, storing.lanes, storing.access[0] == VECTOR, True, at, targets_at)

    @inlined(storing)
    def is_output(table: Table, offsets: list[int], column: int) -> bool:
        if not cropped:
            return True
        step = read_target(table, targets_at + counter * TARGET_WORDS).column_step
        return is_inside(offsets[counter] + column * step, read_outputs(table, at).fields)

    @inlined(storing)
    def finish(table: Table, offsets: list[int], column: int, wanted: bool, totals: Any) -> None:
        results, wanted = new_results(), wanted & is_output(table, offsets, column)
        encode(table, offsets, column, wanted, totals, results, ())
        store(table, results, word(table, read_outputs(table, at).slot) + offsets[0], column, wanted)

    find_row = row_finder(at, targets_at, storing.arrays, storing.per_column)
    return Writer(registers(types.int64, storing.arrays), find_row, finish, encode, is_output)


@functools.cache
def column_prefetcher(storing: Storing, count: int) -> Callable[[Table, int, int, int], None]:
    """Its function (group, first column, thread) asks for so many columns of the operands that are
    `per_column`. The epilogue would otherwise wait for one sector after another."""
    if not storing.per_column:
        return no_op
    array, at = storing.per_column[0], storing.first_record
    others = column_prefetcher(storing._replace(per_column=storing.per_column[1:]), count)
    slot, target_at = address_count(array - 1), storing.targets_at + array * TARGET_WORDS
    each = SECTOR // storing.output_stage.operands[array - 1].itemsize

    @inlined(storing, count)
    def prefetch(table: Table, group: int, left: int, thread: int) -> None:
        target, column = read_target(table, target_at), left + thread * each
        if (thread * each < count) & (column < read_outputs(table, at).columns):
            first = word(table, slot) + target.start + group * target.group_step
            vectors.prefetch(first + column * target.column_step)
        others(table, group, left, thread)

    return prefetch


def recomputer(storing: Storing) -> Callable[[Table, int, int, int], None]:
    """Its function redoes the output of a row, a group and a column by the general algorithm."""
    access = (STRIDED,) * len(storing.access)
    return _recomputer(storing._replace(lanes=1, access=access, exchange="")) if storing.recompute else no_op


@functools.cache
def _recomputer(storing: Storing) -> Callable[[Table, int, int, int], None]:
    assert storing.recompute
    at, targets_at, targets, is_output = (
        storing.first_record,
        storing.targets_at,
        storing.targets,
        writer(storing).is_output,
    )
    new_offsets, find_row = registers(types.int64, targets), row_finder(at, targets_at, targets)
    find_column = column_finder(at, targets_at, storing.outer_columns, targets)
    convolve = _convolver(storing.recompute, storing.output_stage, storing.general_at)

    @inlined(storing)
    def recompute(table: Table, row: int, group: int, column: int) -> None:
        outputs, offsets = read_outputs(table, at), new_offsets()
        find_row(table, row, group, i32(0), offsets)
        inner, _ = find_column(table, column, offsets)
        if (row < outputs.rows) & (column < outputs.columns) & is_output(table, offsets, inner):
            for array in unrolled(targets):
                offsets[array] += inner * read_target(table, targets_at + array * TARGET_WORDS).column_step
            convolve(table, i32(offsets[targets - 2]), i32(offsets[targets - 1]))

    return recompute
