"""The filter's microkernel: a *block* of vectors of sums, a *pitch* apart, stays in registers.

Taps that are a pitch apart too form a *chunk*. Its weights stay in registers, and each vector of pixels is
loaded once for all the sums that it enters. A table lists the chunks, so no window is compiled in.

Symmetric weights may be *folded*: two pixels are added, and then multiplied once.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core.dtypes import FLOAT64
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.primitives.loops import advanced, changed_if, fold, repeat
from numcol.cpu.primitives.words import Word, variables
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, constant, splat
from numcol.jit.tables import words_at

BLOCK = 8  # so many sums hide the latency of two FMA units
# The kinds of chunk, in the order in which they are added: their taps, and whether each has its mirror image.
Kinds = Sequence[tuple[int, bool]]
PLAIN: Kinds = [(taps, False) for taps in (4, 3, 2, 1)]  # four have more than two products for each load
FOLDED: Kinds = [(taps, True) for taps in range(vectors.REGISTERS // 8, 0, -1)] + [(1, False)]
CHUNK_WORDS = 3  # its offsets in the weights and in the source, and that of its mirror image
Values = list[Value]


class Variant(NamedTuple):
    dtype: np.dtype
    has_sections: bool
    folds: bool
    target: np.dtype


class Record(NamedTuple):
    """It is followed by three `Loop`s, the outermost first."""

    source_pitch: Any
    target_pitch: Any
    weight_pitch: Any  # between a chunk's taps
    columns: Any  # of vectors, that lie side by side within a pitch
    # A *section* has the address of its chunks of each kind; the next one's ends them.
    sections: Any
    section_count: Any
    folded_sections: Any
    folded_count: Any
    taps: Any


class Loop(NamedTuple):
    """Its last block overlaps the one before. Only where there is none does it overrun its length."""

    length: Any  # the place of that among the cursors
    block: Any
    target_step: Any
    source_step: Any


def _add_section(
    builder: Any, record: Record, kinds: Kinds, section: Value, places: Values, sums: Values
) -> Values:
    """`places` are the weights and the source."""
    kind, edges = sums[0].type, words_at(builder, section, len(kinds) + 1)

    def add_chunk(taps: int, is_folded: bool, chunk: Value, *before: Value) -> Values:
        first, *cursors = map(builder.add, [*places, places[1]], words_at(builder, chunk, 2 + is_folded))
        weights, after = vectors.spaced(builder, first, record.weight_pitch, taps), list(before)
        factors = [splat(builder, emit_load(builder, at, kind.element), kind.count) for at in weights]
        loaded = []
        for index in range(BLOCK + taps - 1):
            loaded.append([emit_load(builder, at, kind) for at in cursors])
            cursors = [builder.add(at, record.source_pitch) for at in cursors]
            for tap, factor in enumerate(factors):
                row = index - (taps - 1 if is_folded else tap)
                if 0 <= row < BLOCK:
                    pixels = loaded[row + tap][0]
                    if is_folded:
                        pixels = builder.fadd(pixels, loaded[index - tap][1])
                    after[row] = vectors.multiply_add(builder, pixels, factor, after[row])
        return after

    for each, start, stop in zip(kinds, edges, edges[1:], strict=False):
        sums = fold(builder, start, stop, 8 * CHUNK_WORDS, sums, functools.partial(add_chunk, *each))
    return sums


def _sums(builder: Any, record: Record, variant: Variant, kinds: Kinds, places: Values) -> Values:
    """Sections are added in float64, so the error does not grow with their number."""
    kind = vectors.number_type(variant.dtype, vectors.lanes_of(variant.dtype))
    first, count = record[4:6] if kinds is PLAIN else record[6:8]
    if not variant.has_sections:
        return _add_section(builder, record, kinds, first, places, [kind(None)] * BLOCK)
    wide = vectors.number_type(FLOAT64, kind.count)
    totals = vectors.spaced(
        builder, variables(builder, *[0] * (BLOCK * kind.count)).value, I64(8 * kind.count), BLOCK
    )
    with repeat(builder, count, [first], [I64(8 * len(kinds))]) as (section,):
        parts = _add_section(builder, record, kinds, section, places, [kind(None)] * BLOCK)
        for at, part in zip(totals, parts, strict=True):
            emit_store(builder, at, builder.fadd(emit_load(builder, at, wide), builder.fpext(part, wide)))
    return [builder.fptrunc(emit_load(builder, at, wide), kind) for at in totals]


def _are_symmetric(builder: Any, weights: Value, taps: Value, dtype: np.dtype) -> Value:
    size, bits = dtype.itemsize, ir.IntType(8 * dtype.itemsize)
    stop = builder.add(weights, builder.mul(builder.lshr(taps, I64(1)), I64(size)))

    def compare(at: Value, mirror: Value, so_far: Value) -> Values:
        equal = builder.icmp_signed("==", *(emit_load(builder, each, bits) for each in (at, mirror)))
        return [builder.sub(mirror, I64(size)), builder.and_(so_far, equal)]

    last = builder.add(weights, builder.mul(builder.sub(taps, I64(1)), I64(size)))
    return fold(builder, weights, stop, size, [last, ir.IntType(1)(1)], compare)[1]


def _not_finite(builder: Any, vector: Value) -> Value:
    return builder.fcmp_unordered("uno", *[builder.fsub(vector, vector)] * 2)


def _folded_sums(builder: Any, record: Record, variant: Variant, symmetric: Value, places: Values) -> Values:
    """Two pixels may overflow where their products do not, so a sum that is not finite is made again."""
    kind = vectors.number_type(variant.dtype, vectors.lanes_of(variant.dtype))
    unknown = [constant(kind, np.nan)] * BLOCK
    sums = changed_if(builder, symmetric, unknown, lambda: _sums(builder, record, variant, FOLDED, places))
    mask = builder.bitcast(_not_finite(builder, functools.reduce(builder.fadd, sums)), ir.IntType(kind.count))

    def again() -> Values:
        plain = _sums(builder, record, variant, PLAIN, places)
        return [
            builder.select(_not_finite(builder, old), new, old) for old, new in zip(sums, plain, strict=True)
        ]

    return changed_if(builder, builder.icmp_unsigned("!=", mask, mask.type(0)), sums, again)


@microkernel
def kernel(builder: Any, address: Value, cursors: Value, variant: Variant) -> None:
    """The cursors are the target, the source and the weights, and then the loops' lengths."""
    count, each = len(Record._fields), len(Loop._fields)
    words = words_at(builder, address, count + 3 * each)
    record = Record(*words[:count])
    loops = [Loop(*words[at : at + each]) for at in range(count, len(words), each)]
    *places, weights = words_at(builder, cursors, 3)
    lengths = [Word(builder, cursors)[Word(builder, loop.length)] for loop in loops]
    turns = [length.in_steps(Word(builder, loop.block)) for length, loop in zip(lengths, loops, strict=True)]
    symmetric = variant.folds and _are_symmetric(builder, weights, record.taps, variant.dtype)
    with contextlib.ExitStack() as stack:
        for loop, length, times in zip(loops, lengths, turns, strict=True):
            last = (length - Word(builder, loop.block)).at_least(0)
            (at,) = stack.enter_context(repeat(builder, times.value, [I64(0)], [loop.block]))
            places = advanced(builder, places, loop[2:], Word(builder, at).at_most(last).value)
        steps = [
            I64(vectors.lanes_of(variant.dtype) * each.itemsize) for each in (variant.target, variant.dtype)
        ]
        target, source = stack.enter_context(repeat(builder, record.columns, places, steps))
        if variant.folds:
            sums = _folded_sums(builder, record, variant, symmetric, [weights, source])
        else:
            sums = _sums(builder, record, variant, PLAIN, [weights, source])
        for total in sums:
            emit_store(builder, target, vectors.encode(builder, total, variant.dtype, variant.target))
            target = builder.add(target, record.target_pitch)
