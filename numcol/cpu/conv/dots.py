"""Instructions that multiply a few neighbouring 8-bit or 16-bit integers, and add them into one 32-bit lane.

To the microkernel, such a bundle of channels is one number of 32 bits. The sums stay exact.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numcol import host
from numcol.arithmetic import INT32, Product
from numcol.jit.primitives import I16, Value, call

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


def choose(product: Product) -> Dot | None:
    if product.accumulator != INT32 or _PAIRS[host.VECTOR_BYTES][0] not in host.FEATURES:
        return None
    if _has_vnni() and {product.image, product.weight} == {_INT8, _UINT8}:
        return Dot(product.image, product.weight)
    return Dot(_INT16, _INT16)


def spare_registers(dot: Dot | None) -> int:
    return int(dot is not None and not _has_vnni())


def multiply_add(builder: Any, dot: Dot, pixels: Value, weights: Value, total: Value) -> Value:
    if dot.image != _INT16:
        unsigned_first = (pixels, weights) if dot.image == _UINT8 else (weights, pixels)
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, *unsigned_first)
    if _has_vnni():
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", total.type, total, pixels, weights)
    halves = (builder.bitcast(each, ir.VectorType(I16, 2 * total.type.count)) for each in (pixels, weights))
    return builder.add(total, call(builder, _PAIRS[host.VECTOR_BYTES][1], total.type, *halves))
