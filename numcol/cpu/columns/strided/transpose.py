"""Copies whose source is contiguous along one loop and whose target along another: transposed in registers.

The first loop of such a move, *across*, is contiguous in the source; the second, *along*, in the target.
Blocks at a ragged edge move back to overlap their neighbours.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from numcol.cpu.columns.strided.instructions import Loop
from numcol.cpu.columns.strided.microkernels import LEAST_FETCHED, Box, prefetch
from numcol.cpu.primitives.loops import in_blocks, nest
from numcol.cpu.primitives.simd import join, zip_rows
from numcol.jit import host
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import I64, Value, shuffle

# x86 shuffles are cheap only within 16 bytes, so a wider vector holds several blocks side by side.
_LANE_BYTES = 16
_NARROW = (2, 3, 4)  # strides and channel counts too small to fill a block


class Block(NamedTuple):
    across: int
    along: int
    side_by_side: int = 1
    packed: str = ""  # "source" or "target": the block is one unbroken piece there


@functools.cache
def blocks(itemsize: int) -> tuple[Block, ...]:
    """The shapes that are compiled, best first."""
    if itemsize > 8:
        return ()
    side = _LANE_BYTES // itemsize
    pairs = 2 if host.VECTOR_BYTES > _LANE_BYTES else 1
    narrow = [Block(count, side * pairs, 1, "source") for count in _NARROW]
    narrow += [Block(side * pairs, count, 1, "target") for count in _NARROW]
    square = [Block(side, side * pairs, pairs), Block(side, side)]
    if side > 4:
        square += [Block(side, side // 2), Block(side // 2, side // 2), Block(4, 4)]
    return tuple(dict.fromkeys(narrow + square))


def choose(across: Loop, along: Loop, itemsize: int) -> int | None:
    """The index of the block for these two loops."""
    for index, block in enumerate(blocks(itemsize)):
        if block.packed == "source" and (across.times, along.source) != (
            block.across,
            block.across * itemsize,
        ):
            continue
        if block.packed == "target" and (along.times, across.target) != (block.along, block.along * itemsize):
            continue
        if across.times >= block.across and along.times >= block.along:
            return index
    return None


def _move_block(builder: Any, block: Block, itemsize: int, target: Value, source: Value, box: Box) -> None:
    element = ir.IntType(8 * itemsize)
    target_step, source_step = box.loops[0][1], box.loops[1][2]

    def row(index: int) -> Value:
        address = builder.add(source, builder.mul(source_step, I64(index)))
        if block.across * itemsize >= LEAST_FETCHED:
            prefetch(builder, box, 1, address)
        return emit_load(builder, address, ir.VectorType(element, block.across))

    def store_column(index: int, vector: Value, lanes: Any) -> None:
        address = builder.add(target, builder.mul(target_step, I64(index)))
        if len(lanes) * itemsize >= LEAST_FETCHED:
            prefetch(builder, box, 0, address, len(lanes) * itemsize)
        emit_store(builder, address, shuffle(builder, vector, vector, lanes))

    count = block.across * block.along
    if block.packed == "source":
        prefetch(builder, box, 1, source, count * itemsize)
        whole = emit_load(builder, source, ir.VectorType(element, count))
        for index in range(block.across):
            store_column(index, whole, range(index, count, block.across))
    elif block.packed == "target":
        whole = join(builder, [row(index) for index in range(block.along)])
        store_column(0, whole, [i % block.along * block.across + i // block.along for i in range(count)])
    else:
        rows, width, halves = block.along // block.side_by_side, block.across, range(block.side_by_side)
        vectors = [join(builder, [row(index + half * rows) for half in halves]) for index in range(rows)]
        vectors = zip_rows(builder, vectors, width)
        for index in range(width):
            vector, start = divmod(index * rows, width)
            store_column(
                index, vectors[vector], [half * width + start + i for half in halves for i in range(rows)]
            )


def transpose(builder: Any, box: Box, block: Block, itemsize: int) -> None:
    across, along, *others = box.loops

    def advance(addresses: list[Value], loop: list[Value], times: Value) -> list[Value]:
        return [
            builder.add(at, builder.mul(times, step)) for at, step in zip(addresses, loop[1:3], strict=True)
        ]

    with (
        nest(builder, others, box.addresses[:2]) as corner,
        in_blocks(builder, across[0], block.across) as column,
    ):
        strip = advance(corner, across, column)
        with in_blocks(builder, along[0], block.along) as row:
            target, source = advance(strip, along, row)
            _move_block(builder, block, itemsize, target, source, box)
