"""Fits tiles to a problem, and writes the launch. A tile's extents are run-time values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT, Launch, Limits, Variant, check_short
from numcol.cuda.separable.problem import Problem
from numcol.cuda.separable.records import Form, Layout, Span, Weights
from numcol.jit import tables
from numcol.jit.tables import divisor
from numcol.ops.algorithm import address_count

_PLANE_PARTS = 1, 2, 3, 4, 6, 8, 16, 32, 64, 256  # among which blocks that walk may divide the planes
_RESERVED_BYTES = 1024  # of shared memory, for each block
# The model of a tile's cost, in instructions of one thread. Fitted to timings on an H100.
_START, _LATENCY = 64, 480  # of a thread, and of each turn in which it loads
_ELEMENT, _ROW_ENDS = 6, 15  # of loading or storing an element; and of a row's ends, in elements
_CROWDING = 0.1  # how much slower all runs if shared memory leaves no room for the cache


def _pitch(length: int, form: Form) -> int:
    """Of rows in shared memory: neighbours start in different banks."""
    return (ceil_div(length * form.staged.itemsize, CHUNK) | 1) * CHUNK


class Staging(NamedTuple):
    """What a kernel keeps in shared memory, and what it spends on it."""

    weight_bytes: int
    row_taps: int | None  # that are staged at once; None if the rows are staged as their sums
    column_taps: int
    buffers: int
    staged_cost: float  # instructions for each staged element, besides its loads
    result_cost: float


class Tiling:
    """Of a problem, by tiles of so many planes, rows and columns."""

    def __init__(self, problem: Problem, form: Form, staging: Staging, extents: Sequence[int]) -> None:
        self.problem, self.form, self.staging, self.extents = problem, form, staging, extents
        (_, rows, _), (_, height, width), lanes = problem.axes, extents, form.arrays[0].lanes
        self.scales = 1, 1, form.channels
        self.counts = [
            ceil_div(axis.windows * scale, extent)
            for axis, scale, extent in zip(problem.axes, self.scales, extents, strict=True)
        ]
        self.blocks = math.prod(self.counts) * math.prod(axis.size for axis in problem.batch)
        staged_rows = rows.reach(height, staging.row_taps) if staging.row_taps else height
        self.strips = ceil_div(staged_rows, form.strip)
        self.vectors = ceil_div(form.columns_read(width, max(staging.column_taps, 1)), lanes)
        self.pitch = _pitch(self.vectors * lanes, form)
        self.buffer_bytes = self.strips * form.strip * self.pitch
        self.sums_at = staging.weight_bytes + staging.buffers * self.buffer_bytes
        self.shared_bytes = self.sums_at + form.exchanges * height * _pitch(width, form)

    def cost(self, limits: Limits) -> float:
        """Of the busiest multiprocessor: the work of its blocks, and the time that each round waits."""
        form, staging, (depth, height, width) = self.form, self.staging, self.extents
        (planes, rows, _), lanes = self.problem.axes, form.arrays[0].lanes
        loaders, runs = ceil_div(self.strips * self.vectors, form.together), height * width // form.run
        loaded = self.strips * (form.strip if staging.row_taps else rows.reach(form.strip))

        def instructions(unit: int) -> float:
            staged = round_up(loaders, unit) * form.together * lanes * form.strip
            return staged * staging.staged_cost + round_up(runs, unit) * form.run * staging.result_cost

        stages = 1 if staging.row_taps else planes.reach(depth)
        traffic = _ELEMENT * (self.vectors * lanes + _ROW_ENDS) * (loaded + height)
        work = stages * (instructions(limits.warp) + traffic) + _START * form.threads
        wait = stages * (instructions(form.threads) + _LATENCY * round_up(loaders, form.threads))
        each, room = ceil_div(self.blocks, limits.multiprocessors), limits.most_shared_bytes
        resident = max(min(room // (self.shared_bytes + _RESERVED_BYTES), form.blocks, each), 1)
        slowness = 1 + _CROWDING * resident * self.shared_bytes / room
        busiest = (3 * each + self.blocks / limits.multiprocessors) / 4
        return (work * busiest + wait * ceil_div(each, resident)) * slowness

    def launch(self, module: str, limits: Limits, more: Any = (), *constants: int) -> Launch:
        """The kernel's own records are `more`, and its `constants` follow the form."""
        problem, form, (_, _, width) = self.problem, self.form, self.extents
        pad = problem.pad * (8 // len(problem.pad or b"0"))
        layout = Layout(
            tables.element_words(pad).low, divisor(self.strips), divisor(self.vectors),
            divisor(width // form.run), divisor(width // form.arrays[1].lanes), self.staging.weight_bytes,
            self.pitch, self.staging.weight_bytes + self.buffer_bytes, self.sums_at, _pitch(width, form),
        )  # fmt: skip
        spans = []
        for axis, taps, scale, extent, count in zip(
            problem.axes, form.taps, self.scales, self.extents, self.counts, strict=True
        ):
            sizes = axis.size * scale, axis.windows * scale, axis.before * scale
            check_short(*sizes, axis.reach(axis.windows + extent) * scale, axis.weight_step, self.blocks)
            turns = (axis.kernel - taps.unrolled) // (taps.looped or INDEX_LIMIT)
            spans.append(
                Span(*sizes, axis.kernel, turns, axis.weight_step, axis.first_weight, extent, divisor(count))
            )
        records = (
            layout, spans, [divisor(axis.size) for axis in problem.batch],
            [*map(problem.place, range(len(problem.arrays)))],
            [Weights(axis.kernel, axis.first_weight, axis.weight_step) for axis in problem.earlier], more,
        )  # fmt: skip
        first, words = address_count(len(problem.stage.operands)), [*tables.flatten(records)]
        variant = Variant(module, (form, *constants), first + len(words))
        early = not form.staged_often or self.blocks > form.blocks * limits.multiprocessors
        return Launch(variant, self.blocks, form.threads, self.shared_bytes, words, 0, first, early=early)


def evened(count: int, most: int, unit: int) -> int:
    """The least extent that needs no more tiles than `most` does."""
    return round_up(ceil_div(count, ceil_div(count, most)), unit)


def _extents(problem: Problem, form: Form, staging: Staging, one_run: bool) -> Iterator[tuple[int, ...]]:
    """Those that fill a block's threads as they stage, or as they sum."""
    (planes, rows, columns), lanes = problem.axes, form.arrays[0].lanes
    unit = math.lcm(form.interleaved, 1 if staging.row_taps else form.strip)
    halo = form.columns_read(0, max(staging.column_taps, 1)) + columns.stride - 1
    depths = {ceil_div(planes.windows, parts) for parts in _PLANE_PARTS} if staging.buffers > 1 else {1}
    for height in {evened(rows.windows, unit << bits, unit) for bits in range(8)}:
        runs = [form.threads * turns // height for turns in ((1,) if one_run else (1, 2, 4, 8))]
        runs += [((lanes << bits) - halo) // (columns.stride * form.run) for bits in range(4, 12)]
        runs += [runs[0] // 2, runs[0] // 4]
        widths = {evened(columns.windows * form.channels, n * form.run, form.run) for n in runs if n > 0}
        fitting = [width for width in widths if not one_run or height * width <= form.threads * form.run]
        yield from itertools.product(depths, [height], fitting)


def fitted(problem: Problem, form: Form, staging: Staging, limits: Limits, one_run: bool) -> Tiling:
    """The cheapest tiling. With `one_run`, no thread has more."""
    every = (
        Tiling(problem, form, staging, each) for each in sorted(_extents(problem, form, staging, one_run))
    )
    if not (found := [each for each in every if each.shared_bytes <= limits.most_shared_bytes]):
        raise Unsuitable
    return min(found, key=lambda each: each.cost(limits))
