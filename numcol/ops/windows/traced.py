"""The window function of `map_windows`: a user's function, traced into a graph."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import recent
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import INT32, Graph, Node, bits_dtype, number_dtype
from numcol.jit.tracing.control import Tracer
from numcol.jit.tracing.tensors import is_array
from numcol.jit.tracing.values import Scalar, Tensor, Untraceable, marked
from numcol.ops.windows.plan import Window

_SMALL_WINDOW, _SHORT_ROW, _MOST_UNROLLED = 32, 16, 1024


class Arguments(NamedTuple):
    """What a user's function is called with."""

    kernel: tuple[int, ...]
    images: tuple[np.dtype, ...]
    operands: tuple[Any, ...]  # the dtype of an array; or a number, in a tuple of its own


class Trace(NamedTuple):
    results: Sequence[Node]
    dtypes: Sequence[np.dtype]
    is_tuple: bool
    fault: Node
    faults: Sequence[str]  # the message for each, from 1 on
    numbers: tuple[int, ...]
    constants: bytes


class Refusal(NamedTuple):
    reason: str  # completes "it ...", and ends with the line


def _is_single(stored: Sequence[np.dtype]) -> bool:
    return number_dtype(stored[0]) == FLOAT32 and FLOAT64 not in stored


def _traced(tracer: Tracer, function: Any, arguments: Arguments) -> Trace:
    graph, library, values = tracer.graph, tracer.library, []

    def tap(source: int, dtype: np.dtype, index: tuple[Node, ...]) -> Scalar:
        if dtypes.is_complex(dtype):
            raise Untraceable("is given complex numbers")
        return Scalar(
            graph.node("leaf", number_dtype(dtype), *index, detail=("tap", source)), number_dtype(dtype)
        )

    stored = list(arguments.images)
    values += [Tensor(arguments.kernel, functools.partial(tap, *each)) for each in enumerate(stored)]
    for operand in arguments.operands:
        values.append(
            marked(operand[0].value) if isinstance(operand, tuple) else tap(len(stored), operand, ())
        )
        stored += [operand] * isinstance(operand, np.dtype)
    returned = tracer.call(function, values, {})
    results = returned if isinstance(returned, tuple) else (returned,)
    if not results or any(each is None or is_array(each) for each in results):
        raise TypeError("it must return a number, or a tuple of numbers")
    found = [library.kind(each)[0] for each in results]
    if FLOAT32 not in stored and len(small := set(filter(dtypes.is_small_float, stored))) == 1:
        found = [next(iter(small)) if dtype == FLOAT32 else dtype for dtype in found]
    nodes, fault = [library.own_node(each) for each in results], library.node(tracer.fault, INT32)
    return Trace(
        nodes,
        found,
        isinstance(returned, tuple),
        fault,
        tracer.faults,
        tuple(library.words),
        bytes(library.constants),
    )


@recent
def trace(function: Any, arguments: Arguments) -> Trace | Refusal:
    """Of a snapshot. What fails with its loops rolled may do with them unrolled: a slice needs constants."""
    small = math.prod(arguments.kernel) <= _SMALL_WINDOW
    single = _is_single(
        [*arguments.images, *(each for each in arguments.operands if isinstance(each, np.dtype))]
    )
    with contextlib.suppress(
        Untraceable, IndexError, TypeError, ValueError, ArithmeticError, NameError, AttributeError
    ):
        return _traced(
            Tracer(Graph(), single, _SMALL_WINDOW if small else _SHORT_ROW, small), function, arguments
        )
    tracer = Tracer(Graph(), single, _MOST_UNROLLED, True)
    try:
        return _traced(tracer, function, arguments)
    except Untraceable as error:
        return Refusal(f"{error}{tracer.line}")
    except IndexError as error:
        raise IndexError(f"func reads outside its window or another array: {error}{tracer.line}") from None
    except (TypeError, ValueError, ArithmeticError, NameError, AttributeError) as error:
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
            (bits, each.live.where(*fault, 0) if fault else None)
            for each, (bits, *fault) in zip(windows, roots, strict=True)
        ]


def _leaf(window: Window, name: str, detail: Any, given: list[Node]) -> Node:
    if name == "tap":
        return window.tap(detail, tuple(given))
    if name == "constant":
        address = window.constants + given[0].astype(window.constants.dtype)
        return window.graph.load(address, bits_dtype(detail)).decoded(detail)
    return window.number(*detail) if name == "number" else window.live
