"""From the work that a planner would give each thread, to the `Form` that suits a problem's arrays."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import round_up
from numcol.cuda.runtime.launch import CHUNK, Limits
from numcol.cuda.separable.problem import Problem
from numcol.cuda.separable.records import Form, Taps

_REGISTERS = 1 << 16  # of a multiprocessor
_MOST_BLOCKS = 8  # on one
_BANK_CHUNKS = 8
_DIRECT_BYTES = 8  # that a thread's own stores may cost for each result, counting the gaps between them


class Work(NamedTuple):
    """Of a thread, at most: see `Form`."""

    registers: int
    lanes: int  # of the image's vectors
    strip: int
    run: int
    together: int = 1


def threads(limits: Limits) -> int:
    return limits.threads // 4


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def form_of(problem: Problem, work: Work, taps: Sequence[Taps], staged_often: bool, limits: Limits) -> Form:
    """Only an image that is smaller than a thread's work has a kernel of its own."""
    (_, rows, columns), channels = problem.axes, problem.channels.size
    size, width = problem.stage.accumulator.itemsize, columns.windows * channels
    run = min(work.run, 2 * limits.warp, _power_of_two(width))
    run = round_up(run, math.lcm(CHUNK // size, channels if columns.stride > 1 else 1))  # of whole pixels
    image = problem.access(0, min(work.lanes, _power_of_two(columns.size * channels + 1) // 2), run)
    result = problem.access(1, run, width)
    exchanges = run // result.lanes * result.dtype.itemsize > _DIRECT_BYTES
    operands = [
        problem.access(at, result.lanes if exchanges else run, width) for at in range(2, len(problem.arrays))
    ]
    tall = min(_power_of_two(rows.windows), limits.warp)
    return Form(
        taps=tuple(taps),
        arrays=(image, result, *operands),
        weight=problem.weight,
        stage=problem.stage,
        staged=problem.stage.accumulator,
        batch_axes=len(problem.batch),
        channels=channels,
        shift=-columns.before * channels % image.lanes,
        pad_factors=len(problem.earlier),
        threads=threads(limits),
        blocks=min(_REGISTERS // (threads(limits) * work.registers), _MOST_BLOCKS),
        strip=min(work.strip, tall),
        together=work.together,
        run=run,
        interleaved=math.gcd(run * columns.stride * size // CHUNK, _BANK_CHUNKS, tall),
        exchanges=exchanges,
        batch_first=problem.has_batch_inside,
        staged_often=staged_often,
    )
