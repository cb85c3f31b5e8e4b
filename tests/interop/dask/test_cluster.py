"""From Zarr to Zarr, on worker processes that listen on loopback alone."""

import numpy as np
import pytest

import numcol
from tests.support.cases import assert_same_values, whole_numbers

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
zarr = pytest.importorskip("zarr")

SHAPE = 50, 45
WINDOW = {"stride": (2, 1), "padding": (3, 2), "dilation": (1, 2), "pad_mode": "wrap"}
WEIGHT = np.arange(15, dtype=np.float32).reshape(5, 3)
CALLS = {
    "im2col": lambda image: numcol.im2col(image, (5, 3), **WINDOW),
    "col2im": lambda image: numcol.col2im(numcol.im2col(image, (5, 3), **WINDOW), SHAPE, (5, 3), **WINDOW),
    "conv": lambda image: numcol.conv(
        image, WEIGHT, padding="same", epilogue=lambda value, residual: value + residual, operands=(image,)
    ),
    "map_windows": lambda image: numcol.map_windows(lambda w: (w * WEIGHT).max(), image, (5, 3), **WINDOW),
    "map_patches": lambda image: numcol.map_patches(
        lambda batch: batch - batch.max((1, 2), keepdims=True), image, 8, weights="hann"
    ),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Even without a dashboard the scheduler serves HTTP, by default on a port that may be taken.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("workers")),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("name", CALLS)
def test_zarr_to_zarr(client, rng, tmp_path, name):
    image, source, target = whole_numbers(rng, SHAPE), str(tmp_path / "source"), str(tmp_path / "target")
    expected = CALLS[name](image)
    zarr.create_array(source, data=image, chunks=(16, 20))
    CALLS[name](da.from_zarr(source)).rechunk(24).to_zarr(target)
    assert_same_values(zarr.open_array(target)[...], expected, roundings=16 * (name == "map_patches"))
