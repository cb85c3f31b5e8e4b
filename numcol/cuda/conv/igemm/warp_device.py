"""Multiplies a stage warp by warp: with `mma.sync` (compute capability 8.0 up), or plain multiply-adds."""

import functools
from collections.abc import Callable
from typing import Any

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.igemm.loader_device import element_place
from numcol.cuda.conv.records import LINE, SIMT, SLICE, GemmConfig
from numcol.cuda.primitives import tensor_cores, vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.primitives.tensor_cores import load_word
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit import scalars
from numcol.jit.primitives import inlined


def _simt_multiplier(gemm: GemmConfig) -> Callable[..., None]:
    """A thread owns the sums that tensor cores would give it, so that all op classes share the epilogue."""
    dtype, (down, across), warps_down = gemm.accumulator, gemm.tile.fragments, gemm.tile.warps_down
    depth = gemm.depth
    each = 1 if gemm.transposed[0] else CHUNK // dtype.itemsize
    place = element_place(dtype.itemsize, gemm.transposed[0])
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


@functools.cache
def multiplier(gemm: GemmConfig) -> Callable[..., None]:
    if gemm.op_class == SIMT:
        return _simt_multiplier(gemm)
    (down, across), warps_down, transposed = gemm.tile.fragments, gemm.tile.warps_down, gemm.transposed[0]
    itemsize = gemm.factors[0].itemsize
    slices, half, by_words = LINE // SLICE, SLICE // itemsize // 2, transposed and itemsize == 4
    place, load_blocks = element_place(itemsize, transposed), tensor_cores.matrix_loader(transposed)
    new_rows, new_columns = registers(Int32, 4), registers(Int32, 2 * across)
    product, tf32x3, promotes = tensor_cores.warp_product(gemm.factors), gemm.tf32x3, gemm.promotes
    split_rows, split_columns = (tensor_cores.tf32_splitter(count) for count in (4, 2 * across))
    new_short, add = vectors.number_registers(gemm.accumulator, 4), scalars.adder(gemm.accumulator)

    @inlined(itemsize, transposed)
    def load(words: list[int], at: int, tile: int, first: int, deep: int, lane: int, of_rows: bool) -> None:
        """Loads a slice of 16 rows or columns as four 8x8 matrices, in the order that `mma` takes."""
        if by_words:  # `ldmatrix` cannot transpose words. This order of the depth has no bank conflict
            for block in unrolled(4):
                further, deeper = (block & 1, block >> 1) if of_rows else (block >> 1, block & 1)
                words[at + block] = load_word(
                    tile + place(first + further * 8 + (lane >> 2), deep + (lane & 3) * 2 + deeper)
                )
        else:
            further, deeper = (lane >> 3 & 1, lane >> 4) if of_rows else (lane >> 4, lane >> 3 & 1)
            sideways, downwards = (i32(0), lane & 7) if transposed else (lane & 7, i32(0))
            load_blocks(
                words, at, tile + place(first + further * 8 + sideways, deep + deeper * half + downwards)
            )

    @inlined(gemm)
    def add_short_sums(totals: Any, at: int, a: Any, a_rest: Any, b: Any, b_rest: Any, b_at: int) -> None:
        short = new_short()
        if tf32x3:  # the small products first: tensor cores round towards zero
            product(short, 0, a_rest, 0, b, b_at)
            product(short, 0, a, 0, b_rest, b_at)
        product(short, 0, a, 0, b, b_at)
        for index in unrolled(4):
            totals[at + index] = add(totals[at + index], short[index])

    @inlined(gemm)
    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        top, first = warp % warps_down * 16, warp // warps_down * across * 8
        rows, columns, rest_of_rows, rest_of_columns = new_rows(), new_columns(), new_rows(), new_columns()
        for turn in unrolled(slices):
            for pair in unrolled(i32(across) >> 1):
                load(columns, pair * 4, weight, first + pair * 16, turn * half * 2, lane, False)
            if tf32x3:
                split_columns(columns, rest_of_columns)
            for row in unrolled(down):
                load(rows, i32(0), image, top + row * warps_down * 16, turn * half * 2, lane, True)
                if tf32x3:
                    split_rows(rows, rest_of_rows)
                for column in unrolled(across):
                    at = (row * across + column) * 4
                    if promotes:
                        add_short_sums(totals, at, rows, rest_of_rows, columns, rest_of_columns, column * 2)
                    else:
                        product(totals, at, rows, 0, columns, column * 2)

    return multiply
