"""Conversions between dtypes: rounding, saturation, and every value of the small floats."""

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.extending import intrinsic

from numcol import col2im
from numcol.jit import casts
from tests.support import cases, reference
from tests.support.cases import assert_same_values

LANES = 16
# A whole kernel takes seconds to compile. So on the CPU these pairs go through col2im, and the others through
# the same generator of code alone.
IN_A_CPU_KERNEL = {
    *[
        pair
        for small in ("float16", "bfloat16", "float8_e4m3fn")
        for pair in (("float32", small), (small, "float32"))
    ],
    ("float32", "uint8"),
    ("float64", "int64"),
    ("float64", "float16"),
    ("int64", "int8"),
}


def cast_by_vectors(values, dtype):
    source = values.dtype

    def emit(context, builder, signature, addresses):
        given, wanted = (ir.VectorType(casts.bits_type(each), LANES).as_pointer() for each in (source, dtype))
        numbers = casts.decode(builder, builder.load(builder.inttoptr(addresses[0], given), align=1), source)
        bits = casts.encode(builder, numbers, casts.working(source), None, dtype)
        builder.store(bits, builder.inttoptr(addresses[1], wanted), align=1)
        return context.get_dummy_value()

    primitive = intrinsic(lambda context, given, wanted: (numba.none(numba.int64, numba.int64), emit))
    convert = numba.njit(lambda given, wanted: primitive(given, wanted))
    rows = np.resize(values, (-(-len(values) // LANES), LANES))
    result = np.empty(rows.shape, dtype)
    for given, wanted in zip(rows, result, strict=True):
        convert(given.ctypes.data, wanted.ctypes.data)
    return result.ravel()[: len(values)]


def cast(values, dtype, backend):
    """With one tap to a window, col2im only converts."""
    if backend == "cpu" and (values.dtype.name, np.dtype(dtype).name) not in IN_A_CPU_KERNEL:
        return cast_by_vectors(values, np.dtype(dtype))
    return col2im(values[None], values.shape, 1, dtype=dtype, backend=backend)


def sample(rng, values, simulated):
    return rng.permutation(values)[:500] if simulated else values


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def finite_values(dtype):
    with np.errstate(invalid="ignore"):
        values = every_value(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("float32", "bool"), ("float32", "int8"), ("float32", "uint8"), ("float32", "int32"),
        ("float32", "uint64"), ("float64", "uint16"), ("float64", "uint32"), ("float64", "int64"),
    ],
)  # fmt: skip
def test_floats_round_to_nearest_even_and_saturate(backend, source, result):
    edges = np.array([2.0**bits for bits in (0, 7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64, 100)], source)
    halves = np.arange(6, dtype=source) + 0.5
    near = [np.nextafter(values, side) for values in (edges, halves) for side in (0, np.inf)]
    values = np.concatenate(
        [edges, halves, edges - 0.5, edges - 1.5, *near, [0, np.inf, np.nan]], dtype=source
    )
    values = np.concatenate([values, -values])
    assert_same_values(cast(values, result, backend), reference.rounded(values, result))


@pytest.mark.parametrize(
    ("source", "result"), [("int64", "int8"), ("int64", "uint64"), ("uint64", "int64"), ("int32", "bool")]
)
def test_integers_saturate(backend, source, result):
    numbers = [
        sign * 2**bits + step for sign in (1, -1) for bits in (0, 7, 8, 31, 63, 64) for step in (-1, 0, 1)
    ]
    values = reference.rounded(np.array(numbers, object), source)
    assert_same_values(cast(values, result, backend), reference.rounded(values, result))


@pytest.mark.parametrize("dtype", cases.SMALL_FLOATS)
def test_every_small_float_decodes(rng, backend, simulated, dtype):
    values = sample(rng, every_value(dtype), simulated)
    with np.errstate(invalid="ignore"):
        expected = values.astype(np.float32)
    assert_same_values(cast(values, np.float32, backend), expected)


@pytest.mark.parametrize("dtype", cases.SMALL_FLOATS)
def test_rounding_to_every_small_float(rng, backend, simulated, dtype):
    exact = finite_values(dtype)
    beyond = 2 * exact[-1] - exact[-2]
    ladder = np.concatenate([[-beyond], exact, [beyond]])
    ties = ((ladder[1:] + ladder[:-1]) / 2).astype(np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    values = np.float32([*sample(rng, values, simulated), np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-45])
    with np.errstate(all="ignore"):
        expected = values.astype(dtype)
    assert_same_values(cast(values, dtype, backend), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float64_rounds_once(rng, backend, simulated, dtype):
    # By way of float32 these would become ties, and half of them would go the wrong way.
    exact = finite_values(dtype)
    lower = sample(rng, np.arange(len(exact) - 1), simulated)
    ties = (exact[lower] + exact[lower + 1]) / 2
    values = np.concatenate([np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    expected = np.concatenate([exact[lower], exact[lower + 1]]).astype(dtype)
    assert_same_values(cast(values, dtype, backend), expected)
