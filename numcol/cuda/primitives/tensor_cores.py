"""Tensor-core instructions. They need a whole warp, so they have no twins for the simulator."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from numcol.cuda.conv.records import LINE, Multiplying
from numcol.cuda.primitives import shared
from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import Registers, read, write
from numcol.jit.casts import F32
from numcol.jit.memory import Opaque
from numcol.jit.primitives import I32, I64, Value, assembly, compiled_only, typed

SLICE = 32  # bytes of depth that one instruction takes
_NAMES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "tf32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
    "int8": "s8", "uint8": "u8", "int32": "s32",
}  # fmt: skip
_WORDS = Registers(Int32)


def _names(shape: Multiplying) -> tuple[str, str, str]:
    """Of the sums' type and of both factors' in PTX, and the constraint of a sum's register."""
    total, letter = ("f32", "f") if shape.accumulator.kind == "f" else ("s32", "r")
    return total, ".".join(_NAMES[dtype.name] for dtype in shape.factors), letter


def _sums_type(shape: Multiplying) -> Any:
    return Registers(numba.from_dtype(shape.accumulator))


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _many(builder: Any, text: str, constraints: str, like: list[Any], *operands: Value) -> list[Value]:
    return list(
        cgutils.unpack_tuple(
            builder, assembly(builder, text, constraints, ir.LiteralStructType(like), *operands)
        )
    )


@functools.cache
def matrix_loader(transposed: bool) -> Callable[[list[int], int, int], None]:
    """(words, at, place): each eighth of the lanes names the lines of a block, and all get a word of each."""

    def emit(builder: Any, words: Value, at: Value, place: Value) -> None:
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [$4];"
        write(
            builder,
            words,
            at,
            _many(builder, text, "=r,=r,=r,=r,r", [I32] * 4, shared.shared_address(builder, place)),
        )

    return compiled_only(typed(types.none, _WORDS, Int32, Int32), emit)


load_word = compiled_only(
    typed(Int32, Int32), lambda builder, place: shared.emit_load_shared(builder, place, I32)
)


def _tf32_terms(builder: Any, word: Value) -> tuple[Value, Value]:
    """The nearest tf32, and the rest. Tensor cores ignore the last 13 bits of each."""
    high = builder.and_(builder.add(word, I32(0x1000)), I32(-0x2000))
    return high, builder.bitcast(builder.fsub(builder.bitcast(word, F32), builder.bitcast(high, F32)), I32)


def _emit_split_chunk(builder: Any, high: Value, rest: Value) -> None:
    terms = zip(*[_tf32_terms(builder, word) for word in read(builder, high, I32(0), 4)], strict=True)
    for array, words in zip((high, rest), terms, strict=True):
        write(builder, array, I32(0), list(words))


# Leaves the first terms of four float32 in their place, and puts the second in another array.
split_chunk = compiled_only(typed(types.none, *[Registers(Opaque(I32))] * 2), _emit_split_chunk)


@functools.cache
def warp_product(shape: Multiplying) -> Callable[..., None]:
    """(sums, at, rows, at, columns, at): adds one slice's products to a piece of 16 by 8."""
    total, factors, letter = _names(shape)
    depth = SLICE // shape.factors[0].itemsize
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{factors}.{total} "
    text += f"{_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(10, 4)};"

    def emit(
        builder: Any, totals: Value, at: Value, rows: Value, row: Value, columns: Value, column: Value
    ) -> None:
        old, left, right = (
            read(builder, totals, at, 4),
            read(builder, rows, row, 4),
            read(builder, columns, column, 2),
        )
        kind, pairs = old[0].type, [(left, right)]
        if shape.split:
            (a, a_rest), (b, b_rest) = (
                map(list, zip(*[_tf32_terms(builder, word) for word in words], strict=True))
                for words in pairs[0]
            )
            pairs = [(a_rest, b), (a, b_rest), (a, b)]
        sums = [kind(0)] * 4 if shape.promotes else old
        for left, right in pairs:
            constraints = f"={letter}," * 4 + "r," * 6 + ",".join(letter * 4)
            sums = _many(builder, text, constraints, [kind] * 4, *left, *right, *sums)
        write(builder, totals, at, list(map(builder.fadd, old, sums)) if shape.promotes else sums)

    return compiled_only(typed(types.none, _sums_type(shape), Int32, _WORDS, Int32, _WORDS, Int32), emit)


def _descriptor(builder: Any, place: Value, line: int, panel: int) -> Value:
    """Of a tile whose lines have `line` bytes. A transposed one has its next columns `panel` bytes on."""
    swizzle = {128: 1, 64: 2, 32: 3}[line]
    low = builder.add(builder.lshr(shared.shared_address(builder, place), I32(4)), I32(panel >> 4 << 16))
    return builder.or_(builder.zext(low, I64), I64(8 * line >> 4 << 32 | swizzle << 62))


def _start_product(
    builder: Any, shape: Multiplying, sums: list[Value], left: list[Value], right: Value, adds: Value
) -> list[Value]:
    """Of one slice. `left` is a descriptor, or four words of a warp's rows."""
    total, factors, letter = _names(shape)
    itemsize, count, in_registers = shape.factors[0].itemsize, len(sums), len(left) > 1
    options = "" if total == "s32" else ", 1, 1" + f", {shape.transposed:d}" * 2 * (itemsize == 2)
    first, last = 2 * count, 2 * count + len(left)
    text = (
        f"{{.reg .pred p; setp.ne.u32 p, ${last + 1}, 0; wgmma.mma_async.sync.aligned."
        f"m64n{shape.tile.columns}k{SLICE // itemsize}.{total}.{factors} {_list(0, count)}, "
        f"{_list(first, 4) if in_registers else f'${first}'}, ${last}, p{options};}}"
    )
    constraints = [
        *[f"={letter}"] * count,
        *map(str, range(count)),
        *("rrrr" if in_registers else "l"),
        "l",
        "r",
    ]
    return _many(builder, text, ",".join(constraints), [sums[0].type] * count, *sums, *left, right, adds)


@functools.cache
def warpgroup_product(shape: Multiplying) -> Callable[..., None]:
    """(sums, at, image's tile, first row, weight's tile, adds): starts one step's products, for 64 rows and
    every column. Unless it `adds`, they replace the sums."""
    itemsize, count = shape.factors[0].itemsize, shape.tile.columns // 2
    piece, panel = shape.piece, shape.depth * LINE if shape.transposed else 16

    def emit(
        builder: Any, totals: Value, at: Value, image: Value, row: Value, weight: Value, adds: Value
    ) -> None:
        left = _descriptor(builder, builder.add(image, builder.mul(row, I32(piece))), piece, panel)
        right, sums = _descriptor(builder, weight, LINE, panel), read(builder, totals, at, count)
        for deep in range(0, shape.filled, SLICE):
            moves = (
                [deep // itemsize * LINE] * 2
                if shape.transposed
                else [deep // piece * shape.lines * piece + deep % piece, deep]
            )
            both = [
                builder.add(start, I64(move >> 4)) for start, move in zip((left, right), moves, strict=True)
            ]
            keeps = I32(1) if deep else builder.zext(adds, I32)
            sums = _start_product(builder, shape, sums, both[:1], both[1], keeps)
        write(builder, totals, at, sums)

    return compiled_only(
        typed(types.none, _sums_type(shape), Int32, Int32, Int32, Int32, types.boolean), emit
    )


@functools.cache
def warpgroup_split_product(shape: Multiplying) -> Callable[..., None]:
    """(sums, the image's words, weight's tile): starts to replace the sums with one step's products of tf32
    terms. The small ones go first, while the sums are small: tensor cores round towards zero."""
    slices, count = LINE // SLICE, shape.tile.columns // 2

    def emit(builder: Any, totals: Value, words: Value, weight: Value) -> None:
        terms = [_tf32_terms(builder, word) for word in read(builder, words, I32(0), 4 * slices)]
        high, rest = (
            [assembly(builder, "", "=r,0", I32, word) for word in each] for each in zip(*terms, strict=True)
        )
        first, sums = _descriptor(builder, weight, LINE, 16), read(builder, totals, I32(0), count)
        assembly(builder, "wgmma.fence.sync.aligned;", "~{memory}", ir.VoidType())
        for turn, (left, term) in enumerate([(rest, 0), (high, 1), (high, 0)]):
            for index in range(slices):
                right = builder.add(first, I64(term * shape.tile.columns * LINE + index * SLICE >> 4))
                sums = _start_product(
                    builder, shape, sums, left[4 * index :][:4], right, I32(int(turn + index > 0))
                )
        write(builder, totals, I32(0), sums)

    return compiled_only(typed(types.none, _sums_type(shape), _WORDS, Int32), emit)


@functools.cache
def pin(dtype: np.dtype, count: int) -> Callable[[Any], None]:
    """Keeps the compiler from moving any use of the sums past this point: it cannot see them change."""
    letter = "f" if dtype.kind == "f" else "r"

    def emit(builder: Any, totals: Value) -> None:
        sums = read(builder, totals, I32(0), count)
        write(
            builder,
            totals,
            I32(0),
            [assembly(builder, "", f"={letter},0", value.type, value) for value in sums],
        )

    return compiled_only(typed(types.none, Registers(numba.from_dtype(dtype))), emit)


@functools.cache
def statement(text: str) -> Callable[[], None]:
    return compiled_only(
        typed(types.none), lambda builder: assembly(builder, text, "~{memory}", ir.VoidType())
    )


# A value that is the same in every lane, in a way that the assembler can tell.
uniform = compiled_only(
    typed(Int32, Int32),
    lambda builder, value: assembly(builder, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", I32, value),
)
