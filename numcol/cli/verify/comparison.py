"""Random inputs, and the check of a result against the reference, within its rounding error."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numcol.cli.verify import reference
from numcol.cli.verify.cases import Case
from numcol.core import dtypes

_SEED = 0
_TF32_FRACTION_BITS = 10
_FASTMATH_ROUNDINGS = 419  # of the largest output: 5e-5 in float32
# Hopper's tensor cores keep about 13 bits in each sum of 128 products of these formats.
_TENSOR_CORE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_TENSOR_CORE_FLOAT8_ERROR = 2.0**-11


class Verdict(NamedTuple):
    correct: bool
    text: str


def _finfo(name: str) -> Any:
    import ml_dtypes  # slow to import, and the other commands do without it

    return ml_dtypes.finfo(dtypes.named(name).type)


def random_inputs(case: Case) -> list[np.ndarray]:
    """Floats lie within 1 of zero, where no compute dtype saturates. Integers avoid the sentinel, -128."""
    rng, dtype = np.random.default_rng(_SEED), dtypes.named(case.dtype)

    def draw(role: str) -> np.ndarray:
        if role == "kernel" and case.shared_kernel == "rank-1":
            return functools.reduce(np.multiply.outer, case.split(draw("taps")))
        if dtypes.is_integer(dtype):
            largest = 2 if role == "taps" else 127  # the axes' taps multiply
            return rng.integers(-largest, largest + 1, case.shape_of(role), dtype)
        values = rng.random(case.shape_of(role), np.float64 if dtype == np.float64 else np.float32)
        return (2 * values - 1).astype(dtype, copy=False)

    return [draw(role) for role in case.roles[:-1]]


def unwritten_result(case: Case) -> np.ndarray:
    """An `out` full of a sentinel, NaN or the least integer, which shows any element that a kernel skips."""
    sentinel = np.iinfo(case.result_dtype).min if dtypes.is_integer(case.result_dtype) else np.nan
    return np.full(case.shape_of(case.roles[-1]), sentinel, case.result_dtype)


def _count_unwritten(result: np.ndarray) -> int:
    if dtypes.is_integer(result.dtype):
        return int(np.count_nonzero(result == np.iinfo(result.dtype).min))
    return result.size - int(np.count_nonzero(np.isfinite(result)))


def _rounded(compute_dtype: str | None, values: np.ndarray) -> np.ndarray:
    """In float64, after rounding to nearest even in the compute dtype."""
    wide = values.astype(np.float64)
    if compute_dtype is None:
        return wide
    info = _finfo("float32" if compute_dtype == "tf32" else compute_dtype)
    fraction_bits = _TF32_FRACTION_BITS if compute_dtype == "tf32" else info.nmant
    step = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 1, info.minexp) - fraction_bits)
    return np.rint(wide / step) * step


def _tolerance(case: Case, on_gpu: bool, exact: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """The error of the sum in the accumulator, and of its one rounding to the result's dtype.

    A sum of n terms errs by about sqrt(n) roundings of the sum of their magnitudes. The worst case has n,
    which would let TF32 pass for float32.
    """
    accumulator = _finfo("float64" if case.dtype == "float64" else "float32")
    relative = (8 + 2 * math.sqrt(reference.longest_sum(case))) * float(accumulator.eps)
    if on_gpu and case.compute_dtype in _TENSOR_CORE_FLOAT8:
        relative += _TENSOR_CORE_FLOAT8_ERROR
    slack, result = relative * np.maximum(magnitudes, np.abs(exact)), _finfo(case.result_dtype.name)
    slack += case.fastmath * _FASTMATH_ROUNDINGS * float(accumulator.eps) * np.abs(exact).max()
    return slack + (np.abs(exact) + slack) * float(result.eps) / 2 + float(result.smallest_subnormal)


def compare(case: Case, inputs: list[np.ndarray], result: np.ndarray, on_gpu: bool) -> Verdict:
    """All of `result` must have been written, and a sample of it must agree with the reference."""
    if missed := _count_unwritten(result):
        return Verdict(False, f"MISMATCH: {missed:,} of {result.size:,} values are unwritten or not finite")

    *flat_inputs, flat_result = map(case.flat_view, case.roles, [*inputs, result])
    read = functools.partial(_rounded, case.compute_dtype)
    rounds = not case.only_copies and not dtypes.is_integer(result.dtype)
    checked, wrong, worst, example = 0, 0, 0.0, ""
    for index, compute in reference.parts(case, flat_inputs, np.random.default_rng(_SEED)):
        exact, actual = compute(read), flat_result[index].astype(np.float64)
        errors = np.abs(actual - exact)
        if rounds:
            errors /= _tolerance(case, on_gpu, exact, compute(lambda values: np.abs(read(values))))
        bad = ~(errors <= (1 if rounds else 0))
        if bad.any() and not example:
            example = f"{actual[bad][0]:.9g} for {exact[bad][0]:.9g}"
        checked, wrong, worst = checked + bad.size, wrong + int(bad.sum()), max(worst, float(errors.max()))
    if wrong:
        return Verdict(False, f"MISMATCH: {wrong:,} of {checked:,} values checked, such as {example}")
    closeness = f"within {worst:.2%} of the tolerance" if rounds else "exact"
    return Verdict(True, f"ok: {checked:,} values {closeness}")
