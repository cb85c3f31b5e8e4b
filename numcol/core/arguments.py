"""The checks that public functions make at every call, so that their arguments can key a cache."""

import functools
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numcol.core.errors import Traced
from numcol.core.layout import check_pattern
from numcol.core.pad_modes import PadModes, as_pad_modes
from numcol.core.window import Shape, integers

_MOST_AXES = 9  # six spatial ones, with N, G and C


def is_plain(value: Any) -> bool:
    """Whether a value may key a cache as it is: 3.0 and True may not, since they would pass for 3 and 1."""
    if type(value) is not tuple:
        return type(value) is int or type(value) is str
    for entry in value:  # noqa: SIM110 (a generator takes three times as long)
        if type(entry) is not int and not is_plain(entry):
            return False
    return True


def check_options(layout: Any, order: Any, pad_mode: Any, flip: Any) -> PadModes:
    """Returns the pad mode, as a spec holds it."""
    if layout is not None and type(layout) is not str:
        check_pattern("layout", layout)
    if order is not None and type(order) is not str:
        check_pattern("order", order)
    if type(flip) is not bool:
        check_flag("flip", flip)
    return pad_mode if type(pad_mode) is str else as_pad_modes(pad_mode)


def check_flag(name: str, value: Any) -> None:
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def is_symbol(value: Any) -> bool:
    """Whether it is a tracer's stand-in for a number, such as the size of a dynamic axis."""
    return type(value).__name__ in ("SymInt", "SymFloat")


def fixed(value: Any) -> Any:
    """A symbol's present value. The tracer's graph then holds for that value alone."""
    if not is_symbol(value):
        return value
    return int(value) if type(value).__name__ == "SymInt" else float(value)


def is_tracer(value: Any) -> bool:
    """Whether it is JAX's stand-in for an array."""
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def item(name: str, value: Any) -> Any:
    """The number in an array of no axes, or in a symbol. A tracer's would come without its gradient."""
    if is_tracer(value):
        raise Traced.of(name, "pass a Python number, or make it a static argument")
    return value.item() if getattr(value, "ndim", None) == 0 else fixed(value)


def whole_shape(name: str, shape: Any) -> Shape:
    """Its symbols stay symbols."""
    if type(shape) is tuple and shape:
        for size in shape:
            if type(size) is not int or size < 0:
                break
        else:
            return shape
    if isinstance(shape, tuple | list) and any(map(is_symbol, shape)):
        known = whole_shape(name, [1 if is_symbol(size) else size for size in shape])
        return tuple(size if is_symbol(size) else plain for size, plain in zip(shape, known, strict=True))
    if is_symbol(shape):
        return (shape,)
    sizes = integers(name, shape, 0, _MOST_AXES)
    return sizes if isinstance(sizes, tuple) else (sizes,)


@dataclass(frozen=True)
class ExactNumber:
    """Equals only a number of the same type and bits: to a cache, -0.0 is not 0.0 and a NaN is itself."""

    value: Any = field(compare=False)
    identity: tuple[type, str | bytes]


Number = int | ExactNumber


def as_number(name: str, value: Any) -> Number:
    if type(value) is int:
        return value
    if isinstance(value, np.generic):
        return ExactNumber(value, (type(value), value.tobytes()))
    number = value if type(value) is float else item(name, value)
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} must be a number; got {value!r}")
    return ExactNumber(
        number, (type(number), repr(number) if number == number else np.array(number).tobytes())
    )


def value_of(number: Number) -> Any:
    return number.value if isinstance(number, ExactNumber) else number


# For what is kept of each distinct call: the layers of a few networks and their gradients, at a few sizes.
recent: Callable[[Any], Any] = functools.lru_cache(maxsize=512)
