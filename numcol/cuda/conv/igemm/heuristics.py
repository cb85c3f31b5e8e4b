"""Chooses how a convolution is multiplied: the tier, the dtype of the factors, the tile, and the splits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, MMA, SIMT, WGMMA, Multiplying, Tile
from numcol.cuda.runtime.launch import Limits
from numcol.jit.arithmetic import INT32, Product
from numcol.jit.scalars import Conversion

HOPPER = 9, 0
FLOAT16 = np.dtype(np.float16)
# Elsewhere three tf32 products take longer than one in float32.
_FAST_TF32 = (8, 0), (9, 0), (10, 0), (10, 3)
_LEAST_SPLIT_DEPTH = 32  # a shorter sum gains nothing from tf32 terms, and would lose a last bit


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
        common = (
            FLOAT32
            if rounding == "tf32"
            else dtypes.named("bfloat16" if rounding == "bfloat16" else "float16")
        )
    else:  # either 16-bit float holds every number of 8 bits
        wide = {dtype for dtype in given if dtype.itemsize > 1} or {FLOAT16}
        common = wide.pop()
        if wide or not dtypes.is_small_float(common):
            return None
    return common, common


def multiplying(product: Product, transposed: bool, depth: int, limits: Limits) -> Multiplying:
    """Its tile has yet to be chosen."""
    accumulator, tile = product.accumulator, Tile(0, 0, 0, 0, 0, 0)
    factors = _tensor_factors(product, transposed, limits) if limits.capability >= (8, 0) else None
    if factors:
        hopper = limits.capability == HOPPER and not (transposed and factors[0].itemsize > 2)
        return Multiplying(WGMMA if hopper else MMA, tile, factors, accumulator, False, transposed)
    split = accumulator == FLOAT32 and limits.capability in _FAST_TF32 and depth >= _LEAST_SPLIT_DEPTH
    return Multiplying(
        MMA if split else SIMT, tile, (accumulator, accumulator), accumulator, split, transposed
    )


def conversions(product: Product, shape: Multiplying) -> tuple[Conversion, Conversion]:
    image, weight = (
        Conversion(getattr(product, name), factor, product.rounding, product.conjugated == name)
        for name, factor in zip(("image", "weight"), shape.factors, strict=True)
    )
    return image, weight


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
# Splitting takes registers, so more warps share a tile.
_SPLIT = (Tile(128, 128, 2, 4, 3, 2), Tile(128, 64, 4, 2, 3, 2), *_TILES[MMA][2:])
_PIPELINED = (
    Tile(128, 256, 8, 1, 4, 1), Tile(256, 128, 8, 1, 4, 1), Tile(256, 32, 8, 1, 6, 1),
    Tile(192, 128, 12, 1, 5, 1), Tile(192, 64, 12, 1, 6, 1), Tile(128, 128, 8, 1, 6, 1),
    Tile(64, 64, 4, 1, 6, 2),
)  # fmt: skip
# The image's terms take registers, and three warpgroups keep the tensor cores busy while each adds its sums.
_PIPELINED_SPLIT = Tile(192, 64, 12, 1, 5, 1), Tile(192, 32, 12, 1, 6, 1), Tile(64, 64, 4, 1, 4, 2)


_SMALLEST = 64  # rows of the tile that any problem may take
_RESERVED = 1024  # bytes of shared memory, for barriers


def _fits_registers(shape: Multiplying, tile: Tile) -> bool:
    down, across = tile.fragments
    short_sums = 4 * across if shape.promotes and shape.tier == WGMMA else 0
    roomy = (shape.carries or shape.tier != SIMT) and tile.threads * tile.blocks <= 256
    sums = down * across * shape.accumulator.itemsize * (1 + shape.carries)
    return sums + short_sums <= (128 if roomy else 64)


def _tiles(shape: Multiplying, columns: int, pipelined: bool, limits: Limits) -> Sequence[Tile]:
    """Those that suit. Each that some size of image chooses must be compiled, so they are few."""
    if limits.warp < 32:
        return _SIMULATED
    found = []
    plain, split = (_PIPELINED, _PIPELINED_SPLIT) if pipelined else (_TILES[shape.tier], _SPLIT)
    for tile in split if shape.split else plain:
        if pipelined and not shape.transposed and tile.columns > 64:  # the columns in even shares
            share = ceil_div(columns, ceil_div(columns, tile.columns) * FILTER_BLOCK) * FILTER_BLOCK
            if 2 * share <= tile.columns:
                continue
            tile = tile._replace(columns=share)
        stage_bytes = shape._replace(tile=tile).stage_bytes
        if pipelined and (3 * stage_bytes + _RESERVED) * tile.blocks > limits.most_shared_bytes:
            tile = tile._replace(blocks=1)
        room = limits.most_shared_bytes // (tile.blocks if pipelined else 1) - _RESERVED
        stages = min(tile.stages, room // stage_bytes)
        whole_panels = not shape.transposed or tile.rows % shape.depth == tile.columns % shape.depth == 0
        narrowest = shape.depth if shape.transposed else 32
        apt = tile.rows == _SMALLEST or min(columns, 33) <= tile.columns < 2 * max(columns, narrowest, 32)
        if apt and whole_panels and stages >= 2 + pipelined and _fits_registers(shape, tile):
            found.append(tile._replace(stages=stages))
    return found


class Problem(NamedTuple):
    rows: int
    columns: int
    groups: int
    depth: int
    longest_chain: int


class Choice(NamedTuple):
    shape: Multiplying
    splits: int


# A model of a multiprocessor, in cycles. It has only to rank the choices.
_SUMS_PER_CYCLE = {WGMMA: 32, MMA: 20, SIMT: 3}  # that advance by a step
_BYTES_PER_CYCLE = 46  # from the second-level cache
_CYCLES_PER_WINDOW = 4
_LEAST_STEP, _TILE_START, _COLLECT_START = 200, 1000, 4000


def _cycles(choice: Choice, problem: Problem, multiprocessors: int) -> float:
    (shape, splits), (rows, columns) = choice, choice.shape.tile[:2]
    tiles = ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns) * problem.groups * splits
    multiplying = rows * columns / _SUMS_PER_CYCLE[shape.tier] * (3 if shape.split else 1)
    loading = max(
        (rows + shape.taps * shape.weight_terms * columns) * LINE / _BYTES_PER_CYCLE,
        rows * LINE / shape.piece * _CYCLES_PER_WINDOW,
    )
    step = max(multiplying * shape.taps, loading, _LEAST_STEP) + (multiplying * shape.taps + loading) / 8
    tile = ceil_div(problem.depth, shape.depth * splits) * step + _TILE_START + rows * columns / 16
    partials = splits * problem.rows * problem.columns * problem.groups * shape.accumulator.itemsize
    collecting = _COLLECT_START + 2 * partials / (_BYTES_PER_CYCLE * multiprocessors) if splits > 1 else 0
    return ceil_div(tiles, multiprocessors) * tile + collecting


def choose(shape: Multiplying, problem: Problem, pipelined: bool, most_splits: int, limits: Limits) -> Choice:
    steps, choices = ceil_div(problem.depth, shape.depth), []
    enough = ceil_div(steps, problem.longest_chain // shape.step_additions)  # splits, to need no carrying
    for tile in _tiles(shape, problem.columns, pipelined, limits):
        tiles = ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns) * problem.groups
        filling = max(1, min(limits.multiprocessors * tile.blocks // tiles, most_splits, steps // 2))
        for wanted in 1, filling, *[enough] * (filling < enough <= min(most_splits, 4 * filling)):
            splits = ceil_div(steps, ceil_div(steps, wanted))
            made = shape._replace(tile=tile, carries=splits < enough)
            if _fits_registers(made, tile) or tile.rows <= _SMALLEST:
                choices.append(Choice(made, splits))
    if limits.warp < 32:  # so that small tests meet splits too
        return choices[-1]
    return min(choices, key=lambda choice: _cycles(choice, problem, limits.multiprocessors))
