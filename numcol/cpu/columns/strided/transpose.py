"""Copies whose source is contiguous along one loop and whose target along another: transposed in registers.

The first loop of such an instruction, *across*, is contiguous in the source; the second, *along*, in the
target. Blocks at a ragged edge move back to overlap their neighbours.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir

from numcol.core.axes import LoopDim
from numcol.cpu.columns.strided.microkernels import LEAST_PREFETCHED, Args, prefetch
from numcol.cpu.primitives.loops import nest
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
    packed: str = ""  # "source" or "target": the block is contiguous there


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


def choose(across: LoopDim, along: LoopDim, itemsize: int) -> int | None:
    """The index of the best block that fits these two loops."""
    for index, block in enumerate(blocks(itemsize)):
        if block.packed == "source":
            fits = (across.extent, along.steps[1]) == (block.across, block.across * itemsize)
        elif block.packed == "target":
            fits = (along.extent, across.steps[0]) == (block.along, block.along * itemsize)
        else:
            fits = True
        if fits and across.extent >= block.across and along.extent >= block.along:
            return index
    return None


def _move_block(builder: Any, block: Block, itemsize: int, target: Value, source: Value, args: Args) -> None:
    element = ir.IntType(8 * itemsize)
    target_step, source_step = args.loops[0][1], args.loops[1][2]

    def row(index: int) -> Value:
        address = builder.add(source, builder.mul(source_step, I64(index)))
        if block.across * itemsize >= LEAST_PREFETCHED:
            prefetch(builder, args, 1, address)
        return emit_load(builder, address, ir.VectorType(element, block.across))

    def store_column(index: int, vector: Value, lanes: Any) -> None:
        address = builder.add(target, builder.mul(target_step, I64(index)))
        if len(lanes) * itemsize >= LEAST_PREFETCHED:
            prefetch(builder, args, 0, address, len(lanes) * itemsize)
        emit_store(builder, address, shuffle(builder, vector, vector, lanes))

    count = block.across * block.along
    if block.packed == "source":
        prefetch(builder, args, 1, source, count * itemsize)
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
            lanes = [half * width + start + i for half in halves for i in range(rows)]
            store_column(index, vectors[vector], lanes)


def transpose(builder: Any, args: Args, block: Block, itemsize: int) -> None:
    with nest(builder, args.loops, args.addresses[:2], block.across, block.along) as (target, source):
        _move_block(builder, block, itemsize, target, source, args)
