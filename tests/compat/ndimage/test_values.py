"""The filters give SciPy's values: in random calls, at real sizes, and in the corners."""

import numpy as np
import pytest
from numpy import inf, nan

import numcol
from numcol.compat import ndimage
from tests.support.compat.ndimage_cases import MODES, Case, draw, random_image

CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
DISK = np.hypot(*np.ogrid[-5:6, -5:6]) <= 5
# A call of each kind of step, for any rank.
KINDS = {
    "gaussian_filter": {"sigma": 1},
    "uniform_filter": {"size": 2},
    "minimum_filter": {"size": 2},
    "median_filter": {"size": 2},
    "generic_filter": {"size": 2, "function": lambda buffer: buffer[0] + buffer.sum()},
}


@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls(name, rng, request):
    """`--sweep` makes more of them."""
    rng = np.random.default_rng([request.config.getoption("--seed"), rng.integers(2**32)])
    for _ in range(request.config.getoption("--sweep") // len(ndimage.__all__) or 3):
        case = draw(rng, name, most_axes=4)
        case.check(case.run())


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("gaussian_filter", (512, 520, 3), "uint8", {"sigma": (3, 3, 0)}),
        ("gaussian_filter", (60, 70, 80), "float32", {"sigma": 2, "order": (0, 1, 0)}),
        ("convolve", (300, 400), "uint8", {"weights": np.kron(DISK, np.ones((3, 3))) / 729}),
        ("uniform_filter", (512, 520), "float32", {"size": 31}),
        ("uniform_filter", (5, 6), "float64", {"size": 50_001}),  # over 2**31 taps
        ("median_filter", (100_000,), "float64", {"size": 50, "origin": 7}),
        ("rank_filter", (150, 200), "float32", {"rank": 1, "size": (5, 10)}),  # 1 / 49 * 49 is below 1
        ("percentile_filter", (100, 120), "uint8", {"percentile": 30, "size": 14}),
        ("rank_filter", (100, 120), "int64", {"rank": -7, "size": 14}),
    ],
)
def test_real_sizes(rng, name, shape, dtype, options):
    case = Case(name, random_image(rng, shape, dtype), options)
    case.check(case.run())


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "median_filter", "generic_filter"])
def test_on_every_backend(rng, backend, name):
    case = Case(name, random_image(rng, (3, 4), "float32"), KINDS[name] | {"mode": "constant", "cval": 2})
    with numcol.use_backend(backend):
        case.check(case.run())


@pytest.mark.parametrize("mode", MODES)
def test_a_window_far_wider_than_the_image(mode):
    case = Case(
        "correlate1d", np.array([1.0, 20, 300]), {"weights": np.arange(17) / 99, "mode": mode, "cval": 5}
    )
    case.check(case.run())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_arrays_without_axes_or_elements(name, shape):
    case = Case(name, np.full(shape, 2.5), KINDS[name])
    assert case.run().tolist() == case.exact().tolist()
    out = np.zeros(shape, np.float32)
    assert case.run(output=out) is out and out.tolist() == case.exact().tolist()


@pytest.mark.parametrize("name", KINDS)
def test_many_axes_of_which_few_are_filtered(rng, name):
    image = random_image(rng, (2, 1, 2, 5, 2, 2, 1, 2, 4, 2, 2), "float64").T
    case = Case(name, image, KINDS[name] | {"axes": (2, 7)})
    case.check(case.run())
    case.check(case.run(output=np.empty_like(image)))


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "minimum_filter"])
def test_a_separable_filter_of_seven_axes(rng, name):
    case = Case(name, random_image(rng, (2,) * 7, "uint8"), KINDS[name] | {"mode": "constant", "cval": 90})
    case.check(case.run())


def test_a_constant_is_padded_anew_after_a_derivative(rng):
    options = {"sigma": 1, "order": (1, 0), "mode": "constant", "cval": 50}
    case = Case("gaussian_filter", random_image(rng, (9, 8), "float32"), options)
    case.check(case.run())


@pytest.mark.parametrize("cval", [-3, 0.75, 1e300, inf])
@pytest.mark.parametrize(
    ("name", "output"), [("uniform_filter", None), ("maximum_filter", None), ("minimum_filter", "f8")]
)
def test_a_cval_that_the_dtype_cannot_hold(name, output, cval):
    result = getattr(ndimage, name)(np.uint8([9, 200, 9]), 2, output=output, mode="constant", cval=cval)
    first = {"uniform_filter": np.mean, "maximum_filter": max, "minimum_filter": min}[name]([cval, 9])
    assert result[0] == (first if output else round(min(first, 255)))


def test_integers_round_once_and_saturate():
    assert ndimage.correlate1d(np.uint8([200, 101, 3]), [-1, 1.6]).tolist() == [120, 0, 0]
    assert ndimage.correlate(np.int8([100, -100, 3]), [1.6]).tolist() == [127, -128, 5]
    assert (ndimage.gaussian_filter(np.full((9, 9), 255, np.uint8), 1.7) == 255).all()
    assert ndimage.median_filter([2**62 + 3, 2**62 + 1, 2**62 + 2], 3)[1] == 2**62 + 2


@pytest.mark.parametrize("weights", [CROSS / 4, DISK / 81, 0 * CROSS, CROSS * 0.25j, CROSS / 4 + 1e-17])
def test_a_zero_weight_hides_what_is_not_finite(rng, weights):
    image = random_image(rng, (20, 40), "float32")
    image[3, 4], image[15, 30] = nan, nan if np.iscomplexobj(weights) else inf
    for options in {}, {"mode": "constant", "cval": nan}:
        case = Case("correlate", image, {"weights": weights} | options)
        case.check(case.run())


def test_a_nan_reaches_only_its_own_windows():
    for function in ndimage.uniform_filter, ndimage.minimum_filter, ndimage.median_filter:
        np.testing.assert_array_equal(function([1, 1, nan, 1, 1, 1], 3), [1, nan, nan, nan, 1, 1])


def test_weights_beyond_the_range_of_float32():
    assert ndimage.correlate1d(np.float32([1e30]), [1e-50]) == pytest.approx(1e-20, 1e-6, 0)


def test_a_kept_filter_notices_changes():
    image, weights, footprint = np.arange(4.0), np.ones(3), np.array([True, False, True])
    for _ in range(2):
        assert ndimage.correlate(image, weights)[1] == weights @ image[:3]
        assert (
            ndimage.generic_filter(image, lambda b: b.sum(), footprint=footprint)[1] == footprint @ image[:3]
        )
        assert ndimage.correlate(image[::-1], weights)[1] == weights @ image[:0:-1]
        weights[2], footprint[2] = 5, False
    signs = [np.signbit(ndimage.minimum_filter([1.0], 2, mode="constant", cval=zero)) for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.parametrize("shape", [(6, 7), (70, 80)])
def test_output_may_be_the_input_or_lie_anyhow(rng, shape):
    case = Case("gaussian_filter", random_image(rng, shape, "float32"), {"sigma": 1})
    copy, swapped = case.image.copy(), case.image.astype(">f4")
    assert case.run(copy, output=copy) is copy
    case.check(copy)
    case.check(case.run(swapped))
    case.check(case.run(output=swapped[::-1]).astype("f4"))
