"""Sums the taps of one axis directly, over rows of spectra. For a short window that beats two more FFTs."""

from typing import Any

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.fft.slabs import Slabs
from numcol.cpu.primitives.loops import fold
from numcol.cpu.primitives.words import Word, counting
from numcol.cpu.runtime.workers import in_parallel
from numcol.internals.numpy import address_of
from numcol.jit import host
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, shuffle
from numcol.ops.conv.costs import SUMMED_ROWS


def _emit_rows(builder: Any, first: Word, weights: Word, record: Word, kind: Any) -> None:
    """For one vector of bins in `SUMMED_ROWS` rows. Real and imaginary weights have sums of their own."""
    row_step, tap_step, taps = record[4], record[5], record[6]

    def add_tap(tap: Value, *sums: Value) -> list[Value]:
        offset = Word(builder, tap) * tap_step
        weight = emit_load(builder, (weights + offset).value, kind)
        parts = [
            shuffle(builder, weight, weight, (n & ~1 | odd for n in range(kind.count))) for odd in (0, 1)
        ]
        rows = (emit_load(builder, (row + offset).value, kind) for row in starts)
        products = ((row, part) for row in rows for part in parts)
        return [
            vectors.multiply_add(builder, *pair, total) for pair, total in zip(products, sums, strict=True)
        ]

    starts = [first + row_step * row for row in range(SUMMED_ROWS)]
    sums = fold(builder, I64(0), taps.value, 1, [kind(None)] * 2 * SUMMED_ROWS, add_tap)
    for row, real, imaginary in zip(starts, sums[::2], sums[1::2], strict=True):
        emit_store(builder, row.value, builder.fadd(real, vectors.times_i(builder, imaginary)))


@microkernel
def _kernel(builder: Any, address: Value, pointers: Value, dtype: np.dtype) -> None:
    """A strip of bins goes down all the rows while it is in the first-level cache."""
    record, arrays = Word(builder, address), Word(builder, pointers)
    blocks_bytes, block_step, width, rows_bytes, row_step = (record[at] for at in range(5))
    whole = width - width % host.VECTOR_BYTES
    with counting(blocks_bytes, 0, block_step) as block:
        for start, stop, lanes in (0, whole, vectors.lanes_of(dtype)), (whole, width, 1):
            with (
                counting(stop, start, lanes * dtype.itemsize) as strip,
                counting(rows_bytes, 0, row_step * SUMMED_ROWS) as row,
            ):
                first, kind = arrays[0] + block + strip + row, vectors.number_type(dtype, lanes)
                _emit_rows(builder, first, arrays[1] + strip, record, kind)


def correlate(spectra: np.ndarray, weights: np.ndarray, axis: int, dilation: int, slabs: Slabs) -> None:
    """In place, into the first rows: a multiple of `SUMMED_ROWS`. Both arrays are dense, with like rows."""
    row, length, span = spectra.strides[axis], spectra.shape[axis], weights.shape[axis]
    strip = round_up(ceil_div(row, max(spectra.size // slabs.points, 1)), host.LINE)
    run = _kernel(spectra.dtype).call

    def some_bins(start: int) -> None:
        rows = (length - span + 1) * row, row, dilation * row, ceil_div(span, dilation)
        ends = address_of(spectra) + start, address_of(weights) + start
        words = np.array([*ends, spectra.nbytes, length * row, min(strip, row - start), *rows], np.int64)
        run(address_of(words) + 8 * len(ends), address_of(words))

    in_parallel(some_bins, range(0, row, strip), slabs.threads)
