"""What a part's module is written with. It lists its paths in ``PATHS``::

PATHS = [
    FastPath(
        "im2col transpose",
        lambda: mock.patch.dict(backend.PATHS, im2col=the_other_rows),
        [columns("im2col", "resnet3x3", order="N L (K C)")],
    ),
]
"""

from benchmarks.fast_paths.cases import Case, FastPath, columns, convolution
from benchmarks.fast_paths.measures import FIRST_CALL, HOST_TIME, MEMORY, TIME, Measure

__all__ = [
    "FIRST_CALL",
    "HOST_TIME",
    "MEMORY",
    "TIME",
    "Case",
    "FastPath",
    "Measure",
    "columns",
    "convolution",
]
