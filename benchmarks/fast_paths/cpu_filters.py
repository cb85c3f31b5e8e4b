"""The fast paths of separable and dense filters on the CPU."""

import functools
import sys
from unittest import mock

import numpy as np

import numcol
from benchmarks.devices import Device
from benchmarks.fast_paths import Case, FastPath, fastmath
from benchmarks.timing import Call
from numcol.cpu import backend
from numcol.cpu.separable import planner, stages, tiling

_PHOTO, _VOLUME = (2048, 2048), (128, 128, 128)


def _case(
    shape: tuple[int, ...], dtype: str, width: int, axes: int | None = None, dense: bool = False
) -> Case:
    """A box along the first `axes`."""

    def make(device: Device) -> Call:
        image = (np.random.default_rng(0).random(shape) * 255).astype(dtype)
        options = {"padding": "same", "pad_mode": "reflect", "out": np.empty(shape, np.float32)}
        if dense:
            return functools.partial(numcol.conv, image, np.ones([width] * len(shape), np.float32), **options)
        weights = [
            np.ones(width, np.float32) if at < (axes or len(shape)) else None for at in range(len(shape))
        ]
        return functools.partial(numcol.conv_separable, image, weights, **options)

    return Case(f"{'conv' if dense else 'conv_separable'} {len(shape)}-D {dtype} {width}", make)


PATHS = [
    FastPath(
        "fused axes",
        lambda: mock.patch.dict(backend.PATHS, conv_separable=[]),
        [_case(_PHOTO, "uint8", 9), _case(_VOLUME, "float32", 9)],
    ),
    FastPath(
        "dense filters",
        lambda: mock.patch.object(planner, "_pays", lambda *_: False),
        [_case(_PHOTO, "float32", 9, dense=True), _case((1 << 20,), "float32", 255, dense=True)],
    ),
    FastPath(
        "folded weights",
        lambda: mock.patch.object(stages, "_LEAST_FOLDED", sys.maxsize),
        [_case((1024, 1024), "uint8", width, axes=1) for width in (65, 161, 401)],
        lambda: None if stages._FOLDS else "not AMD's",
    ),
    FastPath(
        "arrays in place",
        lambda: mock.patch.object(stages.StagePlanner, "can_address", lambda *_: False),
        [_case((2000, 2000), "float32", 5), _case((1 << 22,), "float32", 9)],
    ),
    FastPath(
        "late padding",
        lambda: mock.patch.object(tiling._Tiler, "pads_late", lambda *_: [False] * 3),
        [_case(_VOLUME, "float32", 65)],
    ),
    *fastmath.ON_CPU,
]
