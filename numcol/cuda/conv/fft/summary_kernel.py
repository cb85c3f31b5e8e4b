"""Runs one of the `steps`, with a block of threads for each index, and folds the threads' summaries into one.

They are folded in a fixed order, so what is decided from them is the same in every run.
"""

import functools
import struct
from typing import Any

from llvmlite import ir
from numba import types

from numcol.cuda.conv.fft.steps import FIELDS, SUMS
from numcol.cuda.primitives import dependent_launch, shared
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import unrolled
from numcol.cuda.runtime.toolchain import cuda
from numcol.cuda.twins.block import load_shared, store_shared
from numcol.jit.arguments import unpacker
from numcol.jit.primitives import jitable, primitive, typed
from numcol.jit.tables import Table, word
from numcol.ops.algorithm import Signature

_DOUBLE = struct.Struct("d")


@primitive(typed(types.float64, Int32), functools.partial(shared.emit_load_shared, kind=ir.DoubleType()))
def _load(at: int) -> float:
    return float(_DOUBLE.unpack(load_shared(at, _DOUBLE.size))[0])


@primitive(typed(types.none, Int32, types.float64), shared.emit_store_shared)
def _store(at: int, value: float) -> None:
    store_shared(at, _DOUBLE.pack(value))


@functools.cache
def build(signature: Signature, at: int, summarises: bool) -> Any:
    """After `at` words of addresses, the table has the first index and the number of threads, a power of two.
    The first argument is where the summaries go."""
    step, unpack = jitable(signature.body), unpacker(signature.kind, Int32)

    @cuda.jit
    def kernel(table: Table) -> None:
        thread, threads = i32(cuda.threadIdx.x), i32(word(table, at + 1))
        index, summaries, arguments = unpack(table, at + 2, table, i32(cuda.blockIdx.x + word(table, at)))
        if not dependent_launch.await_earlier_kernels():
            return
        summary = step(index, thread, threads, *arguments)
        if not summarises:
            return
        for field in unrolled(FIELDS):
            _store(8 * (field * threads + thread), summary[i64(field)])
        half = threads >> 1
        while half > 0:
            cuda.syncthreads()
            if thread < half:
                for field in unrolled(FIELDS):
                    own = 8 * (field * threads + thread)
                    first, second = _load(own), _load(own + 8 * half)
                    _store(own, first + second if field < SUMS else max(first, second))
            half >>= 1
        if thread == 0:
            for field in unrolled(FIELDS):
                summaries[index, field] = _load(8 * field * threads)

    return kernel
