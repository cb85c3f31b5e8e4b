"""The filter's microkernel: a *block* of vectors of sums, a *pitch* apart, stays in registers.

Taps that are a pitch apart too form a *chunk*. Its weights stay in registers, and each vector of pixels is
loaded once for all the sums that it enters. A table lists the chunks, so no window is compiled in.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.dtypes import FLOAT64
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.primitives.loops import advanced, fold, repeat
from numcol.cpu.primitives.words import Word, variables
from numcol.jit import host
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, splat
from numcol.jit.tables import words_at

BLOCK = 8  # so many sums hide the latency of two FMA units
LONGEST_CHUNK = 4  # then there are more than two products for each load
CHUNK_BYTES = 16  # its offsets in the source and in the weights
Values = list[Value]


class Record(NamedTuple):
    """It is followed by three `Loop`s, the outermost first."""

    source_pitch: Any
    target_pitch: Any
    weight_pitch: Any  # between a chunk's taps
    columns: Any  # of vectors, that lie side by side within a pitch
    # A *section* has the address of its chunks of each length, the longest first; the next one's ends them.
    sections: Any
    section_count: Any


class Loop(NamedTuple):
    """Its last block overlaps the one before. Only where there is none does it overrun its length."""

    length: Any  # the place of that among the cursors
    block: Any
    target_step: Any
    source_step: Any


def _add_section(
    builder: Any, record: Record, section: Value, source: Value, weights: Value, sums: Sequence[Value]
) -> Values:
    kind, edges = sums[0].type, words_at(builder, section, LONGEST_CHUNK + 1)
    for taps, start, stop in zip(range(LONGEST_CHUNK, 0, -1), edges, edges[1:], strict=False):

        def add_chunk(chunk: Value, *before: Value, taps: int = taps) -> Values:
            at, first = map(builder.add, (source, weights), words_at(builder, chunk, 2))
            places, after = vectors.spaced(builder, first, record.weight_pitch, taps), list(before)
            factors = [splat(builder, emit_load(builder, place, kind.element), kind.count) for place in places]
            for index in range(BLOCK + taps - 1):
                pixels, at = emit_load(builder, at, kind), builder.add(at, record.source_pitch)
                for tap, factor in enumerate(factors):
                    if 0 <= index - tap < BLOCK:
                        after[index - tap] = vectors.multiply_add(builder, pixels, factor, after[index - tap])
            return after

        sums = fold(builder, start, stop, CHUNK_BYTES, sums, add_chunk)
    return list(sums)


def _long_sums(builder: Any, record: Record, source: Value, weights: Value, zeros: Values) -> Values:
    """The sections' sums are added in float64, so the error does not grow with their number."""
    kind = zeros[0].type
    wide = vectors.number_type(FLOAT64, kind.count)
    totals = variables(builder, *[0] * (BLOCK * kind.count))
    places = vectors.spaced(builder, totals.value, I64(8 * kind.count), BLOCK)
    with repeat(builder, record.section_count, [record.sections], [I64(8 * LONGEST_CHUNK)]) as (section,):
        for at, part in zip(places, _add_section(builder, record, section, source, weights, zeros), strict=True):
            emit_store(builder, at, builder.fadd(emit_load(builder, at, wide), builder.fpext(part, wide)))
    return [builder.fptrunc(emit_load(builder, at, wide), kind) for at in places]


@microkernel
def kernel(builder: Any, address: Value, cursors: Value, dtype: np.dtype, has_sections: bool) -> None:
    """The cursors are the target, the source and the weights, and then the loops' lengths."""
    count, each = len(Record._fields), len(Loop._fields)
    words = words_at(builder, address, count + 3 * each)
    record, loops = Record(*words[:count]), [Loop(*words[at : at + each]) for at in range(count, len(words), each)]
    *places, weights = words_at(builder, cursors, 3)
    lengths = [Word(builder, cursors)[Word(builder, loop.length)] for loop in loops]
    turns = [length.in_steps(Word(builder, loop.block)) for length, loop in zip(lengths, loops, strict=True)]
    zeros = [vectors.number_type(dtype, vectors.lanes_of(dtype))(None)] * BLOCK
    with contextlib.ExitStack() as stack:
        for loop, length, times in zip(loops, lengths, turns, strict=True):
            last = (length - Word(builder, loop.block)).at_least(0)
            (at,) = stack.enter_context(repeat(builder, times.value, [I64(0)], [loop.block]))
            places = advanced(builder, places, loop[2:], Word(builder, at).at_most(last).value)
        target, source = stack.enter_context(repeat(builder, record.columns, places, [I64(host.VECTOR_BYTES)] * 2))
        if has_sections:
            sums = _long_sums(builder, record, source, weights, zeros)
        else:
            sums = _add_section(builder, record, record.sections, source, weights, zeros)
        for total in sums:
            emit_store(builder, target, total)
            target = builder.add(target, record.target_pitch)
