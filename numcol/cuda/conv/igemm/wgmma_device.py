"""Multiplies a stage with Hopper's `wgmma`. A warpgroup takes 64 rows by all the tile's columns."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from numcol.cuda.conv.igemm.loader_device import swizzled
from numcol.cuda.conv.records import LINE, SLICE, WARPGROUP_ROWS, GemmConfig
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
    product = tensor_cores.warpgroup_product(gemm.factors, columns, (False, False), True)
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


@register_jitable
def _slice_offset(index: int, width: int, box_bytes: int, transposed: bool) -> int:
    """What a slice of the depth adds to a factor's descriptor. Only 16-bit factors are transposed."""
    deep = index * SLICE
    return ((deep >> 1) * width if transposed else deep // width * box_bytes + deep % width) >> 4


def _step_starter(gemm: GemmConfig) -> Callable[..., None]:
    (image_boxes, weight_boxes), (image_turned, weights_turned) = map(gemm.boxes, (0, 1)), gemm.transposed
    describe_image, describe_weight = (
        tensor_cores.describer(boxes.width, boxes.box_bytes * boxes.deep if transposed else CHUNK)
        for boxes, transposed in zip((image_boxes, weight_boxes), gemm.transposed, strict=True)
    )
    product = tensor_cores.warpgroup_product(gemm.factors, gemm.tile.columns, gemm.transposed, False)
    (image_width, weight_width), image_box, weight_box = (
        gemm.widths,
        image_boxes.box_bytes,
        weight_boxes.box_bytes,
    )
    slices, slot_bytes, tap_bytes = gemm.filled // SLICE, weight_boxes.slot_bytes, gemm.dilation * image_width
    block_bytes = tap_bytes if gemm.row_taps > 1 else WARPGROUP_ROWS * image_width
    if image_turned and gemm.row_taps == 1:
        block_bytes = image_boxes.slot_bytes * WARPGROUP_ROWS // gemm.tile.rows

    @inlined(gemm)
    def start_step(sums: Any, at: int, image: int, weight: int, block: int, tap: int, adds: bool) -> None:
        """For one block of 64 rows, and every column. Unless it `adds`, the products replace the sums."""
        rows = describe_image(image + block * block_bytes + tap * tap_bytes)
        columns = describe_weight(weight + tap * slot_bytes)
        for index in unrolled(slices):
            in_image = _slice_offset(index, i32(image_width), i32(image_box), image_turned)
            in_weights = _slice_offset(index, i32(weight_width), i32(weight_box), weights_turned)
            product(sums, at, rows, in_image, columns + in_weights, adds | (index > 0))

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
    taps = gemm.depth_taps

    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        fence()
        for tap in unrolled(taps):
            for row in unrolled(down):
                start_step(totals, row * count, image, weight, row * warps + warp >> 2, tap, True)
        commit()

    def multiply_and_add(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short = new_short()
        for turn in unrolled(i32(taps) * down):
            tap, row = turn // down, turn % down
            fence()
            start_step(short, i32(0), image, weight, row * warps + warp >> 2, tap, False)
            commit()
            wait_for_all()
            fence_operands(short)
            for index in unrolled(count):
                totals[row * count + index] = add(totals[row * count + index], short[index])

    return inlined(gemm)(multiply_and_add if gemm.promotes else multiply)


@functools.cache
def drainer(dtype: np.dtype, count: int) -> Callable[[Any], None]:
    """Its function waits for all products, after which the sums may be read."""
    fence_operands = tensor_cores.fence_operands(dtype, count)

    @inlined(dtype, count)
    def drain(totals: Any) -> None:
        wait_for_all()
        fence_operands(totals)

    return drain
