"""col2im without a planned program, for windows so long that planning would take longer than running.

A task owns a *strip* of pixels along one axis. The kernel finds the runs that land on it as it goes. Along
the other axes it counts through the taps that read the strip, as an odometer does: each axis has a *wheel* of
four words in scratch memory, with its pixel, and the position, tap and window that it is at.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, steps_within
from numcol.cpu.columns import geometry, lines
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.geometry import Segment
from numcol.cpu.columns.strided import instructions, microkernels
from numcol.cpu.primitives.loops import first_match
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import tables
from numcol.jit.primitives import I64, Value, compiled_only, rename, specialised, typed
from numcol.ops.columns import algorithm
from numcol.ops.columns.algorithm import taps_reading
from numcol.ops.columns.plan import Axis, Plan

_MOST_SEGMENTS = 1024  # every strip looks at each
_LONGEST_RUN, _LONGEST_STRIP = 2048, 32768  # so that accumulators stay in the L1 and the L2 cache
_LEAST_STRIPS, _STRIP_ENTRIES = 8, 1 << 24  # for the threads to share, and for Ctrl-C to be seen
_RUNS_AHEAD = 4  # the prefetch distance
_STATE_WORDS = 4 * 10  # for six spatial axes and four plain ones


class _Record(NamedTuple):
    axis: Axis
    window: algorithm.Axis


class _Job(NamedTuple):
    """In the table come the axes after it, the strips' axis first, and then that axis' segments."""

    length: int  # of a strip
    axes: int
    segments: int
    cols_start: int
    weights_start: int


_read_header, _read_job = tables.reader(instructions.Header), tables.reader(_Job)
_read_segment, _read_record = tables.reader(Segment), tables.reader(_Record)
_RECORD_WORDS = tables.words_in(_Record)
_JOB = tables.words_in(instructions.Header)
_AXES, _SEGMENT_WORDS = _JOB + tables.words_in(_Job), tables.words_in(Segment)
_IDENTITY, _ONE = instructions.IDENTITY[1], instructions.ONE[1]
_wheels_at = compiled_only(
    typed(numba.types.CPointer(numba.int64), numba.int64),
    lambda builder, address: builder.inttoptr(address, I64.as_pointer()),
)


@register_jitable
def _seek(record: _Record, state: Any, at: int, start: int) -> bool:
    """Moves one axis to its pixel's first tap from position `start` on, if there is one."""
    state[at + 1], state[at + 2], state[at + 3], count = taps_reading(state[at], start, record.window)
    return count > 0


@register_jitable
def _advance(record: _Record, state: Any, at: int) -> bool:
    """Moves one axis to its pixel's next tap; after the last, back to the first, and returns False."""
    state[at + 2] += record.window.lattice.period
    state[at + 3] -= record.window.lattice.retreat
    if state[at + 2] < record.axis.kernel and state[at + 3] >= 0:
        return True
    if _seek(record, state, at, state[at + 1] + 1):
        return True
    _seek(record, state, at, -record.axis.before)
    return False


def _callable(*forms: tuple[Any, ...]) -> Callable[..., None]:
    """Wraps microkernels as a function of (table, count, prefetch distance, 3 x (address, step)).

    A form is (steps, microkernel, *constants). The one whose steps match runs on vectors. If none does, the
    last runs one element at a time.
    """

    def emit(builder: Any, table: Value, count: Value, ahead: Value, *operands: Value) -> None:
        addresses, steps = list(operands[::2]), operands[1::2]
        args = microkernels.Args(count, [], addresses, [I64(0), ahead], table, None)
        with first_match(builder) as case:
            for sizes, microkernel, *constants in forms:
                with case(*((step, "==", size) for step, size in zip(steps, sizes, strict=True))):
                    microkernel(builder, args, *constants)
            with case():
                microkernel(builder, args._replace(run=I64(1), loops=[[count, *steps]]), *constants)

    return on_words(emit)


def _adder(reduction: Reduction) -> Callable[..., None]:
    size, source = reduction.accumulator.itemsize, reduction.source.itemsize
    weighted, counted = reduction.weighted, reduction.counted
    reduce = _callable(
        ((size, source, 0), microkernels.reduce, reduction, True),
        *[((size, source, size), microkernels.reduce, reduction, False)] * weighted,
    )
    count = _callable(
        ((size, 0, 0), microkernels.merge, reduction, True),
        *[((size, 0, size), microkernels.merge, reduction, False)] * weighted,
    )

    @specialised(reduction)
    def add(table: int, axis: Axis, part: Segment, totals: int, counts: int, cols: int, weights: int) -> None:
        """Reduces the taps that land on a segment. `totals` and `counts` are pixel 0's addresses."""
        low, step = part.position + axis.before, part.slope * axis.stride * size
        high, last = low + part.length, (axis.windows - 1) * axis.stride
        begin, end = steps_within(0, axis.dilation, low - last, high, axis.kernel)
        for tap in range(begin, end):
            start = tap * axis.dilation
            if axis.stride == 1:  # which spares two divisions
                first, stop = steps_within(start, 1, low, high, axis.windows)
            else:
                first, stop = steps_within(start, axis.stride, low, high, axis.windows)
            if first == stop:
                continue
            at = (part.pixel + part.slope * (start + first * axis.stride - low)) * size
            entry = cols + tap * axis.tap_step + first * axis.window_step
            weight, along = table + _ONE, 0
            if weighted:
                along = axis.window_weight_step
                weight = weights + tap * axis.tap_weight_step + first * along
            ahead = _RUNS_AHEAD * axis.tap_step
            reduce(table, stop - first, ahead, totals + at, step, entry, axis.window_step, weight, along)
            if counted:
                count(table, stop - first, 0, counts + at, step, 0, 0, weight, along)

    return add


@functools.cache
def _kernel(reduction: Reduction) -> Compiled:
    size, add = reduction.accumulator.itemsize, _adder(reduction)
    fill = _callable(((size, 0, 0), microkernels.fill, size))
    finish = _callable(((reduction.result.itemsize, size, size), microkernels.epilogue, reduction))

    def kernel(
        table: int, cols: int, image: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        strips, job = _read_header(table, 0).tiles, _read_job(table, _JOB)
        line, segments = _read_record(table, _AXES).axis, _AXES + job.axes * _RECORD_WORDS
        state, totals = _wheels_at(scratch), scratch + 8 * _STATE_WORDS
        counts, in_a_row = totals + job.length * size, ceil_div(line.size, job.length)
        for strip in range(strips * thread // threads, strips * (thread + 1) // threads):
            row, low = strip // in_a_row, strip % in_a_row * job.length
            high, pixels, more = min(low + job.length, line.size), image + low * line.pixel_step, True
            for index in range(1, job.axes):
                record = _read_record(table, _AXES + index * _RECORD_WORDS)
                row, state[4 * index] = row // record.axis.size, row % record.axis.size
                pixels += state[4 * index] * record.axis.pixel_step
                more &= _seek(record, state, 4 * index, -record.axis.before)
            fill(table, 2 * job.length, 0, totals, size, table + _IDENTITY, 0, 0, 0)
            while more:
                entry, weight, more = cols + job.cols_start, weights + job.weights_start, False
                for index in range(1, job.axes):
                    record = _read_record(table, _AXES + index * _RECORD_WORDS)
                    axis, tap, window = record.axis, state[4 * index + 2], state[4 * index + 3]
                    entry += tap * axis.tap_step + window * axis.window_step
                    weight += tap * axis.tap_weight_step + window * axis.window_weight_step
                    more = more or _advance(record, state, 4 * index)
                for index in range(job.segments):
                    part = geometry.clip(_read_segment(table, segments + index * _SEGMENT_WORDS), low, high)
                    if part.length:
                        add(table, line, part, totals - low * size, counts - low * size, entry, weight)
            finish(table, high - low, 0, pixels, line.pixel_step, totals, size, counts, size)

    return compile_function(rename(kernel, reduction), light=True)


def in_strips(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    axes = lines.line_first(plan.axes)
    line = axes[0]
    segments = geometry.segments(
        -line.before, line.reach - line.before, line.size, line.border, _MOST_SEGMENTS
    )
    share = ceil_div(plan.pixels, max(_LEAST_STRIPS, plan.entries // _STRIP_ENTRIES))
    length = min(line.size, share, _LONGEST_RUN * line.stride, _LONGEST_STRIP)
    strips = plan.pixels // line.size * ceil_div(line.size, length)
    header = instructions.Header(strips, 0, *instructions.header_constants(fill, reduction))
    job = _Job(length, len(axes), len(segments), plan.cols_start, plan.weights_start)
    records = [_Record(axis, algorithm.window_axis(axis)) for axis in axes]
    table = np.fromiter(tables.flatten([header, job, records, segments]), np.int64)
    scratch = 8 * _STATE_WORDS + 2 * length * reduction.accumulator.itemsize
    work = (plan.entries + plan.pixels) * lines.ENTRY_COST
    return Choice(threads.launcher(_kernel(reduction), table, scratch, strips, work), math.inf)
