"""Coalescing changes no offset, nor their order, and leaves nothing to merge."""

import itertools

import numpy as np

from numcol.core.axes import LoopDim, coalesce


def offsets(dims):
    found = np.zeros((1, 2), int)
    for extent, steps in dims:
        found = np.concatenate([found + index * np.array(steps) for index in range(extent)])
    return found


def test_coalesce_keeps_every_offset():
    loops = [LoopDim(n, steps) for n in (1, 2, 3) for steps in [(1, -1), (2, -2), (2, 0), (6, -6)]]
    for dims in itertools.product(loops, repeat=3):
        merged = coalesce(dims)
        assert np.array_equal(offsets(merged), offsets(dims))
        assert all(dim.extent > 1 for dim in merged)
        for inner, outer in itertools.pairwise(merged):
            assert outer.steps != tuple(step * inner.extent for step in inner.steps)
