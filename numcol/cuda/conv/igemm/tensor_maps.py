"""Tensor maps, which describe an array to Hopper's TMA."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numcol.cuda.conv.records import FILTER_BLOCK, LINE, Source
from numcol.cuda.runtime import driver
from numcol.cuda.twins import tma
from numcol.ops.conv.plan import Pass, View

MAP_WORDS = 16
LOADER_THREADS = 64  # a producer warp for each factor
_MOST_STRIDE = 8  # the driver's limit
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by rank; also those of a tap's offset


def maps_at(end: int) -> int:
    """A table's maps follow its records, on a multiple of 64 bytes."""
    return end + -end % 8


class TensorMap(NamedTuple):
    """The driver's arguments, innermost axes first. With `corners` the mode is im2col, and `box` is
    (channels, windows)."""

    source: Source
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of all axes but the first
    box: tuple[int, ...]
    steps: tuple[int, ...]  # between the elements or windows that are loaded
    swizzle: int = LINE
    corners: tuple[tuple[int, ...], ...] = ()  # the first window from the start, and the last from the end

    def if_possible(self) -> "TensorMap | None":
        return self if all(0 < step < 2**40 and step % 16 == 0 for step in self.tensor(0).strides) else None

    def encode(self, words: Sequence[int]) -> bytes:
        return _encoded(self, words[self.source.slot])

    def simulated(self, words: Sequence[int]) -> tma.Map:
        encode: Callable[..., tma.Map] = tma.encode_im2col if self.corners else tma.encode_tiled
        return encode(self.tensor(words[self.source.slot]), *self.corners, self.box, self.steps, self.swizzle)

    def tensor(self, address: int) -> tma.Tensor:
        sizes = zip(self.shape[1:], self.strides, strict=True)
        strides = [stride if size > 1 else 16 for size, stride in sizes]
        return tma.Tensor(self.itemsize, address + self.source.start, self.shape, strides)


@functools.lru_cache(maxsize=8192)  # a training step has up to nine for each layer
def _encoded(described: TensorMap, address: int) -> bytes:
    cuda, tensor, (*_, box, steps, swizzle, corners) = driver.api(), described.tensor(address), described
    array = (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.itemsize}"),
        len(tensor.shape),
        tensor.address,
        *([*map(cuda.cuuint64_t, values)] for values in (tensor.shape, tensor.strides)),
    )
    manner = (
        [*map(cuda.cuuint32_t, steps)],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if corners:
        made = cuda.cuTensorMapEncodeIm2col(*array, *map(list, corners), *box, *manner)
    else:
        made = cuda.cuTensorMapEncodeTiled(*array, [*map(cuda.cuuint32_t, box)], *manner)
    encoded = driver.check(made)
    return ctypes.string_at(encoded.getPtr(), 8 * MAP_WORDS)


def has_one_row_of_channels(view: View) -> bool:
    return view.shape[1] == 1 or view.strides[1] == view.shape[2] * view.dtype.itemsize


def windows(view: View, source: Source, dims: Pass, box_bytes: int, count: int) -> TensorMap | None:
    """The im2col map whose box is `box_bytes` of the channels of `count` windows."""
    (batch, groups, channels, *sizes), itemsize = view.shape, view.dtype.itemsize
    bits = _CORNER_BITS.get(len(dims))
    lower = tuple(-dim.before for dim in dims)
    upper = tuple(
        (c.windows - 1) * c.stride - c.before + 1 - size for c, size in zip(dims, sizes, strict=True)
    )
    if (
        not bits
        or view.alignment % 16
        or not has_one_row_of_channels(view)
        or any(not -(1 << bits - 1) <= corner < 1 << bits - 1 for corner in lower + upper)
        or any(c.stride > _MOST_STRIDE or (c.kernel - 1) * c.dilation >= 1 << bits - 1 for c in dims)
    ):
        return None
    corners, steps = (lower[::-1], upper[::-1]), (1, *(dim.stride for dim in dims[::-1]), 1)
    shape, strides = (groups * channels, *sizes[::-1], batch), (*view.strides[:2:-1], view.strides[0])
    box = box_bytes // itemsize, count
    return TensorMap(source, itemsize, shape, strides, box, steps, box_bytes, corners).if_possible()


def interleaved(filters: TensorMap) -> TensorMap:
    """From the map of a matrix, one that loads its rows in the order of `loader_device.interleaved`."""
    (depth, rows), (pitch,), (width, count) = filters.shape, filters.strides, filters.box
    shape, box = (depth, 2, 4, 4, rows // FILTER_BLOCK), (width, 2, 4, 4, count // FILTER_BLOCK)
    strides = pitch, 8 * pitch, 2 * pitch, FILTER_BLOCK * pitch
    return filters._replace(shape=shape, strides=strides, box=box, steps=(1,) * 5)
