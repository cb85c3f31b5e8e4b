"""Direct convolution. A tile is a box of groups, filters and windows: it is staged, multiplied and finished.

Channels-last arrays are read and written in place. A long sum goes in *chunks* of channels, whose weights fit
the cache. Where no staged pixels are to be shared, each chunk is a tile of its own, so that the next one's
weights are fetched meanwhile; one thread takes them in order.
"""

import math
from collections.abc import Sequence

import numpy as np

from numcol import dtypes, host
from numcol.conv_plan import IMAGE, PACKED, WEIGHT, Addresses, ConvPlan, Program
from numcol.cpu import threads
from numcol.cpu.conv import (
    ending,
    finishing,
    geometry,
    microkernel,
    packing,
    products,
    schemes,
    scripts,
    sharing,
    staging,
)
from numcol.cpu.conv.ending import PLAIN
from numcol.cpu.conv.geometry import CHANNEL, GROUP, Geometry
from numcol.cpu.conv.interpreter import SCRATCH
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.products import Factors, Multiplier
from numcol.cpu.conv.schemes import ALONG_FILTERS, ALONG_GROUPS, ALONG_PIXELS, MATRICES
from numcol.cpu.conv.scripts import Box, Cut, Job, Run, Script, Strided, cut, even_extent
from numcol.cpu.conv.staging import Reading
from numcol.indexmath import ceil_div
from numcol.tiling import Unsuitable

# A tile's sums, its pixels and the weights in use share a second-level cache of 512 KiB or more.
_SUMS_BYTES, _PIXEL_BYTES, _CHUNK_BYTES = 64 << 10, 256 << 10, 160 << 10
_SMALL_WEIGHT_BYTES = 160 << 10  # panels up to this size take turns on each band, whose pixels stay in L1
_CHUNK_UNIT = 16  # channels: whole lines of the pixels, and whole turns of the microkernel
_MOST_CHUNKS = 64  # their sums are added up plainly
_FEW_OUTPUTS, _MANY_TERMS = (
    8,
    1 << 16,
)  # the general kernel makes so few sums while their terms would be listed
_GROUP_RUN_BYTES = 4 << 10  # where groups interleave, a tile takes so much of each pixel
_LEAST_WINDOWS = 40  # with fewer, fetching the weights outweighs using them
_FEW_WINDOWS = 256  # for so few, a round trip of the packed weights through memory shows in the time
_TILE_CYCLES, _BYTES_PER_CYCLE = 400, 32  # to start a tile, and to fetch what it reads
_PIECE_CYCLES = 128  # for each window: threads that share its groups take neighbouring lines from each other
_RESIDENT_BYTES = 512 << 10  # so many weights stay in a core's cache, whatever the order of the tiles
_STREAMED_BYTES = host.CACHE_BYTES // 2  # a call that moves more would lose its result from the cache anyway


class _Planner:
    """Of passes that are phases of each other. If it `packs`, each tile packs its own weights."""

    def __init__(self, plan: ConvPlan, phases: Sequence[Geometry], panels: Panels, packs: bool) -> None:
        self.plan, self.phases, self.panels, self.packs = plan, phases, panels, packs
        self.view = view = phases[0]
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
        self.multiplier = Multiplier(view, scheme, self.chunk)
        self.reads_in_place = self._can_read_in_place()
        self.channels = cached if self.reads_in_place or packs else panels.channels  # of a tile
        self.room = scripts.bytes_in(plan.image, *[plan.weight] * packs)  # or panels take the weights' share
        outputs = math.prod((len(phases), panels.groups, panels.filters, *view.windows))
        self.work = scripts.work_of(outputs * view.taps * panels.channels, outputs, scheme.shape.dtype)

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

    def _extents(self) -> list[int]:
        """A tile's groups, filters and windows."""
        view, panels, scheme = self.view, self.panels, self.scheme
        most_groups, filters = panels._replace(channels=self.channels).within(_SMALL_WEIGHT_BYTES)
        groups, group_step = scheme.groups, abs(view.image.steps[GROUP])
        if 0 < group_step < abs(view.image.steps[-1]):
            most = min(most_groups, ceil_div(_GROUP_RUN_BYTES, group_step))
            groups = even_extent(panels.groups, most, groups)
        most_sums = _SUMS_BYTES * (1 + (scheme.kernel == MATRICES)) // self.itemsize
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
        return sharing.evenly(sizes, [groups, filters, *windows], units, self._cycles, len(self.phases))[0]

    def _cycles(self, groups: np.ndarray, filters: np.ndarray, *windows: np.ndarray) -> np.ndarray:
        """Of a tile, roughly."""
        view, scheme = self.view, self.scheme
        weights, outputs = filters * view.taps, np.maximum(math.prod(windows), scheme.windows)
        reaches = (
            (count - 1) * min(course.stride, course.kernel) + course.kernel
            for count, course in zip(windows, view.courses, strict=True)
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

    def runner(self) -> Run:
        """Of a tile's pixels and its weights, the larger should stay in the cache for the next tile."""
        view, panels = self.view, self.panels
        groups, filters, *windows = self._extents()
        pixel_cuts, panel_cuts = view.pixel_cuts(windows), panels.cuts(view, groups, filters)
        heavy_weights = filters * panels.taps > math.prod(view.pixels_read(windows))
        heavy_weights &= panels.size > _RESIDENT_BYTES  # or threads had better not share a window's filters
        weights_stay = self.packs or (self.reads_in_place and heavy_weights and filters < panels.filters)
        weights_stay &= len(self.phases) == 1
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
        if len(self.phases) > 1:
            job.repeat(filter_tiles * chunks, [*map(self._shifts, self.phases)])
        tiles = np.arange(len(job))
        if weights_stay or chunks > 1:
            return job.runner(self.work, tiles // chunks, tiles // chunks, room=self.room)
        return job.runner(self.work, tiles // (filter_tiles * len(self.phases)), room=self.room)

    def _shifts(self, phase: Geometry) -> dict[int, int]:
        pairs = zip(phase.outputs, self.view.outputs, strict=True)
        shifts = {own.buffer: own.offset - first.offset for own, first in pairs}
        return shifts | {PACKED: (phase.first_tap - self.view.first_tap) * self.panels.tap_step}

    def _read(self, script: Script, box: Box, channels: range) -> Reading:
        scheme, (groups, _, *windows) = self.scheme, box
        stop = min(channels.stop * scheme.depth, self.plan.weight.shape[2])
        read = [groups, range(channels.start * scheme.depth, stop), *windows]
        if self.reads_in_place:
            reading = staging.in_place(script, self.view, read)
        else:
            lanes = {ALONG_GROUPS: scheme.lanes, ALONG_FILTERS: scheme.channels, ALONG_PIXELS: scheme.windows}
            reading = staging.stage(
                script, self.view, self.how, read, scheme.along, lanes=lanes[scheme.along],
                zeros=not self.multiplier.skips, adjacent=scheme.joins_rows,
            )  # fmt: skip
        group_step, channel_step, *steps = reading.first.steps
        return reading._replace(
            first=reading.first._replace(steps=(group_step, channel_step * scheme.depth, *steps))
        )

    def _factors(self, script: Script, reading: Reading, box: Box) -> Factors:
        """`box` has the groups, the filters and a chunk."""
        if not self.packs:
            return Factors(reading, self.panels, self.panels.first.within(box), len(box[2]))
        own = self.panels.part(box)
        weights = own.first._replace(buffer=SCRATCH, offset=script.allocate(own.size))
        packing.pack(script, self.plan, own, box, weights)
        return Factors(reading, own, weights, own.channels)

    def _write(self, script: Script, box: Box, channels: range) -> None:
        scheme, total = self.scheme, self.panels.channels
        finish, end = self.plan.finish, PLAIN
        outputs: Sequence[Strided] = [output.within(box) for output in self.view.outputs]
        sums = outputs[0]
        if in_place := scheme.can_write(self.plan, sums):
            axes = [scheme.along, *[CHANNEL] * (scheme.shape.vectors > 1)]
            end, finish, outputs = ending.split(finish, outputs, axes)
            end = end._replace(streams=self._streams() and finishing.changes_nothing(finish))
        # Tiles that share pixels, or sums, must find them in one place: so those come first.
        shared = self._read(script, box, channels) if self.channels == total else None
        script.end_opening()
        if not (in_place or scheme.joins_rows):
            sums = scheme.scratch_sums(script, box)
        reading = shared or self._read(script, box, channels)
        if not end.streams and channels.start == 0:
            script.touches(outputs[0], [*map(len, box)])
        for at in range(0, len(channels), self.chunk):
            chunk = channels[at : at + self.chunk]
            factors = self._factors(
                script, reading._replace(first=reading.first.at([0, at])), [*box[:2], chunk]
            )
            if scheme.along == ALONG_PIXELS:
                sums = self.multiplier.by_filters(script, factors, box)
            elif scheme.kernel == MATRICES:
                sums = self.multiplier.by_matrices(script, factors, box)
            else:
                last = end if chunk.stop == total else PLAIN
                self.multiplier.by_windows(script, factors, box, sums, last, adds=chunk.start > 0)
        if channels.stop == total:
            finishing.finish_tile(script, finish, [*map(len, box)], sums, outputs)


def _without_taps(plan: ConvPlan, view: Geometry) -> Run:
    shape = *plan.result.shape[1:3], *view.windows
    zeros = scripts.zeros(len(shape))
    return finishing.of_sums(plan, shape, view.outputs, lambda script, box: zeros)


def _in_turn(runners: Sequence[Run]) -> Run:
    def run(addresses: Addresses, stream: int) -> None:
        for runner in runners:
            runner(addresses, stream)

    return runners[0] if len(runners) == 1 else run


def conv(plan: ConvPlan) -> Program:
    if not (plan.image.size and plan.weight.size):
        raise Unsuitable
    if plan.result.size <= _FEW_OUTPUTS and plan.weight.size >= _MANY_TERMS * plan.result.size:
        raise Unsuitable
    panels, packer = packing.plain(plan, schemes.choose(plan))
    groups = geometry.phases(plan)
    # Only finite weights make a zero in the padding the same as no tap.
    careful = any(
        view.has_zeros and products.skips_padding(view, panels.scheme) == plan.real_zeros
        for view, *_ in groups
    )
    runners = []
    for phases in groups:
        if phases[0].taps:
            runners.append(_Planner(plan, phases, panels, packs=False).runner())
        else:
            runners += [_without_taps(plan, view) for view in phases]
    run = _in_turn(runners)
    program = Program(packing.unless_finite(run, plan) if careful else run, 0, packer)
    view = groups[0][0]
    few = math.prod(view.windows) <= _FEW_WINDOWS and not panels.stay_cached
    if len(plan.passes) > 1 or not (few and view.taps and panels.scheme.along == ALONG_FILTERS):
        return program

    def alone() -> Run:
        return packing.with_own_flag(_Planner(plan, [view], panels, packs=True).runner(), plan, careful)

    return program._replace(unpacked=packing.on_demand(plan, alone))
