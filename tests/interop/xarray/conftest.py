import numpy as np
import pytest


@pytest.fixture
def cube(rng):
    """With coordinates of every kind: indexes, times, text, a scalar, and one of two dimensions."""
    xr = pytest.importorskip("xarray")
    y, x = np.arange(9) * -0.5 + 40, np.arange(12, dtype=np.uint8) * 20
    coords = {
        "time": np.datetime64("2024-01-01", "ns") + np.arange(5) * np.timedelta64(6, "h"),
        "y": ("y", y, {"units": "degrees_north"}),
        "x": x,
        "station": ("x", list("abcdefghijkl")),
        "east": (("x", "y"), 3.0 * x[:, None] + y),
        "height": 2.0,
    }
    values = rng.integers(0, 100, (5, 9, 12)).astype(np.float64)
    return xr.DataArray(values, coords, ("time", "y", "x"), name="heat", attrs={"units": "K"})
