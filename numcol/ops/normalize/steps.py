"""A normalisation in steps: the statistics go to the workspace, and a pointwise pass applies them."""

from collections.abc import Sequence

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32
from numcol.jit.epilogue.formula import Formula, Step
from numcol.ops.normalize.plan import MomentsPlan
from numcol.ops.operation import Compiler, Operation
from numcol.ops.pointwise.operation import Pointwise
from numcol.ops.pointwise.plan import Buffer, PointwisePlan, in_order_of, size_of
from numcol.ops.program import IMAGE, RESULT, Chain, Program, aligned, input_slot

_LEAST_RUN = 128  # groups of fewer neighbouring channels would make the CPU's pointwise runs short
_LEAST_SPREAD = 8  # elements that must share each statistic even once it is repeated for a group's channels


def _on_raw_input(formula: Formula) -> Formula:
    """With the mean and the scale as its last inputs."""
    count = formula.inputs
    places = [count + 3, *range(1, count), *range(count + 4, count + 4 + len(formula.steps))]
    steps = [step._replace(arguments=tuple(places[at] for at in step.arguments)) for step in formula.steps]
    if not steps and count > 1:  # its result is its last input
        steps = [Step("constant", number=1.0), Step("mul", (count - 1, count + 4))]
    return Formula(count + 2, (Step("sub", (0, count)), Step("mul", (count + 2, count + 1)), *steps))


def _dense(dims: Sequence[LoopDim]) -> list[int]:
    return [FLOAT32.itemsize * size_of(dims[:at]) for at in range(len(dims))]


def program(
    compile: Compiler,
    mean: type[Operation],
    kept: Sequence[LoopDim],
    reduced: Sequence[LoopDim],
    buffers: Sequence[Buffer],
    eps: float,
    formula: Formula,
) -> Program:
    kept, reduced = (in_order_of(0, dims, len(buffers)) for dims in (kept, reduced))
    chain, unused, plane = Chain(), (IMAGE, 0), aligned(FLOAT32.itemsize * size_of(kept))
    statistics, steps, floats = chain.scratch(2 * plane), _dense(kept), Buffer(RESULT, FLOAT32)
    outer = in_order_of(
        0, [LoopDim(dim.extent, (dim.steps[0], step)) for dim, step in zip(kept, steps, strict=True)], 2
    )
    inner = in_order_of(0, [LoopDim(dim.extent, (dim.steps[0], 0)) for dim in reduced], 2)
    moments = MomentsPlan(outer, inner, buffers[0], floats, size_of(inner), eps, (0, plane))
    chain.add(compile(mean, moments), (IMAGE, 0), unused, statistics)

    channels, *pixels = reduced
    is_grouped = kept[0].steps[0] == channels.extent * channels.steps[0] and size_of(pixels) >= _LEAST_SPREAD
    if is_grouped and channels.extent < _LEAST_RUN and not compile.is_gpu:
        kept, reduced = (channels, *kept), pixels
        narrow, steps, wide = [0, *steps], _dense(kept), aligned(FLOAT32.itemsize * size_of(kept))
        dims = [LoopDim(dim.extent, (*both,)) for dim, *both in zip(kept, narrow, steps, strict=True)]
        dims.append(LoopDim(2, (plane, wide)))
        copy = PointwisePlan(Formula(1, ()), in_order_of(1, dims, 2), (Buffer(IMAGE, FLOAT32), floats))
        chain.add(compile(Pointwise, copy), statistics, unused, statistics := chain.scratch(2 * wide))
        plane = wide

    loops = [
        LoopDim(dim.extent, (*dim.steps[:-1], step, step, dim.steps[-1]))
        for dim, step in zip((*kept, *reduced), steps + [0] * len(reduced), strict=True)
    ]
    *inputs, result = buffers
    both = [Buffer(input_slot(len(inputs) + at), FLOAT32) for at in range(2)]
    plan = PointwisePlan(
        _on_raw_input(formula), in_order_of(-1, loops, len(buffers) + 2), (*inputs, *both, result)
    )
    places = [*((each.slot, 0) for each in inputs), statistics, (statistics[0], statistics[1] + plane)]
    chain.add(compile(Pointwise, plan), places[0], places[1], (RESULT, 0), *places[2:])
    return chain.program()
