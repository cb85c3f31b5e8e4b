"""Gives an array of any rank a layout, with the filtered axes among its spatial ones."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from numcol.compat.ndimage.arguments import Span, Spans
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.window import MAX_RANK, Shape
from numcol.ops.windows.base import Sliding

_MOST_AXES = MAX_RANK + 2  # with N and C
_ALWAYS_FIT = (_MOST_AXES - 1) // 2  # filtered axes, with others between them and at both ends


class Arrangement(NamedTuple):
    shape: Shape  # to view the array in
    layout: str
    axes: tuple[int | None, ...]  # for each spatial axis, the array's own, or None if it is not filtered
    spans: tuple[Span, ...]

    @property
    def kernel(self) -> Shape:
        return tuple(span.size for span in self.spans)

    @property
    def options(self) -> dict[str, Any]:
        """For a result of the array's own shape."""
        modes = tuple(span.pad_mode for span in self.spans)
        return {
            "stride": 1,
            "padding": tuple((span.before, span.size - 1 - span.before) for span in self.spans),
            "dilation": 1,
            "layout": self.layout,
            "pad_mode": modes if len(set(modes)) > 1 else modes[0],
        }

    @property
    def sliding(self) -> Sliding:
        return Sliding(self.kernel, **self.options)

    def laid_out(self, taps: np.ndarray) -> np.ndarray:
        """Weights or a mask, with the window's axes."""
        return taps.reshape(self.kernel)


def _merged(shape: Shape, spans: Spans) -> list[tuple[int | None, int]]:
    """Each axis if it is filtered, and its size. Among too many, unfiltered neighbours become one."""
    axes = [(axis if axis in spans else None, size) for axis, size in enumerate(shape)]
    if len(shape) <= MAX_RANK:
        return axes
    runs = itertools.groupby(axes, lambda each: each[0])
    return [(axis, math.prod(size for _, size in run)) for axis, run in runs]


def _fits(shape: Shape, spans: Spans) -> bool:
    return len(spans) <= MAX_RANK and len(_merged(shape, spans)) <= _MOST_AXES


def arranged(shape: Shape, spans: Spans) -> Arrangement:
    if not _fits(shape, spans):
        raise ValueError(
            f"a filter that is not separable may span {MAX_RANK} axes, and {_MOST_AXES} with the runs of "
            f"other axes round them; got axes {sorted(spans)} of shape {shape}"
        )
    axes, sizes = zip(*_merged(shape, spans) or [(None, 1)], strict=True)
    idle = [at for at, axis in enumerate(axes) if axis is None][: len(axes) - 1]  # one must be spatial
    plain = {at: "C" if at else "N" for at in idle[-1:]} | dict.fromkeys(idle[:-1][:1], "N")
    spatial = tuple(axis for at, axis in enumerate(axes) if at not in plain)
    letters = iter(SPATIAL_LETTERS[-len(spatial) :])
    layout = "".join(plain.get(at) or next(letters) for at in range(len(axes)))
    alone = Span(1, 0, next((span.pad_mode for span in spans.values()), "constant"))
    return Arrangement(sizes, layout, spatial, tuple(spans.get(axis, alone) for axis in spatial))


def in_passes(shape: Shape, spans: Spans, most: int) -> list[Spans]:
    """Shares the axes of a separable filter among as few calls as can take them, at `most` each."""
    most = most if _fits(shape, spans) else min(most, _ALWAYS_FIT)
    given = list(spans.items())
    return [dict(given[start : start + most]) for start in range(0, len(given), most)] or [{}]
