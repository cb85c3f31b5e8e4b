"""What `fastmath` chooses for large windows, on either device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest import mock

import numpy as np
import torch

import numcol
from benchmarks.devices import Device
from benchmarks.fast_paths import Case, FastPath
from benchmarks.timing import Call
from numcol.cpu.conv.fft import planner, slabs
from numcol.ops.conv import costs

_PHOTO = 2048, 2048


def _case(shape: tuple[int, ...], width: int, rank: int = 0, layer: bool = False) -> Case:
    """The weight is a sum of `rank` positive terms, or else noise."""

    def make(device: Device) -> Call:
        rng = np.random.default_rng(0)
        noise = rng.standard_normal([width] * len(shape))
        values = rng.random((width, rank)) @ rng.random((rank, width)) if rank else noise
        image, weight = (
            device.for_numcol(torch.tensor(each, dtype=torch.float32, device=device.name))
            for each in (rng.random(shape), values)
        )
        options = {"layout": "DHW"[-len(shape) :], "fastmath": True}
        made = numcol.Conv(weight, **options) if layer else None
        return lambda: made(image) if made else numcol.conv(image, weight, **options)

    label = f"{'Conv' if layer else 'conv'} {'x'.join(map(str, shape))} {width}"
    return Case(label + f" rank={rank}" * bool(rank), make, tolerance=1e-4)


def _setting(owner: object, name: str, value: object) -> Callable[[], AbstractContextManager[object]]:
    return lambda: mock.patch.object(owner, name, value)


_FFT = FastPath(
    "fastmath: FFT",
    _setting(costs, "prefers_fft", lambda *_: False),
    [_case(_PHOTO, 63), _case((1 << 22,), 4001), _case((128,) * 3, 15)],
)
_NO_TERMS = _setting(costs, "affordable_terms", lambda *_: 0)
ON_CPU = [
    _FFT,
    FastPath("fastmath: summed rows", _setting(costs, "_SUMMED_PRODUCTS", 1e9), [_case(_PHOTO, 35)]),
    FastPath("fastmath: separable terms", _NO_TERMS, [_case(_PHOTO, 9, rank=1), _case(_PHOTO, 31, rank=2)]),
    FastPath(
        "fastmath: remembered spectra", _setting(planner, "_REMEMBERED_BYTES", 0), [_case((768, 768), 255)]
    ),
    FastPath("fastmath: slabs", _setting(slabs, "_LEAST_SLABS", 1 << 62), [_case((640, 640), 255)]),
]
ON_GPU = [_FFT, FastPath("fastmath: separable term", _NO_TERMS, [_case(_PHOTO, 31, rank=1, layer=True)])]
