"""A kernel's parameters: records of integers, laid flat in a table of 64-bit words.

A CPU kernel gets the table's address. A GPU kernel gets the table itself, by value, so a launch needs no
upload and can be captured in a graph. In Python it is a list.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from numcol.internals.numba import data_model
from numcol.jit.primitives import I32, I64, Value, multiply_high, on_gpu, primitive, typed

Table = Any
Long: TypeAlias = Annotated[int, "64 bits wide in every kernel"]
Record = TypeVar("Record", bound=tuple[Any, ...])

# Every table starts with the addresses of the arrays, which a GPU launch fills in.
SOURCE, TARGET, WEIGHTS, FIRST_RECORD = range(4)
GPU_SYMBOL = "numcol_table"
MOST_GPU_WORDS = 4094  # what a kernel's parameters may take
_CONSTANT_MEMORY = 4
_RECORDS_KEPT = 64  # every simulated thread reads the same few


def flatten(record: Any) -> Iterator[int]:
    if isinstance(record, int | np.integer):
        yield int(record)
    else:
        for field in record:
            yield from flatten(field)


class Element(NamedTuple):
    """An array element of up to 16 bytes."""

    low: Long
    high: Long


def element_words(element: bytes) -> Element:
    padded = element.ljust(16, b"\0")
    return Element(*(int.from_bytes(half, "little", signed=True) for half in (padded[:8], padded[8:])))


@functools.cache
def words_in(kind: Any) -> int:
    return sum(map(words_in, get_type_hints(kind).values())) if hasattr(kind, "_fields") else 1


def words_of(records: Iterable[Any]) -> int:
    kinds: list[Any] = [type(record) for record in records]
    return sum(map(words_in, kinds))


def emit_word(builder: Any, table: Value, at: Value, kind: Any = I64) -> Value:
    """Loads a word, or its low half."""
    if on_gpu(builder):
        # NVVM cannot index a parameter, so it sees constant memory; the toolchain then renames the space.
        words = builder.module.globals.get(GPU_SYMBOL)
        if words is None:
            words = ir.GlobalVariable(
                builder.module, ir.ArrayType(I64, MOST_GPU_WORDS), GPU_SYMBOL, _CONSTANT_MEMORY
            )
            words.global_constant, words.align = True, 8
        address = builder.gep(words, [I32(0), at], inbounds=True)
        return builder.load(builder.bitcast(address, kind.as_pointer(_CONSTANT_MEMORY)))
    return builder.load(builder.inttoptr(builder.add(table, builder.mul(at, I64(8))), kind.as_pointer()))


def words_at(builder: Any, address: Value, count: int) -> list[Value]:
    return [emit_word(builder, address, I64(index)) for index in range(count)]


@primitive(typed(types.int64, types.int64, types.int64), emit_word)
def word(table: Table, at: int) -> int:
    return int(table[at])


def reader(record: type[Record], integer: Any = types.int64, first: int = 0) -> Callable[..., Record]:
    """The primitive (table, word) that reads one kind of record; or (table, index=0), of those that start at
    word `first`. `int` fields get the Numba type `integer`, `Long` ones 64 bits. Unused ones cost nothing."""

    def numba_type(kind: Any) -> Any:
        if hasattr(kind, "_fields"):
            fields = get_type_hints(kind, include_extras=True).values()
            return types.BaseTuple.from_types([*map(numba_type, fields)], kind)
        return integer if kind is int else types.int64

    whole, count = numba_type(record), words_in(record)

    def emit(builder: Any, table: Value, at: Value = None) -> Value:
        if first:
            at = builder.mul(at or I64(0), I64(count))
        offsets = iter(range(first, first + count))

        def build(kind: Any) -> Value:
            lowered = data_model(kind).get_value_type()
            if not isinstance(kind, types.BaseTuple):
                return emit_word(builder, table, builder.add(at, I64(next(offsets))), lowered)
            value = lowered(ir.Undefined)
            for index, field in enumerate(kind):
                value = builder.insert_value(value, build(field), index)
            return value

        return build(whole)

    def rebuild(kind: Any, words: Iterator[int]) -> Any:
        if isinstance(kind, types.BaseTuple):
            return kind.instance_class(*[rebuild(field, words) for field in kind])
        return next(words)

    record_of = functools.lru_cache(_RECORDS_KEPT)(lambda *words: rebuild(whole, iter(words)))

    @primitive(lambda *given: (whole, *[types.int64] * len(given)), emit)
    def read(table: Table, at: int = 0) -> Any:
        at = first + at * count if first else at
        return record_of(*table[at : at + count])

    return read


class Divisor(NamedTuple):
    """Divides by a multiplication and a shift (Granlund and Montgomery, 1994)."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 32) * ((1 << shift) - value) // value + 1, shift)


@register_jitable
def divide(number: int, by: Divisor) -> tuple[int, int]:
    """divmod(number, by.value), for a number from 0 to 2**31 - 1."""
    quotient = (multiply_high(number, by.multiplier) + number) >> by.shift
    return quotient, number - quotient * by.value


class TableDim(NamedTuple):
    """A `LoopDim` as a kernel finds it in its table."""

    place: Divisor  # its place value in a flat index: the product of the extents inside it
    extent: Divisor


def table_dim(place: int, extent: int) -> TableDim:
    return TableDim(divisor(place), divisor(extent))


@register_jitable
def coordinate(index: int, dim: TableDim) -> int:
    return divide(divide(index, dim.place)[0], dim.extent)[1]
