"""Copies a tile between scratch memory and an array whose size is known only at run time.

The tile's place follows from its number, and what lies outside the array is left out. A tile that is read in
may get zeros there.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from numcol.cpu.conv import elementwise
from numcol.cpu.conv.elementwise import OWN_LOOPS, Conversion
from numcol.cpu.conv.interpreter import routine
from numcol.cpu.conv.scripts import Script, Strided, zeros
from numcol.cpu.primitives.loops import nest
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit.memory import emit_store
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.program import WEIGHT, WORKSPACE

AXES = 6  # groups, channels, batch, and up to three more
# The address of one buffer is the tile's number, and that of another points at the `Extent`s.
NUMBER, EXTENTS = WEIGHT, WORKSPACE


class Extent(NamedTuple):
    """An axis of the array."""

    period: Any = 1  # so many tiles follow each other before this axis moves on
    tiles: Any = 1
    before: Any = 0
    size: Any = 1
    step: Any = 0
    spare: Any = 0  # the tiles are so much shorter than they could be


class Side(NamedTuple):
    """An axis of the tile."""

    extent: Any  # which of the `Extent`s it lies along
    length: Any
    step: Any  # in scratch memory
    advance: Any  # in the array, from tile to tile
    start: Any = 0
    spacing: Any = 1


def _emit(builder: Any, record: Value, cursors: Value) -> None:
    own, array, extents, number, nothing = words_at(builder, cursors, 5)
    words = words_at(builder, record, 3 + AXES * len(Side._fields))
    converter, (inward, clears) = words[0], (builder.icmp_signed("!=", flag, I64(0)) for flag in words[1:3])
    frame = builder.ptrtoint(cgutils.alloca_once(builder, I64, 3 * OWN_LOOPS + 2), I64)

    def convert(target: Value, source: Value, loops: list[list[Value]]) -> None:
        with nest(builder, loops[OWN_LOOPS:], [target, source]) as ends:
            for index, word in enumerate(sum(loops[:OWN_LOOPS], ends)):
                emit_store(builder, builder.add(frame, I64(8 * index)), word)
            kind = ir.FunctionType(I64.as_pointer(), [I64, I64])
            builder.call(builder.inttoptr(converter, kind.as_pointer()), [builder.add(frame, I64(16)), frame])

    def steps_to(distance: Value, side: Side) -> Value:
        ahead = builder.select(builder.icmp_signed(">", distance, I64(0)), distance, I64(0))
        count = builder.udiv(builder.add(ahead, builder.sub(side.spacing, I64(1))), side.spacing)
        return builder.select(builder.icmp_signed("<", count, side.length), count, side.length)

    def pair(mine: Value, theirs: Value) -> list[Value]:
        """The target's, then the source's."""
        return [builder.select(inward, mine, theirs), builder.select(inward, theirs, mine)]

    first, whole, clipped, cut, found = own, [], [], cgutils.false_bit, cgutils.true_bit
    for at in range(3, len(words), len(Side._fields)):
        side = Side(*words[at : at + len(Side._fields)])
        address = builder.add(extents, builder.mul(side.extent, I64(8 * len(Extent._fields))))
        extent = Extent(*words_at(builder, address, len(Extent._fields)))
        index = builder.urem(builder.udiv(number, extent.period), extent.tiles)
        side = side._replace(length=builder.sub(side.length, builder.udiv(extent.spare, side.spacing)))
        moved = builder.mul(index, builder.sub(side.advance, extent.spare))
        start = builder.sub(builder.add(moved, side.start), extent.before)
        low = steps_to(builder.neg(start), side)
        count = builder.sub(steps_to(builder.sub(extent.size, start), side), low)
        first = builder.add(first, builder.mul(low, side.step))
        array = builder.add(
            array, builder.mul(builder.add(start, builder.mul(low, side.spacing)), extent.step)
        )
        whole.append([side.length, side.step, I64(0)])
        clipped.append([count, *pair(side.step, builder.mul(extent.step, side.spacing))])
        cut = builder.or_(cut, builder.icmp_signed("!=", count, side.length))
        found = builder.and_(found, builder.icmp_signed("!=", count, I64(0)))
    with builder.if_then(builder.and_(clears, cut)):
        convert(own, nothing, whole)
    with builder.if_then(found):
        target, source = pair(first, array)
        convert(target, source, clipped)


@functools.cache
def compiled() -> Compiled:
    return routine(_emit, "copy_clipped")


def copy(
    script: Script, how: Conversion, own: Strided, array: Strided, sides: Sequence[Side], inward: bool,
    clears: bool = False,
) -> None:  # fmt: skip
    """`array` has the steps of some size, which tell which of its axes lie closest."""
    loops = [
        (side.length, *((side.step, step) if inward else (step, side.step)), index)
        for index, (side, step) in enumerate(zip(sides, array.steps, strict=True))
    ]
    loops.sort(key=lambda loop: (loop[0] == 1, abs(loop[1]) or float("inf")))
    long = sum(loop[0] > 1 for loop in loops)
    ordered = [sides[loop[-1]] for loop in elementwise.for_transposing(loops[:long]) + loops[long:]]
    ordered += [Side(2 * AXES, 1, 0, 0)] * (AXES - len(sides))
    operands = own, Strided(array.buffer, 0), Strided(EXTENTS, 0), Strided(NUMBER, 0), zeros(0)
    script.call(compiled(), operands, sum(ordered, (elementwise.converter(how).address, inward, clears)))
