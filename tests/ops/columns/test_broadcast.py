"""Inputs whose elements share memory: broadcast and sliding views."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import numcol
from tests.support import cases, conv_checks, conv_problems, reference
from tests.support.cpu.columns import usual_case


def broadcast(rng, shape):
    return np.broadcast_to(cases.whole_numbers(rng, [cases.pick(rng, [1, size]) for size in shape]), shape)


def test_one_row_of_columns_for_every_tap(compiled_backend):
    image = numcol.col2im(np.broadcast_to(np.ones(625), (64, 625)), (32, 32), 8, backend=compiled_backend)
    taps = np.convolve(np.ones(25), np.ones(8))
    np.testing.assert_array_equal(image, np.outer(taps, taps))


def test_any_axes_may_be_broadcast(rng, backend, simulated):
    for turn in range(8 if backend != "cpu" else 90):
        case = (
            usual_case(rng) if turn % 2 and not simulated else cases.draw(rng, 400 if simulated else 200_000)
        )
        image, cols = broadcast(rng, case.shape), broadcast(rng, case.cols_shape)
        found = numcol.im2col(image, **case.options, backend=backend)
        cases.assert_same_bits(found, reference.fast_im2col(image, **case.options), case)
        found = numcol.col2im(cols, case.shape, **case.options, backend=backend)
        expected = reference.fast_col2im(cols, case.shape, **case.options).astype(np.float32)
        cases.assert_same_values(found, expected, case)


@pytest.mark.parametrize("operation", ["conv", "conv_transpose", "conv_grad_image", "conv_grad_weight"])
def test_both_factors_of_a_convolution_may_be_broadcast(rng, operation):
    for _ in range(8):
        problem = conv_problems.draw(rng, 100_000, 200)
        factors, keywords = (
            [broadcast(rng, s) for s in problem.factor_shapes(operation)],
            problem.keywords(operation),
        )
        found = getattr(numcol, operation)(*factors, **keywords, backend="cpu")
        conv_checks.assert_close(found, conv_checks.expect(operation, *factors, **keywords)[0], note=problem)


def test_a_sliding_view_goes_back_to_its_image(rng, compiled_backend):
    image = cases.whole_numbers(rng, (150, 170))
    cols = sliding_window_view(image, (8, 5))
    back = numcol.col2im(cols, image.shape, (8, 5), order="*L *K", reduce="mean", backend=compiled_backend)
    cases.assert_same_values(back, image)


def test_the_gradient_of_a_sum_over_the_taps(rng):
    torch = pytest.importorskip("torch")
    from numcol.compat.torch import unfold

    image = torch.from_numpy(cases.whole_numbers(rng, (2, 3, 64, 64))).requires_grad_()
    found, expected = (
        torch.autograd.grad(function(image, 3).sum(1).square().sum(), image)[0]
        for function in (unfold, torch.nn.functional.unfold)
    )
    assert torch.equal(found, expected)
