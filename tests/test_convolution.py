"""`Conv` is `conv` with weights of its own."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numcol
from numcol.cuda import simulator
from numcol.runtime import call
from tests.support import conv_reference
from tests.support.cases import Guarded, assert_same_values, whole_numbers
from tests.support.conv_problems import Problem, draw

LAYER = Problem("NHWC", (2, 3), (2, 2), 2, 3, padding=(0, (1, 0)))


def parameters(rng, problem):
    return whole_numbers(rng, problem.weight_shape), whole_numbers(rng, problem.bias_shape("conv"))


def expected(problem, image, weight, bias):
    return conv_reference.conv(image, weight, bias, **problem.options).astype(np.float32)


def test_it_takes_convs_options_and_images_of_any_size(rng, backend, most, rounds):
    for _ in range(rounds // 2):
        problem = draw(rng, most // 2, rank=2)
        weight, bias = parameters(rng, problem)
        layer = numcol.Conv(weight, bias, backend=backend, **problem.options)
        for growth in 0, 1, 0:
            grown = dataclasses.replace(problem, size=(problem.size[0] + growth, problem.size[1]))
            image = Guarded(rng, whole_numbers(rng, grown.image_shape), strided=rng.random() < 0.3).array
            assert_same_values(layer(image), expected(grown, image, weight, bias), grown)


def test_one_layer_serves_several_dtypes_and_sizes(rng, compiled_backend):
    problem = Problem("NHWC", (1, 1), (3, 3), 17, 65, padding=1)
    weight, bias = parameters(rng, problem)
    layer = numcol.Conv(weight, bias, backend=compiled_backend, **problem.options)
    for dtype, size in ("float32", 2), ("float64", 9), ("float32", 70), ("float64", 2):
        image = whole_numbers(rng, (2, size, size, 17), dtype)
        assert_same_values(layer(image), expected(problem, image, weight, bias).astype(dtype))


def test_later_changes_to_the_weights_do_not_reach_it(rng, backend):
    image, (weight, bias) = whole_numbers(rng, LAYER.image_shape), parameters(rng, LAYER)
    before = expected(LAYER, image, weight, bias)
    layer = numcol.Conv(weight, bias, backend=backend, **LAYER.options)
    for _ in range(2):  # before it has packed them, and after
        weight += 1
        bias += 1
        assert_same_values(layer(image), before)


def test_the_function_sees_changes_to_the_weights(rng, backend):
    image, (weight, bias) = whole_numbers(rng, LAYER.image_shape), parameters(rng, LAYER)
    for _ in range(2):
        weight += 1
        result = numcol.conv(image, weight, bias, backend=backend, **LAYER.options)
        assert_same_values(result, expected(LAYER, image, weight, bias))


def test_operands_dtype_and_out(backend):
    layer = numcol.Conv(
        np.float32([1, 1]), epilogue=lambda v, a, b: v * a - b, dtype="int16", backend=backend
    )
    image, scales, out = np.float32([1, 2, 3]), np.float32([1, 10]), np.zeros(2, np.int16)
    assert_same_values(layer(image, scales, 1.0), np.int16([2, 49]))
    assert layer(image, scales, 2.0, out=out) is out
    assert out.tolist() == [1, 48]
    with pytest.raises(TypeError, match=r"epilogue.*operand"):
        layer(image, scales)


def test_a_repeated_call_is_not_checked_again(rng, monkeypatch):
    weight, bias = parameters(rng, LAYER)
    layer = numcol.Conv(weight, bias, epilogue=lambda value, more: value + more, **LAYER.options)
    for out in None, np.empty(LAYER.result_shape, np.float32):
        with monkeypatch.context() as patch:
            for _ in range(3):
                image, more = whole_numbers(rng, LAYER.image_shape), whole_numbers(rng, LAYER.result_shape)
                assert_same_values(layer(image, more, out=out), expected(LAYER, image, weight, bias) + more)
                patch.setattr(call, "checked", None)


def test_what_can_differ_between_like_calls_is_seen():
    scale = 1
    layer = numcol.Conv(np.float32([1, 1]), 0.5, padding=(0, 1), epilogue=lambda v, w: v * scale + w)
    sums = np.arange(1, 400, 2, dtype=np.float32) + 0.5
    sums[-1] -= 200

    def fresh():
        return np.arange(200, dtype=np.float32), np.ones(200, np.float32), np.zeros(200, np.float32)

    for written in 2, 2, 0, 1:  # apart, and then over the image and over the operand
        arrays = fresh()
        assert_same_values(layer(*arrays[:2], out=arrays[written]), sums + 1)
    image, ones, out = fresh()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        layer(image, ones, out=out)
    for scale, operand in (1, ones), (1, ones), (2, ones), (2, 3.0), (2, 4.0):
        assert_same_values(layer(image, operand), sums * scale + operand)
    with numcol.use_backend("simulator"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator.BACKEND, "execute", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            layer(image, ones)


def test_copies_outlive_the_original(rng):
    image, (weight, bias) = whole_numbers(rng, LAYER.image_shape), parameters(rng, LAYER)
    layer = numcol.Conv(weight, bias, **LAYER.options)
    layer(image)
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    del layer
    for twin in twins:
        assert_same_values(twin(image), expected(LAYER, image, weight, bias))


def test_calls_from_threads(rng, compiled_backend):
    problem = Problem("NHWC", (1, 1), (3, 3), 17, 65, padding=1)
    weight, bias = parameters(rng, problem)
    layer = numcol.Conv(weight, bias, backend=compiled_backend, **problem.options)
    images = [whole_numbers(rng, (1, 20 + index % 3, 30, 17)) for index in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for result, image in zip(pool.map(layer, images), images, strict=True):
            assert_same_values(result, expected(problem, image, weight, bias))


@pytest.mark.parametrize(
    ("name", "value"),
    [("stride", 0), ("groups", 0), ("pad_mode", "zeros"), ("epilogue", "swish"), ("compute_dtype", "fp8")],
)
def test_a_bad_option_is_refused_at_once(name, value):
    with pytest.raises(ValueError, match=name):
        numcol.Conv(np.ones(3), **{name: value})
