"""A direct convolution's tiles: boxes of groups, filters and windows, each staged, multiplied and finished.

Channels-last arrays are read and written in place. A long sum goes in *chunks* of channels, whose weights fit
the cache. Where no staged pixels are to be shared, each chunk is a tile of its own, so that the next one's
weights are fetched meanwhile; one thread takes them in order.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import (
    configs,
    epilogue,
    igemm,
    load_balance,
    packing,
    register_epilogue,
    schedule,
    staging,
)
from numcol.cpu.conv.common.configs import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS, AMX
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, Phases
from numcol.cpu.conv.common.interpreter import SCRATCH
from numcol.cpu.conv.common.packing import Panels
from numcol.cpu.conv.common.register_epilogue import NO_EPILOGUE, RegisterEpilogue
from numcol.cpu.conv.common.schedule import (
    Box,
    CommandList,
    Run,
    Split,
    Strided,
    TileGrid,
    even_extent,
    split_axis,
)
from numcol.cpu.conv.common.staging import PixelAccess, StagingBuffer
from numcol.cpu.conv.direct import dynamic_tiles
from numcol.cpu.conv.direct.dynamic_tiles import DynamicPass, DynamicTile
from numcol.cpu.conv.direct.indirection import Factors, Multiplier
from numcol.cpu.runtime import threads
from numcol.jit import host
from numcol.jit.arithmetic import OutputStage
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, PACKED, RESULT, WEIGHT

# A tile's sums, its pixels and the weights in use share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _CHUNK_BYTES = 64 << 10, 256 << 10, 160 << 10
_SMALL_WEIGHT_BYTES = 160 << 10  # panels up to this size take turns on each band, whose pixels stay in L1
_CHUNK_UNIT = 16  # channels: whole lines of the pixels, and whole turns of the microkernel
_MOST_CHUNKS = 64  # their sums are added up plainly
_GROUP_RUN_BYTES = 4 << 10  # where groups interleave, a tile takes so much of each pixel
_LEAST_WINDOWS = 40  # with fewer, fetching the weights outweighs using them
_TILE_PRODUCTS = 1 << 30  # at most, since Ctrl-C is seen only between tiles
_TILE_CYCLES, _BYTES_PER_CYCLE = 400, 32  # to start a tile, and to fetch what it reads
_PIECE_CYCLES = 128  # for each window: threads that share its groups take neighbouring lines from each other
_RESIDENT_BYTES = 512 << 10  # so many weights stay in a core's cache, whatever the order of the tiles
_STREAMED_BYTES = host.CACHE_BYTES // 2  # a call that moves more would lose its result from the cache anyway
_DYNAMIC_WINDOWS = 100  # at least


def work_of(phases: Phases, panels: Panels) -> int:
    outputs = math.prod((len(phases.passes), panels.groups, panels.filters, *phases.view.windows))
    return schedule.work_of(outputs * phases.view.taps * panels.channels, outputs, panels.config.shape.dtype)


class Planner:
    """Of passes that are phases of each other. If it `packs`, each tile packs its own weights."""

    def __init__(
        self, plan: ConvPlan, phases: Phases, panels: Panels, packs_inline: bool = False, skips: bool = True
    ) -> None:
        self.plan, self.phases, self.panels, self.packs_inline = plan, phases, panels, packs_inline
        self.view, self.copies = view, _ = phases.view, len(phases.passes)
        self.config = config = panels.config
        self.how, self.itemsize = config.conversion(plan, "image"), config.shape.dtype.itemsize
        cached = self.chunk = panels.channels
        if not config.joins_rows and panels.channels > _CHUNK_UNIT:
            least = schedule.round_up(ceil_div(panels.channels, _MOST_CHUNKS), _CHUNK_UNIT)
            most = max(_CHUNK_BYTES // (view.taps * panels.channel_step), least)
            cached = self.chunk = min(even_extent(panels.channels, most, _CHUNK_UNIT), panels.channels)
            most = igemm.PLAIN_TERMS // view.taps
            if least <= most < cached and not dtypes.is_integer(config.shape.dtype):
                self.chunk = even_extent(cached, most, _CHUNK_UNIT)
                cached = min(schedule.round_up(cached, self.chunk), panels.channels)
        self.multiplier = Multiplier(view, panels, self.chunk, skips)
        self.reads_in_place = self._can_read_in_place()
        self.channels = cached if self.reads_in_place or packs_inline else panels.channels  # of a tile
        self.room = schedule.bytes_in(
            plan.image, *[plan.weight] * packs_inline
        )  # or panels take the weights' share
        self.work = work_of(phases, panels)

    def _can_read_in_place(self) -> bool:
        view, config, (groups, _, channels) = self.view, self.config, self.plan.weight.shape[:3]
        return (
            not config.joins_rows
            and self.how.only_copies
            and (self.multiplier.skips or not view.is_padded)
            and (
                view.image.steps[config.along] == self.how.target.itemsize
                or (config.along == ALONG_FILTERS and channels == 1)
            )
            and groups % config.groups == channels % config.depth == 0
        )

    def _bypasses_cache(self) -> bool:
        """Whether to write past the cache. It pays where sums are too short to hide fetching their lines."""
        config, (result, *_), plan = self.config, self.view.outputs, self.plan
        run = config.shape.row_bytes if config.along == ALONG_FILTERS else host.VECTOR_BYTES
        others = (step for axis, step in enumerate(result.steps) if axis != config.along)
        return (
            schedule.bytes_in(plan.image, plan.result) > _STREAMED_BYTES
            and math.gcd(run, *others) % host.LINE == 0
            and self.chunk == self.panels.channels
            and self.view.taps * self.chunk <= config.lanes**2 // 2
        )

    def _panel_extents(self, channels: int) -> tuple[int, int, int]:
        """A tile's groups at least and at most, and its filters."""
        view, panels, config = self.view, self.panels, self.config
        most_groups, filters = panels._replace(channels=channels).within(_SMALL_WEIGHT_BYTES)
        groups, group_step = config.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(most_groups, ceil_div(_GROUP_RUN_BYTES, group_step))
            groups = even_extent(panels.groups, most, groups)
        return groups, most_groups, filters

    def _extents(self) -> list[int]:
        """A tile's groups, filters and windows."""
        view, panels, config = self.view, self.panels, self.config
        groups, most_groups, filters = self._panel_extents(self.channels)
        most_sums = _SUMS_BYTES * (1 + (config.kernel == AMX)) // self.itemsize
        most_sums = min(most_sums, _TILE_PRODUCTS // (view.taps * panels.channels))
        # Where the next tile has other pixels, they arrive while this one's are still in use.
        turnover = filters >= panels.filters or self.channels < panels.channels
        most_pixels = _PIXEL_BYTES // (self.itemsize * self.channels * (1 + turnover))
        if not self.reads_in_place:
            most_pixels = min(
                most_pixels, schedule.own_room(self.room) // (2 * self.itemsize * self.channels)
            )
        least = max(_LEAST_WINDOWS, 2 * config.windows)
        if self.packs_inline:
            windows = view.windows
        else:
            windows = view.tile_extents(most_sums // (groups * filters), most_pixels // groups, least)
        room = min(
            most_sums // (math.prod(windows) * filters), most_pixels // math.prod(view.pixels_read(windows))
        )
        groups = even_extent(panels.groups, max(groups, min(room, most_groups)), config.groups)
        if not threads.is_worth_sharing(self.work):
            return [groups, filters, *windows]
        units = config.groups, config.filters, *[1] * len(windows)
        sizes = panels.groups, panels.filters, *view.windows
        return load_balance.evenly(sizes, [groups, filters, *windows], units, self._cycles, self.copies)[0]

    def _cycles(self, groups: np.ndarray, filters: np.ndarray, *windows: np.ndarray) -> np.ndarray:
        """Of a tile, roughly."""
        view, config = self.view, self.config
        weights, outputs = filters * view.taps, np.maximum(math.prod(windows), config.windows)
        reaches = (
            (count - 1) * min(dim.stride, dim.kernel) + dim.kernel
            for count, dim in zip(windows, view.dims, strict=True)
        )
        product = configs.product_cycles(config, config.groups, config.filters)
        moved = (weights * (packing.COST if self.packs_inline else 1) + math.prod(reaches)) * self.itemsize
        each = weights * outputs * product + moved / _BYTES_PER_CYCLE
        pieces = outputs * _PIECE_CYCLES * (config.along == ALONG_GROUPS)
        return np.asarray(_TILE_CYCLES + pieces + groups * self.panels.channels * each)

    def _channel_split(self) -> Split:
        panels, depth = self.panels, self.config.depth
        steps = {IMAGE: self.view.image.steps[CHANNEL] * depth, WEIGHT: self.plan.weight.strides[2] * depth}
        middle = range(1, panels.channels - 1)  # the first chunk starts the sums, and the last ends them
        return split_axis(panels.channels, self.channels, steps | {PACKED: panels.channel_step}, middle)

    @functools.cached_property
    def _splits(self) -> tuple[list[int], list[Split], list[Split]]:
        groups, filters, *windows = extents = self._extents()
        return extents, self.view.pixel_splits(windows), self.panels.splits(self.view, groups, filters)

    def count_kinds(self) -> int:
        _, pixel_splits, panel_splits = self._splits
        return schedule.count_kinds([*pixel_splits, *panel_splits, self._channel_split()])

    def runner(self) -> Run:
        """Of a tile's pixels and its weights, the larger should stay in the cache for the next tile."""
        view, panels = self.view, self.panels
        (_, filters, *windows), pixel_splits, panel_splits = self._splits
        heavy_weights = filters * panels.taps > math.prod(view.pixels_read(windows))
        heavy_weights &= panels.size > _RESIDENT_BYTES  # or threads had better not share a window's filters
        weights_stay = self.packs_inline or (
            self.reads_in_place and heavy_weights and filters < panels.filters
        )
        weights_stay &= self.copies == 1
        prefetches_weights = view.taps == panels.taps and not self.packs_inline
        prefetches_weights &= self.channels < panels.channels or not weights_stay

        def write(commands: CommandList, tile: Box) -> None:
            *box, channels = tile
            self._write(commands, box if weights_stay else [*box[-2:], *box[:-2]], channels)
            if prefetches_weights:
                panels.prefetch(commands, [*(box[:2] if weights_stay else box[-2:]), channels])

        splits = [*panel_splits, *pixel_splits] if weights_stay else [*pixel_splits, *panel_splits]
        grid = TileGrid(self.plan, [*splits, self._channel_split()], write)
        chunks, filter_tiles = ceil_div(panels.channels, self.channels), ceil_div(panels.filters, filters)
        if self.copies > 1:
            grid.repeat(filter_tiles * chunks, self.phases.shifts(self.plan, panels.tap_step))
        tiles = np.arange(len(grid))
        if weights_stay or chunks > 1:
            return grid.runner(self.work, tiles // chunks, tiles // chunks, room=self.room)
        return grid.runner(self.work, tiles // (filter_tiles * self.copies), room=self.room)

    def _allocate(self, commands: CommandList, box: Box) -> StagingBuffer:
        config = self.config
        lanes = {ALONG_GROUPS: config.lanes, ALONG_FILTERS: config.channels, ALONG_PIXELS: config.windows}
        return staging.allocate(
            commands, self.view, self.how, box, config.along, lanes[config.along], config.joins_rows
        )

    def _read(self, commands: CommandList, box: Box, channels: range) -> PixelAccess:
        config, (groups, _, *windows) = self.config, box
        stop = min(channels.stop * config.depth, self.plan.weight.shape[2])
        read = [groups, range(channels.start * config.depth, stop), *windows]
        if self.reads_in_place:
            return staging.in_place(commands, self.view, read)
        copy = self._allocate(commands, read)
        staging.fill(commands, self.view, self.how, read, copy, zeros=not self.multiplier.skips)
        return copy.access

    def _factors(self, commands: CommandList, access: PixelAccess, box: Box) -> Factors:
        """`box` has the groups, the filters and a chunk."""
        if not self.packs_inline:
            return Factors(access, self.panels, self.panels.first.within(box), len(box[2]))
        own = self.panels.part(box)
        weights = own.first._replace(buffer=SCRATCH, offset=commands.allocate(own.size))
        packing.pack(commands, self.plan, own, box, weights)
        return Factors(access, own, weights, own.channels)

    def _multiply(
        self,
        commands: CommandList,
        access: PixelAccess,
        box: Box,
        channels: range,
        sums: Strided,
        fused: RegisterEpilogue,
    ) -> Strided:
        """Tells where the sums are: a kernel that joins rows has its own place for them."""
        config, (group_step, channel_step, *steps) = self.config, access.first.steps
        pixels = access.first._replace(steps=(group_step, channel_step * config.depth, *steps))
        for at in range(0, len(channels), self.chunk):
            chunk = channels[at : at + self.chunk]
            factors = self._factors(commands, access._replace(first=pixels.at([0, at])), [*box[:2], chunk])
            if config.along == ALONG_PIXELS:
                sums = self.multiplier.by_filters(commands, factors, box)
            elif config.kernel == AMX:
                sums = self.multiplier.by_amx(commands, factors, box)
            else:
                last = fused if chunk.stop == self.panels.channels else NO_EPILOGUE
                self.multiplier.by_windows(commands, factors, box, sums, last, adds=chunk.start > 0)
        return sums

    def _split_epilogue(
        self, outputs: Sequence[Strided]
    ) -> tuple[RegisterEpilogue, OutputStage, Sequence[Strided]]:
        axes = [self.config.along, *[CHANNEL] * (self.config.shape.vectors > 1)]
        return register_epilogue.split_off(self.plan.output_stage, outputs, axes)

    def _write(self, commands: CommandList, box: Box, channels: range) -> None:
        config, total = self.config, self.panels.channels
        finish, fused = self.plan.output_stage, NO_EPILOGUE
        outputs: Sequence[Strided] = [output.within(box) for output in self.view.outputs]
        sums = outputs[0]
        if in_place := config.can_write(self.plan, sums):
            fused, finish, outputs = self._split_epilogue(outputs)
            fused = fused._replace(non_temporal=self._bypasses_cache() and epilogue.changes_nothing(finish))
        # Tiles that share pixels, or sums, must find them in one place: so those come first.
        shared = self._read(commands, box, channels) if self.channels == total else None
        commands.end_setup()
        if not (in_place or config.joins_rows):
            sums = config.scratch_sums(commands, box)
        access = shared or self._read(commands, box, channels)
        if not fused.non_temporal and channels.start == 0:
            commands.prefetch(outputs[0], [*map(len, box)])
        sums = self._multiply(commands, access, box, channels, sums, fused)
        if channels.stop == total:
            epilogue.finish_tile(commands, finish, [*map(len, box)], sums, outputs)

    def dynamic_pass(self) -> DynamicPass:
        self.multiplier.is_dynamic = shrinks = not self.config.joins_rows
        if shrinks and self.multiplier.shape.compensated:  # `fitting` lists no blocks
            raise Unsuitable
        groups, _, filters = self._panel_extents(self.panels.channels)
        spread = math.prod(min(dim[:2]) for dim in self.view.dims)
        pixels, least = self.panels.channels * spread, _DYNAMIC_WINDOWS
        if not self.panels.stay_cached:  # each tile fetches them all again
            least = max(least, 4 * least // spread)
        most = min(_SUMS_BYTES // filters, _PIXEL_BYTES // (2 * pixels)) // (groups * self.itemsize)
        return DynamicPass(
            lambda windows: self._dynamic_tile([groups, filters, *windows]),
            max(most, least), shrinks, self.multiplier.skips,
        )  # fmt: skip

    def _dynamic_tile(self, sizes: Sequence[int]) -> DynamicTile:
        plan, config, view, channels = self.plan, self.config, self.view, range(self.panels.channels)
        reads = self.reads_in_place and dynamic_tiles.invariant_steps(view.image)
        writes = dynamic_tiles.invariant_steps(view.outputs[0]) and config.can_write(plan, view.outputs[0])
        writes = writes and epilogue.changes_nothing(self._split_epilogue(view.outputs)[1])

        def write(commands: CommandList, box: Box) -> None:
            read = [box[GROUP], range(plan.weight.shape[2]), *box[FIRST_PIXEL:]]
            if reads:
                first = view.image.at([box[GROUP].start])
                access = staging.in_place(commands, view, read)._replace(first=first)
            else:
                access = (copy := self._allocate(commands, read)).access
                dynamic_tiles.copy_in(commands, view, self.how, sizes, copy, zeros=not self.multiplier.skips)
            commands.end_setup()
            sums, *biases = (
                output.within(box) for output in (view.outputs[0]._replace(offset=0), *view.outputs[1:])
            )
            finish, fused, shape = plan.output_stage, NO_EPILOGUE, [*map(len, box)]
            if not (writes or config.joins_rows):
                sums = config.scratch_sums(commands, box)
            if config.can_write(plan, sums):
                fused, finish, (_, *biases) = self._split_epilogue([sums, *biases])
            result = sums = self._multiply(commands, access, box, channels, sums, fused)
            if view.taps == self.panels.taps:
                self.panels.prefetch(commands, [*box[:FIRST_PIXEL], channels])
            if not writes:
                if finish.result != finish.accumulator:
                    result = commands.array(shape, np.argsort(sums.steps).tolist(), finish.result.itemsize)
                epilogue.finish_tile(commands, finish, shape, sums, [result, *biases])
                dynamic_tiles.copy_out(commands, view, finish.result, sizes, shape, result)

        copied = [IMAGE] * (not reads) + [RESULT] * (not writes)
        return DynamicTile(plan, self.panels.splits(view, *sizes[:FIRST_PIXEL]), sizes, write, copied)
