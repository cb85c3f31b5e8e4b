"""map_patches: the public function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numcol.core.arguments import check_flag, check_options
from numcol.core.errors import check_choice
from numcol.core.pad_modes import PadMode
from numcol.core.window import PADDING_NAMES, ByName, Padding, Sizes, checked_window, integers
from numcol.interop import routing
from numcol.ops.columns.geometry import Windows
from numcol.window import Window, window_spec


def _window(kernel_size: Any, stride: Any, padding: Any, has_halo: bool) -> tuple[Any, ...]:
    if isinstance(kernel_size, Window):
        if stride is not None or not (isinstance(padding, str) and padding == "cover"):
            raise ValueError("stride or padding was given beside a Window, which has its own: set it there")
        return window_spec(kernel_size, 1, 0, 1)
    kernel = integers("kernel_size", kernel_size, 1)
    if stride is None:
        half = max(1, kernel // 2) if isinstance(kernel, int) else tuple(max(1, size // 2) for size in kernel)
        stride = kernel if has_halo else half
    if isinstance(padding, str) and check_choice("padding", padding, (*PADDING_NAMES, "shift")) == "shift":
        padding = "cover"  # which has as many windows
    return checked_window(kernel, stride, padding, 1)


def map_patches(
    func: Callable[..., Any],
    image: Any,
    kernel_size: Sizes | Window | ByName,
    *,
    stride: Sizes | ByName | None = None,
    padding: Padding | ByName = "cover",
    layout: str | None = None,
    pad_mode: PadMode | ByName = "reflect",
    pad_value: Any = 0,
    halo: Sizes | ByName = 0,
    operands: Sequence[Any] = (),
    where: Any = None,
    pass_at: bool = False,
    like: Any = None,
    reduce: Any = "mean",
    weights: Any = None,
    fill_value: Any = 0,
    finish: Any = None,
    batch_size: int | None = None,
    dtype: Any = None,
    out: Any = None,
    progress: bool | None = None,
    backend: str | None = None,
) -> Any:
    """Calls a function on batches of patches, and blends its results into one image, in bounded memory.

    Parameters
    ----------
    func : callable
        Takes a new ``(B, *patch)``, where a patch has the layout's axes less ``N``, and returns a patch for
        each. It may change the number of channels, add a last axis of channels where the layout lacks ``C``,
        and scale the spatial axes by a whole factor. It sees each patch once. If it returns a dict or a tuple
        of batches, the result has that structure, and so may `reduce`, `fill_value`, `finish`, `dtype` and
        `out`.
    image : array
        As for `im2col`; a Dask array; or a *stored* array, such as Zarr's or h5py's: anything with ``shape``,
        ``dtype`` and slicing. That is read a region at a time.
    kernel_size : int, sequence of int, Window or dict
        The size of a patch. A `Window` brings its own stride and padding. For a ``DataArray``, this and the
        other options that go by axis may be dicts by dimension name.
    stride : int or sequence of int, optional
        By default half the patch, and at least 1. With a halo, the whole patch.
    padding : int, sequence or str
        As for `im2col`; or ``"shift"``, which moves the last patch of an axis inward to end on its last
        pixel. Results that fall in the padding are dropped.
    layout, pad_mode, pad_value, backend
        As for `im2col`.
    halo : int or sequence of int
        Pixels of context that are added on every side of a patch, and dropped from its result. A result of
        `kernel_size` itself has dropped them already; any other is scaled with its halo.
    operands : sequence of arrays
        Further images of the same layout and spatial size, cut alike: ``func(batch, *their_batches)``.
    where : array of bool, optional
        Over the spatial axes, at any resolution. A patch that touches no true cell is neither read nor run.
    pass_at : bool
        `func` also gets ``at=``: a NumPy array with each patch's first pixel, halo included, after the index
        of its image if the layout has ``N``.
    like : array, optional
        Batches take its library and device, and are blended there. By default those of the image.
    reduce : {"mean", "min", "max", "nearest", None}
        ``"nearest"`` takes each pixel from the patch with the nearest centre, the first of equals. With None,
        `func` returns ``(B, ...)`` and the result is ``(*windows, ...)``, after ``N`` if there is one.
    weights : array or {"hann", "gaussian"}, optional
        Of the mean, in the spatial shape of a returned patch without its halo, or in that of `kernel_size`.
    fill_value : number
        For pixels, or windows, that no patch served. `finish` sees it.
    finish : callable, optional
        Takes each finished region in the result's layout, before it is stored. It may change or drop the
        channel axis, and the dtype.
    batch_size : int, optional
        The patches in every batch but the last. By default as many as fill 4 to 8 MB, or on a GPU 16 MB;
        with `finish`, a quarter of that.
    dtype : dtype, optional
        By default that of `out`, else that of the results of `finish` or `func`. Integers round and saturate.
    out : array, optional
        Receives the result. It may be stored, and may overlap the image. It only ever gets final values. For
        a Dask image it must be stored, and the call computes.
    progress : bool, optional
        Shows a progress bar. By default, after two seconds of work in a terminal or a notebook.

    Returns
    -------
    array, dict or tuple
        `out`, or a new array of the image's kind, device and layout. For a stored image that is NumPy's.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.arange(35, dtype=np.float32).reshape(5, 7)
    >>> np.array_equal(map_patches(lambda batch: batch, image, 4), image)
    True
    >>> map_patches(lambda batch: batch.repeat(2, 1).repeat(2, 2), image, 4, weights="hann").shape
    (10, 14)
    >>> map_patches(lambda batch: batch[:, 2:] - batch[:, :-2], [0, 1, 4, 9, 16], 2, halo=1).tolist()
    [0, 4, 8, 12, 0]
    """
    options = {
        "stride": stride, "padding": padding, "layout": layout, "pad_mode": pad_mode, "pad_value": pad_value,
        "halo": halo, "operands": operands, "where": where, "pass_at": pass_at, "like": like,
        "reduce": reduce, "weights": weights, "fill_value": fill_value, "finish": finish,
        "batch_size": batch_size, "dtype": dtype, "out": out, "progress": progress, "backend": backend,
    }  # fmt: skip
    if routing.is_compiling():  # its loop over batches is no graph
        return routing.outside_graph(map_patches, func, image, kernel_size, **options)
    if not callable(func):
        raise TypeError(f"func must be a function of a batch of patches; got {type(func).__name__}")
    if isinstance(kernel_size, Mapping):
        from numcol.interop import xarray

        return xarray.map_patches(map_patches, func, image, kernel_size, options)
    # These come with the CPU's kernels, which `import numcol` does without.
    from numcol.tiling import arguments, job

    margin = integers("halo", halo, 0)
    window = _window(kernel_size, stride, padding, any(margin) if isinstance(margin, tuple) else margin > 0)
    windows = Windows._make((*window, layout, None, check_options(layout, None, pad_mode, False), False))
    if progress is not None:
        check_flag("progress", progress)
    images = arguments.images(image, operands)
    grid = arguments.grid(images, windows, isinstance(padding, str) and padding == "shift", margin, where)
    if not arguments.is_lazy(images[0]):
        return job.map_patches(func, images, grid, arguments.options(options), out, progress)
    from numcol.tiling import lazy

    return lazy.map_patches(func, images, grid, arguments.options(options), out)
