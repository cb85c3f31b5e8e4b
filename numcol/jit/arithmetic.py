"""A convolution's dtypes: in which it multiplies, sums and answers. Kernels are compiled for these."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64
from numcol.core.dtypes import working as working
from numcol.core.errors import check_choice
from numcol.jit.epilogue import Epilogue

INT32 = np.dtype(np.int32)
ROUNDINGS = (
    "tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
)  # fmt: skip


class Product(NamedTuple):
    """Each factor is rounded, if `rounding` names a format, and converted to the accumulator's dtype."""

    image: np.dtype
    weight: np.dtype  # of the other factor: in a weight gradient, the gradient
    accumulator: np.dtype  # int32, int64, uint64, float32, float64, complex64 or complex128
    rounding: str | None = None
    conjugated: str | None = None  # the factor, "image" or "weight", that is complex and enters conjugated

    def __repr__(self) -> str:
        return "_".join(str(field) for field in self if field is not None)


class OutputStage(NamedTuple):
    """From a sum to an element of the result: the bias, the epilogue, and one rounding."""

    accumulator: np.dtype
    result: np.dtype
    operands: tuple[np.dtype, ...] = ()  # the bias is the first
    biased: bool = False
    epilogue: Epilogue | None = None

    @property
    def value(self) -> np.dtype:
        """Of the sum plus the bias."""
        return promote(self.accumulator, self.operands[0]) if self.biased else self.accumulator

    @property
    def returned(self) -> np.dtype:
        """Of what is rounded to the result."""
        return self.epilogue.returns if self.epilogue else self.value

    def __repr__(self) -> str:
        return "_".join(map(str, (*self[:2], *self.operands, self.biased, self.epilogue)))


def promote(first: np.dtype, second: np.dtype) -> np.dtype:
    """As NumPy does. It has no sound rule for ml_dtypes' floats, so those go the way of float16."""
    if first == second:
        return first
    small = [dtype for dtype in (first, second) if dtypes.is_small_float(dtype)]
    if len(small) == 2:
        narrow, wide = sorted(small, key=lambda dtype: dtype.itemsize)
        return wide if narrow.itemsize < wide.itemsize else FLOAT32
    common = np.promote_types(*(np.float16 if dtype in small else dtype for dtype in (first, second)))
    if common != np.float16:
        return common
    return small[0] if small[0].itemsize == 2 else common


def default_result(image: np.dtype, weight: np.dtype) -> np.dtype:
    result = promote(image, weight)
    return INT32 if dtypes.is_integer(result) and result.itemsize < 4 else result


def rounding(compute_dtype: Any) -> str | None:
    """The name of a `compute_dtype`, which may also be given as a dtype."""
    if compute_dtype is None:
        return None
    if not isinstance(compute_dtype, str):
        with contextlib.suppress(TypeError):
            compute_dtype = dtypes.as_dtype(compute_dtype).name
    return check_choice("compute_dtype", compute_dtype, ROUNDINGS)


def accumulator(image: np.dtype, weight: np.dtype, result: np.dtype, rounded: bool) -> np.dtype:
    common = promote(image, weight)
    if dtypes.is_complex(common) and rounded:
        raise TypeError(f"compute_dtype rounds real numbers; got inputs of {image} and {weight}")
    if dtypes.is_complex(common):
        return promote(common, dtypes.real_part(result)) if dtypes.is_complex(result) else common
    if dtypes.is_integer(common) and not rounded:
        roomier = result.itemsize >= 8 or result == np.uint32
        if image.itemsize == weight.itemsize == 1 and not roomier:
            return INT32
        return common if common.itemsize == 8 else INT64
    wide = common == FLOAT64 or (common == FLOAT32 and dtypes.real_part(result) == FLOAT64)
    return FLOAT64 if wide else FLOAT32
