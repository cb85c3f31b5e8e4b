"""The algorithm, for the fast paths that hand some of their work to it."""

from numcol.cpu import general
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import Program


def conv(plan: ConvPlan) -> Program:
    return general.program(algorithm.conv(plan))
