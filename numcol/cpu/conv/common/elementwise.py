"""Microkernels that work element by element on strided boxes: a target, and any number of sources.

The innermost loop follows the target's memory. Where a lone source lies the other way, blocks of four by a
vector are transposed in registers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim, coalesce
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import ONCE, Commands, Strided, loop_words, zeros
from numcol.cpu.primitives import simd
from numcol.cpu.primitives.loops import Loops, advanced, all_hold, first_match, fold, loops_in, nest, repeat
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import casts
from numcol.jit.arithmetic import working
from numcol.jit.memory import emit_load, emit_store, fetch_line
from numcol.jit.primitives import I64, Value, constant, resize, shuffle, splat
from numcol.jit.tables import words_at
from numcol.ops.program import IMAGE, RESULT, WEIGHT

OWN_LOOPS = 3  # in the microkernel; the interpreter runs the rest
_MOST_LANES = 16  # the code that gathers them grows with their number
SIDE = 4  # of the narrowest vector, and of a transposed block
_RUNS_AHEAD = 24
_BAND = 128  # rows of the source, whose lines stay in the first-level cache while they are transposed

Compute = Callable[..., Value]  # from the sources' bits to the target's


class Conversion(NamedTuple):
    source: np.dtype
    target: np.dtype  # one that kernels multiply, and that can hold the source
    rounding: str | None = None
    conjugated: bool = False

    @property
    def only_copies(self) -> bool:
        return self == (self.source, self.source, None, False)


def sweep(
    builder: Any, loops: Loops, cursors: list[Value], kinds: Sequence[np.dtype], compute: Compute,
    widest: int, together: int = 1,
) -> None:  # fmt: skip
    """Whole vectors, then narrow ones, then single elements: none twice, so the target may be a source.
    `kinds` are the dtypes of the target and of the sources. Dense runs start with so many vectors
    `together`: a core cannot look past the long chain of one, to overlap it with the next."""
    (run, *steps), *outer = loops

    def cover(first: list[Value], start: Value, lanes: int, packed: bool) -> Value:
        def move(at: Value) -> list[Value]:
            if packed:
                target, *sources = advanced(builder, first, [I64(kind.itemsize) for kind in kinds], at)
                pairs = zip(sources, kinds[1:], strict=True)
                bits = [emit_load(builder, source, vectors.bits_type(kind, lanes)) for source, kind in pairs]
                emit_store(builder, target, compute(*bits))
            else:
                target, *sources = advanced(builder, first, steps, at)
                triples = zip(sources, steps[1:], kinds[1:], strict=True)
                bits = [vectors.load_spaced(builder, *source, lanes) for source in triples]
                vectors.store_spaced(builder, target, steps[0], compute(*bits))
            return []

        stop = builder.and_(run, I64(-lanes))
        fold(builder, start, stop, lanes, [], move)
        return stop

    packed = all_hold(builder, [(step, "==", kind.itemsize) for step, kind in zip(steps, kinds, strict=True)])
    with nest(builder, outer, cursors) as first:
        with builder.if_then(packed):
            start = cover(first, I64(0), together * widest, True) if together > 1 else I64(0)
            cover(first, start, widest, True)
        start = builder.select(packed, builder.and_(run, I64(-widest)), I64(0))
        start = cover(first, start, widest, False)
        with builder.if_then(builder.icmp_signed("!=", start, run)):
            for lanes in SIDE, 1:
                if lanes < widest:
                    start = cover(first, start, lanes, False)


def _copy_runs(
    builder: Any, loops: Loops, cursors: list[Value], sizes: Sequence[int], load: Compute, lanes: int
) -> None:
    """Runs of at least `lanes`, whose last vector overlaps the one before. `sizes` are the two steps."""
    (run, *_), *outer = loops
    steps, last = [*map(I64, sizes)], builder.sub(run, I64(lanes))
    stop = builder.and_(builder.sub(run, I64(1)), I64(-lanes))
    # Short runs far apart are no stream to the hardware. This is the one some dozens of runs later.
    (count, _, near), (_, _, far) = outer
    rows = builder.mul(far, builder.udiv(builder.add(count, I64(_RUNS_AHEAD - 1)), count))
    few = builder.icmp_signed("<", count, I64(2 * _RUNS_AHEAD))
    ahead = builder.select(few, rows, builder.mul(near, I64(_RUNS_AHEAD)))
    with nest(builder, outer, cursors) as first:

        def move(at: Value) -> list[Value]:
            target, source = advanced(builder, first, steps, at)
            emit_store(builder, target, load(source))
            return []

        fetch_line(builder, builder.add(first[1], ahead))
        fold(builder, I64(0), stop, lanes, [], move)
        move(last)


@contextlib.contextmanager
def _in_bands(
    builder: Any, loop: list[Value], cursors: list[Value], band: Value, block: int
) -> Iterator[Any]:
    """Yields a loop through a band of an axis, and its addresses. No band is shorter than a `block`."""
    length, *steps = loop
    times = builder.udiv(builder.add(length, builder.sub(band, I64(block))), band)
    with repeat(builder, times, [I64(0)], [band]) as (start,):
        rest = builder.sub(length, start)
        own = builder.select(builder.icmp_signed("<", rest, builder.add(band, I64(block))), rest, band)
        yield [own, *steps], advanced(builder, cursors, steps, start)


def _transpose(
    builder: Any, loops: Loops, cursors: list[Value], source: np.dtype, compute: Compute, lanes: int
) -> None:
    """The array whose rows lie further apart is walked along a few rows at a time: memory serves few streams
    well, and rows that are a power of two apart evict each other."""
    along, across, outer = loops

    def move(target: Value, first: Value) -> None:
        rows = [
            emit_load(builder, address, vectors.bits_type(source, SIDE))
            for address in vectors.spaced(builder, first, along[2], lanes)
        ]
        joined = [compute(simd.join(builder, rows[index::SIDE])) for index in range(SIDE)]
        columns = simd.zip_rows(builder, joined, SIDE)
        for address, vector in zip(vectors.spaced(builder, target, across[1], SIDE), columns, strict=True):
            emit_store(builder, address, vector)

    with (
        nest(builder, [outer], cursors) as first,
        builder.if_else(builder.icmp_signed(">", across[1], along[2])) as (by_target, by_source),
    ):
        with (
            by_target,
            _in_bands(builder, along, first, I64(_BAND), lanes) as (band, start),
            nest(builder, [across, band], start, SIDE, lanes) as ends,
        ):
            move(*ends)
        with by_source, nest(builder, [along, across], first, lanes, SIDE) as ends:
            move(*ends)


def read_operands(builder: Any, record: Value, cursors: Value, count: int) -> tuple[Loops, list[Value]]:
    """The loops that `apply` has recorded, and the addresses of so many arrays."""
    addresses = words_at(builder, cursors, count)
    return loops_in(words_at(builder, record, OWN_LOOPS * (1 + count)), count), addresses


@microkernel
def converter(builder: Any, record: Value, cursors: Value, conversion: Conversion) -> None:
    """It transposes, and so cannot work in place."""
    source, target, rounding, conjugated = conversion

    def convert(bits: Value) -> Value:
        if conversion.only_copies:
            return bits
        numbers = vectors.decode(builder, bits, source, working(target), rounding, conjugated)
        bits = builder.bitcast(numbers, vectors.bits_type(working(target), bits.type.count))
        if target == working(target):
            return bits
        return resize(builder, builder.lshr(bits, constant(bits.type, 16)), 16)  # bfloat16 is the upper half

    def loader(lanes: int) -> Compute:
        return lambda address: convert(emit_load(builder, address, vectors.bits_type(source, lanes)))

    loops, addresses = read_operands(builder, record, cursors, 2)
    (along, across, _), widest = loops, min(vectors.lanes_of(target), _MOST_LANES)
    with first_match(builder) as case:
        if widest > 1:
            crossed = (along[1], "==", target.itemsize), (across[2], "==", source.itemsize)
            for lanes in sorted({max(widest, SIDE), SIDE}, reverse=True):
                with case(*crossed, (along[0], ">=", lanes), (across[0], ">=", SIDE)):
                    _transpose(builder, loops, addresses, source, convert, lanes)
        dense = along[1], "==", target.itemsize
        with case(dense, (along[2], "==", 0), (along[0], ">=", widest)):

            def repeated(address: Value) -> Value:
                return convert(splat(builder, emit_load(builder, address, casts.bits_type(source)), widest))

            _copy_runs(builder, loops, addresses, (target.itemsize, 0), repeated, widest)
        for lanes in (widest, *(count for count in (SIDE, 2) if count < widest)):
            with case(dense, (along[2], "==", source.itemsize), (along[0], ">=", lanes)):
                _copy_runs(
                    builder, loops, addresses, (target.itemsize, source.itemsize), loader(lanes), lanes
                )
        sweep(builder, loops, addresses, (target, source), convert, widest)


@microkernel
def _zipper(builder: Any, record: Value, cursors: Value, dtype: np.dtype, count: int, zips: bool) -> None:
    """Interleaves `count` rows, too few for a transpose's block; or if not `zips`, takes them apart."""
    (along, rows, outer), addresses = read_operands(builder, record, cursors, 2)
    apart = int(zips)  # the operand that has the rows

    def move(ends: list[Value], lanes: int) -> None:
        kind, steps = vectors.bits_type(dtype, lanes), [I64(lanes * dtype.itemsize)] * 2
        steps[apart] = rows[1 + apart]
        targets, sources = (vectors.spaced(builder, *each, count) for each in zip(ends, steps, strict=True))
        joined = simd.join(builder, [emit_load(builder, at, kind) for at in sources])
        order = np.arange(count * lanes).reshape((count, lanes) if zips else (lanes, count)).T
        for at, chosen in zip(targets, order.reshape(count, lanes).tolist(), strict=True):
            emit_store(builder, at, shuffle(builder, joined, joined, chosen))

    with first_match(builder) as case:
        for lanes in min(vectors.lanes_of(dtype), _MOST_LANES), 1:
            with case((along[0], ">=", lanes)), nest(builder, [along, outer], addresses, lanes) as ends:
                move(ends, lanes)


def for_transposing(loops: list[LoopDim]) -> list[LoopDim]:
    """Takes loops in the target's order, and puts second the one with the first source's shortest step."""
    if len(loops) > 1:
        nearest = min(range(len(loops)), key=lambda index: abs(loops[index].steps[1]) or np.inf)
        if nearest:
            loops.insert(1, loops.pop(nearest))
        if loops[0].extent < SIDE:  # too short for a vector, so any long loop does better
            loops[:OWN_LOOPS] = sorted(loops[:OWN_LOOPS], key=lambda loop: loop.extent < SIDE)
    return loops


def _loops(shape: Sequence[int], arrays: Sequence[Strided]) -> list[LoopDim]:
    steps = zip(*[array.steps for array in arrays], strict=True)
    loops = [LoopDim(*axis) for axis in zip(shape, steps, strict=True) if axis[0] > 1]
    return for_transposing(coalesce(sorted(loops, key=lambda loop: abs(loop.steps[0]))))


def _call(
    commands: Commands, kernel: Compiled, loops: list[LoopDim], arrays: Sequence[Strided], *outer: LoopDim
) -> None:
    record = loop_words([*loops, *[ONCE] * OWN_LOOPS][:OWN_LOOPS], len(arrays))
    commands.call(kernel, arrays, record, [*loops[OWN_LOOPS:], *outer])


def apply(
    commands: Commands, kernel: Compiled, shape: Sequence[int], arrays: Sequence[Strided], *outer: LoopDim
) -> None:
    """The first array is the target."""
    if all(shape):
        for array in arrays:
            commands.prefetch(array, shape)
        _call(commands, kernel, _loops(shape, arrays), arrays, *outer)


def convert(
    commands: Commands, how: Conversion, shape: Sequence[int], target: Strided, source: Strided
) -> None:
    if not all(shape):
        return
    for array in target, source:
        commands.prefetch(array, shape)
    kernel, loops, size = converter(how), _loops(shape, (target, source)), how.target.itemsize
    if loops and loops[0].steps[1] == how.source.itemsize and source.buffer in (IMAGE, WEIGHT, RESULT):
        loops[1:] = sorted(loops[1:], key=lambda loop: abs(loop.steps[1]))  # memory is read best in order
    for index, (extent, steps) in enumerate(loops):
        if index and steps[1] < 0:  # a transpose reads forwards
            target, source = target.shifted((extent - 1) * steps[0]), source.shifted((extent - 1) * steps[1])
            loops[index] = LoopDim(extent, (-steps[0], -steps[1]))
    for index, (count, steps) in enumerate(loops[1:OWN_LOOPS], 1):
        zips = steps[0] == size and loops[0].steps == (count * size, size)
        unzips = steps[1] == size and loops[0].steps == (size, count * size)
        if how.only_copies and count < SIDE and size <= 4 and (zips or unzips):
            kernel = _zipper(how.target, count, zips)
            loops.insert(1, loops.pop(index))
            break
    _call(commands, kernel, loops, (target, source))


def clear(commands: Commands, how: Conversion, shape: Sequence[int], target: Strided) -> None:
    """Fills with zeros. Any conversion to the target's dtype will do, so nothing more is compiled."""
    convert(commands, how, shape, target, zeros(len(shape)))
