"""Chooses an implicit GEMM's op class, the dtype of its factors, and how long its sums may be."""

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32
from numcol.cuda.conv.records import MMA, SIMT, WGMMA, GemmConfig, Tile
from numcol.cuda.runtime.launch import INDEX_LIMIT, Limits
from numcol.jit.arithmetic import INT32, Product
from numcol.ops.conv.plan import ConvPlan

HOPPER = 9, 0
FLOAT16 = np.dtype(np.float16)
# The compute capabilities on which three tf32 products are faster than one in float32.
_FAST_TF32 = (8, 0), (9, 0), (10, 0), (10, 3)
_LEAST_TF32X3_DEPTH = 32  # a shorter sum gains nothing from 3xTF32, and would lose a last bit
# Adding n equal terms errs by about n / 10 ulp: at 576 terms of float32, by 7e-6 of the sum.
_SINGLE, _COARSE, _DOUBLE = 576, 1 << 14, 1 << 16


def longest_sum(plan: ConvPlan) -> int:
    """The additions that one sum may take before it must be split or compensated. More are allowed where the
    factors or the result are coarsely rounded."""
    accumulator = dtypes.real_part(plan.product.accumulator)
    if dtypes.is_integer(accumulator):
        return INDEX_LIMIT
    if accumulator != FLOAT32:
        return _DOUBLE
    return _COARSE if plan.product.rounding or dtypes.is_small_float(plan.output_stage.result) else _SINGLE


def _tensor_factors(product: Product, transposed: bool, limits: Limits) -> tuple[np.dtype, np.dtype] | None:
    """The dtypes in which tensor cores multiply these factors exactly."""
    given, rounding = product[:2], product.rounding
    if product.accumulator == INT32 and not transposed:
        first, second = (np.dtype(np.uint8) if dtype.kind == "b" else dtype for dtype in given)
        return first, second
    if product.accumulator != FLOAT32:
        return None
    if rounding in ("float8_e4m3fn", "float8_e5m2") and limits.capability >= (8, 9) and not transposed:
        common = dtypes.named(rounding)
    elif rounding:
        common = dtypes.named({"tf32": "float32", "bfloat16": "bfloat16"}.get(rounding, "float16"))
    else:  # either 16-bit float holds every number of 8 bits
        wide = {dtype for dtype in given if dtype.itemsize > 1} or {FLOAT16}
        common = wide.pop()
        if wide or not dtypes.is_small_float(common):
            return None
    return common, common


def gemm_config(product: Product, transposed: bool, depth: int, limits: Limits) -> GemmConfig:
    """Without its tile, which `tiles.choices` adds."""
    accumulator, tile, both = product.accumulator, Tile(0, 0, 0, 0, 0, 0), (transposed, transposed)
    factors = _tensor_factors(product, transposed, limits) if limits.capability >= (8, 0) else None
    if factors:
        hopper = limits.capability == HOPPER and not (transposed and factors[0].itemsize > 2)
        return GemmConfig(WGMMA if hopper else MMA, tile, factors, accumulator, False, both)
    tf32x3 = accumulator == FLOAT32 and limits.capability in _FAST_TF32 and depth >= _LEAST_TF32X3_DEPTH
    return GemmConfig(MMA if tf32x3 else SIMT, tile, (accumulator, accumulator), accumulator, tf32x3, both)


def has_tma(gemm: GemmConfig, limits: Limits) -> bool:
    """`wgmma` takes 3xTF32 too, unless it is transposed, but only from TMA."""
    return gemm.op_class == WGMMA or (gemm.tf32x3 and limits.capability == HOPPER and not gemm.transposed[0])
