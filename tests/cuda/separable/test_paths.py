"""The GPU's separable and dense filters, real or simulated. Each case names what its kernels must have."""

import numpy as np
import pytest

import numcol
from numcol.cuda import paths, simulator
from numcol.cuda.separable import forms, passes, shared_filter, toeplitz
from numcol.runtime import dispatch
from tests.support import conv_checks, separable
from tests.support.cases import PAD_MODES, Guarded
from tests.support.conv_problems import random_values
from tests.support.cuda.filter_launches import features

pytestmark = pytest.mark.parametrize("backend", ["simulator", "cuda"])


@pytest.fixture(autouse=True)
def launches(backend, request, monkeypatch):
    """Leaves only these paths, for problems of any size, and lists what they launch."""
    if backend == "cuda":
        request.getfixturevalue("gpu")
    made = []

    def recorded(path):
        def record(*arguments):
            schedule = path(*arguments)
            made.extend(schedule.launches)
            return schedule

        return [record]

    monkeypatch.setitem(paths.PATHS, "conv", recorded(shared_filter.conv))
    monkeypatch.setitem(paths.PATHS, "conv_separable", recorded(passes.schedule))
    monkeypatch.setattr(shared_filter, "_check_gains", lambda *_: None)
    monkeypatch.setattr(simulator.Simulator, "conv_limits", simulator.LIMITS)
    dispatch.forget_plans()
    yield made
    dispatch.forget_plans()


def image_of(rng, shape, layout, backend, dtype="float32"):
    """A real GPU gets several tiles along each spatial axis, and rows that are aligned alike."""
    more = 0 if backend == "simulator" else [1 << 17, 304, 48, 16][sum(c not in "NGC" for c in layout) - 1]
    return random_values(
        rng, [size + more * (c not in "NGC") for size, c in zip(shape, layout, strict=True)], dtype
    )


def same(lengths, dilation=1):
    spans = (max(length - 1, 0) * dilation for length in lengths)
    return tuple((span // 2, span - span // 2) for span in spans)


def taps_of(rng, lengths, dtype="float32"):
    scaled = (random_values(rng, length) / np.sqrt(length) if length else None for length in lengths)
    return [None if taps is None else taps.astype(dtype) for taps in scaled]


def check_separable(rng, image, weights, backend, dtype=None, **options):
    options.setdefault("padding", same([0 if taps is None else len(taps) for taps in weights]))
    exact, slack = separable.expect(image, weights, **options)
    out = Guarded(rng, np.zeros(exact.shape, dtype or image.dtype), aligned=True)
    numcol.conv_separable(image, weights, out=out.array, backend=backend, **options)
    conv_checks.assert_close(out.array, exact, slack)
    assert out.intact()


def check_dense(image, weight, backend, **options):
    result = numcol.conv(image, weight, backend=backend, **options)
    conv_checks.assert_close(result, *conv_checks.expect("conv", image, weight, **options))


@pytest.mark.parametrize(
    ("layout", "shape", "lengths", "options", "has"),
    [
        ("HW", (14, 24), (3, 5), {}, "fused vectors"),
        ("HW", (9, 19), (4, 3), {"flip": True}, "fused exchanges"),
        ("W", (70,), (9,), {}, "fused vectors"),
        ("HWC", (6, 8, 3), (3, 3), {}, "fused vectors channels"),
        ("NHWC", (2, 3, 5, 4), (2, 5), {"pad_mode": "wrap"}, "fused vectors channels"),
        ("HWC", (5, 5, 12), (3, 3), {}, "fused vectors walks"),
        (
            "DHW",
            (6, 5, 8),
            (3, 2, 3),
            {"pad_mode": ("constant", "edge", "wrap"), "pad_value": 2},
            "fused walks",
        ),
        ("DHW", (3, 4, 8), (3, 0, 3), {"stride": (1, 2, 1)}, "fused"),
        ("HWC", (9, 12, 3), (5, 5), {"stride": 2}, "fused channels"),
        ("NCHW", (2, 2, 5, 9), (3, 2), {"dilation": 3, "padding": 3}, "fused"),
        ("HW", (4, 8), (35, 2), {}, "fused looped"),
        ("HW", (3, 8), (3, 50), {"pad_mode": "constant", "pad_value": 3}, "passes looped scales"),
        ("DHW", (2, 2, 4), (18, 2, 2), {"pad_mode": "constant", "pad_value": 1}, "passes scales"),
        ("ABHW", (2, 3, 2, 4), (2, 2, 2, 2), {}, "passes"),
        ("HW", (2, 2), (600, 2), {"pad_mode": "edge"}, "passes dense compensated"),
    ],
)
def test_a_separable_filter(layout, shape, lengths, options, has, backend, launches, rng):
    image, options = (
        image_of(rng, shape, layout, backend),
        {"layout": layout, "pad_mode": "reflect"} | options,
    )
    check_separable(rng, image, taps_of(rng, lengths), backend, **options)
    assert set(has.split()) <= features(launches) or backend == "cuda"


@pytest.mark.parametrize(
    ("layout", "shape", "lengths", "options"),
    [
        ("HW", (9, 4), (3, 50), {"pad_mode": "wrap"}),
        ("NHWC", (2, 5, 3, 2), (4, 40), {"pad_value": 2, "stride": (2, 1)}),
        ("DHW", (5, 2, 4), (18, 2, 2), {"pad_mode": "symmetric", "flip": True}),
    ],
)
def test_passes_go_in_slabs(layout, shape, lengths, options, backend, launches, rng, monkeypatch):
    image = image_of(rng, shape, layout, backend)
    monkeypatch.setattr(passes, "_SLAB_BYTES", image.nbytes // 6)
    monkeypatch.setattr(passes, "_SLAB_UNIT", 2)
    check_separable(rng, image, taps_of(rng, lengths), backend, layout=layout, **options)
    assert len(launches) >= 6


@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_padding_near_and_far(pad_mode, backend, rng):
    for shape, lengths in ((6, 8), (3, 4)), ((2, 4), (7, 11)):
        image = random_values(rng, shape)
        check_separable(
            rng, image, taps_of(rng, lengths), backend, layout="HW", pad_mode=pad_mode, pad_value=5
        )


@pytest.mark.parametrize("width", [16, 7])
@pytest.mark.parametrize(
    ("source", "weight", "result"),
    [
        ("uint8", "float32", "uint8"), ("uint16", "float32", "uint16"), ("int16", "float32", "int8"),
        ("int8", "float32", "int16"), ("float16", "float16", "float16"), ("bfloat16", "float32", "int32"),
        ("uint8", "float64", "uint8"), ("float64", "float64", "float64"),
    ],
)  # fmt: skip
def test_dtypes(source, weight, result, width, backend, rng):
    """The weights have both signs, so integer results saturate at both ends."""
    image = image_of(rng, (4, width), "HW", backend, source)
    check_separable(rng, image, taps_of(rng, (3, 3), weight), backend, result, layout="HW", pad_value=1)


def test_one_pixel_spreads_over_a_strided_result(backend, rng):
    image, taps, out = np.float32([3]), random_values(rng, 8), np.zeros(16, np.float32)
    numcol.conv_separable(image, [taps], padding="full", flip=True, out=out[::2], backend=backend)
    np.testing.assert_array_equal(out.reshape(8, 2).T, [3 * taps, np.zeros(8)])


def test_integer_weights_are_exact(backend, rng):
    image, taps = image_of(rng, (5, 8), "HW", backend, "uint8"), random_values(rng, 3, "int8")
    check_separable(rng, image, [taps, taps], backend, "int64", layout="HW")
    check_dense(image, random_values(rng, (3, 3), "int8"), backend, layout="HW", padding=1)


@pytest.mark.parametrize("width", [8, 5])
def test_an_epilogue_and_its_operands(width, backend, rng):
    image, taps = image_of(rng, (4, width, 3), "HWC", backend), taps_of(rng, (3, 3))
    whole, gains, options = (
        random_values(rng, image.shape),
        np.float32([1, 2, -1]),
        {"layout": "HWC", "padding": 1},
    )
    result = numcol.conv_separable(
        image, taps, epilogue=lambda value, array, gain, number: value * gain + array - number,
        operands=(whole, gains, 2.0), backend=backend, **options,
    )  # fmt: skip
    expected = separable.conv_separable(image, taps, **options) * gains + whole - 2
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("shape", "lengths"), [((8, 12), (2, 5)), ((5, 4, 8), (3, 2, 2)), ((120,), (37,))])
def test_a_nan_reaches_only_its_own_windows(shape, lengths, backend, rng):
    layout = "DHW"[-len(shape) :]
    image = image_of(rng, shape, layout, backend)
    image.flat[[5, image.size // 2]] = np.inf, np.nan
    check_separable(rng, image, taps_of(rng, lengths), backend, layout=layout)
    check_dense(image, random_values(rng, lengths), backend, layout=layout, padding="same")


@pytest.mark.parametrize(
    ("layout", "shape", "lengths", "options", "has"),
    [
        ("HW", (10, 24), (3, 3), {"pad_mode": "symmetric"}, "dense vectors"),
        ("HW", (7, 13), (4, 6), {"flip": True}, "dense exchanges"),
        ("HWN", (5, 8, 3), (3, 5), {"pad_mode": "wrap"}, "dense channels"),
        ("HWN", (2, 2, 9), (10, 10), {}, "dense batch-first"),
        ("HWN", (4, 4, 12), (3, 3), {}, "direct"),
        ("NHW", (2, 9, 16), (5, 4), {"stride": 2, "dilation": (1, 2)}, "dense"),
        ("DHW", (3, 4, 8), (3, 2, 3), {}, "dense blocks"),
        ("HW", (2, 4), (20, 35), {"pad_mode": "reflect"}, "dense looped compensated"),
        ("W", (12,), (1200,), {"pad_mode": "wrap"}, "dense looped compensated"),
        ("HW", (6, 8), (5, 1), {}, "fused"),
    ],
)
def test_a_dense_filter(layout, shape, lengths, options, has, backend, launches, rng):
    image = image_of(rng, shape, layout, backend)
    check_dense(image, random_values(rng, lengths), backend, layout=layout, padding="same", **options)
    assert set(has.split()) <= features(launches) or backend == "cuda"


def test_long_sums_keep_their_accuracy(backend):
    side = 63 if backend == "simulator" else 1023
    image, box = np.full((side, side + 3), 0.3, np.float32), np.full((side, side), side**-2.0, np.float32)
    np.testing.assert_allclose(numcol.conv(image, box, backend=backend), 0.3, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "lengths", "scale", "options"),
    [
        ((18, 32, 1), (17, 9), 1, {"pad_mode": "symmetric"}),
        ((9, 12, 3), (4, 7), 30, {"pad_value": 200, "flip": True}),
        ((9, 16, 1), (3, 7), 1e-6, {"pad_mode": "wrap"}),
    ],
    ids=["grey", "channels", "without tensor cores"],
)
def test_bytes_by_banded_matrices(shape, lengths, scale, options, backend, launches, rng, monkeypatch):
    if backend == "simulator":  # one warp of a GPU with tensor cores, and small tiles
        monkeypatch.setenv("NUMCOL_SIMULATE", "8.0")
        monkeypatch.setattr(forms, "threads", lambda limits: 32)
        monkeypatch.setattr(toeplitz, "_HEIGHTS", (16, 16))
        monkeypatch.setattr(toeplitz, "_WIDTH", 48)
    monkeypatch.setattr(toeplitz, "_LEAST_TAPS_IN_BLOCK", 1)
    down, along = (rng.random(length) - 0.2 for length in lengths)
    weights = np.float32(down / down.sum() * scale), np.float32(along / along.sum() / scale)
    check_separable(
        rng, image_of(rng, shape, "HWC", backend, "uint8"), weights, backend, layout="HWC", **options
    )
    assert features(launches) == {"toeplitz"}
