"""The fast paths of numcol.compat.torch, on both devices."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import numba
import torch

from benchmarks.devices import Device
from benchmarks.fast_paths import HOST_TIME, Case, FastPath
from benchmarks.timing import Call
from numcol.compat import torch as ours
from numcol.interop.torch import lookup, prepared, prepared_conv, prepared_windows


def _tensors(device: Device, size: int) -> list[torch.Tensor]:
    return [torch.randn(shape, device=device.name) for shape in ((2, 32, size, size), (32, 32, 3, 3))]


def _small_conv(device: Device) -> Call:
    return functools.partial(ours.conv2d, *_tensors(device, 4))


def _small_pool(device: Device) -> Call:
    return functools.partial(ours.max_pool2d, _tensors(device, 4)[0], 2)


def _between_operators(device: Device) -> Call:
    image, weight = _tensors(device, 56)
    return lambda: ours.conv2d(image.relu(), weight).relu()


@contextlib.contextmanager
def _unprepared() -> Iterator[None]:
    with (
        mock.patch.object(prepared_conv, "call", lambda *arguments: None),
        mock.patch.object(prepared_windows, "call", lambda *arguments: None),
    ):
        yield


def _shares_openmp() -> str | None:
    numba.get_num_threads()  # starts its pool
    return "Numba's pool is OpenMP too" if numba.threading_layer() == "omp" else None


_SMALL = [Case("conv2d on 4x4", _small_conv, HOST_TIME), Case("max_pool2d on 4x4", _small_pool, HOST_TIME)]
ON_GPU = [
    FastPath("compat.torch: prepared calls", _unprepared, _SMALL),
    FastPath(
        "compat.torch: guards", lambda: mock.patch.object(lookup, "guard_of", lambda tensors: None), _SMALL
    ),
]
ON_CPU = [
    *ON_GPU,
    FastPath(
        "compat.torch: PyTorch's threads",
        lambda: mock.patch.object(prepared, "on_pytorchs_threads", lambda call, *given: call(*given)),
        [Case("conv2d between two relus", _between_operators)],
        _shares_openmp,
    ),
]
