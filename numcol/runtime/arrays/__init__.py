"""Foreign arrays in and out. To add a library, write its `Library` and name its array class below."""

import contextlib
import importlib
import math
import sys
from typing import Any

import numpy as np

from numcol.core import dtypes, floors
from numcol.internals.numba import SIMULATED_ARRAY
from numcol.runtime.arrays.base import HOST, Array, Library
from numcol.runtime.arrays.numpy import NUMPY

# (their module, their class, our module, its Library). A library counts only once the user has imported it.
_KNOWN = (
    ("torch", "Tensor", "torch", "LIBRARY"),
    ("cupy", "ndarray", "cupy", "LIBRARY"),
    ("jax", "Array", "jax", "LIBRARY"),
    ("jax.core", "Tracer", "jax", "LIBRARY"),
    (*SIMULATED_ARRAY, "numba", "SIMULATED"),
)


class _AsTheyAre(Library):
    def view(self, value: Any, name: str) -> Array:
        return value


class _Labelled(Library):
    def view(self, value: Any, name: str) -> Array:
        return view(data_of(value, name), name)


AS_THEY_ARE = _AsTheyAre()
_libraries: dict[type, Library] = {np.ndarray: NUMPY, Array: AS_THEY_ARE}
_PLAUSIBLE_BYTES = 1 << 30


def _library_of(value: Any, name: str) -> Library:
    for theirs, kind, ours, attribute in _KNOWN:
        if isinstance(value, getattr(sys.modules.get(theirs), kind, ())):
            if theirs in floors.FLOORS:
                floors.require(theirs)
            library: Library = getattr(importlib.import_module(f"{__name__}.{ours}"), attribute)
            return _libraries.setdefault(type(value), library)
    if is_xarray(value):
        return _libraries.setdefault(type(value), _Labelled())
    if hasattr(value, "__cuda_array_interface__"):
        library = importlib.import_module(f"{__name__}.numba").LIBRARY
        return library
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{name} must be in memory; got a Dask collection: call its compute() first. A call is lazy "
            "only where its image or cols is a Dask array, and never for conv_transpose or conv's gradients"
        )
    return NUMPY


def register(kind: type, library: Library) -> None:
    """For an array class of numcol's own."""
    _libraries[kind] = library


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def own_dtype(value: Any, dtype: np.dtype) -> np.dtype:
    """What an array's library has in place of a dtype: in JAX's 32-bit mode, a narrower one."""
    is_jax = isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
    return _library_of(value, "image").default_dtype(dtype) if is_jax else dtype


def is_dask(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def xarray_classes() -> tuple[type, ...]:
    xarray = sys.modules.get("xarray")
    return tuple(getattr(xarray, name) for name in ("DataArray", "Dataset") if hasattr(xarray, name))


def is_xarray(value: Any) -> bool:
    return "xarray" in sys.modules and isinstance(value, xarray_classes())


def refuse_dataset(value: Any, name: str) -> None:
    if isinstance(value, getattr(sys.modules.get("xarray"), "Dataset", ())):
        raise TypeError(f"{name} must be one array; got a Dataset: pass one of its variables, or use its map")


def data_of(value: Any, name: str) -> Any:
    """The array inside a DataArray, which is loaded if it lies in a file. Any other value stays as it is."""
    if not is_xarray(value):
        return value
    from numcol.internals.xarray import is_in_file

    refuse_dataset(value, name)
    if name.startswith("out") and is_in_file(value):
        raise TypeError(
            f"{name} is a DataArray that lies in a file, to which xarray does not write: load() it, "
            "or give map_patches the Zarr or HDF5 array itself"
        )
    return value.data


def is_stored(value: Any) -> bool:
    """Whether it is an array that gives its values only by slicing. pandas slices by label."""
    known = tuple(getattr(sys.modules.get(theirs), kind, ()) for theirs, kind, *_ in _KNOWN)
    in_memory = "__array_function__", "__dlpack__", "__array_interface__", "__cuda_array_interface__", "iloc"
    return (
        not isinstance(value, known + xarray_classes())
        and not any(hasattr(value, name) for name in in_memory)
        and all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))
    )


def view(value: Any, name: str) -> Array:
    """An argument as it lies in memory."""
    return (_libraries.get(type(value)) or _library_of(value, name)).view(value, name)


def read(value: Any, name: str) -> Array:
    """An input, in the machine's byte order."""
    array = (_libraries.get(type(value)) or _library_of(value, name)).view(value, name)
    if array.dtype.isnative:
        return array
    if array.library is not NUMPY:
        raise TypeError(f"{name} must be in native byte order unless it is a NumPy array; got {array.dtype}")
    return NUMPY.view(array.owner.astype(array.dtype.newbyteorder("=")), name)


def _most_bytes(device: int) -> int:
    """More than this cannot be filled, though a system that overcommits would promise it."""
    if device == HOST:
        with contextlib.suppress(OSError, KeyError, ValueError), open("/proc/meminfo") as lines:
            kibibytes = dict(line.split()[:2] for line in lines)
            return (int(kibibytes["MemTotal:"]) + int(kibibytes["SwapTotal:"])) << 10
    return 1 << 44


def _no_room(what: str, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> MemoryError:
    size = math.prod(shape) * dtype.itemsize
    return MemoryError(
        f"{what}, {dtype} of shape {shape}, needs {size:,} bytes ({size / 2**30:,.1f} GiB), "
        f"more than {like.where} can give: use a smaller kernel_size, a larger stride or fewer images"
    )


def check_room(what: str, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> None:
    size = math.prod(shape) * dtype.itemsize
    if size > _PLAUSIBLE_BYTES and size > _most_bytes(like.device):
        raise _no_room(what, shape, dtype, like)


def allocate(shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
    """A result of the same kind as `like`, on its device. `check_room` comes first."""
    try:
        return like.library.empty(shape, dtype, like)
    except MemoryError as error:
        raise _no_room("the result", shape, dtype, like) from error.__cause__


def check_out(shape: tuple[int, ...], dtype: np.dtype, like: Array, out: Array) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {out.shape}")
    if (dtypes.native(out.dtype) if out.device == HOST else out.dtype) != dtype:
        raise TypeError(f"out must have dtype {dtype}; got {out.dtype}")
    if out.device != like.device:
        raise ValueError(f"out must be on {like.where}, like the input; got an array on {out.where}")
    out.library.check_writable(out, "out")
    # Taken by stride, each axis must leap over all those inside it. Broadcast and sliding views do not.
    covered = out.dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < covered and 0 not in out.shape:
            raise ValueError(
                f"out must have memory of its own for every element; "
                f"got shape {out.shape} with strides {out.strides}"
            )
        covered += (size - 1) * stride
