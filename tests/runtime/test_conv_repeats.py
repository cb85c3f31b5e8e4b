"""The short ways of repeated convolutions on NumPy's arrays."""

import numpy as np
import pytest

import numcol
from numcol.cuda import simulator


@pytest.mark.parametrize("size", [100, 20_000])
def test_it_sees_the_images_form_and_the_backend(monkeypatch, size):
    layer, ramp = numcol.Conv(np.float32([1, 1]), 0.5), np.arange(2 * size, dtype=np.float32)
    images = [
        ramp[:size],
        ramp[size:],
        ramp[::2],
        ramp[:size].astype(">f4"),
        ramp[:size].astype(np.int32),
    ] * 2
    for image, result in zip(images, [*map(layer, images)], strict=True):
        np.testing.assert_array_equal(result, image[1:] + image[:-1] + 0.5)
    monkeypatch.setattr(simulator.BACKEND, "execute", lambda *arguments: 1 / 0)
    with numcol.use_backend("simulator"), pytest.raises(ZeroDivisionError):
        layer(images[0])


@pytest.mark.parametrize("size", [10, 20_000])
def test_a_function_sees_each_arrays_form_and_values(rng, size):
    ramp = rng.integers(-9, 9, 2 * size + 1).astype(np.float32)
    images = ramp[:size], ramp[1 : size + 1], ramp[1::2], ramp[:size].astype(">f4")
    for image in images * 3:
        for weight in rng.integers(-9, 9, (2, 2)).astype(np.float32).T:
            exact, bias = weight[0] * image[:-1] + weight[1] * image[1:], rng.integers(9, size=1).astype("f")
            for given in None, bias, bias[0], bias.reshape(()):
                result = numcol.conv(image, weight, given)
                np.testing.assert_array_equal(result, exact + (0 if given is None else bias))
            gradient = numcol.conv_grad_weight(exact, image, (2,))
            np.testing.assert_allclose(
                gradient, [exact @ image[:-1].astype(float), exact @ image[1:].astype(float)]
            )


def scaled_by(factor):
    return lambda value, residual: value * factor + residual


def test_a_function_sees_its_operands_and_what_its_epilogue_captures():
    image, weight = np.arange(9, dtype=np.float32), np.float32([2])
    for factor in 1.5, 2.5, 3.5:
        result = numcol.conv(image, weight, epilogue=scaled_by(factor), operands=(image + factor,))
        np.testing.assert_array_equal(result, image * (2 * factor + 1) + factor)
