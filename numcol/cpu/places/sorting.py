"""A counting sort of the pieces of windows. Threads count *chunks* of them, and then write each chunk's
records where the counts say. It is stable, so its result is that of the merge sort, for any chunks.
"""

import functools
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.cpu.places import boxes
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import tables
from numcol.jit.primitives import is_within
from numcol.jit.tables import word
from numcol.ops.places.plan import WORD, Grid, Places, SortPlan
from numcol.ops.places.positions import first_pixel, first_position, load_coordinate, nearby
from numcol.ops.program import IMAGE, RESULT, Addresses, Program

_BLOCK = 256  # pieces that are located at a time, one axis after another
_LEAST_CHUNK = 4096  # pieces, which pay for waking a thread
_PIECE_BYTES = 128  # sorting one takes as long as a copy of so many
_COUNT, _SCAN, _WRITE = range(3)


class _Job(NamedTuple):
    """After it come the grids."""

    first_phase: int
    last_phase: int
    places: Places
    rank: int
    pieces: int
    cells: int
    chunks: int
    record_words: int
    records: int  # the offsets of these, and of each chunk's counts
    counts: int


_read_job, _read_grid = tables.reader(_Job), tables.reader(Grid, first=tables.words_in(_Job))
_word, _ = boxes.variables("value")


@register_jitable
def _locate(table: int, at: int, first: int, stop: int, scratch: int) -> int:
    """Takes pieces from `first` on, all of one list of places, and returns how many. Scratch memory gets a
    row with their cells, negative outside the image, and then one for each word of their records."""
    job = _read_job(table, 0)
    places = job.places
    window = first % job.places.length
    image = first // job.places.length % job.places.images
    count, part = min(stop - first, places.length - window, _BLOCK), first // places.length // places.images
    place = at + image * places.list_step + window * places.place_step
    entry = image * places.image_cols_step
    weight = 0
    for number in range(count):
        _word(scratch, number).value = image
    for index in range(job.rank):
        whole, piece, pieces, shift, cells = _read_grid(table, index)
        part, tap = part // pieces, part % pieces
        entry, weight = entry + tap * whole.tap_step, weight + tap * whole.weight_step
        for number in range(count):
            own, cell = place + number * places.place_step, _word(scratch, number)
            position = load_coordinate(own, places, whole)
            if is_within(position, max(whole.size - whole.span + 1, 0)):
                pixel = position = position + tap * whole.dilation
            else:
                position = nearby(first_position(own, places, whole) + tap * whole.dilation, piece)
                pixel = first_pixel(position, piece)
            cell.value = cell.value * cells + (pixel >> shift) if pixel >= 0 else -1
            _word(scratch, (2 + index) * _BLOCK + number).value = position
    for number in range(count):
        _word(scratch, _BLOCK + number).value = entry + (window + number) * places.window_step
        _word(scratch, (2 + job.rank) * _BLOCK + number).value = weight
    return count


@register_jitable
def _scan(starts: int, counts: int, cells: int, chunks: int) -> None:
    """Each count becomes the number of the first such record."""
    total = 0
    for cell in range(cells):
        _word(starts, cell).value = total
        for chunk in range(chunks):
            own = _word(counts, chunk * cells + cell)
            own.value, total = total, total + own.value
    _word(starts, cells).value = total


def _sort(table: int, addresses: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
    job, starts = _read_job(table, 0), word(addresses, RESULT)
    for phase in range(job.first_phase, job.last_phase + 1):
        if phase == _SCAN:
            _scan(starts, starts + job.counts, job.cells, job.chunks)
            continue
        for chunk in range(thread, job.chunks, threads):
            counts = starts + job.counts + chunk * job.cells * WORD
            for cell in range(job.cells if phase == _COUNT else 0):
                _word(counts, cell).value = 0
            first, stop = job.pieces * chunk // job.chunks, job.pieces * (chunk + 1) // job.chunks
            while first < stop:
                count = _locate(table, word(addresses, IMAGE), first, stop, scratch)
                for number in range(count):
                    if word(scratch, number) >= 0:
                        own = _word(counts, word(scratch, number))
                        record = starts + job.records + own.value * job.record_words * WORD
                        own.value += 1
                        for index in range(job.record_words if phase == _WRITE else 0):
                            _word(record, index).value = word(scratch, (1 + index) * _BLOCK + number)
                first += count


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_sort)


def counting(plan: SortPlan) -> Program:
    pieces, cells, rank, (_, records, spare) = plan.pieces, plan.cells, len(plan.grids), plan.arrays(RESULT)
    chunks = max(1, min(threads.available(), pieces // _LEAST_CHUNK, plan.spare_words // cells))
    job = plan.loops.places, rank, pieces, cells, chunks, plan.record_words, records.start, spare.start

    def phases(first: int, last: int, tasks: int) -> Program:
        table = _Job(first, last, *job), plan.grids
        return boxes.program(_kernel(), table, (rank + 3) * _BLOCK * WORD, tasks, pieces * _PIECE_BYTES)

    if chunks == 1:
        return phases(_COUNT, _WRITE, 1)
    steps = phases(_COUNT, _COUNT, chunks), phases(_SCAN, _SCAN, 1), phases(_WRITE, _WRITE, chunks)

    def run(addresses: Addresses, stream: int) -> None:
        for step in steps:
            step.run(addresses, stream)

    return Program(run)
