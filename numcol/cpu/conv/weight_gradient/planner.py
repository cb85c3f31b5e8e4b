"""The weight gradient: chooses among its ways of running a plan.

Two of them do not multiply the zeros of the padding, which shows only beside a factor that is not finite. So
they check their sums, and if any is not finite, the plain `tiles` run after all.
"""

import contextlib
import ctypes
import functools
import math

from numcol.core import dtypes, indexmath
from numcol.core.tiles import Unsuitable
from numcol.cpu import general
from numcol.cpu.conv.common import configs, host_arrays
from numcol.cpu.conv.common.padded_copy import with_copy
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.weight_gradient import depthwise, tiles
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, PassDim
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Addresses, Program

_SWAPPED_SHARE = 0.6  # of the products' time, at most: the other factor takes longer to pack


def _plain(plan: ConvPlan, checks: bool = False) -> Program:
    planner = tiles.Planner(plan, checks)
    with contextlib.suppress(Unsuitable):
        if planner.is_quick():
            return planner.program()
    try:
        inner, copying = with_copy(plan)
    except Unsuitable:
        return planner.program()
    program = tiles.Planner(inner, checks).program()
    return program._replace(run=copying(program.run))


def _is_padded(plan: ConvPlan) -> bool:
    return any(map(PassDim.is_padded, plan.passes[0], plan.image.shape[3:]))


def _may_skip(plan: ConvPlan) -> bool:
    """Whether any padding is constant, and every window has a pixel, so that its gradient reaches a sum."""
    for dim, size in zip(plan.passes[0], plan.image.shape[3:], strict=True):
        inside = dim.before < indexmath.span(dim.kernel, dim.dilation) and dim.dilation <= size
        if dim.is_padded(size) and not (inside and (dim.windows - 1) * dim.stride - dim.before < size):
            return False
    return plan.border == indexmath.CONSTANT or not _is_padded(plan)


def _unless_finite(program: Program, plan: ConvPlan) -> Program:
    @functools.cache
    def exact() -> Run:
        try:
            return host_arrays.standalone(_plain(plan))
        except Unsuitable:
            return general.program(algorithm.weight_gradient(plan)).run

    def run(addresses: Addresses, stream: int) -> None:
        flag = ctypes.c_int64()
        program.run([*addresses[: tiles.FLAG], ctypes.addressof(flag), *addresses[tiles.FLAG + 1 :]], stream)
        if flag.value:
            exact()(addresses, stream)

    return program._replace(run=run)


def _swapped(plan: ConvPlan) -> ConvPlan:
    """At stride 1, the gradient may stand for the image, so that the vectors run along the channels."""
    (dims,), product = plan.passes, plan.product
    if any((dim.stride, dim.first_output, dim.output_stride) != (1, 0, 1) for dim in dims):
        raise Unsuitable
    reverse = tuple(
        PassDim(
            dim.kernel, 1, dim.dilation, (dim.kernel - 1) * dim.dilation - dim.before, size,
            dim.first_tap + (dim.kernel - 1) * dim.tap_stride, -dim.tap_stride,
        )
        for dim, size in zip(dims, plan.image.shape[3:], strict=True)
    )  # fmt: skip
    conjugated = {None: None, "image": "weight", "weight": "image"}[product.conjugated]
    return plan._replace(
        image=plan.result, weight=plan.weight.transposed(0, 2, 1), result=plan.image, passes=(reverse,),
        border=indexmath.CONSTANT,
        product=product._replace(image=product.weight, weight=product.image, conjugated=conjugated),
    )  # fmt: skip


def _cycles(plan: ConvPlan) -> float:
    windows = math.prod(plan.result.shape[3:])
    return windows * configs.product_cycles(tiles.config_of(plan), *plan.weight.shape[:2])


def _along_channels(plan: ConvPlan, is_float: bool) -> Program:
    other = _swapped(plan)
    if _cycles(other) > _SWAPPED_SHARE * _cycles(plan):
        raise Unsuitable
    checks = is_float and (_is_padded(plan) or _is_padded(other))
    inner = _plain(other, checks)

    def run(at: Addresses, stream: int) -> None:
        inner.run([at[RESULT], at[WEIGHT], at[IMAGE], *at[RESULT + 1 :]], stream)

    program = inner._replace(run=run)
    return _unless_finite(program, plan) if checks else program


def _depthwise(plan: ConvPlan, is_float: bool) -> Program:
    planner = depthwise.Planner(plan, is_float)  # it multiplies zeros for the windows that a block lacks
    if not planner.is_quick():
        raise Unsuitable
    return _unless_finite(planner.program(), plan) if is_float else planner.program()


def weight_gradient(plan: ConvPlan) -> Program:
    if not (plan.image.size and plan.result.size and plan.real_zeros):
        raise Unsuitable
    for way in (_depthwise, _along_channels) if _may_skip(plan) else ():
        with contextlib.suppress(Unsuitable):
            return way(plan, not dtypes.is_integer(plan.product.accumulator))
    return _plain(plan)
