"""Normalises rows in one pass over memory: a row stays in its threads' registers."""

import functools
from collections.abc import Sequence
from typing import Any

from numcol.core.dtypes import FLOAT32
from numcol.cuda.normalize.rows import Form
from numcol.cuda.pointwise.access import first_record
from numcol.cuda.pointwise.cursor_device import Cursor, unravelled
from numcol.cuda.separable.block_graph import BlockGraph
from numcol.cuda.twins import block
from numcol.jit.casts import F32
from numcol.jit.graph.nodes import Extern, Node
from numcol.jit.primitives import assembly
from numcol.jit.tables import Divisor
from numcol.ops.normalize import sums

_RESIDENT = 1024  # threads that a multiprocessor's registers must hold
_BUTTERFLY = Extern(
    lambda builder, _, *given: assembly(
        builder, "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", F32, *given
    ),
    lambda _, number, distance: block.butterfly(number, int(distance)),
)


@functools.cache
def build(form: Form) -> Any:
    graph = BlockGraph(first_record(form.accesses))
    rows, vectors, shift = (graph.record(int) for _ in range(3))
    share, eps = graph.record(FLOAT32), graph.record(FLOAT32)
    divisors = [graph.record(Divisor) for _ in form.accesses[0].moves[2:]]
    source, *operands, result = (Cursor(graph, each) for each in form.accesses)
    lanes, size = graph.integer(1) << shift, FLOAT32.itemsize
    lane, row = (
        graph.thread & lanes - 1,
        graph.block * (graph.integer(form.threads) >> shift) + (graph.thread >> shift),
    )
    outer = unravelled(row.minimum(rows - 1), divisors)  # every thread takes part in the shuffles
    turns = [lane + lanes * turn for turn in range(form.turns)]

    def addresses(cursor: Cursor, turn: Node) -> list[Node]:
        first = cursor.at([turn.minimum(vectors - 1) * form.length, *outer], [0])
        return [first + cursor.steps[0] * (at * cursor.access.moves[0]) for at in range(form.length)]

    def mean_of(terms: Sequence[Sequence[Node]], start: int) -> Node:
        """Over a row. `start` is a place in shared memory."""
        parts = zip(turns, map(sums.pairwise, terms), strict=True)
        total = sums.pairwise([(turn < vectors).where(part, 0) for turn, part in parts])
        for distance in (1 << bit for bit in range(form.warp.bit_length() - 1)):
            other = graph.node("extern", FLOAT32, total, graph.integer(distance), detail=_BUTTERFLY)
            total += other if form.is_wide else (lanes > distance).where(other, 0)
        if form.is_wide:
            graph.write(
                graph.thread // form.warp * size + start,
                total,
                wanted=(lane % form.warp).equals(0),
                shared=True,
            )
            graph.barrier()
            first = (graph.thread - lane) // form.warp * size + start
            (total,) = graph.repeat(
                lanes // form.warp,
                [total.like(0)],
                lambda warp, state: [state[0] + graph.read(first + warp * size, FLOAT32, shared=True)[0]],
            )
        return total * share

    anchor = source.read([source.at([graph.integer(0), *outer], [0])])[0]  # so that an offset costs no digits
    loaded = [source.read(addresses(source, turn)) for turn in turns]
    numbers = [[x - anchor for x in vector] for vector in loaded]
    mean = mean_of(numbers, 0)
    numbers = [[x - mean for x in vector] for vector in numbers]
    variance = mean_of([[x * x for x in vector] for vector in numbers], size * form.threads // form.warp)
    scale = sums.scale_of(variance, eps)
    for turn, vector in zip(
        turns, numbers, strict=True
    ):  # one at a time, so that operands need few registers
        inputs = [x * scale for x in vector], *(each.read(addresses(each, turn)) for each in operands)
        values = [*map(form.applied.to, zip(*inputs, strict=True))]
        result.write(addresses(result, turn), values, [(turn < vectors) & (row < rows)] * form.length)
    return graph.kernel(form.threads, _RESIDENT // form.threads)
