"""The commands of a direct convolution's tiles: boxes of groups, filters and windows, each staged, multiplied
and stored. One thread takes the chunks of a sum in order.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import epilogue, packing, staging
from numcol.cpu.conv.common.configs import (
    ALONG_FILTERS,
    ALONG_GROUPS,
    ALONG_PIXELS,
    DEPTHWISE,
)
from numcol.cpu.conv.common.epilogue import UNFUSED, Fused
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Strided, TileGrid
from numcol.cpu.conv.common.staging import PixelAccess, StagingBuffer
from numcol.cpu.conv.direct import depthwise, dynamic_copies, sizing
from numcol.cpu.conv.direct.dynamic_indirection import wrapped_call
from numcol.cpu.conv.direct.dynamic_tiles import DynamicPass, DynamicTile, invariant_steps
from numcol.cpu.conv.direct.indirection import Chunk
from numcol.jit import host
from numcol.ops.conv.plan import bytes_in
from numcol.ops.program import IMAGE, RESULT

# A call that moves more would lose its result from the cache anyway. Only whole lines go past it any faster.
_STREAMED_BYTES = host.CACHE_BYTES // 2 if host.VECTOR_BYTES == host.LINE else math.inf


class Planner(sizing.Tiling):
    def _bypasses_cache(self) -> bool:
        """Whether to write past the cache. It pays where sums are too short to hide fetching their lines."""
        config, (result, *_), plan = self.config, self.view.outputs, self.plan
        run = config.shape.row_bytes if config.along == ALONG_FILTERS else host.VECTOR_BYTES
        others = (step for axis, step in enumerate(result.steps) if axis != config.along)
        return (
            bytes_in(plan.image, plan.result) > _STREAMED_BYTES
            and math.gcd(run, *others) % host.LINE == 0
            and self.chunk == self.panels.channels
            and self.view.taps * self.chunk <= config.lanes**2 // 2
        )

    def _streams_rows(self, result: Strided) -> bool:
        """Whether the kernel writes along a few rows at a time, which the hardware prefetches."""
        return self.config.along == ALONG_PIXELS and result.steps[-1] == self.itemsize

    def runner(self) -> Run:
        """Neighbouring tiles share their pixels; or their weights, if they pack those themselves."""
        panels = self.panels
        (_, filters, *_), pixel_splits, panel_splits = self._splits
        weights_stay = self.packs and self.copies == 1
        prefetches_weights = self.taps == panels.taps and not (self.packs or self.apart)

        def write(commands: Commands, tile: Box) -> None:
            *box, channels = tile
            self._write(commands, box if weights_stay else [*box[-2:], *box[:-2]], channels)
            if prefetches_weights:
                panels.prefetch(commands, [*box[-2:], channels])

        splits = [*panel_splits, *pixel_splits] if weights_stay else [*pixel_splits, *panel_splits]
        prefetches = self.config.kernel != DEPTHWISE or depthwise.needs_prefetch(self.plan)
        grid = TileGrid(self.plan, [*splits, self._channel_split()], write, prefetches)
        chunks, filter_tiles = ceil_div(panels.channels, self.channels), ceil_div(panels.filters, filters)
        if self.copies > 1:
            grid.repeat(filter_tiles * chunks, self.phases.shifts(self.plan, panels.tap_step))
        tiles = np.arange(len(grid))
        if weights_stay or chunks > 1:
            return grid.runner(self.work, tiles // chunks, tiles // chunks, room=self.room)
        return grid.runner(self.work, tiles // (filter_tiles * self.copies), room=self.room)

    def _allocate(self, commands: Commands, box: Box) -> StagingBuffer:
        config = self.config
        lanes = {ALONG_GROUPS: config.lanes, ALONG_FILTERS: config.channels, ALONG_PIXELS: config.windows}
        return staging.allocate(
            commands, self.view, self.how, box, config.along, lanes[config.along], config.joins_rows
        )

    def _read(self, commands: Commands, box: Box, channels: range) -> PixelAccess:
        config, (groups, _, *windows) = self.config, box
        stop = min(channels.stop * config.depth, self.plan.weight.shape[2])
        read = [groups, range(channels.start * config.depth, stop), *windows]
        if self.reads_in_place:
            return staging.in_place(commands, self.view, read)
        # A kernel that joins rows allocates its sums after the pixels, and every chunk must find them there.
        room = range(self.channels) if config.along == ALONG_PIXELS else read[CHANNEL]
        copy = self._allocate(commands, [groups, room, *windows])
        copy.shape[CHANNEL] = len(read[CHANNEL])
        staging.fill(commands, self.view, self.how, read, copy, zeros=not self.multiplier.skips)
        return copy.access

    def _multiply(
        self, commands: Commands, access: PixelAccess, box: Box, channels: range, sums: Strided, fused: Fused
    ) -> Strided:
        """Returns the sums, which a kernel that joins rows allocates itself."""
        group_step, channel_step, *steps = access.first.steps
        pixels = access.first.with_steps(group_step, channel_step * self.config.depth, *steps)
        for at in range(0, len(channels), self.chunk):
            part = *box[:2], (some := channels[at : at + self.chunk])
            panels, weights = self.panels, self.panels.first.within(part)
            if self.packs:
                panels = panels.part(part)
                weights = commands.allocate(panels.size, panels.first.steps)
                packing.pack(commands, self.plan, panels, part, weights, self.checks_weights)
            elif self.apart and not self.multiplier.is_dynamic:
                panels, weights = panels.part(part), packing.gather(commands, panels, part)
            last = fused if some.stop == self.panels.channels else UNFUSED
            source = access._replace(first=pixels.at([0, at]))
            turns = sizing.take_turns(panels.part(part))
            chunk = Chunk(box, len(some), source, panels, weights, sums, last, some.start > 0, turns)
            sums = self._products(commands, chunk)
        return sums

    def _products(self, commands: Commands, chunk: Chunk) -> Strided:
        multiplier = self.multiplier
        call = wrapped_call(commands, multiplier, chunk) if multiplier.is_dynamic else commands.call
        return multiplier.multiply(commands, chunk, call)

    def _outputs(self, box: Box) -> tuple[Box, Sequence[Strided]]:
        """The box of the result that these windows make, and that part of the result and the operands."""
        return box, [output.within(box) for output in self.view.outputs]

    def _write(self, commands: Commands, box: Box, channels: range) -> None:
        config, total = self.config, self.panels.channels
        stage, fused = self.plan.output_stage, UNFUSED
        written, outputs = self._outputs(box)
        sums = outputs[0]
        if in_place := config.can_write(self.plan, sums, self.overlaps):
            fused, stage, outputs = epilogue.split(stage, outputs, self.vector_axes)
            fused = fused._replace(non_temporal=self._bypasses_cache() and epilogue.changes_nothing(stage))
        # The pixels or sums that a sequence of tiles shares come first, so that they lie in one place.
        shared = self._read(commands, box, channels) if self.channels == total else None
        commands.end_setup()
        if not (in_place or config.joins_rows):
            sums = config.scratch_sums(commands, written, sums)
        access = shared or self._read(commands, box, channels)
        if not fused.non_temporal and channels.start == 0 and not self._streams_rows(outputs[0]):
            commands.prefetch(outputs[0], [*map(len, written)])
        sums = self._multiply(commands, access, box, channels, sums, fused)
        if channels.stop == total:
            epilogue.apply(commands, stage, [*map(len, written)], sums, outputs)

    def dynamic_pass(self) -> DynamicPass:
        self.multiplier.may_write = self.multiplier.overlaps = self.overlaps = False
        self.reads_in_place &= self._can_read_in_place()
        self.multiplier.is_dynamic = shrinks = not self.config.joins_rows
        if shrinks and self.multiplier.shape.compensated:  # the dynamic tables have no Kahan blocks
            raise Unsuitable
        groups, filters, windows = self._dynamic_extents()
        make = functools.partial(self._dynamic_tile, groups, filters)
        return DynamicPass(make, windows, shrinks, self.multiplier.skips)

    def _dynamic_tile(self, groups: int, filters: int, windows: Sequence[int]) -> DynamicTile:
        plan, config, view, channels = self.plan, self.config, self.view, range(self.panels.channels)
        sizes, (result, *operands), how = (groups, filters, *windows), view.outputs, self.how
        reads = self.reads_in_place and invariant_steps(view.image)  # both mean: in place
        _, rest, _ = epilogue.split(plan.output_stage, view.outputs, self.vector_axes)
        writes = invariant_steps(result) and config.can_write(plan, result) and epilogue.changes_nothing(rest)

        def write(commands: Commands, box: Box) -> None:
            read = [box[GROUP], range(plan.weight.shape[2]), *box[FIRST_PIXEL:]]
            if reads:
                first = view.image.at([box[GROUP].start])
                access = staging.in_place(commands, view, read)._replace(first=first)
            else:
                access = (copy := self._allocate(commands, read)).access
                dynamic_copies.copy_in(commands, view, how, sizes, copy, clears=not self.multiplier.skips)
            commands.end_setup()
            sums, *biases = (output.within(box) for output in (result._replace(offset=0), *operands))
            stage, fused, shape = plan.output_stage, UNFUSED, [*map(len, box)]
            if not (writes or config.joins_rows):
                sums = config.scratch_sums(commands, box, sums)
            if config.can_write(plan, sums):
                fused, stage, (_, *biases) = epilogue.split(stage, [sums, *biases], self.vector_axes)
            stored = sums = self._multiply(commands, access, box, channels, sums, fused)
            if view.taps == self.panels.taps:
                self.panels.prefetch(commands, [*box[:FIRST_PIXEL], channels])
            if not writes:
                if stage.result != stage.accumulator:
                    stored = commands.array(shape, np.argsort(sums.steps).tolist(), stage.result.itemsize)
                epilogue.apply(commands, stage, shape, sums, [stored, *biases])
                dynamic_copies.copy_out(commands, view, stage.result, sizes, box, stored)

        copied = [IMAGE] * (not reads) + [RESULT] * (not writes)
        return DynamicTile(plan, self.panels.splits(view, groups, filters), sizes, write, copied)
