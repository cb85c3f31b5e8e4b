"""From a choice of tile to the launch of an implicit GEMM."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv import epilogue
from numcol.cuda.conv.epilogue import Stored
from numcol.cuda.conv.igemm import bulk_store, tensor_maps
from numcol.cuda.conv.igemm.bulk_store import BulkStore
from numcol.cuda.conv.igemm.costs import Problem
from numcol.cuda.conv.igemm.factors import Loaded
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS
from numcol.cuda.conv.igemm.tiles import Choice
from numcol.cuda.conv.records import (
    ALONG_COLUMNS,
    ALONG_ROWS,
    BY_PAIRS,
    BY_ROWS,
    EXCHANGED,
    FETCHED,
    FILTER_BLOCK,
    MOST_FAR_COLUMNS,
    SHARED,
    SIMT,
    WGMMA,
    GemmConfig,
    Grid,
    LiveTaps,
)
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import Launch, check_short
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import ConvPlan, Pass, View

PAIR = 2  # neighbouring columns that tensor cores leave in a thread
_INTERLEAVED = 8  # the same, if the weights are
_LONG_TILE = 128 * 8  # rows times steps, beyond which an early start lets blocks drift apart


def _exchange(where: Space, result: View, gemm: GemmConfig) -> str:
    if gemm.op_class == SIMT or result.dtype.itemsize != 2:
        return ""
    kept = 0, where.counter
    dims = [
        LoopDim(extent, tuple(step * (at in kept) for at, step in enumerate(steps)))
        for extent, steps in where.rows
    ]
    taps = dims[: gemm.row_taps > 1]
    merged = where._replace(rows=[*(coalesce(dims[len(taps) :]) or dims[-1:]), *taps])
    is_wide = where.columns[0].extent > 2 * _INTERLEAVED and gemm.row_taps == 1
    for exchange, along in (ALONG_COLUMNS, None), *[(BY_PAIRS, None)] * is_wide, (ALONG_ROWS, 0):
        if merged.vector_length(0, 2, result.alignment, EXCHANGED[exchange], along) == EXCHANGED[exchange]:
            return exchange
    return BY_ROWS if gemm.op_class == WGMMA and merged.rows[0].steps[0] == 2 else ""


class Arrangement(NamedTuple):
    lanes: int
    interleaved: bool = False
    exchange: str = ""


def arrangement(where: Space, result: View, gemm: GemmConfig, may_interleave: bool) -> Arrangement:
    """To store a tile in whole sectors, if possible. Pairs of 32 bits fill them as they are."""
    inner, vector = (
        where.columns[0],
        where.vector_length(0, result.dtype.itemsize, result.alignment, _INTERLEAVED),
    )
    is_whole = vector == _INTERLEAVED or (vector > PAIR and _exchange(where, result, gemm) != BY_PAIRS)
    if may_interleave and result.dtype.itemsize <= 2 and is_whole:
        return Arrangement(vector, True)
    if where.run(inner) % PAIR and (len(where.columns) > 1 or inner.steps[where.counter]):
        return Arrangement(1)
    return Arrangement(PAIR, False, _exchange(where, result, gemm))


def finished(
    plan: ConvPlan, dims: Pass, where: Space, choice: Choice, may_interleave: bool, recomputes: bool
) -> tuple[Choice, Stored, BulkStore | None]:
    """To store through the epilogue."""
    bulk = bulk_store.of(where, plan.result, plan.operands) if choice.gemm.stores_in_bulk else None
    if bulk and bulk.applied_to(choice.gemm) != choice.gemm:  # a slice of the batch may have no room for them
        bulk = bulk._replace(fetched=(), shared=())
    whole = choice.gemm.tile.columns % FILTER_BLOCK == 0
    lanes, interleaved, exchange = arrangement(where, plan.result, choice.gemm, may_interleave and whole)
    exchange *= choice.ring.exchanges  # a slice of the batch may be better aligned than the whole
    if bulk:
        lanes, interleaved, exchange = PAIR, False, bulk.along
    storing, records = epilogue.finished(plan, dims, where, lanes, recomputes)
    gemm = choice.gemm._replace(interleaved=interleaved, stores_in_bulk=False, fetches=0, column_bytes=0)
    access = storing.access
    if bulk:
        kinds = {array: FETCHED for array, _ in bulk.fetched} | {array: SHARED for array, _ in bulk.shared}
        gemm, access = bulk.applied_to(gemm), tuple(kinds.get(*each) for each in enumerate(access))
    return choice._replace(gemm=gemm), (storing._replace(exchange=exchange, access=access), records), bulk


def launch(
    choice: Choice,
    problem: Problem,
    image: Loaded,
    weight: Loaded,
    stored: Stored,
    bulk: BulkStore | None = None,
) -> Launch:
    (_, gemm, splits, ring, live), (storing, records) = choice, stored
    tile, steps, far = gemm.tile, ceil_div(problem.depth, gemm.depth), max(len(live), 1)
    columns = ceil_div(problem.columns, tile.columns)
    counts = columns // far, problem.groups, ceil_div(problem.rows, tile.rows), far
    check_short(tiles := math.prod(counts) * splits)
    weights_at, shared = ring.places(gemm, bool(storing.exchange))
    near, groups, rows, far_columns = map(divisor, counts)
    grid = Grid(
        tiles, near, groups, rows, far_columns, steps, ceil_div(steps, splits),
        divisor(max(steps // problem.taps, 1)), ring.stages, weights_at, ring.resident,
    )  # fmt: skip
    unused = [LiveTaps(0, 0, 0)] * (MOST_FAR_COLUMNS - len(live)) * gemm.skips
    records = [
        records,
        grid,
        live,
        unused,
        image.records,
        weight.records,
        bulk.run if bulk else (),
    ]
    constants = gemm, image.loading, weight.loading, storing
    if not (image.tensor_map and weight.tensor_map):
        shared = tile.stages * gemm.stage_bytes
        return epilogue.launch(
            ".conv.igemm.multistage_kernel", constants, records, tiles, tile.threads, shared
        )
    made = epilogue.launch(
        ".conv.igemm.tma_kernel", constants, records, tiles, tile.threads + LOADER_THREADS, shared
    )
    maps = image.tensor_map, weight.tensor_map, *(bulk.tensor_maps(tile) if bulk else [])
    variant = made.variant._replace(
        table_words=tensor_maps.maps_at(made.variant.table_words) + len(maps) * MAP_WORDS
    )
    # Neighbouring blocks load the same rows, and find them cached only if they keep in step.
    early = columns == 1 or tile.rows * steps <= _LONG_TILE * splits
    multiple = columns * problem.groups if ring.resident else 1
    return made._replace(variant=variant, waves=1, early=early, maps=maps, multiple=multiple)
