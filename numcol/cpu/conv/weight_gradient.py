"""The weight gradient, on the same microkernel: a row is a channel's tap, and the sum runs over the windows.

A task owns a box of the weights and a *share* of the windows, and adds tile after tile into its own sums. A
second job adds the shares up, in order. Nothing here depends on the number of threads, and so no bit does.
So that the error hardly grows with the windows, a long task adds its sums to its share a batch at a time.
"""

import contextlib
import ctypes
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv import (
    elementwise,
    finishing,
    geometry,
    microkernel,
    packing,
    padded,
    schemes,
    scripts,
    staging,
)
from numcol.cpu.conv.elementwise import Conversion
from numcol.cpu.conv.geometry import CHANNEL, FIRST_PIXEL, GROUP
from numcol.cpu.conv.interpreter import SCRATCH
from numcol.cpu.conv.microkernel import Bands, Region, Terms, offsets
from numcol.cpu.conv.schemes import ALONG_FILTERS, ALONG_GROUPS
from numcol.cpu.conv.scripts import Box, Job, Script, Strided, cut, dense_steps, even_extent, round_up
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, RESULT, WEIGHT, WORKSPACE, Addresses, Program

# A task's sums, and a tile's pixels and gradients, share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _GRADIENT_BYTES = 160 << 10, 128 << 10, 96 << 10
_FILTER_BYTES = 256  # so many filters repay staging a pixel
_GROUP_RUN_BYTES = 512  # where groups interleave, a tile takes so much of each pixel
_LEAST_WINDOWS, _LEAST_ROWS = 48, 48  # of a tile: fewer would not repay staging the other factor
_TASKS = 32  # enough for the threads of most machines
_TASK_WORK, _MOST_TASKS = 2 << 30, 512  # about a tenth of a second: Ctrl-C is seen between tasks
_SHARE_COST = 64  # a share's sums travel to memory and back, and may take only a small part of the time
_SHORT_RUN = 8
_PLAIN_TILES = 128  # so many are added up in one batch


class _Planner:
    def __init__(self, plan: ConvPlan) -> None:
        self.plan, self.view = plan, geometry.geometry(plan, *plan.passes)
        self.scheme = scheme = min(
            schemes.plain(plan, ALONG_FILTERS, ALONG_GROUPS),
            key=lambda scheme: schemes.product_cycles(scheme, *plan.weight.shape[:2]),
        )
        self.dtype, view = plan.product.accumulator, self.view
        self.shape = *plan.weight.shape[:3], *(dim.kernel for dim in view.dims)
        # Of the sums, innermost first: the groups and filters, the taps, and the channels.
        self.order = scheme.along, GROUP + CHANNEL - scheme.along, *range(len(self.shape) - 1, 1, -1)
        steps, self.share_bytes = dense_steps(self.shape, self.order, self.dtype.itemsize)
        self.first_share = Strided(WORKSPACE, 0, steps)
        self.work = scripts.work_of(math.prod((*self.shape, *view.windows)), plan.result.size, self.dtype)
        self.input_bytes = scripts.bytes_in(plan.image, plan.result)
        self.bands: dict[object, Bands] = {}
        self._choose_extents()

    def _choose_extents(self) -> None:
        scheme, view, size = self.scheme, self.view, self.dtype.itemsize
        room = _SUMS_BYTES // (size * view.taps * scheme.groups)
        filters = even_extent(self.shape[1], min(_FILTER_BYTES // size, room), scheme.filters)
        channels = even_extent(self.shape[2], min(room // filters, _PIXEL_BYTES // (size * _LEAST_WINDOWS)))
        groups, group_step = scheme.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(_GROUP_RUN_BYTES // group_step, room // (filters * channels) * groups)
            groups = even_extent(self.shape[0], most, groups)
        most_windows = _GRADIENT_BYTES // (size * groups * filters)
        self.windows = view.tile_extents(
            most_windows, _PIXEL_BYTES // (size * groups * channels), _LEAST_WINDOWS
        )
        carries = most_windows > microkernel.PLAIN_TERMS
        self.kernel = scheme.shape.for_sums_of(most_windows) if carries else scheme.shape
        most_shares = min(
            view.count_tiles(self.windows),
            min(self.input_bytes // 2, self.work // _SHARE_COST) // self.share_bytes,
        )
        lanes = round_up(self.shape[0], scheme.groups) * round_up(self.shape[1], scheme.filters)
        tasks = min(max(_TASKS, self.work * lanes // math.prod(self.shape[:2]) // _TASK_WORK), _MOST_TASKS)
        while True:
            self.extents = groups, filters, channels
            wanted = ceil_div(tasks, math.prod(map(ceil_div, self.shape, self.extents)))
            if wanted <= max(most_shares, 1) or channels // 2 * view.taps < _LEAST_ROWS:
                break
            channels = ceil_div(channels, 2)
        self.shares = 1 << max(min(wanted, most_shares), 1).bit_length() - 1
        self.task_tiles = ceil_div(view.count_tiles(self.windows), self.shares)
        self.in_batches = self.task_tiles > _PLAIN_TILES

    def is_quick(self) -> bool:
        boxes = (cut(size, extent, {}) for size, extent in zip(self.shape, self.extents, strict=False))
        return scripts.is_quick_to_plan(
            scripts.count_kinds([*boxes, *self.view.pixel_cuts(self.windows)]), self.work
        )

    def program(self) -> Program:
        view, weight = self.view, self.view.weight
        image_steps = view.image.steps[GROUP], 0, view.image.steps[CHANNEL]
        gradient_steps = *view.outputs[0].steps[:FIRST_PIXEL], 0
        buffers = {
            IMAGE: image_steps,
            RESULT: gradient_steps,
            WEIGHT: weight.steps,
            WORKSPACE: self.first_share.steps,
        }
        cuts = [
            cut(self.shape[axis], extent, {buffer: steps[axis] for buffer, steps in buffers.items()})
            for axis, extent in enumerate(self.extents)
        ]
        job, tiles = (
            Job(self.plan, [*cuts, *view.pixel_cuts(self.windows)], self._write),
            view.count_tiles(self.windows),
        )
        tasks = np.arange(len(job)) * self.shares // tiles
        job.shifts[:, WORKSPACE] += tasks % self.shares * self.share_bytes
        workspace = self.shares * self.share_bytes * (self.shares > 1 or self.in_batches)
        batches = tasks
        if self.in_batches:
            counted = np.arange(len(job)) % tiles // math.isqrt(self.task_tiles * _PLAIN_TILES // 4)
            batches = np.append(0, np.cumsum((np.diff(tasks) | np.diff(counted)) != 0))
        accumulate = job.runner(self.work, batches, tasks, room=self.input_bytes - workspace)
        finishing.adder(self.dtype)  # so that a larger image finds it compiled
        if not workspace:
            return Program(accumulate)
        finish = finishing.of_sums(
            self.plan, self.shape, [weight], self._add_shares, self.first_share, self.shares
        )

        def run(addresses: Addresses, stream: int) -> None:
            if self.in_batches:
                ctypes.memset(addresses[WORKSPACE], 0, workspace)
            accumulate(addresses, stream)
            finish(addresses, stream)

        return Program(run, workspace)

    def _add_shares(self, script: Script, box: Box) -> Strided:
        total = self.first_share.within(box)
        others = self.shares - 1, 0, 0, self.share_bytes
        arrays = total, total, total.shifted(self.share_bytes)
        elementwise.apply(script, finishing.adder(self.dtype), [*map(len, box)], arrays, others)
        return total

    def _write(self, script: Script, tile: Box) -> None:
        scheme, box = self.scheme, tile[:3]
        shape = *map(len, box), *self.shape[3:]
        whole = round_up(shape[0], scheme.groups), round_up(shape[1], scheme.filters), *shape[2:]
        sums, copy = script.array(whole, self.order, self.dtype.itemsize), Conversion(self.dtype, self.dtype)
        elementwise.clear(script, copy, whole, sums)
        script.end_opening()
        self._multiply(script, tile, sums)
        script.start_closing()
        share = self.first_share.within(box)
        if self.in_batches:
            elementwise.apply(script, finishing.adder(self.dtype), shape, (share, share, sums))
        elif self.shares == 1:
            finishing.finish_tile(script, self.plan.finish, shape, sums, [self.view.weight.within(box)])
        else:
            elementwise.convert(script, copy, shape, share, sums)

    def _multiply(self, script: Script, tile: Box, sums: Strided) -> None:
        plan, view, scheme = self.plan, self.view, self.scheme
        groups, filters, channels, *windows = tile
        lanewise = scheme.along == ALONG_GROUPS
        reading = staging.stage(
            script, view, scheme.conversion(plan, "image"), [groups, channels, *windows],
            GROUP if lanewise else FIRST_PIXEL, scheme.groups,
        )  # fmt: skip
        counts = [len(span) for span in windows]
        inner = len(counts) - 1 if counts[-1] >= _SHORT_RUN else counts.index(max(counts))
        axes = [*(axis for axis in range(len(counts)) if axis != inner), inner]

        gradient = view.outputs[0].within([groups, filters, *windows])
        gradient = gradient._replace(
            steps=(*gradient.steps[:2], *(gradient.steps[FIRST_PIXEL + a] for a in axes))
        )
        shape = len(groups), len(filters), *(counts[axis] for axis in axes)
        right = self._gradient(script, shape, gradient)

        pixels, key = reading.first, (*shape, *counts, len(channels))
        if key not in self.bands:
            region = Region(
                offsets([np.arange(len(channels)) * pixels.steps[CHANNEL], *reading.taps]),
                np.arange(len(channels) * view.taps) * sums.steps[-1],
                offsets(np.arange(counts[axis]) * pixels.steps[FIRST_PIXEL + axis] for axis in axes[:-1]),
                offsets(
                    np.arange(count) * step
                    for count, step in zip(shape[2:-1], right.steps[2:-1], strict=True)
                ),
            )
            terms = Terms(counts[inner], pixels.steps[FIRST_PIXEL + inner], right.steps[-1])
            self.bands[key] = microkernel.bands(
                script.job, self.kernel, [region], terms, terms.length, microkernel.BLOCK
            )
        loops = scheme.loops(shape, pixels, right, sums)
        self.bands[key].multiply(script, (pixels, right, sums), outer=loops, adds=True)

    def _gradient(self, script: Script, shape: Sequence[int], gradient: Strided) -> Strided:
        """As the microkernel reads it. A lanewise one reads each number too seldom to repay packing it."""
        scheme, how = self.scheme, self.scheme.conversion(self.plan, "weight")
        whole_vectors = (
            gradient.steps[GROUP] == self.dtype.itemsize and self.shape[GROUP] % scheme.groups == 0
        )
        if scheme.along == ALONG_GROUPS and scheme.filters == 1 and how.only_copies and whole_vectors:
            script.touches(gradient, shape)
            return gradient
        panels = packing.Panels(scheme, shape[0], shape[1], shape[-1], math.prod(shape[2:-1]))
        steps = *panels.steps, *contiguous_strides(shape[2:], panels.channel_step)
        packed = Strided(SCRATCH, script.allocate(panels.size), steps)
        packing.fill(script, how, panels, shape, packed, gradient)
        return packed


def weight_gradient(plan: ConvPlan) -> Program:
    if not (plan.image.size and plan.result.size and plan.real_zeros):
        raise Unsuitable
    planner = _Planner(plan)
    with contextlib.suppress(Unsuitable):
        if planner.is_quick():
            return planner.program()
    try:
        inner, copying = padded.with_copy(plan)
    except Unsuitable:
        return planner.program()
    program = _Planner(inner).program()
    return program._replace(run=copying(program.run))
