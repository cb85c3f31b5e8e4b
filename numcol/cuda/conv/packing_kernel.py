"""Copies a strided array into the rows that the other kernels read, converting on the way.

A thread makes one chunk. One launch does several jobs, so that the passes of a transposed convolution share
it.
"""

import functools
from typing import Any

from numba.extending import register_jitable

from numcol.cuda.conv.igemm.loader_device import address_of
from numcol.cuda.conv.records import PackDigit, Packer
from numcol.cuda.primitives import dependent_launch, runs, tensor_cores
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit import tables
from numcol.jit.divisors import Divisor, divide
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Table, word
from numcol.ops.program import FIRST_OPERAND

_read_job, _read_digit = tables.reader(Packer, Int32), tables.reader(PackDigit, Int32)
_read_divisor = tables.reader(Divisor, Int32)
_JOB_WORDS, _DIGIT_WORDS = tables.words_in(Packer), tables.words_in(PackDigit)
_JOB_LENGTH = FIRST_OPERAND + tables.words_in(Divisor)
_BEYOND = 1 << 20  # a mark that no others make up for


@register_jitable
def _locate(table: Table, at: int, digits: int, index: int) -> tuple[int, int]:
    """The offset, and the sum of the marks."""
    offset, mark = i64(0), i32(0)
    for count in rolled(digits):
        digit = _read_digit(table, at + count * _DIGIT_WORDS)
        index, value = divide(index, digit.extent)
        offset += value * digit.step
        mark += value * digit.mark if value < digit.size else i32(_BEYOND)
    return offset, mark


@functools.cache
def build(conversion: Conversion, vector: bool, splits: bool) -> Any:
    """With `vector`, every chunk comes from aligned neighbours. With `splits`, it makes two tf32 terms."""
    given, made = conversion.source.itemsize, conversion.target.itemsize
    elements = CHUNK // made
    new_given, new_made = runs.unit_registers(given, elements), runs.unit_registers(made, elements)
    load, store = runs.runs(given, elements if vector else 1).load, runs.runs(made, elements).store
    convert = runs.converter(conversion, elements)

    def kernel(table: Table) -> None:
        number, block = divide(i32(cuda.blockIdx.x), _read_divisor(table, FIRST_OPERAND))
        at = number * i32(word(table, _JOB_LENGTH)) + _JOB_LENGTH + 1
        job, item = _read_job(table, at), block * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if item >= job.items:
            return
        item, near = divide(item, job.near)
        far, row = divide(item, job.rows)
        column, columns_at = (
            (far * job.near.value + near) * elements,
            at + _JOB_WORDS + job.row_digits * _DIGIT_WORDS,
        )
        source, row_mark = _locate(table, at + _JOB_WORDS, job.row_digits, row)
        source += address_of(table, job.source)
        units, chunk = new_given(), new_made()
        first, others_at = _read_digit(table, columns_at), columns_at + _DIGIT_WORDS
        rest, value = divide(column, first.extent)
        offset, mark = _locate(table, others_at, job.column_digits - 1, rest)
        left = job.filled_columns - column if row < job.filled_rows else i32(0)
        offset += value * first.step
        if not dependent_launch.await_earlier_kernels():
            return
        for element in unrolled(1 if vector else elements):
            if element > 0 and value == first.extent.value:
                rest, value = rest + 1, i32(0)
                offset, mark = _locate(table, others_at, job.column_digits - 1, rest)
            filled = (element < left) & (value < first.size) & (row_mark + mark + value * first.mark == 0)
            load(units, element, source + offset, filled)
            value, offset = value + 1, offset + first.step
        convert(units, 0, chunk)
        target = address_of(table, job.target) + row * job.pitch + i64(column) * made
        if splits:
            rest = new_made()
            tensor_cores.split_chunk(chunk, rest)
            store(rest, 0, target + job.rows.value * job.pitch, True)
        store(chunk, 0, target, True)

    return toolchain.jit(kernel, 256, 4)
