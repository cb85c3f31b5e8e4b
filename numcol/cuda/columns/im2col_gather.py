"""Plans `im2col_gather_kernel`, for dense columns.

An entry's coordinate is `index // place - extent * (index // next_place)`, and its pixel's offset and
position are linear in those. So the kernel needs one division for each dimension, and not their order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import costs, thread_map, widening
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.columns.thread_map import Candidate, Iterations, Work
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, divisor
from numcol.ops.columns.plan import Axis, Plan

WORD_BYTES = 4  # the least that a thread stores; with more, a warp's loads would touch more cache lines
_BATCHES = {1: 4, 2: 8, 4: 8, 8: 8, 16: 4}  # by the size of an entry: the iterations that fit the registers
_TAPS_IN_A_BLOCK = 8  # whose reads of the same pixels hit the L1 cache
MIXED = -1  # each `Field` has its own border
_LEAST_ROW = 2  # warps side by side in a row


class Shape(NamedTuple):
    """What is compiled in."""

    itemsize: int
    packet: int  # neighbouring entries that a thread stores at once
    batch: int  # iterations whose loads are in flight together
    rank: int
    border: int  # of all axes, or `MIXED`

    @property
    def most_terms(self) -> int:
        return PLAIN_AXES + 2 * self.rank


class ThreadMap(NamedTuple):
    """A thread's index counts `width` packets, `near_rows` rows, `pieces` of a row, and the other rows.

    A *row* is a run of `thread_map`; or, if there is only one run, all that a tap sees of an image. Threads
    start at a row's first aligned entry. The aligned piece in which a run ends is its *tail*, and the last
    threads copy those without iterating.
    """

    entries: int
    iterating: int  # threads, before those of the tails
    width: Divisor
    near_rows: Divisor
    pieces: Divisor
    pitch: int
    slack: int  # how far past its row a thread may iterate
    low_bits: int  # that are zero in an aligned index
    delta: Divisor
    run: int
    runs: int
    tail: Divisor  # packets in a tail

    @property
    def threads(self) -> int:
        return self.iterating + self.runs * self.tail.value * (self.run & self.low_bits > 0)


class Sums(NamedTuple):
    """What the terms add up to, modulo 2**32."""

    offset: int  # in the image
    first: int  # the position along the first `Field`, counting the padding
    others: int  # those along the other fields, as bit fields


class Term(NamedTuple):
    place: Divisor
    adds: Sums  # for each unit of the quotient


class Field(NamedTuple):
    """A padded axis, and where `Sums.others` holds the position along it."""

    shift: int
    mask: int
    before: int
    size: int
    step: int
    border: int


NO_FIELD = Field(0, 0, 0, 1, 0, CONSTANT)


class Header(NamedTuple):
    """A `Field` for each spatial axis follows, and the `Term`s."""

    pad: tables.Element
    mapping: ThreadMap
    pixel_delta: int  # in bytes
    position_delta: int  # along the first `Field`, if threads iterate along that; else 0
    origin: Sums
    terms: int


def variant(plan: Plan) -> Variant:
    """For a plan whose elements have been widened."""
    size, borders = plan.pixel_bytes, set(plan.borders) or {CONSTANT}
    border = borders.pop() if len(borders) == 1 else MIXED
    shape = Shape(size, max(1, WORD_BYTES // size), _BATCHES[size], max(1, len(plan.spatial)), border)
    records = [Header, *[Field] * shape.rank, *[Term] * shape.most_terms]
    return Variant(
        ".columns.im2col_gather_kernel", (shape,), tables.FIRST_RECORD + sum(map(tables.words_in, records))
    )


def padded_fields(axes: Sequence[Axis], first: int) -> dict[int, Field]:
    """By axis. `Sums.first` goes to the axis `first` if that is padded, and otherwise to the longest."""
    padded = [index for index, axis in enumerate(axes) if axis.padded]
    found: dict[int, Field] = {}
    used = 0
    for index in sorted(padded, key=lambda index: (index != first, -axes[index].reach)):
        axis, bits = axes[index], (axes[index].reach - 1).bit_length() * bool(found)
        found[index] = Field(used, (1 << bits) - 1, axis.before, axis.size, axis.pixel_step, axis.border)
        used = used + bits
    if used > 31:
        raise Unsuitable
    return found


def _terms(axes: Sequence[Axis], places: Sequence[int], first: int) -> tuple[Sums, list[Field], list[Term]]:
    """The sums of entry 0, and the records. `places` are those of each axis' windows and taps, in turn."""
    fields, dims, origin = padded_fields(axes, first), [], np.zeros(3, int)
    for index, axis in enumerate(axes):
        scales = np.array([axis.pixel_step, 0, 0])
        if index in fields:
            scales[1 if index == next(iter(fields)) else 2] = 1 << fields[index].shift
        dilation, before = axis.as_stored()
        origin += scales * (axis.before - before) - (axis.before * axis.pixel_step, 0, 0)
        dims += [(places[2 * index], axis.windows, scales * axis.stride)] * (axis.windows > 1)
        dims += [(places[2 * index + 1], axis.kernel, scales * dilation)] * (axis.kernel > 1)
    terms, carried = [], np.zeros(3, int)
    for place, extent, adds in sorted(dims, key=lambda dim: dim[0]):
        terms.append(Term(divisor(place), Sums(*(adds - carried).tolist())))
        carried = adds * extent
    return Sums(*origin.tolist()), [*fields.values()], terms


def _tap_rows(axes: list[Axis], places: list[int], least: int) -> tuple[int, int]:
    """The pitch of the innermost taps that have long rows of windows, and how many of them a block should
    take together, since they read the same pixels."""
    taps = sorted(
        (tap, axis.kernel)
        for axis, window, tap in zip(axes, places[::2], places[1::2], strict=True)
        if axis.kernel > 1 and tap >= least and tap > window
    )
    together = 1
    for place, count in taps:
        if place == taps[0][0] * together and together < _TAPS_IN_A_BLOCK:
            together *= count
    return (taps[0][0], together) if taps else (0, 1)


def _map_threads(chosen: Iterations, work: Work, tap_rows: tuple[int, int], limits: Limits) -> ThreadMap:
    (pitch, near_rows), runs = tap_rows, work.elements // chosen.run
    if runs > 1:
        pitch, near_rows, length = chosen.run, near_rows if pitch == chosen.run else 1, chosen.delta
    elif pitch and chosen.delta % (pitch * near_rows) == 0:
        length = pitch + -pitch % chosen.alignment
    else:
        pitch, near_rows, length = chosen.delta, 1, chosen.delta
    packets, aligned = length // work.packet, chosen.alignment // work.packet
    widest = (
        max(thread_map.block_size(limits) // near_rows, _LEAST_ROW * limits.warp)
        if near_rows > 1
        else packets
    )
    width = ceil_div(packets, ceil_div(packets, widest) * aligned) * aligned
    pieces, rows = ceil_div(packets, width), runs if runs > 1 else chosen.delta // pitch
    if max(width * pieces * rows * work.packet, rows * pitch) > INDEX_LIMIT:
        raise Unsuitable
    return ThreadMap(
        work.elements, width * pieces * rows, divisor(width), divisor(near_rows), divisor(pieces), pitch,
        work.elements * (runs == 1), chosen.alignment - 1, divisor(chosen.delta), chosen.run, runs,
        divisor(aligned),
    )  # fmt: skip


def _work(plan: Plan, shape: Shape) -> Work:
    dims = [(a.window_step, LoopDim(a.windows, (a.pixel_step * a.stride,))) for a in plan.axes]
    dims += [(abs(a.tap_step), LoopDim(a.kernel, (a.pixel_step * a.dilation,))) for a in plan.axes]
    inward = [dim for _, dim in sorted(dims) if dim.extent > 1]
    lines = plan.entries / 32 * costs.lines(inward, 32 * shape.packet, shape.itemsize)
    set_up, iteration = 24 + 2.2 * shape.packet * (len(inward) + shape.rank), 0.8 + 2.5 * shape.packet
    read = plan.pixels * shape.itemsize
    return Work(plan.entries, shape.itemsize, shape.packet, shape.batch, set_up, iteration, read, lines)


def estimate(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Estimate:
    plan = widening.widest(plan, alignment)
    (shape,), axes = variant(plan).constants, widening.slots(plan)
    dims = [each for a in axes for each in ((a.windows, a.window_step), (a.kernel, abs(a.tap_step)))]
    places = thread_map.places([LoopDim(extent, (step,)) for extent, step in dims], shape.itemsize)
    extent = sum((axis.reach + axis.size) * abs(axis.pixel_step) for axis in axes)
    longest = max(axis.reach + axis.size + axis.stride + axis.dilation for axis in axes)
    if (
        not places
        or not plan.pixels
        or plan.cols_low
        or alignment % (shape.packet * shape.itemsize)
        or max(extent // 2, 16 * longest, 2 * plan.entries) >= INDEX_LIMIT
    ):
        raise Unsuitable

    work = _work(plan, shape)
    candidates = [Candidate(axis.windows, place) for axis, place in zip(axes, places[::2], strict=True)]
    chosen = thread_map.choose(candidates, work, limits)
    mapping = _map_threads(
        chosen, work, _tap_rows(axes, places, _LEAST_ROW * limits.warp * shape.packet), limits
    )
    along = axes[chosen.candidate] if chosen.delta < chosen.run else widening.SINGLE
    origin, fields, terms = _terms(axes, places, chosen.candidate)
    moved, pad = chosen.steps * along.stride, pad * (shape.itemsize // len(pad))
    header = Header(
        tables.element_words(pad), mapping, moved * along.pixel_step, moved * along.padded, origin, len(terms)
    )
    records = [header, fields + [NO_FIELD] * (shape.rank - len(fields)), terms]
    made = thread_map.launch(variant(plan), mapping.threads, records, limits)
    return Estimate(thread_map.cycles(chosen, work, limits), made)


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    return estimate(plan, pad, alignment, limits).launch
