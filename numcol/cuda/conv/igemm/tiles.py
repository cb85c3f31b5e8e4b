"""The tiles and the splits of the depth that an implicit GEMM may take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv.igemm import costs, ring
from numcol.cuda.conv.igemm.costs import Problem
from numcol.cuda.conv.igemm.ring import Ring
from numcol.cuda.conv.records import (
    FILTER_BLOCK,
    LINE,
    MMA,
    MOST_FAR_COLUMNS,
    SIMT,
    TAP_BITS,
    WARPGROUP_ROWS,
    WGMMA,
    GemmConfig,
    LiveTaps,
    Tile,
)
from numcol.cuda.runtime.launch import Limits

_SIMULATED = (Tile(32, 32, 1, 1, 2, 1),)
_TILES = {
    SIMT: (Tile(128, 128, 2, 4, 2, 1), Tile(128, 64, 4, 2, 2, 2), Tile(64, 32, 4, 1, 3, 3)),
    MMA: (
        Tile(128, 128, 2, 2, 3, 2),
        Tile(128, 64, 2, 2, 3, 3),
        Tile(128, 32, 4, 1, 3, 3),
        Tile(64, 64, 2, 2, 4, 3),
    ),
    WGMMA: (
        Tile(128, 128, 8, 1, 3, 2),
        Tile(128, 64, 4, 1, 3, 3),
        Tile(128, 32, 4, 1, 3, 3),
        Tile(64, 64, 4, 1, 4, 3),
    ),
}
# 3xTF32 takes registers, so more warps share a tile.
_TF32X3_TILES = (Tile(128, 128, 2, 4, 3, 2), Tile(128, 64, 4, 2, 3, 2), *_TILES[MMA][2:])
# The TMA kernel learns its stages when it runs, and takes any columns up to these.
_TMA_TILES = (
    Tile(256, 128, 8, 1, 0, 1), Tile(192, 128, 12, 1, 0, 1), Tile(128, 256, 8, 1, 0, 1),
    Tile(64, 128, 4, 1, 0, 2),
)  # fmt: skip
_ROW_TAP_TILES = Tile(320, 64, 20, 1, 0, 1), Tile(384, 64, 12, 1, 0, 1)  # if each block of rows is a tap
# The image's tf32 terms take registers. With three warpgroups, two can multiply while one adds its sums.
_TMA_TF32X3_TILES = Tile(192, 64, 12, 1, 0, 1), Tile(64, 64, 4, 1, 0, 2)
_FINE_COLUMNS = 16  # of which a tile's are a multiple, where that fills the multiprocessors better
_USUAL_COLUMNS, _FEW_LAPS = 128, 3
_SPLIT_DEPTH = 16  # times the rows: a longer depth fills them better by its splits
_UNUSUAL = 1.03  # a tile that other layers are unlikely to share must be so much faster
_SMALLEST = 64  # rows of the tile that any problem may take
_RESERVED = 1024  # bytes of shared memory


class Choice(NamedTuple):
    cycles: float
    gemm: GemmConfig
    splits: int
    ring: Ring
    live_taps: tuple[LiveTaps, ...] = ()


def _fits_registers(gemm: GemmConfig, tile: Tile) -> bool:
    """A thread has 128 registers for sums if few threads are resident, and otherwise 64."""
    down, across = tile.fragments
    short_sums = 4 * across if gemm.promotes and gemm.op_class == WGMMA else 0
    roomy = (gemm.compensated or gemm.op_class != SIMT) and tile.threads * tile.blocks <= 256
    sums = down * across * gemm.accumulator.itemsize * (1 + gemm.compensated)
    return sums + short_sums <= (128 if roomy else 64 if tile.threads <= 512 else 32)


def _share(columns: int, most: int) -> int:
    """The width of as few even shares as hold the columns."""
    return ceil_div(columns, ceil_div(columns, most) * FILTER_BLOCK) * FILTER_BLOCK


def _widths(problem: Problem, tile: Tile, limits: Limits) -> Iterator[int]:
    """As wide as may be, or narrower while that leaves a multiprocessor few tiles. Phases that may skip taps
    are also shared out alone."""
    down, count = ceil_div(problem.rows, tile.rows) * problem.groups, limits.multiprocessors
    for columns in {problem.columns, problem.columns // max(len(problem.live_taps), 1)}:
        others = down * problem.columns // columns
        yield from (_share(columns, tile.columns), _share(columns, min(tile.columns, _USUAL_COLUMNS)))
        if columns > _SMALLEST and others * ceil_div(columns, _SMALLEST) <= _FEW_LAPS * count:
            yield _SMALLEST
        if count // others > ceil_div(columns, tile.columns) and problem.depth < _SPLIT_DEPTH * problem.rows:
            width = max(ceil_div(columns, count // others * _FINE_COLUMNS) * _FINE_COLUMNS, FILTER_BLOCK)
            if -columns % width <= _FINE_COLUMNS:  # TMA is slow to make the zeros past the last
                yield width


def _tma_tiles(gemm: GemmConfig, problem: Problem, limits: Limits) -> Iterator[Tile]:
    panel = gemm.widths[1] // gemm.factors[1].itemsize
    for tile in _TMA_TF32X3_TILES if gemm.tf32x3 else _TMA_TILES + _ROW_TAP_TILES * (gemm.row_taps > 1):
        if gemm.row_taps in (1, tile.rows // WARPGROUP_ROWS):
            for columns in sorted({*_widths(problem, tile, limits)}):
                if columns % panel == 0 or problem.panel_columns % columns == 0:
                    yield tile._replace(columns=columns)


def _tiles(gemm: GemmConfig, problem: Problem, limits: Limits) -> Sequence[Tile]:
    """Few, since each tile that a new size of image chooses must be compiled."""
    if limits.warp < 32:
        return _SIMULATED
    if problem.by_tma:
        return [tile for tile in _tma_tiles(gemm, problem, limits) if _fits_registers(gemm, tile)]
    found, columns, transposed = [], problem.columns, gemm.transposed[0]
    for tile in _TF32X3_TILES if gemm.tf32x3 else _TILES[gemm.op_class]:
        stages = min(
            tile.stages, (limits.most_shared_bytes - _RESERVED) // ((tile.rows + tile.columns) * LINE)
        )
        whole_panels = not transposed or tile.rows % gemm.depth == tile.columns % gemm.depth == 0
        narrowest = gemm.depth if transposed else 32
        apt = tile.rows == _SMALLEST or min(columns, 33) <= tile.columns < 2 * max(columns, narrowest, 32)
        # A thread keeps the place of each element that it gathers across the lines, in few registers.
        apt &= tile.rows == _SMALLEST or not transposed or 1 not in problem.gathers
        if apt and whole_panels and stages >= 2 and _fits_registers(gemm, tile):
            found.append(tile._replace(stages=stages))
    return found


def _live_taps(problem: Problem, gemm: GemmConfig) -> tuple[LiveTaps, ...]:
    """The tiles with the most steps go first, so that the blocks end together."""
    if not problem.live_taps or problem.depth % (problem.taps * gemm.depth):
        return ()
    share, columns = problem.columns // len(problem.live_taps), gemm.tile.columns
    length, found = columns if share % columns else share, []
    if ceil_div(problem.columns, length) > MOST_FAR_COLUMNS:
        return ()
    for first in range(0, problem.columns, length):
        taps = sorted(frozenset().union(*problem.live_taps[first // share : ceil_div(first + length, share)]))
        listed = sum(tap << TAP_BITS * index for index, tap in enumerate(taps))
        found.append(
            LiveTaps(listed, len(taps) * problem.depth // (problem.taps * gemm.depth), first // columns)
        )
    found.sort(key=lambda live: -live.steps)
    return tuple(found) if found[-1].steps * gemm.depth < problem.depth else ()


def _splits(gemm: GemmConfig, problem: Problem, tiles: int, most: int, limits: Limits) -> dict[int, bool]:
    """One, or enough to fill the GPU, or to keep the sums short; and whether those need compensation."""
    steps = ceil_div(problem.depth, gemm.depth)
    enough = ceil_div(steps, problem.longest_sum // gemm.step_additions)
    once, full = (
        max(1, min(limits.multiprocessors * n // tiles, most, steps // 2)) for n in (1, gemm.tile.blocks)
    )
    longer = [enough] * (full < enough <= min(most, 4 * full))
    counts = (ceil_div(steps, ceil_div(steps, each)) for each in (1, once, full, *longer))
    return {count: count < enough for count in counts}


def _with_rings(
    gemm: GemmConfig, problem: Problem, splits: int, tiles: int, kinds: int, limits: Limits
) -> Iterator[Choice]:
    tile, live = gemm.tile, _live_taps(problem, gemm) if splits == 1 else ()
    rings = [Ring(tile.stages, tile.stages, False)]
    if problem.by_tma:
        exchanges = splits == 1 and (problem.exchanges or tile.columns % FILTER_BLOCK > 0)
        steps, kinds = ceil_div(problem.depth, gemm.depth * splits), kinds * (splits == 1 and not live)
        rings = ring.rings(gemm, steps, tiles * splits, kinds, exchanges, limits)
    for stages in rings if _fits_registers(gemm, tile) or tile.rows <= _SMALLEST else ():
        cycles = costs.cycles(
            costs.work(gemm, problem, splits, stages, live, limits), problem.around, limits.multiprocessors
        )
        cycles *= _UNUSUAL if tile.columns.bit_count() > 1 else 1
        yield Choice(cycles, gemm._replace(skips=bool(live)), splits, stages, live)


def choices(gemm: GemmConfig, problem: Problem, most_splits: int, limits: Limits) -> Iterator[Choice]:
    for tile in _tiles(gemm, problem, limits):
        kinds, tiled = ceil_div(problem.columns, tile.columns) * problem.groups, gemm._replace(tile=tile)
        tiles = ceil_div(problem.rows, tile.rows) * kinds
        for splits, compensated in _splits(tiled, problem, tiles, most_splits, limits).items():
            plain, bulk = tiled._replace(compensated=compensated), problem.bulk
            for made in (
                [plain, bulk.applied_to(plain)] if splits == 1 and bulk and bulk.takes(tile) else [plain]
            ):
                yield from _with_rings(made, problem, splits, tiles, kinds, limits)


Way = TypeVar("Way")


def cheapest(found: Iterable[tuple[Choice, Way]], limits: Limits) -> tuple[Choice, Way]:
    if not (found := list(found)):
        raise Unsuitable
    if limits.warp < 32:  # the simulator's small blocks, on which small tests should meet split-K too
        return found[-1]
    return min(found, key=lambda each: each[0].cycles)
