"""A model of an implicit GEMM's time, in cycles of a multiprocessor. It has only to rank the choices.

Its rates are a least-squares fit to some thousands of choices on an H200. Loads by threads vary more than
it can tell, so they are rated dearer than the fit. The op classes of other GPUs differ only in how fast they
multiply.
"""

import math
from typing import NamedTuple

from numcol.core.indexmath import ceil_div, round_up
from numcol.cuda.conv.igemm.bulk_store import BulkStore
from numcol.cuda.conv.igemm.ring import Ring
from numcol.cuda.conv.records import (
    LINE,
    MMA,
    MOST_FAR_COLUMNS,
    SIMT,
    WARP,
    WARPGROUP_ROWS,
    WGMMA,
    GemmConfig,
    LiveTaps,
)
from numcol.cuda.runtime.launch import Limits
from numcol.jit.arithmetic import OutputStage

_SUMS_PER_CYCLE = {WGMMA: 32, MMA: 20, SIMT: 3}  # that advance by one step
_CACHED_BYTES = 40 << 20  # that stay in the L2 cache
# Instructions, of the operations that take more than one. A special function counts for several.
_COSTLY = {"constant": 0, "relu": 0, "hardsigmoid": 4, "hardswish": 5}
_COSTLY |= dict.fromkeys(("div", "sqrt", "rsqrt", "exp", "expm1", "elu"), 6)
_COSTLY |= dict.fromkeys(("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish", "softplus"), 12)
_COSTLY |= dict.fromkeys(("log", "log1p", "erf", "sin", "cos"), 24)
_UNKNOWN_OPERATIONS = 4  # of a user's function


class Around(NamedTuple):
    """What a call does besides one GEMM. Sizes are in bytes."""

    repeats: int = 1  # of the GEMM, for passes and slices
    slices: int = 1
    staged: int = 0  # for each slice
    packed: int = 0
    reduces: bool = False  # even if the depth is not split
    moved: int = 0  # by the GEMM, counting each byte once


class Lines(NamedTuple):
    """Of a factor. TMA takes longer over a line with zeros, and over one that lies in two of the cache's."""

    filled: float = 1  # the share that does not end in zeros
    inside: float = 1  # the share that is not padding
    grain: int = LINE  # bytes that divide the address of each


class Problem(NamedTuple):
    """Pairs are of the image and the weights."""

    rows: int
    columns: int
    groups: int
    depth: int
    longest_sum: int
    by_tma: bool
    gathers: tuple[int, int]  # elements in a thread's load, if it cannot copy chunks
    around: Around
    lines: tuple[Lines, Lines]
    exchanges: bool = True  # whether the warps need room for that
    bulk: BulkStore | None = None  # if TMA could store the tiles
    live_taps: tuple[frozenset[int], ...] = ()  # of equal shares of the columns, if they may skip the others
    taps: int = 1
    panel_columns: int = 0  # if a panel of transposed weights must not straddle two shares so wide
    operations: int = 0  # of the epilogue, for each sum
    residuals: int = 0  # operands that differ from row to row


class Boxed(NamedTuple):
    """The lines that TMA loads in a step."""

    lines: float = 0
    ragged: float = 0  # that end in zeros
    empty: float = 0  # past the last column
    padding: float = 0
    crossing: float = 0  # that lie in two of the cache's


class Work(NamedTuple):
    """Of the busiest multiprocessor."""

    tiles: int
    steps: float
    products: float  # cycles of one step; this and the next five are for one step
    loaded: int  # bytes
    multiplied: int  # bytes of shared memory that `wgmma` reads
    boxed: Boxed
    gathers: float  # loads of single elements, or of a few
    window_gathers: float  # those of them that find a tap first
    by_threads: bool
    stages: int
    blocks: int  # at once
    starts_early: bool
    busy: float  # the share of the multiprocessors with a tile
    sums: int  # of a tile
    exchanges: bool
    bulk_sums: int  # that TMA stores while the warps go on
    partials: int  # bytes
    operations: int  # of the epilogue, for each sum
    loads: int  # residuals that threads load
    fetches: int  # and those that TMA does
    warps: int  # that store, in all its blocks


class Rates(NamedTuple):
    """Cycles for each of something, or else shares."""

    product: float = 1.1
    byte: float = 0.0087  # loaded, when no other multiprocessor does
    busy_byte: float = 0.00499  # more, when all do
    crossing_bytes: float = 136.0  # that such a line loads in vain
    shared_byte: float = 0.00552
    line: float = 1.32
    ragged_line: float = 0.858
    empty_line: float = 1.87
    padding_line: float = 4.02
    latency: float = 1370.0  # of a load, which the stages share
    far_latency: float = 376.0  # more, if the arrays outgrow the L2 cache
    two_stages: float = 0.21  # a share: how much slower they are
    by_threads: float = 0.45  # likewise, than by TMA
    uneven: float = 0.11  # likewise, since blocks that start early may share a multiprocessor
    gather: float = 0.0559
    window_gather: float = 0.147
    gather_latency: float = 0.227  # which other blocks hide, as they do the next
    thread_latency: float = 690.0
    tile: float = 385.0
    sum: float = 0.0593
    exchanged_sum: float = 0.0287  # more
    partial_sum: float = 0.124  # more
    bulk_sum: float = 0.0154  # less, unless it is the last tile
    operation: float = 0.00843  # more, for each of the epilogue's
    loaded_sum: float = 0.136  # more, for each residual that threads load
    load_latency: float = 79.1  # of a tile with such sums
    fetched_sum: float = 0.0338  # more, for each that TMA does
    paired_operation: float = 0.00234  # more for each, where two small blocks share a multiprocessor
    # These two are for arrays that outgrow the L2 cache.
    refill: float = 1190.0  # after a tile that has more steps than its ring of three stages
    drained_sum: float = 0.0179  # until TMA has taken it, and the next tile may use its place
    second_turn: float = 238.0  # if a warpgroup's further rows wait for that place
    warp_latency: float = 0.264  # warps: with so many, waiting for results doubles the time of the stores
    overlap: float = 0.249  # the share of a block's stores that another's products hide
    moved_byte: float = 0.056
    launch: float = 3250.0
    early: float = 482.0  # less
    reduction: float = 1610.0
    partial_byte: float = 0.0864
    copy: float = 3820.0
    staged_byte: float = 0.135
    packed_byte: float = 0.147


RATES = Rates()


def operations(stage: OutputStage) -> int:
    """For `Problem`."""
    if stage.epilogue and stage.epilogue.formula:
        return stage.biased + sum(_COSTLY.get(step.operation, 1) for step in stage.epilogue.formula.steps)
    return stage.biased + bool(stage.epilogue) * _UNKNOWN_OPERATIONS


def _boxed(gemm: GemmConfig, problem: Problem, factor: int, laps: int) -> Boxed:
    boxes, (filled, inside, grain) = gemm.boxes(factor), problem.lines[factor]
    length, extent = (problem.columns, gemm.tile.columns) if factor else (problem.rows, gemm.tile.rows)
    lines, empty = boxes.total * boxes.lines, 0.0
    if gemm.transposed[factor] and length > extent:
        grain = math.gcd(grain, extent * gemm.factors[factor].itemsize)
    if factor and not gemm.transposed[factor]:  # in a single lap, all wait for the last tile
        empty = -length % extent / (extent if laps == 1 else round_up(length, extent))
    shares = 1 - filled, empty, 1 - inside, max(boxes.width - grain, 0) / LINE
    return Boxed(lines, *(lines * share for share in shares))


def _steps(tiles: int, each: int, live: tuple[LiveTaps, ...], multiprocessors: int) -> float:
    """Of the first block, which has the most."""
    firsts = range(0, tiles, multiprocessors)
    if live and len(firsts) <= MOST_FAR_COLUMNS:
        return sum(live[first * len(live) // tiles].steps for first in firsts)
    return len(firsts) * (sum(taps.steps for taps in live) / len(live) if live else each)


def work(
    gemm: GemmConfig, problem: Problem, splits: int, ring: Ring, live: tuple[LiveTaps, ...], limits: Limits
) -> Work:
    (rows, columns), depth_bytes = gemm.tile[:2], gemm.depth_taps * gemm.filled
    tiles = ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns) * problem.groups * splits
    laps, loaded = ceil_div(tiles, limits.multiprocessors), range(2 - ring.resident)
    boxed = [_boxed(gemm, problem, factor, laps) for factor in loaded] if problem.by_tma else [Boxed()]
    gathers = [
        each and extent * gemm.depth / each
        for extent, each in zip((rows, columns), problem.gathers, strict=True)
    ]
    reduces, blocks = splits > 1 or problem.around.reduces, min(gemm.tile.blocks, laps)
    products = rows * columns / _SUMS_PER_CYCLE[gemm.op_class] * (3 if gemm.tf32x3 else 1)
    return Work(
        tiles=laps,
        steps=_steps(tiles, ceil_div(problem.depth, gemm.depth * splits), live, limits.multiprocessors),
        products=products * depth_bytes / LINE,
        loaded=sum(gemm.boxes(factor).loaded_bytes for factor in loaded),
        multiplied=(gemm.op_class == WGMMA)
        * rows
        // WARPGROUP_ROWS
        * (WARPGROUP_ROWS + columns)
        * depth_bytes,
        boxed=Boxed(*map(sum, zip(*boxed, strict=True))),
        gathers=sum(gathers),
        window_gathers=gathers[0] * (problem.taps > 1),
        by_threads=not problem.by_tma,
        stages=ring.stages * blocks,
        blocks=blocks,
        starts_early=ring.leaves_room,
        busy=min(tiles / limits.multiprocessors, 1),
        sums=rows * columns,
        exchanges=problem.exchanges and not (reduces or gemm.stores_in_bulk),
        bulk_sums=gemm.stores_in_bulk * 16 * gemm.tile.warps_down * columns,
        partials=reduces
        * splits
        * problem.rows
        * problem.columns
        * problem.groups
        * gemm.accumulator.itemsize,
        operations=problem.operations * (not reduces),
        loads=(problem.residuals - gemm.fetches) * (not reduces),
        fetches=gemm.fetches,
        warps=gemm.tile.threads // WARP * blocks,
    )


def _slowest(*times: float) -> float:
    """Of things that happen at once. Two that are level also get in each other's way."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _step_cycles(done: Work, is_far: bool, rates: Rates) -> float:
    lines, ragged, empty, padding, crossing = done.boxed
    step = _slowest(
        done.products * rates.product,
        (done.loaded + crossing * rates.crossing_bytes) * (rates.byte + rates.busy_byte * done.busy),
        (done.multiplied + done.loaded) * rates.shared_byte,
        lines * rates.line
        + ragged * rates.ragged_line
        + empty * rates.empty_line
        + padding * rates.padding_line,
        (rates.latency + is_far * rates.far_latency) / done.stages,
    )
    slower = (
        (done.stages == 2) * rates.two_stages
        + done.by_threads * rates.by_threads
        + done.starts_early * rates.uneven
    )
    gathering = done.gathers * rates.gather + done.window_gathers * rates.window_gather
    waiting = done.gathers * rates.gather_latency + done.by_threads * rates.thread_latency
    return step * (1 + slower) + gathering + waiting / done.blocks


def _tile_cycles(done: Work, rates: Rates) -> float:
    """Of its epilogue and its stores."""
    storing = rates.sum + done.exchanges * rates.exchanged_sum + (done.partials > 0) * rates.partial_sum
    epilogue = (
        done.operations * rates.operation + done.loads * rates.loaded_sum + done.fetches * rates.fetched_sum
    )
    waits = (done.bulk_sums > 0) * (done.bulk_sums < done.sums) * (done.fetches == 0) * rates.second_turn
    waits += (done.loads > 0) * rates.load_latency
    return rates.tile + waits + done.sums * (storing + epilogue) * (1 + rates.warp_latency / done.warps)


def cycles(done: Work, around: Around, multiprocessors: int, rates: Rates = RATES) -> float:
    """Of the whole call."""
    reduces, is_far = done.partials > 0, around.moved > _CACHED_BYTES
    step, tile = _step_cycles(done, is_far, rates), _tile_cycles(done, rates)
    products = done.steps / done.tiles * step
    stores = (tile - done.bulk_sums * rates.bulk_sum) * (1 - (done.blocks > 1) * rates.overlap)
    stores += is_far * (done.stages <= 3) * (done.steps > done.tiles * done.stages) * rates.refill
    stores += (done.blocks > 1) * done.sums * done.operations * rates.paired_operation
    drained = is_far * done.bulk_sums * (1 + done.fetches) * rates.drained_sum
    computing = products + tile + (done.tiles - 1) * (_slowest(products, drained) + stores)
    gemm = _slowest(computing, around.moved * rates.moved_byte / multiprocessors)
    gemm += (
        rates.launch - done.starts_early * rates.early + done.partials * rates.partial_byte / multiprocessors
    )
    copies = around.slices * (around.staged > 0) + (around.packed > 0)
    copied = around.slices * around.staged * rates.staged_byte + around.packed * rates.packed_byte
    return around.repeats * gemm + reduces * rates.reduction + copies * rates.copy + copied / multiprocessors
