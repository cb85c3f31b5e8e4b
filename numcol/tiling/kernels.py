"""Launches of the kernels that blend and settle. Arrays are in standard order, and at the site."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import LoopDim, coalesce
from numcol.core.patch_dim import PatchDim
from numcol.ops.blend.operation import Blend, Settle
from numcol.ops.blend.plan import (
    BlendPlan,
    Piece,
    SettlePlan,
    Strided,
    row_parts,
    weight_dtype,
)
from numcol.ops.program import Program
from numcol.runtime.arrays import Array
from numcol.tiling import views
from numcol.tiling.grid import Box
from numcol.tiling.site import Site
from numcol.tiling.weights import Weights, factors


def _unsigned(size: int) -> np.dtype:
    return np.dtype(f"u{size}")


def in_parts(array: Array, as_bits: bool = False) -> Strided:
    """With a third axis, for the two parts of a complex number."""
    real = dtypes.real_part(array.dtype)
    shape = *array.shape[:2], array.dtype.itemsize // real.itemsize, *array.shape[2:]
    strides = *array.strides[:2], real.itemsize, *array.strides[2:]
    return Strided(shape, strides, _unsigned(real.itemsize) if as_bits else real)


class Method(NamedTuple):
    """How patches are added. See `BlendPlan`."""

    reduce: str
    weights: Weights
    overwrites: bool = False
    normalised: bool = False  # so that the sum is the mean


class Blender:
    """Adds patches to canvases with the strides of one."""

    def __init__(
        self, site: Site, method: Method, dims: Sequence[PatchDim], canvas: Array, chosen: Array | None
    ) -> None:
        reduce, weights, overwrites, normalised = method
        self.site, self.copies = site, reduce in ("copy", "nearest")
        target = in_parts(canvas, self.copies)
        real = weight_dtype(reduce, target.dtype)
        parts = 1 if site.backend.is_gpu else row_parts(target) or 1
        by_table = normalised and weights.array is None and chosen is None
        table, places = factors(weights, dims, by_table, parts, real)
        array = np.ones(1, real) if weights.array is None else weights.array.astype(real, copy=False)
        self.tables = site.table(array.repeat(parts, -1) if parts > 1 else array), site.table(table)
        strides = None if weights.array is None else (*self.tables[0].strides[:-1], parts * real.itemsize)
        self.chosen = chosen or site.table(np.zeros(1, np.int32))
        self.plan = BlendPlan(
            reduce, tuple(dims), target, target, places, strides, overwrites, normalised and not by_table,
            chosen is not None,
        )  # fmt: skip
        self._programs: dict[Any, Program] = {}

    def add(
        self,
        patches: Array,
        piece: Piece,
        slots: Array | None,
        windows: Box,
        pixels: Box,
        canvas: Array,
        held: Box,
    ) -> None:
        """Onto some pixels of a canvas, which has the box `held`. The slots are those of a box of windows."""
        if not all(pixels):
            return
        key = patches.shape, patches.strides, patches.dtype
        if (program := self._programs.get(key)) is None:
            plan = self.plan._replace(patches=in_parts(patches, self.copies))
            program = self._programs[key] = self.site.compiler(Blend, plan)
        weights, table = self.tables
        words = [patches.address, weights.address, canvas.address, 0, 0, table.address]
        words += slots.address if slots else 0, self.chosen.address, *piece
        for changed, all_pixels, run in zip(pixels, held, windows, strict=True):
            words += changed.start, len(changed), all_pixels.start, run.start, len(run)
        self.site.run(program, words, patches, canvas)


class Shares(NamedTuple):
    """Their product broadcasts to a box. The first is the same all along a row."""

    outer: Array
    inner: Array


class Longs(NamedTuple):
    """For a mean of 64-bit integers."""

    lows: Array  # the sums of their low halves
    terms: int
    signed: bool


def _steps(array: Array, rank: int) -> list[int]:
    steps = [step * (size > 1) for size, step in zip(array.shape, array.strides, strict=True)]
    return [0] * (rank - len(steps)) + steps


@functools.lru_cache(maxsize=256)
def _loops(shape: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[LoopDim, ...]:
    loops = map(LoopDim, shape, zip(*strides, strict=True))
    return tuple(coalesce(sorted(loops, key=lambda loop: abs(loop.steps[1]))))


def settle(
    site: Site, source: Array, result: Array, shares: Shares | None = None, fill: bytes = b"",
    divides: bool = False, longs: Longs | None = None,
) -> None:  # fmt: skip
    """Rounds the source into the result, whose axes may be any. See `SettlePlan`."""
    if 0 in result.shape:
        return
    real, wanted = dtypes.real_part(source.dtype), dtypes.real_part(result.dtype)
    size, is_pair = wanted.itemsize, dtypes.is_complex(source.dtype)
    if dtypes.is_complex(result.dtype) and not (is_pair and fill[:size] == fill[size:]):
        zero = site.table(np.zeros(1, real))
        for part in 0, 1:
            half = views.restrided(source, source.shape, source.strides, part * real.itemsize)
            settle(
                site, zero if part and not is_pair else views.retyped(half, real),
                views.retyped(views.restrided(result, result.shape, result.strides, part * size), wanted),
                shares, fill[part * size :][:size], divides,
            )  # fmt: skip
        return
    if real == wanted and not divides:
        real = wanted = _unsigned(size)  # no bit changes
    rank, (lows, terms, signed) = len(result.shape), longs or (None, 0, False)
    steps = [_steps(each, rank) for each in (source, result, *(shares or ()))] + [[0] * rank] * 2
    halves = real.itemsize, size, 0, 0
    loops = _loops(
        (*result.shape, 1 + is_pair), *((*each, half) for each, half in zip(steps, halves, strict=False))
    )
    plan = SettlePlan(loops, real, wanted, shares and shares.inner.dtype, divides, fill[:size], terms, signed)
    outer, inner = (each.address for each in shares) if shares else (0, 0)
    words = source.address, outer, result.address, 0, 0, inner, lows.address if lows else 0
    site.run(site.compiler(Settle, plan), words, source, result)


class Filler:
    def __init__(self, site: Site, element: bytes, dtype: np.dtype) -> None:
        self.site, self.element = site, element
        self.source = views.reshaped(views.retyped(site.table(np.frombuffer(element, np.uint8)), dtype), ())

    def __call__(self, array: Array) -> None:
        settle(self.site, self.source, array)
