"""What the planners of tiled matrix products share, for a convolution and for its weight gradient.

Tensor cores want whole chunks of channels, in their own dtype. An image that is otherwise gets *staged*,
copied so, if its pixels are read often enough; else the kernel gathers it element by element.
"""

import math
from typing import Any, NamedTuple

from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import epilogue
from numcol.cuda.conv.epilogue import Stored
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.tensor_maps import LOADER_THREADS, MAP_WORDS, TensorMap
from numcol.cuda.conv.records import LEAST_PIECE, LINE, SIMT, WGMMA, Grid, Loading, Multiplying
from numcol.cuda.conv.schedule import check_short
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch
from numcol.jit.divisors import divisor
from numcol.ops.conv.plan import Pass, View

_STAGING_READS = 2  # a pixel that is read more often than this is cheaper to stage than to gather
_LEAST_RING = 3
_LONG_TILE = 128 * 8  # rows times steps
_BARRIER_BYTES = 16  # for each stage
LEAST_ROOM = 1 << 16  # so little memory counts as none


class Loaded(NamedTuple):
    """One factor, as a kernel is told of it."""

    loading: Loading
    records: list[Any]
    tensor_map: TensorMap | None = None


def total_bytes(*views: View) -> int:
    return sum(view.size * view.dtype.itemsize for view in views)


def _ring(shape: Multiplying, steps: int, splits: int) -> tuple[int, int]:
    """If the ring holds a tile's steps a whole number of times, the weights stay where they are. Small ones
    must: all blocks would fetch them from the same few slices of the cache."""
    stages = shape.tile.stages
    ring = stages - stages % steps
    stay = splits == 1 and not shape.transposed and ring >= min(stages, _LEAST_RING)
    return (ring, ring) if stay else (stages, INDEX_LIMIT)


def launch(
    shape: Multiplying, problem: Problem, splits: int, image: Loaded, weight: Loaded, stored: Stored
) -> Launch:
    (storing, records), tile, steps = stored, shape.tile, ceil_div(problem.depth, shape.depth)
    counts = ceil_div(problem.columns, tile.columns), ceil_div(problem.rows, tile.rows), problem.groups
    tiles, shared = math.prod(counts) * splits, tile.stages * shape.stage_bytes
    check_short(tiles)
    columns, rows, groups = map(divisor, counts)
    records = [
        records,
        Grid(tiles, columns, rows, groups, steps, ceil_div(steps, splits), *_ring(shape, steps, splits)),
        image.records,
        weight.records,
    ]
    if not (image.tensor_map and weight.tensor_map):
        constants = shape, image.loading, weight.loading, storing
        return epilogue.launch(
            ".conv.igemm.multistage_kernel", constants, storing, records, tiles, tile.threads, shared
        )
    made = epilogue.launch(
        ".conv.igemm.tma_kernel", (shape, image.loading.rank, storing), storing, records, tiles,
        tile.threads + LOADER_THREADS, shared + tile.stages * _BARRIER_BYTES,
    )  # fmt: skip
    variant = made.variant._replace(table_words=tensor_maps.maps_at(made.variant.table_words) + 2 * MAP_WORDS)
    # Neighbouring blocks share their rows, and gain from that only if they keep in step.
    early = counts[0] == 1 or tile.rows * steps <= _LONG_TILE * splits
    return made._replace(variant=variant, waves=1, early=early, maps=(image.tensor_map, weight.tensor_map))


def _piece(image: Factor, shape: Multiplying, dims: Pass) -> int:
    """Each piece costs the engine as long. One that passes the channels' end is filled with zeros, unless
    another group's follow."""
    _, groups, channels, *_ = image.view.shape
    size = channels * image.view.dtype.itemsize
    piece = math.gcd(size, LINE)
    if groups > 1 or shape.transposed:
        return piece
    if all(dim.kernel == 1 for dim in dims) or (shape.split and 2 * size >= LINE):
        return LINE
    return piece if piece >= LEAST_PIECE or size < LEAST_PIECE else 2 * LEAST_PIECE


def piece_bytes(image: Factor, shape: Multiplying, dims: Pass, border: int) -> int:
    """The bytes of a window's channels that the copy engine takes at a time; none if it cannot."""
    piece = _piece(image, shape, dims)
    if (
        shape.tier != WGMMA
        or image.gathers
        or border != CONSTANT
        or piece < (LINE if shape.transposed else LEAST_PIECE)
    ):
        return 0
    return piece if tensor_maps.windows(image.view, image.source, dims, piece, 1) else 0


def windows_of(image: Factor, shape: Multiplying, dims: Pass, border: int, pipelined: bool) -> Loaded:
    windows, taps = image.window_sides(dims, pipelined)
    records = [image.header(pipelined), (taps, windows) if shape.transposed else (windows, taps)]
    count = shape.depth if shape.transposed else shape.lines
    described = tensor_maps.windows(image.view, image.source, dims, shape.piece, count) if pipelined else None
    return Loaded(Loading(image.conversion, len(dims), border, image.gathers), records, described)


def wants_staging(factor: Factor, shape: Multiplying, reads: float) -> bool:
    if reads <= _STAGING_READS or 0 in factor.view.shape or not factor.gathers:
        return False
    if (shape.split or shape.tier == SIMT) and 4 * factor.zeros > factor.view.shape[
        2
    ]:  # multiplying the zeros would cost more
        return False
    loaded = factor.staged(0)[0].gathers
    return not loaded or loaded > factor.gathers


def slice_length(batch: int, staged_bytes: int, room: int) -> int:
    """How many images to stage at a time, so that they fit the room. With none, they must be gathered."""
    most = min(batch, max(room, LEAST_ROOM) * batch // max(staged_bytes, 1))
    return most and ceil_div(batch, ceil_div(batch, most))
