"""reduce_windows, map_windows and conv_separable by dimension name, against xarray's own windows."""

import tracemalloc

import numpy as np
import pytest

import numcol

xr = pytest.importorskip("xarray")
identical = xr.testing.assert_identical


def windows(image, **sizes):
    """Each whole window, labelled by its centre. Its taps lie along "y_tap" and the like."""
    taps = image.rolling(sizes, center=True).construct({dim: f"{dim}_tap" for dim in sizes}, keep_attrs=True)
    return taps.isel(
        {dim: slice(size // 2, image.sizes[dim] - (size - 1) // 2) for dim, size in sizes.items()}
    )


def slope(w, scale):
    return (w[2, 0] - w[0, 1]) * scale


@pytest.mark.parametrize("dims", [("time", "y", "x"), ("x", "time", "y")])
@pytest.mark.parametrize("kernel", [{"y": 3, "x": 4}, {"x": 4, "y": 3}, {"time": 2}])
def test_it_is_a_centred_rolling_window(cube, dims, kernel):
    image = cube.transpose(*dims)
    found = numcol.reduce_windows(image, kernel, "max", padding="same_lower")
    identical(found, image.rolling(kernel, center=True, min_periods=1).max(keep_attrs=True))
    assert np.argsort(found.data.strides).tolist() == np.argsort(image.data.strides).tolist()


def test_with_a_stride_it_coarsens(cube):
    sizes = {"x": 3, "y": 3}
    found = numcol.reduce_windows(cube, sizes, "max", stride=sizes)
    np.testing.assert_array_equal(found, cube.drop_vars("station").coarsen(sizes).max())
    identical(found.coords.to_dataset(), cube[:, 1::3, 1::3].coords.to_dataset())


def test_each_option_goes_by_name_and_has_its_default_elsewhere(cube):
    found = numcol.reduce_windows(
        cube, {"x": 3, "time": 2, "y": 2}, "max", stride={"y": 2}, dilation={"x": 2},
        padding={"x": "same", "time": (1, 0)}, pad_mode={"x": "wrap"},
    )  # fmt: skip
    padded = cube.pad(x=2, mode="wrap").pad(time=(1, 0))
    taps = windows(padded, x=5, time=2, y=2).isel(x_tap=slice(None, None, 2), y=slice(None, None, 2))
    np.testing.assert_array_equal(found, taps.max(["x_tap", "time_tap", "y_tap"]))
    identical(found.coords.to_dataset(), cube[:, 1::2].coords.to_dataset())


def test_a_sequence_goes_in_the_dicts_order(cube):
    found = numcol.reduce_windows(cube, {"x": 3, "y": 1}, "max", stride=(4, 1), pad_mode=("wrap", "edge"))
    identical(found, windows(cube, x=3).max("x_tap", keep_attrs=True)[..., ::4])


def test_centres_in_the_padding_continue_numbers_and_times_and_repeat_text(cube):
    found = numcol.reduce_windows(cube, {"x": 3, "time": 3}, "max", padding={"x": 3, "time": "full"})
    x = np.arange(-2, 14) * 20
    assert found.x.values.tolist() == x.tolist()
    assert "".join(found.station.values) == "aaabcdefghijklll"
    np.testing.assert_array_equal(found.east, 3 * x[:, None] + cube.y.values)
    np.testing.assert_array_equal(found.time, cube.time.values[0] + np.arange(-1, 6) * np.timedelta64(6, "h"))
    assert (
        numcol.reduce_windows(cube, {"y": 2}, "max", padding="same")
        .y[-1]
        .identical(
            xr.DataArray(35.5, {"y": ((), 35.5, cube.y.attrs), "height": 2.0}, name="y", attrs=cube.y.attrs)
        )
    )


def test_other_indexes_are_kept(cube):
    stacked = cube.stack(cell=("y", "x"))
    found = numcol.reduce_windows(stacked, {"cell": 3}, "max", padding="full")
    assert found.indexes["cell"].equals(stacked.indexes["cell"][[0, *range(108), 107]])
    zoned = cube.assign_coords(time=cube.indexes["time"].tz_localize("UTC"))
    found = numcol.reduce_windows(zoned, {"time": 3}, "max", padding="full")
    assert found.indexes["time"][1:-1].equals(zoned.indexes["time"]) and found.indexes["time"].is_unique
    kinds = cube.assign_coords(x=pytest.importorskip("pandas").CategoricalIndex(list("ab" * 6)))
    assert "".join(numcol.reduce_windows(kinds, {"x": 3}, "max", padding=2).x.values) == "a" + "ab" * 6 + "b"
    single = numcol.reduce_windows(cube[:1], {"time": 3}, "max", padding="full")
    assert (single.time == cube.time.values[0]).all()


def test_a_footprint_has_the_dicts_order_or_its_own_names(cube):
    mask = xr.DataArray([[True, False], [False, False], [True, True]], dims=("x_tap", "y_tap"))
    expected = windows(cube, x=3, y=2).where(mask).max(["x_tap", "y_tap"], keep_attrs=True)
    for footprint in mask.values.tolist(), mask.rename(x_tap="x", y_tap="y").T:
        identical(numcol.reduce_windows(cube, {"x": 3, "y": 2}, "max", footprint=footprint), expected)


def test_indices_count_through_the_dicts_dimensions(cube):
    values, indices = numcol.reduce_windows(cube, {"x": 3, "y": 2}, "max", return_indices=True)
    x, y = (indices.variable.copy(data=each) for each in np.unravel_index(indices, (12, 9)))
    np.testing.assert_array_equal(cube.variable.isel(x=x, y=y, time=xr.Variable("time", range(5))), values)
    identical(values, windows(cube, x=3, y=2).max(["x_tap", "y_tap"], keep_attrs=True))
    identical(indices.coords.to_dataset(), values.coords.to_dataset())


def test_a_functions_window_has_the_dicts_order_and_operands_go_by_name(cube):
    taps = windows(cube, x=3, y=2)
    scale = (taps.time.dt.hour + taps.x).transpose("x", "time").astype(float).drop_vars("station")
    expected = (taps.isel(x_tap=2, y_tap=0) - taps.isel(x_tap=0, y_tap=1)) * scale
    for operand in scale, scale.values.T[:, None]:
        found = numcol.map_windows(slope, cube, {"x": 3, "y": 2}, operands=(operand,))
        identical(found, expected.rename("heat").assign_attrs(cube.attrs))


def test_several_images_and_several_results(cube):
    ground = cube.isel(time=0, drop=True).T
    out = xr.zeros_like(cube.transpose("x", "y", "time")), np.zeros(cube.shape)
    high, low = numcol.map_windows(
        lambda a, b: (a.max() - b[1], a[1]), (cube, ground), {"x": 3}, padding=1, pad_mode="edge", out=out
    )
    assert high is out[0] and np.shares_memory(low.data, out[1])
    np.testing.assert_array_equal(high.T, cube.rolling(x=3, center=True, min_periods=1).max() - ground)
    identical(low, cube)


def test_each_dimension_gets_its_own_filter(cube):
    along_x, along_y = xr.DataArray([1.0, 2, 4], dims="x_tap"), xr.DataArray([1.0, -1], dims="y_tap")
    expected = (windows(cube, x=3, y=2) * along_x * along_y).sum(["x_tap", "y_tap"]) + cube.time.dt.hour
    found = numcol.conv_separable(
        cube, {"x": along_x, "time": None, "y": [1.0, -1]}, epilogue=lambda value, hour: value + hour,
        operands=(cube.time.dt.hour,),
    )  # fmt: skip
    identical(found, expected.rename("heat").assign_attrs(cube.attrs))


@pytest.mark.parametrize("cut", [slice(None), slice(1, None)], ids=["dense", "sliced"])
def test_any_number_of_batch_dimensions(rng, cut):
    image = xr.DataArray(rng.random((3, 4, 3, 7, 3, 4, 3)), dims=list("abcxdef"))[(cut,) * 7]
    floor = xr.DataArray(rng.random((image.sizes["b"], image.sizes["e"])), dims=("b", "e"))
    expected = windows(image, x=3).max("x_tap") - floor
    out = xr.DataArray(np.zeros(expected.shape[::-1]), dims=expected.dims[::-1])
    for target in None, out:
        found = numcol.map_windows(
            lambda w, floor: w.max() - floor, image, {"x": 3}, operands=(floor,), out=target
        )
        identical(found.transpose(*image.dims), expected)
    identical(numcol.conv_separable(image, {"x": [0, 1, 0]}), image.isel(x=slice(1, -1)))


def test_batch_dimensions_are_not_copied():
    image = xr.DataArray(np.zeros((4, 4, 32, 4, 4, 32, 4, 4)), dims=list("abxcdyef")).transpose(*"fyabcxed")
    sizes = {"x": 32, "y": 32}
    numcol.reduce_windows(image, sizes, "max")
    tracemalloc.start()
    numcol.reduce_windows(image, sizes, "max")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 4


def test_a_lazy_image_gives_a_lazy_result(cube):
    dask = pytest.importorskip("dask")
    image = cube.expand_dims(a=2, b=3, c=2).rename(None)
    lazy = image.chunk(y=4, x=5, a=1, b=2)
    calls = (
        lambda image: numcol.reduce_windows(image, {"x": 3, "y": 2}, "max", return_indices=True)[1],
        lambda image: numcol.map_windows(
            slope, image, {"x": 3, "y": 2}, padding="same", operands=(image.east,)
        ),
        lambda image: numcol.conv_separable(image, {"x": [1.0, 2], "y": [3.0]}, padding="full"),
    )
    for call in calls:
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it computed")):
            found = call(lazy)
        assert found.chunks and found.east.chunks
        identical(found.compute(), call(image))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda cube: {"kernel_size": {"z": 3}}, ValueError, r"dimension 'z'.*\('time', 'y', 'x'\)"),
        (lambda cube: {"kernel_size": {}}, ValueError, "1 to 6 dimensions"),
        (lambda cube: {"kernel_size": {"x": None}}, TypeError, "kernel_size takes integers"),
        (lambda cube: {"kernel_size": {"x": 13}}, ValueError, r"spans 13 pixels.*\('x',\)"),
        (lambda cube: {"kernel_size": 3, "stride": {"x": 2}}, TypeError, "stride.*kernel_size.*is one too"),
        (lambda cube: {"stride": {"y": 2}}, ValueError, "stride has the dimension 'y'.*the window's"),
        (lambda cube: {"padding": {"x": "near"}}, ValueError, "padding must be one of"),
        (lambda cube: {"layout": "NHW"}, ValueError, "layout was given beside a dict"),
        (lambda cube: {"image": cube.values}, TypeError, "only if image is an xarray.DataArray; got ndarray"),
        (lambda cube: {"image": cube.to_dataset()}, TypeError, "got a Dataset"),
        (lambda cube: {"image": cube.to_dataset(), "kernel_size": 3}, TypeError, "got a Dataset"),
        (lambda cube: {"image": (cube, cube[:, ::-1])}, ValueError, r"image\[1\] has other coordinates"),
        (lambda cube: {"operands": (cube.rename(y="z"),)}, ValueError, "has the dimension 'z'"),
        (lambda cube: {"operands": (cube,)}, ValueError, r"operands\[0\] must have length 10 along 'x'"),
        (lambda cube: {"operands": (cube.y[::-1],)}, ValueError, "other coordinates along 'y'"),
        (lambda cube: {"operands": (np.ma.ones(10),)}, TypeError, "masked array"),
        (lambda cube: {"out": cube[0, :, :10]}, ValueError, "out must have length 5 along 'time'"),
        (lambda cube: {"out": [0.0]}, TypeError, "out must be an array"),
    ],
)  # fmt: skip
def test_mistakes_are_named(cube, changes, error, message):
    with pytest.raises(error, match=message):
        numcol.map_windows(lambda w, *_: w[0], **{"image": cube, "kernel_size": {"x": 3}} | changes(cube))


def test_a_footprint_of_other_sizes_is_refused(cube):
    with pytest.raises(ValueError, match=r"footprint must have the window's sizes, \{'x': 3, 'y': 2\}"):
        numcol.reduce_windows(cube, {"x": 3, "y": 2}, "max", footprint=np.ones((2, 3)))
