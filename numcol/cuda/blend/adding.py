"""Adds patches to a canvas. A thread owns one column of a few rows and channels, and keeps them in registers.

The box of a call is among its addresses, so one launch serves every batch.
"""

import math
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.patch_dim import PatchDim, one_each
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import Launch, Limits, Variant, check_short
from numcol.jit.tables import Long, words_in
from numcol.ops.blend.plan import FIRST_NUMBER, PLAIN, SLOT, BlendPlan, Factor, Piece, Span

AXES = 4  # N and three spatial ones; a plan with fewer gets axes of one pixel in front
THREADS = 128
FIRST_SPAN = FIRST_NUMBER + words_in(Piece)
_TILE_BYTES, _MOST_ROWS, _MOST_CHANNELS = 64, 8, 8  # of a thread, whose loads are all in flight together
_WAVES = 4


class Shape(NamedTuple):
    reduce: str
    source: np.dtype
    canvas: np.dtype
    axes: int  # that the call has
    rows: int
    channels: int
    has_weights: bool
    normalises: bool


class Plain(NamedTuple):
    extent: int
    patch_step: Long
    canvas_step: Long


class Header(NamedTuple):
    overwrites: int
    patch_step: Long
    groups: Plain
    channels: Plain  # that a thread goes through
    lanes: Plain  # channels that neighbouring threads take


class Axis(NamedTuple):
    dim: PatchDim
    factor: Factor
    weight_step: int
    chosen_step: Long
    pixel_step: Long
    tap_step: Long


def launch(plan: BlendPlan, limits: Limits) -> Launch:
    patches, canvas, dims = plan.patches, plan.canvas, plan.dims
    if (
        len(dims) > AXES
        or canvas.shape[PLAIN - 1] > 1
        or canvas.dtype.kind == "b"
        or any(dim.dilation > 1 for dim in dims)
        or (plan.reduce == "nearest" and plan.has_chosen)
    ):
        raise Unsuitable
    groups, channels = (Plain(canvas.shape[at], patches.strides[at], canvas.strides[at]) for at in (0, 1))
    lanes = Plain(1, 0, 0)
    if abs(channels.canvas_step) < abs(canvas.strides[-1]):
        lanes, channels = channels, lanes
    room = _TILE_BYTES // max(canvas.dtype.itemsize, patches.dtype.itemsize, 4)
    together = ceil_div(channels.extent, ceil_div(channels.extent, _MOST_CHANNELS))
    rows = 1 << min(room // together, _MOST_ROWS, dims[-2].size).bit_length() - 1

    counts, weights = [dim.windows for dim in dims], (0, *(plan.weights or [0] * (len(dims) - 1)))
    chosen = [
        SLOT.itemsize * math.prod(counts[at + 1 :]) * (plan.has_chosen and at > 0) for at in range(len(dims))
    ]
    steps = canvas.strides[PLAIN:], (0, *patches.strides[PLAIN + 1 :])
    axes = [Axis(one_each(1), Factor(0, 0, 0), 0, 0, 0, 0)] * (AXES - len(dims))
    axes += map(Axis, dims, plan.factors, weights, chosen, *steps)
    planes = groups.extent * channels.extent * math.prod(canvas.shape[PLAIN:-2])
    plane = math.prod(canvas.shape[-2:]) * lanes.extent
    check_short(plane, planes * ceil_div(plane, limits.warp), math.prod(counts), *weights)
    check_short(*(2 * (dim.size + dim.kernel + dim.stride) for dim in dims))
    check_short(
        *(
            each.start + dim.windows * each.window_step + dim.kernel * (each.tap_step + step)
            for dim, each, step in zip(dims, plan.factors, weights, strict=True)
        )
    )

    header = Header(plan.overwrites, patches.strides[PLAIN], groups, channels, lanes)
    shape = Shape(
        plan.reduce,
        patches.dtype,
        canvas.dtype,
        len(dims),
        rows,
        together,
        bool(plan.weights),
        plan.normalises,
    )
    first, threads = FIRST_SPAN + len(dims) * words_in(Span), min(THREADS, limits.threads // 4)
    variant = Variant(".blend.adding_kernel", (shape,), first + words_in(Header) + AXES * words_in(Axis))
    tiles = ceil_div(math.prod(patches.shape), threads * rows * together)
    # It reads what the launch before it wrote through the non-coherent cache, so it must not start early.
    return Launch(variant, tiles, threads, 0, [header, axes], _WAVES, first, early=False)
