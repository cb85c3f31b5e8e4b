"""The checks that public functions make at every call, so that their arguments can key a cache."""

from typing import Any

import numpy as np

from numcol.core import indexmath
from numcol.core.errors import check_choice
from numcol.core.layout import check_pattern
from numcol.core.window import Window, as_window, integers

WindowKey = Window | tuple[Any, Any, Any, Any]
_MOST_AXES = 9  # six spatial ones, with N, G and C


def is_plain(value: Any) -> bool:
    """Whether a value may key a cache as it is: 3.0 and True may not, since they would pass for 3 and 1."""
    if type(value) is not tuple:
        return type(value) is int or type(value) is str
    for entry in value:  # noqa: SIM110 (a generator takes three times as long)
        if type(entry) is not int and not is_plain(entry):
            return False
    return True


def window_key(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> WindowKey:
    key = kernel_size, stride, padding, dilation
    if type(kernel_size) is type(stride) is type(padding) is type(dilation) is int or is_plain(key):
        return key
    return as_window(*key)


def keyed_window(key: WindowKey) -> Window:
    return key if isinstance(key, Window) else as_window(*key)


def check_options(layout: Any, order: Any, pad_mode: Any, flip: Any) -> None:
    if layout is not None and type(layout) is not str:
        check_pattern("layout", layout)
    if order is not None and type(order) is not str:
        check_pattern("order", order)
    if type(pad_mode) is not str:
        check_choice("pad_mode", pad_mode, indexmath.BORDERS)
    if type(flip) is not bool:
        check_flag("flip", flip)


def check_flag(name: str, value: Any) -> None:
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def whole_shape(name: str, shape: Any) -> tuple[int, ...]:
    if type(shape) is tuple and shape:
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    sizes = integers(name, shape, 0, _MOST_AXES)
    return sizes if isinstance(sizes, tuple) else (sizes,)
