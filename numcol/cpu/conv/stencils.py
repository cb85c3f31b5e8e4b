"""Tiles that serve every image size, so that a new one takes next to no planning.

A *stencil* is the script of a tile of fixed extents. It copies its pixels in, sums and finishes in scratch
memory, and copies the result out. Only the copies know the image, from a short list of its axes. The sums
have the same bits as those of tiles that are fitted to the image, which are somewhat faster.
"""

import array
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.conv_plan import IMAGE, RESULT, Addresses, ConvPlan
from numcol.cpu.conv import clipping
from numcol.cpu.conv.clipping import AXES, EXTENTS, NUMBER, Extent, Side
from numcol.cpu.conv.elementwise import Conversion
from numcol.cpu.conv.geometry import FIRST_PIXEL, Geometry
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.scripts import Box, Job, Run, Script, Strided, round_up
from numcol.cpu.conv.staging import Copy
from numcol.indexmath import ceil_div
from numcol.tiling import Unsuitable

_EIGHTHS = 8, 7, 9, 6, 10, 5  # of the usual extent: the first that wastes little at an axis's end is taken
_LITTLE_WASTE = 1.06
_ROW_FACTOR = 1.7  # rows are longer than a square's, for the sake of planar images
_MOST_STRANDS = 16
_MOST_KEPT = 32  # for a pass
_PLANNING_WORK = 48 << 20  # planning a stencil takes as long as so much work
_EDGE = 0.5  # a tile's halo costs about so many more windows along each axis


def _extent(size: int, usual: int) -> int:
    choices = (ceil_div(usual * eighths, 8) for eighths in _EIGHTHS)
    return min(choices, key=lambda extent: max(round_up(size, extent), size * _LITTLE_WASTE))


def _extents(windows: Sequence[int], most: int) -> tuple[int, ...]:
    """Of a tile of about `most` windows. There are few answers for all image sizes."""
    found: list[int] = []
    for axis, size in reversed(list(enumerate(windows))):
        usual = most if axis <= 1 else min(round(_ROW_FACTOR * most ** (1 / axis)), most)
        usual //= 1 << max(usual // size, 1).bit_length() - 1
        found.append(_extent(size, usual))
        most = max(most // usual, 1)
    return tuple(found[::-1])


class Stencil:
    """`sizes` are a tile's groups, filters and windows. For a box of those, `allocate` makes room for the
    pixels, and `compute` tells where it has left the result."""

    def __init__(
        self, plan: ConvPlan, view: Geometry, panels: Panels, sizes: Sequence[int],
        allocate: Callable[[Script, Box], Copy], compute: Callable[[Script, Box, Copy], Strided],
    ) -> None:  # fmt: skip
        self._sizes, self._plan, self._view, self._how = (
            sizes,
            plan,
            view,
            panels.scheme.conversion(plan, "image"),
        )

        def write(script: Script, chosen: Box) -> None:
            box = [*chosen, *map(range, sizes[FIRST_PIXEL:])]
            self._copy_in(script, copy := allocate(script, box))
            script.end_opening()
            result = compute(script, box, copy)
            sides = [
                Side(AXES + axis, len(span), step, size)
                for axis, (span, step, size) in enumerate(zip(box, result.steps, sizes, strict=True))
            ]
            clipping.copy(
                script,
                Conversion(plan.finish.result, plan.finish.result),
                result,
                view.outputs[0],
                sides,
                inward=False,
            )

        cuts = panels.cuts(view, *sizes[:FIRST_PIXEL])
        job = Job(plan, cuts, write)
        job.shifts[:, [IMAGE, RESULT]], job.shifts[:, NUMBER] = 0, np.arange(len(job))
        self._runner = job.repeater(np.arange(len(job)) // sum(cuts[-1].counts), NUMBER)

    def _copy_in(self, script: Script, copy: Copy) -> None:
        steps, strands = copy.array.steps, copy.strands
        if math.prod(len(own.starts) for own in strands) > _MOST_STRANDS:
            raise Unsuitable
        for chosen in itertools.product(*(enumerate(own.starts) for own in strands)):
            sides = [
                Side(axis, copy.shape[axis], steps[axis], self._sizes[axis]) for axis in range(FIRST_PIXEL)
            ]
            for axis, (own, course, (_, start)) in enumerate(
                zip(strands, self._view.courses, chosen, strict=True), FIRST_PIXEL
            ):
                sides.append(
                    Side(axis, own.length, steps[axis], self._sizes[axis] * course.stride, start, own.step)
                )
            target = copy.array.at([*[0] * len(sides), *(strand for strand, _ in chosen)])
            clipping.copy(script, self._how, target, self._view.image, sides, inward=True)

    def runner(self, view: Geometry, work: int) -> Run:
        (groups, filters, channels), result = self._plan.weight.shape[:3], view.outputs[0]
        outputs, pixels = (groups, filters, *view.windows), (groups, channels, *view.sizes)
        befores, period, found = (
            (0, 0, *(course.before for course in view.courses)),
            1,
            [Extent()] * (2 * AXES + 1),
        )
        for axis in 1, 0, *range(len(outputs) - 1, 1, -1):
            tiles = ceil_div(outputs[axis], self._sizes[axis])
            found[axis] = Extent(
                period, 1 if axis == 1 else tiles, befores[axis], pixels[axis], view.image.steps[axis]
            )
            found[AXES + axis] = Extent(period, tiles, 0, outputs[axis], result.steps[axis])
            period *= tiles
        words, runner = array.array("q", sum(found, ())), self._runner(period, work)

        def run(addresses: Addresses, stream: int) -> None:
            own = list(addresses)
            own[NUMBER], own[EXTENTS], own[RESULT] = 0, words.buffer_info()[0], own[RESULT] + result.offset
            runner(own, stream)

        return run


class Stock:
    """The stencils of one pass. The best of them serves until what they waste has paid for a better one."""

    def __init__(self, groups: int, filters: int, windows: int) -> None:
        self._panel, self._most, self._wasted = (groups, filters), windows, 0.0
        self._kept: dict[tuple[int, ...], Stencil] = {}

    def choose(self, windows: Sequence[int], work: int, make: Callable[[Sequence[int]], Stencil]) -> Stencil:
        def cost(extents: Sequence[int]) -> float:
            return math.prod(
                ceil_div(size, own) * (own + _EDGE) for size, own in zip(windows, extents, strict=True)
            )

        wanted, kept = _extents(windows, self._most), self._kept
        if kept:
            best = min(kept, key=cost)
            self._wasted += max(cost(best) / cost(wanted) - 1, 0) * work
            if self._wasted < _PLANNING_WORK:
                return kept[best]
        stencil = make([*self._panel, *wanted])
        self._kept, self._wasted = dict([*kept.items(), (wanted, stencil)][-_MOST_KEPT:]), 0.0
        return stencil
