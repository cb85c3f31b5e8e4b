"""Calls whose window is a dict by dimension name. xarray is imported only once a DataArray has been seen.

Each function here takes the public function of its name, and calls that on plain arrays.
"""

from numcol.interop.xarray.filters import conv_separable, map_windows, reduce_windows
from numcol.interop.xarray.patches import map_patches

__all__ = ["conv_separable", "map_patches", "map_windows", "reduce_windows"]
