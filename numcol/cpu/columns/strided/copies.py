"""Chooses the instruction for a strided copy: streaming stores, a transpose in registers, or plain runs.

An ordinary store reads its cache line first. A streaming (non-temporal) one does not, and bypasses the cache.
"""

import math
from collections.abc import Sequence

from numcol.core.axes import LoopDim
from numcol.core.tiles import contiguous_bytes
from numcol.cpu.columns import budget
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided import transpose
from numcol.cpu.columns.strided.instructions import Assembler, Operand
from numcol.cpu.columns.strided.microkernels import STREAMED_VECTOR, STREAMED_WORD
from numcol.jit import host

# A call that moves more leaves little of its result in the cache. AMD's cores stream so slowly that stores
# win while a good part of their lines are in the cache.
_LEAST_STREAMED = int(host.CACHE_BYTES * (1.5 if host.IS_AMD else 0.75))
_SAVED_CYCLES = 0.085  # for each byte that is not read first
_LEAST_RUN, _LEAST_RAGGED_RUN = 64, 256  # in bytes; the unaligned ends of a ragged run go a word at a time
_LEAST_OVERRUNS = 7  # turns of a loop, to pay for an instruction that copies the last exactly
_LEAST_PIECE = 1024  # contiguous bytes of the target: the partly written lines at its ends are slow


def stream_alignment(moved_bytes: int, alignment: int) -> int:
    """The alignment to give `assemble`. That of one byte rules streaming out."""
    return alignment if moved_bytes > _LEAST_STREAMED else 1


def can_stream(run: int, alignment: int) -> bool:
    """Whether runs of so many bytes can be streamed to addresses that are multiples of `alignment`."""
    unit = math.gcd(run, alignment)
    return unit % STREAMED_WORD == 0 and run >= (_LEAST_RAGGED_RUN if unit % STREAMED_VECTOR else _LEAST_RUN)


def _try_stream(asm: Assembler, target: Operand, source: Operand, byte_loops: Sequence[LoopDim]) -> bool:
    if target[0] != isa.TARGET or asm.alignment < STREAMED_WORD:
        return False
    run, *nest = isa.in_memory_order(byte_loops) or [isa.ONCE]
    piece = contiguous_bytes(run.extent, [(steps[0], extent) for extent, steps in nest if steps[0] > 0])
    alignment = math.gcd(asm.alignment, target[1], *(steps[0] for _, steps in nest))
    if run.steps[:2] != (1, 1) or piece < _LEAST_PIECE or not can_stream(run.extent, alignment):
        return False
    asm.emit(isa.STREAM, run.extent, [target, source], nest, (0, 1))
    asm.cycles -= _SAVED_CYCLES * run.extent * math.prod(loop.extent for loop in nest)
    return True


def _try_overrun(asm: Assembler, target: Operand, source: Operand, byte_loops: Sequence[LoopDim]) -> bool:
    """Where short runs adjoin in the target, one store takes each, and the next overwrites its excess."""
    if source[0] != isa.SCRATCH:  # which alone has room to read past a run
        return False
    run, *nest = isa.in_memory_order(byte_loops) or [isa.ONCE]
    width, piece = 1 << (run.extent - 1).bit_length(), run.extent
    if run.steps[:2] != (1, 1) or not run.extent < width <= host.VECTOR_BYTES:
        return False
    for index, (extent, steps) in enumerate(nest):
        if steps[0] != piece:
            break
        piece *= extent
        if extent >= _LEAST_OVERRUNS:
            inner, outer = nest[:index], nest[index + 1 :]
            loops = [*inner, LoopDim(extent - 1, steps), *outer]
            asm.emit(isa.COPY, width, [target, source], loops, (1, 1), ordered=index + 1)
            last = [(buffer, at + (extent - 1) * steps[i]) for i, (buffer, at) in enumerate((target, source))]
            asm.vectorise(isa.COPY, last, [run, *inner, *outer], (1, 1))
            return True
    return False


def try_transpose(asm: Assembler, target: Operand, source: Operand, loops: list[LoopDim], size: int) -> bool:
    """Emits a copy of elements of `size` bytes as a transpose, if it is one and a block fits it."""
    nest = isa.in_memory_order(loops)
    along = next((loop for loop in nest if loop.steps[0] == size), None)
    across = next((loop for loop in nest if loop.steps[1] == size), None)
    if not along or not across or along is across or (block := transpose.choose(across, along, size)) is None:
        return False
    others = [loop for loop in nest if loop is not across and loop is not along]
    others.sort(key=lambda loop: min(map(abs, loop.steps[:2])))  # so that lines are finished soon once begun
    asm.emit(isa.FIRST_TRANSPOSE + block, 1, [target, source], [across, along, *others], (size, size))
    return True


def copy(asm: Assembler, target: Operand, source: Operand, loops: list[LoopDim], itemsize: int) -> None:
    budget.spend(3 + len(loops))
    loops = [loop for loop in loops if loop.extent > 1]
    byte_loops = [LoopDim(itemsize, (1, 1, 0)), *loops]
    if _try_stream(asm, target, source, byte_loops):
        return
    crossed = any(steps[0] == itemsize != steps[1] for _, steps in loops)
    if crossed and try_transpose(asm, target, source, loops, itemsize):
        return
    if not _try_overrun(asm, target, source, byte_loops):
        asm.vectorise(isa.COPY, [target, source], byte_loops, (1, 1))
