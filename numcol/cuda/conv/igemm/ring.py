"""Lays out the TMA kernel's shared memory: barriers, room for results, the image's stages, the weights."""

from typing import NamedTuple

from numcol.core.indexmath import ceil_div, round_up
from numcol.cuda.conv.records import (
    EXCHANGE_BYTES,
    LINE,
    SWIZZLE_PERIOD,
    WARP,
    WARPGROUP_ROWS,
    GemmConfig,
    Tile,
)
from numcol.cuda.runtime.launch import Limits

MOST_STAGES = 12
EMPTY_AT, BARRIER_BYTES = 8 * MOST_STAGES, SWIZZLE_PERIOD  # the full barriers come first
FETCHED_AT = 2 * EMPTY_AT  # barriers of the warpgroups
COLUMNS_AT = 3 * EMPTY_AT  # for each of them, a row of the operands that are the same in all rows
_LEAST_STAGES, _LEAST_RING_SHARE = 3, 3.5  # to hide the latency of loads: one part in so many of the room
_USUAL_STAGES = 8  # with more, blocks that load the same lines drift apart
_PAIRED_SUMS = 48  # of a thread, if the registers are to hold two blocks of two warpgroups
_SYSTEM_BYTES = 1024  # that each block takes besides


def bulk_bytes(tile: Tile) -> int:
    """Of the buffer from which TMA stores a warpgroup's results."""
    return ceil_div(tile.columns * 2, LINE) * LINE * WARPGROUP_ROWS


def bulk_buffers(gemm: GemmConfig) -> int:
    """Of a warpgroup. The first fetched operand has those of the results, one for each 64 rows."""
    return gemm.fetches * gemm.tile.fragments[0] or 1


def buffers_at(gemm: GemmConfig) -> int:
    return round_up(
        COLUMNS_AT + gemm.tile.warps_down // 4 * gemm.tile.columns * gemm.column_bytes, SWIZZLE_PERIOD
    )


def images_at(gemm: GemmConfig, exchanges: bool) -> int:
    warps = gemm.tile.warps_down
    if gemm.stores_in_bulk:
        return buffers_at(gemm) + warps // 4 * bulk_buffers(gemm) * bulk_bytes(gemm.tile)
    return BARRIER_BYTES + exchanges * warps * EXCHANGE_BYTES


class Ring(NamedTuple):
    stages: int
    slots: int  # for the weights of a step
    resident: bool
    exchanges: bool = True  # whether it has room for that
    # For a block of the next kernel, which then starts early. But two of its own may share a multiprocessor.
    leaves_room: bool = False
    least_bytes: int = 0  # to prevent that

    def places(self, gemm: GemmConfig, exchanges: bool) -> tuple[int, int]:
        """Where the weights start, and where they end."""
        start = images_at(gemm, exchanges) + self.stages * gemm.boxes(0).stage_bytes
        return start, max(start + self.slots * gemm.boxes(1).stage_bytes, self.least_bytes)


def _fitted(gemm: GemmConfig, steps: int, tiles: int, kinds: int, room: int, blocks: int) -> Ring | None:
    """Small weights must stay resident, or all blocks would load them from a few slices of the L2 cache."""
    (image, weights), laps = (gemm.boxes(factor).stage_bytes for factor in (0, 1)), ceil_div(tiles, blocks)
    most = min(_USUAL_STAGES if laps > 1 or gemm.row_taps > 1 else MOST_STAGES, max(steps * laps, 2))
    stages, least = min(most, room // (image + weights)), min(most, _LEAST_STAGES - (gemm.depth_taps > 2))
    streamed = Ring(stages, stages, False) if stages >= least else None
    if not 0 < kinds <= blocks or (laps == 1 and streamed):
        return streamed
    stages = min(most, (room - steps * weights) // image)
    if stages < min(most, _LEAST_STAGES):
        return streamed
    short = stages < most and stages * image * _LEAST_RING_SHARE < room
    uneven = ceil_div(tiles, blocks - blocks % kinds) > laps
    return streamed if streamed and (short or uneven) else Ring(stages, steps, True)


def rings(
    gemm: GemmConfig, steps: int, tiles: int, kinds: int, exchanges: bool, limits: Limits
) -> list[Ring]:
    """Those worth a thought. The tiles take turns with so many `kinds` of weights; 0 if they do not."""
    if gemm.boxes(1).total > WARP or gemm.boxes(0).total > WARP:  # a lane loads each
        return []
    tile, blocks = gemm.tile, limits.multiprocessors * gemm.tile.blocks
    whole, half = ((limits.most_shared_bytes + _SYSTEM_BYTES) // parts - _SYSTEM_BYTES for parts in (1, 2))
    if tiles > limits.multiprocessors:
        sizes = [(half if tile.blocks > 1 else whole, False, 0)]
    else:
        pairs = tile.blocks > 1 or (tile.warps_down <= 8 and tile.sums_per_thread <= _PAIRED_SUMS)
        sizes = [(whole, False, half + _SYSTEM_BYTES), *[(half, True, 0)] * pairs]
    return [
        ring._replace(exchanges=exchanges, leaves_room=leaves_room, least_bytes=least)
        for size, leaves_room, least in sizes
        if (ring := _fitted(gemm, steps, tiles, kinds, size - images_at(gemm, exchanges), blocks))
    ]
