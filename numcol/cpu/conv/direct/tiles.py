"""A direct convolution's tiles: boxes of groups, filters and windows, each staged, multiplied and stored.

Channels-last arrays are read and written in place. A long sum goes in *chunks* of channels, whose weights fit
the cache. Where no staged pixels are to be shared, each chunk is a tile of its own, so that the next one's
weights are prefetched meanwhile; one thread takes them in order.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import epilogue, igemm, load_balance, packing, schedule, staging
from numcol.cpu.conv.common.configs import (
    ALONG_FILTERS,
    ALONG_GROUPS,
    ALONG_PIXELS,
    AMX,
    DEPTHWISE,
    product_cycles,
)
from numcol.cpu.conv.common.epilogue import UNFUSED, Fused
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView, Phases
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Split, Strided, TileGrid, even_extent
from numcol.cpu.conv.common.staging import PixelAccess, StagingBuffer
from numcol.cpu.conv.direct import depthwise, dynamic_copies, selection
from numcol.cpu.conv.direct.dynamic_indirection import wrapped_call
from numcol.cpu.conv.direct.dynamic_tiles import DynamicPass, DynamicTile, invariant_steps
from numcol.cpu.conv.direct.indirection import Chunk
from numcol.cpu.runtime import threads
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, PACKED, RESULT, WEIGHT

# A tile's sums, its pixels and the weights in use share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _CHUNK_BYTES = 64 << 10, 256 << 10, 160 << 10
_SMALL_WEIGHT_BYTES = 160 << 10  # panels up to this size take turns on a row block, whose pixels stay in L1
_CHUNK_UNIT = 16  # channels: whole lines of the pixels, and whole turns of the microkernel
_SHORT_RUN = 32  # terms: starting such a run takes a twentieth of its time
MOST_PHASES = 16  # of a transpose, that one tile may make
_FEW_USES = 400  # of a staged pixel: with fewer, staging takes over a fiftieth of the time
_SMALL_FACTOR = 4
# With vectors along pixels, more would leave a tile little but halo. Twice as many if the channels are last.
_STAGED_PLANES = 32
_MOST_CHUNKS = 64  # their sums are added without compensation
_GROUP_RUN_BYTES = 4 << 10  # where groups interleave, a tile takes so much of each pixel
# The shorter the sums, the fewer of the result's planes a tile takes, so that it writes longer pieces.
_TERMS_PER_PLANE, _LEAST_PLANES = 4, 16
_LEAST_WINDOWS = 40  # with fewer, fetching the weights outweighs using them
_TILE_PRODUCTS = 1 << 30  # at most, since Ctrl-C is seen only between tiles
_PACKING_COST = 12  # a tile takes as long to pack a byte as to fetch so many
_TILE_CYCLES, _BYTES_PER_CYCLE = 400, 32  # to start a tile, and to fetch what it reads
_PIECE_CYCLES = 512  # per window, where threads split its groups and so contend for neighbouring lines
# A call that moves more would lose its result from the cache anyway. Only whole lines go past it any faster.
_STREAMED_BYTES = host.CACHE_BYTES // 2 if host.VECTOR_BYTES == host.LINE else math.inf
_DYNAMIC_WINDOWS = 100  # at least, to repay writing a dynamic tile's tables


def work_of(phases: Phases, panels: packing.Panels) -> int:
    outputs = math.prod((len(phases.passes), panels.groups, panels.filters, *phases.view.windows))
    products = outputs * phases.view.taps * panels.channels
    lanewise = panels.config.along == ALONG_GROUPS  # its loads leave it half of the peak
    return schedule.work_of(products * (1 + lanewise), outputs, panels.config.shape.dtype)


def _chunk_channels(view: PassView, panels: packing.Panels) -> tuple[int, int]:
    """The channels of a chunk, and those whose weights fit the cache. They settle the order of a sum, so they
    are the same whether or not a tile has all the phases of a transpose."""
    has_halo = panels.config.along == ALONG_PIXELS and sum(dim.kernel > 1 for dim in view.dims) > 1
    if (panels.config.joins_rows and not has_halo) or panels.channels <= _CHUNK_UNIT:
        return panels.channels, panels.channels
    phases = math.prod(abs(dim.output_stride) for dim in view.dims)
    taps, phases = (panels.taps, phases) if phases <= MOST_PHASES else (view.taps, 1)
    least = round_up(ceil_div(panels.channels, _MOST_CHUNKS), _CHUNK_UNIT)
    most = _CHUNK_BYTES // (taps * panels.channel_step)
    if has_halo:
        most = min(most, _STAGED_PLANES * (1 + (abs(view.image.steps[CHANNEL]) < abs(view.image.steps[-1]))))
    most = max(most, least)
    cached = min(even_extent(panels.channels, most, _CHUNK_UNIT), panels.channels)
    most = igemm.PLAIN_TERMS // ceil_div(taps, phases)
    if not least <= most < cached or dtypes.is_integer(panels.config.shape.dtype):
        return cached, cached
    chunk = even_extent(cached, most, _CHUNK_UNIT)
    return chunk, min(round_up(cached, chunk), panels.channels)


class Planner:
    """Plans the tiles of some `phases`. If it `packs`, each tile packs its own weights."""

    def __init__(
        self, plan: ConvPlan, phases: Phases, panels: packing.Panels, packs: bool = False, skips: bool = True
    ) -> None:
        self.plan, self.phases, self.panels, self.packs = plan, phases, panels, packs
        self.view = view = phases.view
        self.copies = len(phases.passes)
        self.config = config = panels.config
        self.how, self.itemsize = config.conversion(plan, "image"), config.shape.dtype.itemsize
        self.outputs_per_window, self.taps = 1, view.taps
        self.chunk, cached = _chunk_channels(view, panels)
        # The taps of a short chunk make long runs only in copies of its own pixels and weights.
        kernel, stride, dilation = view.dims[-1][:3]
        short = self.chunk < min(panels.channels, _SHORT_RUN) and not config.joins_rows
        self.apart = short and kernel > 2 * stride and dilation == 1
        self.vector_axes = [config.along, *[CHANNEL] * (config.shape.vectors > 1)]  # of the sums
        self.multiplier = selection.multiplier(config, view)(view, panels, self.chunk, skips)
        self.multiplier.may_write = config.can_finish_in_place(plan) and self.chunk == panels.channels
        self.overlaps = self.multiplier.overlaps = self._can_overlap()
        self.reads_in_place = self._can_read_in_place() and not self.apart
        self.channels = cached if self.reads_in_place or packs else panels.channels  # of a tile
        if self.apart or config.along == ALONG_PIXELS:
            self.channels = self.chunk
        # Scratch memory may match the inputs, less the weights where packed panels take their share.
        self.room = schedule.bytes_in(plan.image, *[plan.weight] * packs)
        self.work = work_of(phases, panels)

    @property
    def skipping(self) -> set[bool]:
        return self.multiplier.skipping

    @property
    def checks_weights(self) -> bool:
        """Whether tiles that pack tell of weights that are not finite: see `packing.with_own_flag`."""
        return bool(self.skipping) if self.plan.real_zeros else False in self.skipping

    def _can_overlap(self) -> bool:
        """Whether a ragged axis of vectors can be used in place: see `indirection.Multiplier._pieces`."""
        config, panels = self.config, self.panels
        size, unit = (
            (panels.groups, config.groups) if config.along == GROUP else (panels.filters, config.filters)
        )
        in_place = config.can_write(self.plan, self.view.outputs[0], True)
        return in_place and size > unit and size % unit > 0 and self.chunk == panels.channels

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
            and (self.overlaps or groups % config.groups == 0)
            and channels % config.depth == 0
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

    def _streams_rows(self, result: Strided) -> bool:
        """Whether the kernel writes along a few rows at a time, which the hardware prefetches."""
        return self.config.along == ALONG_PIXELS and result.steps[-1] == self.itemsize

    def _panel_extents(self, channels: int) -> tuple[int, int, int]:
        """A tile's groups at least and at most, and its filters."""
        view, panels, config = self.view, self.panels, self.config
        most_groups, filters = panels._replace(channels=channels).within(_SMALL_WEIGHT_BYTES)
        if self.packs:
            filters = max(filters, packing.filters_to_read(self.plan, panels))
        elif 0 < abs(view.outputs[0].steps[-1]) < abs(view.outputs[0].steps[CHANNEL]):
            planes = max(view.taps * panels.channels // _TERMS_PER_PLANE, _LEAST_PLANES)
            filters = even_extent(panels.filters, min(filters, planes), config.filters)
        groups, group_step = config.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(most_groups, ceil_div(_GROUP_RUN_BYTES, group_step))
            groups = even_extent(panels.groups, most, groups)
        return groups, most_groups, filters

    def _is_small(self) -> bool:
        """Whether tiles may be large, since they copy nothing, prefetch nothing and read nothing twice."""
        plan, stage = self.plan, self.plan.output_stage
        writes = self.config.can_write(plan, self.view.outputs[0], self.overlaps)
        rest = epilogue.split(stage, self.view.outputs, self.vector_axes)[1]
        direct = self.reads_in_place and writes and epilogue.changes_nothing(rest)
        return direct and self.panels.size <= _SMALL_WEIGHT_BYTES and schedule.stays_cached(plan)

    def _extents(self) -> list[int]:
        """A tile's groups, filters and windows."""
        view, panels, config = self.view, self.panels, self.config
        groups, most_groups, filters = self._panel_extents(self.channels)
        most_sums = _SUMS_BYTES * (1 + (config.kernel == AMX)) // self.itemsize
        most_sums = min(most_sums // self.outputs_per_window, _TILE_PRODUCTS // (self.taps * panels.channels))
        # Where the next tile has other pixels, they arrive while this one's are still in use.
        turnover = (filters >= panels.filters or self.channels < panels.channels) and not self.apart
        most_pixels = _PIXEL_BYTES // (self.itemsize * self.channels * (1 + turnover))
        if not self.reads_in_place:
            scratch = schedule.thread_room(self.room)
            most_pixels = min(most_pixels, scratch // (2 * self.itemsize * self.channels))
        if self._is_small():
            most_sums, most_pixels = _SMALL_FACTOR * most_sums, _SMALL_FACTOR**2 * most_pixels
        least = max(_LEAST_WINDOWS // self.outputs_per_window, 2 * config.windows)
        windows = view.windows
        if not self.packs:
            windows = view.tile_extents(most_sums // (groups * filters), most_pixels // groups, least)
        windows[-1] = min(round_up(windows[-1], self.multiplier.row_unit), view.windows[-1])
        room = most_sums // (math.prod(windows) * filters)
        room = min(room, most_pixels // math.prod(view.pixels_read(windows)))
        groups = even_extent(panels.groups, max(groups, min(room, most_groups)), config.groups)
        if not threads.is_worth_sharing(self.work):
            return [groups, filters, *windows]
        units = config.groups, config.filters, *[1] * len(windows[1:]), self.multiplier.row_unit
        sizes = panels.groups, panels.filters, *view.windows
        return load_balance.evenly(sizes, [groups, filters, *windows], units, self._cycles, self.copies)[0]

    def _cycles(self, groups: np.ndarray, filters: np.ndarray, *windows: np.ndarray) -> np.ndarray:
        """A tile's rough cost, for `load_balance`."""
        view, config = self.view, self.config
        weights, outputs = filters * self.taps, np.maximum(math.prod(windows), config.windows)
        reaches = (
            (count - 1) * min(dim.stride, dim.kernel) + dim.kernel
            for count, dim in zip(windows, view.dims, strict=True)
        )
        product = product_cycles(config, config.groups, config.filters)
        moved = (weights * (_PACKING_COST if self.packs else 1) + math.prod(reaches)) * self.itemsize
        each = weights * outputs * product + moved / _BYTES_PER_CYCLE
        pieces = outputs * _PIECE_CYCLES * (config.along == ALONG_GROUPS) * (groups < self.panels.groups)
        return np.asarray(_TILE_CYCLES + pieces + groups * self.panels.channels * each)

    def _channel_split(self) -> Split:
        panels, depth = self.panels, self.config.depth
        steps = {IMAGE: self.view.image.steps[CHANNEL] * depth, WEIGHT: self.plan.weight.strides[2] * depth}
        middle = range(1, panels.channels - 1)  # the first chunk starts the sums, and the last ends them
        steps[PACKED] = panels.channel_step
        return schedule.split_axis(panels.channels, self.channels, steps, middle)

    def _pixel_splits(self, windows: Sequence[int]) -> list[Split]:
        return self.view.pixel_splits(windows)

    @functools.cached_property
    def _splits(self) -> tuple[list[int], list[Split], list[Split]]:
        extents, axis = self._extents(), self.config.along
        if self.overlaps:  # the ragged end needs a whole vector or panel before it, in its own tile
            size, unit = self.plan.weight.shape[axis], (self.config.groups, self.config.filters)[axis]
            while size % extents[axis] < unit:
                extents[axis] += unit
        groups, filters, *windows = extents
        return extents, self._pixel_splits(windows), self.panels.splits(self.view, groups, filters)

    def restages(self) -> bool:
        """Whether tiles that pack their own weights spend long on copying the same pixels."""
        view, (_, filters, *_) = self.view, self._splits[0]
        uses = filters * self.taps * math.prod(view.windows) / math.prod(view.pixels_read(view.windows))
        return (
            self.how.only_copies
            and not self.reads_in_place
            and filters < self.panels.filters
            and uses < _FEW_USES
        )

    def count_kinds(self) -> int:
        _, pixel_splits, panel_splits = self._splits
        return schedule.count_kinds([*pixel_splits, *panel_splits, self._channel_split()])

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
            turns = panels.part(part).size <= _SMALL_WEIGHT_BYTES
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
        groups, _, filters = self._panel_extents(self.panels.channels)
        spread = math.prod(min(dim[:2]) for dim in self.view.dims)
        pixels, least = self.panels.channels * spread, _DYNAMIC_WINDOWS
        if not self.panels.stay_cached:  # each tile fetches them all again
            least = max(least, 4 * least // spread)
        most = min(_SUMS_BYTES // filters, _PIXEL_BYTES // (2 * pixels)) // (groups * self.itemsize)
        make = functools.partial(self._dynamic_tile, groups, filters)
        return DynamicPass(make, max(most, least), shrinks, self.multiplier.skips)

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
