"""A *head* is one result of a user's function: what it makes of a patch, and so the shape of its image."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.core.layout import spatial_letters
from numcol.core.patch_dim import PatchDim
from numcol.core.window import Shape
from numcol.runtime import arrays
from numcol.runtime.arrays import Array
from numcol.tiling import views
from numcol.tiling.grid import Box, Grid

RESULT = "func's result"


def read_result(returned: Any, name: str) -> Array:
    if arrays.is_tensor(returned) and returned.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{name} requires grad, which map_patches would lose: call it under torch.no_grad()")
    result = arrays.read(returned, name)
    dtypes.check_summable(name, result.dtype)
    return result


class Head(NamedTuple):
    """Under `reduce=None` a window is one pixel of the result, and all that it returns are its channels."""

    reduce: str | None
    patch_shape: Shape  # as it is returned
    patch_dtype: np.dtype
    layout: str  # of the result
    shape: Shape
    dims: tuple[PatchDim, ...]  # over the result: along N, and then each spatial axis
    crop: Shape  # of the halo, on each side of a returned patch

    @property
    def letters(self) -> str:
        return "N" + spatial_letters(self.layout)

    @property
    def channels(self) -> tuple[int, int]:
        """The lengths of G and C."""
        if self.reduce is None:
            return 1, math.prod(self.patch_shape)
        sizes = dict(zip(self.layout, self.shape, strict=True))
        return sizes.get("G", 1), sizes.get("C", 1)

    def layout_of(self, ndim: int) -> str | None:
        """Of a finished result with so many axes, if there can be one. Further axes are question marks."""
        bare = self.layout.replace("C", "")
        if self.reduce is None:
            return bare.ljust(ndim, "?") if ndim >= len(bare) else None
        return {len(bare): bare, len(bare) + 1: self.layout if "C" in self.layout else bare + "C"}.get(ndim)

    def key(self, box: Box, shape: Shape) -> tuple[slice, ...]:
        """The slices that take a box from a result of that shape."""
        runs = dict(zip(self.letters, box, strict=True))
        found = (
            runs.get(letter, range(size))
            for letter, size in zip(self.layout_of(len(shape)) or "", shape, strict=True)
        )
        return tuple(slice(run.start, run.stop) for run in found)

    def shape_of(self, box: Box, shape: Shape) -> Shape:
        return tuple(each.stop - each.start for each in self.key(box, shape))

    def standard(self, result: Array) -> Array:
        """Under `reduce=None` it must be contiguous."""
        if self.reduce is None:
            result = views.reshaped(result, (*result.shape[: len(self.layout) - 1], self.channels[1]))
        return views.standard(result, self.layout)

    def patches(self, batch: Array) -> Array:
        """In standard order, and without the halo. Under `reduce=None` a patch must be contiguous."""
        if self.reduce is None:
            ones = [1] * (len(self.dims) - 1)
            strides = 0, batch.dtype.itemsize, batch.strides[0], *[0] * len(ones)
            return views.restrided(batch, (*self.channels, batch.shape[0], *ones), strides)
        batch = views.standard(batch, "N" + self.layout.replace("N", ""))
        if not any(self.crop):
            return batch
        inside = (range(halo, halo + dim.kernel) for halo, dim in zip(self.crop, self.dims[1:], strict=True))
        return views.boxed(batch, (range(batch.shape[views.PLAIN]), *inside))


def _scaled(dim: PatchDim, halo: int, taps: int) -> tuple[PatchDim, int] | None:
    """The axis and its halo, if a patch with that halo comes back with so many taps."""
    given = dim.kernel + 2 * halo
    if taps == given:
        return dim, halo
    if not taps or dim.dilation > 1 or max(taps, given) % min(taps, given):
        return None
    if any(n * taps % given for n in (dim.kernel, halo, dim.stride * (dim.windows > 1), dim.first, dim.last)):
        return None
    size, kernel, stride, first, last, halo = (ceil_div(n * taps, given) for n in (*dim[:3], *dim[4:6], halo))
    return PatchDim(size, kernel, stride, 1, first, last, dim.windows), halo


def _by_window(grid: Grid, returned: Array) -> Head:
    dims = tuple(
        PatchDim(count, 1, 1, 1, skipped, skipped + max(dim.windows - 1, 0), dim.windows)
        for dim, skipped, count in zip(grid.dims, grid.skipped, grid.counts, strict=True)
    )
    first = "N" not in grid.layout
    shape = *grid.counts[first:], *returned.shape[1:]
    return Head(None, returned.shape[1:], returned.dtype, grid.letters[first:] + "C", shape, dims, ())


def head_of(grid: Grid, given: Shape, returned: Array, reduce: str | None, name: str) -> Head:
    """From the shape of a batch, and what was returned for it."""
    letters, spatial = grid.layout.replace("N", ""), grid.letters[1:]
    added = "C" * ("C" not in letters and len(returned.shape) == len(given) + 1)
    key = name.removeprefix(RESULT)
    problem = f"func was given a batch of shape {given} and returned one of shape {returned.shape}"
    problem += key and f" as {key}"
    if returned.shape[:1] != given[:1]:
        raise ValueError(f"{problem}: it must return one entry for each patch")
    if reduce is None:
        return _by_window(grid, returned)
    if len(returned.shape) != len(given) + len(added):
        raise ValueError(
            f"{problem}: it must return a patch for each, with the axes {letters!r}, unless reduce is None"
        )
    if reduce in ("min", "max") and dtypes.is_complex(returned.dtype):
        raise TypeError(
            f"reduce={reduce!r} needs real numbers, which have an order; {name} is {returned.dtype}"
        )
    made = dict(zip(letters + added, returned.shape[1:], strict=True))
    if "G" in letters and made["G"] != given[1 + letters.index("G")]:
        raise ValueError(f"{problem}: it must keep the number of groups")
    is_cropped = all(made[letter] == dim.kernel for letter, dim in zip(spatial, grid.dims[1:], strict=True))
    dims, crop = [grid.dims[0]], []
    for letter, dim, halo in zip(spatial, grid.dims[1:], grid.halo[1:], strict=True):
        if (found := _scaled(dim, 0 if is_cropped else halo, made[letter])) is None:
            raise ValueError(
                f"{problem}: unless that has kernel_size, it may scale axis {letter} only by a whole factor, "
                f"without dilation, and shrink it only by one that divides the stride, {dim.stride}, the "
                f"halo, {halo}, and the places of the first and the last patch, {dim.first} and {dim.last}"
            )
        dims.append(found[0])
        crop.append(found[1])
    made |= {letter: dim.size for letter, dim in zip(grid.letters, dims, strict=True)}
    layout = grid.layout + added
    shape = tuple(made[letter] for letter in layout)
    return Head(reduce, returned.shape[1:], returned.dtype, layout, shape, tuple(dims), tuple(crop))
