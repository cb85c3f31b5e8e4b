"""Copies a strided matrix into dense rows, converting on the way. A thread writes 16 bytes.

One launch does several copies, such as those for the passes of a transposed convolution.
"""

import functools
from typing import Any

from numba.extending import register_jitable

from numcol.cuda.conv.records import BlockDiagonalDim, PackHeader, address_of
from numcol.cuda.primitives import dependent_launch, tensor_cores, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Divisor, Table, divide, reader, word, words_in
from numcol.ops.program import FIRST_OPERAND

_read_job, _read_dim = reader(PackHeader, Int32), reader(BlockDiagonalDim, Int32)
_read_divisor = reader(Divisor, Int32)
_JOB_WORDS, _DIM_WORDS = words_in(PackHeader), words_in(BlockDiagonalDim)
_JOB_LENGTH = FIRST_OPERAND + words_in(Divisor)


@register_jitable
def _locate(table: Table, at: int, dims: int, index: int) -> tuple[int, int]:
    """The offset of a row or a column, and its share of the test for the diagonal blocks."""
    offset, diagonal = i64(0), i32(0)
    for count in rolled(dims):
        dim = _read_dim(table, at + count * _DIM_WORDS)
        index, value = divide(index, dim.extent)
        offset += value * dim.step
        diagonal += value * dim.diagonal
    return offset, diagonal


@functools.cache
def build(conversion: Conversion, vector: bool, tf32x3: bool) -> Any:
    """With `vector`, a chunk is one aligned load. With `tf32x3`, it writes two tf32 terms."""
    given, made = conversion.source.itemsize, conversion.target.itemsize
    elements = CHUNK // made
    new_given, new_made = vectors.unit_registers(given, elements), vectors.unit_registers(made, elements)
    load = vectors.accesses(given, elements if vector else 1).load
    store = vectors.accesses(made, elements).store
    convert, split = vectors.converter(conversion, elements), tensor_cores.tf32_splitter(4, True)

    def kernel(table: Table) -> None:
        number, block = divide(i32(cuda.blockIdx.x), _read_divisor(table, FIRST_OPERAND))
        at = number * i32(word(table, _JOB_LENGTH)) + _JOB_LENGTH + 1
        job, item = _read_job(table, at), block * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if item >= job.items:
            return
        item, near = divide(item, job.near)
        far, row = divide(item, job.rows)
        column = (far * job.near.value + near) * elements
        columns_at = at + _JOB_WORDS + job.row_dims * _DIM_WORDS
        source, row_diagonal = _locate(table, at + _JOB_WORDS, job.row_dims, row)
        source += address_of(table, job.source)
        units, chunk = new_given(), new_made()
        first, others_at = _read_dim(table, columns_at), columns_at + _DIM_WORDS
        rest, value = divide(column, first.extent)
        offset, diagonal = _locate(table, others_at, job.column_dims - 1, rest)
        left = job.filled_columns - column if row < job.filled_rows else i32(0)
        offset += value * first.step
        if not dependent_launch.await_earlier_kernels():
            return
        for element in unrolled(1 if vector else elements):
            if element > 0 and value == first.extent.value:
                rest, value = rest + 1, i32(0)
                offset, diagonal = _locate(table, others_at, job.column_dims - 1, rest)
            filled = (element < left) & (value < job.filled_inner)
            filled &= row_diagonal + diagonal + value * first.diagonal == 0
            load(units, element, source + offset, filled)
            value, offset = value + 1, offset + first.step
        convert(units, 0, chunk)
        target = address_of(table, job.target) + row * job.pitch + i64(column) * made
        if tf32x3:
            rest = new_made()
            split(chunk, rest)
            store(rest, 0, target + job.rows.value * job.pitch, True)
        store(chunk, 0, target, True)

    return jit(kernel, 256, 4)
