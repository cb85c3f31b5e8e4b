"""The CPU's fast kernel. A thread owns a range of tiles, and runs each one's program of moves.

Only the dtypes are compiled in: one kernel serves every window, image, layout and pad mode.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from numcol import casts, tables
from numcol.cpu import moves, runs, transpose
from numcol.cpu.compiler import Compiled, compile_function
from numcol.cpu.loops import first_match
from numcol.cpu.moves import INNER_LOOPS, LOOP_WORDS, MOVE_WORDS, TILE_WORDS
from numcol.cpu.runs import Box
from numcol.dtypes import Reduction
from numcol.primitives import I64, Value, primitive, rename, typed
from numcol.tables import FIRST_RECORD

_read_header, _read_tile, _read_move, _read_loop = map(
    tables.reader, (moves.Header, moves.Tile, moves.Move, moves.Loop)
)

# For each action, its microkernel: (builder, box, table).
Actions = dict[int, Callable[[Any, Box, Value], None]]


@primitive(typed(types.none), runs.fence)
def _fence() -> None:
    """Python's own stores need none."""


def _kernel(actions: Actions, *name: object) -> Compiled:
    def emit(builder: Any, table: Value, at: Value, *addresses: Value) -> None:
        count = MOVE_WORDS + INNER_LOOPS * LOOP_WORDS
        action, run, *words = (
            tables.emit_word(builder, table, builder.add(at, I64(i))) for i in range(count)
        )
        loops = [words[start : start + LOOP_WORDS] for start in range(MOVE_WORDS - 2, count - 2, LOOP_WORDS)]
        with first_match(builder) as case:
            for code, microkernel in actions.items():
                with case(builder.icmp_signed("==", action, I64(code))):
                    microkernel(builder, Box(run, loops, list(addresses)), table)

    @primitive(typed(types.none, *[types.int64] * 5), emit)
    def perform(table: int, at: int, target: int, source: int, extra: int) -> None:
        raise NotImplementedError("microkernels exist only as compiled code")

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
                outer = at + MOVE_WORDS + INNER_LOOPS * LOOP_WORDS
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
                    perform(table, at, to, read, extra)
                at = outer + move.outer_loops * LOOP_WORDS
        _fence()

    return compile_function(rename(kernel, *name))


def _action(microkernel: Callable[..., None], *constants: Any) -> Callable[[Any, Box, Value], None]:
    return lambda builder, box, table: microkernel(builder, box, *constants)


def _rearranging(itemsize: int) -> Actions:
    actions = {moves.FILL: _action(runs.fill, itemsize), moves.PREFETCH: _action(runs.prefetch)}
    for index, block in enumerate(transpose.blocks(itemsize)):
        actions[moves.FIRST_TRANSPOSE + index] = _action(transpose.transpose, block, itemsize)
    return actions


@functools.cache
def copying(itemsize: int) -> Compiled:
    """The kernel for programs that only move bits."""
    actions = {moves.COPY: _action(runs.copy), moves.STREAM: _action(runs.stream)}
    return _kernel(actions | _rearranging(itemsize), itemsize)


@functools.cache
def reducing(reduction: Reduction) -> Compiled:
    def finish(builder: Any, box: Box, table: Value) -> None:
        fill = tables.emit_word(builder, table, I64(moves.ELEMENT[1] // 8), casts.bits_type(reduction.result))
        runs.finish(builder, box, reduction, fill)

    actions = {
        moves.REDUCE: _action(runs.reduce, reduction, False),
        moves.FINISH: finish,
        moves.MERGE: _action(runs.merge, reduction, False),
    }
    if reduction.weighted:
        actions[moves.REDUCE_SPLAT] = _action(runs.reduce, reduction, True)
    if reduction.counted:
        actions[moves.MERGE_SPLAT] = _action(runs.merge, reduction, True)
    return _kernel(actions | _rearranging(reduction.accumulator.itemsize), reduction)
