"""Loops that say whether to unroll, and the arrays and masks that unrolled ones keep in registers.

In Python the loops are ranges and the arrays are lists.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin

from numcol.cuda.primitives.int32 import Int32
from numcol.internals.numba import data_model
from numcol.jit.memory import Opaque
from numcol.jit.primitives import (
    I32,
    Value,
    hint_loop,
    inlined,
    lower_type,
    pack,
    primitive,
    typed,
    unpack,
)


class _Counter(types.SimpleIteratorType):
    def __init__(self, hint: str) -> None:
        self.hint = hint
        super().__init__(f"numcol_counter({hint})", Int32)


lower_type(_Counter, lambda kind: ir.LiteralStructType([I32.as_pointer(), I32]))


def _emit_counter(builder: Any, count: Value) -> Value:
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, I32(0)), count])


@lower_builtin("iternext", _Counter)
def _advance(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
    head = builder.block

    def hinting(jump: Callable[..., Any]) -> Callable[..., Any]:
        """The hint belongs on the jumps back to the loop's head, which Numba has yet to emit."""

        def hinted(*operands: Any) -> Any:
            branch = jump(*operands)
            if any(operand is head for operand in operands):
                hint_loop(builder, branch, signature.args[0].hint)
            return branch

        return hinted

    builder.branch, builder.cbranch = hinting(builder.branch), hinting(builder.cbranch)
    place, count = cgutils.unpack_tuple(builder, arguments[0], 2)
    index = builder.load(place)
    builder.store(builder.add(index, I32(1), flags=["nsw"]), place)
    pair = context.make_helper(builder, signature.return_type)
    pair.first, pair.second = index, builder.icmp_signed("<", index, count)
    return pair._getvalue()  # documented, despite its name


@primitive(typed(_Counter("llvm.loop.unroll.full"), Int32), _emit_counter)
def unrolled(count: int) -> range:
    """`count` must be a constant. A `continue` inside can keep the loops around it from unrolling."""
    return range(count)


@primitive(typed(_Counter("llvm.loop.unroll.disable"), Int32), _emit_counter)
def rolled(count: int) -> range:
    return range(count)


@functools.cache
def repeated(body: Callable[[int, Any], None], count: int) -> Callable[[int, Any], None]:
    """Calls `body(index, arguments)` for so many indices from the one given. It serves where `unrolled` would
    not: past some size, the compiler keeps a loop, and the registers that it indexes go to memory."""
    if count == 1:
        return body
    half = count // 2
    early, late = repeated(body, half), repeated(body, count - half)

    @inlined(body.__qualname__, count)
    def both(index: int, arguments: Any) -> None:
        early(index, arguments)
        late(index + half, arguments)

    return both


@inlined()
def no_op(*arguments: Any) -> None:
    """Stands for a device function that a variant does without."""


class Registers(types.Type):
    """Every index must be a constant once the loops are unrolled, or the array goes to slow memory."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"numcol_registers({element})")


lower_type(Registers, lambda kind: data_model(kind.element).get_value_type().as_pointer())


@functools.lru_cache(maxsize=None, typed=True)
def registers(element: Any, count: int, zero: Any = 0) -> Callable[[], list[Any]]:
    """The primitive that makes an array of zeros. It lasts as long as the function that calls this."""

    def emit(builder: Any) -> Value:
        kind = data_model(element).get_value_type()
        array = builder.gep(cgutils.alloca_once(builder, ir.ArrayType(kind, max(count, 1))), [I32(0), I32(0)])
        write(builder, array, I32(0), [kind(None)] * count)
        return array

    @primitive(typed(Registers(element)), emit)
    def zeros() -> list[Any]:
        return [zero] * count

    return zeros


def read(builder: Any, array: Value, at: Value, count: int) -> list[Value]:
    first = builder.gep(array, [at], inbounds=True)
    return [builder.load(builder.gep(first, [I32(index)], inbounds=True)) for index in range(count)]


def write(builder: Any, array: Value, at: Value, values: list[Value]) -> None:
    first = builder.gep(array, [at], inbounds=True)
    for index, value in enumerate(values):
        builder.store(value, builder.gep(first, [I32(index)], inbounds=True))


primitive(
    lambda array, at: (array.element, array, Int32) if isinstance(array, Registers) else None,
    lambda builder, array, at: read(builder, array, at, 1)[0],
    Registers, Int32,
)(operator.getitem)  # fmt: skip
primitive(
    lambda array, *_: (types.none, array, Int32, array.element) if isinstance(array, Registers) else None,
    lambda builder, array, at, value: write(builder, array, at, [value]),
    Registers, Int32, types.Any,
)(operator.setitem)  # fmt: skip


def _emit_pick(builder: Any, arrays: Value, at: Value) -> Value:
    values = [read(builder, array, at, 1)[0] for array in cgutils.unpack_tuple(builder, arrays)]
    join = cgutils.pack_array if isinstance(arrays.type, ir.ArrayType) else cgutils.make_anonymous_struct
    return join(builder, values)


@primitive(
    lambda arrays, at: (types.BaseTuple.from_types([array.element for array in arrays]), arrays, Int32),
    _emit_pick,
)
def pick(arrays: tuple[list[Any], ...], at: int) -> tuple[Any, ...]:
    """The same element of each array."""
    return tuple(array[at] for array in arrays)


class Queues(NamedTuple):
    """A shift register of Int32s. A loop fills it without the run-time index that would spill an array."""

    empty: Callable[[], Any]
    push: Callable[[Any, int], Any]
    get: Callable[[Any, int], int]  # the index must be a constant
    kind: Any


@functools.cache
def queues(count: int) -> Queues:
    kind = Opaque(ir.VectorType(I32, count))

    @primitive(typed(kind), lambda builder: kind.kind(None))
    def empty() -> Any:
        return (0,) * count

    @primitive(
        typed(kind, kind, Int32),
        lambda builder, queue, last: pack(builder, [*unpack(builder, queue)[1:], last]),
    )
    def push(queue: Any, last: int) -> Any:
        return (*queue[1:], last)

    @primitive(typed(Int32, kind, Int32), lambda builder, queue, index: builder.extract_element(queue, index))
    def get(queue: Any, index: int) -> int:
        return int(queue[index])

    return Queues(empty, push, get, kind)


def flags_type(count: int) -> Any:
    return Opaque(ir.ArrayType(ir.IntType(1), count))


@functools.cache
def mask_within(count: int, as_flags: bool = False) -> Callable[[int, int, int], int]:
    """Its primitive sets bit i if 0 <= start + i * step < stop. `as_flags`, each stays in a predicate."""

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        indices = (builder.add(start, builder.mul(step, I32(bit))) for bit in range(count))
        flags, mask = [builder.icmp_unsigned("<", index, stop) for index in indices], I32(0)
        if as_flags:
            return cgutils.pack_array(builder, flags)
        for bit, inside in enumerate(flags):
            mask = builder.or_(mask, builder.select(inside, I32(1 << bit), I32(0)))
        return mask

    @primitive(typed(flags_type(count) if as_flags else Int32, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return sum(1 << bit for bit in range(count) if 0 <= start + bit * step < stop)

    return within
