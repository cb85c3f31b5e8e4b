"""A NaN or an infinity reaches the outputs whose windows hold it, and no others."""

import numpy as np
import pytest

import numcol
from tests.support.cases import assert_same_values, pick
from tests.support.conv_checks import assert_close, expect
from tests.support.conv_problems import OPERATIONS, WIDE, Problem

# Counts that fill no tile, and strides that pass pixels over: wherever a kernel might multiply by a filler.
LAYERS = {
    "dense": Problem("NHWC", (6, 11), (3, 3), 17, 3, batch=2, padding=1),
    "channels first": Problem("NCHW", (6, 11), (3, 3), 3, 17, batch=2, padding=1),
    "stem": Problem("NHWC", (12, 13), (7, 7), 3, 17, batch=2, stride=2, padding=3),
    "gaps": Problem("NHWC", (9, 12), (2, 2), 3, 17, stride=(3, 2), dilation=(1, 2), padding=((2, 0), (0, 3))),
    "grouped": Problem("NHWC", (5, 6), (3, 3), 4, 4, groups=8, padding=1),
    "depthwise": Problem("NHWC", (6, 11), (3, 3), groups=17, batch=2, padding=1),
    "photo": Problem("HW", (9, 37), (3, 5), padding="same"),
    "reflected": Problem("NHWC", (5, 6), (3, 3), 17, 3, stride=2, padding=2, pad_mode="reflect"),
}


def compare(operation, problem, factors, backend, note=""):
    keywords = problem.keywords(operation)
    result = getattr(numcol, operation)(*factors, backend=backend, **keywords)
    assert_close(result, *expect(operation, *factors, **keywords), note)


def check_containment(rng, operation, problem, backend, dtype, trials):
    for poisoned in [0, 1] * trials:
        factors = problem.factors(rng, operation, dtype)
        at = tuple(pick(rng, [0, size - 1, int(rng.integers(size))]) for size in factors[poisoned].shape)
        factors[poisoned][at] = value = pick(rng, [np.nan, np.inf, -np.inf])
        compare(operation, problem, factors, backend, f"{value} at {at} of argument {poisoned}")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("channels", [2, WIDE])
def test_containment(rng, backend, operation, channels):
    problem = Problem("NHWC", (2, 6), (2, 2), channels, stride=(1, 3), padding=((1, 0), (1, 0)))
    check_containment(rng, operation, problem, backend, "float32", trials=2)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("problem", LAYERS.values(), ids=LAYERS)
def test_containment_in_layers(rng, compiled_backend, operation, dtype, problem):
    check_containment(rng, operation, problem, compiled_backend, dtype, trials=5)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("problem", LAYERS.values(), ids=LAYERS)
def test_what_lies_round_an_array_stays_out(rng, compiled_backend, operation, problem):
    for axes in [0], [-1]:
        factors = []
        for values in problem.factors(rng, operation):
            widths = np.zeros((values.ndim, 2), int)
            widths[axes] = 1
            inside = tuple(
                slice(width, width + size) for (width, _), size in zip(widths, values.shape, strict=True)
            )
            factors.append(np.pad(values, widths, constant_values=np.nan)[inside])
        compare(operation, problem, factors, compiled_backend)


def test_a_transposed_tap_without_an_input_adds_nothing(backend):
    image, weight = np.float32([1, 2]), np.float32([np.inf, 1, 1])
    expected = np.float32([np.inf, 1, np.inf, 2, 2])
    assert_same_values(numcol.conv_transpose(image, weight, stride=2, backend=backend), expected)
    assert_same_values(numcol.conv_grad_image(image, weight, (5,), stride=2, backend=backend), expected)
