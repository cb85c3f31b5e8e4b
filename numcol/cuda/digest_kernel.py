"""A block reads a piece of memory. Each thread keeps a digest of its own share, so they need no reduction."""

import functools
from typing import Any

import numpy as np

from numcol.core.dtypes import INT64
from numcol.cuda.digest import ADDRESSES, FLAGS, KNOWN, PIECES
from numcol.cuda.separable.block_graph import BlockGraph
from numcol.jit.digests import ALIGNMENT, mixed
from numcol.jit.graph.nodes import INT32, Node

_UINT64, _BYTE = np.dtype(np.uint64), np.dtype(np.uint8)


@functools.cache
def build(threads: int) -> Any:
    """A thread whose digest has changed keeps the new one, and sets its span's flag."""
    graph = BlockGraph(len(ADDRESSES))
    block, record = graph.block.astype(INT64), graph.word(PIECES) + graph.block.astype(INT64) * 24
    start, size, span = (graph.read(record + 8 * field, INT64)[0] for field in range(3))
    size = size.astype(INT32)

    def add_chunk(at: Node, state: list[Node]) -> list[Node]:
        low, high = graph.read(start + at.astype(INT64), _UINT64, 2)
        return [state[0] + mixed(low, at.astype(_UINT64)) + mixed(high, (at + 8).astype(_UINT64))]

    def add_byte(at: Node, state: list[Node]) -> list[Node]:
        (byte,) = graph.read(start + at.astype(INT64), _BYTE)
        return [state[0] + mixed(byte.astype(_UINT64), at.astype(_UINT64))]

    whole, zero = size & -ALIGNMENT, graph.constant(0, _UINT64)
    state = graph.repeat(whole, [zero], add_chunk, graph.thread * ALIGNMENT, threads * ALIGNMENT)
    (digest,) = graph.repeat(size, state, add_byte, whole + graph.thread, threads)
    own = graph.word(KNOWN) + (block * threads + graph.thread.astype(INT64)) * 8
    differs = digest.differs(graph.read(own, _UINT64)[0])
    graph.write(graph.word(FLAGS) + span, graph.constant(1, _BYTE), wanted=differs)
    graph.write(own, digest, wanted=differs)
    return graph.kernel(threads, 2048 // threads // 2)
