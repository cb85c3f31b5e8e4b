"""The weight gradient, as a split-K indirect GEMM: a row is a channel's tap, and k runs over the windows.

A task owns a box of the weights and one split of the windows, and adds tile after tile into a partial sum. A
second pass reduces the partial sums in order. No bit depends on the number of threads.
A long task flushes its sums to its partial sum in stages, so that the error hardly grows with the windows.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common import (
    configs,
    elementwise,
    epilogue,
    igemm,
    load_balance,
    packing,
    schedule,
    staging,
)
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, view_of
from numcol.cpu.conv.common.schedule import Box, Commands, Strided, TileGrid, even_extent, split_axes
from numcol.cpu.offsets import outer_sum
from numcol.cpu.runtime import threads
from numcol.ops.conv.plan import ConvPlan, bytes_in
from numcol.ops.program import PACKED, WORKSPACE, Addresses, Program

FLAG = PACKED
_VECTOR_AXES = configs.ALONG_FILTERS, configs.ALONG_GROUPS
# A tile's pixels and gradients share a second-level cache of 512 KiB or more. The sums pass through in order.
_SUMS_BYTES, _PIXEL_BYTES, _GRADIENT_BYTES = 320 << 10, 192 << 10, 128 << 10
_FILTER_BYTES = 128, 256, 384, 512, 768, 1024  # of a task, to choose from
_COPY_CYCLES, _IN_PLACE = 1.5, 0.25  # to copy a number, and the share of that to read one in place
_ALIASING_BYTES = 256  # a tile's pixels so far apart would not fit the first-level cache
_FEW_ROWS = 64  # of the weights: so few do not repay packing the gradient
_SHORT_ROW = 24  # windows
_GROUP_RUN_BYTES = 512  # where groups interleave, a tile takes so much of each pixel
_LEAST_WINDOWS, _LEAST_ROWS = 48, 48  # of a tile: fewer would not repay staging the other factor
_TASKS = 32  # enough for the threads of most machines
_TASK_WORK, _MOST_TASKS = 2 << 30, 512  # about a tenth of a second: Ctrl-C is seen between tasks
_PARTIAL_COST = 256  # a partial sum's round trip through memory must be a small part of the work
_SHORT_RUN = 8  # for shorter rows of windows, the innermost loop takes the longest axis
_PLAIN_TILES = 128  # a task with more flushes its sums in stages


def config_of(plan: ConvPlan) -> configs.Config:
    choices = (each for along in _VECTOR_AXES for each in configs.plain(plan.product.accumulator, along))
    return min(choices, key=lambda config: configs.product_cycles(config, *plan.weight.shape[:2]))


class Planner:
    """If it `checks`, a sum that is not finite sets the word at the address `FLAG`."""

    def __init__(self, plan: ConvPlan, checks: bool = False, config: configs.Config | None = None) -> None:
        self.plan, self.dtype, self.checks = plan, plan.product.accumulator, checks
        self.view = view = view_of(plan, *plan.passes)
        self.config = config = config or config_of(plan)
        self.shape = *plan.weight.shape[:3], *(dim.kernel for dim in view.dims)
        # Of the sums, innermost first: the groups and filters, the taps, and the channels.
        self.order = config.along, GROUP + CHANNEL - config.along, *range(len(self.shape) - 1, 1, -1)
        steps, self.partial_bytes = schedule.dense_steps(self.shape, self.order, self.dtype.itemsize)
        self.partial = Strided(WORKSPACE, 0, steps)
        self.work = schedule.work_of(math.prod((*self.shape, *view.windows)), plan.result.size, self.dtype)
        self.input_bytes = bytes_in(plan.image, plan.result)
        self.how = config.conversion(plan, "image")
        self.unfolds = config.along == configs.ALONG_FILTERS and self._has_short_rows()
        self.reads_in_place = self._can_read_in_place() and not self.unfolds
        self._choose_extents()

    def _has_short_rows(self) -> bool:
        """Of patches in planes. Staged tap by tap they take no more room, and their rows lie end to end."""
        view, last = self.view, self.view.dims[-1]
        patches = 1 < last.kernel <= last.stride and not last.is_padded(view.sizes[-1])
        return (
            patches and view.image.steps[-1] == self.plan.image.dtype.itemsize and last.windows < _SHORT_ROW
        )

    def _can_read_in_place(self) -> bool:
        """The kernel walks along the windows, whose lines must not evict each other."""
        view, size = self.view, self.dtype.itemsize
        step = view.image.steps[-1] * view.dims[-1].stride
        spread = view.image.steps[CHANNEL] == size and step % _ALIASING_BYTES != 0
        broadcasts = self.config.along == configs.ALONG_FILTERS
        return (
            broadcasts
            and self.how.only_copies
            and not view.is_padded
            and (view.image.steps[-1] == size or spread)
        )

    def _cycles(self, groups: Any, filters: Any, channels: Any) -> Any:
        """A task's rough cost, for each of its windows."""
        view, config = self.view, self.config
        products = (
            filters * channels * view.taps * configs.product_cycles(config, config.groups, config.filters)
        )
        pixels = channels * math.prod(min(dim.stride, dim.kernel) for dim in view.dims)
        return groups * (
            products + _COPY_CYCLES * (filters + pixels * (_IN_PLACE if self.reads_in_place else 1))
        )

    def _largest_box(self) -> tuple[int, int, int]:
        """The groups, filters and channels whose sums fit the cache, and that copy the factors least."""
        config, view, size = self.config, self.view, self.dtype.itemsize
        room = _SUMS_BYTES // (size * view.taps * config.groups)

        def with_channels(most: int) -> tuple[int, int]:
            filters = even_extent(self.shape[1], min(most, room), config.filters)
            return filters, even_extent(
                self.shape[2], min(room // filters, _PIXEL_BYTES // (size * _LEAST_WINDOWS))
            )

        def cycles(box: tuple[int, int]) -> float:
            return float(math.prod(map(ceil_div, self.shape[1:3], box)) * self._cycles(1, *box))

        filters, channels = min((with_channels(most // size) for most in _FILTER_BYTES), key=cycles)
        groups, group_step = config.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(_GROUP_RUN_BYTES // group_step, room // (filters * channels) * groups)
            groups = even_extent(self.shape[0], most, groups)
        return groups, filters, channels

    def _tile_limits(self, box: Sequence[int]) -> tuple[int, int]:
        """The most windows, and the most pixels."""
        (groups, filters, channels), size = box, self.dtype.itemsize
        windows, pixels = (
            _GRADIENT_BYTES // (size * groups * filters),
            _PIXEL_BYTES // (size * groups * channels),
        )
        if self.reads_in_place and self.view.image.steps[-1] == size:  # a few planes at a time
            return windows, max(pixels, windows)
        return windows, pixels

    def _choose_extents(self) -> None:
        """The tiles of windows and their splits settle the bits. Only the box depends on the threads."""
        config, view = self.config, self.view
        most_windows, most_pixels = self._tile_limits(box := self._largest_box())
        self.windows = view.tile_extents(most_windows, most_pixels, _LEAST_WINDOWS)
        self.tiles = view.count_tiles(self.windows)
        compensated = most_windows > igemm.PLAIN_TERMS
        self.kernel = config.shape.for_sums_of(most_windows) if compensated else config.shape
        most_bytes = min(self.input_bytes // 2, self.work // _PARTIAL_COST)
        most_splits = min(self.tiles, most_bytes // self.partial_bytes)
        lanes = round_up(self.shape[0], config.groups) * round_up(self.shape[1], config.filters)
        least = min(self.work * lanes // math.prod(self.shape[:2]) // _TASK_WORK, _MOST_TASKS)
        wanted = ceil_div(max(_TASKS, least), math.prod(map(ceil_div, self.shape, box)))
        self.k_splits = 1 << max(min(wanted, most_splits), 1).bit_length() - 1
        self.task_tiles = ceil_div(self.tiles, self.k_splits)
        self.in_stages = self.task_tiles > _PLAIN_TILES
        self.extents: Sequence[int] = box
        if threads.is_worth_sharing(self.work):
            units = config.groups, config.filters, ceil_div(_LEAST_ROWS, view.taps)
            self.extents, _ = load_balance.evenly(self.shape[:3], box, units, self._cycles, self.k_splits)

    @functools.cached_property
    def _splits(self) -> list[schedule.Split]:
        view, result = self.view, self.view.outputs[0]
        image = view.image.with_steps(view.image.steps[GROUP], 0, view.image.steps[CHANNEL])
        arrays = image, result.with_steps(*result.steps[:FIRST_PIXEL], 0), view.weight, self.partial
        return split_axes(self.shape, self.extents, arrays) + view.pixel_splits(self.windows)

    @property
    def _adds(self) -> bool:
        """Whether a tile adds to sums that were cleared."""
        return self.tiles > 1

    def _prefetches(self) -> bool:
        return True

    def is_quick(self) -> bool:
        return schedule.is_quick_to_plan(schedule.count_kinds(self._splits), self.work)

    def program(self) -> Program:
        grid, tiles = TileGrid(self.plan, self._splits, self._write, self._prefetches()), self.tiles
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
        sums = commands.array(whole, self.order, self.dtype.itemsize, spread=not self.checks)
        copy = elementwise.Conversion(self.dtype, self.dtype)
        if self._adds:
            elementwise.clear(commands, copy, whole, sums)
        commands.end_setup()
        self._multiply(commands, tile, sums)
        commands.start_teardown()
        if self.checks:
            checker, size = packing.finite_checker(dtypes.real_part(self.dtype)), self.dtype.itemsize
            commands.call(checker, [Strided(FLAG, 0), sums], [math.prod(whole) * size])
        partial = self.partial.within(box)
        if self.in_stages:
            elementwise.apply(commands, epilogue.adder(self.dtype), shape, (partial, partial, sums))
        elif self.k_splits == 1:
            epilogue.apply(commands, self.plan.output_stage, shape, sums, [self.view.weight.within(box)])
        else:
            elementwise.convert(commands, copy, shape, partial, sums)

    def _multiply(self, commands: Commands, tile: Box, sums: Strided) -> None:
        view, config, how = self.view, self.config, self.how
        groups, filters, channels, *windows = tile
        innermost = GROUP if config.along == configs.ALONG_GROUPS else FIRST_PIXEL
        if self.reads_in_place:
            access = staging.in_place(commands, view, [groups, channels, *windows])
        else:
            access = staging.stage(
                commands, view, how, [groups, channels, *windows], innermost, config.groups, self.unfolds
            )
        counts = [len(span) for span in windows]
        inner = len(counts) - 1 if counts[-1] >= _SHORT_RUN or self.unfolds else counts.index(max(counts))
        axes = [*(axis for axis in range(len(counts)) if axis != inner), inner]

        gradient = view.outputs[0].within([groups, filters, *windows])
        gradient = gradient.with_steps(*gradient.steps[:2], *(gradient.steps[FIRST_PIXEL + a] for a in axes))
        shape = len(groups), len(filters), *(counts[axis] for axis in axes)
        right = self._gradient(commands, shape, gradient)

        pixels, key = access.first, (*shape, *counts, len(channels))
        if key not in (kept := commands.grid.row_blocks):
            region = igemm.Region(
                outer_sum([np.arange(len(channels)) * pixels.steps[CHANNEL], *access.taps]),
                outer_sum(
                    np.arange(n) * step
                    for n, step in zip((len(channels), *self.shape[3:]), sums.steps[2:], strict=True)
                ),
                outer_sum(np.arange(counts[axis]) * pixels.steps[FIRST_PIXEL + axis] for axis in axes[:-1]),
                outer_sum(np.arange(shape[axis]) * right.steps[axis] for axis in range(2, len(shape) - 1)),
            )
            terms = igemm.KLoop(counts[inner], pixels.steps[FIRST_PIXEL + inner], right.steps[-1])
            kept[key] = igemm.row_blocks(
                commands.grid, self.kernel, [region], terms, terms.length, igemm.KAHAN_TERMS
            )
        loops = sorted(config.loops(shape, pixels, right, sums), key=lambda loop: loop.extent == 1)
        kept[key].multiply(commands, (pixels, right, sums), loops, adds=self._adds)

    def _gradient(self, commands: Commands, shape: Sequence[int], gradient: Strided) -> Strided:
        """Packs the gradient, unless it is dense along the vectors and read too seldom to repay that."""
        config, how = self.config, self.config.conversion(self.plan, "weight")
        whole = self.shape[GROUP] % config.groups == self.shape[CHANNEL] % config.filters == 0
        seldom = config.filters == 1 or (config.groups == 1 and math.prod(self.shape[2:]) <= _FEW_ROWS)
        if seldom and whole and how.only_copies and gradient.steps[config.along] == self.dtype.itemsize:
            commands.prefetch(gradient, shape)
            return gradient
        if config.along == configs.ALONG_FILTERS and 2 * self.shape[CHANNEL] <= config.lanes:
            # Without gaps. A vector's spare lanes get the next windows' numbers, and their sums are dropped.
            size, order = self.dtype.itemsize, [CHANNEL, *range(len(shape) - 1, CHANNEL, -1), GROUP]
            dense = commands.array(shape, order, size)
            commands.allocate(config.filters * size)
            elementwise.clear(commands, how, [config.filters], dense.at(shape[:1]).with_steps(size))
            elementwise.convert(commands, how, shape, dense, gradient)
            return dense
        panels = packing.Panels(config, shape[0], shape[1], shape[-1], math.prod(shape[2:-1]))
        steps = *panels.steps, *contiguous_strides(shape[2:], panels.channel_step)
        packed = commands.allocate(panels.size, steps)
        packing.fill(commands, how, panels, shape, packed, gradient)
        return packed
