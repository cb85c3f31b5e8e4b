"""The tile of `im2col_staged`: a box of the columns, its pixels, and how a block's threads share it out.

Its innermost dimensions make a contiguous *run*, and the others number the runs. A thread takes an *item*, a
packet of a run, and iterates along one dimension: within the run, or else from run to run.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Extents, Unsuitable
from numcol.cuda.columns import costs, staging, thread_map
from numcol.cuda.columns.im2col_gather import WORD_BYTES
from numcol.cuda.columns.staging import Box, Side
from numcol.cuda.runtime.launch import CHUNK, Limits
from numcol.ops.columns.plan import Plan

BATCH = 4  # iterations that are unrolled
_TILE_BYTES = 36 << 10  # of shared memory
_TILES_PER_MULTIPROCESSOR = 4
_LEAST_ITEMS = 112
_AMPLE_TURNS = 64  # pay for an item's index math
_AXES_TRIED = 4  # to iterate along


class Dim(NamedTuple):
    """The windows or the taps of an axis."""

    extent: int
    step: int  # in the columns
    axis: int
    move: int  # in pixels


def dims_of(plan: Plan) -> list[Dim]:
    """Innermost first."""
    dims = [Dim(axis.windows, axis.window_step, index, axis.stride) for index, axis in enumerate(plan.axes)]
    dims += [Dim(a.kernel, abs(a.tap_step), index, a.as_stored()[0]) for index, a in enumerate(plan.axes)]
    if not thread_map.places([LoopDim(dim.extent, (dim.step,)) for dim in dims], plan.cols_bytes):
        raise Unsuitable
    return sorted((dim for dim in dims if dim.extent > 1), key=lambda dim: dim.step)


class Pixels:
    """The box of the image that a tile shows."""

    def __init__(self, plan: Plan, dims: Sequence[Dim], extents: Extents) -> None:
        sides: list[Side] = []
        moves = [(0, 0)] * len(dims)  # a side of the box, and how far each dimension moves along it
        firsts = []  # likewise, where the first entry lies
        self.whole: list[bool] = []  # by axis: whether every tile has all of it
        self.start = 0  # of the first tile's box, in the image
        for index, axis in enumerate(plan.axes):
            own = [(at, dim.move, extents[at]) for at, dim in enumerate(dims) if dim.axis == index]
            unit, span, apart, back = 0, 0, 1, 0
            for _, move, extent in own:
                if extent > 1:
                    unit, span = math.gcd(unit, move), span + (extent - 1) * abs(move)
                    apart, back = apart * extent, back + (extent - 1) * min(0, move)
            count, first = 1 + span // (unit or 1), -axis.as_stored()[1]
            self.whole.append(axis.size <= min(count, apart))
            if apart < count and not self.whole[-1]:  # the windows leave gaps
                low = first
                for at, move, extent in own:
                    moves[at] = len(sides), 1
                    sides.append((extent, move * axis.pixel_step))
            else:
                low, unit, count = (0, 1, axis.size) if self.whole[-1] else (first + back, unit or 1, count)
                for at, move, _ in own:
                    moves[at] = len(sides), move // unit
                firsts.append((len(sides), (first - low) // unit))
                sides.append((count, unit * axis.pixel_step))
            self.start += low * axis.pixel_step
        self.box = box = Box(sides, plan.pixel_bytes)
        self.start += box.low
        self.pitches = [box.pitches[side] * move for side, move in moves]
        self.origin = box.zero + sum(box.pitches[side] * move for side, move in firsts)


class Problem(NamedTuple):
    plan: Plan
    dims: list[Dim]
    limits: Limits


class Tile:
    def __init__(self, problem: Problem, extents: Extents, along: int, near: int | None = None) -> None:
        """Neighbouring threads take the runs along the dimension `near`, or else neighbouring packets."""
        self.problem, self.extents, self.along, self.near = problem, extents, along, near
        plan, dims, limits = problem
        self.packet_bytes = packet = max(WORD_BYTES, plan.pixel_bytes)
        self.last = last = next(at for at, dim in enumerate(dims) if at == along or extents[at] < dim.extent)
        self.run_bytes, self.runs = extents[last] * dims[last].step, math.prod(extents[last + 1 :])
        self.aligned = math.gcd(self.run_bytes, dims[last].extent * dims[last].step) % packet == 0
        self.tiles = math.prod(ceil_div(dim.extent, n) for dim, n in zip(dims, extents, strict=True))
        self.pixels = Pixels(plan, dims, extents)
        self.shared_bytes = (self.run_bytes + 2 * CHUNK) * self.runs + self.pixels.box.room

        # An iteration moves on by as few steps as give the threads an item each, and make whole packets.
        each = self.runs * self.run_bytes / (packet * extents[along])
        least = min(math.ceil(staging.scaled(_LEAST_ITEMS, limits) / each), extents[along])
        self.steps = round_up(least, packet // math.gcd(packet, dims[along].step))
        self.turns = ceil_div(extents[along], self.steps)
        self.counts = list(extents)  # of the items
        self.counts[along] = self.steps if along == last else min(self.steps, extents[along])
        ragged = along > last and not self.aligned
        self.packets = ceil_div(self.counts[last] * dims[last].step, packet) + ragged
        self.items = self.packets * math.prod(self.counts[last + 1 :])

    @functools.cached_property
    def entries(self) -> Box:
        """Unless runs start and end on whole packets, each needs room for the ends of its own."""
        sides = [(extent, dim.step) for dim, extent in zip(self.problem.dims, self.extents, strict=True)]
        return Box(sides, self.problem.plan.cols_bytes, 0 if self.aligned else None, self.last + 1)

    @property
    def outer(self) -> list[int]:
        """The dimensions that number the items' runs, in the order in which items count them."""
        outer = [at for at in range(self.last + 1, len(self.counts)) if self.counts[at] > 1]
        return sorted(outer, key=lambda at: at != self.near)

    @property
    def near_runs(self) -> int:
        return 1 if self.near is None else self.counts[self.near]

    def rough_cost(self) -> float:
        """In bytes: index math, the ends of the runs, the pixels, and a block's start."""
        pixels, itemsize = self.pixels.box, self.problem.plan.pixel_bytes
        written = self.runs * (self.run_bytes * (1 + 8 / (itemsize * self.turns)) + 96)
        return self.tiles * (written + pixels.rows * (pixels.length + 64) / 2 + 6000)

    def conflicts(self) -> tuple[float, float]:
        """The cycles of a load from shared memory, and of a store, for a few of the warps."""
        itemsize, near = self.problem.plan.pixel_bytes, self.near_runs
        item = (np.arange(4)[:, None] * (self.items // 128 * 32 + 32) + np.arange(32)) % self.items
        far, packet = np.divmod(item // near, self.packets)
        source, target = np.zeros_like(item), packet * self.packet_bytes
        for rest, order in (far * near + item % near, self.outer), (target // itemsize, range(self.last + 1)):
            for at in order:
                rest, own = np.divmod(rest, self.counts[at])
                source = source + own * self.pixels.pitches[at]
                target = target + own * self.entries.pitches[at] * (at > self.last)
        return staging.conflicts(source, itemsize), staging.conflicts(target, self.packet_bytes)

    def effort(self) -> float:
        """Of all tiles, in rough cycles: instructions, accesses to shared memory, and bytes moved."""
        (plan, _, limits), pixels, entries = self.problem, self.pixels.box, self.entries
        (loads, stores), threads = self.conflicts(), staging.block_size(self.items, limits)
        packet, warps = self.packet_bytes // plan.pixel_bytes, round_up(self.items, threads) / 32
        turns, checks = round_up(self.turns, BATCH), plan.axes[self.problem.dims[self.along].axis].padded
        item = 60 + packet * (27 + 7 * self.last) + turns * (4 + packet * (3.3 + 0.5 * checks))
        issue = (warps * item + threads / 32 * 200 + (pixels.rows + 2 * entries.rows) * 15) / 3
        moved = pixels.rows * (pixels.length + 48) / 2 + entries.rows * (entries.length + 64)
        shared = warps * turns * (packet * loads + stores) + moved / 64
        return float(self.tiles * (issue**3 + shared**3 + (moved / 12) ** 3) ** (1 / 3))

    def cycles(self) -> float:
        """A call also waits for its last tile."""
        (plan, _, limits), effort = self.problem, self.effort()
        busy = 0.58 * effort + self.tiles * (self.pixels.box.rows + 14 * self.entries.rows)
        memory = 0.87 * costs.memory(plan.pixels * plan.pixel_bytes, plan.entries * plan.cols_bytes)
        return 200 + 2.7 * effort / self.tiles + costs.overlapped(busy, memory) / limits.multiprocessors


def _largest(problem: Problem, along: int, room: int) -> Tile:
    tile = functools.cache(lambda *extents: Tile(problem, extents, along))
    full = [dim.extent for dim in problem.dims]
    start = list(full)
    for at, dim in enumerate(problem.dims):  # what has no overlap to gain needs no search
        if problem.plan.axes[dim.axis].kernel == 1 and problem.plan.axes[dim.axis].pixel_step > CHUNK:
            most = max(room // dim.step, _AMPLE_TURNS if at == along else 1)
            start[at] = ceil_div(dim.extent, ceil_div(dim.extent, most))
    return tile(
        *staging.largest(
            full, start, lambda e: tile(*e).shared_bytes <= room, lambda e: tile(*e).rough_cost()
        )
    )


def candidates(plan: Plan, limits: Limits) -> Iterator[Tile]:
    problem = Problem(plan, dims_of(plan), limits)
    share = (plan.entries + plan.pixels) * plan.pixel_bytes // limits.multiprocessors
    room = staging.scaled(min(_TILE_BYTES, max(share // _TILES_PER_MULTIPROCESSOR, _TILE_BYTES // 4)), limits)
    for along in sorted(range(len(problem.dims)), key=lambda at: -problem.dims[at].extent)[:_AXES_TRIED]:
        with contextlib.suppress(Unsuitable):
            yield (tile := _largest(problem, along, room))
            if pitches := {at: abs(tile.pixels.pitches[at]) for at in tile.outer}:
                yield Tile(problem, tile.extents, along, min(pitches, key=pitches.__getitem__))
