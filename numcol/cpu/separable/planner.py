"""The fast paths of separable and of dense filters."""

import array
import math

import numpy as np

from numcol.core import dtypes
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import epilogue, vectors
from numcol.cpu.conv.direct import depthwise
from numcol.cpu.runtime import threads
from numcol.cpu.separable import kernel, problem, tiling
from numcol.cpu.separable.calls import epilogue_calls
from numcol.cpu.separable.microkernel import BLOCK
from numcol.cpu.separable.problem import Problem
from numcol.cpu.separable.stages import StagePlanner
from numcol.cpu.separable.table import Place, Table
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, Addresses, Program
from numcol.ops.separable.plan import SeparablePlan

_MOST_TAPS = 1 << 22  # of a stage, whose table lists them
_LONG_LINE = 128  # windows, that repay splitting the line into the phases of a stride
_DEPTHWISE_LINE = 512  # windows: on shorter lines, the depthwise kernel is as fast even if it transposes
_MANY_TAPS, _LEAST_VECTORS = 32, 3  # that repay staging each of many groups, with so long a line


def _program(given: Problem) -> Program:
    if max(math.prod(given.dims[at].kernel for at in axes) for axes in given.stages) > _MOST_TAPS:
        raise Unsuitable
    tiles, buffers = tiling.choose(given), len(given.channels.steps)
    table, stages, calls = Table(buffers), [], []
    source, result, *operands = (
        Place(buffer, 0, [dim.steps[buffer] for dim in (*given.dims, given.channels)])
        for buffer in (IMAGE, RESULT, *range(FIRST_OPERAND, buffers))
    )
    *earlier, last = (StagePlanner(given, tiles, index) for index in range(len(given.stages)))
    stage = given.output_stage
    for planner in earlier:
        target = planner.scratch_target(table, whole=True)
        stages.append(planner.stage(table, source, target, stage.accumulator, finishes=False))
        source = target
    only_rounds = not (stage.operands or stage.epilogue or dtypes.is_complex(stage.result))
    if only_rounds and last.can_address(result, stage.result):
        stages.append(last.stage(table, source, result, stage.result, finishes=False))
    else:
        sums = last.scratch_target(table, whole=False)
        calls = epilogue_calls(table, last, sums, [result, *operands])
        stages.append(last.stage(table, source, sums, stage.accumulator, finishes=True))

    # Stages find their own pixels, so only the outer axes move the image.
    cuts = [
        (kernel.Cut(dim.windows, count, unit), 0, *dim.steps[1:])
        for dim, count, unit in zip(given.dims, tiles.tiles, tiles.units, strict=True)
    ][::-1] + [(kernel.Cut(dim.windows, dim.windows, 1), *dim.steps) for dim in given.outer]
    count = math.prod([*tiles.tiles, *(dim.windows for dim in given.outer)])
    header = kernel.Header(
        count, buffers, table.frame, last.channels, last.itemsize, *table.add(*cuts), *table.add(*stages),
        *table.add(*calls), not epilogue.is_vector_code(given.output_stage),
    )  # fmt: skip
    table.words[: len(header)] = header
    whole, *parts = kernel.compiled()
    launch = threads.launcher(whole, np.array(table.words, np.int64), table.scratch_bytes, count, tiles.work)
    of_parts = array.array("q", [part.address for part in parts])

    def run(addresses: Addresses, stream: int, keep_alive: object = table.kept) -> None:
        held = array.array("q", addresses)
        launch(held.buffer_info()[0], of_parts.buffer_info()[0], 0, stream)

    return Program(run)


def separable(plan: SeparablePlan) -> Program:
    return _program(problem.of_separable(plan))


def _pays(plan: ConvPlan, given: Problem) -> bool:
    """Beside the direct kernels, which run along groups where there are many."""
    lanes, (*others, line) = vectors.lanes_of(plan.product.accumulator), given.dims
    taps, stride = math.prod(dim.kernel for dim in given.dims), max(dim.stride for dim in given.dims)
    numbers = line.windows * given.channels.size
    if taps == 1 or stride > 1 + (line.windows >= _LONG_LINE and given.channels.size == 1):
        return False
    if plan.weight.shape[0] >= lanes:
        many = taps >= _MANY_TAPS and numbers >= _LEAST_VECTORS * lanes
        return many and (line.windows >= _DEPTHWISE_LINE or not depthwise.candidates(plan))
    block = min(numbers / lanes, BLOCK) * max(dim.windows for dim in others)
    return taps < _MANY_TAPS or (2 * numbers >= lanes and 2 * block >= BLOCK)


def dense(plan: ConvPlan) -> Program:
    given = problem.of_dense(plan)
    # A transposed convolution's padding must add nothing, even beside a weight that is not finite.
    if not _pays(plan, given) or (not plan.real_zeros and any(dim.is_padded for dim in given.dims)):
        raise Unsuitable
    return _program(given)
