"""Plans a weight gradient as tiled matrix products.

A row is a tap's channel. The depth runs through all the batch's windows, and is split among the blocks.
"""

import math

from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.conv import epilogue, packing, summation
from numcol.cuda.conv.epilogue import Partials
from numcol.cuda.conv.igemm import heuristics, launching, merged_groups, tensor_maps
from numcol.cuda.conv.igemm.factors import Factor, even_side, plain_side
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, Loaded
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.packing import Run, dimensions, merged, spatial_axes
from numcol.cuda.conv.records import Loading, Multiplying, Source
from numcol.cuda.conv.schedule import Schedule, aligned
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.ops.conv.plan import ConvPlan, PassDim
from numcol.ops.program import IMAGE, WEIGHT

_LANES = 2


def _pixels(grad: Factor) -> list[Run]:
    return merged(dimensions(grad.view, *spatial_axes(grad.view), 0))


def _tensor_map(grad: Factor, depth: int) -> TensorMap | None:
    view, pixels = grad.view, _pixels(grad)
    if grad.gathers or len(pixels) != 1 or not tensor_maps.has_one_row_of_channels(view):
        return None
    shape = view.shape[1] * view.shape[2], pixels[0].extent
    described = TensorMap(grad.source, view.dtype.itemsize, shape, (pixels[0].step,), (depth, depth))
    return described if described.possible else None


def _loaded(grad: Factor, shape: Multiplying, pipelined: bool) -> Loaded:
    """Unless its pixels lie evenly, it is read as an image under a window of one tap."""
    view, pixels = grad.view, _pixels(grad)
    if len(pixels) > 2:
        return launching.windows_of(
            grad, shape, tuple(PassDim(1, 1, 1, 0, size) for size in view.shape[3:]), CONSTANT, False
        )
    sides = even_side(view.shape[2], view.strides[2]), plain_side(*[Run(1, 0), *pixels][-2:])
    described = _tensor_map(grad, shape.depth) if pipelined else None
    return Loaded(
        Loading(grad.conversion, 0, CONSTANT, grad.gathers), [grad.header(pipelined), sides], described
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
        return Schedule([epilogue.filled(swapped, swapped.passes[0], limits)])
    windows, where = (
        math.prod(plan.result.shape[3:]),
        epilogue.space(swapped, swapped.passes[0], batch_first=True),
    )
    shape = heuristics.multiplying(plan.product, True, batch * windows, limits)
    bundle, conversions = merged_groups.size(plan, shape), heuristics.conversions(plan.product, shape)
    views = (merged_groups.bundled(view, bundle) for view in (plan.image, plan.result))
    wholes = list(map(Factor, views, (Source(IMAGE), Source(WEIGHT)), conversions))
    groups, filters = wholes[1].view.shape[1:3]

    reads = (
        math.prod(c.kernel / c.stride for c in dims) * ceil_div(filters, 128),
        ceil_div(where.row_count * bundle, 128),
    )
    stages = [
        launching.wants_staging(factor, shape, often) for factor, often in zip(wholes, reads, strict=True)
    ]
    room = launching.total_bytes(plan.image, plan.result)
    length = launching.slice_length(
        batch, sum(f.staged_bytes * s for f, s in zip(wholes, stages, strict=True)), room * 2 // 3
    )
    if not length:
        stages, length = [False, False], batch
    (image, _), _, staged = _slice(wholes, stages, 0, length, limits)
    partials, slices = (
        Partials.of_gradient(swapped, where, staged, image.view.shape[2], bundle),
        ceil_div(batch, length),
    )
    most_splits = max(room - staged, LEAST_ROOM) // (partials.split_bytes * slices)

    launches, done = [], 0
    for first in range(0, batch, length):
        (image, grad), staging, _ = _slice(wholes, stages, first, length, limits)
        pipelined = bool(
            launching.piece_bytes(image, shape, dims, plan.border) and _tensor_map(grad, shape.depth)
        )
        problem = Problem(
            partials.written.row_count,
            filters,
            groups,
            image.view.shape[0] * windows,
            summation.longest(swapped),
        )
        tiled, splits = heuristics.choose(shape, problem, pipelined, most_splits, limits)
        alone = splits == slices == 1 and problem.rows == where.row_count
        stored = (
            epilogue.finished(swapped, partials.dims, where, _LANES, shape.split)
            if alone
            else partials.stored(_LANES, done)
        )
        loaded = (
            launching.windows_of(image, tiled, dims, plan.border, pipelined),
            _loaded(grad, tiled, pipelined),
        )
        launches += [*staging, launching.launch(tiled, problem, splits, *loaded, stored)]
        done += 0 if alone else splits
    if done:
        launches.append(partials.collected(done, shape.split, limits))
    return Schedule(launches, staged + done * partials.split_bytes)
