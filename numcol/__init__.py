"""Sliding windows over N-dimensional arrays, on CPU and GPU."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from numcol.columns import col2im, im2col
from numcol.convolution import Conv, conv, conv_grad_image, conv_grad_weight, conv_transpose
from numcol.core.errors import BackendError
from numcol.filters import map_windows, reduce_windows, reduce_windows_grad
from numcol.patches import map_patches
from numcol.runtime.selector import available_backends, use_backend
from numcol.separable import conv_separable
from numcol.window import Window, euclid_gcd, output_size

if TYPE_CHECKING:
    from numcol import plot as plot
else:  # hidden from type checkers, which would take it to allow any name

    def __getattr__(name: str) -> object:
        if name == "plot":
            return _import_module("numcol.plot")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _window_png(window: Window) -> bytes | None:
    """A notebook shows this picture of a window, or without one the repr."""
    from numcol import plot

    try:
        return plot.window_png(window)
    except (ImportError, ValueError):
        return None


Window._repr_png_ = _window_png  # type: ignore[attr-defined]  # here, since `plot` is built on `window`

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Conv",
    "Window",
    "available_backends",
    "col2im",
    "conv",
    "conv_grad_image",
    "conv_grad_weight",
    "conv_separable",
    "conv_transpose",
    "euclid_gcd",
    "im2col",
    "map_patches",
    "map_windows",
    "output_size",
    "reduce_windows",
    "reduce_windows_grad",
    "use_backend",
]
