"""Means of integers as LLVM code: sums over their counts, rounded to nearest even, exactly.

Counts are at most `dtypes.SHORT_MEAN`. A lane whose count is zero has no defined result.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from numcol.jit.primitives import Value, assembly, call, constant, like, on_gpu, pack, resize, unpack

_ALMOST_ONE = 0xFFFF
_ANCHOR = 1.5 * 2**23  # a float32 that is added to this is rounded to an integer, which lies in the low bits


def reciprocals(counts: np.ndarray) -> np.ndarray:
    """In fixed point, for `of_bytes`."""
    return _ALMOST_ONE // np.maximum(counts, 1)


def of_bytes(builder: Any, totals: Value, counts: Value, reciprocal: Value | None, signed: bool) -> Value:
    """In lanes of 16 bits. It divides only to find the counts' `reciprocal`, if that is not given."""

    def number(value: int) -> Value:
        return constant(totals.type, value)

    if reciprocal is None:
        floats = like(counts, ir.FloatType())
        inverse = builder.fdiv(constant(floats, float(_ALMOST_ONE)), builder.uitofp(counts, floats))
        reciprocal = builder.fptoui(inverse, counts.type)
    if signed:  # an even offset leaves the ties as they are
        totals = builder.add(totals, builder.mul(counts, number(128)))
    # The reciprocal is a little too small, so the guess is the result or one less. At a tie it is the floor.
    raised = builder.add(totals, builder.lshr(counts, number(1)))
    product = builder.mul(resize(builder, raised, 32), resize(builder, reciprocal, 32))
    guess = resize(builder, builder.lshr(product, constant(product.type, 16)), 16)
    twice = builder.shl(builder.sub(totals, builder.mul(guess, counts)), number(1))
    short = builder.icmp_signed(">", builder.or_(twice, builder.and_(guess, number(1))), counts)
    return builder.sub(builder.sub(guess, builder.sext(short, guess.type)), number(128 * signed))


def _divided(builder: Any, totals: Value, counts: Value) -> Value:
    """A GPU corrects the product with a reciprocal by its exact remainder, which finds every tie."""
    if not on_gpu(builder):
        return builder.fdiv(totals, counts)
    single, quotients = ir.FloatType(), []
    for total, count in zip(unpack(builder, totals), unpack(builder, counts), strict=True):
        reciprocal = assembly(builder, "rcp.approx.ftz.f32 $0, $1;", "=f,f", single, count, pure=True)
        guess = builder.fmul(total, reciprocal)
        rest = call(builder, "llvm.fma.f32", single, guess, builder.fsub(single(0), count), total)
        quotients.append(call(builder, "llvm.fma.f32", single, rest, reciprocal, guess))
    return pack(builder, quotients)


def of_halfwords(builder: Any, totals: Value, counts: Value) -> Value:
    """In lanes of 32 bits. float32 holds the sums, and its rounding cannot carry a quotient to a tie."""
    floats = like(totals, ir.FloatType())
    quotients = _divided(builder, builder.sitofp(totals, floats), builder.sitofp(counts, floats))
    anchor = constant(floats, _ANCHOR)
    return builder.sub(*(builder.bitcast(x, totals.type) for x in (builder.fadd(quotients, anchor), anchor)))
