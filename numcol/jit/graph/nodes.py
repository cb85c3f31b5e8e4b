"""Builds a dataflow graph with Python's operators.

Nodes are pure, so equal ones are shared (hash-consing), unused ones vanish, and each is computed outside
every loop that it does not depend on. There are no branches: `where` computes both sides. Integers wrap.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, INT64

BOOL, UINT8, INT32, UINT32 = map(np.dtype, (np.bool_, np.uint8, np.int32, np.uint32))
ANY_FOR_NAN = "any for NaN"
Operand: TypeAlias = "Node | int | float"  # a number takes the dtype of the node beside it

# What an operation does to NumPy's scalars. `quotient` and `remainder` take no negative numbers.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "quotient": operator.floordiv,
    "remainder": operator.mod, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "shl": np.left_shift, "shr": np.right_shift, "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, "min": lambda a, b: a if a < b else b, "max": lambda a, b: a if a > b else b,
    "select": lambda condition, a, b: a if condition else b, "across": lambda a: a,
    "stepped": lambda address, count, step: address + np.int64(count) * step,
}  # fmt: skip
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "quotient": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})


def bits_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


@dataclass(frozen=True)
class Instruction:
    """Of PTX, on 32-bit registers. `twin` does the same to NumPy's scalars."""

    name: str
    twin: Callable[..., Any] = field(repr=False, compare=False)


class Extern(NamedTuple):
    """What an "extern" node does: code that no graph could express."""

    emit: Callable[..., Any]  # (builder, the graph's arguments, *values)
    twin: Callable[..., Any]  # (the graph's arguments, *values)


def _binary(op: str, swapped: bool = False, compares: bool = False) -> Callable[["Node", Any], "Node"]:
    def method(self: "Node", other: Operand) -> "Node":
        pair = self, self.like(other)
        return self.graph.node(op, BOOL if compares else self.dtype, *(pair[::-1] if swapped else pair))

    return method


class Node:
    """One value. `==` is identity: compare values with `equals`."""

    __slots__ = ("args", "detail", "dtype", "graph", "loops", "op", "serial")

    def __init__(
        self, graph: "Graph", op: str, dtype: np.dtype, args: tuple["Node", ...], detail: Any
    ) -> None:
        self.graph, self.op, self.dtype, self.args, self.detail = graph, op, dtype, args, detail
        self.serial = graph.next_serial()
        self.loops: frozenset[Loop] = frozenset().union(*[arg.loops for arg in args])  # that it depends on

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__ = _binary("quotient"), _binary("remainder")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("<", False, True), _binary("<", True, True)
    __le__, __ge__ = _binary("<=", False, True), _binary("<=", True, True)
    equals, differs = _binary("==", False, True), _binary("!=", False, True)
    # With a NaN on either side, these give `other`.
    minimum, maximum = _binary("min"), _binary("max")

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its kernel runs")

    def __neg__(self) -> "Node":
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> "Node":
        return self ^ -1

    def __abs__(self) -> "Node":
        return self.call("fabs") if self.is_float else self.maximum(-self) if self.dtype.kind == "i" else self

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def known(self) -> Any:
        """A constant's value; None for any other node."""
        return self.detail if self.op == "constant" else None

    def like(self, other: Operand) -> "Node":
        if not isinstance(other, Node):
            return self.graph.constant(other, self.dtype)
        assert other.dtype == self.dtype, f"{self.dtype} beside {other.dtype}"
        return other

    def where(self, first: Operand, second: Operand) -> "Node":
        """`first` if this is true, else `second`. One of them must be a node."""
        model: Any = first if isinstance(first, Node) else second
        return self.graph.node("select", model.dtype, self, model.like(first), model.like(second))

    def extreme(self, op: str, other: "Node") -> "Node":
        """Their "min" or "max", where a NaN on either side may give anything. A GPU then is faster."""
        return self.graph.node(op, self.dtype, self, other, detail=ANY_FOR_NAN if self.is_float else None)

    def is_nan(self) -> "Node":
        return self.differs(self) if self.is_float else self.graph.constant(False, BOOL)

    def is_below(self, stop: Operand) -> "Node":
        """Whether `0 <= self < stop`, in one comparison."""
        unsigned = bits_dtype(self.dtype)
        return self.astype(unsigned) < self.like(stop).astype(unsigned)

    def astype(self, dtype: np.dtype) -> "Node":
        """As in C: a float must be within the range of an integer that it becomes."""
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == BOOL else self.graph.node("cast", dtype, self)

    def view(self, dtype: np.dtype) -> "Node":
        source = self.args[0] if self.op == "view" else self
        return source if dtype == source.dtype else self.graph.node("view", dtype, source)

    def call(self, name: str, *others: Operand) -> "Node":
        """The function of that name in C's math.h."""
        return self.graph.node("call", self.dtype, self, *map(self.like, others), detail=name)

    def stepped(self, count: "Node", step: "Node") -> "Node":
        """On a GPU: this address plus the product of two int32s, in one instruction."""
        return (
            self if 0 in (count.known, step.known) else self.graph.node("stepped", INT64, self, count, step)
        )

    def ptx(self, instruction: Instruction, *others: Operand) -> "Node":
        return self.graph.node("ptx", self.dtype, self, *map(self.like, others), detail=instruction)

    def across_lanes(self) -> "Node":
        """The largest value in a vector's lanes."""
        return self.graph.node("across", self.dtype, self)

    def sum_of_lanes(self) -> "Node":
        """Of floats, pairwise."""
        return self.graph.node("sum lanes", self.dtype, self)

    def count_lanes(self) -> "Node":
        """In how many of a vector's lanes it is true."""
        return self.graph.node("count lanes", INT64, self)

    def decoded(self, element: np.dtype) -> "Node":
        """The number that these bits stand for in an array of that dtype."""
        if dtypes.is_small_float(element):
            return self.graph.node("decode", FLOAT32, self, detail=element)
        return self.differs(0) if element == BOOL else self.view(element)

    def encoded(self, element: np.dtype) -> "Node":
        """Its bits in an array of that dtype: floats round once, and integers saturate."""
        number = self.astype(UINT8) if self.dtype == BOOL else self
        if self.dtype == element:
            return number.view(bits_dtype(element))
        return self.graph.node("encode", bits_dtype(element), number, detail=element)


class Loop:
    """Runs at least once. `carry` its variables, build the body from them, and `close` it.

    It may have a `guard`, without which it does not run at all, and its variables keep their starts.
    """

    def __init__(self, graph: "Graph", *guard: Node) -> None:
        self.graph, self.serial, self.guard = graph, graph.next_serial(), guard
        self.starts: dict[Node, Node] = {}

    def carry(self, start: Node) -> Node:
        variable = Node(self.graph, "variable", start.dtype, (), self)
        variable.loops, self.starts[variable] = frozenset([self]), start
        return variable

    def close(
        self, following: dict[Node, Node], again: Node, stores: Sequence[Node] = ()
    ) -> dict[Node, Node]:
        """`following` has each variable's next value, and the answer its last. All lanes leave together."""
        self.following, self.again, self.stores = following, again.across_lanes(), stores
        inner = [self.again, *stores, *following.values(), *map(self.starts.__getitem__, following)]
        outer = frozenset().union(*[node.loops for node in (*inner, *self.guard)]) - {self}
        results = {each: Node(self.graph, "result", each.dtype, (), (self, each)) for each in following}
        for result in results.values():
            result.loops = outer
        return results


class Graph:
    for_vectors = False  # whether it will run on the CPU's

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._integers: dict[tuple[int, np.dtype], Node] = {}
        self.size = 0

    def next_serial(self) -> int:
        self.size += 1
        return self.size

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        """Remembers Python's integers, which take a third of the planning to convert again."""
        if type(value) is not int:
            return self._converted(value, dtype)
        if (found := self._integers.get((value, dtype))) is None:
            found = self._integers[value, dtype] = self._converted(value, dtype)
        return found

    def _converted(self, value: Any, dtype: np.dtype) -> Node:
        if dtype.kind in "iu":
            value = np.uint64(int(value) % 2**64)
        with np.errstate(over="ignore"):
            number = np.asarray(value).astype(dtype)[()]
        key = dtype, number.tobytes()
        if key not in self._nodes:
            self._nodes[key] = Node(self, "constant", dtype, (), number)
        return self._nodes[key]

    def node(self, op: str, dtype: np.dtype, *args: Node, detail: Any = None) -> Node:
        if op in _COMMUTATIVE and args[0].op == "constant":
            args = args[::-1]
        key = op, dtype, args, detail
        if key not in self._nodes:
            simpler = self._simplified(op, dtype, args)
            self._nodes[key] = Node(self, op, dtype, args, detail) if simpler is None else simpler
        return self._nodes[key]

    def _simplified(self, op: str, dtype: np.dtype, args: tuple[Node, ...]) -> Node | None:
        values = [arg.known for arg in args]
        if op == "select" and (values[0] is not None or args[1] is args[2]):
            return args[1 if values[0] else 2]
        if not args or values[-1] is None:
            return None
        if all(value is not None for value in values) and (op in ARITHMETIC or op in ("cast", "view")):
            with np.errstate(all="ignore"):
                return self.constant(computed(op, dtype, values), dtype)
        if op == "and" and dtype == BOOL:
            return args[0 if values[1] else 1]
        if (op == "or" and dtype == BOOL and values[1]) or (
            op == "mul" and not args[0].is_float and not values[1]
        ):
            return args[1]
        return args[0] if values[-1] == _NEUTRAL.get(op) and (op == "mul" or not args[0].is_float) else None

    def argument(self, index: int, dtype: np.dtype = INT64) -> Node:
        """One of the integers that the graph's primitive is called with."""
        return self.node("argument", dtype, detail=index)

    def word(self, index: int, dtype: np.dtype = INT64, table: int = 0, further: Node | None = None) -> Node:
        """The low bits of a word in the table that the argument `table` is. `further` adds to the index."""
        offset = [] if further is None else [further.astype(INT64)]
        return self.node("word", bits_dtype(dtype), *offset, detail=(table, index)).decoded(dtype)

    def lane(self) -> Node:
        return self.node("lane", INT32)

    def load(self, address: Node, dtype: np.dtype, lane_step: int = 0, shared: bool = False) -> Node:
        """Each further lane reads `lane_step` bytes further on. `shared` is a GPU block's memory."""
        return self.node("load", dtype, address, detail=(shared, 1, lane_step))

    def load_words(self, address: Node, count: int, shared: bool = False) -> list[Node]:
        """On a GPU: 1, 2 or 4 uint32s in one access."""
        whole = self.node("load", UINT32, address, detail=(shared, count, 0))
        return [self.node("part", UINT32, whole, detail=at) for at in range(count)] if count > 1 else [whole]

    def store(self, address: Node, *values: Node, wanted: Node | None = None, shared: bool = False) -> Node:
        """Of neighbouring values. Give it to a loop or an `Expression`, or it vanishes."""
        wanted = self.constant(True, BOOL) if wanted is None else wanted
        return self.node("store", BOOL, address, wanted, *values, detail=shared)

    def fold(
        self, count: Node, start: Sequence[Node], step: Callable[[Node, list[Node]], Sequence[Node]]
    ) -> list[Node]:
        """`state = step(index, state)`, `count` times and at least once."""
        loop = Loop(self)
        index, *state = map(loop.carry, [count.like(0), *start])
        following = dict(zip(state, step(index, list(state)), strict=True)) | {index: index + 1}
        return list(map(loop.close(following, index + 1 < count).__getitem__, state))

    def each(self, count: Node, stores: Callable[[Node], Sequence[Node]]) -> Node:
        """The stores for each index below `count`, and at least for 0."""
        loop = Loop(self)
        body = stores(index := loop.carry(count.like(0)))
        return loop.close({index: index + 1}, index + 1 < count, body)[index]

    def each_in_range(
        self, start: Node, stop: Node, step: int, stores: Callable[[Node], Sequence[Node]]
    ) -> Node:
        """For a range that may be empty; a step of 0 takes only its start. Each store must use the index."""
        loop = Loop(self, start < stop)
        body = stores(index := loop.carry(start))
        again = index + step < stop if step else self.constant(False, BOOL)
        return loop.close({index: index + step}, again, body)[index]


def computed(op: str, dtype: np.dtype, values: Sequence[Any]) -> Any:
    if op in ARITHMETIC:
        return ARITHMETIC[op](*values)
    return values[0].astype(dtype) if op == "cast" else values[0].view(dtype)
