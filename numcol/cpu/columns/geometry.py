"""What the paths ask about a plan."""

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div
from numcol.ops.columns.plan import Plan


def moved_bytes(plan: Plan) -> int:
    return plan.entries * plan.cols_bytes + plan.pixels * plan.pixel_bytes


def most_taps(plan: Plan) -> int:
    """A bound on those that one pixel gets."""
    taps = 1
    for axis in plan.spatial:
        taps *= ceil_div(axis.kernel, indexmath.lattice(axis.stride, axis.dilation).period)
        if plan.border != indexmath.CONSTANT:
            taps *= 1 + axis.before + max(axis.reach - axis.before - axis.size, 0)
    return taps
