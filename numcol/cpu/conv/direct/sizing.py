"""Cuts a direct convolution into tiles, and settles which arrays they use in place.

A long sum goes in *chunks* of channels, whose weights fit the cache. Where no staged pixels are to be shared,
each chunk is a tile of its own, so that the next one's weights are prefetched meanwhile.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common import epilogue, igemm, load_balance, packing, schedule
from numcol.cpu.conv.common.configs import (
    ALONG_FILTERS,
    ALONG_GROUPS,
    ALONG_PIXELS,
    AMX,
    product_cycles,
)
from numcol.cpu.conv.common.geometry import CHANNEL, GROUP, PassView, Phases
from numcol.cpu.conv.common.schedule import Split, even_extent
from numcol.cpu.conv.direct import selection
from numcol.cpu.runtime import threads
from numcol.ops.conv.plan import ConvPlan, bytes_in
from numcol.ops.program import IMAGE, PACKED, WEIGHT

# A tile's sums, its pixels and the weights in use share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _CHUNK_BYTES = 64 << 10, 256 << 10, 160 << 10
_SMALL_WEIGHT_BYTES = 160 << 10  # panels up to this size take turns on a row block, whose pixels stay in L1
_CHUNK_UNIT = 16  # channels: whole lines of the pixels, and whole turns of the microkernel
_SHORT_RUN = 32  # terms: starting such a run takes a twentieth of its time
MOST_PHASES = 16  # of a transpose, that one tile may make
_FEW_USES = 400  # of a staged pixel: with fewer, staging takes over a fiftieth of the time
_SMALL_FACTOR = 4  # times the usual sums, in the tiles of a small call: fewer tiles split it more evenly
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
_DYNAMIC_WINDOWS = 100  # at least, to repay writing a dynamic tile's tables


def work_of(phases: Phases, panels: packing.Panels) -> int:
    outputs = math.prod((len(phases.passes), panels.groups, panels.filters, *phases.view.windows))
    products = outputs * phases.view.taps * panels.channels
    lanewise = panels.config.along == ALONG_GROUPS  # its loads leave it half of the peak
    return schedule.work_of(products * (1 + lanewise), outputs, panels.config.shape.dtype)


def _chunk_channels(plan: ConvPlan, view: PassView, panels: packing.Panels) -> tuple[int, int]:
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
        most = min(most, _STAGED_PLANES * (1 + selection.innermost(plan.image)[CHANNEL]))
    most = max(most, least)
    cached = min(even_extent(panels.channels, most, _CHUNK_UNIT), panels.channels)
    most = igemm.PLAIN_TERMS // ceil_div(taps, phases)
    if not least <= most < cached or dtypes.is_integer(panels.config.shape.dtype):
        return cached, cached
    chunk = even_extent(cached, most, _CHUNK_UNIT)
    return chunk, min(round_up(cached, chunk), panels.channels)


def take_turns(panels: packing.Panels) -> bool:
    return panels.size <= _SMALL_WEIGHT_BYTES


class Tiling:
    """The tiles of some `phases`. If it `packs`, each tile packs its own weights."""

    def __init__(
        self, plan: ConvPlan, phases: Phases, panels: packing.Panels, packs: bool = False, skips: bool = True
    ) -> None:
        self.plan, self.phases, self.panels, self.packs = plan, phases, panels, packs
        self.view = view = phases.view
        self.copies = len(phases.passes)
        self.config = config = panels.config
        self.how, self.itemsize = config.conversion(plan, "image"), config.shape.dtype.itemsize
        self.outputs_per_window, self.taps = 1, view.taps
        self.chunk, cached = _chunk_channels(plan, view, panels)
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
        self.room = bytes_in(plan.image, *[plan.weight] * packs)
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
        return direct and take_turns(self.panels) and schedule.stays_cached(plan)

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

    def _dynamic_extents(self) -> tuple[int, int, int]:
        """The groups and filters of a dynamic tile, and about how many windows."""
        groups, _, filters = self._panel_extents(self.panels.channels)
        spread = math.prod(min(dim[:2]) for dim in self.view.dims)
        pixels, least = self.panels.channels * spread, _DYNAMIC_WINDOWS
        if not self.panels.stay_cached:  # each tile fetches them all again
            least = max(least, 4 * least // spread)
        most = min(_SUMS_BYTES // filters, _PIXEL_BYTES // (2 * pixels)) // (groups * self.itemsize)
        return groups, filters, max(most, least)
