"""The weight gradient, as a split-K indirect GEMM: a row is a channel's tap, and k runs over the windows.

A task owns a box of the weights and one split of the windows, and adds tile after tile into a partial sum. A
second pass reduces the partial sums in order. Nothing depends on the number of threads, and so no bit does.
A long task flushes its sums to its partial sum in stages, so that the error hardly grows with the windows.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import configs, elementwise, epilogue, igemm, packing, schedule, staging
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, view_of
from numcol.cpu.conv.common.padded_copy import with_copy
from numcol.cpu.conv.common.schedule import Box, Commands, Strided, TileGrid, even_extent, split_axes
from numcol.cpu.offsets import outer_sum
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import WORKSPACE, Addresses, Program

_VECTOR_AXES = configs.ALONG_FILTERS, configs.ALONG_GROUPS
# A task's sums, and a tile's pixels and gradients, share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _GRADIENT_BYTES = 160 << 10, 128 << 10, 96 << 10
_FILTER_BYTES = 256  # so many filters repay staging a pixel
_GROUP_RUN_BYTES = 512  # where groups interleave, a tile takes so much of each pixel
_LEAST_WINDOWS, _LEAST_ROWS = 48, 48  # of a tile: fewer would not repay staging the other factor
_TASKS = 32  # enough for the threads of most machines
_TASK_WORK, _MOST_TASKS = 2 << 30, 512  # about a tenth of a second: Ctrl-C is seen between tasks
_PARTIAL_COST = 64  # a partial sum's round trip through memory must be a small part of the work
_SHORT_RUN = 8  # for shorter rows of windows, the innermost loop takes the longest axis
_PLAIN_TILES = 128  # a task with more flushes its sums in stages


class _Planner:
    def __init__(self, plan: ConvPlan) -> None:
        self.plan, self.dtype = plan, plan.product.accumulator
        self.view = view = view_of(plan, *plan.passes)
        choices = (config for along in _VECTOR_AXES for config in configs.plain(self.dtype, along))
        self.config = config = min(choices, key=lambda c: configs.product_cycles(c, *plan.weight.shape[:2]))
        self.shape = *plan.weight.shape[:3], *(dim.kernel for dim in view.dims)
        # Of the sums, innermost first: the groups and filters, the taps, and the channels.
        self.order = config.along, GROUP + CHANNEL - config.along, *range(len(self.shape) - 1, 1, -1)
        steps, self.partial_bytes = schedule.dense_steps(self.shape, self.order, self.dtype.itemsize)
        self.partial = Strided(WORKSPACE, 0, steps)
        self.work = schedule.work_of(math.prod((*self.shape, *view.windows)), plan.result.size, self.dtype)
        self.input_bytes = schedule.bytes_in(plan.image, plan.result)
        self._choose_extents()

    def _choose_extents(self) -> None:
        config, view, size = self.config, self.view, self.dtype.itemsize
        room = _SUMS_BYTES // (size * view.taps * config.groups)
        filters = even_extent(self.shape[1], min(_FILTER_BYTES // size, room), config.filters)
        channels = even_extent(self.shape[2], min(room // filters, _PIXEL_BYTES // (size * _LEAST_WINDOWS)))
        groups, group_step = config.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(_GROUP_RUN_BYTES // group_step, room // (filters * channels) * groups)
            groups = even_extent(self.shape[0], most, groups)
        most_windows = _GRADIENT_BYTES // (size * groups * filters)
        most_pixels = _PIXEL_BYTES // (size * groups * channels)
        self.windows = view.tile_extents(most_windows, most_pixels, _LEAST_WINDOWS)
        self.tiles = view.count_tiles(self.windows)
        compensated = most_windows > igemm.PLAIN_TERMS
        self.kernel = config.shape.for_sums_of(most_windows) if compensated else config.shape
        most_bytes = min(self.input_bytes // 2, self.work // _PARTIAL_COST)
        most_splits = min(self.tiles, most_bytes // self.partial_bytes)
        lanes = round_up(self.shape[0], config.groups) * round_up(self.shape[1], config.filters)
        tasks = min(max(_TASKS, self.work * lanes // math.prod(self.shape[:2]) // _TASK_WORK), _MOST_TASKS)
        while True:
            self.extents = groups, filters, channels
            wanted = ceil_div(tasks, math.prod(map(ceil_div, self.shape, self.extents)))
            if wanted <= max(most_splits, 1) or channels // 2 * view.taps < _LEAST_ROWS:
                break
            channels = ceil_div(channels, 2)
        self.k_splits = 1 << max(min(wanted, most_splits), 1).bit_length() - 1
        self.task_tiles = ceil_div(self.tiles, self.k_splits)
        self.in_stages = self.task_tiles > _PLAIN_TILES

    @functools.cached_property
    def _splits(self) -> list[schedule.Split]:
        view, result = self.view, self.view.outputs[0]
        image = view.image.with_steps(view.image.steps[GROUP], 0, view.image.steps[CHANNEL])
        arrays = image, result.with_steps(*result.steps[:FIRST_PIXEL], 0), view.weight, self.partial
        return split_axes(self.shape, self.extents, arrays) + view.pixel_splits(self.windows)

    def is_quick(self) -> bool:
        return schedule.is_quick_to_plan(schedule.count_kinds(self._splits), self.work)

    def program(self) -> Program:
        grid, tiles = TileGrid(self.plan, self._splits, self._write), self.tiles
        tasks = np.arange(len(grid)) * self.k_splits // tiles
        grid.shifts[:, WORKSPACE] += tasks % self.k_splits * self.partial_bytes
        workspace = self.k_splits * self.partial_bytes * (self.k_splits > 1 or self.in_stages)
        sequences = tasks
        if self.in_stages:
            counted = np.arange(len(grid)) % tiles // math.isqrt(self.task_tiles * _PLAIN_TILES // 4)
            sequences = np.append(0, np.cumsum((np.diff(tasks) | np.diff(counted)) != 0))
        accumulate = grid.runner(self.work, sequences, tasks, room=self.input_bytes - workspace)
        epilogue.adder(self.dtype)  # so that a larger image finds it compiled
        if not workspace:
            return Program(accumulate)
        partials = self._reduce_partials, self.partial, self.k_splits
        reduce = epilogue.of_sums(self.plan, self.shape, [self.view.weight], *partials)

        def run(addresses: Addresses, stream: int) -> None:
            if self.in_stages:
                ctypes.memset(addresses[WORKSPACE], 0, workspace)
            accumulate(addresses, stream)
            reduce(addresses, stream)

        return Program(run, workspace)

    def _reduce_partials(self, commands: Commands, box: Box) -> Strided:
        total = self.partial.within(box)
        others = LoopDim(self.k_splits - 1, (0, 0, self.partial_bytes))
        arrays = total, total, total.shifted(self.partial_bytes)
        elementwise.apply(commands, epilogue.adder(self.dtype), [*map(len, box)], arrays, others)
        return total

    def _write(self, commands: Commands, tile: Box) -> None:
        config, box = self.config, tile[:3]
        shape = *map(len, box), *self.shape[3:]
        whole = round_up(shape[0], config.groups), round_up(shape[1], config.filters), *shape[2:]
        sums = commands.array(whole, self.order, self.dtype.itemsize)
        copy = elementwise.Conversion(self.dtype, self.dtype)
        elementwise.clear(commands, copy, whole, sums)
        commands.end_setup()
        self._multiply(commands, tile, sums)
        commands.start_teardown()
        partial = self.partial.within(box)
        if self.in_stages:
            elementwise.apply(commands, epilogue.adder(self.dtype), shape, (partial, partial, sums))
        elif self.k_splits == 1:
            epilogue.apply(commands, self.plan.output_stage, shape, sums, [self.view.weight.within(box)])
        else:
            elementwise.convert(commands, copy, shape, partial, sums)

    def _multiply(self, commands: Commands, tile: Box, sums: Strided) -> None:
        view, config, how = self.view, self.config, self.config.conversion(self.plan, "image")
        groups, filters, channels, *windows = tile
        innermost = GROUP if config.along == configs.ALONG_GROUPS else FIRST_PIXEL
        access = staging.stage(commands, view, how, [groups, channels, *windows], innermost, config.groups)
        counts = [len(span) for span in windows]
        inner = len(counts) - 1 if counts[-1] >= _SHORT_RUN else counts.index(max(counts))
        axes = [*(axis for axis in range(len(counts)) if axis != inner), inner]

        gradient = view.outputs[0].within([groups, filters, *windows])
        gradient = gradient.with_steps(*gradient.steps[:2], *(gradient.steps[FIRST_PIXEL + a] for a in axes))
        shape = len(groups), len(filters), *(counts[axis] for axis in axes)
        right = self._gradient(commands, shape, gradient)

        pixels, key = access.first, (*shape, *counts, len(channels))
        if key not in (kept := commands.grid.row_blocks):
            region = igemm.Region(
                outer_sum([np.arange(len(channels)) * pixels.steps[CHANNEL], *access.taps]),
                np.arange(len(channels) * view.taps) * sums.steps[-1],
                outer_sum(np.arange(counts[axis]) * pixels.steps[FIRST_PIXEL + axis] for axis in axes[:-1]),
                outer_sum(np.arange(shape[axis]) * right.steps[axis] for axis in range(2, len(shape) - 1)),
            )
            terms = igemm.KLoop(counts[inner], pixels.steps[FIRST_PIXEL + inner], right.steps[-1])
            kept[key] = igemm.row_blocks(
                commands.grid, self.kernel, [region], terms, terms.length, igemm.KAHAN_TERMS
            )
        loops = config.loops(shape, pixels, right, sums)
        kept[key].multiply(commands, (pixels, right, sums), [schedule.ONCE, *loops], adds=True)

    def _gradient(self, commands: Commands, shape: Sequence[int], gradient: Strided) -> Strided:
        """Packs the gradient, unless a lanewise kernel, which reads it too seldom for that, can do
        without."""
        config, how = self.config, self.config.conversion(self.plan, "weight")
        dense = gradient.steps[GROUP] == self.dtype.itemsize and self.shape[GROUP] % config.groups == 0
        if config.along == configs.ALONG_GROUPS and config.filters == 1 and how.only_copies and dense:
            commands.prefetch(gradient, shape)
            return gradient
        panels = packing.Panels(config, shape[0], shape[1], shape[-1], math.prod(shape[2:-1]))
        steps = *panels.steps, *contiguous_strides(shape[2:], panels.channel_step)
        packed = commands.allocate(panels.size, steps)
        packing.fill(commands, how, panels, shape, packed, gradient)
        return packed


def weight_gradient(plan: ConvPlan) -> Program:
    if not (plan.image.size and plan.result.size and plan.real_zeros):
        raise Unsuitable
    planner = _Planner(plan)
    with contextlib.suppress(Unsuitable):
        if planner.is_quick():
            return planner.program()
    try:
        inner, copying = with_copy(plan)
    except Unsuitable:
        return planner.program()
    program = _Planner(inner).program()
    return program._replace(run=copying(program.run))
