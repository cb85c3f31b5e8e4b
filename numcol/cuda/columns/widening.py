"""Rewrites a plan with fewer axes and wider elements, for vector loads and stores."""

from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import CHUNK
from numcol.ops.columns.plan import Axis, Plan, is_aligned, plain_axes, plain_axis, widen_channels, widen_rows

PLAIN_AXES = 3  # at most: batch, group and channel
SINGLE = plain_axis(1, 0, 0)


def _is_plain(axis: Axis) -> bool:
    return axis.kernel == axis.stride == 1 and axis.before == 0 and axis.windows == axis.size


def without_pointwise(plan: Plan) -> Plan:
    """A spatial axis whose windows are its pixels is a plain one, and may merge with others."""
    pointwise = [
        axis._replace(dilation=1, tap_step=0, tap_weight_step=0) for axis in plan.spatial if _is_plain(axis)
    ]
    plain = plain_axes([*plan.plain, *pointwise])
    if len(plain) > PLAIN_AXES:
        return plan
    return plan._replace(plain=plain, spatial=tuple(axis for axis in plan.spatial if not _is_plain(axis)))


def widened(plan: Plan, alignment: int, most: int = CHUNK, rows: bool = True) -> tuple[Plan, int]:
    """Makes one element of as many neighbours as an access can move, and says how many. They are channels or,
    with `rows`, pixels of a row. Whether those can be joined depends on the image's width."""
    for parts in (16, 8, 4, 2):
        if parts <= most and parts * max(plan.pixel_bytes, plan.cols_bytes) <= CHUNK:
            for wide in widen_channels(plan, parts), rows and widen_rows(plan, parts):
                if wide and is_aligned(wide, alignment):
                    return wide, parts
    return plan, 1


def widest(plan: Plan, alignment: int) -> Plan:
    """An im2col with the widest elements that it allows."""
    plan = without_pointwise(plan)
    wide = widened(plan, alignment, rows=False)[0]
    rows = widen_rows(plan, CHUNK // plan.pixel_bytes) if wide.pixel_bytes < CHUNK else None
    return rows if rows and is_aligned(rows, alignment) else wide


def slots(plan: Plan) -> list[Axis]:
    """Its axes, padded with `SINGLE` to `PLAIN_AXES` plain ones and at least one spatial one."""
    if len(plan.plain) > PLAIN_AXES:
        raise Unsuitable
    return [*plan.plain, *[SINGLE] * (PLAIN_AXES - len(plan.plain)), *(plan.spatial or [SINGLE])]
