"""The fused kernel, with its tiles shrunk so that small images get many, and with nothing to fall back on."""

import contextlib

import numpy as np
import pytest

import numcol
from numcol.core.tiles import Unsuitable
from numcol.cpu import backend
from numcol.cpu.runtime import threads
from numcol.cpu.separable import chunks, planner, stages, tiling
from numcol.ops.separable import passes
from numcol.runtime import dispatch
from tests.support import conv_checks, separable
from tests.support.cases import assert_same_bits, pick
from tests.support.conv_problems import random_values

SMALL_TILES = [
    (tiling, "_PASSAGES", [(256, 1), (2048, 100), (np.inf, 10_000)]),
    (tiling, "_SMALL_CYCLES", 0),
    (threads, "_BYTES_PER_THREAD", 256),
    (stages, "_GROUP_BYTES", 1024),
]
_GUARD = 1 << 16


class Declined(Exception):
    pass


def decline(*_):
    raise Declined


@contextlib.contextmanager
def forced(*settings):
    """The scratch memory starts as NaN, and has a guard band after what the plan asked for."""
    launcher = threads.launcher

    def guarded(kernel, table, size, *rest):
        launch = launcher(kernel, table, size + _GUARD, *rest)

        def run(*arguments):
            threads._scratch.grow(threads.available() * (size + 2 * _GUARD))
            threads._scratch.memory[:] = 255
            launch(*arguments)
            start = threads._scratch.address - threads._scratch.memory.ctypes.data + size
            assert (threads._scratch.memory[start : start + _GUARD] == 255).all()

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backend.PATHS, "conv", [planner.dense, decline])
        patch.setattr(passes, "one_axis_at_a_time", decline)
        patch.setattr(planner, "_pays", lambda *_: True)
        patch.setattr(threads, "launcher", guarded)
        for setting in settings:
            patch.setattr(*setting)
        dispatch.forget_plans()
        try:
            yield
        finally:
            dispatch.forget_plans()


@pytest.mark.parametrize("function", [numcol.conv_separable, separable.as_dense])
@pytest.mark.parametrize("dtypes", ["float32 float32", "uint8 float32", "float64 float64", "int16 int64"])
def test_random_calls(rng, request, function, dtypes):
    wanted, taken = request.config.getoption("--geometries") or 30, 0
    dtype, weight_dtype = dtypes.split()
    while taken < wanted:
        rank = pick(rng, [1, 2, 2, 2, 3])
        longest = pick(rng, [[5, 80, 700], [3, 9, 40], [3, 4, 6]][rank - 1])
        image, weights, options = separable.draw(
            rng, pick(rng, [100, 5000, 30_000]), longest, rank, dtype, weight_dtype
        )
        weights = [
            taps // 2**12 if weight_dtype == "int64" and taps is not None else taps for taps in weights
        ]
        if function is separable.as_dense and {*"GC"} <= {*options["layout"]}:
            continue
        with forced(*SMALL_TILES * (rng.random() < 0.7)), contextlib.suppress(Declined):
            separable.check(rng, image, weights, options, function)
            taken += 1


def test_the_bits_do_not_depend_on_the_tiles(rng):
    for shape, length in ((90, 300), 7), ((70, 40, 3), 19), ((80, 700), 70):
        image, weights = random_values(rng, shape), [random_values(rng, length)] * 2
        options = {"padding": "same", "pad_mode": "reflect", "layout": "HWC"[: len(shape)]}
        for function in numcol.conv_separable, separable.as_dense:
            with forced():
                whole = function(image, weights, **options)
                corner = function(image[: length + 1, : length + 2], weights, layout=options["layout"])
            with forced(*SMALL_TILES):
                assert_same_bits(function(image, weights, **options), whole)
            assert_same_bits(corner, whole[(length - 1) // 2 :, (length - 1) // 2 :][:2, :3])


@pytest.mark.parametrize("length", [2, 3, 8, 21, chunks.PLAIN_TERMS + 3])
def test_folded_weights(rng, length):
    """Symmetric or not, and with pixels so large that two of them overflow."""
    for height, stride in (length + 20, 1), (length + 1, 1), (length + 30, 2):
        taps, image = random_values(rng, length) / np.float32(4 * length), random_values(rng, (height, 100))
        image[:, 5], image[0, 50] = 3e38, np.nan
        for weights in (taps, None), (taps + taps[::-1], None):
            with forced((stages, "_FOLDS", True), (stages, "_LEAST_FOLDED", 2)):
                separable.check(rng, image, weights, {"layout": "HW", "stride": (stride, 1)})


def test_each_group_has_its_own_filter(rng):
    image, weight, bias = (random_values(rng, shape) for shape in [(2, 3, 20, 40), (3, 1, 5, 7), 3])
    with forced(*SMALL_TILES):
        result = numcol.conv(image, weight, bias, groups=3, padding=2)
    conv_checks.assert_close(
        result, *conv_checks.expect("conv", image, weight, bias, groups=3, padding=2, layout="NCHW")
    )


def test_one_axis_at_a_time(rng, monkeypatch):
    """The way of the plans that the fused kernel refuses."""

    def refuse(plan):
        raise Unsuitable

    monkeypatch.setitem(backend.PATHS, "conv_separable", [refuse])
    dispatch.forget_plans()
    for _ in range(20):
        separable.check(rng, *separable.draw(rng, 2000))
    dispatch.forget_plans()
