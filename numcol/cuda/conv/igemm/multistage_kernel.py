"""A convolution as a tiled matrix product, on any tier. A block owns a tile of rows by columns.

It steps along the depth through a ring of stages in shared memory: while one is multiplied, the copies into
the others are under way. The epilogue runs on the sums where they are, in registers.
"""

import functools
import importlib
from typing import Any

from numcol.cuda.conv.epilogue_device import tile_writer
from numcol.cuda.conv.igemm import wgmma_device
from numcol.cuda.conv.igemm.loader_device import (
    GRID_WORDS,
    MATRIX_WORDS,
    loader,
    read_grid,
    read_side,
    tile_at,
)
from numcol.cuda.conv.records import LINE, WGMMA, Loading, Multiplying, Storing, matrix_words, side_words
from numcol.cuda.conv.summation_device import carrier
from numcol.cuda.primitives import dependent_launch, runs, tensor_cores
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import rolled
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table


@inlined()
def _nothing(*arguments: Any) -> None:
    pass


@functools.cache
def build(shape: Multiplying, image: Loading, weight: Loading, storing: Storing) -> Any:
    (rows, columns, _, _, stages, blocks), (down, across) = shape.tile, shape.tile.fragments
    grid_at, depth, stage_bytes, weights_at = storing.end, shape.depth, shape.stage_bytes, rows * LINE
    image_at = grid_at + GRID_WORDS
    depth_at = image_at + MATRIX_WORDS + side_words(image.rank)
    new_image_offsets, new_image_positions, start_image, load_image = loader(image, shape, False, image_at)
    new_weight_offsets, new_weight_positions, start_weight, load_weight = loader(
        weight, shape, True, image_at + matrix_words(image.rank)
    )
    multiply = importlib.import_module(f"{__package__}.{shape.tier}_device").multiplier(shape)
    new_totals, write_tile = (
        runs.number_registers(shape.accumulator, 4 * down * across),
        tile_writer(storing, shape),
    )
    wait, hopper = runs.copy_waiter(stages - 2), shape.tier == WGMMA
    publish, settle = (tensor_cores.publish, wgmma_device.settler(shape)) if hopper else (_nothing, _nothing)
    uniform = tensor_cores.uniform if hopper else i32
    new_carried, period, carry, gather = carrier(
        shape.accumulator, 4 * down * across * shape.carries, shape.step_additions
    )

    def kernel(table: Table) -> None:
        thread = i32(cuda.threadIdx.x)
        warp, lane = uniform(thread >> 5), thread & 31
        top, left, group, split, first, steps = tile_at(read_grid(table, grid_at), i32(cuda.blockIdx.x))
        image_offsets, image_positions = new_image_offsets(), new_image_positions()
        weight_offsets, weight_positions = new_weight_offsets(), new_weight_positions()
        start_image(table, thread, top * rows, group, image_offsets, image_positions)
        start_weight(table, thread, left * columns, group, weight_offsets, weight_positions)
        if not dependent_launch.await_earlier_kernels():
            return
        for step in rolled(i32(stages) - 1):
            if step < steps:
                load_image(table, thread, first + step, step * stage_bytes, image_offsets, image_positions)
                load_weight(
                    table,
                    thread,
                    first + step,
                    step * stage_bytes + weights_at,
                    weight_offsets,
                    weight_positions,
                )
            runs.commit_copies()

        totals, carried, full, empty = new_totals(), new_carried(), i32(0), (i32(stages) - 1) * stage_bytes
        for step in rolled(steps):
            wait()
            publish()
            cuda.syncthreads()
            remaining, ahead = read_side(table, depth_at).length - (first + step) * depth, step + stages - 1
            if hopper:  # it returns at once
                multiply(totals, full, full + weights_at, warp, lane, remaining)
            if ahead < steps:
                load_image(table, thread, first + ahead, empty, image_offsets, image_positions)
                load_weight(
                    table, thread, first + ahead, empty + weights_at, weight_offsets, weight_positions
                )
            runs.commit_copies()
            if not hopper:
                multiply(totals, full, full + weights_at, warp, lane, remaining)
            settle(totals)
            if (step + 1) % period == 0:
                carry(totals, carried)
            full, empty = i32(0) if full == (i32(stages) - 1) * stage_bytes else full + stage_bytes, full
        gather(totals, carried)
        write_tile(table, totals, warp, lane, top, left, group, split)

    return toolchain.jit(kernel, shape.tile.threads, blocks)
