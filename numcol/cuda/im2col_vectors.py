"""Plans `kernels.im2col_vectors`, for columns whose entries travel in aligned groups of 16 bytes."""

import math
from typing import NamedTuple

from numcol.cuda.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.indexmath import Divisor, ceil_div, divisor
from numcol.jit import tables
from numcol.plan import Plan, is_aligned, plain_axis, widen_channels, widen_rows
from numcol.tiling import Unsuitable

VECTOR_BYTES = 16
WINDOWS_PER_THREAD = 4  # loads in flight, and the share of one thread's index math


class Header(NamedTuple):
    """Steps count vectors."""

    pad: tables.Element
    threads: int
    channels: Divisor
    window: Divisor  # vectors in one
    row_windows: int  # along the last axis, whose `Slide` counts a thread's first windows alone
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


def variant(plan: Plan) -> Variant:
    rank = len(plan.spatial)
    words = tables.FIRST_RECORD + tables.words_in(Header) + rank * tables.words_in(Slide)
    return Variant("im2col_vectors", (rank, plan.border), words)


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    """The columns must be contiguous and run (group, batch, windows, taps, channels)."""
    factor = VECTOR_BYTES // plan.pixel_bytes
    wide = widen_channels(plan, factor) or widen_rows(plan, factor) or (plan if factor == 1 else None)
    if wide is None or not wide.spatial or not is_aligned(wide, alignment):
        raise Unsuitable
    plain, single = sorted(wide.plain, key=lambda axis: axis.window_step), plain_axis(1, 0, 0)
    channels = plain.pop(0) if plain and plain[0].window_step == VECTOR_BYTES else single
    batch, group, *_ = [*plain, single, single]
    inward = wide.spatial[::-1]
    digits = [(channels.size, channels.window_step), *((axis.kernel, abs(axis.tap_step)) for axis in inward)]
    digits += [(axis.windows, axis.window_step) for axis in (*inward, batch, group)]
    contiguous = all(
        count == 1 or step == VECTOR_BYTES * math.prod(inner for inner, _ in digits[:index])
        for index, (count, step) in enumerate(digits)
    )
    extent = sum(axis.size * abs(axis.pixel_step) for axis in wide.axes) // VECTOR_BYTES
    longest = max(
        axis.reach + axis.size + WINDOWS_PER_THREAD * axis.stride + axis.dilation for axis in inward
    )
    if len(plain) > 2 or not contiguous or wide.cols_low or max(extent, longest, wide.entries) > INDEX_LIMIT:
        raise Unsuitable

    slides: list[Slide] = []
    for axis in inward:
        dilation, before = axis.as_stored()
        windows = axis.windows if slides else ceil_div(axis.windows, WINDOWS_PER_THREAD)
        course = axis.stride, dilation, before, axis.size, axis.pixel_step // VECTOR_BYTES
        slides.append(Slide(divisor(axis.kernel), divisor(windows), *course))
    row_windows = inward[0].windows
    threads = wide.entries // row_windows * slides[0].windows.value
    header = Header(
        tables.element_words(pad * (VECTOR_BYTES // len(pad))),
        threads,
        divisor(channels.size),
        divisor(channels.size * math.prod(axis.kernel for axis in inward)),
        row_windows,
        divisor(batch.size),
        *(axis.pixel_step // VECTOR_BYTES for axis in (channels, batch, group)),
    )
    block = limits.threads // 2
    return Launch(variant(plan), ceil_div(threads, block), block, 0, [header, slides])
