"""Copies a small image with its channels last, where many tiles would each transpose all of it."""

import math
from collections.abc import Callable

import numpy as np

from numcol.core import tiles
from numcol.core.indexmath import round_up
from numcol.cpu.conv.common import elementwise, schedule
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Strided, TileGrid
from numcol.internals.numpy import address_of
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import IMAGE, RESULT, Addresses

_TILE_NUMBERS = 8192  # a tile stays in the first-level cache


def with_copy(plan: ConvPlan, how: elementwise.Conversion) -> tuple[ConvPlan, Callable[[Run], Run]]:
    """The plan for the copy, and a decorator that feeds its runner such a copy. `how` only copies."""
    plan = plan.without_unread_pixels()
    shape, order = plan.image.shape, [2, 1, *range(len(plan.image.shape) - 1, 2, -1), 0]
    steps, size = schedule.spread_steps(shape, order, how.target.itemsize)
    arrays = Strided(RESULT, 0, steps), Strided(IMAGE, 0, plan.image.strides)

    def pieces(extents: tiles.Extents) -> float:
        dims = (sorted(zip(map(abs, each.steps), extents, strict=True)) for each in arrays)
        return sum(1 / tiles.contiguous_bytes(how.target.itemsize, each) for each in dims)

    def write(commands: Commands, box: Box) -> None:
        elementwise.convert(commands, how, [*map(len, box)], *(each.within(box) for each in arrays))

    extents = tiles.shrink(shape, lambda extents: math.prod(extents) <= _TILE_NUMBERS, pieces)
    copy = TileGrid(plan, schedule.split_axes(shape, extents, arrays), write).runner(2 * size)

    def copying(runner: Run) -> Run:
        def run(addresses: Addresses, stream: int) -> None:
            block = np.empty(size + host.LINE, np.uint8)
            start = round_up(address_of(block), host.LINE)
            copy([*addresses[:RESULT], start, *addresses[RESULT + 1 :]], stream)
            runner([start, *addresses[IMAGE + 1 :]], stream)

        return run

    strides = tuple(step * (length > 1) for step, length in zip(steps, shape, strict=True))
    return plan._replace(image=View(shape, strides, plan.image.dtype)), copying
