"""Direct convolution: chooses among its ways of running a plan.

Static `tiles` take milliseconds to plan. So a known layer at a new image size runs on `dynamic_tiles`, until
it has run often enough to repay that. Where too many tiles touch the padding, they read a `padded_copy`.
"""

import contextlib
import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from numcol.core.indexmath import CONSTANT
from numcol.core.tiles import Unsuitable, first_suitable
from numcol.cpu.conv.common import channels_last, epilogue, geometry, packing, padded_copy, schedule
from numcol.cpu.conv.common.configs import ALONG_FILTERS
from numcol.cpu.conv.common.geometry import PassView, Phases
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.direct import dynamic_copies, dynamic_indirection, interleaved, non_finite, selection
from numcol.cpu.conv.direct.dynamic_tiles import DynamicPass, invariant_steps
from numcol.cpu.conv.direct.sizing import work_of
from numcol.cpu.conv.direct.tiles import Planner
from numcol.cpu.runtime import threads
from numcol.ops.conv.plan import ConvPlan, View, bytes_in
from numcol.ops.program import FIRST_OPERAND, IMAGE, WEIGHT, Addresses, Packing, Program

_FEW_OUTPUTS, _MANY_TERMS = 32, 1 << 16  # so few long sums take less time than their tables would
_FEW_WINDOWS = 256  # for so few, packing the weights in a pass of their own shows in the time
_HEAVY_FACTOR = 5  # times as many, where the weight outweighs the image
_DYNAMIC_CALLS, _DYNAMIC_SECONDS = 8, 0.25  # at most, before the static tiles are planned
_MOST_DYNAMIC_PASSES = 8  # each is a launch of its own
_MOST_DYNAMIC_WORK = 1 << 30  # for each thread: a longer call loses more on dynamic tiles than it saves
_MOST_COPIED_BYTES = 4 << 20  # of an image that is padded only to save planning
_LEAST_INSIDE = 0.65  # of the taps: with fewer, multiplying the padding too could take twice as long
_MOST_LAYERS, _MOST_DYNAMIC_FORMS = 256, 32  # cached: layers, and passes of each


class _Layer(NamedTuple):
    """What the plans for all image sizes share."""

    panels: packing.Panels
    packer: Packing
    image: View  # of its first call
    dynamic_passes: dict[object, DynamicPass]  # for each form of pass


_layers: dict[object, _Layer] = {}


def _layer_key(plan: ConvPlan, view: PassView) -> object:
    """All that the kernel's choice, the packing and the dynamic tiles depend on."""
    return (
        plan.weight[:3], plan.product, plan.output_stage,
        selection.innermost(plan.image), selection.innermost(plan.result),
        plan.output_stage.biased and plan.operands[0].strides,
        *((*dim[:3], dim.windows == 1) for dim in plan.passes[-1]),
        *(dim[:3] for dim in view.dims),
    )  # fmt: skip


def _without_taps(plan: ConvPlan, phases: Phases) -> Run:
    views = [geometry.view_of(plan, dims) for dims in phases.passes]
    shape = *plan.result.shape[1:3], *phases.view.windows
    zeros = schedule.zeros(len(shape))
    return _in_turn([epilogue.of_sums(plan, shape, view.outputs, lambda *_: zeros) for view in views])


def _in_turn(runners: Sequence[Run]) -> Run:
    def run(addresses: Addresses, stream: int) -> None:
        for runner in runners:
            runner(addresses, stream)

    return runners[0] if len(runners) == 1 else run


def _dynamic_at_first(dynamic: Run, static: Run) -> Run:
    calls, seconds = _DYNAMIC_CALLS, _DYNAMIC_SECONDS

    def run(addresses: Addresses, stream: int) -> None:
        nonlocal calls, seconds
        if calls <= 0:
            return static(addresses, stream)
        start = perf_counter()
        dynamic(addresses, stream)
        seconds -= perf_counter() - start
        calls = calls - 1 if seconds > 0 else 0

    return run


def _planners(plan: ConvPlan, panels: packing.Panels, skips: bool) -> list[Planner | Phases]:
    with contextlib.suppress(Unsuitable):
        together = interleaved.Planner(plan, panels, skips=skips)
        if schedule.is_quick_to_plan(together.count_kinds(), together.work):
            return [together]
    every = geometry.phases(plan)
    return [Planner(plan, each, panels, skips=skips) if each.view.taps else each for each in every]


def _runner(plan: ConvPlan, planners: Sequence[Planner | Phases]) -> Run:
    return _in_turn([p.runner() if isinstance(p, Planner) else _without_taps(plan, p) for p in planners])


def _static(plan: ConvPlan, panels: packing.Panels, skips: bool = True, guarded: bool = True) -> Run:
    """Only if `guarded` does it also handle weights that are not finite."""
    every = _planners(plan, panels, skips)
    planners = [each for each in every if isinstance(each, Planner)]

    def guard(run: Run, skipping: set[bool]) -> Run:
        return _guarded(run, plan, panels, skipping) if guarded else run

    def static() -> Run:
        return guard(_runner(plan, every), set().union(*(each.skipping for each in planners)))

    def from_copy() -> Run:
        inner, copying = padded_copy.with_copy(plan)
        run = copying(_runner(inner, _planners(inner, panels, skips)))
        return guard(run, {False for each in planners if each.view.has_zeros})

    try:
        kinds = sum(each.count_kinds() for each in planners)
        if schedule.is_quick_to_plan(kinds, sum(each.work for each in planners)):
            return static()
    except Unsuitable:
        return from_copy()
    return first_suitable([from_copy, static])


def _with_zeros(skipping: Run, plan: ConvPlan, panels: packing.Panels) -> Run:
    exact = packing.on_demand(plan, lambda: _static(plan, panels, skips=False))
    if geometry.view_of(plan, *plan.passes).share_inside >= _LEAST_INSIDE:
        return exact
    return non_finite.patched(plan, panels, skipping, exact)


def _guarded(run: Run, plan: ConvPlan, panels: packing.Panels, skipping: set[bool]) -> Run:
    """Sends weights that are not finite another way, if `run` treats constant padding wrongly for them.
    `skipping` has, for each pass with such padding, whether it is skipped."""
    if plan.real_zeros not in skipping:
        return run
    if plan.real_zeros:
        exact = packing.on_demand(plan, lambda: _with_zeros(run, plan, panels))
    else:
        exact = non_finite.in_parts(plan, panels, lambda parts: _static(parts, panels, guarded=False))
    return packing.unless_finite(run, exact)


def _dynamic_pass(plan: ConvPlan, phases: Phases, layer: _Layer, is_padded: bool) -> DynamicPass:
    view, dynamic_passes = phases.view, layer.dynamic_passes
    dims = [(*dim[:3], dim.first_tap, dim.tap_stride) for dim in view.dims]
    key = view.weight, is_padded, invariant_steps(view.image), invariant_steps(view.outputs[0]), *dims
    if not (cached := dynamic_passes.get(key)):
        if len(dynamic_passes) >= _MOST_DYNAMIC_FORMS:
            dynamic_passes.clear()
        cached = dynamic_passes[key] = Planner(plan, phases, layer.panels).dynamic_pass()
    return cached


def _dynamic_runner(plan: ConvPlan, groups: Sequence[Phases], layer: _Layer) -> tuple[Run, set[bool]]:
    """The runner, and the `skipping` that `_guarded` takes."""
    # Beyond the image there are no operands, and a user's function must not see the sums.
    if len(plan.operands) > plan.output_stage.biased or not epilogue.is_vector_code(plan.output_stage):
        bare, then = epilogue.apart(plan)
        run, skipping = _dynamic_runner(bare, geometry.phases(bare), layer)
        return _in_turn([lambda addresses, stream: run(addresses[:FIRST_OPERAND], stream), then]), skipping
    if plan.border != CONSTANT and any(view.is_padded for view, _ in groups):
        if bytes_in(plan.image) > _MOST_COPIED_BYTES:
            raise Unsuitable
        inner, copying = padded_copy.with_copy(plan)
        return copying(_dynamic_runner(inner, geometry.phases(inner), layer)[0]), set()
    runners, skipping = [], set()
    for first, passes in groups:
        is_padded = first.is_padded
        if not first.taps:
            runners.append(_without_taps(plan, Phases(first, passes)))
            continue
        for index, dims in enumerate(passes):
            phases = Phases(geometry.view_of(plan, dims) if index else first, [dims])
            cached = _dynamic_pass(plan, phases, layer, is_padded)
            runners.append(cached.runner(phases.view, work_of(phases, layer.panels)))
            skipping |= {cached.skips} if is_padded else set()
    return _in_turn(runners), skipping


def _dynamic(plan: ConvPlan, groups: Sequence[Phases], layer: _Layer) -> Run:
    if len(plan.passes) > _MOST_DYNAMIC_PASSES or len(plan.image.shape) > dynamic_copies.AXES:
        raise Unsuitable
    run, skipping = _dynamic_runner(plan, groups, layer)
    return _guarded(run, plan, layer.panels, skipping)


def _packing_planner(plan: ConvPlan, panels: packing.Panels, skips: bool = True) -> Planner:
    if len(plan.passes) > 1:
        return interleaved.Planner(plan, panels, True, skips)
    return Planner(plan, geometry.phases(plan)[0], panels, True, skips)


def _packing_tiles(plan: ConvPlan, panels: packing.Panels, skips: bool) -> Run:
    planner = _packing_planner(plan, panels, skips)
    if selection.innermost(plan.image)[ALONG_FILTERS] or not planner.restages():
        return planner.runner()
    inner, copying = channels_last.with_copy(plan, planner.how)
    return copying(_packing_planner(inner, panels, skips).runner())


def _unpacked(plan: ConvPlan, view: PassView, panels: packing.Panels, packed: Run) -> Run | None:
    """Tiles that pack their own weights, where that pays. `packed` packs them all first."""
    windows = math.prod(view.windows)
    heavy = windows * plan.image.size <= 2 * _FEW_WINDOWS * plan.weight.size  # each tile reads all the pixels
    few = windows <= _FEW_WINDOWS * (_HEAVY_FACTOR if heavy and not panels.stay_cached else 1)
    if not (few and view.taps and panels.config.along == ALONG_FILTERS):
        return None
    try:
        careful = _packing_planner(plan, panels).checks_weights
    except Unsuitable:
        return None

    def alone(skips: bool) -> Run:
        return packing.on_demand(plan, lambda: _packing_tiles(plan, panels, skips))

    if not careful:
        return alone(True)
    return packing.with_own_flag(alone(True), alone(False) if plan.real_zeros else packed)


def _with_weight_moved(run: Run, shift: int) -> Run:
    return lambda at, stream: run([at[IMAGE], at[WEIGHT] + shift, *at[WEIGHT + 1 :]], stream)


def conv(plan: ConvPlan) -> Program:
    plan, shift = geometry.with_rising_taps(plan)
    run, packer, unpacked = _runners(plan)
    if shift:
        packer = packer._replace(run=_with_weight_moved(packer.run, shift))
        run, unpacked = _with_weight_moved(run, shift), unpacked and _with_weight_moved(unpacked, shift)
    return Program(run, 0, packer, unpacked)


def _runners(plan: ConvPlan) -> tuple[Run, Packing, Run | None]:
    """For packed weights, for packing them, and if it pays, for weights as they are."""
    if not (plan.image.size and plan.weight.size):
        raise Unsuitable
    if plan.result.size <= _FEW_OUTPUTS and plan.weight.size >= _MANY_TERMS * plan.result.size:
        raise Unsuitable
    groups = geometry.phases(plan)
    key = _layer_key(plan, groups[-1].view)
    if not (layer := _layers.get(key)):
        if len(_layers) >= _MOST_LAYERS:
            _layers.clear()
        layer = _layers[key] = _Layer(*packing.plain(plan, selection.choose(plan)), plan.image, {})
        dynamic_copies.copy_clipped()  # so that another size finds them compiled
        dynamic_indirection.write_tables_and_call()
    panels, packer, *_ = layer
    static = packing.on_demand(plan, lambda: _static(plan, panels))
    unpacked = _unpacked(plan, groups[0].view, panels, packing.after_packing(static, packer))
    work = sum(work_of(each, panels) for each in groups)
    if layer.image.shape != plan.image.shape and work <= _MOST_DYNAMIC_WORK * threads.available():
        with contextlib.suppress(Unsuitable):
            dynamic = _dynamic(plan, groups, layer)
            run = _dynamic_at_first(dynamic, static)
            unpacked = unpacked and _dynamic_at_first(packing.after_packing(dynamic, packer), unpacked)
            return run, packer, unpacked
    return static if unpacked else _static(plan, panels), packer, unpacked
