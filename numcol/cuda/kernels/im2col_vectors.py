"""im2col for channels-last data. A thread owns one 16-byte vector in each of four windows of a row.

Neighbouring threads read and write neighbouring vectors, and the caches serve the overlap of the windows.
The four vectors share nearly all their index math, and their loads are in flight together.
"""

import functools
from typing import Any

from numcol.cuda import toolchain
from numcol.cuda.im2col_vectors import VECTOR_BYTES, Header, Slide
from numcol.cuda.int32 import Int32, i32, i64
from numcol.cuda.toolchain import cuda
from numcol.indexmath import divide, place, source_pixel
from numcol.jit import memory, tables
from numcol.jit.primitives import specialised
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, word

_read_header, _read_slide = tables.reader(Header, Int32), tables.reader(Slide, Int32)
_SLIDES, _SLIDE_WORDS = FIRST_RECORD + tables.words_in(Header), tables.words_in(Slide)
_load, _store, _from_table = memory.units(VECTOR_BYTES)


@functools.cache
def build(rank: int, border: int) -> Any:
    @specialised(border)
    def fetch(table: Table, offset: int, signs: int, position: int) -> memory.Unit:
        """`signs` is negative if another axis has already led into the padding."""
        last = _read_slide(table, _SLIDES)
        pixel = source_pixel(position, last.size, i32(border))
        if signs | pixel < 0:
            return _from_table(table, FIRST_RECORD)
        return _load(word(table, SOURCE) + i64(offset + pixel * last.step) * VECTOR_BYTES)

    def kernel(table: Table) -> None:
        header, last = _read_header(table, FIRST_RECORD), _read_slide(table, _SLIDES)
        thread = i32(cuda.blockIdx.x) * i32(cuda.blockDim.x) + i32(cuda.threadIdx.x)
        if thread >= header.threads:
            return
        windows, vector = divide(thread, header.window)
        windows, first = divide(windows, last.windows)
        entry = (windows * header.row_windows + first) * header.window.value + vector
        taps, channel = divide(vector, header.channels)
        taps, tap = divide(taps, last.taps)
        position = place(first, tap, last.stride, last.dilation) - last.before
        offset, signs = channel * header.channel_step, i32(0)
        for axis in range(1, rank):
            slide = _read_slide(table, _SLIDES + axis * _SLIDE_WORDS)
            taps, tap = divide(taps, slide.taps)
            windows, window = divide(windows, slide.windows)
            pixel = source_pixel(
                place(window, tap, slide.stride, slide.dilation) - slide.before, slide.size, i32(border)
            )
            offset, signs = offset + pixel * slide.step, signs | pixel
        group, image = divide(windows, header.batch)
        offset += image * header.batch_step + group * header.group_step

        apart, left = last.windows.value, header.row_windows - first
        jump, step = apart * last.stride, i64(apart * header.window.value) * VECTOR_BYTES
        a, b = fetch(table, offset, signs, position), fetch(table, offset, signs, position + jump)
        c, d = (
            fetch(table, offset, signs, position + 2 * jump),
            fetch(table, offset, signs, position + 3 * jump),
        )
        cols = word(table, TARGET) + i64(entry) * VECTOR_BYTES
        _store(cols, a)
        if apart < left:
            _store(cols + step, b)
        if 2 * apart < left:
            _store(cols + 2 * step, c)
        if 3 * apart < left:
            _store(cols + 3 * step, d)

    return toolchain.jit(kernel, threads=256, blocks=6)
