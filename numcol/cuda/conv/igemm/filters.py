"""A convolution's weights as the tiled product wants them: a row for each filter, in place or packed."""

import math
from typing import NamedTuple

from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.factors import even_side, plain_side
from numcol.cuda.conv.igemm.launching import Loaded
from numcol.cuda.conv.igemm.mainloop import Feed
from numcol.cuda.conv.packing import Job, Run, Strided, merged
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, Loading, Matrix, Multiplying, Source
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch
from numcol.jit.scalars import Conversion
from numcol.ops.conv.plan import Pass
from numcol.ops.program import PACKED


class Filters(NamedTuple):
    """Of one pass."""

    source: Source
    pitch: int
    group_step: int
    rows: int
    depth: int


class Arranged(NamedTuple):
    passes: list[Filters]
    packing: list[Launch]
    packed_bytes: int


def _matrix(feed: Feed, dims: Pass) -> Strided:
    zeros = feed.channels - feed.image.view.shape[2]
    matrix = packing.pass_weights(feed.plan.weight, dims, feed.bundle, zeros)
    if feed.spans_taps:  # so the shared ones go last
        matrix.columns.append(matrix.columns.pop(2))
    return matrix


def _serves_in_place(feed: Feed, matrix: Strided, rows: int) -> bool:
    """For the copy engine, the filters of all groups must be evenly spaced, in whole blocks."""
    itemsize = feed.to_weight.target.itemsize
    even = (
        rows == matrix.shape[0]
        and len(merged(matrix.rows)) == 1
        and 0 < feed.plan.weight.strides[1] < INDEX_LIMIT
    )
    return (
        feed.to_weight.copies
        and feed.shape.weight_terms == len(merged(matrix.columns)) == 1
        and (even or not feed.piece)
        and matrix.in_vectors(itemsize, CHUNK // itemsize)
    )


def arrange(feed: Feed) -> Arranged:
    weight, itemsize, rows = feed.plan.weight, feed.to_weight.target.itemsize, feed.groups * feed.filters
    rows = ceil_div(rows, FILTER_BLOCK) * FILTER_BLOCK if feed.piece else rows
    if feed.folding:
        depth = feed.channels * math.prod(dim.kernel for dim in feed.folding.walked)
        launch = feed.folding.packing(weight, rows, feed.spans_taps, feed.limits)
        return Arranged(
            [Filters(Source(PACKED), depth * itemsize, 0, rows, depth)], [launch], rows * depth * itemsize
        )
    found, jobs, size = [], [], 0
    for dims in feed.passes:
        matrix = _matrix(feed, dims)
        if _serves_in_place(feed, matrix, rows):
            found.append(Filters(matrix.source, weight.strides[1], weight.strides[0], rows, matrix.shape[1]))
            continue
        jobs.append(job := Job(matrix, Source(PACKED, size), itemsize, rows))
        found.append(Filters(job.target, job.pitch, feed.filters * job.pitch, rows, matrix.shape[1]))
        size += job.size * feed.shape.weight_terms
    return Arranged(found, packing.launches(jobs, feed.to_weight, feed.limits, feed.shape.weight_terms), size)


def loaded(feed: Feed, filters: Filters, shape: Multiplying) -> Loaded:
    """To the copy engine, steps count rows, and the second terms of split weights follow all the first."""
    dtype, tensor_map = shape.factors[1], None
    near = feed.channels if feed.piece == LINE else filters.depth // shape.taps
    header = Matrix(filters.source, feed.filters if feed.piece else filters.group_step, False)
    depth = plain_side(Run(near, dtype.itemsize), Run(filters.depth // near, near * dtype.itemsize))
    if feed.piece:
        sizes = filters.rows * shape.weight_terms, filters.depth, filters.pitch, shape.tile.columns
        tensor_map = tensor_maps.filters(filters.source, dtype.itemsize, *sizes)
    records = [header, even_side(filters.rows if feed.piece else feed.filters, filters.pitch), depth]
    return Loaded(Loading(Conversion(dtype, dtype), 0, CONSTANT, 0), records, tensor_map)
