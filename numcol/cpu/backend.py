"""The CPU backend: tiles where a plan can be cut into them, and the general kernels for the rest."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numba

from numcol.core.dtypes import Reduction
from numcol.core.errors import BackendError
from numcol.core.tiles import Unsuitable, first_suitable
from numcol.cpu import general
from numcol.cpu.columns import budget, geometry, narrow_sums, strips
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.shuffles import col2im as col2im_shuffles
from numcol.cpu.columns.shuffles import im2col as im2col_shuffles
from numcol.cpu.columns.strided import gather, im2col, scatter
from numcol.cpu.conv import general as general_conv
from numcol.cpu.conv import weight_gradient
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.winograd import planner as winograd
from numcol.jit import host
from numcol.ops.columns.plan import Kernel, Plan
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import Program

# The fast paths, in order of preference. A row raises `Unsuitable` for a plan that it cannot take.
PATHS: dict[str, list[Any]] = {
    "im2col": [im2col.tiled, im2col_shuffles.shuffled],
    "col2im": [
        scatter.disjoint,
        gather.gathered,
        scatter.tiled,
        col2im_shuffles.shuffled,
        strips.in_strips,
    ],
    "conv": [winograd.conv, direct.conv],
    "conv_grad_weight": [weight_gradient.weight_gradient],
}
# These are tried even after another path has taken a plan, and take it over if they can beat its cycles.
_CHALLENGERS = im2col_shuffles.shuffled, col2im_shuffles.shuffled
_LEAST_DEFERRED_BYTES = 1 << 20  # a shorter call would feel one more function round its kernel


def _fastest(
    paths: Sequence[Callable[..., Choice]], plan: Plan, *arguments: Any, challenged: bool = True
) -> Kernel:
    choice = None
    with budget.for_call(geometry.moved_bytes(plan)):
        for path in paths[:-1]:
            with contextlib.suppress(Unsuitable):
                if choice is None:
                    choice = path(plan, *arguments)
                elif challenged and path in _CHALLENGERS:
                    choice = path(plan, *arguments, choice.cycles)
    return (choice or paths[-1](plan, *arguments)).kernel


@functools.lru_cache(maxsize=256)
def _first_sizes(*window: object) -> list[int]:
    return []


def _is_another_size(plan: Plan) -> bool:
    """Whether the same window has come with the same channels and batch, but on other pixels."""
    kept = _first_sizes(
        plan.border, plan.pixel_bytes, *(a.size for a in plan.plain), *(a[1:4] for a in plan.spatial)
    )
    sizes = [axis.size for axis in plan.spatial]
    kept[:] = kept or sizes
    return kept != sizes


def _until_repeated(first: Kernel, later: Callable[[], Kernel]) -> Kernel:
    calls = itertools.count()
    return lambda *addresses: (later() if next(calls) else first)(*addresses)


class Cpu:
    on_host = True
    needs_alignment = False

    def describe(self) -> str:
        if numba.config.DISABLE_JIT:
            raise BackendError('backend "cpu" needs Numba\'s compiler: unset NUMBA_DISABLE_JIT')
        return f"{host.NAME}, {host.VECTOR_NAME}, {numba.config.NUMBA_NUM_THREADS} threads"

    def program(self, name: str, plan: Any, algorithm: Any, device: int) -> Program:
        if name == "conv":
            return self.conv(plan, device)
        if name == "conv_grad_weight":
            return self.weight_gradient(plan, device)
        kernel = getattr(self, name)(*plan, device)
        return Program(lambda addresses, stream: kernel(addresses[0], addresses[2], addresses[1], stream))

    def im2col(self, plan: Plan, pad: bytes, alignment: int, device: int) -> Kernel:
        fastest = functools.partial(_fastest, [*PATHS["im2col"], general.im2col], plan, pad, alignment)
        short = plan.entries * plan.pixel_bytes < _LEAST_DEFERRED_BYTES
        if short or budget.is_repeated() or not _is_another_size(plan):
            return fastest()
        # Sizes that change may never recur, so the challenger waits. Any path copies the same bits.
        return _until_repeated(fastest(challenged=False), functools.cache(fastest))

    def col2im(self, plan: Plan, reduction: Reduction, fill: bytes, alignment: int, device: int) -> Kernel:
        reduction = narrow_sums.narrowed(reduction, geometry.most_taps(plan))
        return _fastest([*PATHS["col2im"], general.col2im], plan, reduction, fill, alignment)

    def conv(self, plan: ConvPlan, device: int) -> Program:
        return first_suitable([*PATHS["conv"], general_conv.conv], plan)

    def weight_gradient(self, plan: ConvPlan, device: int) -> Program:
        return first_suitable([*PATHS["conv_grad_weight"], general_conv.weight_gradient], plan)


BACKEND = Cpu()
