"""Calls whose window is a dict by dimension name. xarray is imported only once a DataArray has been seen.

A function here that has the name of a public one takes that as its first argument, and calls it on plain
arrays.
"""

from numcol.interop.xarray.filters import conv_separable, map_windows, reduce_windows
from numcol.interop.xarray.patches import map_patches
from numcol.interop.xarray.regions import unloaded

__all__ = ["conv_separable", "map_patches", "map_windows", "reduce_windows", "unloaded"]
