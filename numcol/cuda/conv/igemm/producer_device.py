"""A producer warp of the TMA kernel: from a tile and a step of the depth, to the coordinates of each box.

A factor's *near* side runs along the lines, and gives a box's first coordinate. Its *far* side runs down the
lines, and gives the last. Both add to the coordinates between them; in im2col mode, the near side's are taps.

That takes one thread longer than a step of a small tile. So each lane finds one box of a few steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.igemm.loader_device import (
    SIDE_WORDS,
    matrix_places,
    read_dim,
    read_grid,
    read_matrix,
    read_side,
    splitter,
    tile_finder,
)
from numcol.cuda.conv.igemm.ring import EMPTY_AT
from numcol.cuda.conv.records import INTERLEAVED, WARP, WINDOWS, Feed, GemmConfig
from numcol.cuda.primitives import dependent_launch, tensor_cores, tma
from numcol.cuda.primitives.int32 import Int32, constants, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.jit.primitives import inlined
from numcol.jit.tables import Table

_PAST_THE_END = 2**30  # a coordinate for which TMA loads zeros


class _Job(NamedTuple):
    """Places in the table and in shared memory, and the factor's `Boxes`."""

    grid_at: int
    matrix_at: int
    own_at: int  # the side of the rows or columns
    depth_at: int
    map_at: int
    first_stage: int  # 0 for the weights, whose place the grid has
    extent: int  # of a tile's rows or columns
    panel_extent: int
    depth: int
    box_depth: int
    panels: int
    deep: int
    terms: int
    boxes: int
    box_bytes: int
    stage_bytes: int


@register_jitable
def following(stage: int, phase: int, ring: int) -> tuple[int, int]:
    return (i32(0), 1 - phase) if stage + 1 == ring else (stage + 1, phase)


@functools.cache
def _box_finder(rank: int, windows: bool, transposed: bool) -> tuple[Callable[..., int], Callable[..., int]]:
    """Both functions fill in the middle coordinates, and return the first or the last."""
    split = splitter(rank, False)

    @inlined(rank, windows, transposed)
    def of_tile(table: Table, job: _Job, box: int, tile: int, group: int, fixed: list[int]) -> int:
        matrix, length = read_matrix(table, job.matrix_at), read_side(table, job.own_at).length
        index = tile * job.extent + box // job.deep % job.panels * job.panel_extent
        index = (
            index if index < length else i32(0)
        )  # what lies past the end is never stored, and zeros are slow
        end = (
            i32(split(table, job.own_at, index, fixed, i32(0)))
            + box // (job.deep * job.panels) % job.terms * length
        )
        return end + group * (i32(matrix.group_step) if transposed else matrix.far_group_step)

    @inlined(rank, windows, transposed)
    def of_step(
        table: Table,
        job: _Job,
        box: int,
        step: int,
        group: int,
        fixed: list[int],
        middle: list[int],
        taps: list[int],
    ) -> int:
        matrix, side = read_matrix(table, job.matrix_at), read_side(table, job.depth_at)
        index, tap = (
            step * job.depth + box % job.deep * job.box_depth,
            box // (job.deep * job.panels * job.terms),
        )
        end = i32(split(table, job.depth_at, index, middle, i32(0)))
        end += group * (matrix.far_group_step if transposed else i32(matrix.group_step))
        for axis in unrolled(rank):
            moving = middle[axis]
            middle[axis] = (moving if transposed else fixed[axis]) if windows else fixed[axis] + moving
            taps[axis] = fixed[axis] if transposed else moving
        if rank > 0:
            middle[0] += tap * read_dim(table, job.depth_at + SIDE_WORDS).step
        else:
            end += tap * side.inner.value
        return end if index < side.length else i32(_PAST_THE_END)

    return of_tile, of_step


@functools.cache
def _producer(feed: Feed, transposed: bool, skips: bool) -> Callable[[Table, _Job, int, int, int], None]:
    windows, interleaved = feed.mode == WINDOWS, feed.mode == INTERLEAVED
    (find_tile, find_step), (of_tile, of_step) = (
        tile_finder(skips),
        _box_finder(feed.rank, windows, transposed),
    )
    copy, new_positions = tma.copier(5 if interleaved else feed.rank + 2, windows), registers(Int32, 3)

    @inlined(feed, transposed, skips)
    def produce(table: Table, job: _Job, index: int, blocks: int, lane: int) -> None:
        grid, stage, phase, awaited = read_grid(table, job.grid_at), i32(0), i32(0), False
        box, ahead, batch, are_weights = (
            lane % job.boxes,
            lane // job.boxes,
            WARP // job.boxes,
            job.first_stage == 0,
        )
        first, resident = (
            grid.weights_at if are_weights else job.first_stage,
            are_weights & (grid.resident != 0),
        )
        fixed, middle, taps = new_positions(), new_positions(), new_positions()
        if lane == 0:
            tma.prefetch(job.map_at)
        while index < grid.tiles:
            tile, loads = find_tile(table, job.grid_at, index), (index < blocks) | (not resident)
            own_end = of_tile(table, job, box, tile.column if are_weights else tile.row, tile.group, fixed)
            for turn in rolled(ceil_div(tile.steps, batch)):
                step = find_step(table, job.grid_at, tile, min(turn * batch + ahead, tile.steps - 1))
                end = of_step(table, job, box, step, tile.group, fixed, middle, taps)
                near, far = (own_end, end) if transposed else (end, own_end >> 5 if interleaved else own_end)
                if not (awaited or dependent_launch.await_earlier_kernels()):
                    return
                awaited = True
                for own in rolled(min(tile.steps - turn * batch, batch)):
                    place = first + (turn * batch + own if resident else stage) * job.stage_bytes
                    tma.wait(stage * 8 + EMPTY_AT, 1 - phase)
                    tensor_cores.synchronize_warp()  # no lane may fall a phase behind
                    if lane == 0:
                        tma.expect(stage * 8, job.boxes * job.box_bytes if loads else i32(0))
                    if loads & (ahead == own):
                        copy(job.map_at, place + box * job.box_bytes, stage * 8, near, middle, far, taps)
                    stage, phase = following(stage, phase, grid.ring)
            index += blocks

    return produce


def producer(
    gemm: GemmConfig, factor: int, feed: Feed, grid_at: int, matrix_at: int, map_at: int, first_stage: int
) -> tuple[Callable[[Table, _Job, int, int, int], None], Callable[[], _Job]]:
    """The warp's function of (table, job, block, blocks, lane), and the primitive that makes its job."""
    boxes, itemsize, sides = (
        gemm.boxes(factor),
        gemm.factors[0].itemsize,
        matrix_places(matrix_at, feed.rank)[:2],
    )
    extent = gemm.tile.columns if factor else gemm.tile.rows // gemm.row_taps
    job = _Job(
        grid_at, matrix_at, sides[0], sides[1], map_at, first_stage, extent, boxes.width // itemsize,
        gemm.depth, gemm.filled // itemsize // boxes.deep, boxes.panels, boxes.deep,
        gemm.weight_terms if factor else 1, boxes.total, boxes.box_bytes, boxes.stage_bytes,
    )  # fmt: skip
    return _producer(feed, gemm.transposed[factor], gemm.skips), constants(job)
