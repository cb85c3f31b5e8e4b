"""Plans a weight gradient as implicit GEMMs. A row is a tap's channel, and a column a filter. The depth runs
through all the windows of the batch, and is split among the blocks."""

import itertools
import math

from numcol.core.axes import LoopDim, coalesce
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import epilogue, packing
from numcol.cuda.conv.igemm import heuristics, launching, merged_groups, tensor_maps
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, Factor, Loaded, plain_side, total_bytes
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.packing import dimensions, spatial_axes
from numcol.cuda.conv.records import GemmConfig, Loading, Source
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import Launch, Limits, Schedule
from numcol.jit.scalars import factor_conversions
from numcol.ops.conv.plan import ConvPlan, PassDim
from numcol.ops.program import IMAGE, WEIGHT, aligned

_LANES = 2  # neighbouring columns that tensor cores leave in a thread


def _pixels(grad: Factor) -> list[LoopDim]:
    dims = dimensions(grad.view, *spatial_axes(grad.view), 0)
    return coalesce(dims) or dims[:1]


def _tensor_map(grad: Factor, depth: int) -> TensorMap | None:
    view, pixels = grad.view, _pixels(grad)
    if grad.gathers or len(pixels) != 1 or not tensor_maps.has_one_row_of_channels(view):
        return None
    shape, strides = (view.shape[1] * view.shape[2], pixels[0].extent), pixels[0].steps[:1]
    return TensorMap(grad.source, view.dtype.itemsize, shape, strides, (depth, depth), (1, 1)).if_possible()


def _loaded(grad: Factor, gemm: GemmConfig, by_tma: bool) -> Loaded:
    """If its pixels do not coalesce to two dimensions, it is read as an image under a 1-tap window."""
    view, pixels = grad.view, _pixels(grad)
    if len(pixels) > 2:
        dims = tuple(PassDim(1, 1, 1, 0, size) for size in view.shape[3:])
        return launching.windows_of(grad, gemm, dims, CONSTANT, False)
    sides = plain_side(*dimensions(view, 2)), plain_side(*pixels)
    described = _tensor_map(grad, gemm.depth) if by_tma else None
    return Loaded(
        Loading(grad.conversion, 0, CONSTANT, grad.gathers), [grad.header(by_tma), sides], described
    )


def _slice(
    wholes: list[Factor], stages: list[bool], first: int, count: int, limits: Limits
) -> tuple[list[Factor], list[Launch], int]:
    """Some images of both factors, the launches that stage them, and the workspace that those fill."""
    factors, launches, size = [], [], 0
    for whole, stage in zip(wholes, stages, strict=True):
        factor = whole.some_images(first, count)
        if stage:
            factor, job = factor.staged(size)
            launches += packing.launches([job], whole.conversion, limits)
            size += aligned(job.size)
        factors.append(factor)
    return factors, launches, size


def weight_gradient(plan: ConvPlan, limits: Limits) -> Schedule:
    swapped, (dims,), batch = plan.weight_gradient_as_forward(), plan.passes, plan.result.shape[0]
    if not batch:
        return Schedule([filled(swapped, swapped.passes[0], limits)])
    windows = math.prod(plan.result.shape[3:])
    where = epilogue.space(swapped, swapped.passes[0], batch_first=True)
    gemm = heuristics.gemm_config(plan.product, True, batch * windows, limits)
    merge, conversions = merged_groups.count(plan, gemm), factor_conversions(plan.product, gemm.factors)
    merged = merged_groups.applied(plan, merge)
    wholes = list(map(Factor, (merged.image, merged.result), (Source(IMAGE), Source(WEIGHT)), conversions))
    groups, filters = merged.result.shape[1:3]

    stages = [
        launching.wants_staging(wholes[0], gemm, math.prod(c.kernel / c.stride for c in dims), filters),
        launching.wants_staging(wholes[1], gemm, 1, where.row_count * merge),
    ]
    room = total_bytes(plan.image, plan.result)
    whole_bytes = total_bytes(*(factor.staged(0)[0].view for factor in itertools.compress(wholes, stages)))
    length = launching.slice_length(batch, whole_bytes, room * 2 // 3)  # the rest is for partial sums
    if not length:
        stages, length = [False, False], batch
    (image, _), _, staged = _slice(wholes, stages, 0, length, limits)
    partials = Partials.of_gradient(swapped, where, staged, image.view.shape[2], merge)
    slices = ceil_div(batch, length)
    most_splits = max(room - staged, LEAST_ROOM) // (partials.split_bytes * slices)

    launches, done = [], 0
    for first in range(0, batch, length):
        (image, grad), staging, _ = _slice(wholes, stages, first, length, limits)
        by_tma = bool(
            launching.tma_box_bytes(image, gemm, dims, plan.border) and _tensor_map(grad, gemm.depth)
        )
        depth = image.view.shape[0] * windows
        problem = Problem(partials.written.row_count, filters, groups, depth, heuristics.longest_sum(swapped))
        tiled, splits = heuristics.choose(gemm, problem, by_tma, most_splits, limits)
        alone = splits == slices == 1 and problem.rows == where.row_count
        if alone:
            stored = epilogue.finished(swapped, partials.dims, where, _LANES, gemm.tf32x3)
        else:
            stored, done = partials.stored(_LANES, done), done + splits
        loaded = (launching.windows_of(image, tiled, dims, plan.border, by_tma), _loaded(grad, tiled, by_tma))
        launches += [*staging, launching.launch(tiled, problem, splits, *loaded, stored)]
    if done:
        launches.append(partials.reduction(done, gemm.tf32x3, limits))
    return Schedule(launches, staged + done * partials.split_bytes)
