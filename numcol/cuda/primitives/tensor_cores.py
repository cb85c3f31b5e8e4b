"""Tensor-core instructions. All threads of a warp or a warpgroup execute each together."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from numcol.cuda.primitives import shared
from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import Registers, read, write
from numcol.cuda.primitives.shared import statement
from numcol.cuda.twins import block, mma, wgmma
from numcol.jit.casts import F32
from numcol.jit.memory import Opaque
from numcol.jit.primitives import I16, I32, I64, Value, assembly, operand_list, pack, primitive, typed, unpack

_NAMES = {dtype: name for name, dtype in mma.DTYPES.items() if name != "f32"}  # of factors, in PTX
_WORDS, _UNITS = Registers(Int32), Registers(Opaque(I32))
_HALF_PLACE, _TF32_BITS = 0x1000, 0xFFFFE000
Factors = tuple[np.dtype, np.dtype]


def _types(factors: Factors) -> tuple[mma.Types, Any, str]:
    """The types in PTX, the Numba type of the sums' array, and the constraint of their registers."""
    names = [_NAMES[dtype.name] for dtype in factors]
    if factors[0].kind in "iu":
        return mma.Types("s32", *names), Registers(types.int32), "r"
    return mma.Types("f32", *names), Registers(types.float32), "f"


@functools.cache
def matrix_loader(transposed: bool, itemsize: int = 0) -> Callable[[list[Any], int, int], None]:
    """`ldmatrix`: each eight lanes address an 8x8 matrix, and every lane gets a word of all four. With an
    `itemsize`, it gets them as units."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {operand_list(0, 4)}, [$4];"

    def emit(builder: Any, words: Value, at: Value, place: Value) -> None:
        loaded = assembly(builder, text, "=r,=r,=r,=r,r", [I32] * 4, shared.shared_address(builder, place))
        if itemsize == 2:
            loaded = unpack(builder, builder.bitcast(pack(builder, loaded), ir.VectorType(I16, 8)))
        write(builder, words, at, loaded)

    kind = {0: _WORDS, 2: Registers(Opaque(I16)), 4: _UNITS}[itemsize]

    @primitive(typed(types.none, kind, Int32, Int32), emit)
    def load_blocks(words: list[Any], at: int, place: int) -> None:
        loaded: list[Any] = mma.load_matrices(place, transposed)
        if itemsize:
            data = b"".join(each.to_bytes(4, "little") for each in loaded)
            loaded = [data[start : start + itemsize] for start in range(0, len(data), itemsize)]
        words[at : at + len(loaded)] = loaded

    return load_blocks


@functools.cache
def matrix_storer(transposed: bool) -> Callable[[list[bytes], int], None]:
    """`stmatrix`, the inverse of `matrix_loader`, of a lane's eight 16-bit units."""
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {operand_list(1, 4)};"

    def emit(builder: Any, units: Value, place: Value) -> None:
        words = builder.bitcast(pack(builder, read(builder, units, I32(0), 8)), ir.VectorType(I32, 4))
        assembly(
            builder,
            text,
            "r,r,r,r,r,~{memory}",
            [],
            shared.shared_address(builder, place),
            *unpack(builder, words),
        )

    @primitive(typed(types.none, Registers(Opaque(I16)), Int32), emit)
    def store_blocks(units: list[bytes], place: int) -> None:
        mma.store_matrices(place, b"".join(units[:8]), transposed)

    return store_blocks


@primitive(typed(Int32, Int32), lambda builder, place: shared.emit_load_shared(builder, place, I32))
def load_word(place: int) -> int:
    return int.from_bytes(block.load_shared(place, 4), "little")


@functools.cache
def tf32_splitter(count: int, as_units: bool = False) -> Callable[[list[Any], list[Any]], None]:
    """Rounds `count` float32 to the nearest tf32 in place, and puts what is left in a second array."""

    def emit(builder: Any, first: Value, rest: Value) -> None:
        words = read(builder, first, I32(0), count)
        high = [builder.and_(builder.add(word, I32(_HALF_PLACE)), I32(_TF32_BITS - 2**32)) for word in words]
        pairs = zip(words, high, strict=True)
        low = [builder.fsub(builder.bitcast(word, F32), builder.bitcast(term, F32)) for word, term in pairs]
        write(builder, first, I32(0), high)
        write(builder, rest, I32(0), [builder.bitcast(term, I32) for term in low])

    @primitive(typed(types.none, *[_UNITS if as_units else _WORDS] * 2), emit)
    def split(first: list[Any], rest: list[Any]) -> None:
        kind = "V4" if as_units else "u4"
        words = np.array(first[:count], kind).view(np.uint32)
        high = words + _HALF_PLACE & _TF32_BITS
        low = words.view(np.float32) - high.view(np.float32)
        first[:count], rest[:count] = high.view(kind).tolist(), low.view(kind).tolist()

    return split


@functools.cache
def warp_product(factors: Factors) -> Callable[..., None]:
    """`mma.sync`: adds the products of 32 bytes of depth to a fragment of 16 by 8."""
    names, sums_type, letter = _types(factors)
    text = f"mma.sync.aligned.m16n8k{names.depth}.row.col.{'.'.join(names)}.{names.sums} "
    text += f"{operand_list(0, 4)}, {operand_list(4, 4)}, {operand_list(8, 2)}, {operand_list(10, 4)};"
    constraints, twin = f"={letter}," * 4 + "r," * 6 + ",".join(letter * 4), mma.instruction(names)

    def emit(builder: Any, totals: Value, at: Value, a: Value, a_at: Value, b: Value, b_at: Value) -> None:
        old = read(builder, totals, at, 4)
        operands = *read(builder, a, a_at, 4), *read(builder, b, b_at, 2), *old
        write(builder, totals, at, assembly(builder, text, constraints, [old[0].type] * 4, *operands))

    @primitive(typed(types.none, sums_type, Int32, _WORDS, Int32, _WORDS, Int32), emit)
    def product(totals: list[Any], at: int, a: list[int], a_at: int, b: list[int], b_at: int) -> None:
        totals[at : at + 4] = twin(a[a_at : a_at + 4], b[b_at : b_at + 2], totals[at : at + 4])

    return product


@functools.cache
def describer(line: int, panel: int) -> Callable[[int], int]:
    """The descriptor of a tile whose lines have `line` bytes. A transposed one has its next columns `panel`
    bytes on. Adding one to it moves the tile by 16 bytes."""
    low, high = panel >> 4 << 16, 8 * line >> 4 << 32 | {128: 1, 64: 2, 32: 3}[line] << 62

    def emit(builder: Any, place: Value) -> Value:
        start = builder.lshr(shared.shared_address(builder, place), I32(4))
        return builder.or_(builder.zext(builder.add(start, I32(low)), I64), I64(high))

    @primitive(typed(types.int64, Int32), emit)
    def describe(place: int) -> int:
        return (place >> 4) + low | high

    return describe


@functools.cache
def warpgroup_product(
    factors: Factors, columns: int, transposed: tuple[bool, bool], in_registers: bool
) -> Callable[..., None]:
    """`wgmma`: starts the products of 64 rows, 32 bytes deep. Unless it `adds`, they replace the sums.

    The first factor is a descriptor plus an offset; or, `in_registers`, four words of an array from an index.
    """
    (names, sums_type, letter), count, words = _types(factors), columns // 2, 4 if in_registers else 1
    form = wgmma.Form(names, columns, transposed)
    form.check()
    options = (
        "" if names.sums == "s32" else ", 1, 1" + ", {:d}, {:d}".format(*transposed) * (names.depth == 16)
    )
    first, last = 2 * count, 2 * count + words
    text = (
        f"{{.reg .pred p; setp.ne.u32 p, ${last + 1}, 0; wgmma.mma_async.sync.aligned."
        f"m64n{columns}k{names.depth}.{'.'.join(names)} {operand_list(0, count)}, "
        f"{operand_list(first, 4) if in_registers else f'${first}'}, ${last}, p{options};}}"
    )
    tied = "".join(f"{index}," for index in range(count))
    constraints = f"={letter}," * count + tied + ("r,r,r,r" if in_registers else "l") + ",l,r"

    def emit(builder: Any, totals: Value, at: Value, a: Value, a_at: Value, b: Value, adds: Value) -> None:
        sums = read(builder, totals, at, count)
        left = read(builder, a, a_at, 4) if in_registers else [builder.add(a, builder.sext(a_at, I64))]
        operands = *sums, *left, b, builder.zext(adds, I32)
        write(builder, totals, at, assembly(builder, text, constraints, [sums[0].type] * count, *operands))

    a_type = _WORDS if in_registers else types.int64

    @primitive(typed(types.none, sums_type, Int32, a_type, Int32, types.int64, types.boolean), emit)
    def product(totals: list[Any], at: int, a: Any, a_at: int, b: int, adds: bool) -> None:
        wgmma.multiply(form, totals, at, a[a_at : a_at + 4] if in_registers else a + a_at, b, adds)

    return product


@functools.cache
def fence_operands(dtype: np.dtype | None, count: int) -> Callable[[Any], None]:
    """Keeps the compiler from moving any use of some registers (words, if no `dtype`) past this point: it
    cannot see `wgmma` at work on them."""
    letter = "f" if dtype is not None and dtype.kind == "f" else "r"

    def emit(builder: Any, array: Value) -> None:
        values = read(builder, array, I32(0), count)
        fenced = [assembly(builder, "", f"={letter},0", each.type, each) for each in values]
        write(builder, array, I32(0), fenced)

    @primitive(typed(types.none, _WORDS if dtype is None else Registers(numba.from_dtype(dtype))), emit)
    def pinned(array: list[Any]) -> None:
        pass

    return pinned


fence = statement("wgmma.fence.sync.aligned;", wgmma.fence)
commit = statement("wgmma.commit_group.sync.aligned;", wgmma.commit_group)
wait_for_all = statement("wgmma.wait_group.sync.aligned 0;", wgmma.wait_group, 0)
wait_for_earlier = statement("wgmma.wait_group.sync.aligned 1;", wgmma.wait_group, 1)
synchronize_warp = statement("bar.warp.sync 0xffffffff;", block.synchronize_warp)


def _emit_meeting(builder: Any, barrier: Value) -> None:
    assembly(builder, "bar.sync $0, 128;", "r,~{memory}", [], barrier)


@primitive(typed(types.none, Int32), _emit_meeting)
def synchronize_warpgroup(barrier: int) -> None:
    """At a barrier of its own, from 1 to 15."""
    block.synchronize_warpgroup(barrier)


# Makes a thread's stores to shared memory visible to `wgmma` and TMA.
proxy_fence = statement("fence.proxy.async.shared::cta;", block.fence_proxy)


@primitive(
    typed(Int32, Int32),
    lambda builder, value: assembly(builder, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", I32, value),
)
def uniform(value: int) -> int:
    """A value that is the same in every lane, in a way that the assembler can tell."""
    return block.broadcast(value)
