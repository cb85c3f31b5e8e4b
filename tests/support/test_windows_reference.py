"""The reference agrees with NumPy's own functions, and its check refuses what is a little wrong."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support import cases
from tests.support import windows_reference as reference


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
@pytest.mark.parametrize("reduce", reference.REDUCTIONS)
def test_it_is_numpy_on_sliding_windows(rng, reduce, pad_mode, skipna):
    image, footprint = rng.standard_normal((9, 7, 2)), rng.random((3, 4)) < 0.7
    image[rng.random(image.shape) < 0.05] = np.nan
    own = {"quantile": {"q": 0.3}, "var": {"ddof": 1}}.get(reduce, {})
    padded = np.pad(image, [(2, 1), (9, 3), (0, 0)], pad_mode)
    taps = sliding_window_view(padded, (3, 7), (0, 1))[::2, ..., ::2][..., footprint]
    expected = getattr(np, "nan" * skipna + reduce)(taps, axis=-1, **own)
    options = {"layout": "HWC", "stride": (2, 1), "dilation": (1, 2), "padding": [(2, 1), (9, 3)], **own}
    options |= {
        "pad_mode": pad_mode,
        "pad_value": 0,
        "footprint": footprint,
        "skipna": skipna,
        "min_count": 0,
    }
    cases.assert_same_values(
        reference.reduce_windows(image, (3, 4), reduce, **options), expected, roundings=8
    )


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("reduce", reference.REDUCTIONS[:-1])
def test_the_check_refuses_a_small_error(rng, reduce, dtype):
    image = rng.integers(1, 100, (6, 6)).astype(dtype)
    result = reference.reduce_windows(image, (3, 3), reduce)
    reference.check(result, image, (3, 3), reduce)
    if result.dtype.kind == "f":
        result[2, 1] *= 1 + np.finfo(result.dtype).eps * (4 if dtype == "float16" else 64)
    else:
        result[2, 1] += 1
    with pytest.raises(AssertionError, match=r"1 of 16 values are wrong: \(2, 1\)"):
        reference.check(result, image, (3, 3), reduce)


def test_a_sample_has_every_corner(rng):
    windows = reference.Windows((300, 200), (3, 3), padding=1)
    at = windows.sample(rng, 20_000)
    assert len(at) < 2300
    assert {0, 199, 299 * 200, 300 * 200 - 1} <= set(at.tolist())


def test_the_gradient_goes_to_the_taps_that_count():
    image, grad = [1.0, 5, 5, 2], [1.0, 10, 100, 1000]
    assert reference.reduce_windows_grad(grad, image, (3,), "max", padding=1).tolist() == [0, 111, 1000, 0]
    assert reference.reduce_windows_grad([2.0, 4], image, (3,), "mean", stride=3, padding=1).tolist() == [
        1,
        1,
        2,
        2,
    ]
