"""What col2im's sums leave out, and how little they err when they are long."""

import numpy as np
import pytest

from numcol import col2im, im2col
from numcol.cuda import paths
from tests.support import cases, reference
from tests.support.cases import Case
from tests.support.cpu.columns import forget_plans


@pytest.fixture(params=[*paths.PATHS["col2im"][1:3], None], ids=["gather", "boxes", "general"])
def gpu_kernel(request, backend, monkeypatch):
    """Has the backend use each of the GPU's kernels."""
    if backend == "cpu":
        pytest.skip("GPU kernels")
    monkeypatch.setitem(paths.PATHS, "col2im", [request.param, None] if request.param else [])
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("spoiled", [np.nan, np.inf, -np.inf])
def test_a_tap_of_weight_zero_does_not_count(backend, spoiled):
    image = col2im([[spoiled] * 2, [1, 2]], (3,), 2, reduce="mean", weights=[0, 1], backend=backend)
    assert image.tolist() == [0, 1, 2]


def test_a_nan_under_any_other_weight_counts(backend):
    image = col2im([[np.nan, 5], [1, 2]], (3,), 2, reduce="mean", weights=[1e-300, 1], backend=backend)
    np.testing.assert_array_equal(image, [np.nan, 1, 2])


@pytest.mark.parametrize(("dtype", "reduce"), [("float32", "sum"), ("float16", "mean"), ("complex64", "sum")])
def test_no_gpu_kernel_counts_a_tap_of_weight_zero(rng, backend, gpu_kernel, dtype, reduce):
    weights = np.array([[0, 1, 2], [1, -0.0, 0]])
    for case in Case((2, 5, 7), (2, 3), "CHW", padding=1, flip=True), Case((5, 7, 4), (2, 3), "HWC"):
        clean = cases.whole_numbers(rng, case.cols_shape, dtype)
        options = case.options | {"reduce": reduce, "weights": weights}
        spoiled = cases.spoiled_under_zeros(rng, clean, case, weights)
        expected = reference.fast_col2im(clean, case.shape, **options).astype(dtype)
        cases.assert_same_values(
            col2im(spoiled, case.shape, **options, backend=backend), expected, roundings=1
        )


def test_gpu_kernels_sum_many_taps_to_the_last_bit(backend, gpu_kernel):
    taps, term = 600, np.float32(0.3)
    image = col2im(np.full((taps, taps + 1), term), (2,), taps, padding="full", backend=backend)
    assert image.tolist() == [np.float32(taps * float(term))] * 2


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((80, 80), 40, {}),
        ((80, 80), 40, {"order": "L K"}),
        ((3000,), 1500, {}),
        ((21, 21, 21), 11, {}),
        ((3, 3), 3, {"padding": 100, "pad_mode": "edge"}),
        ((3, 3), 3, {"padding": 100, "pad_mode": "reflect"}),
        ((2,), 2, {"padding": 1000, "pad_mode": "wrap"}),
    ],
)
def test_the_error_does_not_grow_with_the_overlap(compiled_backend, shape, kernel, options):
    """Equal terms are the worst case, since their roundings do not cancel."""
    kernel, options = (kernel,) * len(shape), options | {"layout": "DHW"[-len(shape) :]}
    cols = im2col(np.full(shape, 0.3, np.float32), kernel, **options)
    exact = reference.fast_col2im(cols, shape, kernel, **options)
    options = options | {"backend": compiled_backend}
    np.testing.assert_allclose(col2im(cols, shape, kernel, **options), exact, rtol=2e-7)
    mean = col2im(cols, shape, kernel, reduce="mean", weights="hann", **options)
    np.testing.assert_allclose(mean, np.float32(0.3), rtol=2e-7)


def test_a_sum_of_ones_passes_2_to_the_24():
    cols = np.broadcast_to(np.float32(1), (1, 2**24 + 5))
    image = col2im(cols, (1,), 1, padding=2**23 + 2, pad_mode="edge", backend="cpu")
    assert image.tolist() == [np.float32(2**24 + 5)]
