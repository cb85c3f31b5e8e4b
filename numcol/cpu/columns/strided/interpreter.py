"""The CPU's fast kernel. A thread owns a range of tiles, and runs each one's program of moves.

Only the dtypes are compiled in: one kernel serves every window, image, layout and pad mode.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from numcol.core.dtypes import Reduction
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.strided import gather_microkernel, microkernels, transpose
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided.instructions import (
    FIXED_LOOPS,
    INNER_LOOPS,
    LOOP_WORDS,
    MOVE_WORDS,
    TILE_WORDS,
)
from numcol.cpu.columns.strided.microkernels import Box
from numcol.cpu.primitives.loops import first_match
from numcol.cpu.primitives.simd import fence
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import host, tables
from numcol.jit.primitives import I64, Value, compiled_only, primitive, rename, typed
from numcol.jit.tables import FIRST_RECORD

_BYTE_CYCLES = 0.023  # for coming from the last-level cache
# More as a call grows to `_FAR_BYTES`, where patterns' prefetching beats the hardware's: on Zen 4, but not on
# Zen 3 or Xeons.
_FAR_BYTE_CYCLES, _FAR_BYTES = 0.072 * (host.IS_AMD and host.VECTOR_BYTES == 64), 32 << 20

_read_header, _read_tile = tables.reader(moves.Header), tables.reader(moves.Tile)
_read_move, _read_loop = tables.reader(moves.Move), tables.reader(moves.Loop)

# For each action, its microkernel, and the constants that follow (builder, box) among its arguments.
Actions = dict[int, tuple[Callable[..., None], *tuple[Any, ...]]]


@primitive(typed(types.none), fence)
def _fence() -> None:
    """Python's own stores need none."""


def _kernel(actions: Actions, *name: object) -> Compiled:
    def emit(builder: Any, table: Value, at: Value, run: Value, times: Value, *addresses: Value) -> None:
        count = MOVE_WORDS + INNER_LOOPS * LOOP_WORDS
        words = [tables.emit_word(builder, table, builder.add(at, I64(index))) for index in range(count)]
        move = moves.Move._make(words[:MOVE_WORDS])
        loops = [words[start : start + LOOP_WORDS] for start in range(MOVE_WORDS, count, LOOP_WORDS)]
        loops[0][0] = times
        box = Box(run, loops, list(addresses), [move.target_ahead, move.source_ahead], table, move.taps)
        with first_match(builder) as case:
            for code, (microkernel, *constants) in actions.items():
                with case(builder.icmp_signed("==", move.action, I64(code))):
                    microkernel(builder, box, *constants)

    perform = compiled_only(typed(types.none, *[types.int64] * 7), emit)

    def kernel(
        table: int, source: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        header = _read_header(table, FIRST_RECORD)
        program = -1
        for index in range(header.tiles * thread // threads, header.tiles * (thread + 1) // threads):
            tile = _read_tile(table, header.first_tile + index * TILE_WORDS)
            buffers = source + tile.source, target + tile.target, weights + tile.weights, scratch, table
            at = tile.start if tile.setup == program else tile.setup
            program = tile.setup
            while at < tile.stop:
                move = _read_move(table, at)
                outer = at + MOVE_WORDS + FIXED_LOOPS * LOOP_WORDS
                fixed = _read_loop(table, outer - LOOP_WORDS)
                for turn in range(move.outer_times):
                    to = buffers[move.target_buffer] + move.target
                    read = buffers[move.source_buffer] + move.source
                    extra = buffers[move.extra_buffer] + move.extra
                    rest = turn
                    for level in range(move.outer_loops):
                        loop = _read_loop(table, outer + level * LOOP_WORDS)
                        step, rest = rest % loop.times, rest // loop.times
                        to, read, extra = (
                            to + step * loop.target,
                            read + step * loop.source,
                            extra + step * loop.extra,
                        )
                    run, times = move.run, _read_loop(table, at + MOVE_WORDS).times
                    for _ in range(fixed.times):
                        perform(table, at, run, times, to, read, extra)
                        run, times = run + move.run_growth, times + move.loop_growth
                        to, read, extra = to + fixed.target, read + fixed.source, extra + fixed.extra
                at = outer + move.outer_loops * LOOP_WORDS
        _fence()

    return compile_function(rename(kernel, *name), light=True)


def launcher(kernel: Compiled, table: moves.Table, scratch: int, moved_bytes: int) -> Choice:
    bound = threads.launcher(kernel, table.words, scratch, table.tiles, moved_bytes)
    each = _BYTE_CYCLES + _FAR_BYTE_CYCLES * min(moved_bytes / _FAR_BYTES, 1)
    return Choice(bound, table.cycles + each * moved_bytes)


def _rearranging(itemsize: int) -> Actions:
    actions: Actions = {moves.FILL: (microkernels.fill, itemsize)}
    for index, block in enumerate(transpose.blocks(itemsize)):
        actions[moves.FIRST_TRANSPOSE + index] = transpose.transpose, block, itemsize
    return actions


@functools.cache
def copying(itemsize: int) -> Compiled:
    """The kernel for programs that only move bits."""
    actions: Actions = {
        moves.COPY: (microkernels.copy,),
        moves.COPY_MASKED: (microkernels.copy_masked,),
        moves.STREAM: (microkernels.stream,),
    }
    return _kernel(actions | _rearranging(itemsize), itemsize)


@functools.lru_cache(maxsize=None, typed=True)
def reducing(reduction: Reduction) -> Compiled:
    actions: Actions = {
        moves.REDUCE: (microkernels.reduce, reduction, False),
        moves.GATHER: (gather_microkernel.gather, reduction, False, 1),
        moves.GATHER_MASKED: (gather_microkernel.gather, reduction, True, 1),
        moves.GATHER_PAIRS: (gather_microkernel.gather, reduction, True, 2),
        moves.FINISH: (microkernels.finish, reduction),
        moves.MERGE: (microkernels.merge, reduction, False),
    }
    if reduction.weighted:
        actions[moves.REDUCE_SPLAT] = microkernels.reduce, reduction, True
    if reduction.counted:
        actions[moves.MERGE_SPLAT] = microkernels.merge, reduction, True
    return _kernel(actions | _rearranging(reduction.accumulator.itemsize), reduction)
