"""Copies a tile between scratch memory and an array whose size is known only at run time.

The tile's place follows from its number, and what lies outside the array is left out. A tile that is read in
may get zeros there.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from numcol.cpu.conv.common import elementwise
from numcol.cpu.conv.common.elementwise import OWN_LOOPS, Conversion
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import CommandList, Strided, zeros
from numcol.cpu.primitives.loops import nest
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit.memory import emit_store
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import words_at
from numcol.ops.program import WEIGHT, WORKSPACE

AXES = 6  # groups, channels, batch, and up to three more
# The address of one buffer is the tile's number, and that of another points at the `Extent`s.
TILE_INDEX, ARRAY_DIMS = WEIGHT, WORKSPACE


class ArrayDim(NamedTuple):
    """An axis of the array."""

    period: Any = 1  # so many tiles follow each other before this axis moves on
    tiles: Any = 1
    before: Any = 0
    size: Any = 1
    step: Any = 0
    slack: Any = 0  # the tiles are so much shorter than they could be


class TileDim(NamedTuple):
    """An axis of the tile."""

    array_dim: Any  # which of the `Extent`s it lies along
    length: Any
    step: Any  # in scratch memory
    advance: Any  # in the array, from tile to tile
    start: Any = 0
    spacing: Any = 1


def _emit(builder: Any, record: Value, cursors: Value) -> None:
    scratch, array, array_dims, number, zero = words_at(builder, cursors, 5)
    words = words_at(builder, record, 3 + AXES * len(TileDim._fields))
    converter, (inward, clears) = words[0], (builder.icmp_signed("!=", flag, I64(0)) for flag in words[1:3])
    frame = builder.ptrtoint(cgutils.alloca_once(builder, I64, 3 * OWN_LOOPS + 2), I64)

    def convert(target: Value, source: Value, loops: list[list[Value]]) -> None:
        with nest(builder, loops[OWN_LOOPS:], [target, source]) as ends:
            for index, word in enumerate(sum(loops[:OWN_LOOPS], ends)):
                emit_store(builder, builder.add(frame, I64(8 * index)), word)
            kind = ir.FunctionType(I64.as_pointer(), [I64, I64])
            builder.call(builder.inttoptr(converter, kind.as_pointer()), [builder.add(frame, I64(16)), frame])

    def steps_to(distance: Value, dim: TileDim) -> Value:
        ahead = builder.select(builder.icmp_signed(">", distance, I64(0)), distance, I64(0))
        count = builder.udiv(builder.add(ahead, builder.sub(dim.spacing, I64(1))), dim.spacing)
        return builder.select(builder.icmp_signed("<", count, dim.length), count, dim.length)

    def pair(in_scratch: Value, in_array: Value) -> list[Value]:
        """The target's, then the source's."""
        return [builder.select(inward, in_scratch, in_array), builder.select(inward, in_array, in_scratch)]

    first, whole, clipped, is_clipped, found = scratch, [], [], cgutils.false_bit, cgutils.true_bit
    for at in range(3, len(words), len(TileDim._fields)):
        dim = TileDim(*words[at : at + len(TileDim._fields)])
        address = builder.add(array_dims, builder.mul(dim.array_dim, I64(8 * len(ArrayDim._fields))))
        bounds = ArrayDim(*words_at(builder, address, len(ArrayDim._fields)))
        index = builder.urem(builder.udiv(number, bounds.period), bounds.tiles)
        dim = dim._replace(length=builder.sub(dim.length, builder.udiv(bounds.slack, dim.spacing)))
        moved = builder.mul(index, builder.sub(dim.advance, bounds.slack))
        start = builder.sub(builder.add(moved, dim.start), bounds.before)
        low = steps_to(builder.neg(start), dim)
        count = builder.sub(steps_to(builder.sub(bounds.size, start), dim), low)
        first = builder.add(first, builder.mul(low, dim.step))
        array = builder.add(
            array, builder.mul(builder.add(start, builder.mul(low, dim.spacing)), bounds.step)
        )
        whole.append([dim.length, dim.step, I64(0)])
        clipped.append([count, *pair(dim.step, builder.mul(bounds.step, dim.spacing))])
        is_clipped = builder.or_(is_clipped, builder.icmp_signed("!=", count, dim.length))
        found = builder.and_(found, builder.icmp_signed("!=", count, I64(0)))
    with builder.if_then(builder.and_(clears, is_clipped)):
        convert(scratch, zero, whole)
    with builder.if_then(found):
        target, source = pair(first, array)
        convert(target, source, clipped)


@functools.cache
def compiled() -> Compiled:
    return microkernel(_emit, "copy_clipped")


def copy(
    commands: CommandList, how: Conversion, scratch: Strided, array: Strided, dims: Sequence[TileDim],
    inward: bool, clears: bool = False,
) -> None:  # fmt: skip
    """`array` has the steps of some size, which tell which of its axes lie closest."""
    loops = [
        (dim.length, *((dim.step, step) if inward else (step, dim.step)), index)
        for index, (dim, step) in enumerate(zip(dims, array.steps, strict=True))
    ]
    loops.sort(key=lambda loop: (loop[0] == 1, abs(loop[1]) or float("inf")))
    long = sum(loop[0] > 1 for loop in loops)
    ordered = [dims[loop[-1]] for loop in elementwise.for_transposing(loops[:long]) + loops[long:]]
    ordered += [TileDim(2 * AXES, 1, 0, 0)] * (AXES - len(dims))
    operands = scratch, Strided(array.buffer, 0), Strided(ARRAY_DIMS, 0), Strided(TILE_INDEX, 0), zeros(0)
    commands.call(compiled(), operands, sum(ordered, (elementwise.converter(how).address, inward, clears)))
