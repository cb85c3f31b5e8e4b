"""The filters of ``scipy.ndimage``, with its arguments, on numcol's kernels. SciPy itself is not needed.

``input`` is any array that numcol takes, and the result is of its kind. The functions share these arguments:

output : array or dtype, optional
    Receives the result, and may be ``input`` itself; or names its dtype, by default that of ``input``.
    Integer results round once, to nearest, and saturate.
mode : str
    What lies beyond the edges: ``"reflect"`` or ``"grid-mirror"`` (``b a | a b c``), ``"mirror"``
    (``c b | a b c``), ``"nearest"``, ``"wrap"`` or ``"grid-wrap"``, ``"constant"`` or ``"grid-constant"``.
    A filter that goes one axis at a time also takes one for each axis.
cval : number
    The value beyond the edges under ``"constant"``.
origin : int, or one for each axis
    At 0, tap ``size // 2`` lies on the pixel. A positive one moves the window towards lower indices.
size : int, or one for each axis
    The window's shape.
footprint : array, optional
    In place of ``size``: the window, true at the taps that count.
axis, axes : int, sequence of int
    Those to filter along. By default ``axes`` is all of them.
"""

from numcol.compat.ndimage.boxes import (
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    uniform_filter,
    uniform_filter1d,
)
from numcol.compat.ndimage.correlation import convolve, convolve1d, correlate, correlate1d
from numcol.compat.ndimage.gaussian import gaussian_filter, gaussian_filter1d
from numcol.compat.ndimage.generic import generic_filter
from numcol.compat.ndimage.ranks import median_filter, percentile_filter, rank_filter

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "generic_filter", "maximum_filter", "maximum_filter1d", "median_filter", "minimum_filter",
    "minimum_filter1d", "percentile_filter", "rank_filter", "uniform_filter", "uniform_filter1d",
]  # fmt: skip
