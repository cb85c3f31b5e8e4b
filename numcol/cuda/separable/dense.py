"""Plans `dense_kernel`."""

import math

from numcol.core.indexmath import ceil_div, round_up
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, check_short
from numcol.cuda.separable import tiles
from numcol.cuda.separable.forms import Work, form_of, threads
from numcol.cuda.separable.fused import LONGEST
from numcol.cuda.separable.problem import Problem
from numcol.cuda.separable.records import TapBlocks
from numcol.jit.tables import divisor

_LOOPED, _UNROLLED = 16, 32  # taps along a row
_BLOCK_ROWS = 32  # of the image, that a block of taps spans at most
_LEAST_BLOCKS = 3  # for each multiprocessor, or else the runs get shorter


def _work(problem: Problem, limits: Limits) -> Work:
    (_, rows, columns), size = problem.axes, problem.stage.accumulator.itemsize
    results = math.prod(axis.windows for axis in (*problem.axes, problem.channels, *problem.batch))
    most = min(
        results / (_LEAST_BLOCKS * limits.multiprocessors * threads(limits)), 128 / size / columns.stride
    )
    if rows.windows == 1:  # runs of an odd number of chunks lie in different banks
        return Work(128, CHUNK // size, 1, next((run for run in (28, 12) if run <= most), 4), 4)
    run = next((run for run in (32, 16, 8) if run <= most and (run < 32 or columns.kernel > 5)), 4)
    return Work(128 if run * size > 64 else 80, CHUNK // size, 8, run)


def launch(problem: Problem, limits: Limits) -> Launch:
    (planes, rows, columns), sums = problem.axes, problem.stage.accumulator
    *outer, along = (axis.taps(_UNROLLED, _LOOPED, problem.weight) for axis in problem.axes)
    taps = *(each._replace(looped=0, unrolled=0) for each in outer), along
    all_turns = (columns.kernel - along.unrolled) // _LOOPED
    across = max(ceil_div(all_turns, LONGEST // _LOOPED - 1), 1)
    turns = ceil_div(all_turns, across)
    width, height = turns * _LOOPED + along.unrolled, max(rows.kernel, 1)
    down = ceil_div(height, max(min(LONGEST // width, _BLOCK_ROWS // rows.dilation), 1))
    height, count = ceil_div(height, down), max(planes.kernel, 1) * down * across
    check_short(count)
    form = form_of(problem, _work(problem, limits), taps, count > 1, limits)
    form = form._replace(compensated=count * height * width > LONGEST and sums.kind == "f")
    length = round_up(width, CHUNK // sums.itemsize)
    staging = tiles.Staging(height * length * sums.itemsize, height, width, 1, 1, 1.1 * height * width)
    blocks = TapBlocks(count, divisor(down), divisor(across), height, turns, divisor(length))
    return tiles.fitted(problem, form, staging, limits, True).launch(
        ".separable.dense_kernel", limits, blocks
    )
