"""Plans `fused_kernel`."""

from numcol.core.indexmath import round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits
from numcol.cuda.separable import tiles
from numcol.cuda.separable.forms import Work, form_of
from numcol.cuda.separable.problem import Axis, Problem

# Taps. Longer filters share a kernel with all whose length differs by a multiple of `_LOOPED`.
_LOOPED, UNROLLED = 16, 33
LONGEST = 576  # in one running sum. Longer filters go to `dense`, which sums in blocks
_WALKED = 17  # along the planes, at most
_HELD_BYTES = 576  # of the sums that a thread keeps from plane to plane


def can_walk(planes: Axis) -> bool:
    return not planes.kernel or (planes.stride == planes.dilation == 1 and planes.kernel <= _WALKED)


def _work(problem: Problem) -> Work:
    (planes, rows, columns), size = problem.axes, problem.stage.accumulator.itemsize
    lanes, is_narrow = CHUNK // size, problem.arrays[1].dtype.itemsize < 4
    if planes.kernel:
        run = min(1 << (_HELD_BYTES // (planes.kernel * size)).bit_length() - 1, 16 if columns.kernel else 8)
        return Work(
            255 if 2 * run * planes.kernel * size > _HELD_BYTES else 168, lanes if run == 16 else 2, 8, run
        )
    if rows.windows == 1:  # runs of an odd number of chunks lie in different banks
        return Work(80, 8, 1, 24, 4) if problem.arrays[0].dtype.itemsize == 1 else Work(64, lanes, 1, 12, 4)
    if problem.access(0, lanes, lanes).lanes == 1:
        return Work(128, 1, 8 * lanes, 16)
    if rows.stride > 1 or columns.stride > 1:
        return Work(80, lanes, 8, 4)
    if size > 4:
        return Work(168, lanes, 16, 8)
    is_long = max(rows.kernel, columns.kernel) > UNROLLED
    return Work(96 if is_narrow and not is_long else 128, lanes, 16, 16 if is_narrow or is_long else 8)


def launch(problem: Problem, limits: Limits) -> Launch:
    (planes, rows, columns), size = problem.axes, problem.stage.accumulator.itemsize
    if not can_walk(planes):
        raise Unsuitable
    taps, walks = [axis.taps(UNROLLED, _LOOPED, problem.weight) for axis in problem.axes], planes.kernel > 0
    form = form_of(problem, _work(problem), taps, walks, limits)
    weight_bytes = sum(round_up(axis.kernel * size, CHUNK) for axis in problem.axes)
    costs = rows.kernel + 1, columns.kernel + planes.kernel + 4
    staging = tiles.Staging(weight_bytes, None, columns.kernel, 1 + walks, *costs)
    return tiles.fitted(problem, form, staging, limits, walks).launch(".separable.fused_kernel", limits)
