"""The kernel for Intel's AMX, whose tile registers multiply matrices of bfloat16 or 8-bit integers.

An instruction multiplies 16 windows by 16 filters, over 64 bytes of channels. Four registers hold a block of
32 by 32 sums, and four the factors. The windows must be evenly spaced, so they come from a staged copy.

Integer sums are exact. In bfloat16 the hardware flushes subnormal factors and sums to zero.
"""

import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import dot_products, prefetch
from numcol.cpu.conv.common.configs import ALONG_FILTERS, AMX, Config
from numcol.cpu.conv.common.dot_products import Dot
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL
from numcol.cpu.conv.common.igemm import KernelShape
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.schedule import Commands, Strided, dense_steps, turns
from numcol.cpu.conv.direct import indirection
from numcol.cpu.offsets import outer_sum
from numcol.cpu.primitives.loops import repeat
from numcol.jit import host
from numcol.jit.arithmetic import INT32
from numcol.jit.primitives import I64, Value, assembly
from numcol.jit.tables import words_at
from numcol.ops.conv.plan import ConvPlan

_SIDE = 16  # the rows of a register, and the 32-bit words in a row
_ROWS, _VECTORS = 2 * _SIDE, 2  # of a block
_ROW_BYTES, _REGISTERS = 4 * _SIDE, 8
_PIXELS, _WEIGHTS = 4, 6  # the first of two registers each; the sums have those before
# Palette 1, then from byte 16 on each register's width, and from byte 48 on its height.
_CONFIGURATION = np.frombuffer(
    b"\1".ljust(16, b"\0")
    + (_ROW_BYTES.to_bytes(2, "little") * _REGISTERS).ljust(32, b"\0")
    + bytes([_SIDE] * _REGISTERS).ljust(16, b"\0"),
    np.int64,
)
_MOST_TERMS = 1 << 15  # with no Kahan summation, a longer sum could err by as much as bfloat16's rounding
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's


class _Record(NamedTuple):
    configuration: Any
    first_term: Any
    terms: Any
    blocks: Any  # of windows
    pixel_step: Any  # between windows
    sums_step: Any
    panels: Any
    panel_bytes: Any


@functools.cache
def is_available() -> bool:
    """Linux lends the registers only to a process that asks."""
    has_amx = host.VECTOR_BYTES == _ROW_BYTES and {"amx-int8", "amx-bf16"} <= host.FEATURES
    if sys.platform != "linux" or not has_amx:
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def candidates(plan: ConvPlan) -> list[Config]:
    product, terms = plan.product, plan.weight.shape[2:]
    if product.accumulator == INT32:
        dot = Dot(*(np.dtype("int8" if x.kind == "i" else "uint8") for x in (product.image, product.weight)))
    elif dot_products.fits_bfloat16(product) and math.prod(terms) <= _MOST_TERMS:
        dot = Dot(*[dtypes.named("bfloat16")] * 2)
    else:
        return []
    shape = KernelShape(product.accumulator, _ROWS, _VECTORS, dot=dot)
    return [Config(ALONG_FILTERS, shape, AMX)] if terms[0] > 1 and is_available() else []


def _perform(builder: Any, text: str, *words: Value) -> None:
    assembly(builder, text, "r," * len(words) + "~{memory}", ir.VoidType(), *words)


def _block(builder: Any, dot: Dot, record: _Record, cursors: Value, addresses: Sequence[Value]) -> None:
    pixels, weights, sums, table = addresses
    signs = "".join("s" if dtype.kind == "i" else "u" for dtype in dot)
    product = f"tdpb{signs}d" if dtypes.is_integer(dot.image) else "tdpbf16ps"
    quarters = list(enumerate(itertools.product(range(2), range(_VECTORS))))

    def down(address: Value, step: Value, half: int) -> Value:
        return builder.add(address, builder.mul(step, I64(half * _SIDE)))

    for register, _ in quarters:
        _perform(builder, f"tilezero %tmm{register}")
    with repeat(builder, record.terms, [builder.add(table, record.first_term)], [I64(16)]) as (term,):
        left, right = map(builder.add, (pixels, weights), words_at(builder, term, 2))
        for register, (half, vector) in quarters:  # each factor is loaded just before its first use
            if not vector:
                address = down(left, record.pixel_step, half)
                _perform(builder, f"tileloadd ($0,$1), %tmm{_PIXELS + half}", address, record.pixel_step)
            if not half:
                address, step = builder.add(right, I64(vector * _ROW_BYTES)), I64(_VECTORS * _ROW_BYTES)
                _perform(builder, f"tileloaddt1 ($0,$1), %tmm{_WEIGHTS + vector}", address, step)
            _perform(builder, f"{product} %tmm{_WEIGHTS + vector}, %tmm{_PIXELS + half}, %tmm{register}")
        prefetch.make_request(builder, cursors)
    for register, (half, vector) in quarters:
        address = builder.add(down(sums, record.sums_step, half), I64(vector * _ROW_BYTES))
        _perform(builder, f"tilestored %tmm{register}, ($0,$1)", address, record.sums_step)


@microkernel
def _kernel(builder: Any, address: Value, cursors: Value, dot: Dot) -> None:
    record = _Record(*words_at(builder, address, len(_Record._fields)))
    pixels, weights, sums, table = words_at(builder, cursors, 4)
    steps = [builder.mul(step, I64(_ROWS)) for step in (record.pixel_step, record.sums_step)]
    # Other libraries configure the registers their own way, on the same threads.
    _perform(builder, "ldtilecfg ($0)", builder.add(table, record.configuration))
    panel_steps = record.panel_bytes, I64(_VECTORS * _ROW_BYTES)
    with (
        repeat(builder, record.blocks, [pixels, sums], steps) as (pixels, sums),
        repeat(builder, record.panels, [weights, sums], panel_steps) as panel,
    ):
        _block(builder, dot, record, cursors, [pixels, *panel, table])
    _perform(builder, "tilerelease")


class Multiplier(indirection.Multiplier):
    def multiply(self, commands: Commands, chunk: indirection.Chunk, call: Callable[..., None]) -> Strided:
        panels, pixels, (groups, filters, *windows) = chunk.panels, chunk.access.first, map(len, chunk.box)
        steps, count = pixels.steps[FIRST_PIXEL:], ceil_div(filters, self.config.filters)
        axis, run = indirection.joined_rows(windows, steps, _ROWS * steps[-1])
        rows, width = run // steps[-1], count * panels.channel_step
        row_steps, plane = dense_steps(windows[:axis], reversed(range(axis)), rows * width)
        joined = (step // steps[-1] * width for step in steps[axis:])
        sums = commands.allocate(groups * plane, (plane, self.shape.dtype.itemsize, *row_steps, *joined))
        commands.allocate(max(_ROWS * steps[-1] - groups * plane, 0))  # the last block reads past the pixels

        starts = np.arange(0, chunk.channels, _SIDE)
        lefts = outer_sum([*chunk.access.taps, starts * pixels.steps[CHANNEL]])
        rights = outer_sum([outer_sum(self.view.tap_numbers) * panels.tap_step, starts * panels.channel_step])
        places = map(commands.grid.add, (_CONFIGURATION, np.column_stack([lefts, rights])))
        record = *places, len(lefts), rows // _ROWS, steps[-1], sums.steps[-1], count, panels.panel_bytes
        operands = pixels, chunk.weights, sums
        outer = indirection.outer_loops(windows[:axis], groups, operands, chunk.weights)
        commands.prefetch_slots += len(lefts) * (rows // _ROWS) * count * turns(outer)
        call(_kernel(self.shape.dot), [*operands, Strided(TABLE, 0)], record, outer)
        return sums
