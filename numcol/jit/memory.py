"""Loads and stores by address, of *units*: the bits of elements, whatever their dtype.

The Python twins check every access against the arrays of the call.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from numcol.jit import tables
from numcol.jit.primitives import (
    I8,
    I16,
    I32,
    I64,
    Value,
    assembly,
    call,
    lower_type,
    on_gpu,
    operand_list,
    pack,
    primitive,
    resize,
    typed,
    unpack,
)

Unit = Any  # an element's bits: `bytes` in Python
_GLOBAL_MEMORY = 1

# Set by the simulator for one launch: (first byte, end) of each array.
readable: list[tuple[int, int]] = []
writable: list[tuple[int, int]] = []


def _check(address: int, size: int, alignment: int, ranges: list[tuple[int, int]]) -> None:
    if address % alignment:
        raise IndexError(f"a kernel touched {size} bytes at {address:#x}, which is not aligned")
    for low, high in ranges:
        if low <= address <= high - size:
            return
    raise IndexError(f"a kernel touched {size} bytes at {address:#x}, outside its arrays")


def check_readable(address: int, size: int) -> None:
    _check(address, size, 1, readable)


def peek(address: int, size: int) -> bytes:
    _check(address, size, size, readable)
    return ctypes.string_at(int(address), size)


def poke(address: int, data: bytes) -> None:
    _check(address, len(data), len(data), writable)
    ctypes.memmove(int(address), data, len(data))


class Opaque(types.Type):
    """A Numba type for an LLVM value that only primitives look into."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        super().__init__(f"numcol({kind})")


lower_type(Opaque, lambda opaque: opaque.kind)


def unit_type(size: int) -> Any:
    return ir.VectorType(I64, 2) if size == 16 else ir.IntType(8 * size)


def size_of(kind: Any) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count * size_of(kind.element))
    return 8 if kind == ir.DoubleType() else 4 if kind == ir.FloatType() else int(kind.width // 8)


def _pointer(builder: Any, address: Value, kind: Any) -> tuple[Value, int]:
    """A pointer, and its alignment: the GPU's arrays are aligned, and the CPU's need not be."""
    if on_gpu(builder):
        return builder.inttoptr(address, kind.as_pointer(_GLOBAL_MEMORY)), size_of(kind)
    return builder.inttoptr(address, kind.as_pointer()), 1


def emit_load(builder: Any, address: Value, kind: Any) -> Value:
    pointer, alignment = _pointer(builder, address, kind)
    return builder.load(pointer, align=alignment)


def emit_store(builder: Any, address: Value, value: Value) -> Value:
    pointer, alignment = _pointer(builder, address, value.type)
    return builder.store(value, pointer, align=alignment)


def fetch_line(builder: Any, address: Value, to_write: bool = False, level: int = 1) -> None:
    """Prefetches a line into one level of the cache. Any address will do: it cannot fault."""
    line = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(to_write)), I32(4 - level), I32(1))


def emit_stepped(builder: Any, address: Value, count: Value, step: Value) -> Value:
    """Adds the product of two 32-bit numbers in one GPU instruction. The assembler fuses these two halves,
    whereas it takes a `mad.wide` apart into three."""
    halves = "mad.lo.cc.s32 low, $2, $3, low; madc.hi.s32 high, $2, $3, high;"
    text = f"{{.reg .b32 low, high; mov.b64 {{low, high}}, $1; {halves} mov.b64 $0, {{low, high}};}}"
    return assembly(builder, text, "=l,l,r,r", I64, address, count, step, pure=True)


def _ptx_operands(size: int) -> tuple[str, int, Any, str]:
    """Of an access in PTX: its suffix, the number of its registers, their type, and their constraint."""
    if size < 4:
        return f"u{8 * size}", 1, I16, "h"
    return f"v{size // 4}.u32" if size > 4 else "u32", size // 4, I32, "r"


def emit_load_if(
    builder: Any, address: Value, size: int, wanted: Value, otherwise: Value = None, merges: bool = False
) -> Value:
    """A vector of words, or of one narrower integer; zeros by default if it is not wanted.

    The GPU's load is predicated, so no branch holds up the next one. It must be of memory that no other
    thread writes meanwhile: the assembler may start it early. If it `merges`, equal loads become one.
    """
    suffix, count, register, letter = _ptx_operands(size)
    kind = ir.VectorType(ir.IntType(min(32, 8 * size)), count)
    before = unpack(builder, kind(None) if otherwise is None else builder.bitcast(otherwise, kind))
    load = f"@p ld.global.nc.{suffix} {operand_list(0, count)}, [${count}];"
    text = f"{{.reg .pred p; setp.ne.u32 p, ${count + 1}, 0; {load}}}"
    constraints = f"={letter}," * count + "l,r" + "".join(f",{index}" for index in range(count))
    operands = address, builder.zext(wanted, I32), *(resize(builder, old, register.width) for old in before)
    values = assembly(builder, text, constraints, [register] * count, *operands, pure=True, merges=merges)
    return pack(builder, [resize(builder, value, kind.element.width) for value in values])


def emit_load_extended_if(builder: Any, address: Value, dtype: Any, wanted: Value, otherwise: float) -> Value:
    """`emit_load_if` for an integer of up to 32 bits, which the load itself extends to 32."""
    load = f"@p ld.global.nc.{'s' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize} $0, [$1];"
    text = f"{{.reg .pred p; setp.ne.u32 p, $2, 0; {load}}}"
    return assembly(
        builder, text, "=r,l,r,0", I32, address, builder.zext(wanted, I32), I32(otherwise), pure=True
    )


def emit_store_if(builder: Any, address: Value, piece: Value, wanted: Value) -> None:
    suffix, count, register, letter = _ptx_operands(size_of(piece.type))
    text = f"{{.reg .pred p; setp.ne.u32 p, $1, 0; @p st.global.{suffix} [$0], {operand_list(2, count)};}}"
    values = [resize(builder, value, register.width) for value in unpack(builder, piece)]
    assembly(builder, text, "l,r" + f",{letter}" * count, [], address, builder.zext(wanted, I32), *values)


def emit_from_table(builder: Any, table: Value, at: Value, size: int) -> Value:
    if size < 16:
        return resize(builder, tables.emit_word(builder, table, at), 8 * size)
    return pack(builder, [tables.emit_word(builder, table, builder.add(at, I64(half))) for half in (0, 1)])


class Units(NamedTuple):
    """The primitives that move elements of one size."""

    load: Callable[[int], Unit]
    store: Callable[[int, Unit], None]
    from_table: Callable[[tables.Table, int], Unit]


@functools.cache
def units(size: int) -> Units:
    kind = unit_type(size)
    unit = Opaque(kind)

    @primitive(typed(unit, types.int64), lambda builder, address: emit_load(builder, address, kind))
    def load(address: int) -> Unit:
        return peek(address, size)

    @primitive(typed(types.none, types.int64, unit), emit_store)
    def store(address: int, value: Unit) -> None:
        poke(address, value)

    @primitive(typed(unit, types.int64, types.int64), functools.partial(emit_from_table, size=size))
    def from_table(table: tables.Table, at: int) -> Unit:
        return b"".join(half.to_bytes(8, "little", signed=True) for half in table[at : at + 2])[:size]

    return Units(load, store, from_table)
