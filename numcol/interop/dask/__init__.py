"""Dask arrays in, lazy ones out: each task is an in-memory call on a block. Nothing else imports Dask."""

from numcol.interop.dask.columns import col2im, im2col
from numcol.interop.dask.convolution import conv
from numcol.interop.dask.inputs import outline
from numcol.tiling.lazy import map_patches

__all__ = ["col2im", "conv", "im2col", "map_patches", "outline"]
