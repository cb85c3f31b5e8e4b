"""Plans the accesses of a `Cursor` to a strided array, and the launch of a kernel that has some."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.cuda.runtime.launch import CHUNK, Launch, Variant
from numcol.jit import tables
from numcol.ops.algorithm import address_count
from numcol.ops.pointwise.plan import Buffer
from numcol.ops.program import FIRST_OPERAND


class Access(NamedTuple):
    """What is compiled in of an array."""

    slot: int
    dtype: np.dtype
    moves: tuple[bool, ...]  # along each loop
    width: int  # elements of one load or store


def access_of(buffer: Buffer, at: int, dims: Sequence[LoopDim], owned: Sequence[tuple[int, int]]) -> Access:
    """A thread has `owned` neighbours along some loops, as (loop, number), and takes them in that order."""
    steps, run = [dim.steps[at] for dim in dims], buffer.dtype.itemsize
    jumps = [step * (dim.extent > 1) for step, dim in zip(steps, dims, strict=True)]
    for loop, count in owned:
        if count > 1 and steps[loop] != run:
            break
        run *= count
        jumps[loop] *= count * (dims[loop].extent > count)
    width = math.gcd(CHUNK, buffer.alignment, buffer.start, run, *jumps) // buffer.dtype.itemsize
    return Access(buffer.slot, buffer.dtype, tuple(map(bool, steps)), max(width, 1))


def first_record(accesses: Sequence[Access]) -> int:
    return address_count(sum(each.slot >= FIRST_OPERAND for each in accesses))


def words_of(buffers: Sequence[Buffer], dims: Sequence[LoopDim]) -> list[Any]:
    """Of a `Cursor` for each."""
    return [(buffer.start, [dim.steps[at] for dim in dims]) for at, buffer in enumerate(buffers)]


def launch(module: str, form: Any, blocks: int, threads: int, shared: int, records: list[Any]) -> Launch:
    first = first_record(form.accesses)
    words = list(tables.flatten(records))
    return Launch(
        Variant(module, (form,), first + len(words)), blocks, threads, shared, words, first_record=first
    )
