"""Transposes each filter where it lies, from taps by channels to channels by taps. A block takes one."""

import functools
from typing import Any

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import TapsLastHeader
from numcol.cuda.primitives import dependent_launch, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.tables import Table, divide, reader, word
from numcol.ops.program import FIRST_OPERAND, RESULT

_read_header = reader(TapsLastHeader, Int32, FIRST_OPERAND)
_IN_FLIGHT = 4  # loads of a thread


@functools.cache
def build(itemsize: int) -> Any:
    elements, new_words = CHUNK // itemsize, vectors.unit_registers(4, 4 * _IN_FLIGHT)
    load, put = vectors.accesses(4, 4).load, vectors.accesses(4, 1).store_shared
    take, store = vectors.accesses(itemsize, 1).load_shared, vectors.accesses(itemsize, elements).store
    new_chunk = vectors.unit_registers(itemsize, elements)

    def kernel(table: Table) -> None:
        job, thread, threads = _read_header(table), i32(cuda.threadIdx.x), i32(cuda.blockDim.x)
        first = word(table, RESULT) + i64(cuda.blockIdx.x) * job.chunks * CHUNK
        words, units = new_words(), new_chunk()
        if not dependent_launch.await_earlier_kernels():
            return
        for turn in rolled(ceil_div(job.chunks, threads * _IN_FLIGHT)):
            for ahead in unrolled(_IN_FLIGHT):
                chunk = (turn * _IN_FLIGHT + ahead) * threads + thread
                load(words, ahead * 4, first + chunk * CHUNK, chunk < job.chunks)
            for ahead in unrolled(_IN_FLIGHT):
                tap, within = divide((turn * _IN_FLIGHT + ahead) * threads + thread, job.tap_chunks)
                if tap < job.taps.value:
                    for index in unrolled(4):
                        put(words, ahead * 4 + index, tap * job.pitch + within * CHUNK + index * 4)
        cuda.syncthreads()
        for turn in rolled(ceil_div(job.chunks - thread, threads)):
            chunk = turn * threads + thread
            for element in unrolled(elements):
                channel, tap = divide(chunk * elements + element, job.taps)
                take(units, element, tap * job.pitch + channel * itemsize)
            store(units, 0, first + chunk * CHUNK, True)

    return jit(kernel, 256, 4)
