"""A mistake raises what it does in SciPy, with a message that names the argument."""

from inspect import signature

import numpy as np
import pytest

from numcol.compat import ndimage

IMAGE, HOLED = np.ones((4, 5)), [[1, 0], [1, 1]]
MISTAKES = [
    ("uniform_filter", {"mode": "symmetric"}, "mode"),
    ("uniform_filter", {"size": (3, 3, 3)}, "size"),
    ("uniform_filter", {"origin": 0.5}, "origin"),
    ("uniform_filter", {"output": np.ones(4)}, "output"),
    ("uniform_filter", {"output": object}, "output"),
    ("uniform_filter", {"axes": object()}, "axes"),
    ("uniform_filter", {"cval": "a"}, "cval"),
    ("uniform_filter", {"cval": 1j}, "cval"),
    ("uniform_filter", {"input": IMAGE.astype(object)}, "input"),
    ("uniform_filter", {"input": IMAGE * 1j, "output": "float64"}, "output"),
    ("uniform_filter1d", {"size": 0}, "size"),
    ("uniform_filter1d", {"size": 3.0}, "size"),
    ("uniform_filter1d", {"size": 3, "axis": 2}, "axis"),
    ("minimum_filter", {}, "size or footprint"),
    ("minimum_filter", {"footprint": HOLED, "mode": ["wrap", "wrap"]}, "mode"),
    ("maximum_filter1d", {"input": IMAGE * 1j, "size": 2}, "input"),
    ("median_filter", {"size": 0}, "footprint"),
    ("median_filter", {"size": -1}, "size"),
    ("median_filter", {"size": 2.0}, "size"),
    ("median_filter", {"footprint": [[0]]}, "rank"),
    ("median_filter", {"size": 3, "mode": ["wrap", "wrap"]}, "mode"),
    ("rank_filter", {"rank": 3, "footprint": HOLED}, "rank"),
    ("percentile_filter", {"percentile": 101, "size": 2}, "percentile"),
    ("correlate", {"weights": np.ones((0, 2))}, "weights"),
    ("correlate", {"weights": [[1]], "mode": "none"}, "mode"),
    ("convolve", {"weights": HOLED, "origin": 1}, "origin"),
    ("correlate1d", {"weights": []}, "weights"),
    ("gaussian_filter", {"sigma": 1, "order": -1}, "order"),
    ("gaussian_filter", {"sigma": 1, "radius": 1.5}, "radius"),
    ("gaussian_filter1d", {"sigma": 0}, "sigma"),
    ("generic_filter", {"function": len, "size": 2, "extra_arguments": [1]}, "extra_arguments"),
    ("generic_filter", {"function": len, "size": 2, "extra_keywords": 1}, "extra_keywords"),
    ("generic_filter", {"function": None, "size": 2}, "function"),
]


@pytest.mark.parametrize(("name", "options", "named"), MISTAKES)
def test_a_mistake_raises_what_it_does_in_scipy(name, options, named):
    theirs, options = pytest.importorskip("scipy.ndimage"), {"input": IMAGE} | options
    with pytest.raises(Exception) as expected:
        getattr(theirs, name)(**options)
    with pytest.raises(expected.type, match=named):
        getattr(ndimage, name)(**options)


def test_the_signatures_are_scipys():
    for name in ndimage.__all__:
        ours, theirs = (
            [
                (each.name, each.kind, each.default)
                for each in signature(getattr(module, name)).parameters.values()
            ]
            for module in (ndimage, pytest.importorskip("scipy.ndimage"))
        )
        assert ours == theirs


def test_every_call_warns_at_the_callers_line():
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            ndimage.median_filter(IMAGE, 5, HOLED)
            assert ndimage.uniform_filter(IMAGE * 1j, output=np.float64).dtype == np.complex128
        assert [each.filename for each in caught] == [__file__] * 2


def test_what_only_scipy_takes():
    with pytest.raises(TypeError, match="input is a masked array"):
        ndimage.uniform_filter(np.ma.masked_less(IMAGE, 0))
    with pytest.raises(ValueError, match="may span 6 axes"):
        ndimage.median_filter(np.ones((2,) * 7), 2)
