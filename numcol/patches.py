"""map_patches: the public function."""

from collections.abc import Callable
from typing import Any

from numcol.core import dtypes, floors
from numcol.core.arguments import check_flag, check_options
from numcol.core.errors import check_choice
from numcol.core.pad_modes import PadMode
from numcol.core.window import Padding, Sizes, checked_window, integer, integers
from numcol.interop import routing
from numcol.ops.columns import weights as tapers
from numcol.ops.columns.geometry import Windows
from numcol.runtime import arrays
from numcol.window import Window, window_spec


def _window(kernel_size: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    if isinstance(kernel_size, Window):
        if stride is not None or not (isinstance(padding, str) and padding == "cover"):
            raise ValueError("stride or padding was given beside a Window, which has its own: set it there")
        return window_spec(kernel_size, 1, 0, 1)
    kernel = integers("kernel_size", kernel_size, 1)
    if stride is None:
        stride = (
            max(1, kernel // 2) if isinstance(kernel, int) else tuple(max(1, size // 2) for size in kernel)
        )
    return checked_window(kernel, stride, padding, 1)


def map_patches(
    func: Callable[[Any], Any],
    image: Any,
    kernel_size: Sizes | Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = "cover",
    layout: str | None = None,
    pad_mode: PadMode = "reflect",
    weights: Any = None,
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
        Takes a new ``(B, *patch)`` of the image's kind, where a patch has the layout's axes less ``N``, and
        returns a patch for each. It may change the number of channels, add a last axis of channels where the
        layout lacks ``C``, and scale the spatial axes by a whole factor. It sees each patch once.
    image : array
        As for `im2col`; also a memory map, or a Dask array.
    kernel_size : int, sequence of int or Window
        The size of a patch. A `Window` brings its own stride and padding.
    stride : int or sequence of int, optional
        By default half the patch, and at least 1.
    padding, layout, pad_mode, backend
        As for `im2col`. Results that fall in the padding are dropped, and a pixel that no patch covers is 0.
    weights : array or {"hann", "gaussian"}, optional
        Of the mean, in the spatial shape of a patch that `func` returns.
    batch_size : int, optional
        The most patches in a batch. By default as many as fill 8 MB, or on a GPU 64 MB.
    dtype : dtype, optional
        By default that of `out`, else that of the results of `func`. Integers round and saturate.
    out : array, optional
        Receives the result. It may be a memory map, and overlap the image.
    progress : bool, optional
        Shows a progress bar. By default, after two seconds of work in a terminal or a notebook.

    Returns
    -------
    array
        `out`, or a new array of the image's kind, device and layout.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.arange(35, dtype=np.float32).reshape(5, 7)
    >>> np.array_equal(map_patches(lambda batch: batch, image, 4), image)
    True
    >>> map_patches(lambda batch: batch.repeat(2, 1).repeat(2, 2), image, 4, weights="hann").shape
    (10, 14)
    """
    if routing.is_compiling():  # its loop over batches is no graph
        return routing.outside_graph(
            map_patches, func, image, kernel_size, stride=stride, padding=padding, layout=layout,
            pad_mode=pad_mode, weights=weights, batch_size=batch_size, dtype=dtype, out=out,
            progress=progress, backend=backend,
        )  # fmt: skip
    if not callable(func):
        raise TypeError(f"func must be a function of a batch of patches; got {type(func).__name__}")
    window = _window(kernel_size, stride, padding)
    pad_mode = check_options(layout, None, pad_mode, False)
    if isinstance(weights, str):
        check_choice("weights", weights, tapers.TAPERS)
    if batch_size is not None:
        batch_size = integer("batch_size", batch_size, 1)
    if progress is not None:
        check_flag("progress", progress)
    if dtype is not None:
        dtypes.check_summable("dtype", dtype := dtypes.as_dtype(dtype))
    windows = Windows._make((*window, layout, None, pad_mode, False))
    # Both come with the CPU's kernels, which `import numcol` does without.
    if not arrays.is_dask(image):
        from numcol.tiling import job

        return job.map_patches(func, image, windows, weights, batch_size, dtype, out, progress, backend)
    floors.require("dask")
    from numcol.tiling import lazy

    return lazy.map_patches(func, image, windows, weights, batch_size, dtype, out, backend)
