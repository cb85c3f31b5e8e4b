"""The weights as a matrix with a row for each filter: in place if a kernel can load them so, or packed."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.factors import plain_side
from numcol.cuda.conv.igemm.launching import Loaded
from numcol.cuda.conv.igemm.mainloop import Mainloop
from numcol.cuda.conv.packing import Job, Strided
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, GemmConfig, Loading, Matrix, Source
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch
from numcol.jit.scalars import Conversion
from numcol.ops.conv.plan import Pass
from numcol.ops.program import PACKED


class Filters(NamedTuple):
    source: Source
    pitch: int
    group_step: int
    rows: int
    depth: int


def _matrix(loop: Mainloop, dims: Pass) -> Strided:
    zeros = loop.channels - loop.image.view.shape[2]
    matrix = packing.pass_weights(loop.plan.weight, dims, loop.merge, zeros)
    if loop.spans_taps:  # the taps that reuse a load go outermost
        matrix.columns.append(matrix.columns.pop(2))
    return matrix


def _serves_in_place(loop: Mainloop, matrix: Strided, rows: int) -> bool:
    """TMA needs the filters of all groups evenly spaced, and in whole blocks."""
    itemsize, (row_dims, column_dims) = loop.to_weight.target.itemsize, matrix.coalesced()
    even = rows == matrix.shape[0] and len(row_dims) == 1 and 0 < loop.plan.weight.strides[1] < INDEX_LIMIT
    return (
        loop.to_weight.copies
        and loop.gemm.weight_terms == len(column_dims) == 1
        and (even or not loop.box_bytes)
        and matrix.in_vectors(itemsize, CHUNK // itemsize)
    )


def arrange(loop: Mainloop) -> tuple[list[Filters], list[Launch], int]:
    """The weights of each pass, the launches that pack them, and the bytes that those fill."""
    weight, itemsize, rows = loop.plan.weight, loop.to_weight.target.itemsize, loop.groups * loop.filters
    rows = ceil_div(rows, FILTER_BLOCK) * FILTER_BLOCK if loop.box_bytes else rows
    if loop.s2d:
        depth = loop.channels * math.prod(dim.kernel for dim in loop.s2d.walked)
        launch = loop.s2d.packing(weight, rows, loop.spans_taps, loop.limits)
        pitch = depth * itemsize
        return [Filters(Source(PACKED), pitch, 0, rows, depth)], [launch], rows * pitch
    found, jobs, size = [], [], 0
    for dims in loop.passes:
        matrix = _matrix(loop, dims)
        if _serves_in_place(loop, matrix, rows):
            found.append(Filters(matrix.source, weight.strides[1], weight.strides[0], rows, matrix.shape[1]))
            continue
        jobs.append(job := Job(matrix, Source(PACKED, size), itemsize, rows))
        found.append(Filters(job.target, job.pitch, loop.filters * job.pitch, rows, matrix.shape[1]))
        size += job.size * loop.gemm.weight_terms
    return found, packing.launches(jobs, loop.to_weight, loop.limits, loop.gemm.weight_terms), size


def loaded(loop: Mainloop, filters: Filters, gemm: GemmConfig) -> Loaded:
    """For TMA, a group's step counts rows, and the second tf32 terms follow all the first."""
    dtype, size, tensor_map = gemm.factors[1], gemm.factors[1].itemsize, None
    near = loop.channels if loop.box_bytes == LINE else filters.depth // gemm.taps
    header = Matrix(filters.source, loop.filters if loop.box_bytes else filters.group_step, False)
    depth = plain_side(LoopDim(near, (size,)), LoopDim(filters.depth // near, (near * size,)))
    if loop.box_bytes:
        sizes = filters.rows * gemm.weight_terms, filters.depth, filters.pitch, gemm.tile.columns
        tensor_map = tensor_maps.filters(filters.source, size, *sizes)
    rows = plain_side(LoopDim(filters.rows if loop.box_bytes else loop.filters, (filters.pitch,)))
    return Loaded(Loading(Conversion(dtype, dtype), 0, CONSTANT, 0), [header, rows, depth], tensor_map)
