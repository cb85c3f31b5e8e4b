"""map_patches by dimension name."""

import numpy as np
import pytest

import numcol

xr = pytest.importorskip("xarray")
identical = xr.testing.assert_identical
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
TILE = {"x": 6, "y": 4}


@pytest.fixture(params=["memory", "dask", "file"])
def held(request, tmp_path):
    """Puts a DataArray's data in one of the places where xarray keeps it."""

    def stored(image):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        encoding = {"data": {"chunks": (3,) * image.ndim}}
        xr.Dataset({"data": image.variable}).to_zarr(path, encoding=encoding)
        return xr.open_dataarray(path, engine="zarr").assign_coords(image.coords).rename(image.name)

    if request.param != "memory":
        pytest.importorskip({"dask": "dask", "file": "zarr"}[request.param])
    return {"memory": lambda image: image, "dask": lambda image: image.chunk(5), "file": stored}[
        request.param
    ]


def same(batch):
    return batch


def test_a_patch_has_the_dicts_order_and_a_halo_goes_by_name(cube, held):
    image = cube.expand_dims(run=2, axis=2).copy() * xr.DataArray([1, -1], dims="run")
    image = image.rename("heat").assign_attrs(cube.attrs)

    def step_along_x(batch):
        assert batch.shape[1:] == (8, 4)
        return batch[:, 2:] - batch[:, 1:-1]

    found = numcol.map_patches(
        step_along_x, given := held(image), TILE, halo={"x": 1}, pad_mode={"x": "wrap"}
    )
    assert bool(found.chunks) == bool(given.chunks)
    identical(found.compute(), image.copy(data=image.roll(x=-1) - image))


def test_operands_where_and_weights_go_by_name(cube, held):
    ground = cube.isel(time=1, drop=True).T
    weights = xr.DataArray(np.arange(1.0, 25).reshape(4, 6), dims=("y", "x"))
    where = xr.DataArray([False, False, True], dims="y")
    ramp = np.arange(24.0).reshape(6, 4)
    found = numcol.map_patches(
        lambda batch, ground, hour: batch - ground + hour + ramp, held(cube), TILE, stride={"y": 3},
        fill_value=-1,
        operands=(held(ground), cube.time.dt.hour), weights=weights, where=where, padding={"x": 0},
    )  # fmt: skip
    expected = numcol.map_patches(
        lambda batch: batch + ramp.T, (cube - ground + cube.time.dt.hour).values, (4, 6), stride=(3, 3),
        layout="NHW", weights=weights.values, where=where.values[:, None], fill_value=-1,
    )  # fmt: skip
    assert (expected == -1).any()
    xr.testing.assert_allclose(found.compute(), cube.copy(data=expected))


def test_a_lazy_image_takes_operands_from_anywhere(cube, held):
    pytest.importorskip("dask")
    image, other = cube.expand_dims(run=2).chunk(5), held(cube)
    xr.testing.assert_allclose(numcol.map_patches(np.add, image, TILE, operands=(other,)), 2 * image)
    found = numcol.map_patches(np.add, image[0], (4, 6), layout="NHW", operands=(other,))
    np.testing.assert_allclose(found, 2 * cube)


def test_out_may_be_the_image(cube):
    image = xr.concat([cube, -cube], "run").transpose("time", "y", "run", "x").copy()
    expected = image.roll(y=-1).values
    numcol.map_patches(
        lambda batch: batch[:, 2:], image, {"y": 2}, halo=1, pad_mode="wrap", batch_size=7, out=image[::-1]
    )
    np.testing.assert_array_equal(image[::-1], expected)


def test_at_counts_through_the_batch_dimensions_and_then_follows_the_dict(cube):
    image = xr.concat([cube, -cube], "run").transpose("time", "y", "run", "x")

    def from_places(batch, at):
        runs = zip(*np.unravel_index(at[:, 0], (5, 2)), at[:, 1], at[:, 2], strict=True)
        return np.stack([image.values[time, y : y + 4, run, x : x + 6].T for time, run, x, y in runs])

    xr.testing.assert_allclose(
        numcol.map_patches(from_places, image, TILE, padding="shift", pass_at=True), image
    )


def test_each_result_has_its_own_scale_and_channels(cube, held):
    def heads(batch):
        return {
            "fine": batch.repeat(2, 1),
            "coarse": batch.reshape(-1, 2, 3, 4).sum(2),
            "signs": np.stack([batch, -batch], -1),
            "label": np.stack([batch, 100 - batch], -1),
        }

    finish = dict.fromkeys(["fine", "coarse", "signs"]) | {"label": lambda scores: scores.argmax(-1)}
    found = numcol.map_patches(heads, held(cube), TILE, stride=TILE, finish=finish)
    np.testing.assert_array_equal(found["fine"], cube.values.repeat(2, 2))
    np.testing.assert_array_equal(found["fine"].x, np.arange(24) * 10 - 5)
    assert "".join(found["fine"].station.values[:5]) == "aabbc"
    coarse = cube.drop_vars("station").coarsen(x=3).sum()
    xr.testing.assert_allclose(found["coarse"].drop_vars("station").compute(), coarse)
    signs = xr.concat([cube, -cube], "channel").transpose(..., "channel", transpose_coords=False)
    identical(found["signs"].compute(), signs)
    identical(found["label"].compute(), cube.copy(data=cube < 50).astype(int))


def test_a_shrunk_axis_that_ends_in_part_of_a_pixel_keeps_its_spacing(cube):
    found = numcol.map_patches(lambda batch: batch[:, ::8], cube, {"y": 24}, stride=24)
    assert found.y.values.tolist() == [38.25, 34.25]


def test_none_names_the_channels(cube, held):
    first, kept, best = numcol.map_patches(
        lambda batch: (batch[..., :2], batch, batch), held(cube), TILE | {"time": None}, stride=TILE,
        finish=(None, None, lambda scores: scores.argmax(-1)),
    )  # fmt: skip
    identical(first.compute(), cube[:2].drop_vars("time"))
    identical(kept.compute(), cube)
    identical(best.compute(), cube.argmax("time", keep_attrs=True))


@pytest.mark.parametrize(("padding", "rows"), [("shift", [2, 4, 6, 7]), ("valid", [2, 4, 6])])
def test_without_blending_each_window_has_its_centre(cube, held, padding, rows):
    found = numcol.map_patches(lambda batch: batch[:, 3, 2:], held(cube), TILE, padding=padding, reduce=None)
    assert found.dims == ("time", "y", "x", "channel")
    identical(found.isel(channel=0).compute(), cube[:, rows, 3:10:3])


@pytest.mark.parametrize("kind", ["labelled", "plain", "stored"])
def test_out(cube, kind):
    image = xr.concat([cube, -cube], "run").transpose("time", "y", "run", "x")
    expected = xr.concat([image, 2 * image], "class").transpose(..., "class")
    if kind == "stored":
        out = pytest.importorskip("zarr").zeros(expected.shape, chunks=(2, 4, 2, 5, 2))
    else:
        out = np.zeros(expected.shape) if kind == "plain" else xr.zeros_like(expected.T).copy()
    found = numcol.map_patches(lambda batch: np.stack([batch, 2 * batch], -1), image, TILE, out=out)
    assert np.shares_memory(found.data, out) if kind == "plain" else found is out
    np.testing.assert_allclose(out.T if kind == "labelled" else out[...], expected)


@pytest.mark.parametrize("kernel_size", [{"x": 64, "y": 64}, (64, 64)])
def test_a_file_is_read_only_where_it_is_needed(rng, tmp_path, kernel_size):
    pytest.importorskip("zarr")
    image = xr.DataArray(rng.random((256, 256)), dims=("y", "x"), name="data")
    image.to_zarr(tmp_path, encoding={"data": {"chunks": (64, 64)}}, zarr_format=2)
    (tmp_path / "data" / "3.3").write_bytes(b"unreadable")
    where = np.arange(16).reshape(4, 4) == 0
    found = numcol.map_patches(
        same, xr.open_dataarray(tmp_path, engine="zarr"), kernel_size, stride=64, where=where
    )
    np.testing.assert_array_equal(found, np.pad(image[:64, :64], (0, 192)))


def test_without_a_dict_it_is_its_data(cube, held):
    image = held(cube)
    found = numcol.map_patches(np.add, image, (4, 6), layout="NHW", operands=(image,))
    assert type(found) is (type(image.data) if image.chunks else np.ndarray)
    np.testing.assert_allclose(found, 2 * cube)
    out = xr.zeros_like(cube)
    assert numcol.map_patches(same, cube, (4, 6), layout="NHW", out=out) is out
    xr.testing.assert_allclose(out, cube)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel_size": {"x": None}}, ValueError, "1 to 6 dimensions"),
        ({"kernel_size": {"x": 4, "y": None, "time": None}}, ValueError, "None to one dimension"),
        ({"halo": {"time": 1}}, ValueError, "halo has the dimension 'time'"),
        ({"padding": {"x": "shift"}}, ValueError, '"shift" must hold for all'),
        ({"where": xr.DataArray([True], dims="time")}, ValueError, "where has the dimension 'time'"),
        ({"operands": (np.ones((9, 11)),)}, ValueError, r"operands\[0\] must have length 12 along 'x'"),
        ({"out": np.ones((9, 12))}, ValueError, "out must have the dimensions"),
        ({"layout": "NHW"}, ValueError, "layout was given beside a dict"),
        ({"image": np.ones((9, 12))}, TypeError, "only if image is an xarray.DataArray"),
        ({"func": None}, TypeError, "func must be a function"),
    ],
)
def test_mistakes_are_named(cube, changes, error, message):
    with pytest.raises(error, match=message):
        numcol.map_patches(**{"func": same, "image": cube, "kernel_size": TILE} | changes)
