"""The CPU's general path: it runs any algorithm's loop nests, with a range of indices for each thread."""

import array
import functools
from collections.abc import Callable, Sequence

import numpy as np

from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit.arguments import unpacker
from numcol.jit.primitives import jitable, rename
from numcol.jit.tables import word
from numcol.ops.algorithm import LoopNest, Signature, in_turn
from numcol.ops.program import Addresses, Program

_STEP_BYTES = 16  # a step of an algorithm takes as long as a copy of so many bytes


@functools.cache
def _kernel(signature: Signature) -> Compiled:
    body, unpack = jitable(signature.body), unpacker(signature.kind)

    def kernel(table: int, addresses: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
        size = word(table, 0)
        for index in range(size * thread // threads, size * (thread + 1) // threads):
            body(*unpack(table, 1, addresses, index))

    return compile_function(rename(kernel, signature), light=True, cached=signature.is_ours)


def _bind(nest: LoopNest) -> Callable[[Addresses, int], None]:
    signature, words = nest.encoded()
    table, work = np.array([nest.size, *words], np.int64), (nest.size + nest.steps) * _STEP_BYTES
    launch = threads.launcher(_kernel(signature), table, 0, nest.size, work)

    def run(address_words: Addresses, stream: int) -> None:
        held = array.array("q", address_words)
        launch(held.buffer_info()[0], 0, 0, stream)

    return run


def program(nests: Sequence[LoopNest]) -> Program:
    return in_turn(nests, _bind)
