"""Looks at the kind of a call's first array, and takes the call to that library's route.

Dask arrays get a lazy result, tensors that PyTorch watches get an operator, and JAX's tracers a primitive.
All else goes straight to the dispatcher.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from sys import modules
from typing import Any, TypeVar

import numpy as np

from numcol.core import dtypes, floors
from numcol.core.arguments import is_tracer
from numcol.core.errors import Traced
from numcol.ops.operation import Operation
from numcol.runtime import arrays, dispatch

Function = TypeVar("Function", bound=Callable[..., Any])


def _on_data(kind: type[Operation], spec: Any, given: Sequence[Any], *options: Any) -> Any:
    """A DataArray takes the route of the array inside it."""
    return call(kind, spec, (arrays.data_of(given[0], kind.arrays[0]), *given[1:]), *options)


def _on_tracers(*arguments: Any) -> Any:
    floors.require("jax")
    from numcol.interop.jax import route

    return route.call(*arguments)


class _Routes(dict[type, Callable[..., Any]]):
    """By an array's class. A library is imported only once one of its arrays has been seen."""

    def __missing__(self, kind: type) -> Callable[..., Any]:
        route: Callable[..., Any] = _on_data if issubclass(kind, arrays.xarray_classes()) else dispatch.run
        for library, base, ours in ("torch", "Tensor", "torch.route"), ("dask.array", "Array", "dask.route"):
            if issubclass(kind, getattr(modules.get(library), base, ())):
                floors.require(library.partition(".")[0])
                route = importlib.import_module(f"numcol.interop.{ours}").call
        if issubclass(kind, getattr(modules.get("jax.core"), "Tracer", ())):
            route = _on_tracers
        return self.setdefault(kind, route)


_routes = _Routes()


def call(
    kind: type[Operation],
    spec: Any,
    given: Sequence[Any],
    dtype: Any = None,
    out: Any = None,
    backend: Any = None,
) -> Any:
    """What every public function ends in. `given` has the inputs as the user passed them."""
    dtype = dtype if dtype is None else dtypes.as_dtype(dtype)
    try:
        return _routes[type(given[0])](kind, spec, given, dtype, out, backend)
    except Traced:  # another array is a tracer, which costs the usual call nothing to find out
        pass
    return _on_tracers(kind, spec, given, dtype, out, backend)


def without_gradient(array: Any) -> Any:
    if is_tracer(array):
        return modules["jax"].lax.stop_gradient(array)
    return array.detach() if arrays.is_tensor(array) else array


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call. It traces NumPy's arrays too."""
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def outside_graph(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """While `is_compiling`: breaks the graph, and makes an ordinary call."""
    from numcol.interop.torch import compiled

    return compiled.outside(function, arguments, options)


class _Interceptors(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        bases = getattr(modules.get("torch"), "Tensor", ()), getattr(modules.get("torch.fx"), "Proxy", ())
        found = (
            importlib.import_module("numcol.interop.torch.route").is_intercepted
            if issubclass(kind, bases)
            else None
        )
        return self.setdefault(kind, found)


_interceptors = _Interceptors({np.ndarray: None, arrays.Array: None})


def is_direct(first: Any, others: Sequence[Any]) -> bool:
    """Whether a convolution of these is sure to reach the dispatcher unseen."""
    if "torch._dynamo" in modules and is_compiling():
        return False
    if _interceptors[type(first)] is None:
        return _routes[type(first)] is dispatch.run
    return bool(modules["numcol.interop.torch.route"].is_direct(first, others))


def public(autocast: tuple[str, ...] = (), array_at: int = 0) -> Callable[[Function], Function]:
    """Lets PyTorch treat a function as one of its own. `autocast` names the arguments that it casts.

    `array_at` is the place of its first array. After another argument, that may be a tuple of arrays.
    """

    def decorate(body: Any) -> Any:
        names, autocasts = body.__code__.co_varnames[: body.__code__.co_argcount], bool(autocast)

        def function(*arguments: Any, **options: Any) -> Any:
            if "torch._dynamo" in modules and is_compiling():
                from numcol.interop.torch import compiled

                return compiled.call(function, names, arguments, options)
            first = arguments[array_at] if len(arguments) > array_at else options.get(names[array_at])
            if array_at and type(first) is tuple and first:
                first = first[0]
            check = _interceptors[type(first)]
            if check is not None and check((first, *arguments, *options.values()), autocasts):
                from numcol.interop.torch import interception

                return interception.call(function, names, autocast, first, arguments, options)
            return body(*arguments, **options)

        # `torch.compile` keeps its graphs by code object, and only so many for each.
        function.__code__ = function.__code__.replace(co_name=body.__name__)
        return functools.wraps(body)(function)

    return decorate
