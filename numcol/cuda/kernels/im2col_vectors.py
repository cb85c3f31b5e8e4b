"""im2col for channels-last data. A thread owns 16-byte vectors of the columns, and reads each from the image.

Neighbouring threads read and write neighbouring vectors, and the caches serve the overlap of the windows.
"""

import functools
from typing import Any

from numcol import memory, tables
from numcol.cuda import toolchain
from numcol.cuda.im2col_vectors import VECTOR_BYTES, VECTORS_PER_THREAD, Header, Slide
from numcol.cuda.int32 import Int32, i32, i64
from numcol.cuda.toolchain import cuda
from numcol.indexmath import divide, place, source_pixel
from numcol.primitives import specialised
from numcol.tables import FIRST_RECORD, SOURCE, TARGET, Table, word

_read_header, _read_slide = tables.reader(Header, Int32), tables.reader(Slide, Int32)
_SLIDES, _SLIDE_WORDS = FIRST_RECORD + tables.words_in(Header), tables.words_in(Slide)
_load, _store, _from_table = memory.units(VECTOR_BYTES)


@functools.cache
def build(rank: int) -> Any:
    @specialised(rank)
    def fetch(table: Table, vector: int) -> memory.Unit:
        header = _read_header(table, FIRST_RECORD)
        taps, channel = divide(min(vector, header.vectors - 1), header.channels)
        windows = taps
        for axis in range(rank):
            windows, _ = divide(windows, _read_slide(table, _SLIDES + axis * _SLIDE_WORDS).taps)
        offset, signs = channel * header.channel_step, i32(0)
        for axis in range(rank):
            slide = _read_slide(table, _SLIDES + axis * _SLIDE_WORDS)
            taps, tap = divide(taps, slide.taps)
            windows, window = divide(windows, slide.windows)
            position = place(window, tap, slide.stride, slide.dilation) - slide.before
            pixel = source_pixel(position, slide.size, header.border)
            offset, signs = offset + pixel * slide.step, signs | pixel
        group, image = divide(windows, header.batch)
        offset += image * header.batch_step + group * header.group_step
        if signs < 0:
            return _from_table(table, FIRST_RECORD)
        return _load(word(table, SOURCE) + i64(offset) * VECTOR_BYTES)

    @specialised(rank)
    def put(table: Table, vector: int, value: memory.Unit) -> None:
        if vector < _read_header(table, FIRST_RECORD).vectors:
            _store(word(table, TARGET) + i64(vector) * VECTOR_BYTES, value)

    def kernel(table: Table) -> None:
        threads = i32(cuda.blockDim.x)
        first = i32(cuda.blockIdx.x) * threads * VECTORS_PER_THREAD + i32(cuda.threadIdx.x)
        while first < _read_header(table, FIRST_RECORD).vectors:
            a, b = fetch(table, first), fetch(table, first + threads)
            c, d = fetch(table, first + 2 * threads), fetch(table, first + 3 * threads)
            put(table, first, a)
            put(table, first + threads, b)
            put(table, first + 2 * threads, c)
            put(table, first + 3 * threads, d)
            first += i32(cuda.gridDim.x) * threads * VECTORS_PER_THREAD

    return toolchain.jit(kernel, threads=256, blocks=6)
