"""The one microkernel: a few rows by a few vectors of sums stay in registers while their products stream by.

    sums[row][vector] = the sum over k of left[row's offset + k] * right[k][vector]

Tables give each row's offset, and k as *runs* of evenly spaced terms, so the kernel knows nothing of rank,
window or layout. Of `left` it takes one number for all lanes or, if `lanewise`, one for each lane.

A lanewise kernel can also *slide*: where its rows are neighbouring windows and a run is a row of taps, it
loads each pixel once for all the windows that hold it. The sums are the same, bit for bit.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol import dtypes, host
from numcol.cpu.compiler import Compiled
from numcol.cpu.conv import fetching, vectors
from numcol.cpu.conv.interpreter import TABLE, routine, words_at
from numcol.cpu.conv.scripts import Job, Loop, Script, Strided, even_extent
from numcol.cpu.loops import first_match, fold, repeat
from numcol.indexmath import ceil_div
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, shuffle, splat

MOST_ROWS = 8  # each takes a general register; so many sums also hide the latency of two FMA units
_RUN_WORDS, _BAND_WORDS = 3, 3
_LONGEST_RUN = 64  # so that the requests for the next tile, one for each run, come evenly
_SLIDING = 0  # stands for the height of a band that slides


class Shape(NamedTuple):
    dtype: np.dtype
    rows: int  # at most
    vectors: int
    lanewise: bool = False
    registers: int = 1  # of each vector
    span: int = 0  # the taps in a run, if it can slide
    advance: int = 0  # how many taps apart its windows are then

    @property
    def lanes(self) -> int:
        return self.registers * vectors.lanes_of(self.dtype)

    @property
    def vector_bytes(self) -> int:
        return self.registers * host.VECTOR_BYTES


class _Record(NamedTuple):
    first_band: Any
    bands: Any
    left_step: Any  # along a run
    right_step: Any
    vector_step: Any  # in the sums
    adds: Any  # to the sums that are there
    repeats: Any  # of each band, with the three steps that follow
    left_repeat: Any
    right_repeat: Any
    sums_repeat: Any


def most_rows(dtype: np.dtype, count: int) -> int:
    """Beside the sums, registers hold `count` vectors of the right factor and one of the left."""
    factors = (count + 1) * (2 if dtypes.is_complex(dtype) else 1)
    return min(MOST_ROWS, (vectors.registers() - factors) // count)


def _products(builder: Any, shape: Shape, lefts: list[Value], right: Value, sums: list[Value]) -> list[Value]:
    """Adds one term to every sum. (a + bi) * w is a * w + b * (i * w), so complex ones take two products."""
    dtype, lanes = shape.dtype, shape.lanes
    kind = vectors.number_type(dtype, lanes)
    parts = kind.count // lanes
    loaded = [
        emit_load(builder, builder.add(right, I64(index * shape.vector_bytes)), kind)
        for index in range(shape.vectors)
    ]
    rights = [loaded, *([[vectors.times_i(builder, vector) for vector in loaded]] if parts == 2 else [])]
    sums = list(sums)
    for row, left in enumerate(lefts):
        for part, factors in enumerate(rights):
            if shape.lanewise:
                whole = emit_load(builder, left, kind)
                value = shuffle(builder, whole, whole, [i - i % parts + part for i in range(kind.count)])
            else:
                address = builder.add(left, I64(part * dtype.itemsize // 2))
                value = splat(builder, emit_load(builder, address, kind.element), kind.count)
            for index, factor in enumerate(factors, row * shape.vectors):
                sums[index] = vectors.multiply_add(builder, value, factor, sums[index])
    return sums


def _slide(
    builder: Any, shape: Shape, record: _Record, left: Value, right: Value, sums: list[Value]
) -> list[Value]:
    kind = sums[0].type
    weights = [
        emit_load(builder, at, kind) for at in vectors.spaced(builder, right, record.right_step, shape.span)
    ]
    places = (shape.rows - 1) * shape.advance + shape.span
    for place, address in enumerate(vectors.spaced(builder, left, record.left_step, places)):
        pixel = emit_load(builder, address, kind)
        for row in range(shape.rows):
            if 0 <= (tap := place - row * shape.advance) < shape.span:
                sums[row] = vectors.multiply_add(builder, pixel, weights[tap], sums[row])
    return sums


def _band(builder: Any, shape: Shape, height: int, record: _Record, band: Value, cursors: Value) -> None:
    left, right, target, table = words_at(builder, cursors, 4)
    kind, rows = vectors.number_type(shape.dtype, shape.lanes), height or shape.rows
    _, first_run, last_run, *offsets = words_at(builder, band, _BAND_WORDS + rows)
    lefts = [builder.add(left, offset) for offset in offsets]
    runs = builder.add(table, first_run), builder.add(table, last_run)
    with repeat(builder, record.repeats, [I64(0), right, target], record[-3:]) as (moved, right, target):

        def add_run(run: Value, *sums: Value) -> list[Value]:
            fetching.make_request(builder, cursors)
            left_start, right_start, terms = words_at(builder, run, _RUN_WORDS)

            def add_term(_: Value, left_at: Value, right_at: Value, *sums: Value) -> list[Value]:
                here = [builder.add(row, left_at) for row in lefts]
                following = builder.add(left_at, record.left_step), builder.add(right_at, record.right_step)
                return [*following, *_products(builder, shape, here, right_at, list(sums))]

            starts = builder.add(moved, left_start), builder.add(right, right_start)
            if height == _SLIDING:
                return _slide(builder, shape, record, builder.add(lefts[0], starts[0]), starts[1], list(sums))
            return fold(builder, terms, I64(0), -1, [*starts, *sums], add_term)[2:]

        sums = fold(builder, *runs, 8 * _RUN_WORDS, [kind(None)] * (rows * shape.vectors), add_run)
        with builder.if_else(builder.icmp_signed("!=", record.adds, I64(0))) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    totals = iter(sums)
                    for offset in words_at(builder, band, _BAND_WORDS + shape.rows + rows)[-rows:]:
                        address = builder.add(target, offset)
                        for _ in range(shape.vectors):
                            total = next(totals)
                            if adds:
                                total = vectors.add(builder, total, emit_load(builder, address, kind))
                            emit_store(builder, address, total)
                            address = builder.add(address, record.vector_step)


@functools.cache
def compiled(shape: Shape) -> Compiled:
    def emit(builder: Any, address: Value, cursors: Value) -> None:
        record = _Record(*words_at(builder, address, len(_Record._fields)))
        first, step = (
            builder.add(words_at(builder, cursors, 4)[-1], record.first_band),
            I64(8 * (_BAND_WORDS + 2 * shape.rows)),
        )
        with repeat(builder, record.bands, [first], [step]) as (band,):
            height = emit_load(builder, band, I64)
            with first_match(builder) as case:
                for rows in [*[_SLIDING] * (shape.span > 0), *range(shape.rows, 0, -1)]:
                    with case(builder.icmp_signed("==", height, I64(rows))):
                        _band(builder, shape, rows, record, band, cursors)

    return routine(emit, "multiply", shape)


class Region(NamedTuple):
    """Rows that sum the same terms. Each term stands for `Terms.length` of them."""

    left_rows: np.ndarray
    sums_rows: np.ndarray
    left_terms: np.ndarray
    right_terms: np.ndarray
    slides: bool = False  # then its rows come as whole bands of neighbours


class Terms(NamedTuple):
    """The innermost loop of a sum."""

    length: int
    left_step: int
    right_step: int


class Bands(NamedTuple):
    """Regions, as the kernel reads them: cut into bands of rows that fit the registers."""

    shape: Shape
    record: tuple[int, ...]
    runs: int  # of all the bands

    def multiply(
        self,
        script: Script,
        operands: Sequence[Strided],
        inner: Loop = (1, 0, 0, 0),
        outer: Sequence[Loop] = (),
        adds: bool = False,
    ) -> None:
        """The operands are left, right and the sums. Each band runs through the `inner` loop on its own.

        The vectors of a lanewise kernel are filters, which the sums have as their second axis.
        """
        script.runs += self.runs * math.prod(loop[0] for loop in (inner, *outer))
        vector_step = operands[-1].steps[1] if self.shape.lanewise else host.VECTOR_BYTES
        script.call(
            compiled(self.shape),
            [*operands, Strided(TABLE, 0)],
            [*self.record, vector_step, adds, *inner],
            [(*loop, 0) for loop in outer],
        )


def _runs(region: Region, terms: Terms, span: int) -> np.ndarray:
    """Terms that continue each other share a run."""
    left, right = region.left_terms, region.right_terms
    if region.slides:
        return np.array([left[::span], right[::span], np.full(len(left) // span, span)]).T
    starts = np.ones(len(left) + 1, bool)
    starts[1:-1] = (left[1:] - left[:-1] != terms.length * terms.left_step) | (
        right[1:] - right[:-1] != terms.length * terms.right_step
    )
    (edges,) = starts.nonzero()
    runs = np.array([left[edges[:-1]], right[edges[:-1]], (edges[1:] - edges[:-1]) * terms.length]).T
    if not len(runs) or (longest := runs[:, 2].max()) <= _LONGEST_RUN:
        return runs
    length = even_extent(longest, _LONGEST_RUN)
    pieces = runs[:, None] + np.outer(np.arange(0, longest, length), (terms.left_step, terms.right_step, -1))
    pieces[..., 2] = np.minimum(pieces[..., 2], length)
    return np.asarray(pieces[pieces[..., 2] > 0])


def bands(job: Job, shape: Shape, regions: Iterable[Region], terms: Terms) -> Bands:
    parts, total = [], 0
    for region in regions:
        runs, rows = _runs(region, terms, shape.span), len(region.left_rows)
        count = ceil_div(rows, shape.rows)
        edges = np.arange(count + 1) * rows // count
        members = edges[:-1, None] + np.arange(shape.rows)
        part = np.empty((count, _BAND_WORDS + 2 * shape.rows), np.int64)
        start = job.add(runs)
        part[:, 0], part[:, 1], part[:, 2] = edges[1:] - edges[:-1], start, start + 8 * runs.size
        part[:, _BAND_WORDS : -shape.rows] = region.left_rows.take(members, mode="clip")
        part[:, -shape.rows :] = region.sums_rows.take(members, mode="clip")
        if region.slides:
            part[:, 0] = _SLIDING
        parts.append(part)
        total += count * len(runs)
    table = np.concatenate(parts)
    table = table[table[:, -shape.rows].argsort()]  # so that memory is walked once, in order
    return Bands(shape, (job.add(table), len(table), terms.left_step, terms.right_step), total)


def offsets(axes: Iterable[np.ndarray]) -> np.ndarray:
    """Every sum of one entry of each axis, the last counting fastest."""
    total = np.zeros(1, np.int64)
    for axis in axes:
        total = (total[:, None] + axis).ravel()
    return total
