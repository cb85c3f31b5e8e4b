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
from numcol.cpu.conv import (
    ending,
    finishing,
    microkernel,
    packing,
    schemes,
    scripts,
    sharing,
    staging,
    stencils,
)
from numcol.cpu.conv.ending import PLAIN, Ending
from numcol.cpu.conv.geometry import CHANNEL, FIRST_PIXEL, GROUP, Phases
from numcol.cpu.conv.interpreter import SCRATCH
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.products import Factors, Multiplier
from numcol.cpu.conv.schemes import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS, MATRICES
from numcol.cpu.conv.scripts import Box, Cut, Job, Run, Script, Strided, cut, even_extent
from numcol.cpu.conv.staging import Copy, Reading
from numcol.cpu.conv.stencils import Stencil, Stock
from numcol.cpu.runtime import threads
from numcol.jit import host
from numcol.jit.arithmetic import Finish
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
_STENCIL_WINDOWS = 100  # at least


def work_of(phases: Phases, panels: Panels) -> int:
    outputs = math.prod((len(phases.passes), panels.groups, panels.filters, *phases.view.windows))
    return scripts.work_of(outputs * phases.view.taps * panels.channels, outputs, panels.scheme.shape.dtype)


class Planner:
    """Of passes that are phases of each other. If it `packs`, each tile packs its own weights."""

    def __init__(
        self, plan: ConvPlan, phases: Phases, panels: Panels, packs: bool = False, skips: bool = True
    ) -> None:
        self.plan, self.phases, self.panels, self.packs = plan, phases, panels, packs
        self.view, self.copies = view, _ = phases.view, len(phases.passes)
        self.scheme = scheme = panels.scheme
        self.how, self.itemsize = scheme.conversion(plan, "image"), scheme.shape.dtype.itemsize
        cached = self.chunk = panels.channels
        if not scheme.joins_rows and panels.channels > _CHUNK_UNIT:
            least = scripts.round_up(ceil_div(panels.channels, _MOST_CHUNKS), _CHUNK_UNIT)
            most = max(_CHUNK_BYTES // (view.taps * panels.channel_step), least)
            cached = self.chunk = min(even_extent(panels.channels, most, _CHUNK_UNIT), panels.channels)
            most = microkernel.PLAIN_TERMS // view.taps
            if least <= most < cached and not dtypes.is_integer(scheme.shape.dtype):
                self.chunk = even_extent(cached, most, _CHUNK_UNIT)
                cached = min(scripts.round_up(cached, self.chunk), panels.channels)
        self.multiplier = Multiplier(view, panels, self.chunk, skips)
        self.reads_in_place = self._can_read_in_place()
        self.channels = cached if self.reads_in_place or packs else panels.channels  # of a tile
        self.room = scripts.bytes_in(plan.image, *[plan.weight] * packs)  # or panels take the weights' share
        self.work = work_of(phases, panels)

    def _can_read_in_place(self) -> bool:
        view, scheme, (groups, _, channels) = self.view, self.scheme, self.plan.weight.shape[:3]
        return (
            not scheme.joins_rows
            and self.how.only_copies
            and (self.multiplier.skips or not view.is_padded)
            and (
                view.image.steps[scheme.along] == self.how.target.itemsize
                or (scheme.along == ALONG_FILTERS and channels == 1)
            )
            and groups % scheme.groups == channels % scheme.depth == 0
        )

    def _streams(self) -> bool:
        """Whether to write past the cache. It pays where sums are too short to hide fetching their lines."""
        scheme, (result, *_), plan = self.scheme, self.view.outputs, self.plan
        run = scheme.shape.row_bytes if scheme.along == ALONG_FILTERS else host.VECTOR_BYTES
        others = (step for axis, step in enumerate(result.steps) if axis != scheme.along)
        return (
            scripts.bytes_in(plan.image, plan.result) > _STREAMED_BYTES
            and math.gcd(run, *others) % host.LINE == 0
            and self.chunk == self.panels.channels
            and self.view.taps * self.chunk <= scheme.lanes**2 // 2
        )

    def _panel_extents(self, channels: int) -> tuple[int, int, int]:
        """A tile's groups at least and at most, and its filters."""
        view, panels, scheme = self.view, self.panels, self.scheme
        most_groups, filters = panels._replace(channels=channels).within(_SMALL_WEIGHT_BYTES)
        groups, group_step = scheme.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(most_groups, ceil_div(_GROUP_RUN_BYTES, group_step))
            groups = even_extent(panels.groups, most, groups)
        return groups, most_groups, filters

    def _extents(self) -> list[int]:
        """A tile's groups, filters and windows."""
        view, panels, scheme = self.view, self.panels, self.scheme
        groups, most_groups, filters = self._panel_extents(self.channels)
        most_sums = _SUMS_BYTES * (1 + (scheme.kernel == MATRICES)) // self.itemsize
        most_sums = min(most_sums, _TILE_PRODUCTS // (view.taps * panels.channels))
        # Where the next tile has other pixels, they arrive while this one's are still in use.
        turnover = filters >= panels.filters or self.channels < panels.channels
        most_pixels = _PIXEL_BYTES // (self.itemsize * self.channels * (1 + turnover))
        if not self.reads_in_place:
            most_pixels = min(most_pixels, scripts.own_room(self.room) // (2 * self.itemsize * self.channels))
        least = max(_LEAST_WINDOWS, 2 * scheme.windows)
        if self.packs:
            windows = view.windows
        else:
            windows = view.tile_extents(most_sums // (groups * filters), most_pixels // groups, least)
        room = min(
            most_sums // (math.prod(windows) * filters), most_pixels // math.prod(view.pixels_read(windows))
        )
        groups = even_extent(panels.groups, max(groups, min(room, most_groups)), scheme.groups)
        if not threads.is_worth_sharing(self.work):
            return [groups, filters, *windows]
        units = scheme.groups, scheme.filters, *[1] * len(windows)
        sizes = panels.groups, panels.filters, *view.windows
        return sharing.evenly(sizes, [groups, filters, *windows], units, self._cycles, self.copies)[0]

    def _cycles(self, groups: np.ndarray, filters: np.ndarray, *windows: np.ndarray) -> np.ndarray:
        """Of a tile, roughly."""
        view, scheme = self.view, self.scheme
        weights, outputs = filters * view.taps, np.maximum(math.prod(windows), scheme.windows)
        reaches = (
            (count - 1) * min(dim.stride, dim.kernel) + dim.kernel
            for count, dim in zip(windows, view.dims, strict=True)
        )
        product = schemes.product_cycles(scheme, scheme.groups, scheme.filters)
        moved = (weights * (packing.COST if self.packs else 1) + math.prod(reaches)) * self.itemsize
        each = weights * outputs * product + moved / _BYTES_PER_CYCLE
        pieces = outputs * _PIECE_CYCLES * (scheme.along == ALONG_GROUPS)
        return np.asarray(_TILE_CYCLES + pieces + groups * self.panels.channels * each)

    def _channel_cut(self) -> Cut:
        panels, depth = self.panels, self.scheme.depth
        steps = {IMAGE: self.view.image.steps[CHANNEL] * depth, WEIGHT: self.plan.weight.strides[2] * depth}
        middle = range(1, panels.channels - 1)  # the first chunk starts the sums, and the last ends them
        return cut(panels.channels, self.channels, steps | {PACKED: panels.channel_step}, middle)

    @functools.cached_property
    def _cuts(self) -> tuple[list[int], list[Cut], list[Cut]]:
        groups, filters, *windows = extents = self._extents()
        return extents, self.view.pixel_cuts(windows), self.panels.cuts(self.view, groups, filters)

    def count_kinds(self) -> int:
        _, pixel_cuts, panel_cuts = self._cuts
        return scripts.count_kinds([*pixel_cuts, *panel_cuts, self._channel_cut()])

    def runner(self) -> Run:
        """Of a tile's pixels and its weights, the larger should stay in the cache for the next tile."""
        view, panels = self.view, self.panels
        (_, filters, *windows), pixel_cuts, panel_cuts = self._cuts
        heavy_weights = filters * panels.taps > math.prod(view.pixels_read(windows))
        heavy_weights &= panels.size > _RESIDENT_BYTES  # or threads had better not share a window's filters
        weights_stay = self.packs or (self.reads_in_place and heavy_weights and filters < panels.filters)
        weights_stay &= self.copies == 1
        fetches_weights = view.taps == panels.taps and not self.packs
        fetches_weights &= self.channels < panels.channels or not weights_stay

        def write(script: Script, tile: Box) -> None:
            *box, channels = tile
            self._write(script, box if weights_stay else [*box[-2:], *box[:-2]], channels)
            if fetches_weights:
                panels.note_use(script, [*(box[:2] if weights_stay else box[-2:]), channels])

        cuts = [*panel_cuts, *pixel_cuts] if weights_stay else [*pixel_cuts, *panel_cuts]
        job = Job(self.plan, [*cuts, self._channel_cut()], write)
        chunks, filter_tiles = ceil_div(panels.channels, self.channels), ceil_div(panels.filters, filters)
        if self.copies > 1:
            job.repeat(filter_tiles * chunks, self.phases.shifts(self.plan, panels.tap_step))
        tiles = np.arange(len(job))
        if weights_stay or chunks > 1:
            return job.runner(self.work, tiles // chunks, tiles // chunks, room=self.room)
        return job.runner(self.work, tiles // (filter_tiles * self.copies), room=self.room)

    def _allocate(self, script: Script, box: Box) -> Copy:
        scheme = self.scheme
        lanes = {ALONG_GROUPS: scheme.lanes, ALONG_FILTERS: scheme.channels, ALONG_PIXELS: scheme.windows}
        return staging.allocate(
            script, self.view, self.how, box, scheme.along, lanes[scheme.along], scheme.joins_rows
        )

    def _read(self, script: Script, box: Box, channels: range) -> Reading:
        scheme, (groups, _, *windows) = self.scheme, box
        stop = min(channels.stop * scheme.depth, self.plan.weight.shape[2])
        read = [groups, range(channels.start * scheme.depth, stop), *windows]
        if self.reads_in_place:
            return staging.in_place(script, self.view, read)
        copy = self._allocate(script, read)
        staging.fill(script, self.view, self.how, read, copy, zeros=not self.multiplier.skips)
        return copy.reading

    def _factors(self, script: Script, reading: Reading, box: Box) -> Factors:
        """`box` has the groups, the filters and a chunk."""
        if not self.packs:
            return Factors(reading, self.panels, self.panels.first.within(box), len(box[2]))
        own = self.panels.part(box)
        weights = own.first._replace(buffer=SCRATCH, offset=script.allocate(own.size))
        packing.pack(script, self.plan, own, box, weights)
        return Factors(reading, own, weights, own.channels)

    def _multiply(
        self, script: Script, reading: Reading, box: Box, channels: range, sums: Strided, end: Ending
    ) -> Strided:
        """Tells where the sums are: a kernel that joins rows has its own place for them."""
        scheme, (group_step, channel_step, *steps) = self.scheme, reading.first.steps
        pixels = reading.first._replace(steps=(group_step, channel_step * scheme.depth, *steps))
        for at in range(0, len(channels), self.chunk):
            chunk = channels[at : at + self.chunk]
            factors = self._factors(script, reading._replace(first=pixels.at([0, at])), [*box[:2], chunk])
            if scheme.along == ALONG_PIXELS:
                sums = self.multiplier.by_filters(script, factors, box)
            elif scheme.kernel == MATRICES:
                sums = self.multiplier.by_matrices(script, factors, box)
            else:
                last = end if chunk.stop == self.panels.channels else PLAIN
                self.multiplier.by_windows(script, factors, box, sums, last, adds=chunk.start > 0)
        return sums

    def _split(self, outputs: Sequence[Strided]) -> tuple[Ending, Finish, Sequence[Strided]]:
        axes = [self.scheme.along, *[CHANNEL] * (self.scheme.shape.vectors > 1)]
        return ending.split(self.plan.finish, outputs, axes)

    def _write(self, script: Script, box: Box, channels: range) -> None:
        scheme, total = self.scheme, self.panels.channels
        finish, end = self.plan.finish, PLAIN
        outputs: Sequence[Strided] = [output.within(box) for output in self.view.outputs]
        sums = outputs[0]
        if in_place := scheme.can_write(self.plan, sums):
            end, finish, outputs = self._split(outputs)
            end = end._replace(streams=self._streams() and finishing.changes_nothing(finish))
        # Tiles that share pixels, or sums, must find them in one place: so those come first.
        shared = self._read(script, box, channels) if self.channels == total else None
        script.end_opening()
        if not (in_place or scheme.joins_rows):
            sums = scheme.scratch_sums(script, box)
        reading = shared or self._read(script, box, channels)
        if not end.streams and channels.start == 0:
            script.touches(outputs[0], [*map(len, box)])
        sums = self._multiply(script, reading, box, channels, sums, end)
        if channels.stop == total:
            finishing.finish_tile(script, finish, [*map(len, box)], sums, outputs)

    def stock(self) -> Stock:
        self.multiplier.fits_later = shrinks = not self.scheme.joins_rows
        if shrinks and self.multiplier.shape.carries:  # `fitting` lists no blocks
            raise Unsuitable
        groups, _, filters = self._panel_extents(self.panels.channels)
        spread = math.prod(min(dim[:2]) for dim in self.view.dims)
        pixels, least = self.panels.channels * spread, _STENCIL_WINDOWS
        if not self.panels.stay_cached:  # each tile fetches them all again
            least = max(least, 4 * least // spread)
        most = min(_SUMS_BYTES // filters, _PIXEL_BYTES // (2 * pixels)) // (groups * self.itemsize)
        return Stock(
            lambda windows: self._stencil([groups, filters, *windows]),
            max(most, least), shrinks, self.multiplier.skips,
        )  # fmt: skip

    def _stencil(self, sizes: Sequence[int]) -> Stencil:
        plan, scheme, view, channels = self.plan, self.scheme, self.view, range(self.panels.channels)
        reads = self.reads_in_place and stencils.lasting_steps(view.image)
        writes = stencils.lasting_steps(view.outputs[0]) and scheme.can_write(plan, view.outputs[0])
        writes = writes and finishing.changes_nothing(self._split(view.outputs)[1])

        def write(script: Script, box: Box) -> None:
            read = [box[GROUP], range(plan.weight.shape[2]), *box[FIRST_PIXEL:]]
            if reads:
                first = view.image.at([box[GROUP].start])
                reading = staging.in_place(script, view, read)._replace(first=first)
            else:
                reading = (copy := self._allocate(script, read)).reading
                stencils.copy_in(script, view, self.how, sizes, copy, zeros=not self.multiplier.skips)
            script.end_opening()
            sums, *biases = (
                output.within(box) for output in (view.outputs[0]._replace(offset=0), *view.outputs[1:])
            )
            finish, end, shape = plan.finish, PLAIN, [*map(len, box)]
            if not (writes or scheme.joins_rows):
                sums = scheme.scratch_sums(script, box)
            if scheme.can_write(plan, sums):
                end, finish, (_, *biases) = self._split([sums, *biases])
            result = sums = self._multiply(script, reading, box, channels, sums, end)
            if view.taps == self.panels.taps:
                self.panels.note_use(script, [*box[:FIRST_PIXEL], channels])
            if not writes:
                if finish.result != finish.accumulator:
                    result = script.array(shape, np.argsort(sums.steps).tolist(), finish.result.itemsize)
                finishing.finish_tile(script, finish, shape, sums, [result, *biases])
                stencils.copy_out(script, view, finish.result, sizes, shape, result)

        copied = [IMAGE] * (not reads) + [RESULT] * (not writes)
        return Stencil(plan, self.panels.cuts(view, *sizes[:FIRST_PIXEL]), sizes, write, copied)
