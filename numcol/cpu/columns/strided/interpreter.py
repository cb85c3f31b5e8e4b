"""The kernel that runs `instructions`. A thread owns a range of tiles, and runs each one's program.

Only the dtypes are compiled in: one kernel serves every window, image, layout and pad mode.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.strided import gather_microkernel, microkernels, transpose
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided.instructions import FIXED_LOOPS, INSTRUCTION_WORDS, LOOP_WORDS, TILE_WORDS
from numcol.cpu.primitives.loops import first_match, loops_in
from numcol.cpu.primitives.simd import fence
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import host, tables
from numcol.jit.primitives import I64, Value, rename
from numcol.jit.tables import word

_BYTE_CYCLES = 0.023  # for a byte from the last-level cache
# Added in full for a call of `_FAR_BYTES`, where the shuffle path's prefetching beats the hardware's: on
# Zen 4, but not on Xeons.
_FAR_BYTES = 32 << 20
_FAR_BYTE_CYCLES = 0.072 * (host.IS_AMD and host.VECTOR_BYTES == 64)
_LEAP_SHARE = 0.8 * (host.IS_AMD and host.VECTOR_BYTES == 32)  # what leaps add on Zen 3, at twice those bytes

# For each opcode, its microkernel, and the constants that follow (builder, args) among its arguments.
Microkernels = dict[int, tuple[Callable[..., None], *tuple[Any, ...]]]


class _Steps(NamedTuple):
    target: int
    source: int
    extra: int


_read_header, _read_tile = tables.reader(isa.Header), tables.reader(isa.Tile)
_read_instruction, _read_steps = tables.reader(isa.Instruction), tables.reader(_Steps)
_fence = on_words(fence)


def _kernel(by_opcode: Microkernels, *name: object) -> Compiled:
    @on_words
    def dispatch(builder: Any, table: Value, at: Value, run: Value, extent: Value, *addresses: Value) -> None:
        count = INSTRUCTION_WORDS + isa.INNER_LOOPS * LOOP_WORDS
        words = [tables.emit_word(builder, table, builder.add(at, I64(index))) for index in range(count)]
        op = isa.Instruction._make(words[:INSTRUCTION_WORDS])
        loops = loops_in(words[INSTRUCTION_WORDS:], len(addresses))
        loops[0][0] = extent
        args = microkernels.Args(run, loops, [*addresses], [op.target_ahead, op.source_ahead], table, op.taps)
        with first_match(builder) as case:
            for opcode, (microkernel, *constants) in by_opcode.items():
                with case((op.opcode, "==", opcode)):
                    microkernel(builder, args, *constants)

    def kernel(
        table: int, source: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header = _read_header(table, 0)
        program = -1
        for index in range(header.tiles * thread // threads, header.tiles * (thread + 1) // threads):
            tile = _read_tile(table, header.first_tile + index * TILE_WORDS)
            buffers = source + tile.source, target + tile.target, weights + tile.weights, scratch, table
            at = tile.start if tile.setup == program else tile.setup
            program = tile.setup
            while at < tile.stop:
                op = _read_instruction(table, at)
                outer = at + INSTRUCTION_WORDS + FIXED_LOOPS * LOOP_WORDS
                repeats, last = word(table, outer - LOOP_WORDS), _read_steps(table, outer - LOOP_WORDS + 1)
                for iteration in range(op.outer_extent):
                    to, read = buffers[op.target_buffer] + op.target, buffers[op.source_buffer] + op.source
                    extra, rest = buffers[op.extra_buffer] + op.extra, iteration
                    for level in range(op.outer_loops):
                        loop = outer + level * LOOP_WORDS
                        extent, steps = word(table, loop), _read_steps(table, loop + 1)
                        i, rest = rest % extent, rest // extent
                        to, read = to + i * steps.target, read + i * steps.source
                        extra += i * steps.extra
                    run, first_extent = op.run, word(table, at + INSTRUCTION_WORDS)
                    for _ in range(repeats):
                        dispatch(table, at, run, first_extent, to, read, extra)
                        run, first_extent = run + op.run_growth, first_extent + op.loop_growth
                        to, read, extra = to + last.target, read + last.source, extra + last.extra
                at = outer + op.outer_loops * LOOP_WORDS
        _fence()

    return compile_function(rename(kernel, *name), light=True)


def launcher(kernel: Compiled, code: isa.Assembled, moved_bytes: int, leap: bool = False) -> Choice:
    """Tiles `leap` if a pixel has few taps, so that memory idles for much of their time."""
    bound = threads.launcher(kernel, code.table, code.scratch, code.tiles, moved_bytes)
    far = moved_bytes / _FAR_BYTES
    cycles = code.cycles + (_BYTE_CYCLES + _FAR_BYTE_CYCLES * min(far, 1)) * moved_bytes
    return Choice(bound, cycles * (1 + leap * _LEAP_SHARE * min(max(far - 1, 0), 1)))


def _common(itemsize: int) -> Microkernels:
    blocks = enumerate(transpose.blocks(itemsize), isa.FIRST_TRANSPOSE)
    transposes: Microkernels = {opcode: (transpose.transpose, block, itemsize) for opcode, block in blocks}
    return {isa.FILL: (microkernels.fill, itemsize), **transposes}


@functools.cache
def copying(itemsize: int) -> Compiled:
    """The kernel for programs that only move bits."""
    own: Microkernels = {
        isa.COPY: (microkernels.copy_unrolled,),
        isa.COPY_MASKED: (microkernels.copy_masked,),
        isa.STREAM: (microkernels.stream,),
    }
    return _kernel(own | _common(itemsize), itemsize)


@functools.cache
def reducing(reduction: Reduction) -> Compiled:
    own: Microkernels = {
        isa.REDUCE: (microkernels.reduce, reduction, False),
        isa.GATHER: (gather_microkernel.gather, reduction, False, 1),
        isa.GATHER_MASKED: (gather_microkernel.gather, reduction, True, 1),
        isa.GATHER_PAIRS: (gather_microkernel.gather, reduction, True, 2),
        isa.EPILOGUE: (microkernels.epilogue, reduction),
        isa.MERGE: (microkernels.merge, reduction, False, True),
    }
    if reduction.weighted:
        own[isa.REDUCE_SPLAT] = microkernels.reduce, reduction, True
    if reduction.counted:
        own[isa.MERGE_SPLAT] = microkernels.merge, reduction, True
    return _kernel(own | _common(reduction.accumulator.itemsize), reduction)
