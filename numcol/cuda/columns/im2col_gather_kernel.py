"""im2col straight from the image. A thread owns a *packet* of neighbouring entries, and iterates.

A warp writes whole sectors, and the L1 cache serves the overlap of the windows. The index math is done once,
so an iteration costs little more than its loads and its store. No window is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import register_jitable

from numcol.core.indexmath import CONSTANT, ceil_div, source_pixel
from numcol.cuda.columns.im2col_gather import MIXED, Field, Header, Shape, Term, ThreadMap
from numcol.cuda.columns.thread_map import THREADS
from numcol.cuda.primitives import dependent_launch, packets, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64, stepped
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.runtime.launch import INDEX_LIMIT
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import memory
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, divide, reader, word, words_in

_FIELDS = FIRST_RECORD + words_in(Header)
_read_header, _read_field = reader(Header, Int32, FIRST_RECORD), reader(Field, Int32, _FIELDS)
_NOWHERE = -INDEX_LIMIT  # a position that no iteration brings back into the image
_FAR_OUT = _NOWHERE // 2  # nor past this


@register_jitable
def _share(mapping: ThreadMap, thread: int, packet: int) -> tuple[int, int]:
    """A thread's first entry, and its number of iterations: 0 if it idles, and -1 in a tail."""
    high_bits = -1 - mapping.low_bits
    if thread >= mapping.iterating:
        run, own = divide(thread - mapping.iterating, mapping.tail)
        end = min(run + 1, mapping.runs) * mapping.run
        count = i32(-1 if run < mapping.runs and end & mapping.low_bits != 0 else 0)
        return (end & high_bits) + own * packet, count
    rest, own = divide(thread, mapping.width)
    rest, near = divide(rest, mapping.near_rows)
    far, piece = divide(rest, mapping.pieces)
    start = (far * mapping.near_rows.value + near) * mapping.pitch
    stop, own = start + mapping.pitch, (piece * mapping.width.value + own) * packet
    entry = (start + mapping.low_bits & high_bits) + own
    left = (min(stop + mapping.slack, mapping.entries) & high_bits) - entry
    if own >= mapping.delta.value or entry >= stop + mapping.low_bits & high_bits or left <= 0:
        return entry, i32(0)
    return entry, divide(left - 1, mapping.delta)[0] + 1


def term_adder(at: int, most: int, packet: int) -> Callable[..., None]:
    """For up to `most` of the `Term`s at word `at`. Its function adds them to the `Sums` of a packet."""
    read_term = reader(Term, Int32, at)

    @inlined(at, most, packet)
    def add_terms(table: Table, count: int, entry: int, offsets: Any, firsts: Any, others: Any) -> None:
        for index in unrolled(most):
            if index < count:
                term = read_term(table, index)
                for member in unrolled(packet):
                    quotient = divide(entry + member, term.place)[0] if index > 0 else entry + member
                    offsets[member] += quotient * term.adds.offset
                    firsts[member] += quotient * term.adds.first
                    others[member] += quotient * term.adds.others

    return add_terms


def _locator(shape: Shape) -> Callable[..., None]:
    packet, rank, border = shape.packet, shape.rank, shape.border
    new_numbers = registers(Int32, packet)
    add_terms = term_adder(_FIELDS + rank * words_in(Field), shape.most_terms, packet)

    @inlined(shape)
    def locate(table: Table, entry: int, pixels: Any, positions: Any, moves: bool) -> None:
        """Finds each entry's address, which leaves out the first `Field` if the thread `moves` along that. An
        entry that is padding in every iteration gets the position `_NOWHERE`."""
        header, offsets, others = _read_header(table), new_numbers(), new_numbers()
        for member in unrolled(packet):
            offsets[member], positions[member], others[member] = header.origin
        add_terms(table, header.terms, entry, offsets, positions, others)
        for member in unrolled(packet):
            offset, inside = offsets[member], True
            for slot in unrolled(rank):
                field = _read_field(table, slot)
                position = others[member] >> field.shift & field.mask if slot > 0 else positions[member]
                position -= field.before
                if slot == 0:
                    positions[member] = position
                if slot == 0 and moves:
                    offset -= position * field.step
                elif border == CONSTANT:
                    inside &= is_within(position, field.size)
                elif border == MIXED:
                    pixel = source_pixel(position, field.size, field.border)
                    offset, inside = offset + (pixel - position) * field.step, inside & (pixel >= 0)
                else:
                    offset += (source_pixel(position, field.size, i32(border)) - position) * field.step
            pixels[member] = word(table, SOURCE) + offset
            positions[member] = positions[member] if inside else i32(_NOWHERE)

    return locate


def _copier(shape: Shape) -> Callable[..., None]:
    itemsize, packet, batch, _, border = shape
    load, store = vectors.accesses(itemsize, 1, keeps=True).load, vectors.accesses(itemsize, packet).store
    new_units, pad = vectors.unit_registers(itemsize, packet * batch), memory.units(itemsize).from_table

    @inlined(shape)
    def copy(table: Table, cols: int, left: int, pixels: Any, positions: Any, moves: bool) -> None:
        header, first, units = _read_header(table), _read_field(table), new_units()
        while left > 0:
            for turn in unrolled(batch):
                for member in unrolled(packet):
                    position = positions[member]
                    if not moves:
                        address, wanted = pixels[member], turn < (left if position != _NOWHERE else i32(0))
                        pixels[member] += header.pixel_delta
                    else:
                        positions[member] += header.position_delta
                        if border == MIXED:
                            if position > _FAR_OUT:
                                position = source_pixel(position, first.size, first.border)
                        elif border != CONSTANT:
                            position = source_pixel(position, first.size, i32(border))
                        address = stepped(pixels[member], position, first.step)
                        wanted = is_within(position, first.size)
                    units[turn * packet + member] = pad(table, FIRST_RECORD)
                    load(units, turn * packet + member, address, wanted)
            for turn in unrolled(batch):
                store(units, turn * packet, cols, turn < left)
                cols += i64(header.mapping.delta.value) * itemsize
            left -= batch

    return copy


def _word_copier(shape: Shape) -> Callable[..., None]:
    """For entries of 1 or 2 bytes, off the padded axes. Their loads are so many that a predicate would show:
    padding loads the image's first pixel instead, and is masked out."""
    itemsize, packet, batch = shape[:3]
    load, new_deltas = packets.narrow_loader(itemsize), registers(Int32, packet)
    new_words = registers(Int32, batch)
    bits, ones = 8 * itemsize, (1 << 8 * itemsize) - 1

    @inlined(shape)
    def copy(table: Table, cols: int, count: int, pixels: Any, positions: Any, moves: bool) -> None:
        header, deltas, words = _read_header(table), new_deltas(), new_words()
        kept, padding, pad = i32(0), i32(0), i32(header.pad.low & ones)
        for member in unrolled(packet):
            if positions[member] == _NOWHERE:
                pixels[member], padding = word(table, SOURCE), padding | pad << member * bits
            else:
                deltas[member], kept = header.pixel_delta, kept | i32(ones) << member * bits
        for start in rolled(ceil_div(count, i32(batch))):
            for turn in unrolled(batch):
                iteration, words[turn] = min(start * batch + turn, count - 1), i32(0)
                for member in unrolled(packet):
                    words[turn] += load(stepped(pixels[member], iteration, deltas[member])) << member * bits
            for turn in unrolled(batch):
                packets.store_word(cols, words[turn] & kept | padding, start * batch + turn < count)
                cols += i64(header.mapping.delta.value) * itemsize

    return copy


@functools.cache
def build(shape: Shape) -> Any:
    (itemsize, packet), locate, copy = shape[:2], _locator(shape), _copier(shape)
    new_pixels, new_positions = registers(types.int64, packet), registers(Int32, packet)
    (load, store, pad), copy_still = memory.units(itemsize), _word_copier(shape) if packet > 1 else copy

    def kernel(table: Table) -> None:
        header = _read_header(table)
        entry, count = _share(
            header.mapping, i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x), i32(packet)
        )
        pixels, positions, moves = new_pixels(), new_positions(), (header.position_delta != 0) & (count > 0)
        locate(table, entry, pixels, positions, moves)
        cols = stepped(word(table, TARGET), entry, i32(itemsize))
        if not dependent_launch.await_earlier_kernels():
            return
        if count < 0:
            for member in unrolled(packet):
                if entry + member < header.mapping.entries:
                    unit = load(pixels[member]) if positions[member] != _NOWHERE else pad(table, FIRST_RECORD)
                    store(cols + member * itemsize, unit)
        elif moves:  # a constant, so that each call is compiled for its own case
            copy(table, cols, count, pixels, positions, True)
        else:
            copy_still(table, cols, count, pixels, positions, False)

    return jit(kernel, THREADS, blocks=4 if packet > 2 else 6)
