"""A pointwise formula. A thread loads all its elements of each input, and then computes and stores them."""

import functools
import itertools
from typing import Any

from numcol.cuda.pointwise.access import first_record
from numcol.cuda.pointwise.cursor_device import Cursor, unravelled
from numcol.cuda.pointwise.vectors import Form
from numcol.cuda.separable.block_graph import BlockGraph
from numcol.jit.graph.nodes import BOOL, Node
from numcol.jit.tables import Divisor

Place = tuple[int, int]  # which repeat, and which element of its vector


@functools.cache
def build(form: Form) -> Any:
    graph = BlockGraph(first_record(form.accesses))
    total, extent, spacing = (graph.record(int) for _ in range(3))
    divisors = [graph.record(Divisor) for _ in form.accesses[0].moves[1:]]
    cursors = [Cursor(graph, each) for each in form.accesses]
    flat, touch = graph.block * form.threads + graph.thread, any(form.crossed)

    def work() -> None:
        first = unravelled(flat, divisors)
        start = first[form.loop]
        repeats = [start * form.repeats + at if touch else start + spacing * at for at in range(form.repeats)]
        inside = [
            graph.constant(True, BOOL) if touch or not at else each < extent
            for at, each in enumerate(repeats)
        ]

        def places(at: int) -> list[Place]:
            found = list(itertools.product(range(form.repeats), range(form.length)))
            return sorted(found, key=lambda place: place[::-1]) if form.crossed[at] else found

        def address(cursor: Cursor, repeat: int, element: int) -> Node:
            index = [*first]
            index[form.loop] = inside[repeat].where(repeats[repeat], start)
            index[0] *= form.length
            return cursor.at(index, [form.loop]) + cursor.steps[0] * (element * cursor.access.moves[0])

        *addresses, targets = (
            [address(cursor, *place) for place in places(at)] for at, cursor in enumerate(cursors)
        )
        inputs = [
            dict(zip(places(at), cursors[at].read(own), strict=True)) for at, own in enumerate(addresses)
        ]
        values = [form.applied.to([each[place] for each in inputs]) for place in places(-1)]
        cursors[-1].write(targets, values, [inside[repeat] for repeat, _ in places(-1)])

    graph.when(flat < total, work)
    return graph.kernel(form.threads, 1)
