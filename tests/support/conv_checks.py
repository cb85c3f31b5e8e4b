"""How far a result may lie from the reference, and the check of one call against it."""

import functools

import ml_dtypes
import numpy as np

import numcol
from tests.support import conv_reference
from tests.support.cases import Guarded, random_bits
from tests.support.conv_problems import random_values
from tests.support.reference import rounded

# Hopper's tensor cores keep about 13 bits inside each run of 128 products of these.
_TENSOR_CORE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_TENSOR_CORE_FLOAT8_ERROR = 2.0**-11
FASTMATH_BOUND = 5e-5  # of the largest output


def _finfo(dtype):
    return ml_dtypes.finfo(np.dtype(dtype).newbyteorder("=").type)


def _magnitude(values):
    with np.errstate(invalid="ignore"):
        wide = np.asarray(values).astype(np.complex128)
    return np.where(np.isfinite(wide), np.abs(wide), 0)


def expect(operation, first, second, bias=None, compute_dtype=None, on_gpu=False, **keywords):
    """The reference's result, and how far from each of its elements a sum may lie before its last rounding.

    A sum of n products errs by about sqrt(n) roundings of the sum of their magnitudes. The worst case has n,
    which is loose enough to let TF32 pass for float32.
    """
    function = measure = count = functools.partial(getattr(conv_reference, operation), **keywords)
    if keywords.get("pad_value", 0) != 0 and operation != "conv_grad_image":  # it is rounded as a pixel is
        pad = np.array(keywords["pad_value"], (first if operation == "conv" else second).dtype)
        pad = conv_reference.in_format(pad, compute_dtype) if compute_dtype else pad
        function, measure, count = (
            functools.partial(function, pad_value=value) for value in (pad.item(), _magnitude(pad), 1)
        )
    double = any(factor.dtype.name in ("float64", "complex128") for factor in (first, second))
    formats = {compute_dtype} if compute_dtype else {first.dtype.name, second.dtype.name}
    if compute_dtype:
        first, second = (conv_reference.in_format(factor, compute_dtype) for factor in (first, second))
    arguments = [first, second] if bias is None else [first, second, bias]
    exact = function(*arguments)
    if exact.dtype.kind in "iu":
        return exact, 0

    terms = count(np.ones(first.shape), np.ones(second.shape))
    share = (8 + 2 * np.sqrt(terms)) * float(_finfo("float64" if double else "float32").eps)
    if on_gpu and formats <= {*_TENSOR_CORE_FLOAT8}:
        share += _TENSOR_CORE_FLOAT8_ERROR
    return exact, share * measure(*map(_magnitude, arguments))


def assert_close(actual, exact, slack=0, note=""):
    """`actual` is the rounding of a value within `slack` of `exact`. NaN and infinity must match."""
    assert actual.shape == exact.shape, note
    if actual.dtype.kind == "c":
        for part in np.real, np.imag:
            assert_close(part(actual), part(exact), slack, note)
        return
    with np.errstate(invalid="ignore"):
        low, high = (rounded(bound, actual.dtype) for bound in (exact - slack, exact + slack))
        if actual.dtype.kind not in "biu":
            actual, low, high = (array.astype(np.float64) for array in (actual, low, high))
    good = ((low <= actual) & (actual <= high)) | (np.isnan(actual) & (np.isnan(low) | np.isnan(high)))
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        found = f"{at} is {actual[at]}, not from {low[at]} to {high[at]}"
        raise AssertionError(f"{np.count_nonzero(~good)} of {good.size} are wrong: {found}; {note}")


def assert_within_bound(actual, exact, bound=FASTMATH_BOUND, note=""):
    assert_close(actual, exact, bound * np.abs(exact[np.isfinite(exact)]).max(initial=0), note)


def check(
    rng, operation, problem, backend, dtype="float32", *, second_dtype=None, result=None, biased=False,
    strided=0.0, aligned=False, compute_dtype=None,
):  # fmt: skip
    """One call on random values, into an `out` amid guard bands. `strided` is each array's chance of odd
    strides, and `result` the dtype of `out`, by default `dtype`."""
    values = list(problem.factors(rng, operation, dtype, second_dtype))
    if biased and operation in ("conv", "conv_transpose"):
        values.append(random_values(rng, problem.bias_shape(operation), result or dtype))
    keywords = problem.keywords(operation) | {"compute_dtype": compute_dtype}
    exact, slack = expect(operation, *values, on_gpu=backend == "cuda", **keywords)

    arrays = [*values, random_bits(rng, exact.shape, result or dtype)]
    *inputs, out = (Guarded(rng, array, rng.random() < strided, aligned) for array in arrays)
    function = getattr(numcol, operation)
    assert function(*(each.array for each in inputs), out=out.array, backend=backend, **keywords) is out.array
    assert_close(out.array, exact, slack, problem)
    assert out.intact(), problem
    for given, value in zip(inputs, values, strict=True):
        assert given.array.tobytes() == value.tobytes(), problem
