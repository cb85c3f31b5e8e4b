"""The graph of a kernel while a path builds it: its run-time numbers, its addresses, and its launch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT32, INT64
from numcol.core.indexmath import CONSTANT
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch, Limits, Schedule, Variant, check_short
from numcol.jit import tables
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import ANY_FOR_NAN, BOOL, INT32, UINT32, Graph, Instruction, Node
from numcol.ops.algorithm import address_count, address_place
from numcol.ops.program import WEIGHT, WORKSPACE
from numcol.ops.windows import padding
from numcol.ops.windows.plan import Axis, Strided, WindowsPlan

Place = Sequence[Node]  # an int32 for each axis
_MULTIPLY_HIGH = Instruction("mul.hi.u32", lambda a, b: int(a) * int(b) >> 32)
_EXTREMES = {"min": Instruction("min.f32", np.fmin), "max": Instruction("max.f32", np.fmax)}
_MOST_PHASES = 6
_CARVEOUT = 85  # where blocks are many. The rest is cache, which holds the loads that are under way
_REGISTERS = 1 << 16  # of a multiprocessor


def split(node: Node) -> tuple[Node, int]:
    """An integer as something unknown plus a constant."""
    if node.known is not None:
        return node.like(0), int(node.known)
    has_constant = node.op == "add" and node.args[1].known is not None
    return (node.args[0], int(node.args[1].known)) if has_constant else (node, 0)


class KernelGraph(Graph):
    """Moves the constants of an index to its end. So the same pixel, seen from two windows, is one node."""

    def __init__(self, plan: WindowsPlan, limits: Limits) -> None:
        super().__init__()
        if not (plan.has_pixels and plan.windows):
            raise Unsuitable
        for axis in plan.axes:
            check_short(axis.size, axis.before, axis.reach(axis.windows + 1))
        self.plan, self.limits, self.true = plan, limits, self.constant(True, BOOL)
        self.block, self.thread = self.argument(1, INT32), self.argument(2, INT32)
        self._first_word = address_count(len(plan.operands))
        self._words: dict[Hashable, tuple[int, int]] = {}  # their places and values

    def node(self, op: str, dtype: np.dtype, *args: Node, detail: Any = None) -> Node:
        if op in _EXTREMES and detail == ANY_FOR_NAN and dtype == FLOAT32:
            return args[0].ptx(_EXTREMES[op], args[1])
        if op in ("add", "sub", "mul") and dtype == INT32 and any(arg.known is None for arg in args):
            (first, a), (second, b) = map(split, args)
            if op != "mul" and (a or b):
                rest = super().node(op, dtype, first, second)
                return super().node("add", dtype, rest, rest.like(a + b if op == "add" else a - b))
            if op == "mul" and a and b and args[1].known is not None:
                return first * b + a * b
        return super().node(op, dtype, *args, detail=detail)

    def given(self, name: Hashable, value: int, dtype: np.dtype = INT32) -> Node:
        """A number that is not compiled in."""
        at, _ = self._words.setdefault(name, (self._first_word + len(self._words), value))
        return self.word(at, dtype)

    def table(self, name: str, values: Sequence[int]) -> Callable[[Node], Node]:
        """Int64s that are not compiled in, as a function of their index."""
        for at, value in enumerate(values):
            self.given((name, at), value)
        return lambda index: self.word(self._words[name, 0][0], further=index)

    def address(self, slot: int) -> Node:
        return self.word(address_place(slot))

    def digits(self, flat: Node, extents: Sequence[int]) -> list[Node]:
        """Unravels an index, by extents that are not compiled in. An extent of 1 still gets its division."""
        found = []
        for at in range(len(extents) - 1, 0, -1):
            extent, multiplier, shift = (
                self.given(("digit", at, field), value, UINT32)
                for field, value in enumerate(tables.divisor(extents[at]))
            )
            quotient = (flat.view(UINT32).ptx(_MULTIPLY_HIGH, multiplier) + flat.view(UINT32)) >> shift
            found.append(flat - (quotient * extent).view(INT32))
            flat = quotient.view(INT32)
        return [flat, *reversed(found)]

    def place(self, array: Strided, pixels: Place) -> Node:
        """An element's address. Only steps of no element, or of one, are compiled in."""
        name = array.slot, array.start
        address, further, last = self.address(array.slot) + self.given(name, array.start, INT64), [], 0
        for at, (pixel, step) in enumerate(zip(pixels, array.steps, strict=True)):
            unknown, constant = split(pixel)
            if step in (0, array.dtype.itemsize):
                address, last = address.stepped(unknown, pixel.like(step)), last + constant * step
            elif abs(step) < INDEX_LIMIT:
                address = address.stepped(unknown, self.given((name, at), step))
                further.append((pixel.like(constant), self.given((name, at), step)))
            else:
                address += pixel.astype(INT64) * self.given((name, at), step, INT64)
        for count, size in further:
            address = address.stepped(count, size)
        return address + last

    def in_image(self, at: int, position: Node) -> tuple[Node, Node]:
        """The pixel that a position along an axis shows, and whether it is not constant padding."""
        axis = self.plan.axes[at]
        size = self.given(("size", at), axis.size)
        return padding.source_along(axis, position, size), position.is_below(size) | (axis.border != CONSTANT)

    def pad(self, source: int, dtype: np.dtype) -> Node:
        """The bits of an image's pad value, repeated to fill a `dtype`."""
        pad = self.plan.sources[source].pad or b"\0"
        return self.given(("pad", source), tables.element_words(pad * (8 // len(pad))).low, dtype)

    def noted(self, faults: Sequence[Node | None]) -> list[Node]:
        """The store of any fault."""
        if not (found := [fault for fault in faults if fault is not None]):
            return []
        worst = functools.reduce(Node.maximum, found)
        return [self.store(self.address(WORKSPACE), worst, wanted=worst > 0)]

    def schedule(
        self, phases: Sequence[Sequence[Node]], blocks: int, threads: int, registers: int, shared: int = 0
    ) -> Schedule:
        """Each phase is its stores. A thread may have at least so many `registers`."""
        check_short(blocks)
        if len(phases) > _MOST_PHASES:
            raise Unsuitable
        resident = min(_REGISTERS // (threads * registers), self.limits.most_shared_bytes // max(shared, 1))
        constants = tuple(map(Expression, phases)), threads, max(min(resident, 1024 // threads), 1)
        words = [value for _, value in self._words.values()]
        carveout = _CARVEOUT * (0 < 4 * shared <= self.limits.most_shared_bytes * _CARVEOUT / 100)
        variant = Variant(".windows.phases_kernel", constants, self._first_word + len(words), True, carveout)
        return Schedule([Launch(variant, blocks, threads, shared, words, first_record=self._first_word)])


class ThreadWindow:
    """A window of a thread's. `index` is its place along each of the plan's axes."""

    least_itemsize = 4

    def __init__(self, graph: KernelGraph, index: Place, live: Node) -> None:
        self.graph, self.index, self.live = graph, index, live

    def offsets(self, axes: Sequence[Axis], tap: Place) -> list[Node]:
        """From the window's first pixel to a tap."""
        zero = self.graph.constant(0, INT32)
        return [tap[axis.spatial] * axis.dilation if axis.kernel > 1 else zero for axis in axes]

    def position(self, spatial: int, dtype: np.dtype) -> Node:
        axes = self.graph.plan.axes
        at = [axis.spatial for axis in axes].index(spatial)
        return (self.index[at] // axes[at].channels).astype(dtype)

    def number(self, place: int, dtype: np.dtype) -> Node:
        return self.graph.given(("number", place), self.graph.plan.numbers[place], dtype)

    @property
    def constants(self) -> Node:
        return self.graph.address(WEIGHT)
