"""Hopper's warp-specialised implicit GEMM: one thread issues TMA loads, and the other warps multiply.

TMA's im2col mode walks the windows and supplies the padding. Blocks are persistent, so the ring of stages
fills for the next tile while this one is stored. Each stage has two mbarriers: *full*, which TMA completes,
and *empty*, at which each multiplying warp arrives.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.cuda.conv.epilogue_device import running_sums, tile_writer
from numcol.cuda.conv.igemm import wgmma_device
from numcol.cuda.conv.igemm.loader_device import (
    GRID_WORDS,
    matrix_places,
    read_grid,
    read_matrix,
    read_side,
    splitter,
    tile_at,
)
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS, maps_at
from numcol.cuda.conv.records import LINE, GemmConfig, Storing
from numcol.cuda.primitives import dependent_launch, tensor_cores, tma
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table, divide

_PAST_THE_END = 2**30  # a channel for which TMA loads zeros


@register_jitable
def _following(stage: int, phase: int, ring: int) -> tuple[int, int]:
    return (i32(0), 1 - phase) if stage + 1 == ring else (stage + 1, phase)


def _stage_filler(gemm: GemmConfig, rank: int, at: int) -> Callable[..., None]:
    """Here offsets are TMA coordinates: a window's is its image, and a tap's its channel. Weights are loaded
    only if the stage's are `stale`."""
    (rows, columns), depth, box_bytes = gemm.tile[:2], gemm.depth, gemm.box_bytes
    rows_at, depth_at, weight_at = matrix_places(at, rank)
    filters_at, weight_depth_at, end = matrix_places(weight_at, 0)
    first_map, split = maps_at(end), splitter(rank, False)
    copy_windows = tma.copier(first_map, rank + 2, True)
    copy_box = tma.copier(first_map + MAP_WORDS, 2 if gemm.transposed else 5, False)
    new_positions, new_zeros = registers(Int32, rank), registers(Int32, 3)
    lines, taps, terms = gemm.lines, gemm.taps, gemm.weight_terms
    boxes, elements = gemm.filled // box_bytes, box_bytes // gemm.factors[0].itemsize

    def along_depth(
        table: Table, stage: int, barrier: int, top: int, left: int, group: int, step: int, stale: bool
    ) -> None:
        corner, tap, zeros = new_positions(), new_positions(), new_zeros()
        image = i32(split(table, rows_at, top, corner, i32(0)))
        for index in unrolled(boxes):
            deep = step * depth + index * elements
            channel = i32(
                split(table, depth_at, deep, tap, i32(0)) + group * read_matrix(table, at).group_step
            )
            channel = channel if deep < read_side(table, depth_at).length else i32(_PAST_THE_END)
            copy_windows(stage + index * lines * box_bytes, barrier, channel, corner, image, tap)
        if not stale:
            return
        first_filter = left + i32(group * read_matrix(table, weight_at).group_step)
        side = read_side(table, weight_depth_at)
        rest, near = divide(step * depth, side.inner)
        for slot in unrolled(i32(taps) * terms):
            deep = (rest * taps + slot // terms) * side.inner.value + near
            row = first_filter + slot % terms * read_side(table, filters_at).length
            copy_box(stage + (slot * columns + lines) * LINE, barrier, deep, zeros, row >> 5, zeros)

    def across_depth(
        table: Table, stage: int, barrier: int, top: int, left: int, group: int, step: int, stale: bool
    ) -> None:
        corner, tap = new_positions(), new_positions()
        image = i32(split(table, depth_at, step * depth, corner, i32(0)))
        for panel in unrolled(i32(rows) // depth):
            channel = (
                split(table, rows_at, top + panel * depth, tap, i32(0))
                + group * read_matrix(table, at).group_step
            )
            copy_windows(stage + panel * depth * LINE, barrier, i32(channel), corner, image, tap)
        first_filter = left + i32(group * read_matrix(table, weight_at).group_step)
        for panel in unrolled(i32(columns) // depth):
            place = stage + (panel * depth + rows) * LINE
            copy_box(place, barrier, first_filter + panel * depth, tap, step * depth, tap)

    return inlined(gemm, rank, at)(across_depth if gemm.transposed else along_depth)


@functools.cache
def build(gemm: GemmConfig, rank: int, storing: Storing) -> Any:
    rows, columns, warps, _, stages, blocks = gemm.tile
    grid_at, stage_bytes, weights_at = storing.end, gemm.stage_bytes, gemm.lines * LINE
    full, empty = stages * stage_bytes, stages * (stage_bytes + 8)
    fill, write_tile = _stage_filler(gemm, rank, grid_at + GRID_WORDS), tile_writer(storing, gemm)
    multiply, drain = wgmma_device.multiplier(gemm), wgmma_device.drainer(gemm)
    compensated = gemm.compensated
    new_totals, new_earlier, period, compensate, conclude = running_sums(
        gemm.accumulator, gemm.tile.sums_per_thread, compensated, gemm.step_additions
    )
    overlaps, image_bytes = not gemm.promotes, gemm.lines * gemm.filled
    weight_bytes = stage_bytes - weights_at

    def kernel(table: Table) -> None:
        thread, grid = i32(cuda.threadIdx.x), read_grid(table, grid_at)
        warp, lane = tensor_cores.uniform(thread >> 5), thread & 31
        if thread < stages:
            tma.create(thread * 8 + full, 1)
            tma.create(thread * 8 + empty, warps)
            tensor_cores.proxy_fence()
        cuda.syncthreads()
        if not dependent_launch.await_earlier_kernels():
            return
        index, stage, phase = i32(cuda.blockIdx.x), i32(0), i32(0)
        if warp == warps:  # the producer
            held, due = i32(-1), i32(0)  # whose weights are resident, and the steps that must still load
            while (lane == 0) & (index < grid.tiles):
                top, left, group, _, first, steps = tile_at(grid, index)
                if held != group * grid.columns.value + left:
                    held, due = group * grid.columns.value + left, grid.lap
                for step in rolled(steps):
                    tma.wait(stage * 8 + empty, 1 - phase)
                    tma.expect(stage * 8 + full, image_bytes + weight_bytes if due > 0 else image_bytes)
                    place, barrier = stage * stage_bytes, stage * 8 + full
                    fill(table, place, barrier, top * rows, left * columns, group, first + step, due > 0)
                    due -= 1
                    stage, phase = _following(stage, phase, grid.ring)
                index += i32(cuda.gridDim.x)
            return

        while index < grid.tiles:
            top, left, group, split, _, steps = tile_at(grid, index)
            totals, earlier, last = new_totals(), new_earlier(), stage
            drain(totals)
            for step in rolled(steps):
                tma.wait(stage * 8 + full, phase)
                multiply(totals, stage * stage_bytes, stage * stage_bytes + weights_at, warp, lane, i32(0))
                tensor_cores.wait_for_earlier()
                if (lane == 0) & ((step > 0) | (not overlaps)):
                    tma.arrive((last if overlaps else stage) * 8 + empty)
                if compensated and (step + 1) % period == 0:
                    drain(totals)
                    compensate(totals, earlier)
                last = stage
                stage, phase = _following(stage, phase, grid.ring)
            drain(totals)
            if (lane == 0) & overlaps:
                tma.arrive(last * 8 + empty)
            conclude(totals, earlier)
            write_tile(table, totals, warp, lane, top, left, group, split)
            index += i32(cuda.gridDim.x)

    return jit(kernel, gemm.tile.threads + LOADER_THREADS, blocks)
