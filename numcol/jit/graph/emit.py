"""Makes LLVM code of an expression. On the CPU, what varies between lanes is a vector; the rest is scalar."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.jit import casts, memory, tables
from numcol.jit.graph import lanes
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.interpret import Space, interpret
from numcol.jit.graph.nodes import BOOL, Loop, Node
from numcol.jit.primitives import (
    I32,
    I64,
    Value,
    assembly,
    call,
    hint_loop,
    on_gpu,
    pack,
    primitive,
    resize,
    shuffle,
    splat,
    unpack,
)

_I1 = ir.IntType(1)
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_INTEGERS = {"quotient": "udiv", "remainder": "urem", "and": "and_", "or": "or_", "shr": "lshr"}
_VECTOR_FUNCTIONS = frozenset({"sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign"})
SharedPointer = Callable[[Any, Value, Any], Value]


def _scalar_type(node: Node) -> Any:
    return _I1 if node.dtype == BOOL else casts.number_type(node.dtype)


class _Emitter:
    def __init__(
        self, builder: Any, expression: Expression, arguments: Sequence[Value], lanes: int, shared: Any
    ) -> None:
        self.builder, self.expression, self.arguments = builder, expression, arguments
        self.lanes, self.shared_pointer = lanes, shared
        self.varying = expression.varying() if lanes > 1 else set()
        self.values: dict[Node, Value] = {}

    def type_of(self, node: Node) -> Any:
        return ir.VectorType(_scalar_type(node), self.lanes) if node in self.varying else _scalar_type(node)

    def value_for(self, user: Node, node: Node) -> Value:
        if user not in self.varying or node in self.varying:
            return self.values[node]
        return splat(self.builder, self.values[node], self.lanes)

    def run(self, scope: Loop | None) -> None:
        results: dict[Node, Value] = {}
        for node in self.expression.bodies[scope]:
            if node.op != "result":
                self.values[node] = self.value(node)
                continue
            loop, variable = node.detail
            if variable not in results:
                results |= self.guarded(loop) if loop.guard else self.loop(loop)
            self.values[node] = results[variable]

    def guarded(self, loop: Loop) -> dict[Node, Value]:
        builder = self.builder
        starts = {each: self.value_for(each, loop.starts[each]) for each in self.expression.variables[loop]}
        skipped = builder.block
        with builder.if_then(self.values[loop.guard[0]]):
            ends, ran = self.loop(loop), builder.block
        results = {each: builder.phi(self.type_of(each)) for each in starts}
        for each, result in results.items():
            result.add_incoming(starts[each], skipped)
            result.add_incoming(ends[each], ran)
        return results

    def loop(self, loop: Loop) -> dict[Node, Value]:
        builder, variables = self.builder, self.expression.variables[loop]
        starts = [self.value_for(each, loop.starts[each]) for each in variables]
        entry, body = builder.block, builder.append_basic_block("loop")
        builder.branch(body)
        builder.position_at_end(body)
        self.values |= {each: builder.phi(self.type_of(each)) for each in variables}
        self.run(loop)
        following = {each: self.value_for(each, loop.following[each]) for each in variables}
        for each, start in zip(variables, starts, strict=True):
            self.values[each].add_incoming(start, entry)
            self.values[each].add_incoming(following[each], builder.block)
        branch = builder.cbranch(self.values[loop.again], body, done := builder.append_basic_block("done"))
        if not on_gpu(builder):
            hint_loop(builder, branch, "llvm.loop.disable_nonforced")
        builder.position_at_end(done)
        return following

    def value(self, node: Node) -> Value:
        builder, op, kind = self.builder, node.op, self.type_of(node)
        if op == "constant":
            return kind(node.detail.item())
        if op == "argument":
            return resize(builder, self.arguments[node.detail], kind.width, signed=True)
        if op == "word":
            at = functools.reduce(builder.add, map(self.values.get, node.args), I64(node.detail[1]))
            return tables.emit_word(builder, self.arguments[node.detail[0]], at, kind)
        if op == "lane":
            return kind(list(range(self.lanes)) if node in self.varying else 0)
        if op in (
            "load",
            "store",
            "across",
            "load lanes",
            "store lanes",
            "count lanes",
            "sum lanes",
            "prefetch",
        ):
            return getattr(self, op.replace(" ", "_"))(node)
        given = [self.value_for(node, arg) for arg in node.args]
        if op == "select":
            return builder.select(self.values[node.args[0]], *given[1:])
        if op == "part":
            return builder.extract_element(given[0], I32(node.detail))
        if op == "stepped":
            return memory.emit_stepped(builder, *given)
        if op == "ptx":
            registers, letter = range(len(given) + 1), "f" if node.is_float else "r"
            text = f"{node.detail.name} {', '.join(f'${at}' for at in registers)};"
            return assembly(builder, text, "=" + ",".join(letter * len(registers)), kind, *given, pure=True)
        if op == "extern":
            return node.detail.emit(builder, self.arguments, *given)
        if op == "call":
            return self.function(node, given)
        if op in ("cast", "view", "decode", "encode"):
            return self.converted(node, *given)
        if op in ("min", "max"):
            return builder.select(self.compared(node, "<" if op == "min" else ">", given), *given)
        if node.dtype == BOOL and op in ("<", "<=", "==", "!="):
            return self.compared(node, op, given)
        if node.is_float:
            return getattr(builder, _ON_FLOATS[op])(*given, flags=["contract"] * (not on_gpu(builder)))
        return getattr(
            builder, "ashr" if op == "shr" and node.dtype.kind == "i" else _ON_INTEGERS.get(op, op)
        )(*given)

    def compared(self, node: Node, symbol: str, given: list[Value]) -> Value:
        builder, kind = self.builder, node.args[0].dtype.kind
        if kind == "f":
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, *given)
        return (builder.icmp_signed if kind == "i" else builder.icmp_unsigned)(symbol, *given)

    def converted(self, node: Node, value: Value) -> Value:
        builder, (source,) = self.builder, node.args
        if node.op == "view":
            return builder.bitcast(value, self.type_of(node))
        if node.op == "cast" and source.is_float and not node.is_float:
            return (builder.fptosi if node.dtype.kind == "i" else builder.fptoui)(value, self.type_of(node))
        if node.op == "cast":
            return casts.convert(builder, value, source.dtype, node.dtype)
        vector = value if node in self.varying else pack(builder, [value])
        if node.op == "decode":
            vector = casts.decode(builder, vector, node.detail)
        else:
            vector = casts.encode(builder, vector, source.dtype, None, node.detail)
        return vector if node in self.varying else unpack(builder, vector)[0]

    def function(self, node: Node, given: list[Value]) -> Value:
        builder, bits, name = self.builder, 8 * node.dtype.itemsize, node.detail
        if name in _VECTOR_FUNCTIONS and not on_gpu(builder):
            lanes = f"v{self.lanes}" * (node in self.varying)
            return call(builder, f"llvm.{name}.{lanes}f{bits}", self.type_of(node), *given)
        name = "__nv_" * on_gpu(builder) + name + "f" * (bits == 32)
        if node not in self.varying:
            return call(builder, name, _scalar_type(node), *given)
        each_lane = zip(*(unpack(builder, vector) for vector in given), strict=True)
        return pack(builder, [call(builder, name, _scalar_type(node), *lane) for lane in each_lane])

    def across(self, node: Node) -> Value:
        builder, value = self.builder, self.values[node.args[0]]
        if node.args[0] not in self.varying:
            return value
        if node.dtype == BOOL:
            return builder.icmp_unsigned(
                "!=", builder.bitcast(value, flags := ir.IntType(self.lanes)), flags(0)
            )
        return call(builder, f"llvm.vector.reduce.smax.v{self.lanes}i32", I32, value)

    def load(self, node: Node) -> Value:
        builder, (shared, count, step) = self.builder, node.detail
        address, element = self.values[node.args[0]], _scalar_type(node)
        kind = ir.VectorType(element, count) if count > 1 else element
        if shared:
            return builder.load(self.shared_pointer(builder, address, kind), align=memory.size_of(kind))
        if node.args[0] in self.varying:
            return lanes.load_each(builder, unpack(builder, address), element, step)
        if node in self.varying:
            return lanes.load_spaced(builder, address, self.type_of(node), step)
        return memory.emit_load(builder, address, kind)

    def load_lanes(self, node: Node) -> Value:
        address, count, _ = (self.values[arg] for arg in node.args)
        return lanes.load_first(self.builder, address, self.type_of(node), count)

    def store_lanes(self, node: Node) -> None:
        address, count, step, *values = (self.values[arg] for arg in node.args)
        (whole, dense), builder = node.detail, self.builder
        vectors = [
            each if isinstance(each.type, ir.VectorType) else splat(builder, each, self.lanes)
            for each in values
        ]
        lanes.store(builder, address, vectors, None if whole else count, None if dense else step)

    def prefetch(self, node: Node) -> None:
        memory.fetch_line(self.builder, self.values[node.args[0]], level=2)

    def count_lanes(self, node: Node) -> Value:
        flags = self.builder.bitcast(self.values[node.args[0]], ir.IntType(self.lanes))
        return resize(self.builder, self.builder.ctpop(flags), 64)

    def sum_lanes(self, node: Node) -> Value:
        builder, vector = self.builder, self.values[node.args[0]]
        while (half := vector.type.count // 2) > 0:
            vector = builder.fadd(
                *(shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
            )
        return unpack(builder, vector)[0]

    def store(self, node: Node) -> None:
        builder, (address, wanted, *values) = self.builder, [self.values[arg] for arg in node.args]
        value = pack(builder, values) if len(values) > 1 else values[0]
        with builder.if_then(wanted):
            if node.detail:
                pointer = self.shared_pointer(builder, address, value.type)
                builder.store(value, pointer, align=memory.size_of(value.type))
            else:
                memory.emit_store(builder, address, value)


def emit(
    builder: Any, expression: Expression, arguments: Sequence[Value], lanes: int = 1, shared: Any = None
) -> list[Value]:
    """The roots' values. `shared(builder, offset, type)` makes a pointer into a GPU block's memory."""
    emitter = _Emitter(builder, expression, arguments, lanes, shared)
    emitter.run(None)
    return [emitter.values[root] for root in expression.roots]


def _flat_values(builder: Any, values: Sequence[Value]) -> Iterator[Value]:
    for value in values:
        if isinstance(value.type, ir.Aggregate):
            yield from _flat_values(builder, cgutils.unpack_tuple(builder, value, len(value.type.elements)))
        else:
            yield value


def _flat_twins(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if hasattr(value, "strides") and hasattr(value, "address"):
            yield from (value.address, *value.strides)
        else:
            yield from _flat_twins(value) if isinstance(value, tuple) else [value]


@functools.cache
def as_primitive(expression: Expression, shared: tuple[SharedPointer, Space] | None = None) -> Any:
    """Does the expression's stores. Its arguments are flattened: a view is an address and strides."""
    pointer, space = shared or (None, None)

    def lower(builder: Any, *arguments: Value) -> None:
        emit(builder, expression, [*_flat_values(builder, arguments)], 1, pointer)

    @primitive(lambda *kinds: (types.none, *map(types.unliteral, kinds)), lower)
    def run(*arguments: Any) -> None:
        interpret(expression, [*_flat_twins(arguments)], space)

    return run
