"""What GPU kernels need below Python: shared memory and small register arrays. Each has a Python twin."""

import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.cuda.int32 import Int32
from numcol.cuda.launch import OVERLAPPING
from numcol.jit import memory
from numcol.jit.memory import Opaque, emit_store, size_of, unit_type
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

_SHARED_MEMORY = 3

# The simulator's shared memory: it runs one block at a time.
shared = bytearray()


def peek_shared(at: int, size: int) -> bytes:
    assert 0 <= at <= len(shared) - size and at % size == 0, f"bad read of shared memory at {at}"
    return bytes(shared[at : at + size])


def poke_shared(at: int, data: bytes) -> None:
    assert 0 <= at <= len(shared) - len(data) and at % len(data) == 0, f"bad write of shared memory at {at}"
    shared[at : at + len(data)] = data


def _shared_pointer(builder: Any, at: Value, kind: Any) -> Value:
    block = builder.module.globals.get("numcol_shared")
    if block is None:
        block = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "numcol_shared", _SHARED_MEMORY)
        block.align = 1024  # tensor cores permute chunks by their addresses
    return builder.bitcast(builder.gep(block, [I32(0), at]), kind.as_pointer(_SHARED_MEMORY))


def shared_address(builder: Any, at: Value) -> Value:
    """What an instruction in PTX takes for a place in shared memory."""
    return builder.add(builder.trunc(builder.ptrtoint(_shared_pointer(builder, I32(0), I8), I64), I32), at)


def emit_load_shared(builder: Any, at: Value, kind: Any) -> Value:
    return builder.load(_shared_pointer(builder, at, kind), align=size_of(kind))


def emit_store_shared(builder: Any, at: Value, value: Value) -> None:
    builder.store(value, _shared_pointer(builder, at, value.type), align=size_of(value.type))


def _emit_await(builder: Any) -> Value:
    if not gpu_has(builder, OVERLAPPING):
        return cgutils.true_bit
    text = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 $0, %clock64;"
    return builder.icmp_signed("!=", assembly(builder, text, "=l,~{memory}", I64), I64(-1))


@primitive(typed(types.boolean), _emit_await)
def await_earlier_kernels() -> bool:
    """A kernel may start while the stream's last one still runs, and must touch no array before this.

    The result is always true, but the assembler cannot tell: branch on it, or loads move up past the wait.
    """
    return True


@functools.cache
def narrow_loader(itemsize: int) -> Callable[[int], int]:
    """The primitive that loads the bits of an element of one or two bytes, from memory that nobody writes."""
    text = f"ld.global.nc.u{8 * itemsize} $0, [$1];"

    @primitive(
        typed(Int32, types.int64), lambda builder, at: assembly(builder, text, "=r,l", I32, at, pure=True)
    )
    def load(address: int) -> int:
        return int.from_bytes(memory.peek(address, itemsize), "little")

    return load


@primitive(
    typed(types.none, types.int64, Int32, types.boolean),
    lambda builder, address, bits, wanted: memory.emit_store_if(
        builder, address, pack(builder, [bits]), wanted
    ),
)
def store_word(address: int, bits: int, wanted: bool) -> None:
    if wanted:
        memory.poke(address, bits.to_bytes(4, "little"))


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
    return _ROW.unpack(peek_shared(at, ROW_BYTES))


@primitive(typed(types.none, Int32, types.int64, Int32, Int32), _emit_store_row)
def store_row(at: int, long: int, first: int, second: int) -> None:
    poke_shared(at, _ROW.pack(long, first, second))


class Registers(NamedTuple):
    """A short queue of Int32s. A loop can fill it without the run-time index that would send it to memory."""

    empty: Callable[[], Any]
    push: Callable[[Any, int], Any]
    get: Callable[[Any, int], int]  # the index must be a constant
    kind: Any


@functools.cache
def registers(count: int) -> Registers:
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

    return Registers(empty, push, get, kind)


def _each_within(builder: Any, start: Value, step: Value, stop: Value, count: int) -> list[Value]:
    return [
        builder.icmp_unsigned("<", builder.add(start, builder.mul(step, I32(i))), stop) for i in range(count)
    ]


@functools.cache
def mask_within(count: int) -> Callable[[int, int, int], int]:
    """The primitive whose result has bit i set if 0 <= start + i * step < stop, for `count` bits."""

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        mask = I32(0)
        for bit, inside in enumerate(_each_within(builder, start, step, stop, count)):
            mask = builder.or_(mask, builder.select(inside, I32(1 << bit), I32(0)))
        return mask

    @primitive(typed(Int32, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return sum(1 << bit for bit in range(count) if 0 <= start + bit * step < stop)

    return within


@functools.cache
def flags_within(count: int) -> tuple[Callable[[int, int, int], int], Any]:
    """As `mask_within`, but each bit stays in a predicate of its own; and the type of those."""
    flags = Opaque(ir.ArrayType(ir.IntType(1), count))

    def emit(builder: Any, start: Value, step: Value, stop: Value) -> Value:
        return cgutils.pack_array(builder, _each_within(builder, start, step, stop, count))

    @primitive(typed(flags, Int32, Int32, Int32), emit)
    def within(start: int, step: int, stop: int) -> int:
        return mask_within(count)(start, step, stop)

    return within, flags


class Groups(NamedTuple):
    """Neighbouring elements: one access in global memory, and an access each in shared memory."""

    load: Callable[[int, bool, bool, Any], Any]  # (address, wanted, all or the first alone, otherwise)
    repeat: Callable[[memory.Unit], Any]
    scatter: Callable[
        [int, Any, Any, bool], None
    ]  # (base or -1, offsets from the last, group, all or the first)
    gather: Callable[[int, Any, int], Any]  # (base, 2 * count - 1 offsets, how far before the middle one)
    run: Callable[[int], Any]  # from neighbouring places in shared memory; it may read a word past them
    store: Callable[[int, Any], None]
    store_some: Callable[[int, Any, int], None]  # (address, group, mask)


@functools.cache
def groups(itemsize: int, count: int) -> Groups:
    element = unit_type(itemsize)
    lanes = element if count == 1 else ir.VectorType(element, count)
    words = count * itemsize // 4
    whole = ir.VectorType(I32, words)  # narrow elements stay packed in registers
    group = Opaque(whole)

    def elements(builder: Any, value: Value) -> list[Value]:
        value = builder.bitcast(value, lanes)
        return [value] if count == 1 else unpack(builder, value)

    def joined(builder: Any, values: list[Value]) -> Value:
        return builder.bitcast(values[0] if count == 1 else pack(builder, values), whole)

    def pieces(data: bytes) -> list[bytes]:
        return [data[index * itemsize :][:itemsize] for index in range(count)]

    def emit_fetch(builder: Any, address: Value, wanted: Value, grouped: Value, otherwise: Value) -> Value:
        """Predicated, so that nothing touches the result, and so waits for it, before the kernel does."""
        result = cgutils.alloca_once(builder, whole)
        constraints = "=r," * words + "".join(f"{index}," for index in range(words)) + "l,r"
        kind = I32 if words == 1 else ir.LiteralStructType([I32] * words)
        with builder.if_else(grouped) as branches:
            for branch, size in zip(branches, (count * itemsize, itemsize), strict=True):
                targets = ", ".join(f"${index}" for index in range(max(1, size // 4)))
                form = f"v{size // 4}.u32" if size > 4 else f"u{8 * size}"
                load = f"@p ld.global.{form} {{{targets}}}, [${2 * words}];"
                text = f"{{.reg .pred p; setp.ne.u32 p, ${2 * words + 1}, 0; {load}}}"
                with branch:
                    operands = *unpack(builder, otherwise), address, builder.zext(wanted, I32)
                    loaded = assembly(builder, text, constraints, kind, *operands)
                    builder.store(
                        pack(
                            builder, [loaded] if words == 1 else cgutils.unpack_tuple(builder, loaded, words)
                        ),
                        result,
                    )
        return builder.load(result)

    @primitive(typed(group, types.int64, types.boolean, types.boolean, group), emit_fetch)
    def load(address: int, wanted: bool, grouped: bool, otherwise: bytes) -> bytes:
        return memory.peek(address, itemsize * (count if grouped else 1)) if wanted else otherwise

    @primitive(typed(group, Opaque(element)), lambda builder, unit: joined(builder, [unit] * count))
    def repeat(unit: bytes) -> bytes:
        return unit * count

    def emit_scatter(builder: Any, base: Value, offsets: Value, value: Value, grouped: Value) -> None:
        first, *others = zip(reversed(unpack(builder, offsets)), elements(builder, value), strict=True)
        with builder.if_then(builder.icmp_signed(">=", base, I32(0))):
            emit_store_shared(builder, builder.add(base, first[0]), first[1])
            with builder.if_then(grouped):
                for offset, item in others:
                    emit_store_shared(builder, builder.add(base, offset), item)

    @primitive(typed(types.none, Int32, registers(count).kind, group, types.boolean), emit_scatter)
    def scatter(base: int, offsets: Any, value: bytes, grouped: bool) -> None:
        for offset, item in list(zip(reversed(offsets), pieces(value), strict=True))[
            : 0 if base < 0 else count if grouped else 1
        ]:
            poke_shared(base + offset, item)

    def emit_gather(builder: Any, base: Value, offsets: Value, shift: Value) -> Value:
        for bit in reversed(range(count.bit_length() - 1)):  # a barrel shifter
            kept = offsets.type.count - (1 << bit)
            early, late = (
                shuffle(builder, offsets, offsets, range(start, start + kept)) for start in (0, 1 << bit)
            )
            offsets = builder.select(
                builder.icmp_unsigned("!=", builder.and_(shift, I32(1 << bit)), I32(0)), early, late
            )
        places = [builder.add(base, offset) for offset in unpack(builder, offsets)]
        return joined(builder, [emit_load_shared(builder, at, element) for at in places])

    @primitive(typed(group, Int32, registers(2 * count - 1).kind, Int32), emit_gather)
    def gather(base: int, offsets: Any, shift: int) -> bytes:
        return b"".join(
            peek_shared(base + offset, itemsize) for offset in offsets[count - 1 - shift :][:count]
        )

    def emit_run(builder: Any, at: Value) -> Value:
        if itemsize >= 4:
            places = [builder.add(at, I32(index * itemsize)) for index in range(count)]
            return joined(builder, [emit_load_shared(builder, place, element) for place in places])
        # Whole words, shifted into place, take fewer loads than the elements would.
        first, bits = builder.and_(at, I32(-4)), builder.shl(at, I32(3))
        places = [builder.add(first, I32(offset)) for offset in range(0, count * itemsize + 4, 4)]
        pairs = itertools.pairwise(emit_load_shared(builder, place, I32) for place in places)
        shifted = [
            assembly(builder, "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", I32, *pair, bits, pure=True)
            for pair in pairs
        ]
        return pack(builder, shifted)

    @primitive(typed(group, Int32), emit_run)
    def run(at: int) -> bytes:
        peek_shared((at + count * itemsize) & -4, 4)
        return b"".join(peek_shared(at + index * itemsize, itemsize) for index in range(count))

    @primitive(typed(types.none, types.int64, group), emit_store)
    def store(address: int, value: bytes) -> None:
        memory.poke(address, value)

    def emit_store_some(builder: Any, address: Value, value: Value, mask: Value) -> None:
        for index, item in enumerate(elements(builder, value)):
            with builder.if_then(builder.icmp_unsigned("!=", builder.and_(mask, I32(1 << index)), I32(0))):
                emit_store(builder, builder.add(address, I64(index * itemsize)), item)

    @primitive(typed(types.none, types.int64, group, Int32), emit_store_some)
    def store_some(address: int, value: bytes, mask: int) -> None:
        for index, item in enumerate(pieces(value)):
            if mask >> index & 1:
                memory.poke(address + index * itemsize, item)

    return Groups(load, repeat, scatter, gather, run, store, store_some)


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
        values = results.kind(ir.Undefined)
        for index, place in enumerate(places(builder, at, step)):
            values = builder.insert_value(values, emit_load_shared(builder, place, unit), index)
        return values

    @primitive(typed(types.none, Int32, Int32, results), emit_put)
    def put(at: int, step: int, values: Any) -> None:
        for index, value in enumerate(values):
            poke_shared(at + index * step, value)

    @primitive(typed(results, Int32, Int32), emit_take)
    def take(at: int, step: int) -> Any:
        return [peek_shared(at + index * step, size_of(unit)) for index in range(count)]

    return put, take
