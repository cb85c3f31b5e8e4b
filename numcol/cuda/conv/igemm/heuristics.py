"""Chooses an implicit GEMM's op class, the dtype of its factors, its tile, and its split-K."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, MMA, SIMT, WGMMA, GemmConfig, Tile
from numcol.cuda.runtime.launch import INDEX_LIMIT, Limits
from numcol.jit.arithmetic import INT32, Product
from numcol.ops.conv.plan import ConvPlan

HOPPER = 9, 0
FLOAT16 = np.dtype(np.float16)
# The compute capabilities on which three tf32 products are faster than one in float32.
_FAST_TF32 = (8, 0), (9, 0), (10, 0), (10, 3)
_LEAST_TF32X3_DEPTH = 32  # a shorter sum gains nothing from 3xTF32, and would lose a last bit
# Adding n equal terms errs by about n / 10 ulp: at 576 terms of float32, by 7e-6 of the sum.
_SINGLE, _COARSE, _DOUBLE = 576, 1 << 14, 1 << 16


def longest_sum(plan: ConvPlan) -> int:
    """The additions that one sum may take before it must be split or compensated. More are allowed where the
    factors or the result are coarsely rounded."""
    accumulator = dtypes.real_part(plan.product.accumulator)
    if dtypes.is_integer(accumulator):
        return INDEX_LIMIT
    if accumulator != FLOAT32:
        return _DOUBLE
    return _COARSE if plan.product.rounding or dtypes.is_small_float(plan.output_stage.result) else _SINGLE


def _tensor_factors(product: Product, transposed: bool, limits: Limits) -> tuple[np.dtype, np.dtype] | None:
    """The dtypes in which tensor cores multiply these factors exactly."""
    given, rounding = product[:2], product.rounding
    if product.accumulator == INT32 and not transposed:
        first, second = (np.dtype(np.uint8) if dtype.kind == "b" else dtype for dtype in given)
        return first, second
    if product.accumulator != FLOAT32:
        return None
    if rounding in ("float8_e4m3fn", "float8_e5m2") and limits.capability >= (8, 9) and not transposed:
        common = dtypes.named(rounding)
    elif rounding:
        common = dtypes.named({"tf32": "float32", "bfloat16": "bfloat16"}.get(rounding, "float16"))
    else:  # either 16-bit float holds every number of 8 bits
        wide = {dtype for dtype in given if dtype.itemsize > 1} or {FLOAT16}
        common = wide.pop()
        if wide or not dtypes.is_small_float(common):
            return None
    return common, common


def gemm_config(product: Product, transposed: bool, depth: int, limits: Limits) -> GemmConfig:
    """Without its tile, which `choose` adds."""
    accumulator, tile = product.accumulator, Tile(0, 0, 0, 0, 0, 0)
    factors = _tensor_factors(product, transposed, limits) if limits.capability >= (8, 0) else None
    if factors:
        hopper = limits.capability == HOPPER and not (transposed and factors[0].itemsize > 2)
        return GemmConfig(WGMMA if hopper else MMA, tile, factors, accumulator, False, transposed)
    tf32x3 = accumulator == FLOAT32 and limits.capability in _FAST_TF32 and depth >= _LEAST_TF32X3_DEPTH
    return GemmConfig(
        MMA if tf32x3 else SIMT, tile, (accumulator, accumulator), accumulator, tf32x3, transposed
    )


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
_TMA_TILES = (
    Tile(128, 256, 8, 1, 4, 1), Tile(256, 128, 8, 1, 4, 1), Tile(256, 32, 8, 1, 6, 1),
    Tile(192, 128, 12, 1, 5, 1), Tile(192, 64, 12, 1, 6, 1), Tile(128, 128, 8, 1, 6, 1),
    Tile(64, 64, 4, 1, 6, 2),
)  # fmt: skip
# The image's tf32 terms take registers. With three warpgroups, two can multiply while one adds its sums.
_TMA_TF32X3_TILES = Tile(192, 64, 12, 1, 5, 1), Tile(192, 32, 12, 1, 6, 1), Tile(64, 64, 4, 1, 4, 2)


_SMALLEST = 64  # rows of the tile that any problem may take
_RESERVED = 1024  # bytes of shared memory, for barriers


def _fits_registers(gemm: GemmConfig, tile: Tile) -> bool:
    """A thread has 128 registers for sums if few threads are resident, and otherwise 64."""
    down, across = tile.fragments
    short_sums = 4 * across if gemm.promotes and gemm.op_class == WGMMA else 0
    roomy = (gemm.compensated or gemm.op_class != SIMT) and tile.threads * tile.blocks <= 256
    sums = down * across * gemm.accumulator.itemsize * (1 + gemm.compensated)
    return sums + short_sums <= (128 if roomy else 64)


def _tiles(gemm: GemmConfig, columns: int, by_tma: bool, limits: Limits) -> Sequence[Tile]:
    """Few, since each tile that a new size of image chooses must be compiled."""
    if limits.warp < 32:
        return _SIMULATED
    found = []
    plain, tf32x3 = (_TMA_TILES, _TMA_TF32X3_TILES) if by_tma else (_TILES[gemm.op_class], _TF32X3_TILES)
    for tile in tf32x3 if gemm.tf32x3 else plain:
        if by_tma and not gemm.transposed and tile.columns > 64:  # the columns in even shares
            share = ceil_div(columns, ceil_div(columns, tile.columns) * FILTER_BLOCK) * FILTER_BLOCK
            if 2 * share <= tile.columns:
                continue
            tile = tile._replace(columns=share)
        stage_bytes = gemm._replace(tile=tile).stage_bytes
        if by_tma and (3 * stage_bytes + _RESERVED) * tile.blocks > limits.most_shared_bytes:
            tile = tile._replace(blocks=1)
        room = limits.most_shared_bytes // (tile.blocks if by_tma else 1) - _RESERVED
        stages = min(tile.stages, room // stage_bytes)
        whole_panels = not gemm.transposed or tile.rows % gemm.depth == tile.columns % gemm.depth == 0
        narrowest = gemm.depth if gemm.transposed else 32
        apt = tile.rows == _SMALLEST or min(columns, 33) <= tile.columns < 2 * max(columns, narrowest, 32)
        if apt and whole_panels and stages >= 2 + by_tma and _fits_registers(gemm, tile):
            found.append(tile._replace(stages=stages))
    return found


class Problem(NamedTuple):
    rows: int
    columns: int
    groups: int
    depth: int
    longest_sum: int


# A model of a multiprocessor, in cycles. It has only to rank the choices.
_SUMS_PER_CYCLE = {WGMMA: 32, MMA: 20, SIMT: 3}  # sums that advance by one step
_BYTES_PER_CYCLE = 46  # from the second-level cache
_CYCLES_PER_WINDOW = 4  # of TMA
_LEAST_STEP, _TILE_START, _REDUCTION_START = 200, 1000, 4000


def _cycles(choice: tuple[GemmConfig, int], problem: Problem, multiprocessors: int) -> float:
    (gemm, splits), (rows, columns) = choice, choice[0].tile[:2]
    tiles = ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns) * problem.groups * splits
    products = rows * columns / _SUMS_PER_CYCLE[gemm.op_class] * (3 if gemm.tf32x3 else 1)
    loading = max(
        (rows + gemm.taps * gemm.weight_terms * columns) * LINE / _BYTES_PER_CYCLE,
        rows * LINE / gemm.box_bytes * _CYCLES_PER_WINDOW,
    )
    step = max(products * gemm.taps, loading, _LEAST_STEP) + (products * gemm.taps + loading) / 8
    tile = ceil_div(problem.depth, gemm.depth * splits) * step + _TILE_START + rows * columns / 16
    partials = splits * problem.rows * problem.columns * problem.groups * gemm.accumulator.itemsize
    reducing = _REDUCTION_START + 2 * partials / (_BYTES_PER_CYCLE * multiprocessors) if splits > 1 else 0
    return ceil_div(tiles, multiprocessors) * tile + reducing


def choose(
    gemm: GemmConfig, problem: Problem, by_tma: bool, most_splits: int, limits: Limits
) -> tuple[GemmConfig, int]:
    steps, choices = ceil_div(problem.depth, gemm.depth), []
    enough = ceil_div(steps, problem.longest_sum // gemm.step_additions)  # splits to need no compensation
    for tile in _tiles(gemm, problem.columns, by_tma, limits):
        tiles = ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns) * problem.groups
        filling = max(1, min(limits.multiprocessors * tile.blocks // tiles, most_splits, steps // 2))
        for wanted in 1, filling, *[enough] * (filling < enough <= min(most_splits, 4 * filling)):
            splits = ceil_div(steps, ceil_div(steps, wanted))
            made = gemm._replace(tile=tile, compensated=splits < enough)
            if _fits_registers(made, tile) or tile.rows <= _SMALLEST:
                choices.append((made, splits))
    if limits.warp < 32:  # the simulator's small blocks, on which small tests should meet split-K too
        return choices[-1]
    return min(choices, key=lambda choice: _cycles(choice, problem, limits.multiprocessors))
