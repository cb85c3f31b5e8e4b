"""Direct convolution: chooses among its ways of running a plan.

`tiles` that are fitted to the image take milliseconds to plan. Until a plan has run often enough to repay
that, `stencils` serve as a *stopgap* for a known layer at a new image size. Where too many tiles touch the
padding, they read a `padded` copy.
"""

import contextlib
import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from numcol.core.indexmath import CONSTANT
from numcol.core.tiles import Unsuitable, first_suitable
from numcol.cpu.conv import (
    clipping,
    finishing,
    fitting,
    geometry,
    non_finite,
    packing,
    padded,
    products,
    schemes,
    scripts,
)
from numcol.cpu.conv.geometry import Geometry, Phases
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.schemes import ALONG_FILTERS
from numcol.cpu.conv.scripts import Run
from numcol.cpu.conv.stencils import Stock, lasting_steps
from numcol.cpu.conv.tiles import Planner, work_of
from numcol.cpu.runtime import threads
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import FIRST_OPERAND, Addresses, Packing, Program

_FEW_OUTPUTS, _MANY_TERMS = 32, 1 << 16  # the general kernel makes so few sums before their terms are listed
_FEW_WINDOWS = 256  # for so few, a round trip of the packed weights through memory shows in the time
_STOPGAP_CALLS, _STOPGAP_SECONDS = 8, 0.25  # stencils serve for so many calls, and for so long, at most
_MOST_STENCIL_PASSES = 8
_MOST_STENCIL_WORK = 1 << 30  # for each thread: a longer call loses more by stencils than it saves
_MOST_COPIED_BYTES = 4 << 20  # of an image that is padded only to save planning
_LEAST_INSIDE = 0.65  # of the taps: with fewer, multiplying the padding too could take twice as long
_MOST_LAYERS, _MOST_STOCKS = 256, 32  # that are kept: in all, and for a layer


class _Layer(NamedTuple):
    """What the plans for all image sizes share."""

    panels: Panels
    packer: Packing
    image: View  # the first
    stocks: dict[object, Stock]  # for each form of pass


_layers: dict[object, _Layer] = {}


def _layer_key(plan: ConvPlan, view: Geometry) -> object:
    """All that the choice of a scheme, the packing and a stencil depend on."""

    def form(array: View) -> tuple[int, ...]:
        _, group_step, channel_step, *steps = (abs(step) or math.inf for step in array.strides)
        nearest = min(group_step, channel_step, *steps)
        return group_step == nearest, channel_step == nearest, min(steps) == nearest

    return (
        plan.weight[:3], plan.product, plan.finish, form(plan.image), form(plan.result),
        plan.finish.biased and plan.operands[0].strides,
        *((*dim[:3], dim.windows == 1) for dim in plan.passes[-1]),
        *(dim[:3] for dim in view.dims),
    )  # fmt: skip


def _without_taps(plan: ConvPlan, phases: Phases) -> Run:
    views = [geometry.geometry(plan, dims) for dims in phases.passes]
    shape = *plan.result.shape[1:3], *phases.view.windows
    zeros = scripts.zeros(len(shape))
    return _in_turn(
        [finishing.of_sums(plan, shape, view.outputs, lambda script, box: zeros) for view in views]
    )


def _in_turn(runners: Sequence[Run]) -> Run:
    def run(addresses: Addresses, stream: int) -> None:
        for runner in runners:
            runner(addresses, stream)

    return runners[0] if len(runners) == 1 else run


def _for_now(stopgap: Run, lasting: Run) -> Run:
    calls, seconds = _STOPGAP_CALLS, _STOPGAP_SECONDS

    def run(addresses: Addresses, stream: int) -> None:
        nonlocal calls, seconds
        if calls <= 0:
            return lasting(addresses, stream)
        start = perf_counter()
        stopgap(addresses, stream)
        seconds -= perf_counter() - start
        calls = calls - 1 if seconds > 0 else 0

    return run


def _planners(plan: ConvPlan, panels: Panels, skips: bool) -> list[Planner | Phases]:
    return [
        Planner(plan, each, panels, skips=skips) if each.view.taps else each for each in geometry.phases(plan)
    ]


def _runner(plan: ConvPlan, planners: Sequence[Planner | Phases]) -> Run:
    return _in_turn(
        [each.runner() if isinstance(each, Planner) else _without_taps(plan, each) for each in planners]
    )


def _tiled(plan: ConvPlan, panels: Panels, skips: bool = True, guarded: bool = True) -> Run:
    """If `guarded`, it minds that only finite weights make a zero in the padding the same as no tap."""
    every = _planners(plan, panels, skips)
    planners = [each for each in every if isinstance(each, Planner)]

    def guard(run: Run, skipping: set[bool]) -> Run:
        return _guarded(run, plan, panels, skipping) if guarded else run

    def fitted() -> Run:
        return guard(
            _runner(plan, every), {each.multiplier.skips for each in planners if each.view.has_zeros}
        )

    def from_copy() -> Run:
        inner, copying = padded.with_copy(plan)
        run = copying(_runner(inner, _planners(inner, panels, skips)))
        return guard(run, {False for each in planners if each.view.has_zeros})

    try:
        kinds = sum(each.count_kinds() for each in planners)
        if scripts.is_quick_to_plan(kinds, sum(each.work for each in planners)):
            return fitted()
    except Unsuitable:
        return from_copy()
    return first_suitable([from_copy, fitted])


def _with_zeros(skipping: Run, plan: ConvPlan, panels: Panels) -> Run:
    exact = packing.on_demand(plan, lambda: _tiled(plan, panels, skips=False))
    if geometry.geometry(plan, *plan.passes).share_inside >= _LEAST_INSIDE:
        return exact
    return non_finite.mended(plan, panels, skipping, exact)


def _guarded(run: Run, plan: ConvPlan, panels: Panels, skipping: set[bool]) -> Run:
    """`skipping` tells whether the passes that have constant padding skip it."""
    if plan.real_zeros not in skipping:
        return run
    if plan.real_zeros:
        exact = packing.on_demand(plan, lambda: _with_zeros(run, plan, panels))
    else:
        exact = non_finite.in_parts(plan, panels, lambda parts: _tiled(parts, panels, guarded=False))
    return packing.unless_finite(run, exact)


def _stock(plan: ConvPlan, phases: Phases, layer: _Layer, is_padded: bool) -> Stock:
    view, stocks = phases.view, layer.stocks
    dims = [(*dim[:3], dim.first_tap, dim.tap_stride) for dim in view.dims]
    key = view.weight, is_padded, lasting_steps(view.image), lasting_steps(view.outputs[0]), *dims
    if not (stock := stocks.get(key)):
        if len(stocks) >= _MOST_STOCKS:
            stocks.clear()
        stock = stocks[key] = Planner(plan, phases, layer.panels).stock()
    return stock


def _stencilled(plan: ConvPlan, groups: Sequence[Phases], layer: _Layer) -> tuple[Run, set[bool]]:
    """The runner, and whether its passes skip constant padding."""
    if not finishing.is_vector_code(plan.finish):  # a user's function must not see sums beyond the image
        bare, finish = finishing.apart(plan)
        run, skipping = _stencilled(bare, geometry.phases(bare), layer)
        return _in_turn([lambda addresses, stream: run(addresses[:FIRST_OPERAND], stream), finish]), skipping
    if plan.border != CONSTANT and any(view.is_padded for view, _ in groups):
        if scripts.bytes_in(plan.image) > _MOST_COPIED_BYTES:
            raise Unsuitable
        inner, copying = padded.with_copy(plan)
        return copying(_stencilled(inner, geometry.phases(inner), layer)[0]), set()
    runners, skipping = [], set()
    for first, passes in groups:
        is_padded = first.is_padded
        if not first.taps:
            runners.append(_without_taps(plan, Phases(first, passes)))
            continue
        for index, dims in enumerate(passes):
            phases = Phases(geometry.geometry(plan, dims) if index else first, [dims])
            stock = _stock(plan, phases, layer, is_padded)
            runners.append(stock.runner(phases.view, work_of(phases, layer.panels)))
            skipping |= {stock.skips} if is_padded else set()
    return _in_turn(runners), skipping


def _from_stencils(plan: ConvPlan, groups: Sequence[Phases], layer: _Layer) -> Run:
    if len(plan.passes) > _MOST_STENCIL_PASSES or len(plan.image.shape) > clipping.AXES:
        raise Unsuitable
    run, skipping = _stencilled(plan, groups, layer)
    return _guarded(run, plan, layer.panels, skipping)


def _unpacked(plan: ConvPlan, phases: Phases, panels: Panels) -> Run | None:
    """Tiles that pack their own weights, where that pays."""
    view = phases.view
    few = math.prod(view.windows) <= _FEW_WINDOWS and not panels.stay_cached
    if len(plan.passes) > 1 or not (few and view.taps and panels.scheme.along == ALONG_FILTERS):
        return None
    careful = view.has_zeros and products.skips_padding(view, panels.scheme) == plan.real_zeros
    if careful and not plan.real_zeros:
        return None

    def alone(skips: bool) -> Run:
        return packing.on_demand(plan, lambda: Planner(plan, phases, panels, True, skips).runner())

    return packing.with_own_flag(alone(True), alone(False) if careful else None)


def conv(plan: ConvPlan) -> Program:
    if not (plan.image.size and plan.weight.size):
        raise Unsuitable
    if plan.result.size <= _FEW_OUTPUTS and plan.weight.size >= _MANY_TERMS * plan.result.size:
        raise Unsuitable
    groups = geometry.phases(plan)
    key = _layer_key(plan, groups[-1].view)
    if not (layer := _layers.get(key)):
        if len(_layers) >= _MOST_LAYERS:
            _layers.clear()
        layer = _layers[key] = _Layer(*packing.plain(plan, schemes.choose(plan)), plan.image, {})
        clipping.compiled()  # so that another size finds them compiled
        fitting.compiled()
    panels, packer, *_ = layer
    unpacked = _unpacked(plan, groups[0], panels)
    work = sum(work_of(each, panels) for each in groups)
    if layer.image.shape != plan.image.shape and work <= _MOST_STENCIL_WORK * threads.available():
        with contextlib.suppress(Unsuitable):
            stopgap = _from_stencils(plan, groups, layer)
            run = _for_now(stopgap, packing.on_demand(plan, lambda: _tiled(plan, panels)))
            unpacked = unpacked and _for_now(packing.after_packing(stopgap, packer), unpacked)
            return Program(run, 0, packer, unpacked)
    return Program(_tiled(plan, panels), 0, packer, unpacked)
