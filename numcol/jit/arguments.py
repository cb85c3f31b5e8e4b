"""How an algorithm's loops get their index, arrays and numbers from a kernel's table.

The *kind* of an argument says what is compiled in: `int`, `Index`, a number's `Conversion`, a `Stored` array,
or a `Group` of kinds. The values are words of the table. An array arrives as a *view*, which is indexed as in
NumPy, except that indices are neither checked nor wrapped, and that nested tuples of them count as flat.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin

from numcol.jit import memory, scalars, tables
from numcol.jit.primitives import I32, I64, Value, declare, lower_type, primitive
from numcol.jit.scalars import Conversion, Number
from numcol.jit.tables import Table


class Index(NamedTuple):
    """The index of one loop, from the flat index: `flat // place % extent`."""

    place: int
    extent: int


class Stored(NamedTuple):
    """An array. Its words: where among the addresses its own is, then its offset and its strides."""

    conversion: Conversion  # from an element to the number that the loops see
    rank: int | None  # with none, the addresses hold its one element, and the loops get that number


class Group(NamedTuple):
    container: type  # `tuple`, or a NamedTuple
    kinds: tuple[Any, ...]


class View:
    """The twin of a view. Every access is checked against the arrays of the call."""

    def __init__(self, conversion: Conversion, address: int, *strides: int) -> None:
        self.conversion, self.address, self.strides = conversion, address, strides

    def __getitem__(self, index: Any) -> Any:
        keeps_view = isinstance(index, tuple) and index[-1:] == (...,)
        indices = list(tables.flatten(index[:-1] if keeps_view else index))
        address = self.address + sum(map(operator.mul, indices, self.strides))
        if keeps_view or len(indices) < len(self.strides):
            return View(self.conversion, address, *self.strides[len(indices) :])
        return scalars.decoder(*self.conversion)(memory.peek(address, self.conversion.source.itemsize))

    def __setitem__(self, index: Any, number: Number) -> None:
        element, kind = self.conversion[:2]
        memory.poke(self[index, ...].address, scalars.elements_of([number], kind, element).tobytes())


class _ViewType(types.Type):
    def __init__(self, conversion: Conversion, rank: int) -> None:
        self.conversion, self.rank, self.number = conversion, rank, numba.from_dtype(conversion.target)
        super().__init__("_".join(map(str, ("numcol_view", *conversion, rank))))


lower_type(_ViewType, lambda view: ir.ArrayType(I64, 1 + view.rank))


def _leaves(kind: Any) -> list[Any]:
    return [leaf for part in kind for leaf in _leaves(part)] if isinstance(kind, types.BaseTuple) else [kind]


def _indexed(view: _ViewType, index: Any) -> Any:
    """The type of `view[index]`, or None if there are too many indices."""
    leaves = _leaves(index)
    rest = view.rank - len(leaves) + leaves.count(types.ellipsis)
    if rest < 0:
        return None
    return _ViewType(view.conversion, rest) if rest or types.ellipsis in leaves else view.number


def _emit_narrowed(context: Any, builder: Any, view: Value, kind: Any, index: Value) -> list[Value]:
    """The address of `view[index]`, and the strides that are left."""
    words = cgutils.unpack_tuple(builder, view)

    def take(kind: Any, index: Value) -> None:
        if isinstance(kind, types.BaseTuple):
            for part in zip(kind, cgutils.unpack_tuple(builder, index, len(kind)), strict=True):
                take(*part)
        elif kind != types.ellipsis:
            offset = builder.mul(context.cast(builder, index, kind, types.int64), words.pop(1))
            words[0] = builder.add(words[0], offset)

    take(kind, index)
    return words


def _type_get(view: Any, index: Any) -> Any:
    result = _indexed(view, index) if isinstance(view, _ViewType) else None
    return None if result is None else (result, view, index)


def _type_set(view: Any, index: Any, number: Any) -> Any:
    is_element = isinstance(view, _ViewType) and _indexed(view, index) == view.number
    return (types.none, view, index, view.number) if is_element else None


declare(operator.getitem, _type_get)
declare(operator.setitem, _type_set)


@lower_builtin(operator.getitem, _ViewType, types.Any)
def _get(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
    view, index = signature.args
    words = _emit_narrowed(context, builder, arguments[0], index, arguments[1])
    if isinstance(signature.return_type, _ViewType):
        return cgutils.pack_array(builder, words)
    unit = memory.emit_load(builder, words[0], memory.unit_type(view.conversion.source.itemsize))
    return scalars.emit_decode(builder, unit, view.conversion)


@lower_builtin(operator.setitem, _ViewType, types.Any, types.Any)
def _set(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
    (element, kind), index = signature.args[0].conversion[:2], signature.args[1]
    (address,) = _emit_narrowed(context, builder, arguments[0], index, arguments[1])
    memory.emit_store(builder, address, scalars.emit_encode(builder, arguments[2], kind, element))
    return context.get_dummy_value()


@primitive(lambda view: (types.int64, view), lambda builder, view: builder.extract_value(view, 0))
def address_of(view: View) -> int:
    return view.address


def _rebuild(kind: Any, words: Iterator[int], addresses: Table, flat: int) -> Any:
    if isinstance(kind, Group):
        return tuple.__new__(kind.container, [_rebuild(part, words, addresses, flat) for part in kind.kinds])
    if isinstance(kind, Conversion):
        unit = memory.units(kind.source.itemsize).from_table([next(words), next(words)], 0)
        return scalars.decoder(*kind)(unit)
    if not isinstance(kind, Stored):
        return next(words) if kind is int else flat // next(words) % next(words)
    if kind.rank is None:
        return _rebuild(kind.conversion, iter(addresses[next(words) :]), addresses, flat)
    return View(kind.conversion, addresses[next(words)] + next(words), *itertools.islice(words, kind.rank))


@functools.cache
def unpacker(kind: Any, integer: Any = types.int64) -> Callable[[Table, int, Table, int], Any]:
    """The primitive of (table, first word, addresses, flat index) that makes a value of this kind.

    Integers get the Numba type `integer`, which has 32 bits unless it is int64.
    """
    bits = I64 if integer == types.int64 else I32

    def numba_type(kind: Any) -> Any:
        if isinstance(kind, Group):
            named = None if kind.container is tuple else kind.container
            return types.BaseTuple.from_types([*map(numba_type, kind.kinds)], named)
        if isinstance(kind, Stored):
            return numba_type(kind.conversion) if kind.rank is None else _ViewType(kind.conversion, kind.rank)
        return numba.from_dtype(kind.target) if isinstance(kind, Conversion) else integer

    def emit(builder: Any, table: Value, at: Value, addresses: Value, flat: Value) -> Value:
        places = (builder.add(at, I64(offset)) for offset in itertools.count())

        def word(width: Any = I64) -> Value:
            return tables.emit_word(builder, table, next(places), width)

        def number(kind: Conversion, table: Value, at: Value) -> Value:
            unit = memory.emit_from_table(builder, table, at, kind.source.itemsize)
            return scalars.emit_decode(builder, unit, kind)

        def build(kind: Any) -> Value:
            if isinstance(kind, Group):
                uniform = isinstance(numba_type(kind), types.UniTuple | types.NamedUniTuple)
                join = cgutils.pack_array if uniform else cgutils.make_anonymous_struct
                return join(builder, [*map(build, kind.kinds)])
            if isinstance(kind, Conversion):
                low, _ = next(places), next(places)
                return number(kind, table, low)
            if not isinstance(kind, Stored):
                return word(bits) if kind is int else builder.urem(builder.udiv(flat, word(bits)), word(bits))
            if kind.rank is None:
                return number(kind.conversion, addresses, word())
            address = builder.add(tables.emit_word(builder, addresses, word()), word())
            return cgutils.pack_array(builder, [address, *(word() for _ in range(kind.rank))])

        return build(kind)

    @primitive(lambda *_: (numba_type(kind), *[types.int64] * 3, integer), emit)
    def unpack(table: Table, at: int, addresses: Table, flat: int) -> Any:
        return _rebuild(kind, iter(table[at:]), addresses, flat)

    return unpack


def elements_at(views: tuple[Any, ...], index: Any) -> tuple[Number, ...]:
    """The element of each view at one index. A number stands for itself."""
    return tuple(view[index] if isinstance(view, View) else view for view in views)


def _type_elements(views: Any, index: Any) -> Any:
    return types.BaseTuple.from_types([getattr(view, "number", view) for view in views]), views, index


declare(elements_at, _type_elements)


@lower_builtin(elements_at, types.BaseTuple, types.Any)
def _elements(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
    views, index = signature.args
    found = cgutils.unpack_tuple(builder, arguments[0], len(views))
    for at, view in enumerate(views):
        if isinstance(view, _ViewType):
            found[at] = _get(context, builder, view.number(view, index), [found[at], arguments[1]])
    return context.make_tuple(builder, signature.return_type, found)
