"""An implicit GEMM whose threads load the tiles, for any op class. A block owns one tile of the result.

It steps along the depth through a ring of stages in shared memory: while one is multiplied, the copies into
the others are under way. The epilogue runs on the sums in registers.
"""

import functools
from typing import Any

from numcol.cuda.conv.epilogue_device import running_sums
from numcol.cuda.conv.igemm import warp_device, wgmma_device
from numcol.cuda.conv.igemm.loader_device import grid_words, loader, matrix_places, read_side, tile_finder
from numcol.cuda.conv.igemm.tile_writer_device import tile_writer
from numcol.cuda.conv.records import LINE, WGMMA, GemmConfig, Loading, Storing
from numcol.cuda.primitives import dependent_launch, tensor_cores, vectors
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import no_op, rolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.tables import Table


@functools.cache
def build(gemm: GemmConfig, image: Loading, weight: Loading, storing: Storing) -> Any:
    rows, columns, _, _, stages, blocks = gemm.tile
    grid_at, depth, stage_bytes, weights_at = storing.end, gemm.depth, gemm.stage_bytes, rows * LINE
    image_at = grid_at + grid_words(gemm)
    _, depth_at, weight_at = matrix_places(image_at, image.rank)
    new_image_offsets, new_image_positions, start_image, load_image = loader(image, gemm, False, image_at)
    new_weight_offsets, new_weight_positions, start_weight, load_weight = loader(
        weight, gemm, True, weight_at
    )
    write_tile, exchanges = tile_writer(storing, gemm, 0), bool(storing.exchange)
    find_tile, find_step = tile_finder(gemm.skips)
    wait, hopper = vectors.copy_waiter(stages - 2), gemm.op_class == WGMMA
    multiply = (wgmma_device if hopper else warp_device).multiplier(gemm)
    proxy_fence, drain = (
        (tensor_cores.proxy_fence, wgmma_device.drainer(gemm.accumulator, gemm.tile.sums_per_thread))
        if hopper
        else (no_op, no_op)
    )
    uniform = tensor_cores.uniform if hopper else i32
    new_totals, new_earlier, period, compensate, conclude = running_sums(
        gemm.accumulator, gemm.tile.sums_per_thread, gemm.compensated, gemm.step_additions
    )

    def kernel(table: Table) -> None:
        thread = i32(cuda.threadIdx.x)
        warp, lane = uniform(thread >> 5), thread & 31
        tile = find_tile(table, grid_at, i32(cuda.blockIdx.x))
        top, left, group, split, _, steps, _ = tile
        image_state = new_image_offsets(), new_image_positions()
        weight_state = new_weight_offsets(), new_weight_positions()
        start_image(table, thread, top * rows, group, image_state)
        start_weight(table, thread, left * columns, group, weight_state)
        if not dependent_launch.await_earlier_kernels():
            return
        for step in rolled(i32(stages) - 1):
            if step < steps:
                loaded = find_step(table, grid_at, tile, step)
                load_image(table, thread, loaded, step * stage_bytes, image_state)
                load_weight(table, thread, loaded, step * stage_bytes + weights_at, weight_state)
            vectors.commit_copies()

        totals, earlier, full, empty = new_totals(), new_earlier(), i32(0), (i32(stages) - 1) * stage_bytes
        for step in rolled(steps):
            wait()
            proxy_fence()
            cuda.syncthreads()
            remaining = read_side(table, depth_at).length - find_step(table, grid_at, tile, step) * depth
            if hopper:  # `wgmma` is asynchronous, so it goes before the loads
                multiply(totals, full, full + weights_at, warp, lane, remaining)
            if step + stages - 1 < steps:
                loaded = find_step(table, grid_at, tile, step + stages - 1)
                load_image(table, thread, loaded, empty, image_state)
                load_weight(table, thread, loaded, empty + weights_at, weight_state)
            vectors.commit_copies()
            if not hopper:
                multiply(totals, full, full + weights_at, warp, lane, remaining)
            drain(totals)
            if (step + 1) % period == 0:
                compensate(totals, earlier)
            full, empty = i32(0) if full == (i32(stages) - 1) * stage_bytes else full + stage_bytes, full
        conclude(totals, earlier)
        if exchanges:  # in the stages' place
            cuda.syncthreads()
        write_tile(table, totals, warp, lane, top, left, group, split)

    return jit(kernel, gemm.tile.threads, blocks)
