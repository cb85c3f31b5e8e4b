"""Multiplies a stage with ordinary multiply-adds, for any dtype and any GPU.

A thread owns the sums that tensor cores would give it, so that all op classes share the epilogue.
"""

import functools
from collections.abc import Callable
from typing import Any

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.igemm.loader_device import element_place
from numcol.cuda.conv.records import GemmConfig
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit import scalars
from numcol.jit.primitives import inlined


@functools.cache
def multiplier(gemm: GemmConfig) -> Callable[..., None]:
    dtype, (down, across), warps_down = gemm.accumulator, gemm.tile.fragments, gemm.tile.warps_down
    depth = gemm.depth
    each = 1 if gemm.transposed else CHUNK // dtype.itemsize
    place = element_place(dtype.itemsize, gemm.transposed)
    load = vectors.accesses(dtype.itemsize, each).load_shared
    new_row, new_columns = (vectors.unit_registers(dtype.itemsize, each * count) for count in (1, 2 * across))
    decode, multiply_add = scalars.decoder(dtype, dtype), scalars.multiply_add(dtype)

    @inlined(gemm)
    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        """`left` is what remains of the depth."""
        top, first = warp % warps_down * 16 + (lane >> 2), warp // warps_down * across * 8 + (lane & 3) * 2
        row, columns = new_row(), new_columns()
        for turn in rolled(ceil_div(min(left, depth), i32(each))):
            for column in unrolled(i32(across) * 2):
                own = first + (column >> 1) * 8 + (column & 1)
                load(columns, column * each, weight + place(own, turn * each))
            for half in unrolled(i32(down) * 2):
                load(row, 0, image + place(top + (half >> 1) * warps_down * 16 + (half & 1) * 8, turn * each))
                for deep in unrolled(each):
                    pixel = decode(row[deep])
                    for column in unrolled(i32(across) * 2):
                        at = ((half >> 1) * across + (column >> 1)) * 4 + (half & 1) * 2 + (column & 1)
                        totals[at] = multiply_add(pixel, decode(columns[column * each + deep]), totals[at])

    return multiply
