"""A user's function that has no graph. Numba compiles it as it is, and the CPU copies each window for it."""

import functools
import math
import re
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import INT64
from numcol.internals.numba import cause_of
from numcol.jit.epilogue import snapshot
from numcol.jit.graph import folds
from numcol.jit.graph.emit import as_primitive
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import INT32, Graph, Node, bits_dtype, number_dtype
from numcol.ops.algorithm import LoopNest
from numcol.ops.windows.algorithm import WindowInImage, as_arguments
from numcol.ops.windows.plan import WindowsPlan
from numcol.ops.windows.traced import Arguments

_jit = numba.njit(error_model="numpy", boundscheck=True)


def _rebuilt(part: Any) -> Any:
    """The Python value of a part of a snapshot."""
    if isinstance(part, snapshot.Constant):
        return part.value
    if isinstance(part, snapshot.Record):
        return tuple.__new__(part.kind.value, map(_rebuilt, part.entries))
    if isinstance(part, snapshot.Module):
        module = types.ModuleType("module")
        vars(module).update({name: _rebuilt(value) for name, value in part.attributes})
        return module
    code, given = part.code.value, {name: _rebuilt(value) for name, value in part.defaults}
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    scope = {"__name__": "func"} | {name: _rebuilt(value) for name, value in part.globals}
    defaults = tuple(given[name] for name in code.co_varnames[: code.co_argcount] if name in given)
    cells = tuple(types.CellType(_rebuilt(cell)) for cell in part.cells)
    return _jit(types.FunctionType(code, scope, None, defaults, cells))


class Compiled(NamedTuple):
    call: Callable[..., Any]  # takes a flat array for each image and each operand that is an array
    buffers: tuple[tuple[int, np.dtype], ...]  # their lengths and dtypes
    dtypes: tuple[np.dtype, ...]
    is_tuple: bool


@functools.cache
def compiled(function: Any, arguments: Arguments, reason: str) -> Compiled:
    """`reason` is why it has no graph."""
    scope, passed = {"func": _rebuilt(function)}, []
    buffers = [(math.prod(arguments.kernel), number_dtype(dtype)) for dtype in arguments.images]
    passed += [f"a{at}.reshape({arguments.kernel})" for at in range(len(buffers))]
    for at, operand in enumerate(arguments.operands):
        if isinstance(operand, tuple):
            scope[f"n{at}"] = operand[0].value
            passed.append(f"n{at}")
        else:
            passed.append(f"a{len(buffers)}[0]")
            buffers.append((1, number_dtype(operand)))
    call = _jit(
        eval(f"lambda {', '.join(f'a{at}' for at in range(len(buffers)))}: func({', '.join(passed)})", scope)
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            call.compile(
                tuple(
                    numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True) for _, dtype in buffers
                )
            )
    except Exception as error:  # Numba's errors have no common class
        places = re.findall(r'File "([^"]+)", line (\d+)', str(error))
        place = next((f' (File "{file}", line {line})' for file, line in places if file != "<string>"), "")
        raise TypeError(
            f"func cannot be compiled: it {reason}\nNor can Numba: {cause_of(error)}{place}"
        ) from None
    call.disable_compile()
    returned = call.nopython_signatures[0].return_type
    results = [
        numba.types.unliteral(each)
        for each in (returned if isinstance(returned, numba.types.BaseTuple) else [returned])
    ]
    if not results or not all(isinstance(each, numba.types.Number | numba.types.Boolean) for each in results):
        raise TypeError(f"func must return a number, or a tuple of numbers; it returns {returned}")
    return Compiled(
        call,
        tuple(buffers),
        tuple(np.dtype(each.name) for each in results),
        isinstance(returned, numba.types.BaseTuple),
    )


class Untraced(NamedTuple):
    compiled: Compiled
    output: int
    part: int
    reason: str

    constant_bytes, can_fault = 0, True  # type: ignore[misc]


@functools.cache
def _bodies(function: Untraced, gather: Expression, store: Expression) -> list[Callable[..., None]]:
    """An exception cannot leave a parallel loop. So the first body notes a window that raises, and the second
    calls the function on it again, on the caller's thread."""
    found, names = function.compiled, [f"a{at}" for at in range(len(function.compiled.buffers))]
    scope = {
        "np": np,
        "call": found.call,
        "gather": as_primitive(gather),
        "store": as_primitive(store),
        "__name__": "func",
    }
    scope |= {f"kind_{name}": dtype.type for name, (_, dtype) in zip(names, found.buffers, strict=True)}
    lines = [
        "def one(flat, arrays, words):",
        *(
            f"    {name} = np.empty({length}, kind_{name})"
            for name, (length, _) in zip(names, found.buffers, strict=True)
        ),
        f"    gather(flat, arrays, words, {', '.join(f'{name}.ctypes.data' for name in names)})",
        f"    result = np.full(1, call({', '.join(names)}){f'[{function.output}]' * found.is_tuple})",
        "    store(flat, arrays, words, result.ctypes.data)",
        "    return result[0]",  # keeps the array alive until here
    ]
    exec("\n".join(lines), scope)
    one = numba.njit(scope["one"])

    def noting(index: Any, arrays: Any, words: Any, failed: Any) -> None:
        try:
            one(index[0], arrays, words)
        except Exception:
            failed[0] = index[0] + 1

    def raising(index: Any, arrays: Any, words: Any, failed: Any) -> None:
        if failed[0]:
            one(failed[0] - 1, arrays, words)

    noting.__module__ = raising.__module__ = "func"  # so that the disk cache does not keep them
    return [noting, raising]


def windows(plan: WindowsPlan) -> list[LoopNest]:
    graph, function, shape = Graph(), plan.function, [axis.windows for axis in plan.axes]
    arrays, words, address = as_arguments(plan, graph, 1)
    extents, flat, index = [words.add(extent, INT64) for extent in shape], graph.argument(0), []
    for extent in reversed(extents):
        index.insert(0, flat % extent)
        flat //= extent
    window = WindowInImage(plan, index, words, address)
    kernel = [axis.kernel for axis in sorted(plan.axes, key=lambda axis: axis.spatial) if axis.spatial >= 0]
    for source, array in enumerate(
        plan.sources
    ):  # so that all words exist before the arguments that follow them
        window.tap(source, (graph.constant(0, INT32),) * len(kernel))
    place = window.place(plan.result, index)
    first = 1 + sum(1 + len(array.strides) for array in arrays) + len(words.values)

    def copy(at: int, source: int, parts: int, dtype: np.dtype, tap: Node) -> list[Node]:
        numbers = [window.tap(source + part, folds.unravelled(kernel, tap)) for part in range(parts)]
        return [
            graph.store(
                graph.argument(first + at) + tap.astype(INT64) * dtype.itemsize,
                *(each.encoded(each.dtype) for each in numbers),
            )
        ]

    copies, source = [], 0
    for at, (length, dtype) in enumerate(function.compiled.buffers):
        parts = 1 + dtypes.is_complex(dtype)
        copies.append(
            graph.each(graph.constant(length, INT32), functools.partial(copy, at, source, parts, dtype))
        )
        source += parts
    returned = function.compiled.dtypes[function.output]
    real = dtypes.real_part(returned)
    number = graph.load(graph.argument(first) + function.part * real.itemsize, bits_dtype(real)).decoded(real)
    number = number.like(0) if function.part and real == returned else number
    bodies = _bodies(
        function, Expression(copies), Expression([graph.store(place, number.encoded(plan.result.dtype))])
    )
    given = tuple(arrays), tuple(words.values), arrays[-1]._replace(shape=[1], dtype=INT64)
    return [
        LoopNest(bodies[0], (plan.windows,), given, plan.windows * plan.taps),
        LoopNest(bodies[1], (1,), given),
    ]
