"""Plans `im2col_gather_kernel`, for dense columns."""

from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import im2col_gather_terms, thread_map, widening
from numcol.cuda.columns.im2col_gather_terms import NO_FIELD, Field, Sums, Term
from numcol.cuda.columns.thread_map import Candidate, Repeats, Work
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.divisors import Divisor, divisor
from numcol.ops.columns.plan import Axis, Plan

WORD_BYTES = 4  # a thread stores at least so many; with more, a warp's loads would spread over more lines
_BATCHES = {1: 4, 2: 8, 4: 8, 8: 8, 16: 4}  # by the size of an entry: what the registers hold
_PADDED_WORTH = 0.85  # every repeat along a padded axis must look where it is
_TAPS_IN_A_BLOCK = 8
_LEAST_ROW = 2  # warps


class Shape(NamedTuple):
    """What is compiled in."""

    itemsize: int
    group: int  # neighbouring entries that a thread stores at once
    batch: int  # repeats whose loads are in flight together
    rank: int
    border: int

    @property
    def most_terms(self) -> int:
        return PLAIN_AXES + 2 * self.rank


class Dealing(NamedTuple):
    """A thread's index counts `width` groups, `near_rows` rows, `pieces` of a row, and the other rows.

    A *row* is a run; or, where the columns are one run, all that a tap sees of an image. Rows start on the
    next aligned entry. The entries of a *seam*, the aligned piece in which a run ends, follow no pattern: the
    last threads copy those.
    """

    entries: int
    repeating: int  # threads
    width: Divisor
    near_rows: Divisor
    pieces: Divisor
    pitch: int
    slack: int  # how far past its row a thread may repeat
    low_bits: int  # that are zero in an aligned index
    jump: Divisor
    run: int
    runs: int
    seam: Divisor  # groups in one

    @property
    def threads(self) -> int:
        return self.repeating + self.runs * self.seam.value * (self.run & self.low_bits > 0)


class Header(NamedTuple):
    """A `Field` for each spatial axis follows, and the `Term`s."""

    pad: tables.Element
    dealing: Dealing
    pixel_jump: int  # in bytes
    position_jump: int  # along the first `Field`, if the repeats are along that; else 0
    origin: Sums
    terms: int


def variant(plan: Plan) -> Variant:
    """For a plan whose elements have been joined."""
    size = plan.pixel_bytes
    shape = Shape(size, max(1, WORD_BYTES // size), _BATCHES[size], max(1, len(plan.spatial)), plan.border)
    records = [Header, *[Field] * shape.rank, *[Term] * shape.most_terms]
    return Variant(
        ".columns.im2col_gather_kernel", (shape,), tables.FIRST_RECORD + sum(map(tables.words_in, records))
    )


def _tap_rows(axes: Sequence[Axis], places: Sequence[int], least: int) -> tuple[int, int]:
    """The pitch of the innermost taps that have long rows of windows, and how many to keep in a block: they
    read the same pixels."""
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


def _deal(chosen: Repeats, work: Work, tap_rows: tuple[int, int], limits: Limits) -> Dealing:
    (pitch, near_rows), runs = tap_rows, work.elements // chosen.run
    if runs > 1:
        pitch, near_rows, length = chosen.run, near_rows if pitch == chosen.run else 1, chosen.jump
    elif pitch and chosen.jump % (pitch * near_rows) == 0:
        length = pitch + -pitch % chosen.alignment
    else:
        pitch, near_rows, length = chosen.jump, 1, chosen.jump
    groups, aligned = length // work.group, chosen.alignment // work.group
    widest = (
        max(thread_map.block_size(limits) // near_rows, _LEAST_ROW * limits.warp) if near_rows > 1 else groups
    )
    width = ceil_div(groups, ceil_div(groups, widest) * aligned) * aligned
    pieces, rows = ceil_div(groups, width), runs if runs > 1 else chosen.jump // pitch
    if max(width * pieces * rows * work.group, rows * pitch) > INDEX_LIMIT:
        raise Unsuitable
    return Dealing(
        work.elements, width * pieces * rows, divisor(width), divisor(near_rows), divisor(pieces), pitch,
        work.elements * (runs == 1), chosen.alignment - 1, divisor(chosen.jump), chosen.run, runs,
        divisor(aligned),
    )  # fmt: skip


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    plan = widening.widest(plan, alignment)
    (shape,), axes = variant(plan).constants, widening.slots(plan)
    digits = [each for a in axes for each in ((a.windows, a.window_step), (a.kernel, abs(a.tap_step)))]
    places = thread_map.places(digits, shape.itemsize)
    extent = sum((axis.reach + axis.size) * abs(axis.pixel_step) for axis in axes)
    longest = max(axis.reach + axis.size + axis.stride + axis.dilation for axis in axes)
    if (
        not places
        or not plan.pixels
        or plan.cols_low
        or alignment % (shape.group * shape.itemsize)
        or max(extent // 2, 16 * longest, 2 * plan.entries) >= INDEX_LIMIT
    ):
        raise Unsuitable

    work = Work(
        plan.entries, shape.itemsize, shape.group, shape.batch, shape.itemsize * shape.group * shape.batch
    )
    candidates = [
        Candidate(axis.windows, place, worth=_PADDED_WORTH if axis.padded else 1)
        for axis, place in zip(axes, places[::2], strict=True)
    ]
    chosen = thread_map.choose(candidates, work, limits)
    dealing = _deal(chosen, work, _tap_rows(axes, places, _LEAST_ROW * limits.warp * shape.group), limits)
    along = axes[chosen.candidate] if chosen.jump < chosen.run else widening.SINGLE
    origin, fields, terms = im2col_gather_terms.solve(axes, places, chosen.candidate)
    moved, pad = chosen.steps * along.stride, pad * (shape.itemsize // len(pad))
    header = Header(
        tables.element_words(pad), dealing, moved * along.pixel_step, moved * along.padded, origin, len(terms)
    )
    records = [header, fields + [NO_FIELD] * (shape.rank - len(fields)), terms]
    return thread_map.launch(variant(plan), dealing.threads, records, limits)
