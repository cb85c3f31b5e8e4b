"""Vectors of neighbouring elements in a graph: from an array to numbers, and back."""

from collections.abc import Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.separable.block_graph import BlockGraph
from numcol.cuda.windows import packed
from numcol.jit import casts
from numcol.jit.graph.nodes import INT32, UINT32, Instruction, Node, bits_dtype

# The assembler makes one instruction of these two, unless the conversion rounds to nearest. It is exact.
_FIELD = Instruction("bfe.u32", lambda word, start, bits: int(word) >> int(start) & (1 << int(bits)) - 1)
_TO_FLOAT = Instruction("cvt.rm.f32.u32", lambda whole: np.float32(whole).view(UINT32))
_ADD = Instruction("add.rn.f32", lambda first, second: first + second)
_ROUND = Instruction(
    "cvt.rni.s32.f32", lambda bits: casts.encoded(np.array([bits]).view(FLOAT32), None, INT32)[0]
)


def after_epilogue(number: Node, dtype: np.dtype) -> Node:
    """Adds zero to what will be packed into bytes. Otherwise the assembler joins a ReLU, however it is spelt,
    with the packing, and an H200 has stopped at a kernel with that F2IP.U8.RELU as an illegal instruction."""
    is_packed = number.dtype == FLOAT32 and dtype.kind in "iu" and dtype.itemsize == 1
    return number.ptx(_ADD, 0.0) if is_packed else number


def _packing(dtype: np.dtype) -> Instruction:
    """Saturates two int32s into the low end of a word, the second lowest. Bytes push up a third word."""
    low, high = dtypes.integer_range(dtype)

    def twin(second: int, first: int, rest: int = 0) -> np.int32:
        pair = np.clip([first, second], low, high).astype(dtype).tobytes()
        return np.frombuffer(pair + np.int32(rest).tobytes(), INT32, 1)[0]

    return Instruction(
        f"cvt.pack.sat.{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}.s32"
        + ".b32" * (dtype.itemsize == 1),
        twin,
    )


def words_at(
    graph: BlockGraph, address: Node, total: int, least: int = 1, shared: bool = False
) -> list[Node]:
    """So many bytes, in words of four, or of `least`. Fewer are one word."""
    unit = max(least, min(total, 4))
    return graph.read(address, np.dtype(f"u{unit}"), total // unit, shared)


def decoded(words: Sequence[Node], dtype: np.dtype, target: np.dtype) -> list[Node]:
    size, unit = dtype.itemsize, words[0].dtype.itemsize

    def number(word: Node, shift: int) -> Node:
        if dtype.kind == "u" and size < unit and target == FLOAT32:
            return word.astype(UINT32).ptx(_FIELD, shift, 8 * size).ptx(_TO_FLOAT).view(target)
        return (word >> shift).astype(bits_dtype(dtype)).decoded(dtype).astype(target)

    return [number(word, 8 * at) for word in words for at in range(0, unit, size)]


def numbers(graph: BlockGraph, address: Node, dtype: np.dtype, count: int, target: np.dtype) -> list[Node]:
    return decoded(words_at(graph, address, count * dtype.itemsize, dtype.itemsize), dtype, target)


def encoded(numbers: Sequence[Node], dtype: np.dtype) -> Sequence[Node]:
    """The values of one store. The GPU rounds, saturates and packs two small integers at a time."""
    if numbers[0].dtype != FLOAT32 or dtype.kind not in "iu" or dtype.itemsize > 2:
        return packed.joined([number.encoded(dtype) for number in numbers])
    whole, pack, words = [number.view(INT32).ptx(_ROUND) for number in numbers], _packing(dtype), []
    for start in range(0, len(whole), 4 // dtype.itemsize):
        first, second, third, fourth, *_ = *whole[start:], *[whole[0].like(0)] * 3
        words.append(second.ptx(pack, first, *[fourth.ptx(pack, third, 0)] * (dtype.itemsize == 1)))
    size = min(len(numbers) * dtype.itemsize, 4)
    return [word.view(UINT32).astype(np.dtype(f"u{size}")) for word in words]


def shared_number(graph: BlockGraph, start: Node, dtype: np.dtype, index: int) -> Node:
    """Of an aligned array in shared memory. Neighbours come from one load."""
    chunk, at = divmod(index, CHUNK // dtype.itemsize)
    return graph.read(start + chunk * CHUNK, dtype, CHUNK // dtype.itemsize, shared=True)[at]


def share(graph: BlockGraph, start: Node, numbers: Sequence[Node], wanted: Node | None = None) -> None:
    """Writes neighbouring numbers to shared memory."""
    size = numbers[0].dtype.itemsize
    for at in range(0, len(numbers), CHUNK // size):
        graph.write(start + at * size, *numbers[at : at + CHUNK // size], wanted=wanted, shared=True)
