"""Copies a box between an array and shared memory. See `staging`."""

from collections.abc import Callable
from typing import Any

from numcol.cuda.columns.staging import MOST_DIMS, RowDim, Rows
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64, stepped
from numcol.cuda.primitives.loops import rolled, unrolled
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT
from numcol.jit.primitives import inlined
from numcol.jit.tables import SOURCE, TARGET, Table, divide, reader, word, words_in

BOX_WORDS = words_in(Rows) + MOST_DIMS * words_in(RowDim)
_LOW_BITS, _HIGH_BITS = CHUNK - 1, -CHUNK


@inlined()
def misalignment(offset: int) -> int:
    return i32(offset & _LOW_BITS)


def _row_finder(at: int) -> Callable[..., tuple[int, int]]:
    read_rows, read_dim = reader(Rows, Int32, at), reader(RowDim, Int32, at + words_in(Rows))

    @inlined(at)
    def find(table: Table, origin: int, row: int) -> tuple[int, int]:
        """A row's offset in the array, and its place in shared memory."""
        rows = read_rows(table)
        place = rows.start + misalignment(origin)
        for index in unrolled(MOST_DIMS):
            if index < rows.dims:
                dim = read_dim(table, index)
                row, own = divide(row, dim.extent)
                origin, place = stepped(origin, own, dim.step), place + own * dim.pitch
        return origin, place

    return find


def box_loader(at: int) -> Callable[[Table, int, int, int], None]:
    """For the records at word `at`. A block must synchronise after `await_box`, before it reads the box."""
    read_rows, find, copy = reader(Rows, Int32, at), _row_finder(at), vectors.copier(CHUNK)
    new_byte, (load, _, _, store_shared) = vectors.unit_registers(1, 1), vectors.accesses(1, 1)

    @inlined(at)
    def load_box(table: Table, origin: int, end: int, thread: int) -> None:
        """What lies outside the source's `end` bytes is left out."""
        rows, byte = read_rows(table), new_byte()
        row, lane = divide(thread, rows.lanes)
        row = row if row < rows.height else rows.rows
        while row < rows.rows:
            offset, place = find(table, origin, row)
            length, offset = rows.length + (place & _LOW_BITS), offset & _HIGH_BITS
            place, address = place & _HIGH_BITS, word(table, SOURCE) + offset
            inside = i32(max(min(end - offset, INDEX_LIMIT), 0))
            done, stop = (
                i32(max(min(-offset, INDEX_LIMIT), 0)) + lane * CHUNK,
                min(length, inside & _HIGH_BITS),
            )
            while done < stop:
                copy(place + done, address + done, True)
                done += rows.lanes.value * CHUNK
            if done < min(length, inside):  # the array ends within this chunk
                for last in rolled(inside - done):
                    load(byte, 0, address + i64(done + last), True)
                    store_shared(byte, 0, place + done + last)
            row += rows.height
        vectors.commit_copies()

    return load_box


await_box = vectors.copy_waiter(0)


def box_storer(at: int, itemsize: int) -> Callable[[Table, int, int], None]:
    read_rows, find = reader(Rows, Int32, at), _row_finder(at)

    def mover(size: int) -> Any:
        new_unit, (_, store, load_shared, _) = vectors.unit_registers(size, 1), vectors.accesses(size, 1)

        @inlined(size)
        def move(address: int, place: int, done: int, stop: int, lanes: int) -> None:
            unit = new_unit()
            while done < stop:
                load_shared(unit, 0, place + done)
                store(unit, 0, address + done, True)
                done += lanes * size

        return move

    move_chunks, move_elements = mover(CHUNK), mover(itemsize)

    @inlined(at, itemsize)
    def store_box(table: Table, origin: int, thread: int) -> None:
        rows = read_rows(table)
        (row, lane), lanes = divide(thread, rows.lanes), rows.lanes.value
        row = row if row < rows.height else rows.rows
        while row < rows.rows:
            offset, place = find(table, origin, row)
            address, head = word(table, TARGET) + offset, min(-place & _LOW_BITS, rows.length)
            tail = head + (rows.length - head & _HIGH_BITS)
            move_elements(address, place, lane * itemsize, head, lanes)
            move_chunks(address, place, head + lane * CHUNK, tail, lanes)
            move_elements(address, place, tail + lane * itemsize, rows.length, lanes)
            row += rows.height

    return store_box
