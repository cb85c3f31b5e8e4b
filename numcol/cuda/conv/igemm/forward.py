"""Plans a convolution as implicit GEMMs: one for each pass, and for each slice of a staged batch."""

import math
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import epilogue, packing
from numcol.cuda.conv.epilogue import Space
from numcol.cuda.conv.igemm import heuristics, launching, mainloop, tensor_maps
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, Factor, Loaded, plain_side, total_bytes
from numcol.cuda.conv.igemm.mainloop import Mainloop
from numcol.cuda.conv.packing import Job, Strided
from numcol.cuda.conv.records import FILTER_BLOCK, LINE, GemmConfig, Loading, Matrix, Source
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch, Limits, Schedule
from numcol.jit.scalars import Conversion
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import PACKED

_LANES = 8  # neighbouring filters that a thread stores at once; see `loader_device.interleaved`


class Filters(NamedTuple):
    """The weights as a matrix with a row for each filter: in place if a kernel can load them, or packed."""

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


def _arranged(loop: Mainloop) -> tuple[list[Filters], list[Launch], int]:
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


def _loaded(loop: Mainloop, filters: Filters, gemm: GemmConfig) -> Loaded:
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


def _space(loop: Mainloop, dims: Pass, first: int, count: int) -> Space:
    """The outputs of `count` images, from the `first` on."""
    where = epilogue.space(loop.merged, dims)
    steps = where.rows[-1].steps
    starts = tuple(at + first * step for at, step in zip(where.starts, steps, strict=True))
    return where._replace(starts=starts, rows=[*where.rows[:-1], LoopDim(count, steps)])


def _product(
    loop: Mainloop, image: Factor, first: int, index: int, weights: Filters, room: int
) -> tuple[list[Launch], int]:
    """The launches of one pass, and the bytes of its partial sums."""
    plan, dims, walked, by_tma = loop.plan, loop.passes[index], loop.walked[index], bool(loop.box_bytes)
    gemm = loop.gemm._replace(box_bytes=loop.box_bytes or LINE)
    where = _space(loop, dims, first, image.view.shape[0])
    if loop.reuses_rows:
        gemm, room = gemm._replace(taps=walked[-1].kernel, dilation=walked[-1].dilation), 0
        walked = mainloop.over_whole_rows(walked)
        rows = [where.rows[0]._replace(extent=walked[-1].windows), *where.rows[1:]]
        where = where._replace(rows=rows, unused=walked[-1].windows - dims[-1].windows)
    problem = Problem(
        where.row_count, loop.filters, loop.groups, weights.depth // gemm.taps, heuristics.longest_sum(plan)
    )
    if gemm.box_bytes < LINE:
        depth_bytes = problem.depth * gemm.factors[0].itemsize
        gemm = gemm._replace(filled=min(LINE, depth_bytes + -depth_bytes % gemm.box_bytes))
    partials = Partials.beside(plan, dims, where, loop.staged_bytes)
    gemm, splits = heuristics.choose(gemm, problem, by_tma, room // partials.split_bytes, loop.limits)
    windows = launching.windows_of(image._replace(beyond=loop.beyond), gemm, walked, plan.border, by_tma)
    if splits > 1:
        stored = partials.stored(_LANES)
    else:
        stored = epilogue.finished(plan, dims, where, _LANES, loop.recomputes)
    launch = launching.launch(gemm, problem, splits, windows, _loaded(loop, weights, gemm), stored)
    if splits == 1:
        return [launch], 0
    return [launch, partials.reduction(splits, loop.recomputes, loop.limits)], splits * partials.split_bytes


def _schedule(loop: Mainloop) -> Schedule:
    plan, batch, most = loop.plan, loop.plan.result.shape[0], 0
    weights, packs, packed_bytes = _arranged(loop)
    room = max(total_bytes(plan.image, plan.weight) - packed_bytes - loop.staged_bytes, LEAST_ROOM)
    launches = [filled(plan, each, loop.limits) for each in plan.passes if each not in loop.passes]
    for first in range(0, batch, loop.slice or batch):
        image = loop.image.some_images(first, loop.slice or batch)
        if loop.slice:
            launches, image = launches + loop.staging(image), loop.staged(image)
        for index, arranged in enumerate(weights):
            more, partial_bytes = _product(loop, image, first, index, arranged, room)
            launches, most = launches + more, max(most, partial_bytes)
    return Schedule(launches, loop.staged_bytes + most, packs, packed_bytes)


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.image.shape[2] or not any(all(c.kernel for c in dims) for dims in plan.passes):
        return Schedule([filled(plan, dims, limits) for dims in plan.passes])
    try:
        return _schedule(mainloop.choose(plan, limits, assumes_tma=True))
    except Unsuitable:
        return _schedule(mainloop.choose(plan, limits, assumes_tma=False))
