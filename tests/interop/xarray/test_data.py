"""Without a dict, a DataArray is its data: for every public function, and every argument."""

import numpy as np
import pytest

import numcol
from numcol import internals
from numcol.compat import ndimage
from tests.support.cases import assert_same_values
from tests.support.operations import OPERATIONS, Call

xr = pytest.importorskip("xarray")


@pytest.mark.parametrize("name", OPERATIONS)
def test_in_memory(rng, name):
    call = Call(rng, OPERATIONS[name], "usual", rounds=1)
    for arrays, expected in call.twice(xr.DataArray):
        found = call(arrays)
        assert type(found) is np.ndarray
        assert_same_values(found, expected)
        out = xr.DataArray(np.zeros_like(expected))
        assert call(arrays, out=out) is out
        assert_same_values(out.data, expected)


@pytest.mark.parametrize("name", [name for name, row in OPERATIONS.items() if row.lazy])
def test_lazy(rng, name):
    da = pytest.importorskip("dask.array")
    call = Call(rng, OPERATIONS[name], "usual", rounds=1)
    for arrays, expected in call.twice(xr.DataArray):
        lazy = {name: arrays[name].chunk(4) for name in (call.first, "operands") if name in arrays}
        found = call(arrays | lazy)
        assert isinstance(found, da.Array)
        assert_same_values(found.compute(), expected)


def test_scipys_signatures(cube):
    pytest.importorskip("dask")
    expected = cube.rolling(x=3, center=True, min_periods=1).max().values
    np.testing.assert_array_equal(ndimage.maximum_filter1d(cube, 3), expected)
    np.testing.assert_array_equal(ndimage.maximum_filter1d(cube.chunk(x=5), 3).compute(), expected)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_out_in_a_file_is_refused_since_it_would_stay_unwritten(cube, tmp_path):
    pytest.importorskip("zarr")
    cube.reset_coords(drop=True).to_zarr(tmp_path)
    stored = xr.open_dataarray(tmp_path, engine="zarr")
    with pytest.raises(TypeError, match="out is a DataArray that lies in a file"):
        numcol.reduce_windows(cube, {"x": 1}, "max", out=stored)

    from numcol.internals.xarray import _from_encoding, is_in_file

    assert not any("xarray" in name for name in internals.failed_probes)
    for knows in is_in_file, _from_encoding:
        assert [knows(each) for each in (stored[1:], cube, stored.chunk())] == [True, False, False]
    assert not is_in_file(stored.load())
