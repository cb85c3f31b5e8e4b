"""The general kernels on the CPU: each thread takes a range of elements."""

import functools
import math

import numba
import numpy as np

from numcol.cpu import threads
from numcol.cpu.compiler import Compiled, compile_function
from numcol.cpu.moves import Choice
from numcol.dtypes import Reduction
from numcol.jit import general, tables
from numcol.jit.general import STATE_WORDS, read_header
from numcol.jit.primitives import I64, primitive, rename, typed
from numcol.plan import Plan

_FIRST_RECORD = tables.FIRST_RECORD
_COST = 64  # an element takes as long here as so many bytes take on a fast path


@primitive(
    typed(numba.types.CPointer(numba.int64), numba.int64),
    lambda builder, address: builder.inttoptr(address, I64.as_pointer()),
)
def _words_at(address: int) -> list[int]:
    return [0] * STATE_WORDS


@functools.cache
def _im2col(itemsize: int) -> Compiled:
    copy = general.copy_entry(itemsize)

    def kernel(
        table: int, image: int, cols: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        entries = read_header(table, _FIRST_RECORD).elements
        for entry in range(entries * thread // threads, entries * (thread + 1) // threads):
            copy(table, image, cols, entry)

    return compile_function(rename(kernel, itemsize))


@functools.cache
def _col2im(reduction: Reduction) -> Compiled:
    gather = general.gather_pixel(reduction)

    def kernel(
        table: int, cols: int, image: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        pixels = read_header(table, _FIRST_RECORD).elements
        for pixel in range(pixels * thread // threads, pixels * (thread + 1) // threads):
            gather(table, cols, image, weights, pixel, _words_at(scratch))

    return compile_function(rename(kernel, reduction))


def im2col(plan: Plan, pad: bytes, alignment: int) -> Choice:
    table = np.array(general.table(plan, plan.entries, pad), np.int64)
    work = plan.entries * _COST
    return Choice(threads.launcher(_im2col(plan.pixel_bytes), table, 0, plan.entries, work), math.inf)


def col2im(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    table = np.array(general.table(plan, plan.pixels, fill), np.int64)
    work = (plan.entries + plan.pixels) * _COST
    return Choice(threads.launcher(_col2im(reduction), table, 8 * STATE_WORDS, plan.pixels, work), math.inf)
