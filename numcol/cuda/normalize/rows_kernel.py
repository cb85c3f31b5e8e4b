"""Normalises rows in one pass over memory: a row stays in its threads' registers."""

import functools
from collections.abc import Sequence
from typing import Any

from numcol.core.dtypes import FLOAT32
from numcol.cuda.normalize.rows import Form
from numcol.cuda.pointwise.access import Cursor, first_record, unravelled
from numcol.cuda.separable.block_graph import BlockGraph
from numcol.cuda.twins import block
from numcol.jit.casts import F32
from numcol.jit.graph.nodes import Extern, Node
from numcol.jit.primitives import assembly
from numcol.jit.tables import Divisor
from numcol.ops.normalize import sums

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
    inside = [turn < vectors for turn in turns for _ in range(form.length)]

    def addresses(cursor: Cursor) -> list[Node]:
        return [
            cursor.at([turn.minimum(vectors - 1) * form.length, *outer], [0])
            + cursor.steps[0] * (at * cursor.access.moves[0])
            for turn in turns
            for at in range(form.length)
        ]

    def mean_of(terms: Sequence[Node], start: int) -> Node:
        """Over a row. `start` is a place in shared memory."""
        parts = [
            inside[at].where(sums.pairwise(terms[at : at + form.length]), 0)
            for at in range(0, len(terms), form.length)
        ]
        total = sums.pairwise(parts)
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
    numbers = [number - anchor for number in source.read(addresses(source))]
    mean = mean_of(numbers, 0)
    deviations = [number - mean for number in numbers]
    scale = sums.scale_of(
        mean_of([each * each for each in deviations], size * form.threads // form.warp), eps
    )
    inputs = zip(
        [each * scale for each in deviations], *(each.read(addresses(each)) for each in operands), strict=True
    )
    result.write(addresses(result), [*map(form.applied.to, inputs)], [each & (row < rows) for each in inside])
    return graph.kernel(form.threads, 1)
