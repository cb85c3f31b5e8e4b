"""Each option of map_patches on a case that can be checked by eye, and beside MONAI and whole networks."""

import collections
import threading

import numpy as np
import pytest

from numcol import Window, map_patches

SIGNAL = np.arange(64, dtype=np.float32)


def identity(batch):
    return batch


def places(image, kernel, **options):
    seen = []
    map_patches(lambda batch, at: seen.append(at.tolist()) or batch, image, kernel, pass_at=True, **options)
    return seen


def test_a_network_without_padding_drops_the_halo_itself():
    np.testing.assert_array_equal(map_patches(lambda b: b[:, 8:-8], SIGNAL, 16, halo=8), SIGNAL, strict=True)


@pytest.mark.parametrize("scaled", [lambda x: x.repeat(3, -1), lambda x: x[..., ::4]])
def test_any_other_result_is_scaled_with_its_halo(scaled):
    np.testing.assert_array_equal(map_patches(scaled, SIGNAL, 16, halo=4), scaled(SIGNAL))


def test_the_places_of_patches():
    assert places(SIGNAL[:10], 4, stride=4, padding="shift") == [[[0], [4], [6]]]
    assert places(SIGNAL[:3], 4, padding="shift") == [[[0]]]
    assert places(SIGNAL[:10], 4, halo=1) == [[[-1], [3], [7]]]
    assert places(SIGNAL[:8], Window(2, stride=4, dilation=3), halo=1) == [[[-3], [1]]]
    assert places(np.ones((6, 2)), 2, stride=2, layout="WN", batch_size=4) == [
        [[0, 0], [0, 2], [0, 4], [1, 0]], [[1, 2], [1, 4]],
    ]  # fmt: skip


@pytest.mark.parametrize("kind", [list, np.uint8, np.float32, lambda cells: np.uint8(cells) * 255])
def test_where_is_stretched_over_the_image(kind):
    assert places(SIGNAL[:10], 2, stride=2, where=kind([False, True, False])) == [[[2], [4], [6]]]
    assert places(SIGNAL[:4], 1, where=kind([False] * 5 + [True] + [False] * 3)) == [[[2]]]


def test_a_large_tensor_with_a_background():
    torch = pytest.importorskip("torch")
    image, expected = torch.ones(1200, 1000), torch.zeros(1200, 1000)
    expected[:650, :550] = -1
    torch.testing.assert_close(map_patches(torch.neg, image, 100, where=[[1, 0], [0, 0]]), expected)


def test_where_may_be_lazy():
    thumbnail = pytest.importorskip("dask.array").from_array(SIGNAL[:4] > 2, 2)
    assert places(SIGNAL[:8], 2, stride=2, where=thumbnail) == [[[6]]]


def test_labels_are_never_averaged(backend):
    def func(batch, at):
        return np.broadcast_to(1 + at, batch.shape).astype(np.uint8)

    labels = map_patches(func, SIGNAL[:6], 4, reduce="nearest", pass_at=True, backend=backend)
    np.testing.assert_array_equal(labels, np.uint8([1, 1, 1, 3, 3, 3]), strict=True)


@pytest.mark.parametrize(("reduce", "dtype"), [("min", "float16"), ("max", "float8_e4m3fn"), ("max", "bool")])
def test_extremes_keep_a_nan_and_any_dtype(reduce, dtype, backend):
    pytest.importorskip("ml_dtypes")
    values = np.array([0, 1, np.nan if dtype != "bool" else 0, 1, 0, 0, 1, 0]).astype(dtype)
    result = map_patches(
        identity, values, 4, reduce=reduce, where=[True, False, False, False], backend=backend
    )
    np.testing.assert_array_equal(result.astype(float), [*values[:4].astype(float), 0, 0, 0, 0])


def test_dilated_patches_leave_holes(backend):
    window = Window(3, stride=2, dilation=2)
    for reduce in "mean", "max", "nearest":
        result = map_patches(identity, SIGNAL[:9], window, reduce=reduce, fill_value=-1, backend=backend)
        assert result.tolist() == [0, -1, 2, -1, 4, -1, 6, -1, 8]


def test_results_by_window_have_any_shape(rng):
    image = rng.random((2, 6, 9), np.float32)
    expected = np.lib.stride_tricks.sliding_window_view(image, (2, 3), (1, 2))[:, ::2, ::3].swapaxes(-1, -2)
    out, options = (
        np.zeros((2, 2, 3, 3, 3), np.float64).transpose(0, 2, 3, 4, 1),
        {"stride": (2, 3), "layout": "NHW"},
    )
    map_patches(
        lambda batch: batch.swapaxes(1, 2), image, (2, 3), reduce=None, out=out, batch_size=4, **options
    )
    np.testing.assert_array_equal(out, expected)
    padded = map_patches(
        lambda batch: batch.sum(1), [1, 2], 2, stride=2, padding=2, reduce=None, fill_value=-1
    )
    assert padded.tolist() == [-1, 3, -1]


def test_a_tuple_gives_several_results_and_a_list_one():
    ones = np.ones((4, 8))
    first, second = map_patches(lambda b: (b, -b), ones, 4, stride=4)
    np.testing.assert_array_equal([first, second], [ones, -ones], strict=True)
    np.testing.assert_array_equal(map_patches(list, ones, 4, stride=4), ones, strict=True)
    pair = collections.namedtuple("Pair", "mask depth")
    assert type(map_patches(lambda b: pair(b, b), ones, 4, dtype=("uint8", None))) is pair


@pytest.mark.parametrize("lazy", [False, True])
def test_each_result_has_its_own_scale_and_options(lazy, rng):
    photo, depth = rng.random((24, 36, 3), np.float32), rng.integers(0, 9, (24, 36, 1), np.uint8)
    image = pytest.importorskip("dask.array").from_array(photo, (9, 13, 2)) if lazy else photo

    def func(batch, depths):
        return {
            "labels": batch,
            "coarse": depths[:, ::2, ::2],
            "fine": batch.repeat(2, 2),
            "top": depths.max((1, 2, 3)),
        }

    made = map_patches(
        func, image, 8, layout="HWC", operands=[depth], batch_size=5, weights=1 + rng.random((8, 8)),
        reduce={"coarse": "nearest", "top": None}, finish={"labels": lambda scores: scores.argmax(-1)},
        dtype={"labels": "uint8"},
    )  # fmt: skip
    tops = np.lib.stride_tricks.sliding_window_view(depth[..., 0], (8, 8))[::4, ::4].max((2, 3))
    expected = {
        "labels": photo.argmax(-1).astype("uint8"),
        "coarse": depth[::2, ::2],
        "fine": photo.repeat(2, 1),
        "top": tops,
    }
    assert list(made) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(np.asarray(made[name]), values, 1e-6, strict=True)


def test_a_lazy_call_takes_a_function_that_cannot_be_pickled():
    image, lock = pytest.importorskip("dask.array").from_array(SIGNAL, 16), threading.Lock()
    assert map_patches(lambda batch: lock and -batch, image, 4).compute().tolist() == (-SIGNAL).tolist()


def test_some_results_may_have_an_out():
    out = np.zeros(64, np.int16)
    made = map_patches(lambda b: {"a": b, "b": -b}, SIGNAL, 4, out={"b": out})
    assert made["b"] is out and out.tolist() == (-made["a"]).tolist() == (-SIGNAL).tolist()


def test_an_operand_may_be_out_too(rng):
    image, other = rng.random((2, 40, 40), np.float32)
    expected = image + other
    map_patches(np.add, image, 8, operands=(other,), halo=2, batch_size=2, out=other)
    np.testing.assert_array_equal(other, expected)


def test_complex_numbers_are_filled_and_real_ones_widened(backend):
    options = {"where": [True, False, False], "fill_value": 1j, "backend": backend}
    for factor in 1, 2 + 1j:
        result = map_patches(lambda b, f=factor: b * f, SIGNAL[:6], 2, dtype="complex64", **options)
        assert result.tolist() == [0, factor, 2 * factor, 1j, 1j, 1j]


def test_finish_tells_the_shape_of_an_empty_result():
    result = map_patches(
        identity, np.ones((0, 3, 8, 8), np.float32), 4, finish=lambda scores: scores.argmax(1)
    )
    assert (result.shape, result.dtype) == ((0, 8, 8), np.int64)


def test_a_function_may_return_no_channels():
    assert map_patches(lambda batch: batch[:, :0], np.ones((2, 3, 8, 8)), 4, batch_size=4).shape == (
        2,
        0,
        8,
        8,
    )
    assert map_patches(lambda batch: batch[:, :0], SIGNAL, 4, reduce=None).shape == (31, 0)


def test_six_spatial_axes_and_groups(rng):
    image = rng.random((2, 2, 3, 2, 3, 2, 3, 4), np.float32)
    np.testing.assert_allclose(map_patches(identity, image, 2, layout="NGABDEHW", batch_size=7), image, 1e-6)


def test_like_makes_tensors_of_batches_and_regions(rng):
    torch = pytest.importorskip("torch")
    model, image = torch.nn.Conv2d(3, 4, 1), rng.random((1, 3, 20, 30), np.float32)
    with torch.no_grad():
        expected = model(torch.from_numpy(image)).softmax(1).numpy()
        result = map_patches(model, image, 8, like=model.weight, finish=lambda scores: scores.softmax(dim=1))
    np.testing.assert_allclose(result, expected, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("shape", "roi", "overlap"), [((2, 2, 70, 101), (32, 48), 0.25), ((1, 1, 30, 21, 45), (16, 8, 32), 0.5)]
)
def test_monais_result(shape, roi, overlap, rng):
    torch, inferers = pytest.importorskip("torch"), pytest.importorskip("monai.inferers")
    from monai.data.utils import compute_importance_map

    def model(batch):
        centred = batch - batch.mean(list(range(2, batch.ndim)), keepdim=True)
        return {"fine": centred.repeat_interleave(2, -1), "same": torch.cat([centred, batch.flip(-1)], 1)}

    image, weights = torch.from_numpy(rng.random(shape, np.float32)), compute_importance_map(roi, "gaussian")
    stride = [int(size * (1 - overlap)) for size in roi]
    made = map_patches(model, image, roi, stride=stride, padding="shift", weights=weights, batch_size=3)
    for name in made:
        expected = inferers.sliding_window_inference(
            image, roi, 3, lambda b, n=name: model(b)[n], overlap, "gaussian"
        )
        torch.testing.assert_close(made[name], expected)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", [{}, {"padding": "shift"}, {"stride": 8, "weights": "hann"}])
def test_with_enough_halo_a_network_does_not_see_the_tiles(padded, options, rng):
    torch = pytest.importorskip("torch")
    nn, image = torch.nn, torch.from_numpy(rng.random((1, 2, 44, 58)))
    layers = [nn.Conv2d(2, 4, 3, padding=int(padded)), nn.ReLU(), nn.Conv2d(4, 3, 3, 1, 2 * padded, 2)]
    model = nn.Sequential(*layers).double()
    with torch.no_grad():
        whole = model(nn.functional.pad(image, [3] * 4, "reflect"))
        whole = whole[..., 3:-3, 3:-3] if padded else whole
        torch.testing.assert_close(map_patches(model, image, 16, halo=3, **options), whole)
        if padded:
            assert not torch.allclose(map_patches(model, image, 16, halo=2, **options), whole)


@pytest.mark.parametrize(
    ("func", "options", "error", "message"),
    [
        (identity, {"halo": -1}, ValueError, "halo"),
        (identity, {"halo": (1, 2, 3)}, ValueError, "halo must have one entry"),
        (identity, {"halo": 10**6}, MemoryError, "a batch"),
        (identity, {"padding": "shifted"}, ValueError, "padding.*shift"),
        (identity, {"reduce": "sum"}, ValueError, "reduce"),
        (identity, {"reduce": "max", "weights": "hann"}, ValueError, "weights apply"),
        (lambda b: b * 1j, {"reduce": "max"}, TypeError, "order"),
        (identity, {"where": np.ones(3, bool)}, ValueError, "where must have one axis"),
        (identity, {"where": np.full((2, 2), 0.5)}, TypeError, "where must hold booleans"),
        (identity, {"operands": np.ones((8, 8))}, TypeError, "operands must be a tuple"),
        (np.add, {"operands": [np.ones((8, 9))]}, ValueError, r"operands\[0\] must have"),
        (identity, {"pass_at": "yes"}, TypeError, "pass_at"),
        (identity, {"like": "cuda"}, TypeError, "like must be an array"),
        (identity, {"fill_value": 0.5}, ValueError, "fill_value"),
        (identity, {"pad_mode": "constant", "pad_value": 1j}, ValueError, "pad_value"),
        (identity, {"finish": "argmax"}, TypeError, "finish must be a function"),
        (identity, {"finish": lambda region: region[:, ::2]}, ValueError, "only the channel axis"),
        (
            identity,
            {"finish": lambda region: region[..., None]},
            ValueError,
            r"out must have shape \(8, 8, 1\)",
        ),
        (lambda b: (b, b), {}, ValueError, "out must have the structure of func's result, a tuple of 2"),
        (lambda b: {}, {}, ValueError, "at least one"),
        (identity, {"reduce": {"a": "max"}}, ValueError, "reduce must have the structure"),
        (lambda b: b[:, 1:-1, 1:-1], {"halo": 2}, ValueError, "whole factor"),
        (lambda b: b[:, ::3], {"halo": 1}, ValueError, "the halo, 1"),
    ],
)
def test_what_is_refused_before_anything_is_written(func, options, error, message):
    out = np.full((8, 8), 7, np.uint8)
    with pytest.raises(error, match=message):
        map_patches(func, np.ones((8, 8), np.float32), 4, out=out, **options)
    assert (out == 7).all()


def test_a_shifted_patch_must_land_on_a_pixel_of_a_smaller_result():
    with pytest.raises(ValueError, match="0 and 5"):
        map_patches(lambda batch: batch[:, ::2], SIGNAL[:9], 4, padding="shift")
