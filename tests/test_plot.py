"""What numcol.plot draws, read back from the axes."""

import io
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import numcol
from numcol import Window, plot

pyplot = pytest.importorskip("matplotlib.pyplot")

DRAWINGS = {
    "windows": lambda **options: plot.windows((5, 6), 3, **options),
    "coverage": lambda **options: plot.coverage((5, 6), 3, **options),
    "patches": lambda **options: plot.patches(np.ones((2, 3, 3)), **options),
}


@pytest.fixture
def ax():
    return pyplot.Figure().subplots()


@pytest.fixture
def no_matplotlib(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)


def taps(ax):
    """For each window that is drawn, its taps' (x, y)."""
    marks = [boxes.get_paths() for boxes in ax.collections if boxes.get_gid() == "taps"]
    return np.array([[path.vertices[:4].mean(0) for path in paths] for paths in marks]).round(6)


def sheet(ax):
    return np.ma.filled(ax.images[0].get_array(), np.nan)


def positions(size, window):
    """The position of each window's taps along each axis, by slicing a padded grid of positions."""
    pads = window.pads(size)
    grids = np.meshgrid(*(np.arange(-a, n + b) for n, (a, b) in zip(size, pads, strict=True)), indexing="ij")
    spans = [d * (k - 1) + 1 for k, d in zip(window.kernel_size, window.dilation, strict=True)]
    steps = tuple(slice(None, None, step) for step in window.stride + window.dilation)
    views = [np.lib.stride_tricks.sliding_window_view(grid, spans)[steps] for grid in grids]
    return [view.reshape(-1, np.prod(window.kernel_size)) for view in views]


@pytest.mark.parametrize("padding", [0, ((1, 2), (3, 0)), "same", "cover"])
def test_taps_fall_where_the_window_reads(ax, padding):
    window = Window((2, 3), stride=(3, 2), dilation=(1, 2), padding=padding)
    ys, xs = positions((7, 10), window)
    plot.windows((7, 10), window, show=range(len(ys)), ax=ax)
    np.testing.assert_array_equal(taps(ax), np.stack([xs, ys], -1))
    (dots,) = ax.lines
    np.testing.assert_array_equal(dots.get_xydata(), np.stack([xs[:, 0], ys[:, 0]], -1))
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    assert left < xs.min() <= xs.max() < right and top < ys.min() <= ys.max() < bottom


def test_on_one_axis_each_window_has_a_row(ax):
    window = Window((3,), stride=2, dilation=3, padding=(2, 1))
    (xs,) = positions((14,), window)
    drawn = taps(plot.windows(14, window, ax=ax))
    np.testing.assert_array_equal(drawn[..., 0], xs)
    np.testing.assert_array_equal(drawn[:, 0, 1], range(len(xs)))


def test_show_counts_from_either_end(ax):
    plot.windows(9, 3, show=[2, -1], ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["2", "6"]


@pytest.mark.parametrize("size", [(10**9,), (10**6, 10**6)])
def test_a_huge_image_takes_few_marks(ax, size):
    plot.windows(size, 256, ax=ax)
    assert sum(len(boxes.get_paths()) for boxes in ax.collections) < 100 and not ax.lines


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (16, 8), (64, 32), (64, 4)])
def test_marks_too_fine_for_the_screen_are_left_out(ax, kernel, stride):
    plot.windows((512, 512), Window(kernel, stride=stride), ax=ax)
    assert not taps(ax).size and len(ax.lines) == (stride == 32)


def test_a_small_window_is_shown_enlarged(ax):
    window = Window((3, 3), stride=(2, 2), dilation=(1, 2), padding=1)
    ys, xs = (each[300] for each in positions((512, 512), window))
    (inset,) = plot.windows((512, 512), window, show=300, ax=ax).child_axes
    np.testing.assert_array_equal(taps(inset), [np.stack([xs, ys], -1)])
    (left, right), (bottom, top) = inset.get_xlim(), inset.get_ylim()
    assert left < xs.min() <= xs.max() < right < left + 12 and top < ys.min() <= ys.max() < bottom


@pytest.mark.parametrize("first", [False, True])
def test_windows_are_drawn_over_an_image(ax, rng, first):
    photo = rng.integers(0, 256, (40, 50, 3), np.uint8)
    plot.windows(np.moveaxis(photo, -1, 0) if first else photo, 16, ax=ax)
    np.testing.assert_allclose(sheet(ax), photo / 255, 1e-6)
    assert tuple(ax.images[0].get_extent()) == (-0.5, 49.5, 39.5, -0.5)
    assert taps(ax)[-1, -1].tolist() == [49, 39]
    with pytest.raises(ValueError, match=r"image_size.*\(40, 50, 2\)"):
        plot.windows(photo[..., :2], 16, ax=ax)


@pytest.mark.parametrize("size", [(6, 7), (30, 41)])
def test_coverage_shows_the_counts_and_marks_holes(ax, size):
    window = Window(3, stride=2)
    counts = window.coverage(size)
    (picture,) = plot.coverage(size, window, ax=ax).images
    np.testing.assert_array_equal(picture.get_array(), counts)
    red, _, blue, _ = np.moveaxis(picture.to_rgba(counts), -1, 0)
    np.testing.assert_array_equal(red > blue, counts == 0)
    assert picture.colorbar or [int(text.get_text()) for text in ax.texts] == counts.ravel().tolist()


def test_coverage_of_one_axis(ax):
    window = Window(4, stride=3)
    heights, edges, _ = plot.coverage(12, window, ax=ax).patches[0].get_data()
    np.testing.assert_array_equal(heights.repeat(np.diff(edges).astype(int)), window.coverage(12))


def test_a_montage_goes_row_by_row_on_one_scale(ax):
    batch = np.arange(-10, 20).reshape(5, 2, 3)
    tiles = [*(batch + 10) / 29, np.full((2, 3), np.nan)]
    np.testing.assert_allclose(sheet(plot.patches(batch, ax=ax)), np.block([tiles[:3], tiles[3:]]), 1e-6)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("top", [1, 255])
def test_colours_are_kept(ax, rng, channels, first, top):
    pixels = rng.integers(50, 200, (2, 5, 6, channels), np.uint8)
    batch = pixels if top == 255 else pixels / 255
    plot.patches(np.moveaxis(batch, -1, 1) if first else batch, columns=1, ax=ax)
    np.testing.assert_allclose(sheet(ax), pixels.reshape(10, 6, channels) / 255, 1e-6)


def test_signed_colours_are_stretched(ax, rng):
    filters = rng.standard_normal((1, 3, 3, 3))
    plot.patches(filters, layout="NCHW", ax=ax)
    expected = (np.moveaxis(filters[0], 0, -1) - filters.min()) / np.ptp(filters)
    np.testing.assert_allclose(sheet(ax), expected, 1e-6)


@pytest.mark.parametrize("dtype", [bool, "i1", ">u2", "u8", "f2", "c8", ml_dtypes.bfloat16])
def test_any_dtype(ax, dtype):
    np.testing.assert_array_equal(sheet(plot.patches(np.eye(2)[None].astype(dtype), ax=ax)), np.eye(2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ([7, 7], [0.5, 0.5]),
        ([np.nan] * 2, [np.nan] * 2),
        ([np.nan, -np.inf, 2, 4, np.inf], [np.nan, 0, 0, 1, 1]),
    ],
)
def test_values_without_a_range(ax, values, levels):
    np.testing.assert_array_equal(sheet(plot.patches([[values]], ax=ax)), [levels])


def test_a_tensor_that_requires_grad(ax):
    torch = pytest.importorskip("torch")
    weight = torch.eye(2, dtype=torch.bfloat16)[None, None].requires_grad_()
    np.testing.assert_array_equal(sheet(plot.patches(weight, ax=ax)), np.eye(2))


def test_a_gpu_array(gpu, ax):
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(sheet(plot.patches(torch.eye(2, device="cuda")[None], ax=ax)), np.eye(2))


def test_signals_are_curves_in_their_cells(ax):
    rising, falling = plot.patches([[0, 1, 2], [2, 1, 0]], ax=ax).collections[0].get_segments()
    assert 0 < rising[:, 0].min() < rising[:, 0].max() < 1 < falling[:, 0].min() < falling[:, 0].max() < 2
    heights = [ax.transData.transform(curve)[:, 1] for curve in (rising, falling)]
    assert (np.diff(heights[0]) > 0).all() and (np.diff(heights[1]) < 0).all()


@pytest.mark.parametrize("draw", DRAWINGS.values(), ids=DRAWINGS)
def test_the_axes_are_given_or_new(ax, draw):
    before = pyplot.get_fignums()
    assert draw(ax=ax) is ax and pyplot.get_fignums() == before
    fresh = draw()
    assert fresh.has_data() and fresh.figure.number not in before
    pyplot.close(fresh.figure)
    with pytest.raises(TypeError, match="ax must be one"):
        draw(ax=[ax])


@pytest.mark.parametrize(
    ("draw", "arguments", "options", "message"),
    [
        (plot.windows, ((4, 4, 4), 2), {}, "two at a time"),
        (plot.coverage, ((4, 4, 4), 2), {}, "two at a time"),
        (plot.coverage, (0, Window(1, padding=1)), {}, "empty"),
        (plot.windows, (4, 5), {}, "spans 5"),
        (plot.windows, (4, 2), {"show": 3}, "3 windows"),
        (plot.windows, (4, 2), {"show": -4}, "at least -3"),
        (plot.patches, (np.ones((2, 3, 4, 4)),), {}, "ambiguous"),
        (plot.patches, (np.ones((2, 5, 5, 5)),), {}, "pick a slice"),
        (plot.patches, (np.ones(4),), {}, "spatial axes"),
        (plot.patches, (np.ones((2, 5, 5, 5)),), {"layout": "DHW"}, "one or two spatial"),
        (plot.patches, (np.ones((2, 5, 5, 5)),), {"layout": "CHW"}, "got 5"),
        (plot.patches, (np.ones((2, 5, 5)),), {"layout": "HWC"}, "names 3 axes"),
        (plot.patches, (np.ones((0, 5, 5)),), {}, "empty"),
        (plot.patches, (np.ones((2, 5, 5)),), {"columns": 0}, "columns"),
    ],
)
def test_bad_values_leave_no_figure(draw, arguments, options, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        draw(*arguments, **options)
    assert pyplot.get_fignums() == before


@pytest.mark.parametrize("window", [Window(3, stride=2, padding="same"), Window(400, stride=(160,))])
def test_a_window_draws_itself(window):
    before = pyplot.get_fignums()
    assert pyplot.imread(io.BytesIO(window._repr_png_())).std() > 0.05
    assert pyplot.get_fignums() == before


@pytest.mark.parametrize(
    "window", [Window((2, 2, 2)), Window(2**60), Window(3, stride=(1, 2), dilation=(1,) * 3)]
)
def test_a_window_that_cannot_be_drawn_leaves_its_repr(window):
    assert window._repr_png_() is None


@pytest.mark.parametrize("draw", DRAWINGS.values(), ids=DRAWINGS)
def test_without_matplotlib(no_matplotlib, draw):
    with pytest.raises(ImportError, match=r"\[plot\]"):
        draw()
    assert Window(3)._repr_png_() is None


def test_the_module_loads_on_first_use():
    code = "import sys, numcol; print(numcol.plot.__name__, 'matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "numcol.plot",
        "False",
    ]
    assert not hasattr(numcol, "plots")
