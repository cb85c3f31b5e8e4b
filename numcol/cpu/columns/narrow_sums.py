"""Integer sums in as few bits as they need: a vector holds four times as many of 16 bits as of 64."""

import numpy as np

from numcol.core.dtypes import Reduction

_MOST_TAPS = 1 << 8  # so many bytes cannot overflow 16 bits


class _ByteSums(Reduction):
    """As a tuple it equals the reduction that it narrows, so caches of kernels must be `typed`."""

    @property
    def accumulator(self) -> np.dtype:
        return np.dtype(f"{super().accumulator.kind}2")

    def __repr__(self) -> str:
        return f"{super().__repr__()}_in_16"


def narrowed(reduction: Reduction, most_taps: int) -> Reduction:
    reduction = reduction.with_taps(most_taps)
    of_bytes = reduction.few_taps and reduction.source.itemsize == 1
    return _ByteSums._make(reduction) if of_bytes and most_taps <= _MOST_TAPS else reduction
