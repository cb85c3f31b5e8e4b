"""A function of windows as plain loops. This is what the CPU and the GPU compile as their general path.

for each window, in parallel:
    result[window] = function(tap -> image[source_pixel(window * stride + tap * dilation - before)])
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import INT64
from numcol.core.indexmath import CONSTANT
from numcol.jit.graph.emit import as_primitive
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import BOOL, Graph, Node, bits_dtype
from numcol.jit.primitives import rename
from numcol.jit.tables import element_words
from numcol.ops.algorithm import Array, LoopNest
from numcol.ops.program import WEIGHT, WORKSPACE
from numcol.ops.windows import padding
from numcol.ops.windows.plan import PLAIN, Strided, WindowsPlan, Words


class WindowInImage:
    """A window that reads its taps where they lie. `index` has its place along each of the plan's axes, in
    the dtype in which to compute offsets. `words` must start with the plan's numbers."""

    least_itemsize = 4

    def __init__(
        self, plan: WindowsPlan, index: Sequence[Node], words: Words, address: Callable[[int], Node]
    ) -> None:
        self.plan, self.index, self.number, self.address = plan, index, words.read, address
        self.graph, self.live = index[0].graph, index[0].graph.constant(True, BOOL)
        self._word = functools.cache(lambda name, value, dtype=index[0].dtype: words.add(value, dtype))

    def tap(self, source: int, index: Index) -> Node:
        array, inside, pixels = self.plan.sources[source], self.live, list(self.index)
        if array.pad is None:
            return self.graph.load(self.place(array, pixels), bits_dtype(array.dtype)).decoded(array.dtype)
        for at, axis in enumerate(self.plan.axes):
            if axis.spatial != PLAIN:
                tap = index[axis.spatial].astype(pixels[at].dtype)
                pixels[at] = position = (
                    pixels[at] * axis.stride - self._word(("before", at), axis.before) + tap * axis.dilation
                )
                if axis.padded:
                    size = self._word(("size", at), axis.size)
                    pixels[at] = padding.source_along(axis, position, size)
                    inside &= position.is_below(size) | (axis.border != CONSTANT)
        bits = self._word(("pad", source), element_words(array.pad).low, bits_dtype(array.dtype))
        if self.plan.has_pixels:
            bits = inside.where(self.graph.load(self.place(array, pixels), bits.dtype), bits)
        return bits.decoded(array.dtype)

    def place(self, array: Strided, pixels: Sequence[Node]) -> Node:
        name = array.slot, array.start
        offsets = [
            pixel * self._word((name, at), step)
            for at, (pixel, step) in enumerate(zip(pixels, array.steps, strict=True))
        ]
        return (
            self.address(array.slot)
            + self._word(name, array.start, INT64)
            + sum(offsets[1:], offsets[0]).astype(INT64)
        )

    def position(self, spatial: int, dtype: np.dtype) -> Node:
        at = [axis.spatial for axis in self.plan.axes].index(spatial)
        return self.index[at].astype(dtype) // self.plan.axes[at].channels

    @property
    def constants(self) -> Node:
        return self.address(WEIGHT)

    def stores(self) -> list[Node]:
        """Of the function's result, and of any fault."""
        ((bits, fault),), store = self.plan.function.build([self]), self.graph.store
        result = store(self.place(self.plan.result, self.index), bits)
        return (
            [result] if fault is None else [result, store(self.address(WORKSPACE), fault, wanted=fault > 0)]
        )


# What remains tells the backends what to run that on.


def arrays_of(plan: WindowsPlan) -> list[Array]:
    arrays = [
        Array(each.slot, [axis.size for axis in plan.axes_of(each)], each.steps, each.dtype, each.start)
        for each in (*plan.sources, plan.result)
    ]
    sizes = {WEIGHT: plan.function.constant_bytes, WORKSPACE: 8 * plan.function.can_fault}
    return arrays + [Array(slot, [size], [1], np.dtype(np.uint8)) for slot, size in sizes.items() if size]


def as_arguments(
    plan: WindowsPlan, graph: Graph, first: int
) -> tuple[list[Array], Words, Callable[[int], Node]]:
    """For a primitive whose arguments, from the `first` on, are those arrays and then the words."""
    arrays, places = arrays_of(plan), dict[int, tuple[int, int]]()
    for array in arrays:
        places.setdefault(array.slot, (first, array.start))
        first += 1 + len(array.strides)
    words = Words(
        lambda at, dtype: graph.argument(first + at, bits_dtype(dtype)).decoded(dtype), *plan.numbers, 0
    )

    @functools.cache
    def address(slot: int) -> Node:
        return graph.argument(places[slot][0]) - words.add(places[slot][1], INT64)

    return arrays, words, address


@functools.cache
def _body(expression: Expression) -> Callable[..., None]:
    run = as_primitive(expression)

    def one_window(index: Any, arrays: Any, words: Any) -> None:
        run(index, arrays, words)

    return rename(one_window, expression)


def windows(plan: WindowsPlan) -> list[LoopNest]:
    graph, shape = Graph(), tuple(axis.windows for axis in plan.axes)
    arrays, words, address = as_arguments(plan, graph, len(shape))
    stores = WindowInImage(plan, [graph.argument(at) for at in range(len(shape))], words, address).stores()
    return [
        LoopNest(
            _body(Expression(stores)), shape, (tuple(arrays), tuple(words.values)), plan.windows * plan.taps
        )
    ]
