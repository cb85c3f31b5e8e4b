"""im2col at chosen places. A task copies the same *part* of each of a block of windows.

Windows inside the image all have one box, which is worked out once. Where the columns keep each tap's windows
together, a block is staged in scratch memory and then transposed.
"""

import functools
import math
from typing import Any, NamedTuple

from numba.extending import register_jitable

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import CONSTANT, ceil_div, round_up
from numcol.cpu.columns.strided import microkernels, transpose
from numcol.cpu.columns.strided.microkernels import Args
from numcol.cpu.places import boxes
from numcol.cpu.places.boxes import BOX_BYTES, CURSORS_BYTES, Form, cursor, origin
from numcol.cpu.primitives.loops import first_match
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, call_address, compile_function
from numcol.jit import tables
from numcol.jit.host import LINE
from numcol.jit.primitives import I64, is_within
from numcol.jit.tables import word
from numcol.ops.places.plan import Axis, Im2colAtPlan, Places
from numcol.ops.places.positions import first_position, load_coordinate
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Program

_BLOCK = 128  # windows, at most
_STAGED_BYTES = 128 << 10  # of a block, which must stay in the L2 cache
_STAGED_RUN = 256  # bytes that a block should give each row of the columns
_TINY_LOOP = 4  # so few elements cost less than starting their loop


class _Job(NamedTuple):
    """Before it comes the pad value, and after it the axes, innermost first."""

    places: Places
    axes: int
    parts: int  # of a window
    block: int
    cols_start: int
    staged_step: int  # between windows in scratch memory, or 0 if they go straight to the columns
    ahead: int  # windows between a prefetch and its use
    microkernel: int
    walker: int


class _Cut(NamedTuple):
    axis: Axis  # with the steps of the staged block, if there is one
    taps: int  # of a part
    cols_step: int


_JOB = tables.words_in(tables.Element)
_read_job = tables.reader(_Job, first=_JOB)
_read_cut = tables.reader(_Cut, first=_JOB + tables.words_in(_Job))
_part, _ = boxes.variables("first")
# Scratch memory starts with the cursors and their box.
_WHOLE, _PADDING, _UNSTAGE, _FIRSTS = (CURSORS_BYTES + index * BOX_BYTES for index in range(1, 5))
_ORIGINS = _FIRSTS + CURSORS_BYTES
_STAGE = round_up(_ORIGINS + _BLOCK * boxes.ORIGIN_BYTES, LINE)


@functools.cache
def _microkernel(size: int) -> Compiled:
    def runs(builder: Any, args: Args) -> None:
        args = boxes.along_run(boxes.operands(args, 1, 0))
        microkernels.copy_from_afar(builder, args._replace(run=builder.mul(args.run, I64(size))))

    def fill(builder: Any, args: Args) -> None:
        microkernels.fill(builder, boxes.along_run(boxes.operands(args, 1, 0)), size)

    def elements(builder: Any, args: Args) -> None:
        microkernels.copy_elements(builder, boxes.operands(args, 1, 0), size)

    def transposed(builder: Any, args: Args) -> None:
        args = boxes.operands(args, 1, 0)
        along, across, outer = args.loops
        turned = args._replace(loops=[across, along, outer], ahead=[I64(_STAGED_RUN), I64(0)])
        with first_match(builder) as case:
            for block in transpose.blocks(size):
                if not block.packed:
                    with case((across[0], ">=", block.across), (along[0], ">=", block.along)):
                        transpose.transpose(builder, turned, block, size)
            with case():
                microkernels.copy_elements(builder, args, size)

    dense = 0, 1, size
    forms = [Form([dense, (0, 0, size)], runs), Form([dense, (0, 0, 0), (1, 0, 0), (2, 0, 0)], fill)]
    return boxes.microkernel([*forms, Form([dense, (1, 0, size)], transposed), Form([], elements)], 0, size)


@register_jitable
def _start_part(table: int, scratch: int, part: int, windows: int) -> int:
    """Sets the cursors and the boxes that a block's windows share. Returns the offset in the columns."""
    job = _read_job(table)
    offset, whole, padding, unstage = job.cols_start, scratch + _WHOLE, scratch + _PADDING, scratch + _UNSTAGE
    for box in whole, padding, unstage:
        boxes.clear(box)
    boxes.wrap_in_loop(unstage, windows, job.staged_step, job.places.window_step, 0)
    for index in range(job.axes):
        axis, most, cols_step = _read_cut(table, index)
        parts = ceil_div(axis.kernel, most)
        part, first = part // parts, part % parts * most
        taps, offset = min(most, axis.kernel - first), offset + first * cols_step
        _part(scratch + _FIRSTS, index).first = first * axis.dilation
        boxes.aim(cursor(scratch, index), axis, 0, taps, 0, axis.size)
        boxes.wrap_in_loop(whole, taps, axis.dilation * axis.pixel_step, axis.tap_step, 0)
        boxes.wrap_in_loop(padding, taps, 0, axis.tap_step, 0)
        boxes.wrap_in_loop(unstage, taps, axis.tap_step, cols_step, 0)
    return offset


@register_jitable
def _copy_block(
    table: int, scratch: int, windows: int, place: int, pixels: int, cols: int, step: int
) -> None:
    """The arguments are the addresses for the first window, and the step to the next one's columns."""
    job, origins, inside = _read_job(table), scratch + _ORIGINS, 0
    places, microkernel = job.places, job.microkernel
    for window in range(windows):
        origin(origins, window).pixels, origin(origins, window).cols = pixels, 0
    for index in range(job.axes):  # meanwhile `cols` counts the axes along which a window may stick out
        axis, first = _read_cut(table, index).axis, _part(scratch + _FIRSTS, index).first
        for window in range(windows):
            own, position = origin(origins, window), 0
            if axis.spatial:
                position = load_coordinate(place + window * places.place_step, places, axis)
                own.cols += not is_within(position, max(axis.size - axis.span + 1, 0))
            own.pixels += (position + first) * axis.pixel_step
    for window in range(windows):
        own, target = origin(origins, window), cols + window * step
        if own.cols == 0:
            origin(origins, inside).pixels, origin(origins, inside).cols = own.pixels, target
            inside += 1
            continue
        padded = False
        for index in range(job.axes):
            axis, at = _read_cut(table, index).axis, cursor(scratch, index)
            at.position = first_position(place + window * places.place_step, places, axis)
            at.position += _part(scratch + _FIRSTS, index).first
            last = at.position + (at.taps - 1) * axis.dilation
            padded |= axis.border == CONSTANT and (at.position < 0 or last >= axis.size)
        if padded:
            boxes.apply(microkernel, scratch + _PADDING, table, target, 0, 0)
        call_address(job.walker, microkernel, scratch, job.axes, pixels, target, 0, 0)
    boxes.apply_to_all(microkernel, scratch + _WHOLE, origins, inside, job.ahead, 0)


def _copy(table: int, addresses: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
    job = _read_job(table)
    places = job.places
    blocks = ceil_div(places.length, job.block)
    tasks = places.images * blocks * job.parts
    for task in range(tasks * thread // threads, tasks * (thread + 1) // threads):
        image, own = divmod(task, blocks * job.parts)
        # A thread writes on where it left off.
        block, part = divmod(own, blocks)[::-1] if job.staged_step else divmod(own, job.parts)
        first = block * job.block
        windows = min(job.block, places.length - first)
        cols = word(addresses, RESULT) + image * places.image_cols_step + first * places.window_step
        cols += _start_part(table, scratch, part, windows)
        pixels = word(addresses, IMAGE) + image * places.image_pixel_step
        place = word(addresses, WEIGHT) + image * places.list_step + first * places.place_step
        target, step = (scratch + _STAGE, job.staged_step) if job.staged_step else (cols, places.window_step)
        _copy_block(table, scratch, windows, place, pixels, target, step)
        if job.staged_step:
            boxes.apply(job.microkernel, scratch + _UNSTAGE, target, cols, 0, 0)


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_copy)


def in_blocks(plan: Im2colAtPlan) -> Program:
    loops, size, staged = plan.loops, plan.loops.pixel_bytes, plan.loops.is_tap_major
    axes = sorted(loops.axes, key=lambda axis: (axis.kernel == 1, abs(axis.tap_step)))
    if not staged and axes[0].kernel <= _TINY_LOOP and axes[0] != loops.axes[0]:
        axes[:2] = axes[1::-1]
    work = loops.windows * (2 * loops.taps * size + boxes.WINDOW_BYTES)
    if staged:
        block = min(loops.places.length, _BLOCK, max(_STAGED_RUN // size, _BLOCK // 4))
        most = _STAGED_BYTES // (block * size)
    else:
        most = threads.tile_bytes(work) // size
        block = min(ceil_div(most, loops.taps), _BLOCK)
    taps: list[int] = []
    for axis in axes:  # the inner axes stay whole
        taps.append(ceil_div(axis.kernel, ceil_div(axis.kernel, max(most // math.prod(taps), 1))))
    cuts = [_Cut(axis, count, axis.tap_step) for axis, count in zip(axes, taps, strict=True)]
    part_bytes = math.prod(taps) * size
    parts = math.prod(ceil_div(cut.axis.kernel, cut.taps) for cut in cuts)
    step = 0
    if staged:  # an odd number of lines between windows spreads them over the cache's sets
        step = (ceil_div(part_bytes, LINE) | 1) * LINE
        for index, tap_step in enumerate(contiguous_strides(taps[::-1], size)[::-1]):
            cuts[index] = cuts[index]._replace(axis=axes[index]._replace(tap_step=tap_step))
    ahead, code = boxes.windows_ahead(part_bytes), (_microkernel(size).address, boxes.walker().address)
    job = _Job(loops.places, len(axes), parts, block, loops.cols_start, step, ahead, *code)
    records = tables.element_words(plan.pad), job, cuts
    tasks = loops.places.images * ceil_div(loops.places.length, block) * parts
    return boxes.program(_kernel(), records, _STAGE + block * step, tasks, work)
