"""Narrow elements in 32-bit words: taking them out, and putting them in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import UINT64
from numcol.cuda.windows.kernel_graph import KernelGraph
from numcol.jit.graph.nodes import INT32, UINT32, Instruction, Node, bits_dtype

Byte = tuple[Node, int]  # a word, and which of its bytes


def _permuted(low: int, high: int, selector: int) -> int:
    both = int(high) << 32 | int(low)
    return sum((both >> 8 * (int(selector) >> 4 * at & 7) & 255) << 8 * at for at in range(4))


_PERMUTE = Instruction("prmt.b32", _permuted)


def word_of(parts: Sequence[Byte]) -> Node:
    """Up to four bytes, from the lowest on. Any others are undefined."""
    words = list(dict.fromkeys(word for word, _ in parts))
    if len(words) > 2:
        low, high = word_of(parts[:2]), word_of(parts[2:])
        return word_of([(low, 0), (low, 1), (high, 0), (high, 1)])
    selector = sum(4 * words.index(word) + byte << 4 * at for at, (word, byte) in enumerate(parts))
    return words[0] if selector == 0x3210 else words[0].ptx(_PERMUTE, words[-1], selector)


def bytes_of(element: Node) -> list[Byte]:
    """Looks through decoding, casts and `extracted`, so that an element moves from word to word at once."""
    node = element.args[0] if element.op == "decode" else element
    size = node.dtype.itemsize
    while node.op in ("cast", "view") and node.args[0].dtype.kind in "iu":
        if not size <= node.args[0].dtype.itemsize <= 4:
            break
        node = node.args[0]
    if node.detail is _PERMUTE and node.args[1].known == 0:
        return [(node.args[0], (int(node.args[2].known) & 3) + at) for at in range(size)]
    return [(node.astype(UINT32), at) for at in range(size)]


def extracted(words: Sequence[Node], at: int, dtype: np.dtype) -> Node:
    """The bits of an element of that dtype."""
    size = dtype.itemsize
    word, byte = divmod(at * size, 4)
    if size == 8:
        return words[word].astype(UINT64) | words[word + 1].astype(UINT64) << 32
    selector = 0x4440 + byte if size == 1 else 0x4410 + 0x11 * byte
    return words[word] if size == 4 else words[word].ptx(_PERMUTE, 0, selector).astype(bits_dtype(dtype))


def joined(elements: Sequence[Node]) -> Sequence[Node]:
    """The values of one store of neighbouring elements."""
    if len(elements) == 1 or elements[0].dtype.itemsize >= 4:
        return elements
    parts = [byte for element in elements for byte in bytes_of(element)]
    words = [word_of(parts[at : at + 4]) for at in range(0, len(parts), 4)]
    return words if len(parts) > 2 else [words[0].astype(np.dtype(np.uint16))]


class PackedGraph(KernelGraph):
    """Knows that an extracted element needs no mask to be widened again, which the compiler cannot see."""

    def node(self, op: str, dtype: np.dtype, *args: Node, detail: Any = None) -> Node:
        if op == "cast" and args[0].op == "cast" and args[0].dtype.kind == "u" and dtype in (INT32, UINT32):
            word = args[0].args[0]
            if word.detail is _PERMUTE and word.args[1].known == 0:
                return word.view(dtype)
        return super().node(op, dtype, *args, detail=detail)
