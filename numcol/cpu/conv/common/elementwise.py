"""Microkernels that work element by element on strided boxes: a target, and any number of sources.

The innermost loop follows the target's memory. Where a lone source lies the other way, blocks of four by a
vector are transposed in registers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim, coalesce
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import ONCE, Commands, Strided, loop_words, zeros
from numcol.cpu.primitives import simd
from numcol.cpu.primitives.loops import Loops, advanced, all_hold, first_match, fold, loops_in, nest
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit.arithmetic import working
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, constant, resize
from numcol.jit.tables import words_at

OWN_LOOPS = 3  # in the microkernel; the interpreter runs the rest
_MOST_LANES = 16  # the code that gathers them grows with their number
SIDE = 4  # of the narrowest vector, and of a transposed block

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
    builder: Any, loops: Loops, cursors: list[Value], kinds: Sequence[np.dtype], compute: Compute, widest: int
) -> None:
    """Whole vectors, then narrow ones, then single elements: none twice, so the target may be a source.
    `kinds` are the dtypes of the target and of the sources."""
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
            cover(first, I64(0), widest, True)
        start = builder.select(packed, builder.and_(run, I64(-widest)), I64(0))
        start = cover(first, start, widest, False)
        with builder.if_then(builder.icmp_signed("!=", start, run)):
            for lanes in SIDE, 1:
                if lanes < widest:
                    start = cover(first, start, lanes, False)


def _transpose(
    builder: Any, loops: Loops, cursors: list[Value], source: np.dtype, compute: Compute, lanes: int
) -> None:
    along, across, _ = loops
    with nest(builder, loops, cursors, lanes, SIDE) as (target, first):
        rows = [
            emit_load(builder, address, vectors.bits_type(source, SIDE))
            for address in vectors.spaced(builder, first, along[2], lanes)
        ]
        joined = [compute(simd.join(builder, rows[index::SIDE])) for index in range(SIDE)]
        columns = simd.zip_rows(builder, joined, SIDE)
        for address, vector in zip(vectors.spaced(builder, target, across[1], SIDE), columns, strict=True):
            emit_store(builder, address, vector)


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

    loops, addresses = read_operands(builder, record, cursors, 2)
    (along, across, _), widest = loops, min(vectors.lanes_of(target), _MOST_LANES)
    with first_match(builder) as case:
        if widest > 1:
            crossed = (along[1], "==", target.itemsize), (across[2], "==", source.itemsize)
            for lanes in sorted({max(widest, SIDE), SIDE}, reverse=True):
                with case(*crossed, (along[0], ">=", lanes), (across[0], ">=", SIDE)):
                    _transpose(builder, loops, addresses, source, convert, lanes)
        sweep(builder, loops, addresses, (target, source), convert, widest)


def for_transposing(loops: list[LoopDim]) -> list[LoopDim]:
    """Takes loops in the target's order, and puts second the one with the first source's shortest step."""
    if len(loops) > 1:
        nearest = min(range(len(loops)), key=lambda index: abs(loops[index].steps[1]) or np.inf)
        if nearest:
            loops.insert(1, loops.pop(nearest))
        if loops[0].extent < SIDE:  # too short for a vector, so any long loop does better
            loops[:OWN_LOOPS] = sorted(loops[:OWN_LOOPS], key=lambda loop: loop.extent < SIDE)
    return loops


def apply(
    commands: Commands, kernel: Compiled, shape: Sequence[int], arrays: Sequence[Strided], *outer: LoopDim
) -> None:
    """The first array is the target."""
    if all(shape):
        steps = zip(*[array.steps for array in arrays], strict=True)
        loops = [LoopDim(*axis) for axis in zip(shape, steps, strict=True) if axis[0] > 1]
        loops = coalesce(sorted(loops, key=lambda loop: abs(loop.steps[0])))
        loops = for_transposing(loops) + [ONCE] * (OWN_LOOPS - len(loops))
        for array in arrays:
            commands.prefetch(array, shape)
        record = loop_words(loops[:OWN_LOOPS], len(arrays))
        commands.call(kernel, arrays, record, [*loops[OWN_LOOPS:], *outer])


def convert(
    commands: Commands, how: Conversion, shape: Sequence[int], target: Strided, source: Strided
) -> None:
    apply(commands, converter(how), shape, (target, source))


def clear(commands: Commands, how: Conversion, shape: Sequence[int], target: Strided) -> None:
    """Fills with zeros. Any conversion to the target's dtype will do, so nothing more is compiled."""
    convert(commands, how, shape, target, zeros(len(shape)))
