"""The filter that calls a user's function on each window."""

import functools
import keyword
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.compat.ndimage import arguments, interpreted, steps
from numcol.compat.ndimage.arrangement import Arrangement, arranged
from numcol.compat.ndimage.boxes import reduced
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.running import filtered
from numcol.compat.ndimage.steps import Step
from numcol.core.arguments import as_number, recent
from numcol.interop import routing
from numcol.ops.operation import checked
from numcol.ops.windows.map import FunctionOfWindows, MapSpec, MapWindows

# NumPy's functions that `reduce_windows` has, at a cost that hardly grows with the window. A function need
# not be hashable, so they go by their ids.
_REDUCTIONS = {
    id(getattr(np, name)): name.removeprefix("a")
    for plain in ("sum", "mean", "var", "std", "min", "max", "median")
    for name in (plain, f"nan{plain}", *[f"a{plain}"] * (plain in ("min", "max")))
}


class _Bound(NamedTuple):
    """A function, with all its arguments but the first."""

    function: Any
    extras: tuple[Any, ...]
    keywords: dict[str, Any]

    def in_python(self) -> Callable[[np.ndarray], Any]:
        function, extras, keywords = self
        if interpreted.is_low_level(function):
            return interpreted.from_low_level(function)
        return (lambda buffer: function(buffer, *extras, **keywords)) if extras or keywords else function

    def of_window(self, mask: np.ndarray | None) -> Callable[[np.ndarray], Any]:
        """For `map_windows`, whose compilers take no ``*`` or ``**`` in a call."""
        code = _caller(mask is not None, len(self.extras), tuple(self.keywords))
        extras = {f"extra_{at}": each for at, each in enumerate((*self.extras, *self.keywords.values()))}
        return types.FunctionType(
            code, {"function": self.function, "mask": mask, "float64": np.float64} | extras
        )


@functools.cache
def _caller(is_masked: bool, extras: int, keywords: tuple[Any, ...]) -> types.CodeType:
    if not all(
        isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) for name in keywords
    ):
        raise TypeError(f"extra_keywords has a key that is no Python name: {keywords}")
    passed = [
        f"{label}extra_{at}" for at, label in enumerate([""] * extras + [f"{name}=" for name in keywords])
    ]
    buffer = "window.ravel()" + "[mask]" * is_masked
    code: types.CodeType = eval(
        f"lambda window: function({buffer}.astype(float64), {', '.join(passed)})"
    ).__code__
    return code


@recent
def _obstacles(spec: MapSpec, image: Any, dtype: np.dtype) -> tuple[str | None, str | None]:
    """Why a function cannot be compiled, and why not for a GPU. Finding out may take seconds."""
    try:
        operation: Any = checked(MapWindows, spec, (image,), dtype)
    except (TypeError, ValueError) as error:
        return str(error), None
    return None, operation.untraced and operation.untraced.reason


def _warn(message: str) -> None:
    warnings.warn(f"generic_filter {message}", RuntimeWarning, stacklevel=5)


class _Mapped:
    """The step that takes a `_Bound`. It looks at it in every call, since what it captures may change."""

    def __init__(self, arrangement: Arrangement, mask: np.ndarray | None, cval: Any, task: Task) -> None:
        self.shape, self.dtype, self._image = (
            arrangement.shape,
            task.result,
            (arrangement.shape, task.widest, False),
        )
        self._mask = None if mask is None else mask.ravel()
        self._sliding, self._cval = arrangement.sliding, as_number("cval", cval)
        self._interpreted = interpreted.Interpreted(arrangement, mask, cval, task.widest, task.result)

    def __call__(self, image: Any, out: Any, live: _Bound) -> Any:
        try:
            function = FunctionOfWindows.of(live.of_window(self._mask))
        except TypeError as error:
            refusal: str | None = str(error)
        else:
            spec = MapSpec(self._sliding, function, self._cval, 1, (), outputs=0)
            refusal, needs_cpu = _obstacles(spec, self._image, self.dtype)
        if refusal:
            _warn(f"calls its function from Python, which is slow: {refusal.removeprefix('func ')}")
            return self._interpreted(image, out, live.in_python())
        if needs_cpu and steps.runs_on_gpu(image):
            _warn(f"runs its function on the CPU, because it {needs_cpu}")
        return routing.call(MapWindows, spec, (image,), self.dtype, out, "cpu" if needs_cpu else None)


def _generic(
    task: Task, reduce: str | None, size: Any, footprint: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> list[Step]:
    arguments.check_real(task.dtype)
    axes = arguments.chosen_axes(axes, task.ndim)
    shape, mask = arguments.window_of(size, footprint, len(axes))
    spans = arguments.block("footprint", shape, axes, task.ndim, origin, mode)
    if reduce and (mask is None or mask.any()):
        options = {"skipna": True, "min_count": 0} if reduce.startswith("nan") else {}
        return reduced(task, reduce.removeprefix("nan"), spans, cval, mask, **options)
    found: list[Step] = [steps.cast(task.shape, task.widest)] if task.dtype != task.widest else []
    return [*found, _Mapped(arranged(task.shape, spans), mask, float(arguments.number("cval", cval)), task)]


def generic_filter(
    input: Any,
    function: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    extra_arguments: tuple[Any, ...] = (),
    extra_keywords: dict[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Any:
    """Calls ``function(buffer, *extra_arguments, **extra_keywords)`` on each window.

    Parameters
    ----------
    function : callable
        Gets the taps that count as a flat float64 array, and returns a number. It is compiled as by
        `numcol.map_windows`.
    extra_arguments : tuple
    extra_keywords : dict, optional

    Warns
    -----
    RuntimeWarning
        If `function` cannot be compiled, with the reason. It then runs in Python.

    Examples
    --------
    >>> def spread(buffer, scale):
    ...     return scale * (buffer.max() - buffer.min())
    >>> generic_filter([1, 5, 2, 8, 3], spread, 3, extra_arguments=(10,)).tolist()
    [40, 40, 60, 60, 50]
    """
    if not (callable(function) or interpreted.is_low_level(function)):
        raise ValueError(f"function must be callable; got {type(function).__name__}")
    if not isinstance(extra_arguments, tuple):
        raise RuntimeError(f"extra_arguments must be a tuple; got {type(extra_arguments).__name__}")
    if not isinstance(extra_keywords, dict | None):
        raise RuntimeError(f"extra_keywords must be a dict; got {type(extra_keywords).__name__}")
    footprint, bound = (
        arguments.footprint_of(size, footprint),
        _Bound(function, extra_arguments, extra_keywords or {}),
    )
    reduce = None if extra_arguments or extra_keywords else _REDUCTIONS.get(id(function))
    return filtered(_generic, input, output, (reduce, size, footprint, mode, cval, origin, axes), bound)
