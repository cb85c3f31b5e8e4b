"""One view of every library's arrays, and what numcol asks of a library."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

HOST = -1  # any other device is a CUDA ordinal
_MOST_ALIGNMENT = 16


@functools.lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """From the first element to the first byte, and to the one past the last. Of an empty array, zeros."""
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


class Array:
    """Strided memory, with the object that keeps it alive. Strides are in bytes."""

    __slots__ = ("address", "device", "dtype", "library", "owner", "shape", "strides")

    def __init__(
        self,
        owner: Any,
        library: "Library",
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype,
        device: int,
    ) -> None:
        self.owner = owner
        self.library = library
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.device = device

    @property
    def where(self) -> str:
        return "cpu" if self.device == HOST else f"cuda:{self.device}"

    @property
    def alignment(self) -> int:
        """The largest power of two, up to the most that a plan takes note of, that divides its address."""
        bits = self.address | _MOST_ALIGNMENT
        return bits & -bits

    def signature(self) -> tuple[Any, ...]:
        """All that a check or a plan can learn of it, but whether it may be written and what it overlaps."""
        bits = self.address | _MOST_ALIGNMENT
        return self.library, bits & -bits, self.shape, self.strides, self.dtype, self.device

    def overlaps(self, other: "Array") -> bool:
        low, high = _reach(self.shape, self.strides, self.dtype.itemsize)
        other_low, other_high = _reach(other.shape, other.strides, other.dtype.itemsize)
        return low - other_high < other.address - self.address < high - other_low and high > 0 < other_high

    def numpy(self) -> np.ndarray:
        """The same memory as a NumPy array, which must not be read unless it is on the host."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)


class Library:
    """How to read, make and return one library's arrays. `name` is the argument's, for errors."""

    simulated = False  # whether its arrays stand for GPU arrays in the CUDA simulator
    own_streams = False  # whether each array has a stream, or all share a current one
    idle = False  # whether no work is ever left queued for its arrays
    waits = False  # whether it expects work on its arrays to be over when a call returns

    def view(self, value: Any, name: str) -> Array:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        """A new contiguous array on the device of `like`."""
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array | None:
        """As `empty`, if the system can supply zeros that cost nothing until they are touched."""
        return None

    def check_writable(self, array: Array, name: str) -> None:
        """Raises unless the array may be written."""

    def default_dtype(self, dtype: np.dtype) -> np.dtype:
        """The library's counterpart of a dtype that the user did not choose."""
        return dtype

    def stream(self, array: Array) -> int:
        """The CUDA stream on which work on a GPU array belongs."""
        raise NotImplementedError

    def export(self, array: Array) -> Any:
        """What the user gets for a new array, once the work that fills it is queued."""
        return array.owner

    def mark_written(self, array: Array) -> None:
        """Tells the library that an existing array has changed."""
