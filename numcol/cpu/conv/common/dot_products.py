"""Dot-product instructions (pmaddwd, VNNI, AVX-512 BF16): a few narrow products added into a 32-bit lane.

The microkernel sees such a *bundle* of channels as one 32-bit number. Integer sums stay exact. In bfloat16,
the hardware flushes subnormal factors and sums to zero.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol.core import dtypes
from numcol.jit import host
from numcol.jit.arithmetic import INT32, Product
from numcol.jit.primitives import I16, Value, assembly, call

_INT8, _UINT8, _INT16 = map(np.dtype, ("int8", "uint8", "int16"))
# For each width of vector: the feature that it needs, and the instruction.
_PAIRS = {
    16: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


class Dot(NamedTuple):
    """The dtypes in which the factors are multiplied."""

    image: np.dtype
    weight: np.dtype

    @property
    def depth(self) -> int:
        """The channels of a bundle."""
        return INT32.itemsize // self.image.itemsize


def _has_vnni() -> bool:
    return host.VECTOR_BYTES == 64 and "avx512vnni" in host.FEATURES


def _has_fast_bfloat16() -> bool:
    """On Intel's processors the instruction is slower than float32."""
    return host.IS_AMD and host.VECTOR_BYTES == 64 and "avx512bf16" in host.FEATURES


def fits_bfloat16(product: Product) -> bool:
    names = (product.rounding or factor.name for factor in (product.image, product.weight))
    return product.accumulator == dtypes.FLOAT32 and all(n.startswith(("bfloat16", "float8")) for n in names)


def choose(product: Product) -> Dot | None:
    if _has_fast_bfloat16() and fits_bfloat16(product):
        return Dot(*[dtypes.named("bfloat16")] * 2)
    if product.accumulator != INT32 or _PAIRS[host.VECTOR_BYTES][0] not in host.FEATURES:
        return None
    if _has_vnni() and {product.image, product.weight} == {_INT8, _UINT8}:
        return Dot(product.image, product.weight)
    return Dot(_INT16, _INT16)


def spare_registers(dot: Dot | None) -> int:
    return int(dot is not None and not _has_vnni())


def multiply_add(builder: Any, dot: Dot, pixels: Value, weights: Value, total: Value) -> Value:
    if dtypes.is_float(dot.image):  # the intrinsic's types differ between LLVM's releases
        return assembly(
            builder, "vdpbf16ps $3, $2, $0", "=v,0,v,v", total.type, total, pixels, weights, pure=True
        )
    if dot.image != _INT16:
        unsigned_first = (pixels, weights) if dot.image == _UINT8 else (weights, pixels)
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, *unsigned_first)
    if _has_vnni():
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", total.type, total, pixels, weights)
    halves = (builder.bitcast(each, ir.VectorType(I16, 2 * total.type.count)) for each in (pixels, weights))
    return builder.add(total, call(builder, _PAIRS[host.VECTOR_BYTES][1], total.type, *halves))
