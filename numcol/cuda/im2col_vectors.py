"""Plans `kernels.im2col_vectors`, for columns whose entries travel in aligned groups of 16 bytes."""

import math
from typing import NamedTuple

from numcol import tables
from numcol.cuda.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.indexmath import Divisor, ceil_div, divisor
from numcol.plan import Plan, is_aligned, plain_axis, widen
from numcol.tiling import Unsuitable

VECTOR_BYTES = 16
VECTORS_PER_THREAD = 4  # loads in flight; fewer leave the memory idle


class Header(NamedTuple):
    """Steps count vectors."""

    pad: tables.Element
    vectors: int
    border: int
    channels: Divisor
    batch: Divisor
    channel_step: int
    batch_step: int
    group_step: int


class Slide(NamedTuple):
    taps: Divisor
    windows: Divisor
    stride: int
    dilation: int
    before: int
    size: int
    step: int


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    """The columns must be contiguous and run (group, batch, windows, taps, channels)."""
    wide = widen(plan, VECTOR_BYTES // plan.pixel_bytes)
    if wide is None or not is_aligned(wide, alignment):
        raise Unsuitable
    plain = sorted(wide.plain, key=lambda axis: axis.window_step)
    single = plain_axis(1, 0, 0)
    channels = plain.pop(0) if plain and plain[0].window_step == VECTOR_BYTES else single
    batch, group, *others = [*plain, single, single]
    inward = wide.spatial[::-1]
    digits = [(channels.size, channels.window_step), *((axis.kernel, abs(axis.tap_step)) for axis in inward)]
    digits += [(axis.windows, axis.window_step) for axis in (*inward, batch, group)]
    contiguous = all(
        count == 1 or step == VECTOR_BYTES * math.prod(inner for inner, _ in digits[:index])
        for index, (count, step) in enumerate(digits)
    )
    backwards = sum((axis.kernel - 1) * -axis.tap_step for axis in inward if axis.tap_step < 0)
    extent = sum(axis.size * abs(axis.pixel_step) for axis in wide.axes) // VECTOR_BYTES
    largest = max(
        extent, wide.entries, *(axis.reach + axis.stride + axis.dilation + axis.size for axis in wide.axes)
    )
    if (
        len(plain) > 2
        or not inward
        or not contiguous
        or backwards != wide.cols_start
        or largest > INDEX_LIMIT
    ):
        raise Unsuitable

    steps = (axis.pixel_step // VECTOR_BYTES for axis in (channels, batch, group))
    element = tables.element_words(pad * (VECTOR_BYTES // len(pad)))
    header = Header(element, wide.entries, wide.border, divisor(channels.size), divisor(batch.size), *steps)
    slides = []
    for axis in inward:
        dilation, before = axis.as_stored()
        course = axis.stride, dilation, before, axis.size, axis.pixel_step // VECTOR_BYTES
        slides.append(Slide(divisor(axis.kernel), divisor(axis.windows), *course))
    words = tables.FIRST_RECORD + tables.words_in(Header) + len(slides) * tables.words_in(Slide)
    threads = limits.threads // 2
    tiles = ceil_div(wide.entries, threads * VECTORS_PER_THREAD)
    return Launch(
        Variant("im2col_vectors", (len(slides),), words), tiles, threads, 0, [header, slides], waves=1024
    )
