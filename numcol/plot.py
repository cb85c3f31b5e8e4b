"""Pictures of windows, their coverage and batches of patches. Drawing needs the extra ``plot``."""

from __future__ import annotations

import importlib
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.layout import check_pattern, parse_layout, spatial_letters
from numcol.core.window import Sizes, WindowDim, integer, integers
from numcol.runtime import arrays, transfer
from numcol.window import Window, window_dims_over

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["coverage", "patches", "windows"]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_WINDOW_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PADDING_COLOUR = "#dddddd"
_UNCOVERED_COLOUR = "#f4b6a0"
_GRID_COLOUR = "#56a0e0"
# Beyond these, marks would run into each other.
_MOST_GRID_PIXELS = 64
_MOST_DOTS = 32
_MOST_NUMBERED_PIXELS = 20
_MOST_ROWS = 16
_CHANNEL_COUNTS = (1, 3, 4)
_LEAST_ZOOM = 7  # an inset enlarges a window only where it magnifies more than this
_IMAGE_OPACITY = 0.6  # pale, so that the marks stand out

View = tuple[range, ...]  # the positions that are drawn, along each axis


def _matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError(
            'numcol.plot needs Matplotlib: install numcol\'s extra, as in pip install ".[plot]"'
        ) from error


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        return _matplotlib("pyplot").subplots(layout="constrained")[1]
    if not isinstance(ax, _matplotlib("axes").Axes):
        raise TypeError(f"ax must be one Matplotlib Axes; got {type(ax).__name__}")
    return ax


def _dims(image_size: Sizes, window: Window) -> tuple[WindowDim, ...]:
    dims = window_dims_over(window, image_size)
    if len(dims) > 2:
        raise ValueError(
            f"image_size must hold one or two spatial sizes to be drawn; got {len(dims)}. Leave out "
            "batch and channels; a window treats its axes independently, so draw them two at a time"
        )
    if not all(dim.size for dim in dims):
        raise ValueError(f"image_size must not be empty to be drawn; got {image_size}")
    return dims


def _times(numbers: Any) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, numbers))


def _integer_ticks(*scales: Any) -> None:
    for scale in scales:
        ticks = _matplotlib("ticker").MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        scale.set_major_locator(ticks)


def _boxes(ax: Axes, xs: Any, ys: Any, width: float, height: float, **style: Any) -> None:
    """A rectangle centred on each point of the grid of `xs` and `ys`."""
    centres = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 1, 2)
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [width / 2, height / 2]
    ax.add_collection(_matplotlib("collections").PolyCollection(centres + corners, **style))


def _padded(dim: WindowDim) -> int:
    return dim.before + dim.size + dim.after


def _whole_view(*dims: WindowDim) -> View:
    return tuple(range(-dim.before, dim.size + dim.after) for dim in dims)


def _shows_pixels(view: View) -> bool:
    return max(map(len, view)) <= _MOST_GRID_PIXELS


def _draw_pixels(ax: Axes, down: WindowDim, across: WindowDim, view: View) -> None:
    """The image in white on its padding in grey, with pixels centred on whole numbers."""
    (top, bottom), (left, right) = ((seen.start - 0.5, seen.stop - 0.5) for seen in view)
    image = (across.size - 1) / 2, (down.size - 1) / 2, across.size, down.size
    _boxes(ax, *image, facecolor="white", edgecolor="black", linewidth=1, zorder=0.5)
    if _shows_pixels(view):
        rule = {"color": "black", "alpha": 0.15, "linewidth": 0.6, "zorder": 0.6}
        ax.vlines(np.arange(left, right), top, bottom, **rule)
        ax.hlines(np.arange(top, bottom), left, right, **rule)
    y, x = ((dim.size - 1 + dim.after - dim.before) / 2 for dim in (down, across))
    _boxes(ax, x, y, _padded(across), _padded(down), color=_PADDING_COLOUR, zorder=0)
    # Without a margin, outlines at the edge would be cut.
    across_margin, down_margin = (right - left) / 100, (bottom - top) / 100
    ax.set(xlim=(left - across_margin, right + across_margin), ylim=(bottom + down_margin, top - down_margin))
    ax.spines[:].set_visible(False)
    _integer_ticks(ax.xaxis, ax.yaxis)


def _positions(dim: WindowDim, window: Any, tap: Any) -> Any:
    return indexmath.place(window, tap, dim.stride, dim.dilation) - dim.before


def _span(dim: WindowDim) -> int:
    return indexmath.span(dim.kernel, dim.dilation)


def _draw_window(
    ax: Axes,
    dims: Sequence[WindowDim],
    view: View,
    index: tuple[int, int],
    colour: str,
    mark: float,
    label: str,
) -> None:
    """A window's outline, and a square of side `mark` on each tap."""
    pairs = list(zip(dims, index, strict=True))
    y, x = (_positions(dim, window, (dim.kernel - 1) / 2) for dim, window in pairs)
    height, width = (_span(dim) - (1 - mark) / 2 for dim in dims)
    tint = _matplotlib("colors").to_rgba(colour, 0.12 if _shows_pixels(view) else 0.35)
    _boxes(ax, x, y, width, height, facecolor=tint, edgecolor=colour, linewidth=1.2, label=label)
    if _shows_pixels(view):
        ys, xs = (_positions(dim, window, np.arange(dim.kernel)) for dim, window in pairs)
        _boxes(ax, xs, ys, mark, mark, facecolor=colour, linewidth=0, zorder=2, gid="taps")


def _draw_rows(ax: Axes, dim: WindowDim, shown: list[int]) -> None:
    rows = WindowDim(size=len(shown), kernel=1, stride=1, dilation=1, before=0, after=0, windows=len(shown))
    view = _whole_view(rows, dim)
    _draw_pixels(ax, rows, dim, view)
    for row, window in enumerate(shown):
        _draw_window(ax, (rows, dim), view, (row, window), _WINDOW_COLOURS[0], 0.6, "")
    ax.set_yticks(range(len(shown)), map(str, shown))
    ax.set(xlabel="pixel", ylabel="window", aspect="equal" if _padded(dim) <= 4 * len(shown) else "auto")


def _first_taps(dim: WindowDim, seen: range) -> np.ndarray:
    windows = indexmath.steps_within(-dim.before, dim.stride, seen.start, seen.stop, dim.windows)
    return _positions(dim, np.arange(*windows), 0)


def _draw_first_taps(ax: Axes, dims: Sequence[WindowDim], view: View) -> None:
    density = max(map(len, view)) / min((dim.stride for dim in dims if dim.windows > 1), default=math.inf)
    if density <= _MOST_DOTS:
        ys, xs = map(_first_taps, dims, view)
        dots = {"markersize": 4 if density <= _MOST_DOTS / 2 else 3, "mec": "white", "mew": 0.4, "zorder": 3}
        ax.plot(*map(np.ravel, np.meshgrid(xs, ys)), "ko", label="first taps", **dots)


def _draw_view(ax: Axes, dims: Sequence[WindowDim], view: View, shown: list[int], levels: Any) -> None:
    down, across = dims
    if levels is not None:
        extent = -0.5, across.size - 0.5, down.size - 0.5, -0.5
        ax.imshow(levels, "gray", vmin=0, vmax=1, extent=extent, alpha=_IMAGE_OPACITY, zorder=0.55)
    _draw_pixels(ax, down, across, view)
    # Each window's squares are smaller than the last one's, so that taps on the same pixel all show.
    marks = np.linspace(0.76, 0.36, len(shown))
    for turn, window in enumerate(shown):
        colour = _WINDOW_COLOURS[turn % len(_WINDOW_COLOURS)]
        _draw_window(ax, dims, view, divmod(window, across.windows), colour, marks[turn], f"window {window}")
    _draw_first_taps(ax, dims, view)
    ax.set_aspect("equal")


def _draw_plane(ax: Axes, dims: Sequence[WindowDim], shown: list[int], levels: Any) -> None:
    view = _whole_view(*dims)
    _draw_view(ax, dims, view, shown, levels)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", handlelength=1)
    side = max(_span(dim) + min(dim.stride, _span(dim)) for dim in dims) + 2
    if max(map(len, view)) > max(_MOST_DOTS, _LEAST_ZOOM * side):
        corner = map(_positions, dims, divmod(shown[0], dims[1].windows), (0, 0))
        inset = ax.inset_axes((0.05, 0.05, 0.5, 0.5), anchor="SW")
        _draw_view(inset, dims, tuple(range(at - 1, at - 1 + side) for at in corner), shown, levels)
        inset.spines[:].set_visible(True)
        inset.set(xticks=[], yticks=[])
        ax.indicate_inset_zoom(inset, edgecolor="black")


def _colour_layouts(shape: tuple[int, ...]) -> list[str]:
    """The layouts in which `shape` is that of a grey, RGB or RGBA image with a channel axis."""
    return [name for name in ("HWC", "CHW") if len(shape) == 3 and shape[name.index("C")] in _CHANNEL_COUNTS]


def _as_window(window: Sizes | Window) -> Window:
    return window if isinstance(window, Window) else Window(window)


def _on_host(name: str, array: Any) -> np.ndarray:
    return transfer.to_numpy(arrays.read(array.detach() if arrays.is_tensor(array) else array, name))


def _background(image: Any) -> np.ndarray:
    """The image to draw the windows over, as levels from 0 to 1."""
    shape = tuple(image.shape)
    layouts = ["HW"] if len(shape) == 2 else _colour_layouts(shape)
    if not layouts or 0 in shape:
        raise ValueError(
            f"image_size must hold sizes, or be a grey, RGB or RGBA image; got an array of shape {shape}"
        )
    return _levels(_channels_last(_on_host("image_size", image)[None], layouts[0]))[0]


def _shown(show: Sizes | None, count: int, first: int) -> list[int]:
    """The numbers of the windows to draw: by default the `first` ones and the last."""
    if show is None:
        return sorted({*range(min(first, count)), count - 1})
    chosen = np.atleast_1d(integers("show", show, -count, _MOST_GRID_PIXELS))
    if chosen.max() >= count:
        raise ValueError(f"show must number some of the {count} windows; got {chosen.max()}")
    return [int(window) % count for window in chosen]


def windows(
    image_size: Any, window: Sizes | Window, *, show: Sizes | None = None, ax: Axes | None = None
) -> Axes:
    """Draws where a window's taps fall on an image, in white, and its padding, in grey.

    On one axis, each window has a row. On two, each has a colour, and a dot marks every window's first tap.
    Marks that would be too small to tell apart are left out, and a small window is shown again, enlarged.

    Parameters
    ----------
    image_size : int, sequence of int or array
        One or two spatial sizes. Or the image itself, to draw over: grey, or with 1, 3 or 4 channels.
    window : Window, int or sequence of int
        A window, or its ``kernel_size``.
    show : int or sequence of int, optional
        Which windows to draw, numbered row-major as in the columns; negative ones count from the end.
        By default the last, and the first two, or on one axis the first 15.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = windows((7, 9), Window(3, stride=2, padding=1))
    >>> ax.get_legend_handles_labels()[1]
    ['window 0', 'window 1', 'window 19', 'first taps']
    """
    levels = _background(image_size) if getattr(image_size, "ndim", 0) > 1 else None
    dims = _dims(image_size if levels is None else levels.shape[:2], _as_window(window))
    counts = [dim.windows for dim in dims]
    shown = _shown(show, math.prod(counts), _MOST_ROWS - 1 if len(dims) == 1 else 2)
    ax = _axes(ax)
    if len(dims) == 1:
        _draw_rows(ax, dims[0], shown)
    else:
        _draw_plane(ax, dims, shown, levels)
    taps, pixels = _times(dim.kernel for dim in dims), _times(dim.size for dim in dims)
    ax.set_title(f"{_times(counts)} windows of {taps} on {pixels} pixels", fontsize="medium")
    return ax


def _draw_count_map(ax: Axes, counts: np.ndarray) -> None:
    most = max(1, int(counts.max()))
    colours = _matplotlib("colors").LinearSegmentedColormap.from_list(
        "taps", ["#deebf7", "#08306b"], max(2, most)
    )
    picture = ax.imshow(counts, colours.with_extremes(under=_UNCOVERED_COLOUR), vmin=0.5, vmax=most + 0.5)
    if max(counts.shape) > _MOST_NUMBERED_PIXELS or most > 99:
        extend = "neither" if counts.all() else "min"
        _integer_ticks(ax.figure.colorbar(picture, ax.inset_axes((1.03, 0, 0.04, 1)), extend=extend).ax.yaxis)
        return
    for (y, x), count in np.ndenumerate(counts):
        ink = "white" if count - 0.5 > most / 2 else "black"
        ax.text(x, y, str(count), color=ink, ha="center", va="center", fontsize="small")


def _draw_count_steps(ax: Axes, counts: np.ndarray) -> None:
    starts = np.flatnonzero(np.diff(counts, prepend=-1))  # one step for each run keeps long signals cheap
    heights, edges = counts[starts], np.append(starts, counts.size) - 0.5
    top = 1.05 * max(1, heights.max())
    ax.stairs(heights, edges, fill=True, color=_WINDOW_COLOURS[0])
    bottom = 0 if heights.all() else -top / 8  # holes hang below zero, where they cannot pass for counts
    ax.stairs((heights == 0) * bottom, edges, fill=True, color=_UNCOVERED_COLOUR)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(bottom, top), xlabel="pixel", ylabel="taps")


def coverage(image_size: Sizes, window: Sizes | Window, *, ax: Axes | None = None) -> Axes:
    """Draws how many taps land on each pixel, in blue. Pixels that no window covers are orange.

    Parameters
    ----------
    image_size : int or sequence of int
        One or two spatial sizes.
    window, ax
        As for `windows`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> coverage((6, 7), Window(3, stride=2)).get_title()
    'taps per pixel: 0 to 4'
    """
    window = _as_window(window)
    _dims(image_size, window)
    counts = window.coverage(image_size)
    ax = _axes(ax)
    (_draw_count_steps if counts.ndim == 1 else _draw_count_map)(ax, counts)
    _integer_ticks(ax.xaxis, ax.yaxis)
    least, most = counts.min(), counts.max()
    ax.set_title(f"taps per pixel: {least}" + (f" to {most}" if most > least else ""), fontsize="medium")
    return ax


def _patch_layout(layout: str | None, shape: tuple[int, ...]) -> str:
    if layout is None:
        choices = {2: ["W"], 3: ["HW"]}.get(len(shape)) or _colour_layouts(shape[1:])
        if not choices:
            raise ValueError(
                f"batch must hold patches of one or two spatial axes, with 1, 3 or 4 channels if any; "
                f"got shape {shape}: pick a slice or a channel"
            )
        if len(choices) > 1:
            raise ValueError(f"batch of shape {shape} is ambiguous: pass layout='HWC' or layout='CHW'")
        return choices[0]
    check_pattern("layout", layout)
    layout = parse_layout(layout.replace("N", "", 1), shape[1:], None)
    if "G" in layout or "N" in layout or len(spatial_letters(layout)) > 2:
        raise ValueError(f"layout must have one or two spatial axes, and no G, to be drawn; got {layout!r}")
    return layout


def _channels_last(batch: Any, layout: str | None) -> np.ndarray:
    """The batch on the host, as (patches, *spatial, channels)."""
    values = _on_host("batch", batch)
    dtypes.check_movable("batch", values.dtype)
    layout = _patch_layout(layout, values.shape)
    values = np.moveaxis(values, 1 + layout.index("C"), -1) if "C" in layout else values[..., None]
    if not values.size:
        raise ValueError(f"batch must not be empty to be drawn; got shape {np.shape(batch)}")
    if values.ndim == 4 and values.shape[-1] not in _CHANNEL_COUNTS:
        raise ValueError(f"batch must have 1, 3 or 4 channels; got {values.shape[-1]}: pick some of them")
    return values


def _normalised(values: np.ndarray, full_scale: float | None = None) -> np.ndarray:
    """Scales the values' range to 0 to 1, or 0 to `full_scale` if that holds them all. NaN stays."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if full_scale and low >= 0 and high <= full_scale:
        low, high = 0, full_scale
    return np.clip((values - low) / (high - low) if high > low else values - low + 0.5, 0, 1)


def _levels(values: np.ndarray) -> np.ndarray:
    """What to draw, from 0 to 1, on one scale for the whole batch."""
    real = (np.abs(values) if "complex" in values.dtype.name else values).astype(np.float64)
    if values.ndim == 3 or values.shape[-1] == 1:
        return _normalised(real)
    top = 255 if values.dtype.kind in "iu" else 1
    colour, alpha = real[..., :3], real[..., 3:]
    opacity = alpha / alpha.max(initial=top, where=np.isfinite(alpha))
    return np.concatenate([_normalised(colour, top), opacity.clip(0, 1)], -1)


def _draw_pictures(ax: Axes, levels: np.ndarray, rows: int, columns: int, cmap: Any) -> None:
    count, height, width, channels = levels.shape
    tiles = np.full((rows * columns, height, width, channels), np.nan, np.float32)
    tiles[:count] = levels
    sheet = tiles.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    sheet = sheet.reshape(rows * height, columns * width, channels)
    ax.imshow(sheet, cmap, vmin=0, vmax=1, extent=(0, columns, rows, 0), aspect=height / width)


def _draw_curves(ax: Axes, levels: np.ndarray, rows: int, columns: int) -> None:
    count, length, channels = levels.shape
    row, column = np.divmod(np.arange(count)[:, None], columns)
    xs = column + 0.05 + 0.9 * (np.arange(length) + 0.5) / length
    for channel in range(channels):
        curves = np.stack([xs, row + 0.9 - 0.8 * levels[..., channel]], -1)
        colour = _WINDOW_COLOURS[channel % len(_WINDOW_COLOURS)]
        ax.add_collection(_matplotlib("collections").LineCollection(curves, color=colour, linewidth=1))
    ax.set(xlim=(0, columns), ylim=(rows, 0))


def patches(
    batch: Any,
    *,
    layout: str | None = None,
    columns: int | None = None,
    cmap: Any = "gray",
    ax: Axes | None = None,
) -> Axes:
    """Draws a batch of patches as a montage, row by row and on one scale. 1-D patches are curves.

    Grey spans the batch's range. So does colour, unless it lies within 0 to 255 for integers, or 0 to 1 for
    floats. Complex numbers show their magnitude, and NaN is left blank.

    Parameters
    ----------
    batch : array
        ``(B, *patch)``, on the host or a GPU, of any numeric dtype. A 2-D patch is grey, RGB or RGBA.
    layout : str, optional
        A patch's axes, such as ``"HWC"``, ``"CHW"`` or ``"CT"``; an ``N`` in it is ignored. By default a
        patch of one or two axes has no channels, and one of three has them at the end that is 1, 3 or 4 long.
    columns : int, optional
        How many patches make a row. By default the grid is about square.
    cmap : str or matplotlib.colors.Colormap
        For grey patches.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> batch = np.random.default_rng(0).random((6, 3, 8, 8))
    >>> patches(batch, columns=3).images[0].get_array().shape
    (16, 24, 3)
    """
    levels = _levels(_channels_last(batch, layout))
    count = len(levels)
    columns = math.isqrt(count - 1) + 1 if columns is None else min(count, integer("columns", columns, 1))
    rows = indexmath.ceil_div(count, columns)
    ax = _axes(ax)
    if levels.ndim == 3:
        _draw_curves(ax, levels, rows, columns)
    else:
        _draw_pictures(ax, levels, rows, columns, cmap)
    lines = {"color": _GRID_COLOUR, "linewidth": min(2, 20 / max(rows, columns)), "clip_on": False}
    # The grid lines stop at the last patch, or the empty cells after it would pass for white patches.
    in_last_row = count - (rows - 1) * columns
    ax.vlines(range(columns + 1), 0, [rows - (x > in_last_row) for x in range(columns + 1)], **lines)
    ax.hlines(range(rows + 1), 0, [columns] * rows + [in_last_row], **lines)
    ax.set_axis_off()
    return ax


def _sample_size(window: Window) -> tuple[int, ...]:
    """An image on which the window takes a few steps along each axis."""
    fields = window.kernel_size, window.stride, window.dilation, window.padding
    rank = next((len(field) for field in fields if isinstance(field, tuple)), 2)
    kernel, stride, dilation = (np.broadcast_to(field, rank).tolist() for field in fields[:3])
    return tuple(indexmath.reach(4, *steps) for steps in zip(kernel, stride, dilation, strict=True))


def window_png(window: Window) -> bytes:
    """A window on a sample image. It avoids pyplot, with which a notebook would show the figure twice."""
    figure = _matplotlib("figure").Figure(figsize=(4.4, 3.2), dpi=90)
    windows(_sample_size(window), window, ax=figure.subplots())
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    return file.getvalue()
