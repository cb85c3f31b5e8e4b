"""Multiplies a stage with Hopper's `wgmma`. A warpgroup takes 64 rows by all the tile's columns."""

import functools
from collections.abc import Callable
from typing import Any

from numcol.cuda.conv.igemm.loader_device import swizzled
from numcol.cuda.conv.records import LINE, SLICE, GemmConfig
from numcol.cuda.primitives import tensor_cores, vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, unrolled
from numcol.cuda.primitives.tensor_cores import commit, fence, wait_for_all
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit import scalars
from numcol.jit.primitives import inlined


def _tf32x3_multiplier(gemm: GemmConfig) -> Callable[..., None]:
    """A warp splits its 16 rows of float32 into tf32 terms in registers; packing has split the weights."""
    columns, count, slices = gemm.tile.columns, gemm.tile.columns // 2, LINE // SLICE
    product = tensor_cores.warpgroup_product(gemm.factors, columns, False, True)
    load_blocks, describe = tensor_cores.matrix_loader(False), tensor_cores.describer(LINE, CHUNK)
    new_short, new_words = vectors.number_registers(gemm.accumulator, count), registers(Int32, 4 * slices)
    fence_operands = tensor_cores.fence_operands(gemm.accumulator, count)
    fence_words = tensor_cores.fence_operands(None, 4 * slices)
    split, second_terms = tensor_cores.tf32_splitter(4 * slices), columns * LINE // CHUNK

    @inlined(gemm)
    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short, words, rest = new_short(), new_words(), new_words()
        for index in unrolled(slices):
            load_blocks(
                words, index * 4, image + swizzled(warp * 16 + (lane & 15), index * SLICE + (lane & 16))
            )
        split(words, rest)
        fence_words(words)
        fence_words(rest)
        weights = describe(weight)
        fence()
        # The small products go first, while the sums are small: tensor cores round towards zero.
        for index in unrolled(slices):
            product(short, 0, rest, index * 4, weights + (index * SLICE >> 4), index > 0)
        for index in unrolled(slices):
            product(short, 0, words, index * 4, weights + second_terms + (index * SLICE >> 4), True)
        for index in unrolled(slices):
            product(short, 0, words, index * 4, weights + (index * SLICE >> 4), True)
        commit()
        wait_for_all()
        fence_operands(short)
        for index in unrolled(count):
            totals[index] += short[index]

    return multiply


def _step_starter(gemm: GemmConfig) -> Callable[..., None]:
    box_bytes, lines, transposed, slices = gemm.box_bytes, gemm.lines, gemm.transposed, gemm.filled // SLICE
    panel, slice_lines = gemm.depth * LINE if transposed else CHUNK, SLICE // gemm.factors[0].itemsize
    describe_image, describe_weight = (tensor_cores.describer(line, panel) for line in (box_bytes, LINE))
    product = tensor_cores.warpgroup_product(gemm.factors, gemm.tile.columns, transposed, False)

    @inlined(gemm)
    def start_step(sums: Any, at: int, image: int, row: int, weight: int, adds: bool) -> None:
        """For 64 rows and every column. Unless it `adds`, the products replace the sums."""
        rows, columns = describe_image(image + row * box_bytes), describe_weight(weight)
        for index in unrolled(slices):
            deep = index * slice_lines * LINE if transposed else index * SLICE
            in_boxes = deep if transposed else deep // box_bytes * lines * box_bytes + deep % box_bytes
            product(sums, at, rows, in_boxes >> 4, columns + (deep >> 4), adds | (index > 0))

    return start_step


@functools.cache
def multiplier(gemm: GemmConfig) -> Callable[..., None]:
    """The products may still be under way when it returns."""
    if gemm.tf32x3:
        return _tf32x3_multiplier(gemm)
    (down, across), warps, dtype = gemm.tile.fragments, gemm.tile.warps_down, gemm.accumulator
    start_step, count, add = _step_starter(gemm), 4 * across, scalars.adder(dtype)
    new_short = vectors.number_registers(dtype, count)
    fence_operands = tensor_cores.fence_operands(dtype, count)
    taps, dilation, tap_bytes = gemm.taps, gemm.dilation, gemm.tile.columns * LINE

    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        fence()
        for tap in unrolled(taps):
            for row in unrolled(down):
                line = (row * warps + (warp & -4)) * 16 + tap * dilation
                start_step(totals, row * count, image, line, weight + tap * tap_bytes, True)
        commit()

    def multiply_and_add(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short = new_short()
        for turn in unrolled(i32(taps) * down):
            tap, row = turn // down, turn % down
            line = (row * warps + (warp & -4)) * 16 + tap * dilation
            fence()
            start_step(short, i32(0), image, line, weight + tap * tap_bytes, False)
            commit()
            wait_for_all()
            fence_operands(short)
            for index in unrolled(count):
                totals[row * count + index] = add(totals[row * count + index], short[index])

    return inlined(gemm)(multiply_and_add if gemm.promotes else multiply)


@functools.cache
def drainer(gemm: GemmConfig) -> Callable[[Any], None]:
    """Its function waits for all products, after which the sums may be read."""
    fence_operands = tensor_cores.fence_operands(gemm.accumulator, gemm.tile.sums_per_thread)

    @inlined(gemm)
    def drain(totals: Any) -> None:
        wait_for_all()
        fence_operands(totals)

    return drain
