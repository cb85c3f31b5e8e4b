"""Plans a convolution as implicit GEMMs: one for each pass, and for each slice of a staged batch."""

from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import epilogue
from numcol.cuda.conv.epilogue import Space
from numcol.cuda.conv.igemm import filters, heuristics, launching, mainloop
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.filters import Filters
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, total_bytes
from numcol.cuda.conv.igemm.mainloop import Mainloop
from numcol.cuda.conv.records import LINE
from numcol.cuda.conv.schedule import Schedule
from numcol.cuda.conv.split_k import Partials, filled
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.ops.conv.plan import ConvPlan, Pass

_LANES = 8  # neighbouring filters that a thread stores at once; see `loader_device.interleaved`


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
    launch = launching.launch(gemm, problem, splits, windows, filters.loaded(loop, weights, gemm), stored)
    if splits == 1:
        return [launch], 0
    return [launch, partials.reduction(splits, loop.recomputes, loop.limits)], splits * partials.split_bytes


def _schedule(loop: Mainloop) -> Schedule:
    plan, batch, most = loop.plan, loop.plan.result.shape[0], 0
    weights, packing, packed_bytes = filters.arrange(loop)
    room = max(total_bytes(plan.image, plan.weight) - packed_bytes - loop.staged_bytes, LEAST_ROOM)
    launches = [filled(plan, each, loop.limits) for each in plan.passes if each not in loop.passes]
    for first in range(0, batch, loop.slice or batch):
        image = loop.image.some_images(first, loop.slice or batch)
        if loop.slice:
            launches, image = launches + loop.staging(image), loop.staged(image)
        for index, arranged in enumerate(weights):
            more, partial_bytes = _product(loop, image, first, index, arranged, room)
            launches, most = launches + more, max(most, partial_bytes)
    return Schedule(launches, loop.staged_bytes + most, packing, packed_bytes)


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.image.shape[2] or not any(all(c.kernel for c in dims) for dims in plan.passes):
        return Schedule([filled(plan, dims, limits) for dims in plan.passes])
    try:
        return _schedule(mainloop.choose(plan, limits, assumes_tma=True))
    except Unsuitable:
        return _schedule(mainloop.choose(plan, limits, assumes_tma=False))
