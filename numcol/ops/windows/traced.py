"""The window function of `map_windows`: a user's function, traced into a graph."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import Number, recent, value_of
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit.arithmetic import working
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import INT32, Graph, Node, bits_dtype
from numcol.jit.tracing.arithmetic import OutOfRange
from numcol.jit.tracing.control import Tracer
from numcol.jit.tracing.values import Scalar, Tensor, Untraceable, is_array, marked
from numcol.ops.windows.plan import Window

_SMALL_WINDOW, _SHORT_ROW = 32, 16  # the taps of a window, or else of a row, whose loops are unrolled
_FAILURES = Untraceable, LookupError, TypeError, ValueError, ArithmeticError, NameError, AttributeError


class Arguments(NamedTuple):
    """What a user's function is called with."""

    kernel: tuple[int, ...]
    images: tuple[np.dtype, ...]
    operands: tuple[np.dtype | Number, ...]  # the dtype of an array, or a number

    @property
    def stored(self) -> list[np.dtype]:
        """The dtypes of all arrays."""
        return [*self.images, *(each for each in self.operands if isinstance(each, np.dtype))]


class Trace(NamedTuple):
    results: Sequence[Node]
    dtypes: Sequence[np.dtype]
    is_tuple: bool
    fault: Node
    faults: Sequence[tuple[type[Exception], str]]  # from 1 on
    numbers: tuple[int, ...]
    constants: bytes


class Refusal(NamedTuple):
    reason: str  # completes "it ...", and ends with the line


def error_of(kind: type[Exception], message: str) -> Exception:
    return kind(f"func fails on a window: {message}")


def _traced(tracer: Tracer, function: Any, arguments: Arguments) -> Trace:
    graph, library, stored = tracer.graph, tracer.library, arguments.stored
    if any(map(dtypes.is_complex, stored)):
        raise Untraceable("is given complex numbers")

    def tap(source: int, index: tuple[Node, ...]) -> Scalar:
        dtype = working(stored[source])
        return Scalar(graph.node("leaf", dtype, *index, detail=("tap", source)), dtype)

    sources = iter(range(len(stored)))
    windows = [Tensor(arguments.kernel, functools.partial(tap, next(sources))) for _ in arguments.images]
    operands = [
        tap(next(sources), ()) if isinstance(each, np.dtype) else marked(value_of(each))
        for each in arguments.operands
    ]
    returned = library.call(tracer.value_of(function), *windows, *operands)
    results = returned if isinstance(returned, tuple) else (returned,)
    if not results or any(each is None or is_array(each) for each in results):
        raise Untraceable("does not return a number, or a tuple of numbers")
    found = [library.kind(each)[0] for each in results]
    if FLOAT32 not in stored and len(small := set(filter(dtypes.is_small_float, stored))) == 1:
        found = [next(iter(small)) if dtype == FLOAT32 else dtype for dtype in found]
    nodes, fault = [library.own_node(each) for each in results], library.node(tracer.fault, INT32)
    is_tuple, numbers = isinstance(returned, tuple), tuple(library.words)
    return Trace(nodes, found, is_tuple, fault, tracer.faults, numbers, bytes(library.constants))


@recent
def trace(function: Any, arguments: Arguments) -> Trace | Refusal:
    """Of a snapshot."""
    single = working(arguments.images[0]) == FLOAT32 and FLOAT64 not in arguments.stored
    is_small = math.prod(arguments.kernel) <= _SMALL_WINDOW
    tracer = Tracer(Graph(), single, _SMALL_WINDOW if is_small else _SHORT_ROW, is_small)
    try:
        return _traced(tracer, function, arguments)
    except Untraceable as error:
        return Refusal(f"{error}{tracer.line}")
    except IndexError as error:
        raise error_of(IndexError, f"{error}{tracer.line}") from None
    except OutOfRange as error:  # Numba would widen the other number, and give what Python does not
        raise TypeError(
            f"func cannot be compiled: {error}. Convert with int() or astype{tracer.line}"
        ) from None
    except _FAILURES as error:
        return Refusal(f"fails with {type(error).__name__}: {error}{tracer.line}")


class Traced(NamedTuple):
    expression: Expression  # of the result's bits, and then any fault
    constant_bytes: int

    @classmethod
    def of(cls, found: Trace, output: int, dtype: np.dtype, part: int) -> "Traced":
        number = found.results[output].like(0) if part else found.results[output]
        faults = [found.fault] * (found.fault.known is None or bool(found.fault.known))
        return cls(Expression([number.encoded(dtype), *faults]), len(found.constants))

    @property
    def can_fault(self) -> bool:
        return len(self.expression.roots) > 1

    def build(self, windows: Sequence[Window]) -> list[tuple[Node, Node | None]]:
        roots = [self.expression.replayed(each.graph, functools.partial(_leaf, each)) for each in windows]
        return [
            (bits, each.live.where(fault[0], 0) if fault else None)
            for each, (bits, *fault) in zip(windows, roots, strict=True)
        ]


def _leaf(window: Window, name: str, detail: Any, given: list[Node]) -> Node:
    if name == "tap":
        return window.tap(detail, tuple(given))
    if name == "constant":
        address = window.constants + given[0].astype(window.constants.dtype)
        return window.graph.load(address, bits_dtype(detail)).decoded(detail)
    return window.number(*detail) if name == "number" else window.live
