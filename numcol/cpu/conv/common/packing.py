"""Packs weights into *panels*, each of which the microkernel reads from start to end.

A panel is (taps, channels, filters, groups), of as many filters and groups as the microkernel takes at once,
filled up with zeros. A flag before the panels tells whether any weight is infinite or NaN: only with finite
weights is skipping the padding the same as multiplying its zeros.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu import general
from numcol.cpu.conv.common import elementwise, schedule, vectors
from numcol.cpu.conv.common.configs import Config
from numcol.cpu.conv.common.geometry import GROUP, PassView
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Split, Strided, TileGrid
from numcol.cpu.primitives.loops import fold
from numcol.cpu.runtime import threads
from numcol.internals.numpy import address_of
from numcol.jit import host
from numcol.jit.arithmetic import INT32, working
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import PACKED, WEIGHT, WORKSPACE, Addresses, Packing

_FLAG = WORKSPACE  # while packing, this buffer is the flag: unlike PACKED, it does not move with the tile
_FLAG_BYTES = host.LINE
_CACHED_BYTES = 192 << 10  # so few weights stay in the cache from tile to tile
# AMD's last-level cache delivers fewer as fast as they are used.
_PREFETCHED_BYTES = host.CACHE_BYTES // 4 if host.IS_AMD else _CACHED_BYTES
_TILE_BYTES = 32 << 10  # packed by one tile, within the first-level cache
_LEAST_CHANNELS = 16  # of a tile, so that it reads whole lines
_READ_BYTES = 256  # of the weight in one piece, where its filters are neighbours
COST = 4  # packing a byte takes as long as copying so many


class Panels(NamedTuple):
    config: Config
    groups: int
    filters: int
    channels: int  # or bundles of them: see `dot_products`
    taps: int
    gap: int = 0  # unused channels after each tap, which spread the taps over the cache's sets

    @property
    def channel_step(self) -> int:
        return self.config.groups * self.config.filters * self.config.shape.dtype.itemsize

    @property
    def tap_step(self) -> int:
        return (self.channels + self.gap) * self.channel_step

    @property
    def panel_bytes(self) -> int:
        return self.taps * self.tap_step

    @property
    def steps(self) -> tuple[int, int]:
        """Bytes per group and per filter, valid for indices that start a panel."""
        filter_step = self.panel_bytes // self.config.filters
        return round_up(self.filters, self.config.filters) * filter_step // self.config.groups, filter_step

    @property
    def size(self) -> int:
        return round_up(self.groups, self.config.groups) * self.steps[GROUP]

    @property
    def stay_cached(self) -> bool:
        return self.size <= _CACHED_BYTES

    @property
    def first(self) -> Strided:
        return Strided(PACKED, _FLAG_BYTES, (*self.steps, self.channel_step))

    def part(self, box: Box) -> "Panels":
        """The panels of a box of groups, filters and channels alone."""
        return Panels(self.config, len(box[0]), len(box[1]), len(box[2]), self.taps, self.gap)

    def within(self, size: int) -> tuple[int, int]:
        """The groups and filters whose panels take about `size` bytes, or else one panel's."""
        count, config = max(1, size // self.panel_bytes), self.config
        groups = max(1, count // ceil_div(self.filters, config.filters)) * config.groups
        return groups, schedule.even_extent(self.filters, count * config.filters, config.filters)

    def prefetch(self, commands: Commands, box: Box) -> None:
        if self.size > _PREFETCHED_BYTES:
            own = self.part(box)
            first = self.first.within(box).with_steps(self.tap_step, 1)
            commands.prefetch(first, [own.size // own.tap_step, own.tap_step])

    def splits(self, view: PassView, groups: int, filters: int) -> list[Split]:
        arrays = *view.outputs, self.first, view.weight, view.image.with_steps(view.image.steps[GROUP], 0)
        return schedule.split_axes((self.groups, self.filters), (groups, filters), arrays)


@microkernel
def finite_checker(builder: Any, record: Value, cursors: Value, dtype: np.dtype) -> None:
    (flag, start), (size,) = words_at(builder, cursors, 2), words_at(builder, record, 1)

    def check(first: Value, count: int) -> Value:
        def look(at: Value, found: Value) -> list[Value]:
            """A finite number less itself has no bits. Those of a NaN stay a NaN's."""
            bits = emit_load(builder, builder.add(start, at), vectors.bits_type(dtype, count))
            numbers = vectors.decode(builder, bits, dtype, working(dtype))
            return [builder.or_(found, builder.bitcast(builder.fsub(numbers, numbers), found.type))]

        stop, none = (
            builder.and_(size, I64(-count * dtype.itemsize)),
            vectors.bits_type(working(dtype), count),
        )
        (found,) = fold(builder, first, stop, count * dtype.itemsize, [none(None)], look)
        numbers = builder.bitcast(found, vectors.number_type(working(dtype), count))
        odd = builder.bitcast(builder.fcmp_unordered("uno", numbers, numbers), ir.IntType(count))
        with builder.if_then(builder.icmp_unsigned("!=", odd, odd.type(0))):
            emit_store(builder, flag, I64(1))
        return stop

    check(check(I64(0), vectors.lanes_of(dtype)), 1)


def _flag(addresses: Addresses) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(addresses[PACKED])


def by_algorithm(plan: ConvPlan) -> Run:
    """The general path, which reads the weights unpacked."""
    return general.program(algorithm.conv(plan)).run


def on_demand(plan: ConvPlan, runner: Callable[[], Run]) -> Run:
    """Plans at the first run. It is too late by then to try another path, so the general kernel stands in."""

    @functools.cache
    def planned() -> Run:
        try:
            return runner()
        except Unsuitable:
            return by_algorithm(plan)

    return lambda addresses, stream: planned()(addresses, stream)


def unless_finite(run: Run, exact: Run) -> Run:
    """Calls `exact` in place of `run` if a packed weight is not finite."""
    flag_at = ctypes.c_int64.from_address
    return lambda addresses, stream: (exact if flag_at(addresses[PACKED]).value else run)(addresses, stream)


def with_own_flag(run: Run, exact: Run) -> Run:
    """As `unless_finite`, for tiles that pack their own weights. The flag is known only afterwards, so a call
    guesses it from the previous call, and runs again if it was wrong."""
    was_non_finite = False

    def finds_any(run: Run, addresses: Addresses, stream: int) -> bool:
        flag = ctypes.c_int64()
        run([*addresses[:_FLAG], ctypes.addressof(flag), *addresses[_FLAG + 1 :]], stream)
        return bool(flag.value)

    def checked(addresses: Addresses, stream: int) -> None:
        nonlocal was_non_finite
        if was_non_finite and finds_any(exact, addresses, stream):
            return
        if was_non_finite := finds_any(run, addresses, stream):
            finds_any(exact, addresses, stream)

    return checked


def after_packing(run: Run, packer: Packing) -> Run:
    """Packs the weights, and then runs."""

    def both(addresses: Addresses, stream: int) -> None:
        block = np.empty(packer.size + host.LINE, np.uint8)
        addresses = [*addresses[:PACKED], round_up(address_of(block), host.LINE), *addresses[PACKED + 1 :]]
        packer.run(addresses, stream)
        run(addresses, stream)

    return both


def _blocks(total: int, size: int) -> list[tuple[int, int, int]]:
    """(first, how many, their size), for the whole blocks and for the rest."""
    return [(0, total // size, size), (total // size, 1, total % size)]


def fill(
    commands: Commands,
    how: elementwise.Conversion,
    panels: Panels,
    shape: Sequence[int],
    target: Strided,
    source: Strided,
) -> None:
    """Writes part of the panels, from an array of (groups, filters, *taps, channels)."""
    (groups, filters, *terms), (group_step, filter_step, *inner) = shape, source.steps
    wide, tall, size = panels.config.groups, panels.config.filters, how.target.itemsize
    tap_steps = contiguous_strides(terms[:-1], panels.tap_step)
    target_steps = panels.steps[GROUP] * wide, size, panels.panel_bytes, wide * size
    target = target.with_steps(*target_steps, *tap_steps, panels.channel_step)
    source = source.with_steps(group_step * wide, group_step, filter_step * tall, filter_step, *inner)
    if groups % wide or filters % tall:
        whole = [ceil_div(groups, wide), wide, ceil_div(filters, tall), tall, *terms]
        elementwise.clear(commands, how, whole, target)
    for (group, *across), (first, *along) in itertools.product(_blocks(groups, wide), _blocks(filters, tall)):
        corner = group, 0, first
        elementwise.convert(commands, how, [*across, *along, *terms], target.at(corner), source.at(corner))


def gather(commands: Commands, panels: Panels, box: Box) -> Strided:
    """Copies the packed weights of a box of groups, filters and channels to panels of their own."""
    config, own = panels.config, panels.part(box)
    dtype, target = config.shape.dtype, commands.allocate(own.size, own.first.steps)
    shape = ceil_div(own.groups, config.groups), ceil_div(own.filters, config.filters), own.taps
    arrays = (
        array.with_steps(each.steps[GROUP] * config.groups, each.panel_bytes, each.tap_step, dtype.itemsize)
        for array, each in ((target, own), (panels.first.within(box), panels))
    )
    elementwise.convert(
        commands, elementwise.Conversion(dtype, dtype), [*shape, own.tap_step // dtype.itemsize], *arrays
    )
    return target


def filters_to_read(plan: ConvPlan, panels: Panels) -> int:
    """How many to pack together, so that the weight is read in long pieces."""
    step = abs(plan.weight.strides[1])
    most = _READ_BYTES // step if step else 0
    return schedule.even_extent(panels.filters, most, panels.config.filters)


def packing(plan: ConvPlan, panels: Panels, write: Callable[[Commands, Box], None], *key: object) -> Packing:
    """`write` packs a box of groups, filters and channels: whole panels end to end, or part of one."""
    groups, filters = panels.within(_TILE_BYTES)
    filters = max(filters, filters_to_read(plan, panels))
    tiles = ceil_div(panels.groups, groups) * ceil_div(panels.filters, filters)
    parts = min(ceil_div(threads.available(), tiles), ceil_div(panels.panel_bytes, _TILE_BYTES))
    extents = groups, filters, round_up(ceil_div(panels.channels, parts), _LEAST_CHANNELS)
    steps = *plan.weight.strides[:2], plan.weight.strides[2] * panels.config.depth
    whole = *panels[1:3], plan.weight.shape[2] // panels.config.depth
    moves = ({WEIGHT: step, PACKED: own} for step, own in zip(steps, panels.first.steps, strict=True))
    splits = [*map(schedule.split_axis, panels[1:4], extents, moves, map(range, whole))]
    fill_all = TileGrid(plan, splits, write).runner(COST * panels.size)

    def run(addresses: Addresses, stream: int) -> None:
        _flag(addresses).value = 0
        fill_all([*addresses[:_FLAG], addresses[PACKED], *addresses[_FLAG + 1 :]], stream)

    source = plan.weight._replace(alignment=1), panels.config.conversion(plan, "weight")
    return Packing((panels, source, *key), _FLAG_BYTES + panels.size, run)


def pack(
    commands: Commands, plan: ConvPlan, panels: Panels, box: Box, target: Strided, checks: bool = True
) -> None:
    """Packs a box of the weight's groups, filters and channels. If it `checks`, it also sets the flag."""
    config, (_, _, channels, *taps), steps = panels.config, plan.weight.shape, plan.weight.strides
    how, own, depth = config.conversion(plan, "weight"), panels.part(box), config.depth
    source = Strided(WEIGHT, 0, steps).at([box[0].start, box[1].start, box[2].start * depth])
    source = source.with_steps(*steps[:2], *steps[3:], steps[2])
    *outer, bundles = shape = own.groups, own.filters, *taps, own.channels
    if depth > 1:
        dense = commands.array(shape, reversed(range(len(shape))), config.shape.dtype.itemsize)
        narrow = dense.with_steps(*dense.steps[:-1], how.target.itemsize)
        count = min(bundles * depth, channels - box[2].start * depth)
        if count < bundles * depth:
            elementwise.clear(commands, how, [*outer, bundles * depth], narrow)
        elementwise.convert(commands, how, [*outer, count], narrow, source)
        source = dense
    fill(commands, elementwise.Conversion(INT32, INT32) if depth > 1 else how, panels, shape, target, source)
    if checks and not dtypes.is_integer(how.target):
        pieces = 1 if own.channels == panels.channels else own.size // own.tap_step
        checker, loop = finite_checker(dtypes.real_part(how.target)), LoopDim(pieces, (0, panels.tap_step))
        commands.call(checker, [Strided(_FLAG, 0), target], [own.size // pieces], [loop])


def plain(plan: ConvPlan, config: Config) -> tuple[Panels, Packing]:
    groups, filters, channels, *taps = plan.weight.shape
    panels = Panels(config, groups, filters, config.terms(channels), math.prod(taps))
    return panels, packing(
        plan, panels, lambda commands, box: pack(commands, plan, panels, box, panels.first.within(box))
    )
