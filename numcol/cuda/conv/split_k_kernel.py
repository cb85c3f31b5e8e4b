"""The split-K reduction: adds up partial sums, always in the same order, and applies the epilogue.

Several threads share a long list of splits, and combine their sums in shared memory.
"""

import functools
from typing import Any

from numba import types

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.epilogue_device import mover, read_target, recomputer, row_finder, writer
from numcol.cuda.conv.records import SplitKHeader, Storing
from numcol.cuda.primitives import dependent_launch, vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import scalars
from numcol.jit.tables import Table, divide, reader, word, words_in
from numcol.ops.program import WORKSPACE

_read_header = reader(SplitKHeader, Int32)
_IN_FLIGHT = 8  # loads of a thread


@functools.cache
def build(storing: Storing) -> Any:
    dtype, lanes, at = storing.output_stage.accumulator, storing.lanes, storing.end
    recomputes = bool(storing.recompute)
    partials_at, vector_bytes = at + words_in(SplitKHeader), lanes * dtype.itemsize
    (new_offsets, find_row, finish, *_), recompute = writer(storing), recomputer(storing)
    new_partial, find_partial = registers(types.int64, 1), row_finder(storing.first_record, partials_at, 1)
    load = mover(dtype.itemsize, lanes, True, False, storing.first_record, partials_at)
    new_units = vectors.unit_registers(dtype.itemsize, lanes)
    new_totals = vectors.number_registers(dtype, lanes)
    decode, encode = scalars.decoder(dtype, dtype), vectors.encoder(dtype, dtype, lanes)
    add = scalars.adder(dtype)
    *_, load_shared, store_shared = vectors.accesses(dtype.itemsize, min(lanes, CHUNK // dtype.itemsize))

    def kernel(table: Table) -> None:
        job, thread = _read_header(table, at), i32(cuda.threadIdx.x)
        way, item = divide(thread, job.width)
        item += i32(cuda.blockIdx.x) * job.width.value
        wanted, (item, near_row) = item < job.items, divide(item, job.near_rows)
        row, vector = divide(item, job.vectors)
        row = row * job.near_rows.value + near_row
        partial, offsets, units, totals = new_partial(), new_offsets(), new_units(), new_totals()
        find_partial(table, row, i32(0), i32(0), partial)
        if not dependent_launch.await_earlier_kernels():
            return
        for turn in rolled(ceil_div(job.splits, job.ways * _IN_FLIGHT)):
            short = new_totals()  # a long list errs less when it is summed in blocks
            for ahead in unrolled(_IN_FLIGHT):
                split = (turn * _IN_FLIGHT + ahead) * job.ways + way
                address = (
                    word(table, WORKSPACE) + partial[0] + split * read_target(table, partials_at).split_step
                )
                load(table, units, address, vector * lanes, wanted & (split < job.splits))
                for lane in unrolled(lanes):
                    short[lane] = add(short[lane], decode(units[lane]))
            for lane in unrolled(lanes):
                totals[lane] = add(totals[lane], short[lane])
        if vector_bytes <= CHUNK and job.ways > 1:
            encode(totals, units)
            store_shared(units, 0, thread * vector_bytes)
            cuda.syncthreads()
            if way > 0:
                return
            for other in rolled(job.ways - 1):
                load_shared(units, 0, (thread + (other + 1) * job.width.value) * vector_bytes)
                for lane in unrolled(lanes):
                    totals[lane] = add(totals[lane], decode(units[lane]))
        find_row(table, row, i32(0), i32(0), offsets)
        finish(table, offsets, vector * lanes, wanted, totals)
        has_nan = False
        for lane in unrolled(lanes):
            has_nan |= totals[lane] != totals[lane]
        for lane in rolled(lanes if recomputes and has_nan and wanted else 0):
            recompute(table, row, i32(0), vector * lanes + lane)

    return jit(kernel, 256, 2)
