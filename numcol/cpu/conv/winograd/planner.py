"""Winograd's algorithms for 3x3 windows, under `fastmath`.

F(4x4) takes 36 products for a patch of 16 outputs, in place of 144. F(2x2) takes 16 for 4, and has less than
half the weights, which suits few pixels; at stride 2 it takes 25. A tile transforms its patches, has the
microkernel sum over the channels at each point, and transforms the sums back, all in the cache.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable, shrink
from numcol.cpu.conv.common import configs, epilogue, igemm, load_balance, packing, schedule, staging
from numcol.cpu.conv.common.configs import Config
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, PassView, view_of
from numcol.cpu.conv.common.packing import Panels
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Strided, TileGrid, even_extent
from numcol.cpu.conv.winograd import transforms
from numcol.cpu.conv.winograd.transforms import TAPS, Algorithm
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, bytes_in
from numcol.ops.program import Packing, Program

_LEAST_CHANNELS = 16  # and filters, for each phase of the stride: fewer would not repay the transforms
_MOST_CHANNELS = 2048  # their sums are not compensated, and the inverse transform magnifies the error
_LEAST_PATCHES = 8  # with fewer, the time goes into fetching the weights
_MOST_PRODUCTS = 0.7  # times the direct convolution's
# A tile fetches all its weights, so it needs many patches; but then their values outgrow the cache.
_TILE_PATCHES = 16, 32, 64  # if memory is short, usually, and at most
_CHANNELS_PER_PATCH = 8  # deep layers fetch their weights from further away, and take more than the usual
_FILTER_BYTES = 256  # of a tile: its sums at all the points should stay in the cache
_DISTANT_BYTES = 2 << 20  # so many weights are in no core's own cache
_TRANSFORM_CYCLES = 6  # to stage and transform a vector of pixels
_LINE_CYCLES = 4  # to fetch a line of weights
_PACKING_CYCLES = 10  # to transform one
_CHUNK = 64  # channels, whose weights a tile transforms at a time
_MOST_PACKINGS = 2  # per weight, in tiles: so many cost less than one that goes through memory
_SIZE = FLOAT32.itemsize


class _Tiling(NamedTuple):
    cycles: float  # of a thread
    panels: Panels
    filters: int  # that share one transform of the pixels
    patches: list[int]


def _patches(windows: Sequence[int], algorithm: Algorithm) -> list[int]:
    batch, *sides = windows
    return [batch, *(ceil_div(side, algorithm.outputs) for side in sides)]


def _tiling(plan: ConvPlan, patches: Sequence[int], points: int, config: Config, packs: bool) -> _Tiling:
    groups, filters, channels = plan.weight.shape[:3]
    panels, (few, usual, many) = (Panels(config, groups, filters, channels, points, gap=packs), _TILE_PATCHES)
    shape = config.shape._replace(resumes=packs, prefetches_right=panels.size > _DISTANT_BYTES and not packs)
    panels = panels._replace(config=config._replace(shape=shape))
    room = schedule.thread_room(bytes_in(plan.image) + panels.size)
    fitting = room // (points * (channels * _SIZE + 2 * _FILTER_BYTES))
    most = max(min(max(channels // _CHANNELS_PER_PATCH, usual), many, fitting), few)
    box = shrink(patches, lambda box: math.prod(box) <= most, lambda box: -box[-1] - box[-2] / 2)
    product = configs.product_cycles(config, 1, filters)
    line = _PACKING_CYCLES if packs else _LINE_CYCLES

    def cycles(filters: np.ndarray, *counts: np.ndarray) -> np.ndarray:
        rows = np.maximum(math.prod(counts), config.shape.rows)
        each = filters * (rows * product + line * _SIZE / host.LINE)
        return np.asarray(points * channels * (each + rows * _TRANSFORM_CYCLES / config.lanes))

    extents, units = (round_up(filters, config.filters), *box), (config.filters, 1, 1, 1)
    (shared, *box), total = load_balance.evenly((filters, *patches), extents, units, cycles, groups)
    return _Tiling(total, panels, min(shared, filters), box)


class _Planner:
    """If it `packs`, each tile transforms its own weights, a few channels at a time."""

    def __init__(self, plan: ConvPlan, view: PassView, algorithm: Algorithm, packs: bool) -> None:
        self.plan, self.view, self.algorithm, self.packs = plan, view, algorithm, packs
        self.units = 1, algorithm.outputs, algorithm.outputs
        self.patches = _patches(view.windows, algorithm)
        # Narrow panels are slower, but with few patches only they give every thread some.
        tilings = (
            _tiling(plan, self.patches, algorithm.points**2, config, packs)
            for config in configs.plain(FLOAT32, configs.ALONG_FILTERS)
        )
        self.tiling = min(tilings, key=lambda tiling: tiling.cycles)
        self.panels, self.config = self.tiling.panels, self.tiling.panels.config

    def _square(self, array: Strided, step: int) -> Strided:
        """The array, with steps down and across a patch's points."""
        return array.with_steps(self.algorithm.points * step, step)

    def _pack(self, commands: Commands, panels: Panels, box: Box, target: Strided) -> None:
        """Writes part of the panels, from a box of the weight's groups, filters and channels."""
        weight, how = self.view.weight, self.config.conversion(self.plan, "weight")
        steps = *weight.steps[:2], *weight.steps[-2:], weight.steps[2]
        plain = panels.part(box)._replace(taps=TAPS**2)
        source = commands.allocate(plain.size, (TAPS * plain.tap_step, plain.tap_step))
        shape = plain.groups, plain.filters, TAPS, TAPS, plain.channels
        packing.fill(commands, how, plain, shape, source, weight.within(box).with_steps(*steps))
        arrays = self._square(target, panels.tap_step), source
        each = LoopDim(plain.size // plain.panel_bytes, (panels.panel_bytes, plain.panel_bytes))
        size = plain.channels * plain.channel_step
        transforms.apply(commands, self.algorithm.of_taps, TAPS, arrays, size, [each])

    def packing(self) -> Packing:
        def write(commands: Commands, box: Box) -> None:
            self._pack(commands, self.panels, box, self.panels.first.within(box))

        return packing.packing(self.plan, self.panels, write, self.view.weight)

    def runner(self) -> Run:
        view, panels = self.view, self.panels
        windows = [*map(operator.mul, self.tiling.patches, self.units)]
        filters = even_extent(self.tiling.filters, _FILTER_BYTES // _SIZE, self.config.filters)
        splits = *view.pixel_splits(windows), *panels.splits(view, 1, filters)
        grid = TileGrid(self.plan, splits, self._write)
        products = math.prod(self.patches) * panels.size // _SIZE
        work = schedule.work_of(products, self.plan.result.size, FLOAT32)
        return grid.runner(work, np.arange(len(grid)) // ceil_div(panels.filters, filters))

    def _by_point(self, commands: Commands, size: int) -> Strided:
        """An array for each point. An odd number of lines apart, they spread over the cache's sets."""
        step = (ceil_div(size, host.LINE) | 1) * host.LINE
        return self._square(commands.allocate(self.panels.taps * step), step)

    def _patch_loops(self, counts: Sequence[int], pixels: Strided, step: int, inward: bool) -> list[LoopDim]:
        """Over the patches, between the `pixels` and an array at a point, where they lie `step` apart."""
        steps = contiguous_strides(counts, step), [*map(operator.mul, pixels.steps[FIRST_PIXEL:], self.units)]
        return [*map(LoopDim, counts, zip(*(steps if inward else steps[::-1]), strict=True))][::-1]

    def _values(self, commands: Commands, box: Box, counts: Sequence[int], depth: int) -> Strided:
        """Stages and transforms a box of groups, channels and windows. Patches lie `depth` bytes apart."""
        algorithm, how = self.algorithm, self.config.conversion(self.plan, "image")
        values = self._by_point(commands, math.prod(counts) * depth)
        with commands.temporaries():
            pixels = staging.stage(commands, self.view, how, box, CHANNEL, self.config.lanes).first
            loops = self._patch_loops(counts, pixels, depth, inward=True)
            arrays = values, pixels.with_steps(*(step // algorithm.stride for step in pixels.steps[-2:]))
            transforms.apply(commands, algorithm.of_pixels, algorithm.points, arrays, depth, loops)
        return values

    def _multiply(
        self, commands: Commands, box: Box, values: Strided, products: Strided, region: igemm.Region
    ) -> None:
        """`box` has the groups, the filters and the channels."""
        panels, weights, channels = self.panels, self.panels.first.within(box), box[2]
        if self.packs:
            panels = panels.part(box)
            weights = commands.allocate(panels.size)
            self._pack(commands, panels, box, weights)
        terms = igemm.KLoop(len(channels), _SIZE, panels.channel_step)
        filters = ceil_div(len(box[1]), self.config.filters)
        by_panel = LoopDim(filters, (0, panels.panel_bytes, panels.channel_step))
        by_point = LoopDim(panels.taps, (values.steps[-1], panels.tap_step, products.steps[-1]))
        operands = values.shifted(channels.start * _SIZE), weights, products
        row_blocks = igemm.row_blocks(commands.grid, self.config.shape, [region], terms)
        row_blocks.multiply(commands, operands, [schedule.ONCE, by_panel, by_point], adds=channels.start > 0)

    def _write(self, commands: Commands, tile: Box) -> None:
        *windows, groups, filters = tile
        plan, panels, config, algorithm = self.plan, self.panels, self.config, self.algorithm
        counts, channels = _patches([*map(len, windows)], algorithm), range(panels.channels)
        whole = [
            range(span.start, span.start + count * unit)
            for span, count, unit in zip(windows, counts, self.units, strict=True)
        ]
        patches, depth = np.arange(math.prod(counts)), round_up(panels.channels, config.lanes) * _SIZE
        values = self._values(commands, [groups, channels, *whole], counts, depth)
        commands.end_setup()

        width = round_up(len(filters), config.filters) * _SIZE
        products, start = self._by_point(commands, len(patches) * width), np.zeros(1, np.int64)
        region = igemm.Region(patches * depth, patches * width, start, start)
        chunk = _CHUNK if self.packs else len(channels)
        for at in channels[::chunk]:
            with commands.temporaries():
                box = groups, filters, channels[at : at + chunk]
                self._multiply(commands, box, values, products, region)

        written = [groups, filters, *windows]
        outputs: Sequence[Strided] = [output.within(written) for output in self.view.outputs]
        commands.prefetch(outputs[0], [*map(len, written)])
        sums, fused, stage = outputs[0], epilogue.UNFUSED, plan.output_stage
        if whole == windows and config.can_write(plan, sums):
            fused, stage, outputs = epilogue.split(stage, outputs, [CHANNEL])
        else:
            sums = config.scratch_sums(commands, [groups, filters, *whole], sums)
        arrays = sums.with_steps(*sums.steps[-2:]), products
        loops = self._patch_loops(counts, sums, width, inward=False)
        transforms.apply(commands, algorithm.of_sums, algorithm.points, arrays, width, loops, fused)
        epilogue.apply(commands, stage, [*map(len, written)], sums, outputs)


def _pays(algorithm: Algorithm, windows: Sequence[int]) -> bool:
    """It ignores the number of threads, since the algorithms round differently."""
    patches = math.prod(_patches(windows, algorithm))
    direct = math.prod(windows) * TAPS**2
    return patches >= _LEAST_PATCHES and patches * algorithm.points**2 <= _MOST_PRODUCTS * direct


def _program(plan: ConvPlan, view: PassView, algorithm: Algorithm) -> Program:
    planner = _Planner(plan, view, algorithm, packs=False)
    program = Program(planner.runner(), 0, planner.packing())
    alone = _Planner(plan, view, algorithm, packs=True)
    if math.prod(map(ceil_div, alone.patches, alone.tiling.patches)) > _MOST_PACKINGS:
        return program
    return program._replace(unpacked=packing.on_demand(plan, alone.runner))


def conv(plan: ConvPlan) -> Program:
    windows = [[dim[:3] for dim in dims] for dims in plan.passes]
    algorithms = [each for each in transforms.ALGORITHMS if windows == [[(TAPS, each.stride, 1)] * 2]]
    if not (plan.fastmath and plan.product.accumulator == FLOAT32 and algorithms):
        raise Unsuitable
    if min(plan.weight.shape[1:3]) < _LEAST_CHANNELS * algorithms[0].stride ** 2 or not plan.image.size:
        raise Unsuitable
    if plan.weight.shape[2] > _MOST_CHANNELS:
        raise Unsuitable
    view = view_of(plan, *plan.passes)
    for algorithm in algorithms:
        if _pays(algorithm, view.windows):
            return _program(plan, view, algorithm)
    raise Unsuitable
