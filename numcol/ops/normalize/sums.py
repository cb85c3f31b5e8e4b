"""The arithmetic of statistics, as nodes of a graph for either device.

A few dozen terms are summed in float32, less an *anchor* from among them, so that an offset costs no digits.
Those sums become sums of the terms themselves in float64, which are then simply added.
"""

from collections.abc import Sequence

import numpy as np

from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit.graph.nodes import Node


def powers_of(deviation: Node, powers: int) -> list[Node]:
    return [deviation, deviation * deviation][:powers]


def widened(sums: Sequence[Node], anchor: Node, count: Node) -> list[Node]:
    """A mean alone has no anchor, which would make NaN of an infinity."""
    total, *squares, anchor, count = (each.astype(FLOAT64) for each in (*sums, anchor, count))
    if not squares:
        return [total]
    whole = total + count * anchor
    return [whole, squares[0] + anchor * (total + whole)]


def finished(sums: Sequence[Node], share: Node, eps: Node) -> list[Node]:
    """The mean, and any scale. `share` is one over the number of terms."""
    mean, *squares = (each * share for each in sums)
    variances = [mean.like(0).maximum(each - mean * mean) for each in squares]
    return [mean.astype(FLOAT32), *(scale_of(each.astype(FLOAT32), eps) for each in variances)]


def scale_of(variance: Node, eps: Node) -> Node:
    return 1 / (variance + eps).call("sqrt")


def word_of(number: float, dtype: np.dtype) -> int:
    """A float, as a table holds it."""
    return int(np.array(number, dtype).view(f"i{dtype.itemsize}"))


def pairwise(terms: Sequence[Node]) -> Node:
    """Their sum, by a short chain of additions."""
    half = len(terms) // 2
    return pairwise(terms[:half]) + pairwise(terms[half:]) if half else terms[0]
