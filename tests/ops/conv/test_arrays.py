"""Arrays on the host: their kinds, odd memory, overlaps and empty axes."""

import dataclasses

import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import assert_same_values, whole_numbers
from tests.support.conv_problems import OPERATIONS, Problem

each_operation = pytest.mark.parametrize("operation", OPERATIONS)


@pytest.fixture
def problem(simulated):
    if simulated:
        return Problem("NHWC", (2, 3), (2, 2), 2, 2, padding=(0, (1, 0)))
    return Problem("NHWC", (6, 9), (3, 2), 16, 17, batch=2, padding=1)


def whole_call(rng, operation, problem):
    """The arrays of a call, with a bias where it takes one, and its exact result."""
    shapes = [*problem.factor_shapes(operation), *[problem.bias_shape(operation)] * ("grad" not in operation)]
    arrays = [whole_numbers(rng, shape) for shape in shapes]
    return arrays, getattr(conv_reference, operation)(*arrays, **problem.keywords(operation)).astype(
        np.float32
    )


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def placed(values, offset, gap):
    step = values.itemsize + gap
    block = np.zeros(values.size * step + offset, np.uint8)
    copy = np.ndarray(values.size, values.dtype, block, offset, (step,)).reshape(values.shape)
    copy[...] = values
    return copy


MEMORIES = {
    "other byte order": swapped,
    "unaligned": lambda values: placed(values, 1, 0),
    "unaligned steps": lambda values: placed(values, 0, 1),
    "off by 4": lambda values: placed(values, 4, 0),
    "Fortran": np.asfortranarray,
    "reversed": lambda values: np.flip(np.flip(values).copy()),
}


@each_operation
@pytest.mark.parametrize("store", MEMORIES.values(), ids=MEMORIES)
def test_odd_memory(rng, backend, problem, operation, store):
    arrays, expected = whole_call(rng, operation, problem)
    out = store(np.full_like(expected, np.nan))
    getattr(numcol, operation)(*map(store, arrays), out=out, backend=backend, **problem.keywords(operation))
    assert_same_values(out.astype(np.float32), expected)


@each_operation
def test_broadcast_and_read_only_inputs(rng, backend, problem, operation):
    first, second = problem.factor_shapes(operation)
    factors = [
        np.broadcast_to(whole_numbers(rng, (*first[:-1], 1)), first),
        np.broadcast_to(whole_numbers(rng, second[2:]), second),
    ]
    keywords = problem.keywords(operation)
    result = getattr(numcol, operation)(*factors, backend=backend, **keywords)
    assert_same_values(result, getattr(conv_reference, operation)(*factors, **keywords).astype(np.float32))
    assert result.flags.c_contiguous and result.flags.writeable


@each_operation
def test_out_may_overlap_any_input(rng, backend, problem, operation):
    arrays, expected = whole_call(rng, operation, problem)
    for index, values in enumerate(arrays):
        block = np.zeros(values.size + expected.size, np.float32)
        moved, out = (
            block[1 : 1 + values.size].reshape(values.shape),
            block[: expected.size].reshape(expected.shape),
        )
        moved[...] = values
        given = [*arrays[:index], moved, *arrays[index + 1 :]]
        getattr(numcol, operation)(*given, out=out, backend=backend, **problem.keywords(operation))
        assert_same_values(out, expected, index)


def test_filtering_in_place(rng, compiled_backend):
    photo, blur = whole_numbers(rng, (300, 400)), whole_numbers(rng, (5, 5))
    expected = conv_reference.conv(photo, blur, padding="same", layout="HW").astype(np.float32)
    numcol.conv(photo, blur, padding="same", out=photo, backend=compiled_backend)
    assert_same_values(photo, expected)


@each_operation
@pytest.mark.parametrize("empty", ["batch", "channels", "filters"])
def test_an_empty_axis_gives_an_empty_result_or_sums_of_nothing(rng, backend, problem, operation, empty):
    problem = dataclasses.replace(problem, **{empty: 0})
    arrays, expected = whole_call(rng, operation, problem)
    out = np.full_like(expected, np.nan)
    getattr(numcol, operation)(*arrays, out=out, backend=backend, **problem.keywords(operation))
    assert_same_values(out, expected)


def test_an_image_that_is_all_padding(backend):
    result = numcol.conv(np.float32([]), np.float32([1, 2]), np.float32([5]), padding=2, backend=backend)
    assert result.tolist() == [5, 5, 5]


def test_lists():
    assert numcol.conv([1.0, 2, 4], [1.0, -1]).tolist() == [-1, -2]


@each_operation
@pytest.mark.parametrize("kind", ["torch", "jax.numpy"])
def test_the_result_is_of_the_first_arguments_kind(rng, operation, kind):
    module = pytest.importorskip(kind)
    where = {"device": pytest.importorskip("jax").devices("cpu")[0]} if kind == "jax.numpy" else {}
    problem = Problem("NCHW", (5, 6), (3, 3), 3, 4, batch=2, pad_mode="edge", padding=1)
    (first, *rest), expected = whole_call(rng, operation, problem)
    function, keywords = getattr(numcol, operation), problem.keywords(operation)
    foreign = module.asarray(first, **where)
    for given, others in (foreign, rest), (first, [module.asarray(array, **where) for array in rest]):
        result = function(given, *others, **keywords)
        assert type(result) is type(given)
        assert_same_values(np.asarray(result), expected)


def test_bfloat16_tensors_in_pytorchs_channels_last_format(rng):
    pytorch = pytest.importorskip("torch")
    image, weight = (pytorch.from_numpy(whole_numbers(rng, shape)) for shape in [(2, 5, 6, 7), (4, 5, 3, 3)])
    narrow = (tensor.bfloat16().contiguous(memory_format=pytorch.channels_last) for tensor in (image, weight))
    result = numcol.conv(*narrow, padding=1)
    assert result.dtype == pytorch.bfloat16
    assert pytorch.equal(result, pytorch.conv2d(image, weight, padding=1).bfloat16())
