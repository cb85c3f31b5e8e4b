"""Runs a convolution's tiles. A tile is a list of commands, each a microkernel inside some loops.

Microkernels are compiled apart and called by address, so a new dtype or epilogue compiles only its own.
A thread starts on its own range of tasks, and then steals what is left of the others'.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common.prefetch import BASES, END, NEXT
from numcol.cpu.runtime.compiler import Compiled, atomic_increment, call_address, compile_function, on_words
from numcol.jit import host, tables
from numcol.jit.memory import emit_store, fetch_line
from numcol.jit.primitives import I64, Value, rename
from numcol.jit.tables import word

# Two more buffers, beside those whose addresses a program is called with.
SCRATCH, TABLE = -1, -2
COUNTER_BYTES = host.LINE  # per thread: the count of tasks taken from its range, on a line of its own


class Header(NamedTuple):
    buffers: int
    tasks: int
    first_task: int  # where the list of each task's first tile starts
    first_tile: int
    state: int  # where the interpreter keeps its addresses


class Tile(NamedTuple):
    """It is followed by each buffer's shift. The tiles of one *sequence* share what their setup leaves in
    scratch memory, so a thread runs the setup only when it enters a sequence."""

    sequence: int
    setup: int
    body: int
    stop: int
    setup_requests: int  # see `prefetch`
    body_requests: int
    requests_stop: int


class Command(NamedTuple):
    """It is followed by (buffer, offset) for each operand, (extent, *steps) for each loop, and the record."""

    microkernel: int
    operands: int
    loops: int
    turns: int
    words: int


TILE_WORDS, COMMAND_WORDS = len(Tile._fields), len(Command._fields)
_read_header, _read_tile, _read_command = tables.reader(Header), tables.reader(Tile), tables.reader(Command)


@on_words
def _set_word(builder: Any, words: Value, index: Value, value: Value) -> None:
    emit_store(builder, builder.add(words, builder.mul(index, I64(8))), value)


_fetch = on_words(fetch_line)


def _run(
    table: int, addresses: int, counters: int, shares: int, scratch: int, thread: int, threads: int
) -> None:
    """With `shares`, it returns after one such share of the tasks, and the next call goes on from there."""
    header = _read_header(table, 0)
    bases = scratch + header.state - 8 * TABLE
    next_bases = bases + 8 * header.buffers
    cursors = next_bases + 8 * (header.buffers - BASES)
    tile_words = TILE_WORDS + header.buffers
    _set_word(cursors, BASES, next_bases)
    _set_word(bases, SCRATCH, scratch)
    _set_word(bases, TABLE, table)
    _fetch(addresses)
    sequence, visited = -1, 0
    budget = ceil_div(header.tasks, max(shares, 1))
    while visited < threads and budget > 0:
        owner = (thread + visited) % threads
        task, stop = header.tasks * owner // threads, header.tasks * (owner + 1) // threads
        counter = counters + owner * COUNTER_BYTES
        # Reading first spares an exhausted counter the atomic write, which would bounce its line.
        task += atomic_increment(counter) if visited == 0 or task + word(counter, 0) < stop else stop
        if task >= stop:
            visited += 1
            continue
        budget -= 1
        if task + 1 == stop:  # a short call would feel the wait for one more counter's line
            visited += 1
            _fetch(counters + (thread + visited) % threads * COUNTER_BYTES)
        for index in range(word(table, header.first_task + task), word(table, header.first_task + task + 1)):
            start = header.first_tile + index * tile_words
            tile, following = _read_tile(table, start), _read_tile(table, start + tile_words)
            for buffer in range(header.buffers):
                shift = start + TILE_WORDS + buffer
                _set_word(bases, buffer, word(addresses, buffer) + word(table, shift))
                _set_word(next_bases, buffer, word(addresses, buffer) + word(table, shift + tile_words))
            continues = following.sequence == tile.sequence
            first = following.body_requests if continues else following.setup_requests
            _set_word(cursors, NEXT, table + first)
            _set_word(cursors, END, table + following.requests_stop)
            at, sequence = tile.body if tile.sequence == sequence else tile.setup, tile.sequence
            while at < tile.stop:
                command = _read_command(table, at)
                first_loop, loop_words = at + COMMAND_WORDS + 2 * command.operands, 1 + command.operands
                record = table + 8 * (first_loop + command.loops * loop_words)
                for turn in range(command.turns):
                    for operand in range(command.operands):
                        place = at + COMMAND_WORDS + 2 * operand
                        _set_word(cursors, operand, word(bases, word(table, place)) + word(table, place + 1))
                    rest = turn
                    for level in range(command.loops):
                        loop = first_loop + level * loop_words
                        rest, step = rest // word(table, loop), rest % word(table, loop)
                        for operand in range(command.operands):
                            moved = step * word(table, loop + 1 + operand)
                            _set_word(cursors, operand, word(cursors, operand) + moved)
                    call_address(command.microkernel, record, cursors)
                at += command.words


def state_bytes(buffers: int) -> int:
    """For this tile's buffers, the next tile's, and the cursors: at most two more than the buffers."""
    return 8 * (3 * buffers - 2 * TABLE - BASES)


@functools.cache
def kernel() -> Compiled:
    return compile_function(_run, light=True)


def microkernel(emit: Callable[..., None]) -> Callable[..., Compiled]:
    """Makes `emit(builder, record, cursors, *constants)` a function from the constants to compiled code.

    `record` points to the microkernel's parameters, and `cursors` to its operands' addresses.
    """

    @functools.cache
    def compiled(*constants: object) -> Compiled:
        perform = on_words(lambda *arguments: emit(*arguments, *constants))

        def function(record: int, cursors: int) -> None:
            perform(record, cursors)

        names = (getattr(each, "__name__", each) for each in constants)  # a function's repr has its address
        return compile_function(rename(function, emit.__module__, emit.__name__, *names), light=True)

    return compiled
