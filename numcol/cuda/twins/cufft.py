"""cuFFT's transforms, by NumPy. They are not scaled, and the inverse of a real one spoils its input."""

import ctypes
import math

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime.launch import Transform
from numcol.jit import memory
from numcol.ops.conv.overlap_save import spectrum_dtype, spectrum_shape


def _array(address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory.check_readable(address, size := math.prod(shape) * dtype.itemsize)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def transform(lengths: tuple[int, ...], count: int, dtype: np.dtype, inverse: bool) -> tuple[int, Transform]:
    forms = [((count, *lengths), dtype), ((count, *spectrum_shape(lengths, dtype)), spectrum_dtype(dtype))]
    is_real, axes = not dtypes.is_complex(dtype), range(1, 1 + len(lengths))
    function = ((np.fft.fftn, np.fft.ifftn), (np.fft.rfftn, np.fft.irfftn))[is_real][inverse]

    @np.errstate(all="ignore")
    def run(source: int, target: int, workspace: int, stream: int) -> None:
        given, made = _array(source, *forms[inverse]), _array(target, *forms[not inverse])
        made[...] = function(given, lengths, axes, "ortho") * math.sqrt(math.prod(lengths))
        if inverse and is_real:
            given.fill(np.nan)

    return 0, run
