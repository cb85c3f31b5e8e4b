"""Plans a convolution as tiled matrix products: one for each pass, and for each slice of a staged batch."""

import math
from typing import NamedTuple

from numcol.conv_plan import IMAGE, PACKED, ConvPlan, Course, Pass
from numcol.cuda.conv import bundles, folding, outputs, packing, tensor_maps, tiers, tiles
from numcol.cuda.conv.factors import Factor, even_side, plain_side
from numcol.cuda.conv.outputs import Partials, Space
from numcol.cuda.conv.packing import Job, Run, merged
from numcol.cuda.conv.records import LINE, Loading, Matrix, Multiplying, Source
from numcol.cuda.conv.schedule import Schedule, aligned
from numcol.cuda.conv.tiers import Problem
from numcol.cuda.conv.tiles import LEAST_ROOM, Loaded, total_bytes
from numcol.cuda.launch import CHUNK, INDEX_LIMIT, Launch, Limits
from numcol.indexmath import CONSTANT, ceil_div
from numcol.jit.scalars import Conversion
from numcol.plan import Dimension
from numcol.tiling import Unsuitable

_FILTER_BLOCK = 32  # the copy engine interleaves so many
_LANES = 8
_MOST_SHARED_TAPS, _LONGEST_SHIFT = 4, 8  # beyond these, too few stages fit
_EVEN_FILTERS = 128  # with so many, multiplying a whole line takes as long as loading it
_BUSY_ROWS, _SHORT_STEPS = 256, 12
_LEAST_SHARE = 0.85  # of the lines in a padded row, that are outputs


class _Weights(NamedTuple):
    """A pass's filters, each a row."""

    source: Source
    pitch: int
    group_step: int
    rows: int
    depth: int


def _used_share(course: Course) -> float:
    """If its taps shared their lines; none where they cannot."""
    shift = (course.kernel - 1) * course.dilation
    possible = course.stride == 1 and 1 < course.kernel <= _MOST_SHARED_TAPS and shift <= _LONGEST_SHIFT
    return possible * course.windows / (course.windows + shift)


def _over_whole_rows(courses: Pass) -> Pass:
    *others, last = courses
    return *others, last._replace(kernel=1, windows=last.windows + (last.kernel - 1) * last.dilation)


class _Planner:
    def __init__(self, plan: ConvPlan, limits: Limits, shares: bool, folds: bool) -> None:
        """With `shares`, the taps along the last axis share their lines."""
        self.plan, self.limits, self.shares, batch = plan, limits, shares, plan.result.shape[0]
        self.passes = [courses for courses in plan.passes if all(course.kernel for course in courses)]
        taps = max(math.prod(course.kernel for course in courses) for courses in self.passes)
        self.shape = shape = tiers.multiplying(plan.product, False, taps * plan.image.shape[2], limits)
        self.bundle = bundle = bundles.size(plan, shape)
        to_image, self.to_weight = tiers.conversions(plan.product, shape)
        self.image = Factor(bundles.bundled(plan.image, bundle), Source(IMAGE), to_image)
        self.groups, self.filters = plan.result.shape[1] // bundle, plan.result.shape[2] * bundle

        reads = sum(math.prod(c.kernel / c.stride for c in courses) for courses in self.passes)
        converts = not (to_image.copies and self.to_weight.copies)
        self.folding = folding.fold(plan, shape, converts) if folds else None
        self.walked = [self.folding.walked] if self.folding else self.passes
        self.slice = self.beyond = 0
        if self.folding or tiles.wants_staging(self.image, shape, reads * ceil_div(self.filters, 128)):
            packed = plan.weight.size * bundle * self.to_weight.target.itemsize
            room = total_bytes(plan.image, plan.weight) - packed
            self.slice = tiles.slice_length(batch, total_bytes(self._staged(self.image).view), room)
        first = self.image.some_images(0, self.slice or batch)
        self.loaded = self._staged(first) if self.slice else first
        self.staged_bytes = aligned(total_bytes(self.loaded.view)) if self.slice else 0
        self.piece = min(
            tiles.piece_bytes(self.loaded, shape, courses, plan.border) for courses in self.walked
        )
        if self.folding and not (self.slice and self.piece):
            raise Unsuitable
        if self.groups > 1 and self.filters % _FILTER_BLOCK:
            self.piece = 0
        if self.piece and taps > 1:
            self.beyond = -self.loaded.view.shape[2] % (self.piece // shape.factors[0].itemsize)
        if self.beyond and bundle > 1:  # packing would pad each member's channels
            self.piece = self.beyond = 0
        self.channels = self.loaded.view.shape[2] + self.beyond
        self.workspace_bytes = self.staged_bytes

    def _staged(self, image: Factor) -> Factor:
        return self.folding.staged(image) if self.folding else image.staged(0)[0]

    def _staging(self, image: Factor) -> list[Launch]:
        if self.folding:
            return [self.folding.staging(image, self.limits)]
        return packing.launches([image.staged(0)[1]], image.conversion, self.limits)

    @property
    def mends(self) -> bool:
        """Whether an infinity can meet a zero that is not in the true sum."""
        plan = self.plan
        padded = any(
            c.is_padded(size)
            for each in self.passes
            for c, size in zip(each, plan.image.shape[3:], strict=True)
        )
        # In pieces, a shared tap's last line can end among the next one's weights. No float8 is infinite.
        overruns = self.shares and self.piece < LINE and not self.shape.promotes
        invented = self.bundle > 1 or bool(self.folding) or overruns or (not plan.real_zeros and padded)
        return self.shape.split or (invented and self.shape.accumulator.kind in "fc")

    def shared_axis(self) -> int | None:
        """The axis whose taps should share their lines, if the copy engine would hold up the tensor cores."""
        plan = self.plan
        if len(plan.passes) > 1 or not 0 < self.piece * self.filters < LINE * _EVEN_FILTERS:
            return None
        # Shared lines are never split along the depth, which few windows with a long sum need.
        few = plan.result.size // self.filters < _BUSY_ROWS * self.limits.multiprocessors
        taps = math.prod(course.kernel for course in self.walked[0])
        if few and taps * self.loaded.view.shape[2] > _SHORT_STEPS * self.shape.depth:
            return None
        (courses,), last = self.walked, len(plan.passes[0]) - 1
        free = all(abs(view.strides[2]) == view.dtype.itemsize for view in (plan.image, plan.result))
        usable = (
            axis
            for axis in range(last, -1 if free else last - 1, -1)
            if _used_share(courses[axis]) >= _LEAST_SHARE
        )
        return next(usable, None)

    def _arrange_weights(self) -> tuple[list[_Weights], list[Launch], int]:
        """For the copy engine, the filters of all groups must be evenly spaced, in whole blocks.

        Also the launches that pack them, and the bytes that those fill."""
        weight, itemsize, found = self.plan.weight, self.to_weight.target.itemsize, []
        jobs: list[Job] = []
        count, zeros = self.groups * self.filters, self.channels - self.image.view.shape[2]
        rows = ceil_div(count, _FILTER_BLOCK) * _FILTER_BLOCK if self.piece else count
        if self.folding:
            depth = self.channels * math.prod(course.kernel for course in self.folding.walked)
            launch = self.folding.packing(weight, rows, self.shares and self.piece < LINE, self.limits)
            return (
                [_Weights(Source(PACKED), depth * itemsize, 0, rows, depth)],
                [launch],
                rows * depth * itemsize,
            )
        for courses in self.passes:
            matrix = packing.pass_weights(weight, courses, self.bundle, zeros)
            if (
                self.shares and self.piece < LINE
            ):  # a line of the depth spans taps, so the shared ones go last
                matrix.columns.append(matrix.columns.pop(2))
            in_place = self.to_weight.copies and len(merged(matrix.columns)) == 1
            if self.piece:
                in_place &= (
                    rows == count and len(merged(matrix.rows)) == 1 and 0 < weight.strides[1] < INDEX_LIMIT
                )
            if in_place and matrix.in_vectors(itemsize, CHUNK // itemsize):
                found.append(
                    _Weights(matrix.source, weight.strides[1], weight.strides[0], rows, matrix.shape[1])
                )
            else:
                jobs.append(job := Job(matrix, Source(PACKED, sum(job.size for job in jobs)), itemsize, rows))
                found.append(_Weights(job.target, job.pitch, self.filters * job.pitch, rows, matrix.shape[1]))
        return found, packing.launches(jobs, self.to_weight, self.limits), sum(job.size for job in jobs)

    def _filters(self, weights: _Weights, shape: Multiplying) -> Loaded:
        dtype, tensor_map = shape.factors[1], None
        near = self.channels if self.piece == LINE else weights.depth // shape.taps
        header = Matrix(weights.source, self.filters if self.piece else weights.group_step, False)
        depth = plain_side(Run(near, dtype.itemsize), Run(weights.depth // near, near * dtype.itemsize))
        if self.piece:
            sizes = weights.rows, weights.depth, weights.pitch, shape.tile.columns
            tensor_map = tensor_maps.filters(weights.source, dtype.itemsize, *sizes)
        records = [header, even_side(self.filters, weights.pitch), depth]
        return Loaded(Loading(Conversion(dtype, dtype), 0, CONSTANT, 0), records, tensor_map)

    def _space(self, courses: Pass, first: int, count: int) -> Space:
        """Of so many images, from the `first` on."""
        result, *operands = (
            bundles.bundled(view, self.bundle) for view in (self.plan.result, *self.plan.operands)
        )
        where = outputs.space(self.plan._replace(result=result, operands=tuple(operands)), courses)
        steps = where.rows[-1].steps
        starts = tuple(at + first * step for at, step in zip(where.starts, steps, strict=True))
        return where._replace(starts=starts, rows=[*where.rows[:-1], Dimension(count, steps)])

    def _product(self, image: Factor, first: int, index: int, weights: _Weights, room: int) -> list[Launch]:
        plan, courses, walked = self.plan, self.passes[index], self.walked[index]
        shape = self.shape._replace(piece=self.piece or LINE)
        where = self._space(courses, first, image.view.shape[0])
        if self.shares:
            shape, room = shape._replace(taps=walked[-1].kernel, dilation=walked[-1].dilation), 0
            walked = _over_whole_rows(walked)
            rows = [where.rows[0]._replace(extent=walked[-1].windows), *where.rows[1:]]
            where = where._replace(rows=rows, unused=walked[-1].windows - courses[-1].windows)
        problem = Problem(where.row_count, self.filters, self.groups, weights.depth // shape.taps)
        if shape.piece < LINE:
            shape = shape._replace(filled=min(LINE, problem.depth * shape.factors[0].itemsize))
        partials = Partials.beside(plan, courses, where, self.staged_bytes)
        tile, splits = tiers.choose(
            shape, problem, bool(self.piece), room // partials.split_bytes, self.limits
        )
        shape = shape._replace(tile=tile)
        loaded = (
            tiles.windows_of(
                image._replace(beyond=self.beyond), shape, walked, plan.border, bool(self.piece)
            ),
            self._filters(weights, shape),
        )
        if splits == 1:
            return [
                tiles.launch(
                    shape, problem, 1, *loaded, outputs.finished(plan, courses, where, _LANES, self.mends)
                )
            ]
        self.workspace_bytes = max(self.workspace_bytes, self.staged_bytes + splits * partials.split_bytes)
        return [
            tiles.launch(shape, problem, splits, *loaded, partials.stored(_LANES)),
            partials.collected(splits, self.mends, self.limits),
        ]

    def schedule(self) -> Schedule:
        plan, limits, batch = self.plan, self.limits, self.plan.result.shape[0]
        weights, packings, packed = self._arrange_weights()
        room = max(total_bytes(plan.image, plan.weight) - packed - self.staged_bytes, LEAST_ROOM)
        launches = [
            outputs.filled(plan, courses, limits) for courses in plan.passes if courses not in self.passes
        ]
        for first in range(0, batch, self.slice or batch):
            image = self.image.some_images(first, self.slice or batch)
            if self.slice:
                launches += self._staging(image)
                image = self._staged(image)
            for index, arranged in enumerate(weights):
                launches += self._product(image, first, index, arranged, room)
        return Schedule(launches, self.workspace_bytes, packings, packed)


def _schedule(plan: ConvPlan, limits: Limits, folds: bool) -> Schedule:
    planner = _Planner(plan, limits, False, folds)
    if (axis := planner.shared_axis()) is not None:
        turned = _Planner(plan.with_last_axis(axis), limits, True, folds)
        if turned.piece and tiles.piece_bytes(
            turned.loaded, turned.shape, _over_whole_rows(turned.walked[0]), plan.border
        ):
            return turned.schedule()
    return planner.schedule()


def conv(plan: ConvPlan, limits: Limits) -> Schedule:
    if not plan.image.shape[2] or not any(
        all(course.kernel for course in courses) for courses in plan.passes
    ):
        return Schedule([outputs.filled(plan, courses, limits) for courses in plan.passes])
    try:
        return _schedule(plan, limits, folds=True)
    except Unsuitable:
        return _schedule(plan, limits, folds=False)
