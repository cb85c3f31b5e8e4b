"""Prefetches the next tile's memory while the microkernel works on this one.

A tile's pieces are too many and too short for the hardware's prefetcher. So they are listed, cut into
*requests* of a few cache lines, and the microkernel issues one request before each run of products.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.primitives.loops import repeat
from numcol.jit.host import LINE
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import emit_word, words_at

# Words that the interpreter keeps before a call's cursors: the addresses of the next request, of the end of
# the list, and of the next tile's buffers.
NEXT, END, BASES = -1, -2, -3
REQUEST_WORDS = 3  # buffer, offset, lines
_MOST_LINES = 16  # in a request: no core has many more misses in flight
_MOST_BYTES = 256 << 10  # for a tile: more would evict what is in use


class Ranges(NamedTuple):
    """Pieces of one buffer, all of one length."""

    buffer: int
    starts: np.ndarray
    lines: int


def ranges_of(buffer: int, offset: int, shape: Sequence[int], steps: Sequence[int]) -> list[Ranges]:
    """The contiguous pieces of a strided box, or none if it is too large."""
    length, starts = 1, np.array([offset])
    for step, size in sorted(zip(steps, shape, strict=True), key=lambda axis: abs(axis[0])):
        starts += min(step, 0) * (size - 1)
        if abs(step) < length + LINE:
            length += abs(step) * (size - 1)
        elif len(starts) * size * LINE > _MOST_BYTES:
            return []
        elif size > 1:
            starts = np.add.outer(np.arange(size) * abs(step), starts).ravel()
    lines = ceil_div(length, LINE) + (length > LINE)  # a long piece seldom starts on a line
    return [Ranges(buffer, starts, lines)] if len(starts) * lines * LINE <= _MOST_BYTES else []


def lines_per_request(ranges: Iterable[Ranges], runs: int) -> int:
    """Spreads the requests over all the `runs` of a tile."""
    return min(_MOST_LINES, sum(len(each.starts) * each.lines for each in ranges) // runs + 1)


def requests(ranges: Iterable[Ranges], most_lines: int) -> np.ndarray:
    parts = [np.zeros((0, REQUEST_WORDS), np.int64)]
    for buffer, starts, lines in ranges:
        firsts = np.arange(0, lines, most_lines)
        part = np.empty((len(starts), len(firsts), REQUEST_WORDS), np.int64)
        part[..., 0], part[..., 1] = buffer, starts[:, None] + firsts * LINE
        part[..., 2] = np.minimum(lines - firsts, most_lines)
        parts.append(part.reshape(-1, REQUEST_WORDS))
    return np.concatenate(parts)


def make_request(builder: Any, cursors: Value) -> None:
    state = builder.add(cursors, I64(8 * NEXT))
    request = emit_load(builder, state, I64)
    with builder.if_then(builder.icmp_signed("!=", request, emit_word(builder, cursors, I64(END)))):
        buffer, offset, lines = words_at(builder, request, REQUEST_WORDS)
        emit_store(builder, state, builder.add(request, I64(8 * REQUEST_WORDS)))
        base = emit_word(builder, emit_word(builder, cursors, I64(BASES)), buffer)
        with repeat(builder, lines, [builder.add(base, offset)], [I64(LINE)]) as (line,):
            fetch_line(builder, line, level=2)
