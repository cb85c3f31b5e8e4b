"""Vectors of neighbouring elements, between memory and a thread's registers.

A vector is `count` entries of a `loops.registers` array of `memory` units, from the index `at`. In memory it
is aligned to its size, or to 16 bytes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.core import dtypes
from numcol.cuda.primitives import shared
from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import Registers, read, registers, write
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.twins import block
from numcol.jit import casts, memory, scalars
from numcol.jit.arithmetic import working
from numcol.jit.memory import Opaque, emit_load_if, emit_store_if, size_of, unit_type
from numcol.jit.primitives import I32, I64, Value, assembly, gpu_has, pack, primitive, typed, unpack

Units = list[bytes]


def _words(builder: Any, values: list[Value]) -> Iterator[Value]:
    """Units or numbers, joined into the pieces of memory accesses."""
    parts: list[Value] = []
    for value in values:
        if isinstance(value.type, ir.BaseStructType):
            parts += cgutils.unpack_tuple(builder, value)
        else:
            parts += unpack(builder, value) if isinstance(value.type, ir.VectorType) else [value]
    each = min(len(parts), CHUNK // size_of(parts[0].type))
    for start in range(0, len(parts), each):
        vector = pack(builder, parts[start : start + each])
        yield builder.bitcast(vector, _piece(size_of(vector.type)))


def _piece(size: int) -> Any:
    return ir.VectorType(I32, size // 4) if size >= 4 else ir.VectorType(ir.IntType(8 * size), 1)


def _split(builder: Any, pieces: list[Value], kind: Any) -> list[Value]:
    if isinstance(kind, ir.VectorType):
        return [builder.bitcast(piece, kind) for piece in pieces]
    lanes = ir.VectorType(kind, size_of(pieces[0].type) // size_of(kind))
    return [value for piece in pieces for value in unpack(builder, builder.bitcast(piece, lanes))]


class Vectors(NamedTuple):
    load: Callable[[Units, int, int, bool], None]  # (units, at, address, wanted): zeros if it is not
    store: Callable[[Units, int, int, bool], None]
    load_shared: Callable[[Units, int, int], None]  # (units, at, place)
    store_shared: Callable[[Units, int, int], None]


def unit_registers(itemsize: int, count: int) -> Callable[[], Units]:
    return registers(Opaque(unit_type(itemsize)), count, bytes(itemsize))


def number_registers(dtype: np.dtype, count: int) -> Callable[[], list[Any]]:
    return registers(numba.from_dtype(dtype), count, dtype.type(0))


@functools.cache
def accesses(itemsize: int, count: int, keeps: bool = False, merges: bool = False) -> Vectors:
    """If it `keeps`, a load of up to 16 bytes that is not wanted leaves the units as they were. If it
    `merges`, equal loads become one."""
    unit, total = unit_type(itemsize), itemsize * count
    size, array = min(total, CHUNK), Registers(Opaque(unit))
    starts, in_shared = range(0, total, size), typed(types.none, array, Int32, Int32)
    in_global = typed(types.none, array, Int32, types.int64, types.boolean)

    def spread(units: Units, at: int, data: bytes) -> None:
        units[at : at + count] = [data[start : start + itemsize] for start in range(0, total, itemsize)]

    def emit_load(builder: Any, units: Value, at: Value, address: Value, wanted: Value) -> None:
        old = next(_words(builder, read(builder, units, at, count))) if keeps else None
        pieces = [
            emit_load_if(builder, builder.add(address, I64(s)), size, wanted, old, merges) for s in starts
        ]
        write(builder, units, at, _split(builder, pieces, unit))

    @primitive(in_global, emit_load)
    def load(units: Units, at: int, address: int, wanted: bool) -> None:
        if wanted:
            spread(units, at, b"".join(memory.peek(address + start, size) for start in starts))
        elif not keeps:
            spread(units, at, bytes(total))

    def emit_store(builder: Any, units: Value, at: Value, address: Value, wanted: Value) -> None:
        for start, piece in zip(starts, _words(builder, read(builder, units, at, count)), strict=True):
            emit_store_if(builder, builder.add(address, I64(start)), piece, wanted)

    @primitive(in_global, emit_store)
    def store(units: Units, at: int, address: int, wanted: bool) -> None:
        for start in starts if wanted else ():
            memory.poke(address + start, b"".join(units[at : at + count])[start : start + size])

    def emit_load_shared(builder: Any, units: Value, at: Value, place: Value) -> None:
        write(
            builder, units, at, _split(builder, [shared.emit_load_shared(builder, place, _piece(size))], unit)
        )

    @primitive(in_shared, emit_load_shared)
    def load_shared(units: Units, at: int, place: int) -> None:
        spread(units, at, block.load_shared(place, total))

    def emit_store_shared(builder: Any, units: Value, at: Value, place: Value) -> None:
        shared.emit_store_shared(builder, place, *_words(builder, read(builder, units, at, count)))

    @primitive(in_shared, emit_store_shared)
    def store_shared(units: Units, at: int, place: int) -> None:
        block.store_shared(place, b"".join(units[at : at + count]))

    return Vectors(load, store, load_shared, store_shared)


@primitive(
    typed(types.none, types.int64),
    lambda builder, address: assembly(builder, "prefetch.global.L1 [$0];", "l", [], address),
)
def prefetch(address: int) -> None:
    memory.check_readable(address, 1)


def _units(elements: np.ndarray) -> Units:
    return list(elements.view(f"V{elements.itemsize}").tolist())


@functools.cache
def converter(conversion: scalars.Conversion, count: int) -> Callable[[Units, int, Units], None]:
    """Its primitive fills an array from a vector of another, exactly but for the `rounding`."""
    source, target = conversion[:2]

    def emit(builder: Any, given: Value, at: Value, made: Value) -> None:
        words = list(_words(builder, read(builder, given, at, count)))
        parts = pack(builder, _split(builder, words, casts.bits_type(dtypes.real_part(source))))
        words = list(_words(builder, unpack(builder, scalars.converted(builder, parts, conversion))))
        write(builder, made, I32(0), _split(builder, words, unit_type(target.itemsize)))

    given, made = (Registers(Opaque(unit_type(dtype.itemsize))) for dtype in (source, target))

    @primitive(typed(types.none, given, Int32, made), emit)
    def convert(given: Units, at: int, made: Units) -> None:
        units = given[at : at + count]
        made[:count] = units if conversion.copies else _units(scalars.values_of(b"".join(units), conversion))

    return convert


@functools.cache
def encoder(source: np.dtype, target: np.dtype, count: int) -> Callable[[list[Any], Units], None]:
    """`scalars.emit_encode` for a whole array, since the GPU rounds two numbers at a time."""

    def emit(builder: Any, numbers: Value, made: Value) -> None:
        values = read(builder, numbers, I32(0), count)
        if dtypes.is_complex(target) or source.kind == "b":
            units = [scalars.emit_encode(builder, value, source, target) for value in values]
        else:
            units = unpack(builder, casts.encode(builder, pack(builder, values), source, None, target))
        write(builder, made, I32(0), units)

    made = Registers(Opaque(unit_type(target.itemsize)))

    @primitive(typed(types.none, Registers(numba.from_dtype(working(source))), made), emit)
    def encode(numbers: list[Any], made: Units) -> None:
        made[:count] = _units(scalars.elements_of(numbers[:count], source, target))

    return encode


@functools.cache
def copier(size: int) -> Callable[[int, int, bool], None]:
    """`cp.async` of 4, 8 or 16 bytes. Only 16 can bypass the L1 cache."""

    def emit(builder: Any, place: Value, address: Value, wanted: Value) -> None:
        if not gpu_has(builder, shared.ASYNCHRONOUS):
            shared.emit_store_shared(builder, place, emit_load_if(builder, address, size, wanted))
            return
        operands = shared.shared_address(builder, place), address, builder.select(wanted, I32(size), I32(0))
        text = f"cp.async.{'cg' if size == CHUNK else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        assembly(builder, text, "r,l,r", [], *operands)

    @primitive(typed(types.none, Int32, types.int64, types.boolean), emit)
    def copy(place: int, address: int, wanted: bool) -> None:
        """Starts a copy to shared memory, of zeros if it is not wanted."""
        if block.running.capability >= shared.ASYNCHRONOUS:
            block.start_copy(place, address, size, wanted)
        else:
            block.store_shared(place, memory.peek(address, size) if wanted else bytes(size))

    return copy


commit_copies = shared.statement("cp.async.commit_group;", block.commit_copies)


@functools.cache
def copy_waiter(pending: int) -> Callable[[], None]:
    """Waits until at most `pending` of this thread's groups of copies are under way."""
    return shared.statement(f"cp.async.wait_group {pending};", block.wait_for_copies, pending)
