"""Plans a convolution as tiled matrix products: one for each pass, and for each slice of a staged batch."""

from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import epilogue, summation
from numcol.cuda.conv.epilogue import Partials, Space
from numcol.cuda.conv.igemm import filters, heuristics, launching, mainloop, merged_groups
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.igemm.filters import Filters
from numcol.cuda.conv.igemm.heuristics import Problem
from numcol.cuda.conv.igemm.launching import LEAST_ROOM, total_bytes
from numcol.cuda.conv.igemm.mainloop import Feed
from numcol.cuda.conv.records import LINE
from numcol.cuda.conv.schedule import Schedule
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.ops.conv.plan import ConvPlan, Pass

_LANES = 8


def _space(feed: Feed, dims: Pass, first: int, count: int) -> Space:
    """Of so many images, from the `first` on."""
    result, *operands = (
        merged_groups.bundled(view, feed.bundle) for view in (feed.plan.result, *feed.plan.operands)
    )
    where = epilogue.space(feed.plan._replace(result=result, operands=tuple(operands)), dims)
    steps = where.rows[-1].steps
    starts = tuple(at + first * step for at, step in zip(where.starts, steps, strict=True))
    return where._replace(starts=starts, rows=[*where.rows[:-1], LoopDim(count, steps)])


def _product(
    feed: Feed, image: Factor, first: int, index: int, weights: Filters, room: int
) -> tuple[list[Launch], int]:
    """The launches of one pass, and the bytes of its partial sums."""
    plan, dims, walked, pipelined = feed.plan, feed.passes[index], feed.walked[index], bool(feed.piece)
    shape, where = (
        feed.shape._replace(piece=feed.piece or LINE),
        _space(feed, dims, first, image.view.shape[0]),
    )
    if feed.shares:
        shape, room = shape._replace(taps=walked[-1].kernel, dilation=walked[-1].dilation), 0
        walked = mainloop.over_whole_rows(walked)
        rows = [where.rows[0]._replace(extent=walked[-1].windows), *where.rows[1:]]
        where = where._replace(rows=rows, unused=walked[-1].windows - dims[-1].windows)
    problem = Problem(
        where.row_count, feed.filters, feed.groups, weights.depth // shape.taps, summation.longest(plan)
    )
    if shape.piece < LINE:
        depth_bytes = problem.depth * shape.factors[0].itemsize
        shape = shape._replace(filled=min(LINE, depth_bytes + -depth_bytes % shape.piece))
    partials = Partials.beside(plan, dims, where, feed.staged_bytes)
    shape, splits = heuristics.choose(shape, problem, pipelined, room // partials.split_bytes, feed.limits)
    windows = launching.windows_of(image._replace(beyond=feed.beyond), shape, walked, plan.border, pipelined)
    stored = (
        partials.stored(_LANES) if splits > 1 else epilogue.finished(plan, dims, where, _LANES, feed.mends)
    )
    launch = launching.launch(shape, problem, splits, windows, filters.loaded(feed, weights, shape), stored)
    if splits == 1:
        return [launch], 0
    return [launch, partials.collected(splits, feed.mends, feed.limits)], splits * partials.split_bytes


def _schedule(feed: Feed) -> Schedule:
    plan, batch, weights, most = feed.plan, feed.plan.result.shape[0], filters.arrange(feed), 0
    room = max(total_bytes(plan.image, plan.weight) - weights.packed_bytes - feed.staged_bytes, LEAST_ROOM)
    launches = [epilogue.filled(plan, each, feed.limits) for each in plan.passes if each not in feed.passes]
    for first in range(0, batch, feed.slice or batch):
        image = feed.image.some_images(first, feed.slice or batch)
        if feed.slice:
            launches, image = launches + feed.staging(image), feed.staged(image)
        for index, arranged in enumerate(weights.passes):
            more, partial_bytes = _product(feed, image, first, index, arranged, room)
            launches, most = launches + more, max(most, partial_bytes)
    return Schedule(launches, feed.staged_bytes + most, weights.packing, weights.packed_bytes)


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.image.shape[2] or not any(all(c.kernel for c in dims) for dims in plan.passes):
        return Schedule([epilogue.filled(plan, dims, limits) for dims in plan.passes])
    try:
        return _schedule(mainloop.choose(plan, limits, bold=True))
    except Unsuitable:
        return _schedule(mainloop.choose(plan, limits, bold=False))
