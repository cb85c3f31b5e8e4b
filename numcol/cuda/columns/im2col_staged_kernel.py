"""im2col from shared memory to shared memory. A block owns a tile of the columns.

It copies the tile's pixels in as they are, gathers the entries as `im2col_gather_kernel` would, and copies
those out. So whatever the sizes, both arrays move in long rows of aligned chunks. No window is compiled in.
"""

import functools
from collections.abc import Callable
from typing import Any

from numcol.cuda.columns.im2col_gather import Field
from numcol.cuda.columns.im2col_gather_kernel import term_adder
from numcol.cuda.columns.im2col_staged import MOST_SPLITS, Header, OuterDim, Shape, Split
from numcol.cuda.columns.im2col_staged_shape import BATCH
from numcol.cuda.columns.staging import ABSENT, MOST_THREADS
from numcol.cuda.columns.staging_device import (
    BOX_WORDS,
    await_box,
    box_loader,
    box_storer,
    misalignment,
)
from numcol.cuda.primitives import dependent_launch, vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.primitives.shared import or_spare
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import memory
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import FIRST_RECORD, Table, divide, reader, words_in

_PIXELS = FIRST_RECORD + words_in(Header)
_ENTRIES, _FIELDS = _PIXELS + BOX_WORDS, _PIXELS + 2 * BOX_WORDS
_read_header, _read_field = reader(Header, Int32, FIRST_RECORD), reader(Field, Int32, _FIELDS)
_load_pixels = box_loader(_PIXELS)


def _locators(shape: Shape) -> tuple[Callable[..., Any], Callable[..., Any]]:
    (itemsize, rank), packet, most_dims = shape, shape.packet, shape.most_dims
    splits_at = _FIELDS + rank * words_in(Field)
    outer_at = splits_at + MOST_SPLITS * words_in(Split)
    read_split, read_outer = reader(Split, Int32, splits_at), reader(OuterDim, Int32, outer_at)
    add_terms = term_adder(outer_at + most_dims * words_in(OuterDim), most_dims, packet)
    new_numbers, unit, low_bits = registers(Int32, packet), packet * itemsize, packet * itemsize - 1

    @inlined(shape)
    def locate_tile(table: Table, tile: int) -> tuple[int, int, tuple[int, int, int]]:
        """The offsets of its boxes in the image and in the columns, and the `Sums` of its first entry."""
        header = _read_header(table)
        image, cols, (offset, first, others) = header.image_start, i64(0), header.origin
        for index in unrolled(MOST_SPLITS):
            if index < header.splits:
                split = read_split(table, index)
                tile, own = divide(tile, split.tiles)
                start = min(own * split.extent, split.last)
                image, cols = image + start * split.image_step, cols + start * split.cols_step
                offset += start * split.adds.offset
                first, others = first + start * split.adds.first, others + start * split.adds.others
        return image, cols, (offset + misalignment(image), first, others)

    @inlined(shape)
    def locate_item(
        table: Table, item: int, target: int, sums: tuple[int, int, int], sources: Any, positions: Any
    ) -> tuple[int, int]:
        """Finds the place of each entry's pixel, and its position along the first `Field`. Returns the
        packet's place, and the end of its run. A run's first packet may begin before it."""
        header, (offset, first, others), fields = _read_header(table), sums, new_numbers()
        rest, near = divide(item, header.near)
        far, own = divide(rest, header.packets)
        run, stop = far * header.near.value + near, target + header.span
        for index in unrolled(most_dims):
            if index < header.outer_dims:
                dim = read_outer(table, index)
                run, at = divide(run, dim.extent)
                target, stop = target + at * dim.pitch, stop + at * dim.end_pitch
                offset += at * dim.adds.offset
                first, others = first + at * dim.adds.first, others + at * dim.adds.others
        start = own * unit - (target & low_bits)
        entry = (start + header.lead) // itemsize
        for member in unrolled(packet):
            sources[member], positions[member], fields[member] = offset, first, others
        add_terms(table, header.terms, entry, sources, positions, fields)
        for member in unrolled(packet):
            field = _read_field(table)
            positions[member] -= field.before
            inside = (header.position_delta != 0) | is_within(positions[member], field.size)
            for slot in unrolled(rank - 1):
                field = _read_field(table, slot + 1)
                inside &= is_within((fields[member] >> field.shift & field.mask) - field.before, field.size)
            sources[member] += i32(0) if inside else i32(ABSENT)
        return target + start, stop

    return locate_tile, locate_item


def _gatherer(shape: Shape) -> Callable[..., None]:
    itemsize, packet = shape.itemsize, shape.packet
    load, store = vectors.accesses(itemsize, 1).load_shared, vectors.accesses(itemsize, packet).store_shared
    new_units, last_turn = vectors.unit_registers(itemsize, packet * BATCH), BATCH - 1

    @inlined(shape)
    def load_batch(table: Table, units: Any, sources: Any, positions: Any, done: int, checks: bool) -> None:
        header, size = _read_header(table), _read_field(table).size
        for turn in unrolled(BATCH):
            moved, passed = (done + turn) * header.pixel_delta, (done + turn) * header.position_delta
            for member in unrolled(packet):
                source = or_spare(sources[member] + moved, header.spare)
                if checks and not is_within(positions[member] + passed, size):
                    source = header.spare
                load(units, turn * packet + member, source)

    @inlined(shape)
    def gather(table: Table, target: int, stop: int, sources: Any, positions: Any) -> None:
        header, units, done = _read_header(table), new_units(), i32(0)
        # A batch needs no checks while its least position is within `room`.
        least = most = positions[0]
        for member in unrolled(packet):
            least, most = min(least, positions[member]), max(most, positions[member])
        reach = header.position_delta * last_turn
        least, most = least + min(reach, 0), most + max(reach, 0)
        room = max(_read_field(table).size - most + least, 0)
        while target < stop:
            if (header.position_delta == 0) | is_within(least + done * header.position_delta, room):
                load_batch(table, units, sources, positions, done, False)
            else:
                load_batch(table, units, sources, positions, done, True)
            for turn in unrolled(BATCH):
                if target < stop:
                    store(units, turn * packet, target)
                target += header.delta
            done += BATCH

    return gather


@functools.cache
def build(shape: Shape) -> Any:
    (locate_tile, locate_item), gather = _locators(shape), _gatherer(shape)
    new_numbers, store_entries = registers(Int32, shape.packet), box_storer(_ENTRIES, shape.itemsize)
    new_unit, pad = vectors.unit_registers(shape.itemsize, 1), memory.units(shape.itemsize).from_table
    store_shared = vectors.accesses(shape.itemsize, 1).store_shared

    def kernel(table: Table) -> None:
        header, thread = _read_header(table), i32(cuda.threadIdx.x)
        image, cols, sums = locate_tile(table, i32(cuda.blockIdx.x))
        if thread == 0:
            unit = new_unit()
            unit[0] = pad(table, FIRST_RECORD)
            store_shared(unit, 0, header.spare)
        if not dependent_launch.await_earlier_kernels():
            return
        _load_pixels(table, image, header.image_bytes, thread)
        sources, positions, runs = new_numbers(), new_numbers(), header.runs_start + misalignment(cols)
        for turn in rolled(header.rounds):
            item = turn * i32(cuda.blockDim.x) + thread
            target, stop = locate_item(table, min(item, header.items - 1), runs, sums, sources, positions)
            stop = stop if item < header.items else target
            if turn == 0:  # the pixels have travelled meanwhile
                await_box()
                cuda.syncthreads()
            gather(table, target, stop, sources, positions)
        cuda.syncthreads()
        store_entries(table, cols, thread)

    return jit(kernel, MOST_THREADS, blocks=5)
