"""Copies a strided matrix into dense rows, converting on the way. A thread writes 16 bytes of a few rows.

One launch does several copies, such as those of both factors of a weight gradient.
"""

import functools
from typing import Any

from numba import types
from numba.extending import register_jitable

from numcol.cuda.conv.bounds import is_inside
from numcol.cuda.conv.records import PackDim, PackForm, PackHeader, address_of
from numcol.cuda.primitives import dependent_launch, tensor_cores, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Table, divide, reader, word, words_in
from numcol.ops.program import FIRST_OPERAND

_read_job, _read_dim = reader(PackHeader, Int32), reader(PackDim, Int32)
_JOB_WORDS, _DIM_WORDS = words_in(PackHeader), words_in(PackDim)


@register_jitable
def _locate(table: Table, at: int, dims: int, index: int) -> tuple[int, int]:
    """The offset of a row or a column, in the source and in the counter."""
    offset, counter = i64(0), i64(0)
    for count in rolled(dims):
        dim = _read_dim(table, at + count * _DIM_WORDS)
        index, value = divide(index, dim.extent)
        offset += value * dim.step
        counter += value * dim.counter_step
    return offset, counter


@register_jitable
def _walk(
    table: Table, at: int, dims: int, index: int, count: int, wraps: bool, offsets: Any, counters: Any
) -> None:
    """`_locate` for `count` neighbours, by additions. Only if it `wraps` may outer dimensions differ."""
    first = _read_dim(table, at)
    rest, value = divide(index, first.extent)
    offset, counter = _locate(table, at + _DIM_WORDS, dims - 1, rest)
    offset, counter = offset + value * first.step, counter + value * first.counter_step
    for own in unrolled(count):
        if wraps and own > 0 and value == first.extent.value:
            rest, value = rest + 1, i32(0)
            offset, counter = _locate(table, at + _DIM_WORDS, dims - 1, rest)
        offsets[own], counters[own] = offset, counter
        value, offset, counter = value + 1, offset + first.step, counter + first.counter_step


@functools.cache
def build(conversion: Conversion, form: PackForm, tf32x3: bool) -> Any:
    """With `tf32x3`, it writes two tf32 terms. A thread's rows must all have the same counter."""
    (rows, down, across, straddles), given, made = (
        form,
        conversion.source.itemsize,
        conversion.target.itemsize,
    )
    elements = CHUNK // made
    new_loaded, new_row = (vectors.unit_registers(given, count) for count in (elements * rows, elements))
    new_made, new_places = vectors.unit_registers(made, elements), registers(types.int64, max(rows, elements))
    load, store = vectors.accesses(given, down * across).load, vectors.accesses(made, elements).store
    convert, split = vectors.converter(conversion, elements), tensor_cores.tf32_splitter(4, True)
    row_step, column_step = (1, down) if down > 1 else (elements, 1)  # among the loaded units

    def kernel(table: Table) -> None:
        block, at = i32(cuda.blockIdx.x), i32(FIRST_OPERAND)
        while block >= i32(word(table, at)):
            block, at = block - i32(word(table, at)), at + i32(word(table, at + 1))
        job, item = _read_job(table, at + 2), block * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        rest, near = divide(item, job.near)
        rest, tap = divide(rest, job.taps)
        rest, middle = divide(rest, job.middle)
        far, row = divide(rest, job.rows)
        chunk, row = (far * job.middle.value + middle) * job.near.value + near, row * rows
        if item >= job.items or chunk >= job.tap_chunks:
            return
        column, rows_at, loaded = (tap * job.tap_chunks + chunk) * elements, at + 2 + _JOB_WORDS, new_loaded()
        of_rows, row_counters, of_columns, counters = new_places(), new_places(), new_places(), new_places()
        _walk(table, rows_at, job.row_dims, row, i32(rows), down == 1, of_rows, row_counters)
        columns_at = rows_at + job.row_dims * _DIM_WORDS
        _walk(table, columns_at, job.column_dims, column, i32(elements), straddles, of_columns, counters)
        source, counter = address_of(table, job.source), job.counter + row_counters[0]
        if not dependent_launch.await_earlier_kernels():
            return
        for index in unrolled(i32(elements) // across):
            element = index * across
            filled = (column + element < job.filled_columns) & is_inside(
                counter + counters[element], job.fields
            )
            for own in unrolled(i32(rows) // down):
                address, wanted = (
                    source + of_rows[own] + of_columns[element],
                    filled & (row + own < job.filled_rows),
                )
                load(loaded, own * row_step + element * column_step, address, wanted)
        target = address_of(table, job.target) + row * job.pitch + i64(column) * made
        units, converted, second = new_row(), new_made(), new_made()
        for own in unrolled(rows):
            for element in unrolled(elements):
                units[element] = loaded[own * row_step + element * column_step]
            convert(units, 0, converted)
            if tf32x3:
                split(converted, second)
                store(second, 0, target + (job.all_rows + own) * job.pitch, row + own < job.all_rows)
            store(converted, 0, target + own * job.pitch, row + own < job.all_rows)

    return jit(kernel, 256, 3)
