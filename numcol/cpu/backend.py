"""The CPU backend: its table of fast paths, and the algorithm for the plans that none of them takes."""

import contextlib
import functools
import itertools
from typing import Any

import numba

from numcol.core.errors import BackendError
from numcol.core.tiles import Unsuitable, first_suitable
from numcol.cpu import general
from numcol.cpu.blend import adding, settling
from numcol.cpu.columns import budget, geometry, lines, narrowing, strips
from numcol.cpu.columns.shuffles import planner as shuffles
from numcol.cpu.columns.strided import gather, im2col, scatter
from numcol.cpu.conv import low_rank
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.fft import planner as fft
from numcol.cpu.conv.weight_gradient import planner as weight_gradient
from numcol.cpu.conv.winograd import planner as winograd
from numcol.cpu.normalize import moments, rows
from numcol.cpu.places import col2im as col2im_at
from numcol.cpu.places import im2col as im2col_at
from numcol.cpu.places import sorting
from numcol.cpu.pointwise import vectors
from numcol.cpu.separable import planner as filters
from numcol.cpu.windows import boxes, histogram, insertion, ranks, runs, stencil
from numcol.cpu.windows import scatter as scatter_windows
from numcol.jit import host
from numcol.ops.algorithm import Algorithm
from numcol.ops.columns.plan import Im2colPlan, Kernel, Plan
from numcol.ops.conv import fastmath
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Program
from numcol.ops.separable.operation import Separable

# The fast paths, in order of preference. A row raises `Unsuitable` for a plan that it cannot take.
PATHS: dict[str, list[Any]] = {
    "im2col": [im2col.tiled, shuffles.im2col, lines.by_lines],
    "col2im": [
        scatter.disjoint,
        gather.gathered,
        scatter.tiled,
        shuffles.col2im,
        strips.in_strips,
    ],
    "im2col_at": [im2col_at.in_blocks],
    "sort_places": [sorting.counting],
    "col2im_at": [col2im_at.in_tiles],
    "conv": [winograd.conv, filters.dense, direct.conv],
    "conv_separable": [filters.separable],
    "conv_grad_weight": [weight_gradient.weight_gradient],
    "reduce_windows": [
        scatter_windows.scatter,
        boxes.boxes,
        runs.runs,
        insertion.insertion,
        histogram.histogram,
        ranks.ranks,
        stencil.stencil,
    ],
    "map_windows": [stencil.stencil],
    "blend": [adding.blend],
    "settle": [settling.settle],
    "pointwise": [vectors.pointwise],
    "mean": [moments.mean],
    "normalize": [rows.normalize],
}
# These are tried even after another path has taken a plan, and take it over if they can beat its cycles.
_CHALLENGERS = shuffles.im2col, shuffles.col2im
_LEAST_DEFERRED_BYTES = 1 << 20  # a shorter call would feel one more function round its kernel


def _fastest(name: str, plan: Any, challenged: bool = True) -> Kernel | None:
    """The kernel of a fast path for columns, if any takes the plan."""
    choice = None
    with budget.for_call(geometry.moved_bytes(plan.loops)):
        for path in PATHS[name]:
            if path in _CHALLENGERS:
                budget.renew()
            with contextlib.suppress(Unsuitable):
                if choice is None:
                    choice = path(*plan)
                elif challenged and path in _CHALLENGERS:
                    choice = path(*plan, choice.cycles)
    return choice and choice.kernel


@functools.lru_cache(maxsize=256)
def _first_sizes(*window: object) -> list[int]:
    return []


def _is_another_size(plan: Plan) -> bool:
    """Whether the same window has come with the same channels and batch, but on other pixels."""
    kept = _first_sizes(
        plan.borders, plan.pixel_bytes, *(a.size for a in plan.plain), *(a[1:4] for a in plan.spatial)
    )
    sizes = [axis.size for axis in plan.spatial]
    kept[:] = kept or sizes
    return kept != sizes


def _im2col(plan: Im2colPlan) -> Kernel | None:
    short = plan.loops.entries * plan.loops.pixel_bytes < _LEAST_DEFERRED_BYTES
    if short or budget.is_repeated() or not _is_another_size(plan.loops):
        return _fastest("im2col", plan)
    # Sizes that change may never recur, so the challenger waits for a second call. All copy the same bits.
    first, calls = _fastest("im2col", plan, challenged=False), itertools.count()
    later: Any = functools.cache(lambda: _fastest("im2col", plan) or first)
    return first and (lambda *addresses: (later() if next(calls) else first)(*addresses))


def _program(name: str, plan: Any, algorithm: Algorithm) -> Program:
    with contextlib.suppress(Unsuitable):
        directly = functools.partial(_program, "conv", algorithm=Convolution.algorithm)
        return fastmath.by_fft(name, plan, False, lambda forward: fft.conv(forward, directly))
    return first_suitable([*PATHS.get(name, ()), lambda plan: general.program(algorithm(plan))], plan)


def _with_terms(plan: ConvPlan, otherwise: Program) -> Program:
    return low_rank.conv(plan, otherwise, lambda term: _program(Separable.name, term, Separable.algorithm))


class Cpu:
    on_host = True
    is_gpu = False
    needs_alignment = False

    def describe(self) -> str:
        if numba.config.DISABLE_JIT:
            raise BackendError('backend "cpu" needs Numba\'s compiler: unset NUMBA_DISABLE_JIT')
        return f"{host.NAME}, {host.VECTOR_NAME}, {numba.config.NUMBA_NUM_THREADS} threads"

    def program(self, name: str, plan: Any, algorithm: Algorithm, device: int) -> Program:
        if name == "im2col":
            kernel = _im2col(plan)
        elif name == "col2im":
            kernel = _fastest(name, narrowing.with_narrow_sums(plan))
        elif name == "conv":
            return _with_terms(plan, _program(name, plan, algorithm))
        else:
            return _program(name, plan, algorithm)
        if kernel is None:
            return general.program(algorithm(plan))
        return Program(lambda at, stream: kernel(at[IMAGE], at[RESULT], at[WEIGHT], stream))


BACKEND = Cpu()
