"""Hopper's tier: four warps together multiply 64 rows by all of a tile's columns, in shared memory."""

import functools
from collections.abc import Callable
from typing import Any

from numcol.cuda.conv.records import LINE, Multiplying
from numcol.cuda.kernels.conv_matrices import swizzled
from numcol.cuda.primitives import runs, tensor_cores
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, unrolled
from numcol.cuda.primitives.tensor_cores import SLICE, statement
from numcol.jit import scalars
from numcol.jit.primitives import inlined

_fence, _commit = statement("wgmma.fence.sync.aligned;"), statement("wgmma.commit_group.sync.aligned;")
_wait_for_all = statement("wgmma.wait_group.sync.aligned 0;")
wait_for_earlier = statement("wgmma.wait_group.sync.aligned 1;")
# Tensor cores read shared memory by another way than threads write it.
publish = statement("fence.proxy.async.shared::cta;")


def _split_multiplier(shape: Multiplying) -> Callable[..., None]:
    """A warp splits its 16 rows of float32 in registers. The weights were split when they were packed."""
    count, slices = shape.tile.columns // 2, LINE // SLICE
    product, load_blocks = tensor_cores.warpgroup_split_product(shape), tensor_cores.matrix_loader(False)
    new_short, new_words = runs.number_registers(shape.accumulator, count), registers(Int32, 4 * slices)
    pin = tensor_cores.pin(shape.accumulator, count)

    @inlined(shape)
    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short, words = new_short(), new_words()
        for index in unrolled(slices):
            load_blocks(
                words, index * 4, image + swizzled(warp * 16 + (lane & 15), index * SLICE + (lane & 16))
            )
        product(short, words, weight)
        _commit()
        _wait_for_all()
        pin(short)
        for index in unrolled(count):
            totals[index] += short[index]

    return multiply


@functools.cache
def multiplier(shape: Multiplying) -> Callable[..., None]:
    """The products may still be under way when it returns."""
    if shape.split:
        return _split_multiplier(shape)
    (down, across), warps, dtype = shape.tile.fragments, shape.tile.warps_down, shape.accumulator
    product, count, add = tensor_cores.warpgroup_product(shape), 4 * across, scalars.adder(dtype)
    new_short, pin = runs.number_registers(dtype, count), tensor_cores.pin(dtype, count)
    taps, dilation, tap_bytes = shape.taps, shape.dilation, shape.tile.columns * LINE

    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        _fence()
        for tap in unrolled(taps):
            for row in unrolled(down):
                line = (row * warps + (warp & -4)) * 16 + tap * dilation
                product(totals, row * count, image, line, weight + tap * tap_bytes, True)
        _commit()

    def multiply_and_add(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short = new_short()
        for turn in unrolled(i32(taps) * down):
            tap, row = turn // down, turn % down
            _fence()
            product(
                short,
                0,
                image,
                (row * warps + (warp & -4)) * 16 + tap * dilation,
                weight + tap * tap_bytes,
                False,
            )
            _commit()
            _wait_for_all()
            pin(short)
            for index in unrolled(count):
                totals[row * count + index] = add(totals[row * count + index], short[index])

    return inlined(shape)(multiply_and_add if shape.promotes else multiply)


@functools.cache
def settler(shape: Multiplying) -> Callable[[Any], None]:
    down, across = shape.tile.fragments
    pin = tensor_cores.pin(shape.accumulator, 4 * down * across)

    @inlined(shape)
    def settle(totals: Any) -> None:
        _wait_for_all()
        pin(totals)

    return settle
