"""Integers that stay 32 bits wide in a GPU kernel.

Numba widens every result to 64 bits, which doubles a GPU's index arithmetic. Two `Int32`s, or one and a
literal, give an `Int32`; with any other integer they give an int64, as an address needs. So the shared index
math compiles to either width from the same source. In Python they are plain integers.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core import cgutils
from numba.extending import lower_cast

from numcol.jit.memory import emit_stepped
from numcol.jit.primitives import I32, Value, lower_type, primitive, resize, typed


class Int32Type(types.Type):
    def unify(self, context: Any, other: Any) -> Any:
        return _common(self, other)


Int32 = Int32Type("numcol_int32")
lower_type(Int32Type, lambda kind: I32)


def _common(*kinds: Any) -> Any:
    if Int32 not in kinds or not all(isinstance(kind, Int32Type | types.Integer) for kind in kinds):
        return None
    small = [kind == Int32 or abs(getattr(kind, "literal_value", 2**31)) < 2**31 for kind in kinds]
    return Int32 if all(small) else types.int64


@lower_cast(types.Integer, Int32Type)
@lower_cast(types.IntegerLiteral, Int32Type)
def _narrow(context: Any, builder: Any, source: Any, target: Any, value: Value) -> Value:
    if isinstance(source, types.IntegerLiteral):
        return I32(source.literal_value)
    return resize(builder, value, 32, source.signed)


@lower_cast(Int32Type, types.Integer)
def _widen(context: Any, builder: Any, source: Any, target: Any, value: Value) -> Value:
    return resize(builder, value, target.bitwidth, signed=True)


@primitive(lambda number: (Int32, Int32), lambda builder, number: number)
def i32(number: int) -> int:
    assert -(2**31) <= number < 2**31, "a plan let an index outgrow 32 bits"
    return int(number)


@primitive(lambda number: (types.int64, types.int64), lambda builder, number: number)
def i64(number: int) -> int:
    return int(number)


@primitive(typed(types.int64, types.int64, Int32, Int32), emit_stepped)
def stepped(address: int, count: int, step: int) -> int:
    return address + count * step


Record = TypeVar("Record", bound=tuple[int, ...])


@functools.lru_cache(maxsize=None, typed=True)
def constants(record: Record) -> Callable[[], Record]:
    """The primitive that makes a NamedTuple of `Int32`s. A helper that takes its sizes so is compiled by
    Numba once for all kernels, and NVVM still sees constants."""
    kind = types.NamedUniTuple(Int32, len(record), type(record))

    @primitive(typed(kind), lambda builder: cgutils.pack_array(builder, [I32(int(each)) for each in record]))
    def make() -> Record:
        return record

    return make


def _floor_divide(builder: Any, a: Value, b: Value) -> Value:
    """Python's, for a positive divisor: a negative number is complemented before and after."""
    sign = builder.ashr(a, I32(31))
    return builder.xor(builder.udiv(builder.xor(a, sign), b), sign)


def _choose(comparison: str) -> Callable[..., Value]:
    return lambda builder, a, b: builder.select(builder.icmp_signed(comparison, a, b), a, b)


def _instruction(name: str, *first: str) -> Callable[..., Value]:
    return lambda builder, *operands: getattr(builder, name)(*first, *operands)


def _define(function: Any, emit: Callable[..., Value], operands: int = 2, result: Any = None) -> None:
    def typer(*kinds: Any) -> Any:
        common = _common(*kinds) if len(kinds) == operands else None
        return common and (result or common, *[common] * operands)

    primitive(typer, emit, *[Int32Type] * operands)(function)


for _name, _emit in {
    **{name: _instruction(name) for name in ("add", "sub", "mul", "xor")},
    "floordiv": _floor_divide,
    "mod": lambda builder, a, b: builder.sub(a, builder.mul(_floor_divide(builder, a, b), b)),
    "and": _instruction("and_"),
    "or": _instruction("or_"),
    "lshift": _instruction("shl"),
    "rshift": _instruction("lshr"),  # only what is not negative, or is unsigned, gets shifted
}.items():
    _define(getattr(operator, f"__{_name}__"), _emit)
    _define(getattr(operator, f"__i{_name}__"), _emit)
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
    _define(getattr(operator, _name), _instruction("icmp_signed", _symbol), result=types.boolean)
_define(operator.neg, _instruction("neg"), operands=1)
_define(min, _choose("<"))
_define(max, _choose(">"))
