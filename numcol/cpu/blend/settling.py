"""From a canvas's sums to the result's elements, where the rows of both are contiguous."""

import array
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.blend import rows
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import casts, memory, tables
from numcol.jit.arithmetic import working
from numcol.jit.memory import emit_load, emit_store
from numcol.jit.primitives import Value, rename, resize, splat
from numcol.jit.tables import word
from numcol.ops.blend.plan import SettlePlan
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Addresses, Program

_RUN = 2048  # elements in a task


class _Header(NamedTuple):
    loops: int
    tasks: int
    pixels: int  # in a row
    run: int  # of them in a task
    parts: int  # elements in a pixel, which have one share
    fill: int


class _Loop(NamedTuple):
    extent: int
    source: int
    result: int
    outer: int
    inner: int


class _Variant(NamedTuple):
    source: np.dtype
    result: np.dtype
    shares: np.dtype | None
    divides: bool
    broadcasts: bool  # the source has one element for the whole row


_read_header, _read_loop = tables.reader(_Header), tables.reader(_Loop, first=tables.words_in(_Header))


def _emit_row(
    kind: _Variant,
    builder: Any,
    count: Value,
    source: Value,
    result: Value,
    outer: Value,
    inner: Value,
    fill: Value,
) -> None:
    number, real = working(kind.source), kind.shares

    def body(index: Value, lanes: int) -> None:
        if kind.broadcasts:
            bits = splat(builder, emit_load(builder, source, casts.bits_type(kind.source)), lanes)
            value = casts.decode(builder, bits, kind.source)
        else:
            value = rows.numbers(
                builder, rows.element(builder, source, index, kind.source), kind.source, lanes
            )
        if real is not None:
            share = rows.numbers(builder, rows.element(builder, inner, index, real), real, lanes)
            share = builder.fmul(
                share, splat(builder, emit_load(builder, outer, casts.number_type(real)), lanes)
            )
            if kind.divides:
                value = rows.saturated(
                    builder, builder.fdiv(value, share), number, value, builder.fneg(value)
                )
        bits = casts.encode(builder, value, number, None, kind.result)
        if real is not None:
            instead = splat(builder, resize(builder, fill, 8 * kind.result.itemsize), lanes)
            bits = builder.select(builder.fcmp_ordered("==", share, share.type(None)), instead, bits)
        emit_store(builder, rows.element(builder, result, index, kind.result), bits)

    rows.along(builder, count, max(number.itemsize, kind.result.itemsize), body)


@functools.cache
def _kernel(kind: _Variant) -> Compiled:
    settle, has_shares = on_words(functools.partial(_emit_row, kind)), kind.shares is not None
    size = 4 if kind.shares is None else kind.shares.itemsize
    load, store, _ = memory.units(size)

    def kernel(table: int, call: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
        header, row = _read_header(table, 0), _read_loop(table, 0)
        runs = ceil_div(header.pixels, header.run)
        for task in range(header.tasks * thread // threads, header.tasks * (thread + 1) // threads):
            rest, first = task // runs, task % runs * header.run
            source, result = word(call, IMAGE) + first * row.source, word(call, RESULT) + first * row.result
            outer, inner = word(call, WEIGHT), word(call, FIRST_OPERAND) + first * row.inner
            for index in range(1, header.loops):
                loop = _read_loop(table, index)
                rest, at = divmod(rest, loop.extent)
                source, result = source + at * loop.source, result + at * loop.result
                outer, inner = outer + at * loop.outer, inner + at * loop.inner
            pixels = min(header.run, header.pixels - first)
            if has_shares and (header.parts > 1 or row.inner != size):
                for pixel in range(pixels):
                    share = load(inner + pixel * row.inner)
                    for part in range(header.parts):
                        store(scratch + (pixel * header.parts + part) * size, share)
                inner = scratch
            settle(pixels * header.parts, source, result, outer, inner, header.fill)

    return compile_function(rename(kernel, *map(str, kind)), light=True)


def settle(plan: SettlePlan) -> Program:
    sizes = plan.source.itemsize, plan.result.itemsize
    first, *others = plan.loops or [LoopDim(1, (*sizes, 0, 0))]
    if plan.long_terms or first.steps[0] not in (0, sizes[0]) or first.steps[1:3] != (sizes[1], 0):
        raise Unsuitable
    row, parts = first, 1
    if (
        others
        and not first.steps[3]
        and others[0].steps[:3] == tuple(first.extent * at for at in first.steps[:3])
    ):
        parts, row = first.extent, others.pop(0)  # channels last
    run = max(_RUN // parts, 1)
    tasks = ceil_div(row.extent, run) * math.prod(loop.extent for loop in others)
    header = _Header(1 + len(others), tasks, row.extent, run, parts, tables.element_words(plan.fill).low)
    table = np.array(list(tables.flatten((header, row, others))), np.int64)
    kernel = _kernel(_Variant(plan.source, plan.result, plan.shares, plan.divides, not first.steps[0]))
    moved = math.prod(loop.extent for loop in plan.loops) * sum(sizes)
    launch = threads.launcher(kernel, table, 8 * run * parts, tasks, moved)

    def launch_with(addresses: Addresses, stream: int) -> None:
        call = array.array("q", addresses)
        launch(call.buffer_info()[0], 0, 0, stream)

    return Program(launch_with)
