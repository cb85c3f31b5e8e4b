"""Hopper's warp-specialised implicit GEMM: a warp for each factor issues TMA loads, and the others multiply.

TMA's im2col mode walks the windows and supplies the padding. Blocks are persistent, so the ring of stages
fills for the next tile while this one is stored. Each stage has two mbarriers: *full*, which TMA completes,
and *empty*, at which each multiplying warp arrives.
"""

import functools
from typing import Any

from numcol.cuda.conv.epilogue_device import column_prefetcher, running_sums
from numcol.cuda.conv.igemm import wgmma_device
from numcol.cuda.conv.igemm.bulk_store_device import bulk_writer
from numcol.cuda.conv.igemm.loader_device import grid_words, matrix_places, read_grid, tile_finder
from numcol.cuda.conv.igemm.producer_device import following, producer
from numcol.cuda.conv.igemm.ring import BARRIER_BYTES, EMPTY_AT, FETCHED_AT, MOST_STAGES, images_at
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS, maps_at
from numcol.cuda.conv.igemm.tile_writer_device import tile_writer
from numcol.cuda.conv.records import Feed, GemmConfig, Storing
from numcol.cuda.primitives import dependent_launch, tensor_cores, tma
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import no_op, rolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.tables import Divisor, Table, words_in


@functools.cache
def build(gemm: GemmConfig, image: Feed, weight: Feed, storing: Storing) -> Any:
    warps, grid_at, first_image = (
        gemm.tile.warps_down,
        storing.end,
        images_at(gemm, bool(storing.exchange)),
    )
    image_at = grid_at + grid_words(gemm)
    weight_at = matrix_places(image_at, image.rank)[2]
    run_at = matrix_places(weight_at, weight.rank)[2]
    in_bulk = gemm.stores_in_bulk
    first_map = maps_at(run_at + in_bulk * words_in(Divisor))
    produce_image, of_image = producer(gemm, 0, image, grid_at, image_at, first_map, first_image)
    produce_weights, of_weights = producer(gemm, 1, weight, grid_at, weight_at, first_map + MAP_WORDS, 0)
    find_tile = tile_finder(gemm.skips)[0]
    if in_bulk:
        fetch, write_in_bulk = bulk_writer(storing, gemm, run_at, first_map + 2 * MAP_WORDS)
        write_tile = no_op
    else:
        fetch = write_in_bulk = no_op
        write_tile = tile_writer(storing, gemm, BARRIER_BYTES)
    fetches, columns, skips = gemm.fetches > 0, gemm.tile.columns, gemm.skips
    prefetch_columns = column_prefetcher(storing, columns)
    multiply, drain = (
        wgmma_device.multiplier(gemm),
        wgmma_device.drainer(gemm.accumulator, gemm.tile.sums_per_thread),
    )
    compensated, overlaps = gemm.compensated, not gemm.promotes
    new_totals, new_earlier, period, compensate, conclude = running_sums(
        gemm.accumulator, gemm.tile.sums_per_thread, compensated, gemm.step_additions
    )
    image_bytes, weight_bytes = (gemm.boxes(factor).stage_bytes for factor in (0, 1))

    def kernel(table: Table) -> None:
        thread, grid = i32(cuda.threadIdx.x), read_grid(table, grid_at)
        warp, lane = tensor_cores.uniform(thread >> 5), thread & 31
        if thread < MOST_STAGES:
            tma.create(thread * 8, 2)
            tma.create(thread * 8 + EMPTY_AT, warps)
            if fetches:
                tma.create(thread * 8 + FETCHED_AT, 1)
            tensor_cores.proxy_fence()
        cuda.syncthreads()
        index, blocks, stage, phase = i32(cuda.blockIdx.x), i32(cuda.gridDim.x), i32(0), i32(0)
        if warp == warps:
            produce_image(table, of_image(), index, blocks, lane)
            return
        if warp > warps:
            produce_weights(table, of_weights(), index, blocks, lane)
            return

        if not dependent_launch.await_earlier_kernels():
            return
        parity, is_first = i32(0), thread & 127 == 0  # of its warpgroup
        while index < grid.tiles:
            tile = find_tile(table, grid_at, index)
            top, left, group, split, _, steps, _ = tile
            prefetch_columns(table, group, left * columns, thread)
            totals, earlier, last = new_totals(), new_earlier(), stage
            drain(totals)
            for step in rolled(steps):
                weights = grid.weights_at + (step if grid.resident != 0 else stage) * weight_bytes
                tma.wait(stage * 8, phase)
                multiply(totals, first_image + stage * image_bytes, weights, warp, lane, i32(0))
                tensor_cores.wait_for_earlier()
                if (lane == 0) & ((step > 0) | (not overlaps)):
                    tma.arrive((last if overlaps else stage) * 8 + EMPTY_AT)
                if fetches & is_first & (step == steps - 1 >> 1):  # the last tile has had time to leave
                    fetch(table, warp, tile)
                if compensated and (step + 1) % period == 0:
                    drain(totals)
                    compensate(totals, earlier)
                last = stage
                stage, phase = following(stage, phase, grid.ring)
            drain(totals)
            if (lane == 0) & overlaps & (steps > 0):
                tma.arrive(last * 8 + EMPTY_AT)
            if skips & fetches & is_first & (steps == 0):
                fetch(table, warp, tile)
            conclude(totals, earlier)
            write_tile(table, totals, warp, lane, top, left, group, split)
            write_in_bulk(table, totals, warp, lane, tile, parity)
            index, parity = index + blocks, 1 - parity
        if in_bulk:
            tma.wait_for_stores()

    return jit(kernel, gemm.tile.threads + LOADER_THREADS, gemm.tile.blocks)
