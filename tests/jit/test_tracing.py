"""Graphs become vector code, so they must be lean: narrow, short, and without needless checks."""

import numpy as np
import pytest

from numcol.jit.epilogue import snapshot
from numcol.jit.graph.expression import Expression
from numcol.ops.windows.traced import Arguments, trace
from tests.support import window_functions as functions


def traced(func, dtype, size):
    return trace(snapshot.take(func, with_arrays=True), Arguments((size, size), (np.dtype(dtype),), ()))


def integer_sum(w):
    total = count = 0
    for row in w:
        for value in row:
            if value > 3:
                total += int(value)
                count += 1
    return total // max(count, 1)


@pytest.mark.parametrize("size", [3, 31])
@pytest.mark.parametrize(
    ("func", "dtype"),
    [
        (integer_sum, "uint8"),
        (functions.first_above, "float32"),
        (functions.break_and_continue, "uint16"),
        (functions.sigma_filter, "float32"),
        (functions.bilateral, "float32"),
        (functions.local_range, "uint8"),
        (functions.generators, "float32"),
        (functions.life, "uint8"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_nothing_has_64_bits_and_nothing_is_checked(func, dtype, size):
    found = traced(func, dtype, size)
    nodes = Expression(found.results).nodes
    assert max(node.dtype.itemsize for node in nodes) <= 4
    assert found.fault.known == 0 and len(nodes) < 1500


def test_a_loop_over_flat_divides_nothing():
    nodes = Expression(traced(functions.local_range, "uint8", 31).results).nodes
    assert not {"quotient", "remainder"} & {node.op for node in nodes}


def test_a_clamped_index_needs_no_check():
    found = traced(lambda w: w[max(0, min(int(w[0, 0]), 4)), w.argmax() % 5], "float32", 5)
    assert found.fault.known == 0
