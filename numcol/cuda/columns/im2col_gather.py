"""Plans `kernels.im2col_gather`, for dense columns whose neighbouring entries are near in the image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.cuda.columns import joining, repeats
from numcol.cuda.columns.joining import PLAIN_AXES
from numcol.cuda.columns.repeats import Candidate
from numcol.cuda.launch import CHUNK, INDEX_LIMIT, Launch, Limits, Variant
from numcol.indexmath import Divisor, ceil_div, divisor
from numcol.jit import tables
from numcol.plan import Axis, Plan, is_aligned, plain_axis, widen_rows
from numcol.tiling import Unsuitable

THREADS = 256
_WORD_BYTES = 4
_BATCH_BYTES = 64
_PADDED_WORTH = 0.9  # every repeat along a padded axis must look where it is
_TAPS_IN_A_BLOCK = 8
_LEAST_ROW = 2  # warps


class Shape(NamedTuple):
    """What is compiled in."""

    itemsize: int
    group: int  # neighbouring entries that a thread stores at once
    batch: int  # repeats whose loads are in flight together
    rank: int
    border: int


class Origin(NamedTuple):
    """The three sums of a `Term`, for the first entry."""

    offset: int
    first: int
    others: int


class Header(NamedTuple):
    """A thread's index counts `width` groups, `near_rows` rows, `pieces` of a row, and the other rows.

    A *row* is a run; or, where the columns are one run, all that a tap sees of some windows. Rows start on
    the next aligned entry. The entries of a *seam*, the aligned piece in which a run ends, follow no pattern:
    the last threads copy those.
    """

    pad: tables.Element
    entries: int
    repeating: int  # threads
    width: Divisor
    near_rows: Divisor
    pieces: Divisor
    rows: int
    pitch: int
    slack: int  # how far past its row a thread may repeat
    low_bits: int  # that are zero in an aligned index
    jump: Divisor
    run: int
    runs: int
    seam: Divisor  # groups in one
    pixel_jump: int  # in bytes
    position_jump: int  # along the first `Field`, if the repeats are along that, and it is padded; else 0
    origin: Origin
    terms: int


class Term(NamedTuple):
    """What the quotient of an entry's index by a place value adds to three sums, which may wrap round on the way.

    Each digit is the difference of two such quotients, and an offset or a position is a sum of digits.
    """

    place: Divisor
    offset: int
    first: int  # the place along the first `Field`
    others: int  # those along the others, side by side


class Field(NamedTuple):
    """A padded axis."""

    shift: int
    mask: int
    before: int
    size: int
    step: int


def most_terms(rank: int) -> int:
    return PLAIN_AXES + 2 * rank


def variant(plan: Plan) -> Variant:
    size, rank = plan.pixel_bytes, max(1, len(plan.spatial))
    group = max(1, _WORD_BYTES // size)
    shape = Shape(size, group, max(4, min(8, _BATCH_BYTES // size // group, 16 // group)), rank, plan.border)
    records = [Header, *[Field] * rank, *[Term] * most_terms(rank)]
    return Variant("im2col_gather", (shape,), tables.FIRST_RECORD + sum(map(tables.words_in, records)))


def joined(plan: Plan, alignment: int) -> Plan:
    """With the widest elements that it allows."""
    plan = joining.without_points(plan)
    wide, parts = joining.with_joined_channels(plan, alignment)
    rows = widen_rows(plan, CHUNK // plan.pixel_bytes) if wide.pixel_bytes < CHUNK else None
    return rows if rows and is_aligned(rows, alignment) else wide


def _rows(axes: Sequence[Axis], places: Sequence[int], least: int) -> tuple[int, int]:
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


def _index_math(
    axes: Sequence[Axis], places: Sequence[int], first: int, rank: int
) -> tuple[Origin, list[Field], list[Term]]:
    """`first` is the axis that takes the first field if it is padded."""
    padded = sorted(
        (index for index, axis in enumerate(axes) if axis.padded), key=lambda i: (i != first, -axes[i].reach)
    )
    fields, digits, origin, shift = [Field(0, 0, 0, 1, 0)] * rank, [], np.zeros(3, int), 0
    for index, axis in enumerate(axes):
        dilation, before = axis.as_stored()
        scales = axis.pixel_step, 0, 0
        if axis.padded:
            bits, slot = (axis.reach - 1).bit_length(), padded.index(index)
            fields[slot] = Field(shift, (1 << bits) - 1, axis.before, axis.size, axis.pixel_step)
            scales, shift = (
                ((axis.pixel_step, 0, 1 << shift), shift + bits) if slot else ((axis.pixel_step, 1, 0), shift)
            )
        origin += np.multiply(scales, axis.before - before) - (axis.before * axis.pixel_step, 0, 0)
        for extent, place, move in (
            (axis.windows, places[2 * index], axis.stride),
            (axis.kernel, places[2 * index + 1], dilation),
        ):
            digits += [(place, extent, np.multiply(scales, move))] * (extent > 1)
    if shift > 31:
        raise Unsuitable
    terms, carried = [], np.zeros(3, int)
    for place, extent, adds in sorted(digits, key=lambda digit: digit[0]):
        terms.append(Term(divisor(place), *(adds - carried).tolist()))
        carried = adds * extent
    return Origin(*origin.tolist()), fields, terms


def gathering(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    plan, single = joined(plan, alignment), plain_axis(1, 0, 0)
    (shape,), entries, itemsize = variant(plan).constants, plan.entries, plan.pixel_bytes
    axes = [*plan.plain, *[single] * (PLAIN_AXES - len(plan.plain)), *(plan.spatial or [single])]
    digits = [each for a in axes for each in ((a.windows, a.window_step), (a.kernel, abs(a.tap_step)))]
    places = repeats.places(digits, itemsize)
    extent = sum((axis.reach + axis.size + axis.stride) * abs(axis.pixel_step) for axis in axes)
    longest = max(axis.reach + axis.size + axis.stride + axis.dilation for axis in axes)
    if (
        not places
        or len(plan.plain) > PLAIN_AXES
        or math.gcd(alignment, plan.cols_low) % (shape.group * itemsize)
        or plan.cols_low
        or max(extent, 4 * longest, 2 * entries) > INDEX_LIMIT
    ):
        raise Unsuitable

    candidates = [
        Candidate(axis.windows, place, worth=_PADDED_WORTH if axis.padded else 1)
        for axis, place in zip(axes, places[::2], strict=True)
    ]
    chosen = repeats.choose(
        [*candidates, Candidate(1, entries)], entries, itemsize, shape.group, shape.batch, limits
    )
    along = [*axes, single][chosen.candidate]
    steps, runs = min(chosen.steps, along.windows), entries // chosen.run
    pitch, near_rows = _rows(axes, places, _LEAST_ROW * limits.warp * shape.group)
    if runs > 1:
        pitch, near_rows, length = chosen.run, near_rows if pitch == chosen.run else 1, chosen.jump
    elif pitch and chosen.jump % (pitch * near_rows) == 0:
        length = pitch + -pitch % chosen.alignment
    else:
        pitch, near_rows, length = chosen.jump, 1, chosen.jump
    rows, block = runs if runs > 1 else chosen.jump // pitch, THREADS * limits.threads // 512
    groups, aligned = length // shape.group, chosen.alignment // shape.group
    pieces = ceil_div(groups, max(block // near_rows, _LEAST_ROW * limits.warp)) if near_rows > 1 else 1
    width = ceil_div(groups, pieces * aligned) * aligned
    pieces = ceil_div(groups, width)
    repeating = width * pieces * rows
    threads = repeating + runs * aligned * (chosen.run % chosen.alignment > 0)
    if max(threads, rows * pitch + chosen.jump * shape.batch) > 2 * INDEX_LIMIT - THREADS:
        raise Unsuitable

    origin, fields, terms = _index_math(axes, places, chosen.candidate, shape.rank)
    header = Header(
        tables.element_words(pad * (itemsize // len(pad))), entries, repeating, divisor(width),
        divisor(near_rows), divisor(pieces), rows, pitch, entries * (runs == 1), chosen.alignment - 1,
        divisor(chosen.jump), chosen.run, runs, divisor(aligned), steps * along.stride * along.pixel_step,
        steps * along.stride * along.padded, origin, len(terms),
    )  # fmt: skip
    return Launch(variant(plan), ceil_div(threads, block), block, 0, [header, fields, terms])


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    return gathering(plan, pad, alignment, limits)
