"""JAX's arrays. Imported only once one has been seen.

JAX shows its stream to nobody, so a call waits for its input, and for its own work before it returns.
Its tracers take another way: see `interop.jax`.
"""

from typing import Any

import jax
import numpy as np

from numcol.core.axes import ordered_strides
from numcol.core.errors import Traced, on_amd
from numcol.cuda.runtime import driver
from numcol.internals.numpy import address_of
from numcol.runtime.arrays.base import HOST, Array, Library
from numcol.runtime.arrays.numpy import NUMPY, empty_aligned


def check_elements(value: Any, name: str, is_packed: bool) -> None:
    if not isinstance(value.dtype, np.dtype) or value.dtype == jax.dtypes.float0:
        raise TypeError(f"{name} must hold numbers; got dtype {value.dtype}")
    if is_packed and jax.dtypes.itemsize_bits(value.dtype) < 8:
        raise TypeError(f"{name} must have whole bytes as elements; JAX packs {value.dtype} in its buffers")


def check_dtype(dtype: np.dtype) -> None:
    """Of a result."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"dtype {dtype} needs JAX's 64-bit mode: set jax_enable_x64")


class Jax(Library):
    waits = True

    def view(self, value: Any, name: str) -> Array:
        if isinstance(value, jax.core.Tracer):
            raise Traced.of(name, "pass a concrete array, or make this call outside of the transformation")
        device, *others = value.devices()
        check_elements(value, name, device.platform != "cpu")
        if others or device.platform not in ("cpu", "gpu"):
            raise ValueError(
                f"{name} must be on one CPU or CUDA device; got {value.devices()}. "
                "For an array on several, call this under jax.shard_map or jax.jit"
            )
        value.block_until_ready()
        if device.platform == "cpu":
            host = NUMPY.view(np.asarray(value), name)
            return Array((value, host.owner), self, host.address, host.shape, host.strides, host.dtype, HOST)
        if "rocm" in device.client.platform_version.lower():
            raise on_amd(name, f"numpy.asarray({name})")
        strides = ordered_strides(value.shape, value.format.layout.major_to_minor, value.dtype.itemsize)
        address = value.unsafe_buffer_pointer()
        return Array((value,), self, address, value.shape, strides, value.dtype, device.local_hardware_id)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        check_dtype(dtype)
        (device,) = like.owner[0].devices()
        if like.device != HOST:
            try:
                return self.view(jax.numpy.empty(shape, dtype, device=device), "result")
            except jax.errors.JaxRuntimeError as error:
                raise MemoryError from error
        host = empty_aligned(shape, dtype)  # JAX takes over such memory, and copies any other
        return Array((device, host), self, address_of(host), shape, host.strides, dtype, HOST)

    def check_writable(self, array: Array, name: str) -> None:
        raise TypeError(f"{name} must be writable; got a JAX array, which is immutable")

    def default_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    def stream(self, array: Array) -> int:
        return driver.PER_THREAD_STREAM

    def export(self, array: Array) -> Any:
        if array.device == HOST:
            device, host = array.owner
            return jax.device_put(host, device, may_alias=True)
        driver.synchronize(array.device, self.stream(array))
        return array.owner[0]


LIBRARY = Jax()
