"""Packets: a few neighbouring elements that are one access in global memory, and one each in shared."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import queues
from numcol.cuda.primitives.shared import emit_load_shared, emit_store_shared
from numcol.cuda.twins.block import load_shared, store_shared
from numcol.jit import memory
from numcol.jit.memory import Opaque, emit_store, unit_type
from numcol.jit.primitives import (
    I32,
    I64,
    Value,
    assembly,
    has_bit,
    operand_list,
    pack,
    primitive,
    shuffle,
    typed,
    unpack,
)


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


class Packets(NamedTuple):
    load: Callable[[int, bool, bool, Any], Any]  # (address, wanted, all elements or one, otherwise)
    repeat: Callable[[memory.Unit], Any]
    scatter: Callable[[int, Any, Any, bool], None]  # (base or -1, offsets from the last, packet, all or one)
    gather: Callable[[int, Any, int], Any]  # (base, 2 * count - 1 offsets, how far before the middle one)
    contiguous: Callable[[int], Any]  # from neighbouring places in shared memory, and maybe a word more
    store: Callable[[int, Any], None]
    store_some: Callable[[int, Any, int], None]  # (address, packet, mask)


@functools.cache
def accesses(itemsize: int, count: int) -> Packets:
    element = unit_type(itemsize)
    lanes = element if count == 1 else ir.VectorType(element, count)
    words = count * itemsize // 4
    whole = ir.VectorType(I32, words)  # narrow elements stay packed in registers
    packet = Opaque(whole)

    def elements(builder: Any, value: Value) -> list[Value]:
        value = builder.bitcast(value, lanes)
        return [value] if count == 1 else unpack(builder, value)

    def joined(builder: Any, values: list[Value]) -> Value:
        return builder.bitcast(values[0] if count == 1 else pack(builder, values), whole)

    def pieces(data: bytes) -> list[bytes]:
        return [data[index * itemsize :][:itemsize] for index in range(count)]

    def emit_fetch(builder: Any, address: Value, wanted: Value, entire: Value, otherwise: Value) -> Value:
        """A predicated load into `otherwise`: a select after it would stall until the data came."""
        result = cgutils.alloca_once(builder, whole)
        constraints = "=r," * words + "".join(f"{index}," for index in range(words)) + "l,r"
        with builder.if_else(entire) as branches:
            for branch, size in zip(branches, (count * itemsize, itemsize), strict=True):
                form = f"v{size // 4}.u32" if size > 4 else f"u{8 * size}"
                load = f"@p ld.global.{form} {operand_list(0, max(1, size // 4))}, [${2 * words}];"
                text = f"{{.reg .pred p; setp.ne.u32 p, ${2 * words + 1}, 0; {load}}}"
                with branch:
                    operands = *unpack(builder, otherwise), address, builder.zext(wanted, I32)
                    loaded = assembly(builder, text, constraints, [I32] * words, *operands)
                    builder.store(pack(builder, loaded), result)
        return builder.load(result)

    @primitive(typed(packet, types.int64, types.boolean, types.boolean, packet), emit_fetch)
    def load(address: int, wanted: bool, entire: bool, otherwise: bytes) -> bytes:
        return memory.peek(address, itemsize * (count if entire else 1)) if wanted else otherwise

    @primitive(typed(packet, Opaque(element)), lambda builder, unit: joined(builder, [unit] * count))
    def repeat(unit: bytes) -> bytes:
        return unit * count

    def emit_scatter(builder: Any, base: Value, offsets: Value, value: Value, entire: Value) -> None:
        first, *others = zip(reversed(unpack(builder, offsets)), elements(builder, value), strict=True)
        with builder.if_then(builder.icmp_signed(">=", base, I32(0))):
            emit_store_shared(builder, builder.add(base, first[0]), first[1])
            with builder.if_then(entire):
                for offset, item in others:
                    emit_store_shared(builder, builder.add(base, offset), item)

    @primitive(typed(types.none, Int32, queues(count).kind, packet, types.boolean), emit_scatter)
    def scatter(base: int, offsets: Any, value: bytes, entire: bool) -> None:
        stored = 0 if base < 0 else count if entire else 1
        for offset, item in zip(reversed(offsets), pieces(value)[:stored], strict=False):
            store_shared(base + offset, item)

    def emit_gather(builder: Any, base: Value, offsets: Value, shift: Value) -> Value:
        for bit in reversed(range(count.bit_length() - 1)):  # a barrel shifter
            kept = offsets.type.count - (1 << bit)
            early, late = (
                shuffle(builder, offsets, offsets, range(start, start + kept)) for start in (0, 1 << bit)
            )
            offsets = builder.select(has_bit(builder, shift, bit), early, late)
        places = [builder.add(base, offset) for offset in unpack(builder, offsets)]
        return joined(builder, [emit_load_shared(builder, at, element) for at in places])

    @primitive(typed(packet, Int32, queues(2 * count - 1).kind, Int32), emit_gather)
    def gather(base: int, offsets: Any, shift: int) -> bytes:
        return b"".join(
            load_shared(base + offset, itemsize) for offset in offsets[count - 1 - shift :][:count]
        )

    def emit_contiguous(builder: Any, at: Value) -> Value:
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

    @primitive(typed(packet, Int32), emit_contiguous)
    def contiguous(at: int) -> bytes:
        load_shared((at + count * itemsize) & -4, 4)
        return b"".join(load_shared(at + index * itemsize, itemsize) for index in range(count))

    @primitive(typed(types.none, types.int64, packet), emit_store)
    def store(address: int, value: bytes) -> None:
        memory.poke(address, value)

    def emit_store_some(builder: Any, address: Value, value: Value, mask: Value) -> None:
        for index, item in enumerate(elements(builder, value)):
            with builder.if_then(has_bit(builder, mask, index)):
                emit_store(builder, builder.add(address, I64(index * itemsize)), item)

    @primitive(typed(types.none, types.int64, packet, Int32), emit_store_some)
    def store_some(address: int, value: bytes, mask: int) -> None:
        for index, item in enumerate(pieces(value)):
            if mask >> index & 1:
                memory.poke(address + index * itemsize, item)

    return Packets(load, repeat, scatter, gather, contiguous, store, store_some)
