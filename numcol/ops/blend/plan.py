"""What the backends learn of blending. Complex numbers arrive as pairs of real ones.

A canvas has the axes (G, C, part, N, *pixels), and a batch (G, C, part, patch, *taps). N is an axis of
windows like the spatial ones, with one window on each image.
"""

from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32
from numcol.core.patch_dim import PatchDim
from numcol.core.window import Shape
from numcol.ops.program import FIRST_OPERAND

PLAIN = 3  # axes before N
# After the patches, the weights and the canvas, a blend gets three addresses, and then integers: a `Piece`,
# and a `Span` for each axis.
FACTORS, SLOTS, CHOSEN, FIRST_NUMBER = range(FIRST_OPERAND, FIRST_OPERAND + 4)
SLOT = np.dtype(np.int32)


class Piece(NamedTuple):
    """Which windows of a box a call adds. A window's *slot* is its row-major index there, or under `masked`
    its entry in the table SLOTS, which is negative for one that is not run."""

    first: int  # of the slots
    stop: int
    origin: int  # the slot of the batch's first patch
    masked: int


class Span(NamedTuple):
    """The same along one axis."""

    low: int  # the first pixel that may change
    pixels: int
    corner: int  # the canvas's first pixel
    window: int  # the box's first
    windows: int


class Factor(NamedTuple):
    """Where in FACTORS an axis has its factor of the weights, for each window and tap. In bytes."""

    start: int
    window_step: int
    tap_step: int


class Strided(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: np.dtype


def has_rows(array: Strided, parts: int) -> bool:
    """Whether its rows are contiguous, with so many elements to a pixel: one number's, or all channels'."""
    (_, channels, halves, *_, width), size = array.shape, array.dtype.itemsize
    has_pixels = parts == halves or (parts == channels * halves and array.strides[1] == halves * size)
    return has_pixels and (array.strides[-1] == parts * size or width == 1)


def row_parts(array: Strided) -> int:
    """Those elements, or 0 if its rows are not contiguous."""
    _, channels, halves = array.shape[:PLAIN]
    return next((parts for parts in (channels * halves, halves) if has_rows(array, parts)), 0)


class BlendPlan(NamedTuple):
    reduce: str  # "sum", "min", "max", "nearest", or "copy" for windows that do not overlap
    dims: tuple[PatchDim, ...]
    patches: Strided
    canvas: Strided
    factors: tuple[Factor, ...]
    weights: Shape | None  # the strides of weights that are no product; the last axis then has no factor
    overwrites: bool  # the first window on a pixel replaces it, so the canvas needs no clearing
    normalises: bool  # each weight is divided by the sum of all those on its pixel
    has_chosen: bool  # only some windows are run: the table CHOSEN, over the spatial axes, has 0 or -1


def weight_dtype(reduce: str, canvas: np.dtype) -> np.dtype:
    return canvas if reduce == "sum" else FLOAT32


class SettlePlan(NamedTuple):
    """Element by element, rounds a source to the result's dtype. The two may be the same memory.

    A pixel's *share*, the sum of its weights, is the product of two arrays: at WEIGHT, one that is constant
    along the innermost loop, and one more. Where that is zero, the result is `fill`. 64-bit integers have a
    last array, with the sums of their low halves.
    """

    loops: tuple[LoopDim, ...]  # innermost first; the steps of the source, the result and the two shares
    source: np.dtype
    result: np.dtype
    shares: np.dtype | None = None
    divides: bool = False  # by the share
    fill: bytes = b""
    long_terms: int = 0  # for 64-bit integers: the most patches on a pixel
    signed: bool = False  # whether those integers were
