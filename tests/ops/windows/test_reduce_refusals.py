"""The errors of reduce_windows. Each names its argument, and comes before anything is written."""

import numpy as np
import pytest

from numcol import reduce_windows


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduce": "average"}, ValueError, "reduce.*'mean'.*average"),
        ({"reduce": np.max}, TypeError, "reduce.*map_windows"),
        ({"reduce": "quantile"}, ValueError, "q .*quantile"),
        ({"q": 0.5}, ValueError, "q .*quantile"),
        ({"reduce": "quantile", "q": 50}, ValueError, "q must be from 0 to 1"),
        ({"reduce": "quantile", "q": np.nan}, ValueError, "q must be from 0 to 1"),
        ({"reduce": "quantile", "q": [0.1, 0.9]}, TypeError, "q must be one real number"),
        ({"ddof": 1}, ValueError, "ddof.*var"),
        ({"reduce": "var", "ddof": -1}, ValueError, "ddof"),
        ({"reduce": "var", "ddof": "1"}, TypeError, "ddof"),
        ({"min_count": -1}, ValueError, "min_count"),
        ({"min_count": 1.5}, TypeError, "min_count"),
        ({"skipna": "yes"}, TypeError, "skipna"),
        ({"reduce": "median", "return_indices": True}, ValueError, "return_indices.*min"),
        ({"return_indices": "yes"}, TypeError, "return_indices"),
        ({"footprint": np.ones((3, 2), bool)}, ValueError, r"footprint.*\(3, 3\).*\(3, 2\)"),
        ({"footprint": np.full((3, 3), 0.5)}, TypeError, "footprint.*booleans"),
        ({"footprint": np.ma.ones((3, 3), bool)}, TypeError, "footprint.*mask"),
        ({"pad_value": 256}, ValueError, "pad_value.*uint8"),
        ({"pad_value": "0"}, TypeError, "pad_value"),
        ({"pad_mode": "nearest"}, ValueError, "pad_mode='edge'"),
        ({"pad_mode": ("edge",) * 3}, ValueError, "pad_mode"),
        ({"kernel_size": 0}, ValueError, "kernel_size"),
        ({"kernel_size": 7}, ValueError, "7"),
        ({"kernel_size": 2**16, "padding": "same"}, ValueError, "kernel_size.*taps"),
        ({"kernel_size": 2}, ValueError, "out.*shape"),
        ({"kernel_size": 2, "return_indices": True}, ValueError, "out.*shape"),
        ({"image": np.ones((5, 5, 3), np.uint8)}, ValueError, "layout"),
        ({"image": np.ones((5, 5), complex)}, TypeError, "real image"),
        ({"image": np.ones((5, 5), complex), "reduce": "mean"}, TypeError, "dtype.*complex"),
        ({"image": np.full((5, 5), "a")}, TypeError, "image"),
        ({"image": np.ones((0, 5)), "padding": 2, "pad_mode": "edge"}, ValueError, "pad_mode.*empty"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(options, error, message):
    out = np.full((3, 3), 7, np.uint8)
    with pytest.raises(error, match=message):
        reduce_windows(
            **{"image": np.ones((5, 5), np.uint8), "kernel_size": 3, "reduce": "max"} | options, out=out
        )
    assert (out == 7).all()


def test_an_absurd_result_is_a_memory_error(backend):
    with pytest.raises(MemoryError, match=rf"\({2**24 + 1}, {2**24 + 1}\)"):
        reduce_windows(np.ones((1, 1), np.float32), 1, "max", padding=2**23, backend=backend)
