"""`Mean` and `Normalize` against NumPy in float64."""

import numpy as np
import pytest

from numcol.ops.normalize.operation import Mean, MeanSpec, Normalize, NormalizeSpec
from numcol.runtime import dispatch
from tests.support import pointwise
from tests.support.pointwise import AFFINE, AFFINE_RELU, BF16, COPY, F16, F32, LAST, SCALED, laid_out

EPS = 1e-5


def check_mean(backend, source, axes, dtype=None, lay_out=laid_out):
    with np.errstate(invalid="ignore"):
        expected = source.astype(np.float64).mean(axes, keepdims=True)
    out = lay_out(np.zeros(expected.shape), dtype or source.dtype)
    pointwise.assert_rounded(
        pointwise.run(Mean, MeanSpec(axes), [source], out, backend), expected, out.dtype, 1e-6
    )


def check_norm(backend, how, inputs, axes, out, error=1e-5):
    source, *operands = pointwise.wide(inputs)
    with np.errstate(invalid="ignore"):
        normal = (source - source.mean(axes, keepdims=True)) / np.sqrt(source.var(axes, keepdims=True) + EPS)
    found = pointwise.run(Normalize, NormalizeSpec(axes, EPS, how[0]), inputs, out, backend)
    pointwise.assert_rounded(found, how[1](normal, *operands), out.dtype, error)
    return found


def check_layer(rng, backend, dtype, shape, axes, weights):
    """Its mean, and then its normalisation, in place."""
    source = laid_out(rng.standard_normal(shape, F32) + 1, dtype)
    check_mean(backend, source, axes)
    operands = [laid_out(rng.standard_normal(weights), F32) for _ in range(2)]
    check_norm(backend, AFFINE, [source, *operands], axes, source)


@pytest.mark.parametrize(
    ("shape", "axes", "weights"),
    [
        ((5, 96), (1,), (96,)),  # layer norm
        ((2, 1100), (-1,), (1100,)),
        ((2, 3, 49), (2,), (3, 1)),  # instance norm, with the channels first
        ((2, 37, 24, 1), (1, 3), (24, 1)),  # and last
        ((1, 300, 3, 2), (1, 3), (3, 2)),  # group norm
        ((2, 9, 2, 16), (1, 3), (2, 16)),
        ((1, 2, 3, 200), (2, 3), (2, 3, 1)),
    ],
    ids=str,
)
def test_what_networks_do(rng, machine, shape, axes, weights):
    check_layer(rng, machine, F32 if machine == "cpu" else F16, shape, axes, weights)


@pytest.mark.parametrize(
    ("dtype", "shape", "axes", "weights"),
    [
        (F16, (3137, 96), (1,), (96,)),
        (F32, (197, 768), (1,), (768,)),
        (F16, (33, 8192), (1,), (8192,)),
        (F32, (2, 48**3, 32, 1), (1, 3), (32, 1)),
        (F16, (16, 512, 256, 1), (1, 3), (256, 1)),
        (F16, (2, 4096, 32, 8), (1, 3), (32, 8)),
        (F32, (1, 49, 2500), (1,), (2500,)),
        (F32, (2, 3, 4, 50_001), (2, 3), (3, 4, 1)),
    ],
    ids=str,
)
def test_what_networks_do_at_real_sizes(rng, compiled_backend, dtype, shape, axes, weights):
    check_layer(rng, compiled_backend, dtype, shape, axes, weights)


def check_random_calls(rng, backend, count):
    def anyhow(values, dtype=None):
        return pointwise.scattered(rng, values, dtype or (F32, F16, BF16)[rng.integers(3)])

    for _ in range(count):
        shape = pointwise.random_shape(rng, backend)
        axes = tuple(int(axis) for axis in np.flatnonzero(rng.random(len(shape)) < 0.6))
        how, source = (COPY, LAST, SCALED, AFFINE_RELU)[rng.integers(4)], anyhow(rng.standard_normal(shape))
        check_mean(backend, source, axes, (F32, F16, BF16)[rng.integers(3)], anyhow)
        operands = [
            anyhow(rng.standard_normal(np.where(rng.random(len(shape)) < 0.5, 1, shape)))
            for _ in range(how[0].inputs - 1)
        ]
        check_norm(backend, how, [source, *operands], axes, anyhow(np.zeros(shape)), 1e-4)


def test_any_axes_strides_and_dtypes(rng, machine, request):
    rng = rng.spawn(1 + request.config.getoption("--seed"))[-1]
    check_random_calls(rng, machine, request.config.getoption("--geometries") or 6)


def test_the_plain_loops(rng, backend, plain_loops):
    source = laid_out(rng.standard_normal((3, 4, 5)), F32, reverse=True)
    check_mean(backend, source, (0, 2))
    check_norm(backend, COPY, [source], (0, 2), source)
    check_norm(backend, SCALED, [rows := laid_out(source, F32), source], (2,), rows)


@pytest.mark.parametrize("axis", [0, 1], ids=["columns", "rows"])
def test_an_offset_or_an_outlier_costs_the_variance_no_digits(rng, machine, axis):
    values = np.moveaxis(rng.standard_normal((4, 300)), 1, axis)
    lines = np.moveaxis(values, axis, 1)
    lines[0] += 1e5
    lines[1, 0] = 1e4
    lines[2] = 3e9
    lines[3, 7] = np.inf
    source = laid_out(values, F32)
    # The mean is a float32 too, which may shift a line by half a unit in the offset's last place.
    found = np.moveaxis(check_norm(machine, COPY, [source], (axis,), source, 2.0**-8), axis, 1)
    np.testing.assert_allclose(found[:3].std(1), [1, 1, 0], atol=2e-5)


def test_an_input_that_repeats_along_an_axis(rng, backend):
    source = np.broadcast_to(laid_out(rng.standard_normal((3, 1)), F32), (3, 20))
    for axes in (0,), (1,), (0, 1):
        check_mean(backend, source, axes)
    check_norm(backend, COPY, [source], (0, 1), laid_out(source, F32))


def test_means_of_infinities_and_of_nothing(backend):
    check_mean(backend, laid_out(np.array([[np.inf, np.inf, 1], [1, -np.inf, 2], [2, 0, np.nan]]), F32), (0,))
    empty, out = laid_out(np.ones((2, 3)), F32)[:0], laid_out(np.zeros((1, 3)), F32)
    assert np.isnan(pointwise.run(Mean, MeanSpec((0,)), [empty], out, backend)).all()
    assert not pointwise.run(Normalize, NormalizeSpec((0,), EPS, COPY[0]), [empty], empty, backend).size


@pytest.mark.parametrize(
    ("kind", "spec", "operands", "error", "message"),
    [
        (Mean, MeanSpec((2,)), [], ValueError, "axes must be different axes among the input's 2"),
        (Mean, MeanSpec((1, -1)), [], ValueError, "axes must be different"),
        (Mean, MeanSpec((1,)), [(3,)], TypeError, "no operands"),
        (Normalize, NormalizeSpec((1,), -1.0, COPY[0]), [], ValueError, "eps must not be negative"),
        (
            Normalize,
            NormalizeSpec((1,), EPS, SCALED[0]),
            [(4, 2, 3)],
            ValueError,
            r"operands\[0\] must broadcast",
        ),
    ],
)
def test_refusals(kind, spec, operands, error, message):
    with pytest.raises(error, match=message):
        dispatch.run(kind, spec, [np.ones(shape, F32) for shape in [(2, 3), *operands]], None, None, None)
