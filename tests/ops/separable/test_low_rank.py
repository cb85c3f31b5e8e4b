"""Under `fastmath`, `conv` runs a weight of low rank as separable terms."""

import functools

import numpy as np
import pytest

import numcol
from numcol.ops.conv import costs
from numcol.ops.separable import low_rank
from numcol.runtime import dispatch
from tests.support import conv_reference
from tests.support.conv_checks import assert_within_bound
from tests.support.conv_problems import random_values


def gaussian(sigma, *kernel):
    squares = functools.reduce(np.add.outer, ((np.arange(n, dtype="f4") - n // 2) ** 2 for n in kernel))
    bell = np.exp(-squares / np.float32(2 * sigma**2))
    return bell / bell.sum()


def of_rank(rng, rank, *kernel):
    vectors = [[rng.standard_normal(n) for n in kernel] for _ in range(rank)]
    return sum(functools.reduce(np.multiply.outer, term) for term in vectors).astype(np.float32)


@pytest.fixture
def ran(monkeypatch):
    """Lists the number of terms of each separable program that runs."""
    counts, program = [], low_rank.program

    def counted(plan, count, separable):
        made = program(plan, count, separable)
        return made._replace(run=lambda *args: (counts.append(count), made.run(*args)))

    monkeypatch.setattr(low_rank, "program", counted)
    dispatch.forget_plans()
    yield counts
    dispatch.forget_plans()


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(costs, "affordable_terms", lambda plan, is_gpu, checked: 4)


def check(image, weight, bias=None, layout="HW", **options):
    result = numcol.conv(image, weight, bias, layout=layout, fastmath=True, **options)
    assert_within_bound(result, conv_reference.conv(image, weight, bias, layout=layout, **options))


def test_each_weight_takes_the_terms_that_it_needs(rng, ran):
    image = random_values(rng, (300, 400))
    for weight in (
        gaussian(2, 25, 25),
        of_rank(rng, 2, 25, 25),
        random_values(rng, (25, 25)),
        np.zeros((25, 25), "f4"),
    ):
        check(image, weight, padding="same")
    assert ran == [1, 2]


@pytest.mark.parametrize(
    ("shape", "kernel", "rank", "options"),
    [
        ((30, 40, 3), (7, 9), 3, {"layout": "HWC", "weight_layout": "HW", "pad_mode": "wrap", "padding": 11}),
        ((30, 40), (7, 9), 2, {"stride": (2, 1), "dilation": (1, 3), "flip": True, "padding": "full"}),
        ((12, 13, 14), (5, 1, 6), 2, {"layout": "DHW", "padding": (1, 0, 2)}),
        ((12, 13, 14), (5, 4, 6), 1, {"layout": "DHW", "pad_mode": "edge", "padding": "same"}),
    ],
)
def test_geometries(rng, ran, forced, shape, kernel, rank, options):
    check(random_values(rng, shape), of_rank(rng, rank, *kernel), np.float32(2), **options)
    assert ran == [rank]


def test_the_epilogue_follows_the_last_term(rng, ran, forced):
    image, weight = random_values(rng, (30, 40), "uint8"), of_rank(rng, 2, 7, 7) / 7
    residual, exact = random_values(rng, 34), conv_reference.conv(image, weight, layout="HW")
    layer = numcol.Conv(weight, 3.0, epilogue=lambda v, r: abs(v) + r, dtype="uint8", fastmath=True)
    assert_within_bound(layer(image, residual), np.abs(exact + 3) + residual)
    assert ran == [2]


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_only_a_conv_splits_its_weight_on_a_gpu(rng, backend, ran, forced):
    image, bell = random_values(rng, (6, 9)), gaussian(1, 3, 5) * np.float32([1, 2, 3, 4, 5])
    image[0, 0] = np.nan
    for weight in bell, bell + np.eye(3, 5, dtype="f4"):
        exact = conv_reference.conv(image, weight, layout="HW", flip=True)
        assert_within_bound(numcol.Conv(weight, flip=True, fastmath=True, backend=backend)(image), exact)
        assert_within_bound(numcol.conv(image, weight, flip=True, fastmath=True, backend=backend), exact)
    assert ran == [1] * (2 if backend == "cpu" else 1)


def test_a_conv_on_a_real_gpu(rng, gpu, ran):
    torch = pytest.importorskip("torch")
    image, bell = random_values(rng, (300, 400)), gaussian(5, 31, 31)
    for weight in bell, bell + np.eye(31, dtype="f4"):
        result = numcol.Conv(torch.tensor(weight).cuda(), fastmath=True)(torch.tensor(image).cuda())
        assert_within_bound(result.cpu().numpy(), conv_reference.conv(image, weight, layout="HW"))
    assert ran == [1]


@pytest.mark.parametrize("corner", [1e9, np.inf])
def test_a_pixel_that_only_a_tiny_weight_sees(rng, ran, corner):
    image, weight = random_values(rng, (200, 300)), gaussian(2, 31, 31)
    image[0, 0], weight[0, 0] = corner, 1e-10
    check(image, weight)
    assert not ran


def test_terms_that_cancel_on_a_large_offset(rng, ran):
    """The direct sums, which some machines choose, cancel too: they need only be as without `fastmath`."""
    image, weight = random_values(rng, (300, 400)) + 1e5, gaussian(2, 31, 31) - gaussian(4, 31, 31)
    if not np.array_equal(numcol.conv(image, weight, fastmath=True), numcol.conv(image, weight)):
        check(image, weight)
    assert not ran
