"""The sum of the weights on each pixel of a box. It is zero where no patch serves."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from numcol.core.patch_dim import PatchDim
from numcol.ops.blend.plan import Piece
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import views
from numcol.tiling.grid import Box, lengths
from numcol.tiling.kernels import Blender, Filler, Method, Shares
from numcol.tiling.site import Site
from numcol.tiling.weights import Weights, axis_shares

_HOST_STRIP_BYTES, _GPU_STRIP_BYTES = 2 << 20, 32 << 20
_NARROWEST = 8


class Product:
    """Where the weights are a product and every window is run, the shares are a product too."""

    def __init__(self, site: Site, weights: Weights, dims: Sequence[PatchDim], dtype: np.dtype) -> None:
        self.site, self.dtype, self.scale = site, dtype, weights.tapers[0]
        self.along = [
            functools.lru_cache(8)(functools.partial(axis_shares, dim, taper))
            for dim, taper in zip(dims[1:], weights.tapers[1:], strict=True)
        ]

    def over(self, box: Box) -> Iterator[tuple[Box, Shares]]:
        *outer, inner = (shares(run) for shares, run in zip(self.along, box[1:], strict=True))
        rows = functools.reduce(np.multiply.outer, outer, self.scale)[..., None]
        yield box, Shares(*(self.site.table(each.astype(self.dtype)) for each in (rows, inner)))


class Summed:
    """Otherwise they are the blend of patches of ones, a strip at a time."""

    def __init__(
        self, site: Site, weights: Weights, dims: Sequence[PatchDim], dtype: np.dtype, chosen: Array | None,
        largest: Sequence[int], covers: bool,
    ) -> None:  # fmt: skip
        self.room = (_HOST_STRIP_BYTES if site.device == HOST else _GPU_STRIP_BYTES) // dtype.itemsize
        # Where only some windows are run, boxes may be narrow, and their strips the higher.
        self.rows = min(self._height(largest) * (1 if chosen is None else _NARROWEST), largest[1])
        self.strip = site.empty((1, 1, 1, self.rows, *largest[2:]), dtype)
        self.blender = Blender(site, Method("sum", weights, covers), dims, self.strip, chosen)
        self.site, self.chosen, self.covers = site, chosen, covers
        row = site.table(np.ones(dims[-1].kernel, dtype))
        self.one, kernel = views.reshaped(row, ()), [dim.kernel for dim in dims]
        self.ones = views.restrided(row, (1, 1, *kernel), (*[0] * (len(dims) + 1), dtype.itemsize))
        self.windows = range(1), *(range(dim.windows) for dim in dims[1:])
        self.clear = Filler(site, bytes(dtype.itemsize), dtype)

    def _height(self, extents: Sequence[int]) -> int:
        return max(self.room // max(math.prod(extents[2:]), 1), 1)

    def over(self, box: Box) -> Iterator[tuple[Box, Shares]]:
        every = Piece(0, math.prod(lengths(self.windows)), 0, self.chosen is not None)
        rows = min(self._height(lengths(box)), self.rows)
        for top in range(0, len(box[1]), rows):
            strip = range(1), box[1][top : top + rows], *box[2:]
            shares = views.boxed(self.strip, strip, strip)
            if not self.covers:
                self.clear(shares)
            self.blender.add(self.ones, every, self.chosen, self.windows, strip, self.strip, strip)
            yield (box[0], *strip[1:]), Shares(self.one, shares)
