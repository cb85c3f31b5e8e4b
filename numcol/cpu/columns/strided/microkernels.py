"""Microkernels that work along runs of contiguous elements.

A run is covered by whole vectors, the last of which ends where the run ends and so overlaps the one before.
That needs no masks and touches nothing outside the run. The last vector is computed first, so that a
microkernel which reads its target gives the overlap the same value twice.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.strided.instructions import ELEMENT, UNROLLED_RUNS, UNROLLED_TURNS
from numcol.cpu.primitives.loops import Loops, advanced, first_match, nest, repeat
from numcol.cpu.primitives.simd import store_in_order, store_streamed
from numcol.jit import casts
from numcol.jit.host import LINE, VECTOR_BYTES
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I64, Value, splat

# From here on, a copy spends a few more stores on its ends so that none in between splits a cache line.
_LONG_RUN = 8 * LINE
LEAST_PREFETCHED = 16  # narrower vectors would spend more on prefetching than on moving
STREAMED_WORD, STREAMED_VECTOR = 4, 16  # the narrowest store that bypasses the cache, and the usual one


class Args(NamedTuple):
    """A microkernel's arguments: an `Instruction`'s fields as LLVM values."""

    run: Value
    loops: Loops
    addresses: list[Value]  # target, source, extra
    ahead: list[Value]  # the prefetch distances of the target and the source
    table: Value
    taps: Value


# (lanes, *addresses) to the vector that goes to the target
Compute = Callable[..., Value]


def prefetch(builder: Any, args: Args, side: int, address: Value, length: int = 1) -> None:
    """Prefetches `length` bytes ahead of an address in the target (side 0) or the source (1)."""
    for offset in range(0, length, LINE):
        fetch_line(builder, builder.add(builder.add(address, args.ahead[side]), I64(offset)), side == 0)


def _vector_loop(
    builder: Any,
    args: Args,
    sizes: Sequence[int],
    compute: Compute,
    widest: int,
    tuned: bool,
    fetched: Sequence[int] = (),
) -> None:
    """Stores `compute` along every run, in a vector width that is picked once, outside the loops.

    `sizes` are the operands' element sizes, and `widest` the most lanes. A `tuned` microkernel has unrolled
    code for every short length. The operands in `fetched` are prefetched.
    """

    steps = [I64(size) for size in sizes]

    def fetch(addresses: list[Value], elements: int) -> None:
        for side in fetched:
            if elements * sizes[side] >= LEAST_PREFETCHED:
                prefetch(builder, args, side, addresses[side], elements * sizes[side])

    def cover(lanes: int, vectors: int | None) -> None:
        before_last = builder.sub(args.run, I64(lanes))
        with nest(builder, args.loops, args.addresses[: len(sizes)]) as first:
            last = first if vectors == 1 else advanced(builder, first, steps, before_last)
            tail = compute(lanes, *last)
            if vectors is None:
                times = builder.udiv(builder.sub(args.run, I64(1)), I64(lanes))
                with repeat(builder, times, first, [I64(lanes * size) for size in sizes]) as here:
                    fetch(here, lanes)
                    store_in_order(builder, here[0], compute(lanes, *here))
                fetch(advanced(builder, last, steps, I64(lanes - 1)), lanes)
            else:
                fetch(first, lanes * vectors)
                for index in range(vectors - 1):
                    here = advanced(builder, first, steps, I64(index * lanes))
                    store_in_order(builder, here[0], compute(lanes, *here))
            store_in_order(builder, last[0], tail)

    # (the shortest run, lanes, vectors or None for a loop), longest first
    shapes: list[tuple[int, int, int | None]] = []
    if tuned:
        shapes += [(4 * widest + 1, max(widest, LINE // sizes[0]), None)]
        shapes += [((vectors - 1) * widest + 1, widest, vectors) for vectors in (4, 3)]
        for lanes in reversed([1 << power for power in range(widest.bit_length())]):
            shapes += [(lanes + 1, lanes, 2), (lanes, lanes, 1)]
    else:
        shapes += [(lanes + 1, lanes, None) for lanes in sorted({widest, min(widest, 4), 1}, reverse=True)]
        shapes += [(1, 1, 1)]
    with first_match(builder) as case:
        for index, (shortest, lanes, vectors) in enumerate(shapes):
            if all(shortest < longer for longer, _, _ in shapes[:index]):
                with case((args.run, ">=", shortest)):
                    cover(lanes, vectors)


def _copy_bytes(builder: Any, args: Args, operands: int, compute: Compute) -> None:
    def move(addresses: list[Value], offset: Value) -> None:
        here = [builder.add(address, offset) for address in addresses]
        store_in_order(builder, here[0], compute(LINE, *here))

    with first_match(builder) as case:
        with case((args.run, ">=", _LONG_RUN)):
            last = builder.sub(args.run, I64(LINE))
            with nest(builder, args.loops, args.addresses[:operands]) as first:
                move(first, I64(0))
                head = builder.and_(builder.neg(first[0]), I64(LINE - 1))
                lines = builder.udiv(builder.sub(args.run, head), I64(LINE))
                with repeat(builder, lines, [head], [I64(LINE)]) as (at,):
                    for side in (0, 1):
                        prefetch(builder, args, side, builder.add(first[side], at))
                    move(first, at)
                move(first, last)
        with case():
            _vector_loop(builder, args, [1] * operands, compute, VECTOR_BYTES, tuned=True, fetched=[0])


def _bytes(builder: Any, address: Value, count: int) -> Value:
    return emit_load(builder, address, ir.VectorType(I64, count // 8) if count > 8 else ir.IntType(8 * count))


def copy(builder: Any, args: Args) -> None:
    """The run counts bytes."""
    _copy_bytes(builder, args, 2, lambda count, target, source: _bytes(builder, source, count))


def copy_unrolled(builder: Any, args: Args) -> None:
    """As `copy`, with straight code for a few short runs."""
    (turns, *steps), *outer = args.loops
    with first_match(builder) as case:
        for run, count in itertools.product(UNROLLED_RUNS, UNROLLED_TURNS):
            with (
                case((args.run, "==", run), (turns, "==", count)),
                nest(builder, outer, args.addresses[:2]) as first,
            ):
                prefetch(builder, args, 0, first[0], run * count)
                for index in range(count):
                    target, source = advanced(builder, first, steps, I64(index))
                    emit_store(builder, target, _bytes(builder, source, run))
        with case():
            copy(builder, args)


def copy_from_afar(builder: Any, args: Args) -> None:
    """As `copy`, from runs that the processor cannot foresee: it prefetches even the shortest."""

    def compute(count: int, target: Value, source: Value) -> Value:
        prefetch(builder, args, 1, source, count)
        return _bytes(builder, source, count)

    _copy_bytes(builder, args, 2, compute)


def copy_elements(builder: Any, args: Args, itemsize: int) -> None:
    """One for each turn of the loops."""
    with nest(builder, args.loops, args.addresses[:2]) as (target, source):
        emit_store(builder, target, _bytes(builder, source, itemsize))


def copy_masked(builder: Any, args: Args) -> None:
    """Copies the bytes that are set in `extra`, and zeroes the others. The run counts bytes."""

    def compute(count: int, target: Value, source: Value, mask: Value) -> Value:
        return builder.and_(_bytes(builder, source, count), _bytes(builder, mask, count))

    _copy_bytes(builder, args, 3, compute)


def fill(builder: Any, args: Args, itemsize: int) -> None:
    """Broadcasts the one element at the source."""
    element = emit_load(builder, args.addresses[1], ir.IntType(8 * itemsize))

    def compute(lanes: int, target: Value) -> Value:
        return element if lanes == 1 else splat(builder, element, lanes)

    widest = VECTOR_BYTES // itemsize if itemsize < 16 else 1
    _vector_loop(builder, args, (itemsize,), compute, widest, tuned=False)


def stream(builder: Any, args: Args) -> None:
    """Copies with non-temporal stores. The run counts bytes, in whole words.

    The processor combines these stores into whole lines as long as no ordinary store comes between them, so
    even the ends of a run are streamed, a word at a time.
    """

    def part(start: Value, stop: Value, size: int, times: int = 1) -> Value:
        """Copies as many groups of `times` pieces as fit, and returns where they end."""
        groups = builder.udiv(builder.sub(stop, start), I64(size * times))
        with (
            builder.if_then(builder.icmp_signed(">", groups, I64(0))),
            repeat(builder, groups, [start], [I64(size * times)]) as (group,),
        ):
            if times > 1:
                prefetch(builder, args, 1, builder.add(source, group))
            for index in range(times):
                at = builder.add(group, I64(index * size))
                value = _bytes(builder, builder.add(source, at), size)
                store_streamed(builder, builder.add(target, at), value, size)
        return builder.add(start, builder.mul(groups, I64(size * times)))

    with nest(builder, args.loops, args.addresses[:2]) as (target, source):
        done = part(I64(0), builder.and_(builder.neg(target), I64(STREAMED_VECTOR - 1)), STREAMED_WORD)
        done = part(done, args.run, STREAMED_VECTOR, LINE // STREAMED_VECTOR)
        part(part(done, args.run, STREAMED_VECTOR), args.run, STREAMED_WORD)


def _numbers(builder: Any, address: Value, reduction: Reduction, lanes: int, one: bool = False) -> Value:
    """Loads a vector of accumulators, or broadcasts `one`."""
    element = casts.number_type(reduction.accumulator)
    if one:
        return splat(builder, emit_load(builder, address, element), lanes)
    return emit_load(builder, address, ir.VectorType(element, lanes))


def _widest(reduction: Reduction) -> int:
    return VECTOR_BYTES // reduction.accumulator.itemsize


def reduce(builder: Any, args: Args, reduction: Reduction, one_weight: bool) -> None:
    """Reduces entries of the columns into accumulators, times the weights in `extra` if there are any."""

    def compute(lanes: int, totals: Value, taps: Value, weights: Value = None) -> Value:
        bits = emit_load(builder, taps, ir.VectorType(casts.bits_type(reduction.source), lanes))
        value = casts.tap_value(builder, bits, reduction)
        if reduction.weighted:
            value = casts.weighted(builder, value, _numbers(builder, weights, reduction, lanes, one_weight))
        return casts.combine(builder, _numbers(builder, totals, reduction, lanes), value, reduction)

    size = reduction.accumulator.itemsize
    sizes = [size, reduction.source.itemsize, 0 if one_weight else size][: 2 + reduction.weighted]
    _vector_loop(builder, args, sizes, compute, _widest(reduction), tuned=True, fetched=[1])


def merge(builder: Any, args: Args, reduction: Reduction, one_value: bool, tuned: bool = False) -> None:
    """Reduces the accumulators in `extra` into the target's."""

    def compute(lanes: int, totals: Value, unused: Value, values: Value) -> Value:
        value = _numbers(builder, values, reduction, lanes, one_value)
        return casts.combine(builder, _numbers(builder, totals, reduction, lanes), value, reduction)

    size = reduction.accumulator.itemsize
    _vector_loop(builder, args, (size, 0, 0 if one_value else size), compute, _widest(reduction), tuned)


def load_fill_bits(builder: Any, args: Args, reduction: Reduction) -> Value:
    return emit_load(builder, builder.add(args.table, I64(ELEMENT[1])), casts.bits_type(reduction.result))


def epilogue(builder: Any, args: Args, reduction: Reduction) -> None:
    """Turns accumulators, with their counts in `extra`, into pixels."""
    fill_bits = load_fill_bits(builder, args, reduction)

    def compute(lanes: int, pixels: Value, totals: Value, counts: Value = None) -> Value:
        count = _numbers(builder, counts, reduction, lanes) if reduction.counted else None
        kind = ir.VectorType(fill_bits.type, lanes)
        old = emit_load(builder, pixels, kind) if reduction.accumulate else None
        total = _numbers(builder, totals, reduction, lanes)
        return casts.finish(builder, total, count, old, splat(builder, fill_bits, lanes), reduction)

    size = reduction.accumulator.itemsize
    sizes = [reduction.result.itemsize, size, size][: 2 + reduction.counted]
    widest = min(_widest(reduction), 2 * VECTOR_BYTES // reduction.result.itemsize)
    _vector_loop(builder, args, sizes, compute, widest, tuned=False, fetched=[0])
