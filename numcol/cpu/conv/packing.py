"""Packs weights into *panels*, each of which the microkernel reads from start to end.

A panel is (taps, channels, filters, groups), of as many filters and groups as the microkernel takes at once.
Those past the last are zeros, whose sums are dropped. A word before the panels tells whether any weight is
infinite or NaN: only finite weights make a zero in the padding the same as no tap.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol import dtypes, host
from numcol.conv_plan import IMAGE, PACKED, WEIGHT, WORKSPACE, Addresses, ConvPlan, Packing, Program
from numcol.cpu import threads
from numcol.cpu.compiler import Compiled
from numcol.cpu.conv import elementwise, general, geometry, vectors
from numcol.cpu.conv.elementwise import Conversion
from numcol.cpu.conv.geometry import CHANNEL, GROUP, Geometry
from numcol.cpu.conv.interpreter import routine, words_at
from numcol.cpu.conv.schemes import Scheme
from numcol.cpu.conv.scripts import (
    Box,
    Cut,
    Job,
    Loop,
    Run,
    Script,
    Strided,
    cut,
    even_extent,
    round_up,
)
from numcol.cpu.loops import fold
from numcol.indexmath import ceil_div
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value
from numcol.plan import contiguous_strides

_FLAG = WORKSPACE  # while packing, this buffer is the flag: unlike PACKED, it does not move with the tile
_FLAG_BYTES = host.LINE
_CACHED_BYTES = 192 << 10  # so few weights stay in the cache from tile to tile
_TILE_BYTES = 32 << 10
_LEAST_CHANNELS = 16  # of a tile, so that it reads whole lines
_COST = 4  # packing a byte takes as long as copying so many


class Panels(NamedTuple):
    scheme: Scheme
    groups: int
    filters: int
    channels: int
    taps: int

    @property
    def channel_step(self) -> int:
        return self.scheme.groups * self.scheme.filters * self.scheme.shape.dtype.itemsize

    @property
    def tap_step(self) -> int:
        return self.channels * self.channel_step

    @property
    def panel_bytes(self) -> int:
        return self.taps * self.tap_step

    @property
    def steps(self) -> tuple[int, int]:
        """Between groups and between filters. They hold for the first of each panel."""
        filter_step = self.panel_bytes // self.scheme.filters
        return round_up(self.filters, self.scheme.filters) * filter_step // self.scheme.groups, filter_step

    @property
    def size(self) -> int:
        return round_up(self.groups, self.scheme.groups) * self.steps[GROUP]

    @property
    def first(self) -> Strided:
        return Strided(PACKED, _FLAG_BYTES, (*self.steps, self.channel_step))

    def loops(self, shape: Sequence[int], pixels: Strided, sums: Strided) -> list[Loop]:
        """The microkernel's, through the panels of so many groups and filters: the filters' is the first."""
        groups, filters = self.scheme.groups, self.scheme.filters
        group_steps = (steps[GROUP] * groups for steps in (pixels.steps, self.steps, sums.steps))
        return [
            (ceil_div(shape[CHANNEL], filters), 0, self.panel_bytes, sums.steps[CHANNEL] * filters),
            (ceil_div(shape[GROUP], groups), *group_steps),
        ]

    def within(self, size: int) -> tuple[int, int]:
        """How many groups and filters have panels of about `size` bytes in all: at least one panel's."""
        count, scheme = max(1, size // self.panel_bytes), self.scheme
        groups = max(1, count // ceil_div(self.filters, scheme.filters)) * scheme.groups
        return groups, even_extent(self.filters, count * scheme.filters, scheme.filters)

    def note_use(self, script: Script, groups: range, filters: range) -> None:
        if self.size > _CACHED_BYTES:
            size = self._replace(groups=len(groups), filters=len(filters)).size
            script.touches(self.first.within([groups, filters])._replace(steps=(1,)), [size])

    def cuts(self, view: Geometry, groups: int, filters: int) -> list[Cut]:
        group_steps, filter_steps = (
            view.output_steps(axis) | {PACKED: self.steps[axis]} for axis in (GROUP, CHANNEL)
        )
        return [
            cut(self.groups, groups, group_steps | {IMAGE: view.image.steps[GROUP]}),
            cut(self.filters, filters, filter_steps),
        ]


@functools.cache
def _finite_checker(dtype: np.dtype) -> Compiled:
    def emit(builder: Any, record: Value, cursors: Value) -> None:
        (flag, start), (size,) = words_at(builder, cursors, 2), words_at(builder, record, 1)

        def check(first: Value, count: int) -> Value:
            def look(at: Value, found: Value) -> list[Value]:
                numbers = emit_load(builder, builder.add(start, at), vectors.number_type(dtype, count))
                differences = builder.fsub(numbers, numbers)
                odd = builder.fcmp_unordered("uno", differences, differences)
                return [builder.or_(found, builder.bitcast(odd, found.type))]

            stop, none = builder.and_(size, I64(-count * dtype.itemsize)), ir.IntType(count)(0)
            (found,) = fold(builder, first, stop, count * dtype.itemsize, [none], look)
            with builder.if_then(builder.icmp_unsigned("!=", found, none)):
                emit_store(builder, flag, I64(1))
            return stop

        check(check(I64(0), vectors.lanes_of(dtype)), 1)

    return routine(emit, "check_finite", dtype.name)


def _check_finite(script: Script, dtype: np.dtype, start: Strided, size: int, loop: Loop) -> None:
    if not dtypes.is_integer(dtype):
        script.call(_finite_checker(dtypes.real_part(dtype)), [Strided(_FLAG, 0), start], [size], [loop])


def _flag(addresses: Addresses) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(addresses[PACKED])


def unless_finite(run: Run, plan: ConvPlan) -> Run:
    """Leaves weights that are not all finite to the general kernel."""
    exact: Callable[[], Program] = functools.cache(lambda: general.conv(plan))

    def either(addresses: Addresses, stream: int) -> None:
        (exact().run if _flag(addresses).value else run)(addresses, stream)

    return either


def _blocks(total: int, size: int) -> list[tuple[int, int, int]]:
    """(first, how many, their size), for the whole blocks and for the rest."""
    return [(0, total // size, size), (total // size, 1, total % size)]


def fill(
    script: Script, how: Conversion, panels: Panels, shape: Sequence[int], target: Strided, source: Strided
) -> None:
    """Writes part of the panels, from an array of (groups, filters, *taps, channels)."""
    (groups, filters, *terms), (group_step, filter_step, *inner) = shape, source.steps
    wide, tall, size = panels.scheme.groups, panels.scheme.filters, how.target.itemsize
    tap_steps = contiguous_strides(terms[:-1], panels.tap_step)
    target = target._replace(
        steps=(
            panels.steps[GROUP] * wide,
            size,
            panels.panel_bytes,
            wide * size,
            *tap_steps,
            panels.channel_step,
        )
    )
    source = source._replace(steps=(group_step * wide, group_step, filter_step * tall, filter_step, *inner))
    if groups % wide or filters % tall:
        elementwise.clear(
            script, how, [ceil_div(groups, wide), wide, ceil_div(filters, tall), tall, *terms], target
        )
    for (group, *across), (first, *along) in itertools.product(_blocks(groups, wide), _blocks(filters, tall)):
        corner = group, 0, first
        elementwise.convert(script, how, [*across, *along, *terms], target.at(corner), source.at(corner))


def packing(plan: ConvPlan, panels: Panels, write: Callable[[Script, Box], None], *key: object) -> Packing:
    """`write` packs a box of groups, filters and channels: whole panels end to end, or part of one."""
    groups, filters = panels.within(_TILE_BYTES)
    tiles = ceil_div(panels.groups, groups) * ceil_div(panels.filters, filters)
    parts = min(ceil_div(threads.available(), tiles), ceil_div(panels.panel_bytes, _TILE_BYTES))
    extents = groups, filters, round_up(ceil_div(panels.channels, parts), _LEAST_CHANNELS)
    cuts = [
        cut(
            plan.weight.shape[axis],
            extent,
            {WEIGHT: plan.weight.strides[axis], PACKED: panels.first.steps[axis]},
        )
        for axis, extent in enumerate(extents)
    ]
    fill_all = Job(plan, cuts, write).runner(_COST * panels.size)

    def run(addresses: Addresses, stream: int) -> None:
        _flag(addresses).value = 0
        fill_all([*addresses[:_FLAG], addresses[PACKED], *addresses[_FLAG + 1 :]], stream)

    source = plan.weight._replace(alignment=1), geometry.conversion(plan, "weight")
    return Packing((panels, source, *key), _FLAG_BYTES + panels.size, run)


def plain(plan: ConvPlan, scheme: Scheme) -> tuple[Panels, Packing]:
    (groups, filters, channels, *taps), steps = plan.weight.shape, plan.weight.strides
    panels, how = (
        Panels(scheme, groups, filters, channels, math.prod(taps)),
        geometry.conversion(plan, "weight"),
    )

    def write(script: Script, box: Box) -> None:
        start, own = (
            panels.first.within(box),
            Panels(scheme, len(box[0]), len(box[1]), len(box[2]), panels.taps),
        )
        source = Strided(WEIGHT, 0, steps).within(box)._replace(steps=(*steps[:2], *steps[3:], steps[2]))
        fill(script, how, panels, (own.groups, own.filters, *taps, own.channels), start, source)
        pieces = 1 if own.channels == channels else own.size // own.tap_step
        _check_finite(script, how.target, start, own.size // pieces, (pieces, 0, panels.tap_step))

    return panels, packing(plan, panels, write)
