"""How a plan becomes a program on the GPU or in the simulator: by a fast path, or else by the algorithm."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable, first_suitable
from numcol.cuda.blend import adding as blending
from numcol.cuda.columns import (
    col2im_boxes,
    col2im_gather,
    col2im_staged,
    im2col_gather,
    im2col_staged,
    im2col_tiles,
    selection,
)
from numcol.cuda.conv import direct, low_rank
from numcol.cuda.conv.fft import planner as fft
from numcol.cuda.conv.igemm import forward, weight_gradient
from numcol.cuda.normalize import moments, rows
from numcol.cuda.places import col2im as col2im_at
from numcol.cuda.places import im2col as im2col_at
from numcol.cuda.places import launching
from numcol.cuda.pointwise import vectors
from numcol.cuda.runtime.launch import Bound, Launch, Limits, Runtime, Schedule, Variant
from numcol.cuda.separable import passes, shared_filter
from numcol.cuda.windows import boxes, footprints, tiled
from numcol.cuda.windows import direct as direct_windows
from numcol.ops.algorithm import Algorithm, LoopNest, address_count, address_words, in_turn
from numcol.ops.conv import fastmath
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Addresses, Packing, Program
from numcol.ops.separable.plan import SeparablePlan
from numcol.ops.windows.plan import WindowsPlan

# In order of preference. A row raises `Unsuitable`, or makes a `Launch` or a `Schedule`.
PATHS: dict[str, list[Any]] = {
    "im2col": [selection.im2col, im2col_gather.launch, im2col_tiles.launch, im2col_staged.launch],
    "col2im": [selection.col2im, col2im_gather.launch, col2im_boxes.launch, col2im_staged.launch],
    "im2col_at": [im2col_at.schedule],
    "sort_places": [launching.sort],
    "col2im_at": [col2im_at.schedule],
    "blend": [blending.launch],
    "conv": [shared_filter.conv, direct.conv, forward.conv],
    "conv_spaced": [direct.conv, forward.by_cells],
    "conv_separable": [passes.schedule],
    "conv_grad_weight": [direct.weight_gradient, weight_gradient.weight_gradient],
    "reduce_windows": [
        direct_windows.small_windows,
        boxes.schedule,
        footprints.schedule,
        tiled.schedule,
        direct_windows.any_windows,
    ],
    "map_windows": [direct_windows.small_windows, tiled.schedule, direct_windows.any_windows],
    "pointwise": [vectors.schedule],
    "mean": [moments.schedule],
    "normalize": [rows.schedule],
}


def choose(name: str, *arguments: Any) -> Any:
    """What the first suitable fast path makes, or None."""
    return first_suitable([*PATHS.get(name, ()), lambda *arguments: None], *arguments)


def general_launch(nest: LoopNest, limits: Limits) -> Launch:
    signature, words = nest.encoded()
    first, threads = address_count(len(nest.operands)), limits.threads // 4
    variant = Variant(".general_kernel", (signature, first), first + 1 + len(words), signature.is_ours)
    return Launch(variant, ceil_div(nest.size, threads), threads, 0, [nest.size, words], 4, first)


def _scheduled(
    plan: ConvPlan | SeparablePlan | WindowsPlan,
    schedule: Schedule,
    bind: Callable[[Launch], Bound],
    gradient: bool,
) -> Program:
    """A weight gradient's kernels get the addresses of `ConvPlan.weight_gradient_as_forward`."""

    def runner(launches: Sequence[Launch]) -> Callable[[Addresses, int], None]:
        kernels, operands = [bind(launch) for launch in launches], plan.operands

        def run(addresses: Addresses, stream: int) -> None:
            if gradient:
                addresses = addresses[IMAGE], addresses[RESULT], addresses[WEIGHT], *addresses[RESULT + 1 :]
            words = address_words(operands, addresses) if operands else addresses
            for kernel in kernels:
                kernel(words, stream)

        return run

    key = tuple((launch.variant, launch.ends, *launch.table()) for launch in schedule.packing)
    packing = Packing(repr(key), schedule.packed_bytes, runner(schedule.packing)) if key else None
    return Program(runner(schedule.launches), schedule.workspace_bytes, packing)


def _program(name: str, plan: Any, algorithm: Algorithm, limits: Limits, runtime: Runtime) -> Program:
    with contextlib.suppress(Unsuitable):
        return fastmath.by_fft(name, plan, True, lambda forward: fft.conv(forward, limits, runtime))
    bind = runtime.bind
    if name == "map_windows" and (reason := getattr(plan.function, "reason", None)):  # it is `Untraced`
        raise TypeError(f"func needs the CPU, because it {reason}")
    found = choose(name, *plan, limits) if name in ("im2col", "col2im") else choose(name, plan, limits)
    if found is None:
        return in_turn(algorithm(plan), lambda nest: bind(general_launch(nest, limits)))
    if not isinstance(found, Launch):
        return _scheduled(plan, found, bind, name == "conv_grad_weight")
    kernel = bind(found)
    if name == "blend":
        return Program(kernel)
    return Program(lambda at, stream: kernel((at[IMAGE], at[RESULT], at[WEIGHT]), stream))


def _separable(plan: SeparablePlan, bind: Callable[[Launch], Bound], limits: Limits) -> Program:
    if (schedule := choose("conv_separable", plan, limits)) is None:
        raise Unsuitable
    return _scheduled(plan, schedule, bind, False)


def program(name: str, plan: Any, algorithm: Algorithm, limits: Limits, runtime: Runtime) -> Program:
    made, term = (
        _program(name, plan, algorithm, limits, runtime),
        functools.partial(_separable, limits=limits),
    )
    return low_rank.conv(plan, made, runtime, term) if name == "conv" else made
