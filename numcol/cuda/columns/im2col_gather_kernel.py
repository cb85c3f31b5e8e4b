"""im2col straight from the image. A thread owns an aligned group of entries, and its repeats.

A warp writes whole sectors, and the first-level cache serves the overlap of the windows. The index math is
done once, so a repeat costs little more than its loads and its store. No window is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import register_jitable

from numcol.core.indexmath import CONSTANT, ceil_div, source_pixel
from numcol.cuda.columns.im2col_gather import Dealing, Header, Shape
from numcol.cuda.columns.im2col_gather_terms import Field, Term
from numcol.cuda.columns.thread_map import THREADS
from numcol.cuda.primitives import dependent_launch, groups, runs
from numcol.cuda.primitives.int32 import Int32, i32, i64, stepped
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime import toolchain
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit import memory, tables
from numcol.jit.divisors import divide
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, word

_read_header, _read_field = tables.reader(Header, Int32), tables.reader(Field, Int32)
_read_term, _TERM_WORDS = tables.reader(Term, Int32), tables.words_in(Term)
_FIELDS, _FIELD_WORDS = FIRST_RECORD + tables.words_in(Header), tables.words_in(Field)
_NOWHERE = -INDEX_LIMIT  # a position that no repeat brings back into the image


@register_jitable
def _share(dealing: Dealing, thread: int, group: int) -> tuple[int, int]:
    """A thread's first entry, and the number of its repeats: none if it idles, and -1 in a seam."""
    high_bits = -1 - dealing.low_bits
    if thread >= dealing.repeating:
        run, own = divide(thread - dealing.repeating, dealing.seam)
        end = min(run + 1, dealing.runs) * dealing.run
        return (end & high_bits) + own * group, i32(
            -1 if run < dealing.runs and end & dealing.low_bits != 0 else 0
        )
    rest, own = divide(thread, dealing.width)
    rest, near = divide(rest, dealing.near_rows)
    far, piece = divide(rest, dealing.pieces)
    start = (far * dealing.near_rows.value + near) * dealing.pitch
    stop, own = start + dealing.pitch, (piece * dealing.width.value + own) * group
    entry = (start + dealing.low_bits & high_bits) + own
    left = (min(stop + dealing.slack, dealing.entries) & high_bits) - entry
    if own >= dealing.jump.value or entry >= stop + dealing.low_bits & high_bits or left <= 0:
        return entry, i32(0)
    return entry, divide(left - 1, dealing.jump)[0] + 1


def _locator(shape: Shape) -> Callable[..., None]:
    group, rank, border = shape.group, shape.rank, shape.border
    new_numbers, terms_at, terms = registers(Int32, group), _FIELDS + rank * _FIELD_WORDS, shape.most_terms

    @inlined(shape)
    def locate(table: Table, entry: int, pixels: Any, positions: Any, moves: bool) -> None:
        """If the positions along the first field are to move, the pixels lack that axis. An entry that
        shows the pad value all along is nowhere."""
        header, offsets, others = _read_header(table, FIRST_RECORD), new_numbers(), new_numbers()
        for member in unrolled(group):
            offsets[member], positions[member], others[member] = header.origin
        for index in unrolled(terms):
            if index < header.terms:
                term = _read_term(table, terms_at + index * _TERM_WORDS)
                for member in unrolled(group):
                    quotient = divide(entry + member, term.place)[0] if index > 0 else entry + member
                    offsets[member] += quotient * term.adds.offset
                    positions[member] += quotient * term.adds.first
                    others[member] += quotient * term.adds.others
        for member in unrolled(group):
            offset, inside = offsets[member], True
            for slot in unrolled(rank):
                field = _read_field(table, _FIELDS + slot * _FIELD_WORDS)
                position = (
                    others[member] >> field.shift & field.mask if slot > 0 else positions[member]
                ) - field.before
                if slot == 0:
                    positions[member] = position
                if slot == 0 and moves:
                    offset -= position * field.step
                elif border == CONSTANT:
                    inside &= is_within(position, field.size)
                else:
                    offset += (source_pixel(position, field.size, i32(border)) - position) * field.step
            pixels[member] = word(table, SOURCE) + offset
            positions[member] = positions[member] if inside else i32(_NOWHERE)

    return locate


def _copier(shape: Shape) -> Callable[..., None]:
    itemsize, group, batch, _, border = shape
    load, store = runs.runs(itemsize, 1).load_over, runs.runs(itemsize, group).store
    new_units, pad = runs.unit_registers(itemsize, group * batch), memory.units(itemsize).from_table

    @inlined(shape)
    def copy(table: Table, cols: int, left: int, pixels: Any, positions: Any, moves: bool) -> None:
        header, first, units = _read_header(table, FIRST_RECORD), _read_field(table, _FIELDS), new_units()
        while left > 0:
            for turn in unrolled(batch):
                for member in unrolled(group):
                    position = positions[member]
                    if not moves:
                        address, wanted = pixels[member], turn < (left if position != _NOWHERE else i32(0))
                        pixels[member] += header.pixel_jump
                    else:
                        positions[member] += header.position_jump
                        if border != CONSTANT:
                            position = source_pixel(position, first.size, i32(border))
                        address, wanted = (
                            stepped(pixels[member], position, first.step),
                            is_within(position, first.size),
                        )
                    units[turn * group + member] = pad(table, FIRST_RECORD)
                    load(units, turn * group + member, address, wanted)
            for turn in unrolled(batch):
                store(units, turn * group, cols, turn < left)
                cols += i64(header.dealing.jump.value) * itemsize
            left -= batch

    return copy


def _word_copier(shape: Shape) -> Callable[..., None]:
    """For narrow entries that do not move. Their loads are so many that each instruction counts, and they go
    without a predicate: one of the pad value reads the image's first pixel, and is masked out."""
    itemsize, group, batch = shape[:3]
    load, new_jumps, new_words = (
        groups.narrow_loader(itemsize),
        registers(Int32, group),
        registers(Int32, batch),
    )
    bits, ones = 8 * itemsize, (1 << 8 * itemsize) - 1

    @inlined(shape)
    def copy(table: Table, cols: int, count: int, pixels: Any, positions: Any, moves: bool) -> None:
        header, jumps, words = _read_header(table, FIRST_RECORD), new_jumps(), new_words()
        kept, padding, pad = i32(0), i32(0), i32(header.pad.low & ones)
        for member in unrolled(group):
            if positions[member] == _NOWHERE:
                pixels[member], padding = word(table, SOURCE), padding | pad << member * bits
            else:
                jumps[member], kept = header.pixel_jump, kept | i32(ones) << member * bits
        for start in rolled(ceil_div(count, i32(batch))):
            for turn in unrolled(batch):
                repeat, words[turn] = min(start * batch + turn, count - 1), i32(0)
                for member in unrolled(group):
                    words[turn] += load(stepped(pixels[member], repeat, jumps[member])) << member * bits
            for turn in unrolled(batch):
                groups.store_word(cols, words[turn] & kept | padding, start * batch + turn < count)
                cols += i64(header.dealing.jump.value) * itemsize

    return copy


@functools.cache
def build(shape: Shape) -> Any:
    (itemsize, group), locate, copy = shape[:2], _locator(shape), _copier(shape)
    new_pixels, new_positions = registers(types.int64, group), registers(Int32, group)
    (load, store, pad), copy_still = memory.units(itemsize), _word_copier(shape) if group > 1 else copy

    def kernel(table: Table) -> None:
        header = _read_header(table, FIRST_RECORD)
        entry, count = _share(
            header.dealing, i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x), i32(group)
        )
        pixels, positions, moves = new_pixels(), new_positions(), (header.position_jump != 0) & (count > 0)
        locate(table, entry, pixels, positions, moves)
        cols = stepped(word(table, TARGET), entry, i32(itemsize))
        if not dependent_launch.await_earlier_kernels():
            return
        if count < 0:
            for member in unrolled(group):
                if entry + member < header.dealing.entries:
                    unit = load(pixels[member]) if positions[member] != _NOWHERE else pad(table, FIRST_RECORD)
                    store(cols + member * itemsize, unit)
        elif moves:  # a constant, so that each call is compiled for its own case
            copy(table, cols, count, pixels, positions, True)
        else:
            copy_still(table, cols, count, pixels, positions, False)

    return toolchain.jit(kernel, THREADS, blocks=4 if group > 2 else 6)
