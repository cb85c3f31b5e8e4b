"""The microkernel that gathers: it reduces every tap of a block of pixels in registers, and stores them once.

Its list, in the table, gives each tap's offset in the columns. Near the edge of the image only some pixels of
a block have a given tap, and a mask says which. With a stride of two, the even and the odd pixels are two
*phases*, each with a list of its own, and are interleaved before they are stored.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.strided.microkernels import Args, load_fill_bits, prefetch
from numcol.cpu.primitives.loops import first_match, fold, in_blocks, nest
from numcol.cpu.primitives.simd import as_count, keep_lanes, store_in_order
from numcol.jit import casts, host
from numcol.jit.memory import emit_load
from numcol.jit.primitives import I64, Value, resize, shuffle, splat
from numcol.jit.tables import words_at


class Tap(NamedTuple):
    """Offsets in bytes."""

    source: int
    mask: int  # in the table
    weight: int
    fetch: int  # the source offset from which to prefetch


_TAP_BYTES = 8 * len(Tap._fields)


def tap_lists(phases: Sequence[np.ndarray]) -> np.ndarray:
    """For each phase, the length of its list in bytes, and then the list: its taps, as rows."""
    return np.concatenate([part for taps in phases for part in ([taps.nbytes], taps.ravel())])


def block_widths(reduction: Reduction) -> list[int]:
    """The pixels of one phase in each block that is compiled. Four vectors hide an addition's latency."""
    lengths = 4 * host.VECTOR_BYTES, 2 * host.VECTOR_BYTES, host.VECTOR_BYTES, min(host.VECTOR_BYTES, 32)
    size = max(reduction.accumulator.itemsize, reduction.result.itemsize)
    return [length // size for length in dict.fromkeys(lengths)]


def _phase(
    builder: Any,
    args: Args,
    reduction: Reduction,
    masked: bool,
    lanes: int,
    taps: Value,
    cols: Value,
    at: Value,
) -> tuple[list[Value], Value]:
    """The totals and counts of the block from pixel `at` on, and the end of its list of `taps`."""
    size, identity = reduction.accumulator.itemsize, casts.identity(reduction, lanes)
    integers = ir.VectorType(casts.bits_type(reduction.accumulator), lanes)
    source = builder.add(cols, builder.mul(at, I64(reduction.source.itemsize)))
    masks = builder.add(args.table, builder.mul(at, I64(size)))

    def kept(value: Value, mask: Value | None) -> Value:
        other = identity if reduction.identity else None
        return value if mask is None else keep_lanes(builder, value, mask, other)

    def add(entry: Value, total: Value, count: Value) -> list[Value]:
        tap = Tap._make(words_at(builder, entry, len(Tap._fields)))
        address = builder.add(source, tap.source)
        fetched = address if masked else builder.add(source, tap.fetch)
        prefetch(builder, args, 1, fetched, lanes * reduction.source.itemsize)
        bits = emit_load(builder, address, ir.VectorType(casts.bits_type(reduction.source), lanes))
        value = casts.tap_value(builder, bits, reduction)
        mask = emit_load(builder, builder.add(masks, tap.mask), integers) if masked else None
        if reduction.weighted:
            weight = emit_load(builder, builder.add(args.addresses[2], tap.weight), identity.type.element)
            weights = splat(builder, weight, lanes)
            value, count = casts.weighted(builder, value, weights), builder.fadd(count, kept(weights, mask))
        elif masked:
            count = builder.sub(count, mask)  # a set mask is -1
        return [casts.combine(builder, total, kept(value, mask), reduction), count]

    length, first = emit_load(builder, taps, I64), builder.add(taps, I64(8))
    end = builder.add(first, length)
    initial = identity, identity if reduction.weighted else integers(None)
    total, count = fold(builder, first, end, _TAP_BYTES, initial, add)
    if not reduction.weighted:
        if not masked:
            count = splat(builder, resize(builder, builder.udiv(length, I64(_TAP_BYTES)), 8 * size), lanes)
        count = as_count(builder, count, reduction)
    return [total, count], end


def _cover(builder: Any, args: Args, reduction: Reduction, masked: bool, phases: int, lanes: int) -> None:
    pixels, size = phases * lanes, reduction.result.itemsize
    fill = splat(builder, load_fill_bits(builder, args, reduction), pixels)
    interleaved = [lane // phases + lane % phases * lanes for lane in range(pixels)]
    last = builder.sub(args.run, I64(lanes))
    with nest(builder, args.loops, args.addresses[:2]) as (target, source):

        def block(at: Value) -> Value:
            return builder.add(target, builder.mul(at, I64(phases * size)))

        # The last block overlaps the one before, so it loads the old pixels before that one is stored.
        old_last = emit_load(builder, block(last), fill.type) if reduction.accumulate else None
        with in_blocks(builder, args.run, lanes) as at:
            parts, taps = [], builder.add(args.table, args.taps)
            for _ in range(phases):
                part, taps = _phase(builder, args, reduction, masked, lanes, taps, source, at)
                parts.append(part)
            total, count = (
                shuffle(builder, *pair, interleaved) for pair in zip(parts[0], parts[-1], strict=True)
            )
            old = None
            if reduction.accumulate:
                is_last = builder.icmp_signed("==", at, last)
                old = builder.select(is_last, old_last, emit_load(builder, block(at), fill.type))
            bits = casts.finish(builder, total, count if reduction.counted else None, old, fill, reduction)
            prefetch(builder, args, 0, block(at), pixels * size)
            store_in_order(builder, block(at), bits)


def gather(builder: Any, args: Args, reduction: Reduction, masked: bool, phases: int) -> None:
    """The run counts the pixels of one phase, at least as many as the narrowest block has."""
    with first_match(builder) as case:
        for lanes in block_widths(reduction):
            with case((args.run, ">=", lanes)):
                _cover(builder, args, reduction, masked, phases, lanes)
