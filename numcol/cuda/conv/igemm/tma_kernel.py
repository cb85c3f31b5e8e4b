"""Hopper's fastest convolution: one thread keeps the copy engine busy, and the other warps only multiply.

The engine walks the windows and fills in the padding itself, at about four cycles a window. Where that would
hold up the tensor cores, it walks whole padded rows, and the taps along them read the same lines, shifted.

Blocks stay and take tile after tile, so the ring of stages fills for the next tile while the last one's sums
are being stored. Each stage has two barriers: *full*, which the engine reports to, and *empty*, which each
multiplying warp does.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.cuda.conv.epilogue_device import tile_writer
from numcol.cuda.conv.igemm import wgmma_device
from numcol.cuda.conv.igemm.loader_device import (
    GRID_WORDS,
    MATRIX_WORDS,
    read_grid,
    read_matrix,
    read_side,
    splitter,
    tile_at,
)
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS, maps_at
from numcol.cuda.conv.records import LINE, Multiplying, Storing, matrix_words, side_words
from numcol.cuda.conv.summation_device import carrier
from numcol.cuda.primitives import dependent_launch, runs, tensor_cores, tma
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.divisors import divide
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table

_PAST_THE_END = 2**30  # a channel at which the engine finds zeros


@register_jitable
def _following(stage: int, phase: int, ring: int) -> tuple[int, int]:
    return (i32(0), 1 - phase) if stage + 1 == ring else (stage + 1, phase)


def _stage_filler(shape: Multiplying, rank: int, at: int) -> Callable[..., None]:
    """Here the matrices' steps count coordinates: a window's offset is its image, and a tap's its channel."""
    (rows, columns), depth, piece = shape.tile[:2], shape.depth, shape.piece
    rows_at, depth_at, weight_at = (
        at + MATRIX_WORDS,
        at + MATRIX_WORDS + side_words(rank),
        at + matrix_words(rank),
    )
    first_map, split = maps_at(weight_at + matrix_words(0)), splitter(rank, False)
    copy_windows = tma.copier(first_map, rank + 2, True)
    copy_box = tma.copier(first_map + MAP_WORDS, 2 if shape.transposed else 5, False)
    new_positions, new_zeros = registers(Int32, rank), registers(Int32, 3)
    lines, taps, weight_depth_at = shape.lines, shape.taps, weight_at + MATRIX_WORDS + side_words(0)
    terms = shape.weight_terms
    pieces, elements = shape.filled // piece, piece // shape.factors[0].itemsize

    def along_depth(
        table: Table, stage: int, barrier: int, top: int, left: int, group: int, step: int, stale: bool
    ) -> None:
        corner, tap, zeros = new_positions(), new_positions(), new_zeros()
        image = i32(split(table, rows_at, top, corner, i32(0)))
        for index in unrolled(pieces):
            deep = step * depth + index * elements
            channel = i32(
                split(table, depth_at, deep, tap, i32(0)) + group * read_matrix(table, at).group_step
            )
            channel = channel if deep < read_side(table, depth_at).length else i32(_PAST_THE_END)
            copy_windows(stage + index * lines * piece, barrier, channel, corner, image, tap)
        if not stale:
            return
        first_filter = left + i32(group * read_matrix(table, weight_at).group_step)
        side = read_side(table, weight_depth_at)
        rest, near = divide(step * depth, side.inner)
        for slot in unrolled(i32(taps) * terms):
            deep = (rest * taps + slot // terms) * side.inner.value + near
            row = first_filter + slot % terms * read_side(table, weight_at + MATRIX_WORDS).length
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
            copy_box(
                stage + (panel * depth + rows) * LINE,
                barrier,
                first_filter + panel * depth,
                tap,
                step * depth,
                tap,
            )

    return inlined(shape, rank, at)(across_depth if shape.transposed else along_depth)


@functools.cache
def build(shape: Multiplying, rank: int, storing: Storing) -> Any:
    (rows, columns, warps, _, stages, blocks), (down, across) = shape.tile, shape.tile.fragments
    grid_at, stage_bytes, weights_at = storing.end, shape.stage_bytes, shape.lines * LINE
    full, empty = stages * stage_bytes, stages * (stage_bytes + 8)
    fill, write_tile = _stage_filler(shape, rank, grid_at + GRID_WORDS), tile_writer(storing, shape)
    multiply, settle = wgmma_device.multiplier(shape), wgmma_device.settler(shape)
    new_totals = runs.number_registers(shape.accumulator, 4 * down * across)
    carries = shape.carries
    new_carried, period, carry, gather = carrier(
        shape.accumulator, 4 * down * across * carries, shape.step_additions
    )
    overlaps, image_bytes, weight_bytes = (
        not shape.promotes,
        shape.lines * shape.filled,
        stage_bytes - weights_at,
    )

    def kernel(table: Table) -> None:
        thread, grid = i32(cuda.threadIdx.x), read_grid(table, grid_at)
        warp, lane = tensor_cores.uniform(thread >> 5), thread & 31
        if thread < stages:
            tma.create(thread * 8 + full, 1)
            tma.create(thread * 8 + empty, warps)
            tensor_cores.publish()
        cuda.syncthreads()
        if not dependent_launch.await_earlier_kernels():
            return
        index, stage, phase = i32(cuda.blockIdx.x), i32(0), i32(0)
        if warp == warps:
            held, due = i32(-1), i32(0)
            while (lane == 0) & (index < grid.tiles):
                top, left, group, _, first, steps = tile_at(grid, index)
                if held != group * grid.columns.value + left:
                    held, due = group * grid.columns.value + left, grid.lap
                for step in rolled(steps):
                    tma.wait(stage * 8 + empty, 1 - phase)
                    tma.expect(stage * 8 + full, image_bytes + weight_bytes if due > 0 else image_bytes)
                    fill(
                        table,
                        stage * stage_bytes,
                        stage * 8 + full,
                        top * rows,
                        left * columns,
                        group,
                        first + step,
                        due > 0,
                    )
                    due -= 1
                    stage, phase = _following(stage, phase, grid.ring)
                index += i32(cuda.gridDim.x)
            return

        while index < grid.tiles:
            top, left, group, split, _, steps = tile_at(grid, index)
            totals, carried, last = new_totals(), new_carried(), stage
            settle(totals)
            for step in rolled(steps):
                tma.wait(stage * 8 + full, phase)
                multiply(totals, stage * stage_bytes, stage * stage_bytes + weights_at, warp, lane, i32(0))
                tensor_cores.wait_for_earlier()
                if (lane == 0) & ((step > 0) | (not overlaps)):
                    tma.arrive((last if overlaps else stage) * 8 + empty)
                if carries and (step + 1) % period == 0:
                    settle(totals)
                    carry(totals, carried)
                last = stage
                stage, phase = _following(stage, phase, grid.ring)
            settle(totals)
            if (lane == 0) & overlaps:
                tma.arrive(last * 8 + empty)
            gather(totals, carried)
            write_tile(table, totals, warp, lane, top, left, group, split)
            index += i32(cuda.gridDim.x)

    return toolchain.jit(kernel, shape.tile.threads + LOADER_THREADS, blocks)
