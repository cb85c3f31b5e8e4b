"""`Pointwise` against NumPy in float64."""

import numpy as np
import pytest

from numcol.jit.epilogue.formula import Formula, Step
from numcol.ops.pointwise.operation import Pointwise, PointwiseSpec
from numcol.runtime import dispatch
from tests.support import pointwise
from tests.support.pointwise import AFFINE_RELU, BF16, COPY, F16, F32, LEAKY, SCALED, SUM_OF_EIGHT, laid_out

LAST = 0, 2, 3, 1  # the order of channels-last memory


def check(backend, how, inputs, out):
    expected = np.broadcast_to(how[1](*pointwise.wide(inputs)), out.shape)
    found = pointwise.run(Pointwise, PointwiseSpec(how[0]), inputs, out, backend)
    pointwise.assert_rounded(found, expected, out.dtype, 1e-7 if how is COPY else 4e-6)


def layers(rng, dtype, batch, channels, side):
    """What networks do between their convolutions: a formula, its inputs, and the result."""
    shape = batch, channels, side, side

    def image(shape=shape, order=LAST, dtype=dtype, **layout):
        return laid_out(rng.standard_normal(shape, F32), dtype, order, **layout)

    each_channel = [image((channels, 1, 1), None, F32) for _ in range(2)]
    colours, doubled = (batch, 3, side, side), (batch, side, 2, side, 2, channels)
    yield LEAKY, [x := image()], x
    yield SCALED, [image(), image((batch, channels, 1, 1))], image()
    yield AFFINE_RELU, [image(), *each_channel], image(gap=channels, offset=channels)
    yield COPY, [image(colours, None, F32)], image(colours)
    yield COPY, [image(colours, None, F32)], image(colours, gap=5)
    yield COPY, [image(colours)], image(colours, None, F32)
    yield COPY, [image()], image(order=None)
    yield (
        COPY,
        [np.broadcast_to(image((batch, side, 1, side, 1, channels), None), doubled)],
        image(doubled, None),
    )


def test_what_networks_do(rng, machine):
    for case in layers(rng, F32 if machine == "cpu" else F16, 2, 24, 6 if machine == "cpu" else 2):
        check(machine, *case)


@pytest.mark.parametrize(("dtype", "sizes"), [(F32, (3, 40, 57)), (F16, (8, 96, 56))])
def test_what_networks_do_at_real_sizes(rng, compiled_backend, dtype, sizes):
    for case in layers(rng, dtype, *sizes):
        check(compiled_backend, *case)


def random_calls(rng, backend, count):
    for _ in range(count):
        how = (COPY, LEAKY, SCALED, AFFINE_RELU, SUM_OF_EIGHT)[rng.integers(5)]
        shape = pointwise.random_shape(rng, backend)
        shapes = [
            np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(len(shape)) :]
            for _ in range(how[0].inputs - 1)
        ]
        *inputs, out = (
            pointwise.scattered(rng, rng.standard_normal(each), (F32, F16, BF16)[rng.integers(3)])
            for each in (shape, *shapes, shape)
        )
        yield how, inputs, out


def test_any_strides_and_dtypes(rng, machine, request):
    rng = rng.spawn(1 + request.config.getoption("--seed"))[-1]
    for case in random_calls(rng, machine, request.config.getoption("--geometries") or 8):
        check(machine, *case)


def test_the_plain_loop(rng, backend, plain_loops):
    for case in random_calls(rng, backend, 2):
        check(backend, *case)


def test_eight_axes_and_none(rng, backend):
    source = laid_out(rng.standard_normal((2,) * 8), F32, range(7, -1, -1))
    check(backend, COPY, [source], laid_out(np.zeros((2,) * 8), F32))
    check(backend, COPY, [source[(0,) * 8 + (...,)]], laid_out(np.zeros(1), F32).reshape(()))
    check(backend, COPY, [source[:0]], laid_out(np.zeros((2,) * 8), F32)[:0])


def test_the_dispatcher_runs_it():
    rows, scale = np.arange(6, dtype=F16).reshape(2, 3), np.float32([[2], [-1]])
    for _ in range(2):
        result = dispatch.run(Pointwise, PointwiseSpec(SCALED[0]), (rows, scale), None, None, None)
        np.testing.assert_array_equal(result, rows * scale, strict=True)


@pytest.mark.parametrize(
    ("formula", "operand", "error", "message"),
    [
        (COPY[0], np.ones(3, F32), ValueError, "formula must have an input for each of the 2 arrays"),
        (Formula(2, (Step("add", (0, 2)),)), np.ones(3, F32), ValueError, "formula has a step"),
        (SCALED[0], np.ones(4, F32), ValueError, "must broadcast together"),
        (SCALED[0], np.ones(3), TypeError, r"operands\[0\] must be float32"),
        (SCALED[0], 2.0, TypeError, r"operands\[0\] must be an array"),
    ],
)
def test_refusals(formula, operand, error, message):
    with pytest.raises(error, match=message):
        dispatch.run(Pointwise, PointwiseSpec(formula), (np.ones(3, F32), operand), None, None, None)
