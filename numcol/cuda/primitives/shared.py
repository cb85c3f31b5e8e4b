"""A block's shared memory, by offsets."""

import functools
import struct
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.twins.block import load_shared, store_shared
from numcol.jit.memory import Opaque, size_of, unit_type
from numcol.jit.primitives import (
    I8,
    I32,
    I64,
    Value,
    assembly,
    gpu_has,
    pack,
    primitive,
    shuffle,
    typed,
    unpack,
)

ASYNCHRONOUS = 8, 0  # the first compute capability with `cp.async`
_SHARED_MEMORY = 3  # NVVM's address space


def pointer(builder: Any, at: Value, kind: Any) -> Value:
    block = builder.module.globals.get("numcol_shared")
    if block is None:
        block = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "numcol_shared", _SHARED_MEMORY)
        block.align = 1024  # a swizzle depends on the address
    return builder.bitcast(builder.gep(block, [I32(0), at]), kind.as_pointer(_SHARED_MEMORY))


def shared_address(builder: Any, at: Value) -> Value:
    """What an instruction in PTX takes for a place in shared memory."""
    return builder.add(builder.trunc(builder.ptrtoint(pointer(builder, I32(0), I8), I64), I32), at)


def emit_load_shared(builder: Any, at: Value, kind: Any) -> Value:
    return builder.load(pointer(builder, at, kind), align=size_of(kind))


def emit_store_shared(builder: Any, at: Value, value: Value) -> None:
    builder.store(value, pointer(builder, at, value.type), align=size_of(value.type))


@primitive(typed(Int32, Int32), shared_address)
def address_of(at: int) -> int:
    """A load by address saves the instruction that adds the block's base."""
    return at


@functools.cache
def loader(size: int) -> Callable[[int], bytes]:
    """The primitive that loads a unit, by its `address_of`."""
    kind = unit_type(size)

    def emit(builder: Any, address: Value) -> Value:
        return builder.load(builder.inttoptr(address, kind.as_pointer(_SHARED_MEMORY)), align=size)

    @primitive(typed(Opaque(kind), Int32), emit)
    def load(address: int) -> bytes:
        return load_shared(address, size)

    return load


@primitive(
    typed(Int32, Int32, Int32),
    lambda builder, *both: assembly(builder, "min.u32 $0, $1, $2;", "=r,r,r", I32, *both, pure=True),
)
def or_spare(address: int, spare: int) -> int:
    """An address before the spare one; or else that, also for a negative address."""
    return min(address % 2**32, spare)


def statement(text: str, twin: Callable[..., None], *constants: int) -> Callable[[], None]:
    """A fence or a wait. Before compute capability 8.0 nothing is asynchronous, and it is left out."""

    def emit(builder: Any) -> None:
        if gpu_has(builder, ASYNCHRONOUS):
            assembly(builder, text, "~{memory}", [])

    @primitive(typed(types.none), emit)
    def execute() -> None:
        twin(*constants)

    return execute


_ROW = struct.Struct("<qii")
ROW_BYTES = _ROW.size
_ROW_TYPE = ir.VectorType(I32, 4)


def _emit_load_row(builder: Any, at: Value) -> Value:
    words = emit_load_shared(builder, at, _ROW_TYPE)
    fields = builder.bitcast(shuffle(builder, words, words, (0, 1)), I64), *unpack(builder, words)[2:]
    return cgutils.make_anonymous_struct(builder, fields)


def _emit_store_row(builder: Any, at: Value, long: Value, *shorts: Value) -> None:
    emit_store_shared(
        builder, at, pack(builder, [*unpack(builder, builder.bitcast(long, ir.VectorType(I32, 2))), *shorts])
    )


@primitive(typed(types.Tuple([types.int64, Int32, Int32]), Int32), _emit_load_row)
def load_row(at: int) -> tuple[int, int, int]:
    """A 64-bit and two 32-bit integers, in one access to shared memory."""
    return _ROW.unpack(load_shared(at, ROW_BYTES))


@primitive(typed(types.none, Int32, types.int64, Int32, Int32), _emit_store_row)
def store_row(at: int, long: int, first: int, second: int) -> None:
    store_shared(at, _ROW.pack(long, first, second))


@functools.cache
def exchange(results: Any) -> tuple[Callable[[int, int, Any], None], Callable[[int, int], Any]]:
    """The primitives that put a thread's results into shared memory, a step apart, and take another's."""
    count, unit = results.kind.count, results.kind.element

    def places(builder: Any, at: Value, step: Value) -> list[Value]:
        return [builder.add(at, builder.mul(step, I32(index))) for index in range(count)]

    def emit_put(builder: Any, at: Value, step: Value, values: Value) -> None:
        for index, place in enumerate(places(builder, at, step)):
            emit_store_shared(builder, place, builder.extract_value(values, index))

    def emit_take(builder: Any, at: Value, step: Value) -> Value:
        values = [emit_load_shared(builder, place, unit) for place in places(builder, at, step)]
        return cgutils.pack_array(builder, values)

    @primitive(typed(types.none, Int32, Int32, results), emit_put)
    def put(at: int, step: int, values: Any) -> None:
        for index, value in enumerate(values):
            store_shared(at + index * step, value)

    @primitive(typed(results, Int32, Int32), emit_take)
    def take(at: int, step: int) -> Any:
        return [load_shared(at + index * step, size_of(unit)) for index in range(count)]

    return put, take
