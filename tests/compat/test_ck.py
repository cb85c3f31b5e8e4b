"""Composable Kernel's operations against plain loops, and what they refuse."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import numcol
from numcol.compat import ck
from numcol.jit import epilogue
from tests.support.compat.ck_cases import (
    SMALL,
    assert_equal,
    check_column_to_image,
    check_conv,
    check_host_col2im,
    check_image_to_column,
    conv_problem,
    draw,
)

PATTERNS = "GN{}C", "N{}GC", "NGC{}"


@pytest.mark.parametrize(
    ("check", "ranks", "patterns"),
    [
        pytest.param(check_image_to_column, (1, 2, 3), PATTERNS[:2], id="image_to_column"),
        pytest.param(check_column_to_image, (1, 2, 3), PATTERNS[:2], id="column_to_image"),
        pytest.param(check_conv, (1, 2, 3), PATTERNS, id="grouped_conv_fwd"),
        pytest.param(check_host_col2im, (2,), PATTERNS[:1], id="host_col2im"),
    ],
)
def test_the_grid(check, ranks, patterns, backend, simulated, rng):
    layouts = [(rank, pattern) for rank in ranks for pattern in patterns]
    # A GPU compiles for each window. This step meets every rank and every pattern.
    for rank, pattern in layouts * 6 if backend == "cpu" else layouts[:: len(patterns) + 1] + layouts[4:5]:
        case = draw(rng, rank, pattern, (1, 2))._replace(batch=1) if simulated else draw(rng, rank, pattern)
        check(case, rng, backend=backend)


@pytest.mark.parametrize(
    ("check", "dtype"),
    [(check_image_to_column, ml_dtypes.bfloat16), (check_column_to_image, np.float16), (check_conv, np.int8)],
)
def test_other_dtypes(check, dtype, backend, rng):
    check(SMALL, rng, dtype, backend=backend)


def test_host_col2im_sums_in_float64(backend):
    columns, image = np.zeros((3, 3), np.float32), np.full((1, 1, 1, 5), np.nan, np.float32)
    columns[[0, 1, 2], [2, 1, 0]] = 2**30, 3, -(2**30)  # the taps on the middle pixel
    ck.host_col2im(columns, image, [1, 3], [1, 3], 1, 1, 0, 0, backend=backend)
    assert image.ravel().tolist() == [0, 0, 3, 0, 0]


def test_host_col2im_stops_at_the_last_window():
    image = np.empty((1, 1, 2, 1), np.float32)
    ck.host_col2im(np.ones((2, 1), np.float32), image, [2, 1], [1, 1], 1, 1, 0, 0)
    assert image.ravel().tolist() == [1, 1]


def test_f8_rounds_to_even_and_saturates(backend):
    values = np.float16([17, 19, 0.3, 2**-11, 3 * 2**-11, 239, 300, -1e4, np.inf])
    result = ck.grouped_conv_fwd(
        values.reshape(1, 1, -1, 1), np.full((1, 1, 1, 1), 1.05, np.float16), 1, 1, 0, 0, layout="GNWC",
        compute_dtype="f8", backend=backend,
    )  # fmt: skip
    np.testing.assert_array_equal(result.ravel(), [16, 20, 0.3125, 0, 2**-9, 240, 240, -240, np.nan])


@pytest.mark.parametrize(
    ("element_op", "results"),
    [
        (ck.add_relu, {(2, 3): 5, (2, -3): 0}),
        (ck.add_relu_add, {(2, 3, -7): -2, (2, -3, 7): 7}),
        (ck.scale(0.5), {(3,): 1.5}),
        (ck.scale_add(np.float32(2)), {(3, 4): 10}),
        (ck.bilinear(2, -1), {(3, 4): 2}),
        (ck.scale_add_scale_add_relu(2, 3), {(1, 10, 100): 132, (1, 10, -100): 0}),
        (ck.add_clamp(-1, 6), {(2, 3): 5, (4, 3): 6, (-5, 3): -1}),
    ],
)
def test_element_ops_are_plain_functions(element_op, results):
    for function in element_op, pickle.loads(pickle.dumps(element_op)):
        assert {values: function(*values) for values in results} == results
    assert np.isnan(element_op(np.nan, *next(iter(results))[1:]))


def test_d_tensors_and_new_coefficients_share_a_kernel(backend, rng):
    image, weight, sums = conv_problem(SMALL, rng)
    ds = [rng.integers(-9, 9, shape).astype(np.float32) for shape in (sums.shape, sums.shape[-2:])]
    out, compiled = np.empty(sums.shape, np.float32), set()
    for a1, a2 in (2, 3), (0.5, np.float32(-1)):
        result = ck.grouped_conv_fwd(
            image, weight, *SMALL.steps, layout=SMALL.layout, ds=ds,
            element_op=ck.scale_add_scale_add_relu(a1, a2), out=out, backend=backend,
        )  # fmt: skip
        assert result is out
        assert_equal(out, np.maximum(a1 * sums + a2 * ds[0] + ds[1], 0), np.float32, SMALL)
        compiled.add(epilogue.specialise.cache_info().misses)
    assert len(compiled) == 1


def test_an_element_op_is_an_epilogue_of_conv(backend):
    result = numcol.conv(
        np.float32([-5, 1, 9]), np.float32([1]), epilogue=ck.add_clamp(0, 6), operands=(2.0,), backend=backend
    )
    assert result.tolist() == [0, 3, 6]


def test_bad_coefficients_are_refused():
    for value in "2", 1j, np.ones(2):
        with pytest.raises(TypeError, match="a must be a real number"):
            ck.scale(value)
    with pytest.raises(ValueError, match="lo must be at most hi"):
        ck.add_clamp(1, 0)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def sound_arguments(name):
    """The array that is written comes first."""
    steps = {"strides": [1, 1], "dilations": [1, 1], "left_pads": [0, 0], "right_pads": [0, 0]}
    image, window = ones(1, 1, 3, 3, 2), {"filter_lengths": [2, 2], "layout": "GNHWC"}
    return {
        "image_to_column": {"out": -ones(1, 4, 8), "image": image, **window},
        "column_to_image": {"image": image, "columns": ones(1, 4, 8), **window},
        "grouped_conv_fwd": {
            "out": ones(1, 1, 2, 2, 1), "image": image, "weight": ones(1, 1, 2, 2, 2), "layout": "GNHWC",
        },
        "host_col2im": {
            "in_nchw": ones(1, 2, 3, 3), "in_eb": ones(8, 4), "filter_sizes": [2, 2], "output_sizes": [2, 2],
        },
    }[name] | steps  # fmt: skip


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("image_to_column", {"layout": "NGCHW"}, ValueError, "layout must be one of"),
        ("image_to_column", {"image": ones(1, 0, 3, 3, 2)}, ValueError, "no axis of length 0"),
        ("image_to_column", {"filter_lengths": [0, 2]}, ValueError, "filter_lengths must be at least 1"),
        ("image_to_column", {"filter_lengths": [4, 2]}, ValueError, "spans 4 pixels"),
        ("image_to_column", {"strides": [1]}, ValueError, "strides must have one entry for each of 2"),
        ("image_to_column", {"left_pads": [-1, 0]}, ValueError, "left_pads must be at least 0"),
        ("image_to_column", {"out": ones(1, 3, 8)}, ValueError, "out must have shape"),
        ("column_to_image", {"columns": ones(1, 3, 8)}, ValueError, "must have shape"),
        ("column_to_image", {"columns": ones(1, 4, 8, dtype=np.int8)}, TypeError, "must have dtype"),
        ("column_to_image", {"image": ones(1, 1, 3, 3, 2).tolist()}, TypeError, "image must be an array"),
        ("column_to_image", {"image": np.broadcast_to(ones(2), (1, 1, 3, 3, 2))}, ValueError, "writable"),
        ("column_to_image", {"dilations": [1.0, 1]}, TypeError, "dilations takes integers"),
        ("grouped_conv_fwd", {"layout": "NCHW"}, ValueError, "layout must be one of"),
        ("grouped_conv_fwd", {"weight": ones(1, 0, 2, 2, 2)}, ValueError, "no axis of length 0"),
        ("grouped_conv_fwd", {"weight": ones(1, 1, 2, 2, 2, dtype=np.int8)}, TypeError, "must have dtype"),
        ("grouped_conv_fwd", {"ds": ones(1), "element_op": ck.add_relu}, TypeError, "ds must be a tuple"),
        ("grouped_conv_fwd", {"ds": (1.0,)}, ValueError, "ds need an element_op"),
        ("grouped_conv_fwd", {"ds": (1.0,), "element_op": ck.scale(2)}, TypeError, "must have length 0"),
        ("grouped_conv_fwd", {"compute_dtype": "f4"}, ValueError, "compute_dtype"),
        ("host_col2im", {"output_sizes": [1, 4]}, ValueError, r"output_sizes must be \(2, 2\)"),
        ("host_col2im", {"in_eb": ones(8, 3)}, ValueError, "must have shape"),
        ("host_col2im", {"in_nchw": ones(2, 3, 3)}, ValueError, "4 axes"),
        ("host_col2im", {"in_eb": ones(8, 4, dtype=np.float16)}, TypeError, "must have dtype"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(name, change, error, message):
    arguments = sound_arguments(name) | change
    written = next(iter(arguments.values()))
    before = np.copy(written)
    with pytest.raises(error, match=message):
        getattr(ck, name)(**arguments)
    np.testing.assert_array_equal(written, before)
