"""How one head is blended: in which dtype, and whether its sums need dividing."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.patch_dim import covers, depth
from numcol.jit import arithmetic
from numcol.tiling import sliding
from numcol.tiling import weights as weighing
from numcol.tiling.grid import Grid
from numcol.tiling.heads import Head
from numcol.tiling.kernels import Method
from numcol.tiling.site import Site

_LEAST_FLOAT32_WEIGHT = 2.0**-60  # beside a largest of 1
_LEAST_RUN = 32  # elements in a row of a *large* patch, where memory sets the speed and digits are dear
_MOST_FACTORS = 1 << 21  # along one axis


class Recipe(NamedTuple):
    method: Method
    dtype: np.dtype  # of the canvas
    terms: int  # the most patches on a pixel
    covers: bool  # whether every pixel gets one
    is_long: bool = False  # 64-bit integers, whose low halves are summed apart
    slides: bool = False  # whether `col2im` adds whole rows of patches

    @property
    def divides(self) -> bool:
        return self.method.reduce == "sum" and not self.method.normalised

    @property
    def start(self) -> bytes:
        """What the canvas holds before any patch."""
        if self.method.reduce not in ("min", "max"):
            return bytes(self.dtype.itemsize)
        if dtypes.is_integer(self.dtype):
            low, high = dtypes.integer_range(self.dtype)
        else:
            low, high = _float_range(self.dtype)
        return np.array(low if self.method.reduce == "max" else high, self.dtype).tobytes()


def _float_range(dtype: np.dtype) -> tuple[Any, Any]:
    """Some float8s have no infinity."""
    if dtype.itemsize > 1:
        return -np.inf, np.inf
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    return np.nanmin(values), np.nanmax(values)


def _accumulator(given: np.dtype, result: np.dtype, terms: int) -> np.dtype:
    """float32, unless the patches or the result have more digits, or so many roundings would add up."""
    wanted = given if dtypes.is_integer(result) else dtypes.real_part(result)
    least = dtypes.FLOAT64 if terms > dtypes.LONGEST_FLOAT32_SUM else dtypes.FLOAT32
    return functools.reduce(arithmetic.promote, (given, wanted), least)


def _can_overflow(given: np.dtype, sums: np.dtype) -> bool:
    """Whether the patches have the range of their sums."""
    real = dtypes.FLOAT32 if given.type.__name__ == "bfloat16" else dtypes.real_part(given)
    return real == dtypes.real_part(sums)


def recipe_for(head: Head, grid: Grid, weights: Any, result: np.dtype, site: Site) -> Recipe:
    dims, given = head.dims, head.patch_dtype
    terms, covered = math.prod(map(depth, dims)), grid.chosen is None and all(map(covers, dims))
    chosen = weighing.even(dims)
    if head.reduce == "mean":
        chosen = weighing.weights_for(weights, dims, tuple(dim.kernel for dim in grid.dims[1:]))
    if terms <= 1 and not chosen.has_zeros:
        return Recipe(Method("copy", weighing.even(dims), covered), given, terms, covered)
    if head.reduce != "mean":
        return Recipe(Method(str(head.reduce), chosen, covered), given, terms, covered)

    dtype = _accumulator(given, result, terms)
    parts = head.channels[1] if head.layout[-1] == "C" else 1
    is_large = dims[-1].kernel * parts >= _LEAST_RUN
    slides = sliding.suits(grid) and (not is_large or any(dim.dilation > 1 for dim in dims))
    if chosen.smallest < _LEAST_FLOAT32_WEIGHT or (_can_overflow(given, dtype) and not is_large):
        dtype = arithmetic.promote(dtype, dtypes.FLOAT64)
    # Normalised weights save a pass, at the cost of a rounding. A GPU's kernel can find them as it goes.
    is_product = chosen.array is None and grid.chosen is None
    by_table = covered and all(dim.windows * dim.kernel * parts <= _MOST_FACTORS for dim in dims)
    normalised = (
        is_large
        and not slides
        and not dtypes.is_integer(given)
        and not dtypes.is_integer(result)
        and (by_table if is_product else site.backend.is_gpu and chosen.least > 0)
    )
    if not (normalised and is_product) and _can_overflow(
        given, dtype
    ):  # a sum may, though its mean would not
        chosen = chosen.scaled(0.5 ** (terms.bit_length() + 1))
    is_long = all(kind in (dtypes.INT64, dtypes.UINT64) for kind in (given, result))
    return Recipe(
        Method("sum", chosen, covered and not slides, normalised), dtype, terms, covered, is_long, slides
    )
