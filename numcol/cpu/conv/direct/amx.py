"""The kernel for Intel's matrix registers (AMX), which multiply bfloat16 or 8-bit integers.

An instruction multiplies 16 windows by 16 filters, over a line of channels. Four registers hold a block of
32 by 32 sums, and four the factors. The windows must be evenly spaced, so they come from a staged copy.

Integer sums are exact. In bfloat16 the hardware takes subnormal factors and sums for zero.
"""

import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.cpu.conv.common import dot_products, prefetch
from numcol.cpu.conv.common.dot_products import Dot
from numcol.cpu.conv.common.interpreter import TABLE, microkernel
from numcol.cpu.conv.common.schedule import CommandList, Loop, Strided
from numcol.cpu.primitives.loops import repeat
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import host
from numcol.jit.arithmetic import INT32, Product
from numcol.jit.primitives import I64, Value, assembly
from numcol.jit.tables import words_at

SIDE = 16  # the rows of a register, and the 32-bit words in a row
ROWS, BLOCK_VECTORS = 2 * SIDE, 2  # of a block
_ROW_BYTES, _REGISTERS = 4 * SIDE, 8
_PIXELS, _WEIGHTS = 4, 6  # the first of two registers each; the sums have those before
# Palette 1, then from byte 16 on each register's width, and from byte 48 on its height.
_CONFIGURATION = np.frombuffer(
    b"\1".ljust(16, b"\0")
    + (_ROW_BYTES.to_bytes(2, "little") * _REGISTERS).ljust(32, b"\0")
    + bytes([SIDE] * _REGISTERS).ljust(16, b"\0"),
    np.int64,
)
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
    if (
        sys.platform != "linux"
        or host.VECTOR_BYTES != _ROW_BYTES
        or not {"amx-int8", "amx-bf16"} <= host.FEATURES
    ):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def choose(product: Product) -> Dot | None:
    factors = product.image, product.weight
    if product.accumulator == INT32:
        dot = Dot(*(np.dtype(np.int8 if dtype.kind == "i" else np.uint8) for dtype in factors))
    elif dot_products.fits_bfloat16(product):
        dot = Dot(*[dtypes.named("bfloat16")] * 2)
    else:
        return None
    return dot if is_available() else None


def _perform(builder: Any, text: str, *words: Value) -> None:
    assembly(builder, text, "r," * len(words) + "~{memory}", ir.VoidType(), *words)


def _block(builder: Any, dot: Dot, record: _Record, cursors: Value, addresses: Sequence[Value]) -> None:
    pixels, weights, sums, table = addresses
    signs = "".join("s" if dtype.kind == "i" else "u" for dtype in dot)
    product = f"tdpb{signs}d" if dtypes.is_integer(dot.image) else "tdpbf16ps"
    quarters = list(enumerate(itertools.product(range(2), range(BLOCK_VECTORS))))

    def down(address: Value, step: Value, half: int) -> Value:
        return builder.add(address, builder.mul(step, I64(half * SIDE)))

    for register, _ in quarters:
        _perform(builder, f"tilezero %tmm{register}")
    with repeat(builder, record.terms, [builder.add(table, record.first_term)], [I64(16)]) as (term,):
        left, right = map(builder.add, (pixels, weights), words_at(builder, term, 2))
        for register, (half, vector) in quarters:  # each factor is loaded just before its first use
            if not vector:
                address = down(left, record.pixel_step, half)
                _perform(builder, f"tileloadd ($0,$1), %tmm{_PIXELS + half}", address, record.pixel_step)
            if not half:
                address, step = builder.add(right, I64(vector * _ROW_BYTES)), I64(BLOCK_VECTORS * _ROW_BYTES)
                _perform(builder, f"tileloaddt1 ($0,$1), %tmm{_WEIGHTS + vector}", address, step)
            _perform(builder, f"{product} %tmm{_WEIGHTS + vector}, %tmm{_PIXELS + half}, %tmm{register}")
        prefetch.make_request(builder, cursors)
    for register, (half, vector) in quarters:
        address = builder.add(down(sums, record.sums_step, half), I64(vector * _ROW_BYTES))
        _perform(builder, f"tilestored %tmm{register}, ($0,$1)", address, record.sums_step)


@functools.cache
def compiled(dot: Dot) -> Compiled:
    def emit(builder: Any, address: Value, cursors: Value) -> None:
        record = _Record(*words_at(builder, address, len(_Record._fields)))
        pixels, weights, sums, table = words_at(builder, cursors, 4)
        steps = [builder.mul(step, I64(ROWS)) for step in (record.pixel_step, record.sums_step)]
        # Other libraries shape the registers their own way, on the same threads.
        _perform(builder, "ldtilecfg ($0)", builder.add(table, record.configuration))
        with (
            repeat(builder, record.blocks, [pixels, sums], steps) as (pixels, sums),
            repeat(
                builder, record.panels, [weights, sums], [record.panel_bytes, I64(BLOCK_VECTORS * _ROW_BYTES)]
            ) as panel,
        ):
            _block(builder, dot, record, cursors, [pixels, *panel, table])
        _perform(builder, "tilerelease")

    return microkernel(emit, "amx", dot)


def multiply(
    commands: CommandList, dot: Dot, operands: Sequence[Strided], terms: np.ndarray, blocks: int,
    panels: tuple[int, int], outer: Sequence[Loop],
) -> None:  # fmt: skip
    """The operands are the pixels, the weights and the sums. `terms` has pairs of offsets into the first two,
    and `panels` their number and size."""
    pixels, _, sums = operands
    places = commands.grid.add(_CONFIGURATION), commands.grid.add(terms)
    record = _Record(*places, len(terms), blocks, pixels.steps[-1], sums.steps[-1], *panels)
    commands.prefetch_slots += len(terms) * blocks * panels[0] * math.prod(loop[0] for loop in outer)
    commands.call(compiled(dot), [*operands, Strided(TABLE, 0)], record, [(*loop, 0) for loop in outer])
