"""Whether a DataArray still lies in its file. xarray's public attributes find that out only by reading it."""

import sys
from typing import Any

from numcol.internals import holds


def _from_storage(array: Any) -> bool:
    variable = array.variable
    # Arrays of other libraries, such as Dask's and CuPy's, do not count as in memory either.
    is_foreign = any(hasattr(variable._data, name) for name in ("__array_function__", "__array_namespace__"))
    return not (variable._in_memory or is_foreign)


def _from_encoding(array: Any) -> bool:
    """Also true once it has been loaded."""
    return array.chunks is None and bool({"source", "preferred_chunks"} & array.encoding.keys())


def _storage_is_known() -> bool:
    xarray = sys.modules["xarray"]
    loaded = xarray.DataArray([1, 2])
    unread = xarray.DataArray(xarray.Variable("x", xarray.core.indexing.LazilyIndexedArray(loaded.data)))
    return _from_storage(unread) and not _from_storage(loaded)


is_in_file = _from_storage if holds(_storage_is_known) else _from_encoding
