"""Winograd's F(4x4, 3x3), under `fastmath`: 36 products for a patch of 16 outputs, in place of 144.

Patches and filters are polynomials, evaluated at six points along each axis. At each of the 36 points the
microkernel sums over the channels, and the sums are interpolated back. A tile does all three in the cache.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol import host
from numcol.conv_plan import ConvPlan, Packing, Program
from numcol.cpu import threads
from numcol.cpu.compiler import Compiled
from numcol.cpu.conv import finishing, geometry, microkernel, packing, schemes, scripts, staging, vectors
from numcol.cpu.conv.geometry import CHANNEL, FIRST_PIXEL
from numcol.cpu.conv.interpreter import SCRATCH, routine, words_at
from numcol.cpu.conv.microkernel import Region, Terms
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.scripts import Box, Job, Loop, Script, Strided, even_extent, round_up
from numcol.cpu.conv.vectors import Floats
from numcol.cpu.loops import nest
from numcol.dtypes import FLOAT32
from numcol.indexmath import ceil_div
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import Value
from numcol.tiling import Unsuitable, shrink

_TAPS, _PATCH, _POINTS = 3, 4, 6
# The points are 0, infinity, and these with both signs. They lose a third as much as the usual 1 and 2.
_NEAR, _FAR = 0.625, 1.5
_OWN_LOOPS = 3

_LEAST_CHANNELS = 16  # and filters: with fewer, the transforms cost what the products save
_LEAST_PATCHES = 8  # with fewer, the time goes into fetching weights four times the size
_LEAST_FILLED = 0.4  # of the patches' outputs must be wanted
_TILE_PATCHES = max(16, host.VECTOR_BYTES // 2)  # so that the weights arrive as fast as they are used
_FILTER_BYTES = 256  # of a tile: its sums at all the points should stay in the cache
_TILES_PER_THREAD = 2


def _both_signs(point: float, even: Floats, odd: Floats) -> list[Floats]:
    return [odd.times_plus(point, even), odd.times_plus(-point, even)]


def _of_pixels(*x: Floats) -> list[Floats]:
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    zero, infinity = (x[at].times_plus(product, x[at + 2].times_plus(-total, x[at + 4])) for at in (0, 1))
    near, far = (
        _both_signs(point, x[2].times_plus(-(other**2), x[4]), x[1].times_plus(-(other**2), x[3]))
        for point, other in ((_NEAR, _FAR), (_FAR, _NEAR))
    )
    return [zero, *near, *far, infinity]


def _of_taps(*w: Floats) -> list[Floats]:
    values = [w[0] * (_NEAR * _FAR) ** -2]
    for point, other in (_NEAR, _FAR), (_FAR, _NEAR):
        scale = 1 / (2 * point**2 * (point**2 - other**2))
        values += _both_signs(point * scale, w[2].times_plus(point**2, w[0]) * scale, w[1])
    return [*values, w[2]]


def _of_sums(*m: Floats) -> list[Floats]:
    near_even, near_odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_even + far_even,
        near_odd.times_plus(_NEAR, far_odd * _FAR),
        near_even.times_plus(_NEAR**2, far_even * _FAR**2),
        near_odd.times_plus(_NEAR**3, far_odd.times_plus(_FAR**3, m[5])),
    ]


Transform = Callable[..., list[Floats]]


@functools.cache
def _transformer(transform: Transform) -> Compiled:
    side, kind = (
        _TAPS if transform is _of_taps else _POINTS,
        vectors.number_type(FLOAT32, vectors.lanes_of(FLOAT32)),
    )

    def emit(builder: Any, record: Value, cursors: Value) -> None:
        target_down, target_across, down, across, *words = words_at(builder, record, 4 + 3 * _OWN_LOOPS)
        loops = [words[start : start + 3] for start in range(0, len(words), 3)]
        with nest(builder, loops, words_at(builder, cursors, 2)) as (target, source):
            rows = [
                transform(
                    *(
                        Floats(builder, emit_load(builder, at, kind))
                        for at in vectors.spaced(builder, row, across, side)
                    )
                )
                for row in vectors.spaced(builder, source, down, side)
            ]
            for top, *column in zip(
                vectors.spaced(builder, target, target_across, len(rows[0])), *rows, strict=True
            ):
                values = transform(*column)
                for at, value in zip(
                    vectors.spaced(builder, top, target_down, len(values)), values, strict=True
                ):
                    emit_store(builder, at, value.value)

    return routine(emit, transform.__name__)


def _transform(
    script: Script,
    transform: Transform,
    target: Strided,
    source: Strided,
    size: int,
    loops: Sequence[Loop] = (),
) -> None:
    """Both arrays' steps go down and across a patch. Each of its elements is a run of `size` bytes."""
    along = ceil_div(size, host.VECTOR_BYTES), host.VECTOR_BYTES, host.VECTOR_BYTES
    loops = [along, *loops, *[(1, 0, 0)] * _OWN_LOOPS]
    record = *target.steps, *source.steps, *sum(loops[:_OWN_LOOPS], ())
    script.call(_transformer(transform), (target, source), record, loops[_OWN_LOOPS:])


def _by_point(script: Script, size: int) -> Strided:
    """An array for each point. An odd number of lines apart, they spread over the cache's sets."""
    step = (ceil_div(size, host.LINE) | 1) * host.LINE
    return Strided(SCRATCH, script.allocate(_POINTS**2 * step), (_POINTS * step, step))


class _Planner:
    def __init__(self, plan: ConvPlan) -> None:
        self.plan, self.view = plan, geometry.geometry(plan, *plan.passes)
        self.scheme = schemes.fullest(plan, schemes.ALONG_FILTERS)
        groups, filters, channels = plan.weight.shape[:3]
        self.panels = Panels(self.scheme, groups, filters, channels, _POINTS**2)
        self.units = 1, _PATCH, _PATCH
        self.patches = [*map(ceil_div, self.view.windows, self.units)]

    def packing(self) -> Packing:
        panels, weight = self.panels, self.view.weight
        steps, how = (
            (*weight.steps[:2], *weight.steps[-2:], weight.steps[2]),
            self.scheme.conversion(self.plan, "weight"),
        )

        def write(script: Script, box: Box) -> None:
            groups, filters, channels = map(len, box)
            plain = Panels(self.scheme, groups, filters, channels, _TAPS**2)
            source = Strided(SCRATCH, script.allocate(plain.size), (_TAPS * plain.tap_step, plain.tap_step))
            shape = groups, filters, _TAPS, _TAPS, channels
            packing.fill(script, how, plain, shape, source, weight.within(box)._replace(steps=steps))
            target = panels.first.within(box)._replace(steps=(_POINTS * panels.tap_step, panels.tap_step))
            each = plain.size // plain.panel_bytes, panels.panel_bytes, plain.panel_bytes
            _transform(script, _of_taps, target, source, plain.tap_step, [each])

        return packing.packing(self.plan, panels, write, weight)

    def program(self) -> Program:
        view, panels = self.view, self.panels
        filters = even_extent(panels.filters, _FILTER_BYTES // FLOAT32.itemsize, self.scheme.filters)
        tiles = ceil_div(_TILES_PER_THREAD * threads.available(), panels.groups)
        patches = math.prod(self.patches)
        most = min(
            _TILE_PATCHES, max(patches * ceil_div(panels.filters, filters) // tiles, 2 * _LEAST_PATCHES)
        )
        extents = shrink(self.patches, lambda box: math.prod(box) <= most, lambda box: -box[-1] - box[-2] / 2)
        windows = [*map(math.prod, zip(extents, self.units, strict=True))]
        sharing = ceil_div(tiles, view.count_tiles(windows))
        filters = even_extent(panels.filters, min(filters, panels.filters // sharing), self.scheme.filters)
        job = Job(self.plan, [*view.pixel_cuts(windows), *panels.cuts(view, 1, filters)], self._write)
        outputs = self.plan.result.size
        work = scripts.work_of(outputs * panels.channels * _POINTS**2 // _PATCH**2, outputs, FLOAT32)
        return Program(
            job.runner(work, np.arange(len(job)) // ceil_div(panels.filters, filters)), 0, self.packing()
        )

    def _patch_loops(self, counts: Sequence[int], pixels: Strided, step: int) -> list[tuple[int, int, int]]:
        """(times, step among the pixels, step at a point) for each axis of the patches, innermost first."""
        steps, _ = scripts.dense_steps(counts, reversed(range(len(counts))), step)
        strides = map(math.prod, zip(pixels.steps[FIRST_PIXEL:], self.units, strict=True))
        return [*zip(counts, strides, steps, strict=True)][::-1]

    def _write(self, script: Script, tile: Box) -> None:
        *windows, groups, filters = tile
        plan, panels, scheme, size = self.plan, self.panels, self.scheme, FLOAT32.itemsize
        counts = [ceil_div(len(span), unit) for span, unit in zip(windows, self.units, strict=True)]
        whole = [
            range(span.start, span.start + count * unit)
            for span, count, unit in zip(windows, counts, self.units, strict=True)
        ]
        read, written = [groups, range(panels.channels), *whole], [groups, filters, *windows]
        pixels = staging.stage(
            script, self.view, scheme.conversion(plan, "image"), read, CHANNEL, lanes=scheme.lanes
        ).first
        patches, depth = np.arange(math.prod(counts)), round_up(panels.channels, scheme.lanes) * size
        values = _by_point(script, len(patches) * depth)
        loops = [(times, own, step) for times, step, own in self._patch_loops(counts, pixels, depth)]
        _transform(script, _of_pixels, values, pixels._replace(steps=pixels.steps[-2:]), depth, loops)
        script.end_opening()

        blocks = ceil_div(len(filters), scheme.filters)
        width = blocks * panels.channel_step
        products, start = _by_point(script, len(patches) * width), np.zeros(1, np.int64)
        region, terms = (
            Region(patches * depth, patches * width, start, start),
            Terms(panels.channels, size, panels.channel_step),
        )
        outer = [
            (blocks, 0, panels.panel_bytes, panels.channel_step),
            (_POINTS**2, values.steps[-1], panels.tap_step, products.steps[-1]),
        ]
        operands = values, panels.first.within([groups, filters]), products
        microkernel.bands(script.job, scheme.shape, [region], terms).multiply(script, operands, outer=outer)

        outputs = [output.within(written) for output in self.view.outputs]
        script.touches(outputs[0], [*map(len, written)])
        if whole == windows and scheme.can_write(plan, outputs[0]):
            sums = outputs[0]
        else:
            sums = scheme.scratch_sums(script, [groups, filters, *whole])
        loops = self._patch_loops(counts, sums, width)
        _transform(script, _of_sums, sums._replace(steps=sums.steps[-2:]), products, width, loops)
        finishing.finish_tile(script, plan.finish, [*map(len, written)], sums, outputs)


def conv(plan: ConvPlan) -> Program:
    windows = [[course[:3] for course in courses] for courses in plan.passes]
    if not (plan.fastmath and plan.product.accumulator == FLOAT32 and windows == [[(_TAPS, 1, 1)] * 2]):
        raise Unsuitable
    if min(plan.weight.shape[1:3]) < _LEAST_CHANNELS or not plan.image.size:
        raise Unsuitable
    planner = _Planner(plan)
    patches = math.prod(planner.patches)
    if patches < _LEAST_PATCHES or math.prod(planner.view.windows) < _LEAST_FILLED * patches * _PATCH**2:
        raise Unsuitable
    return planner.program()
