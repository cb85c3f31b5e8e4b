"""Dask arrays in, lazy ones out: each task is a call in memory on a block. These modules import Dask."""
