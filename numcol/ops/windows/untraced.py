"""The algorithm for a function that has no graph: the CPU copies each window into a block of memory."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils

from numcol.core import dtypes
from numcol.core.arguments import value_of
from numcol.core.dtypes import INT64
from numcol.jit.arithmetic import working
from numcol.jit.graph.emit import as_primitive
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import INT32, Graph, Node, bits_dtype
from numcol.jit.primitives import I8, I64, compiled_only, typed
from numcol.jit.tables import element_words
from numcol.ops.algorithm import LoopNest
from numcol.ops.windows.algorithm import WindowInImage, as_arguments
from numcol.ops.windows.jitted import Form, Jitted, jitted
from numcol.ops.windows.plan import PLAIN, WindowsPlan
from numcol.ops.windows.traced import Arguments

_SLOT = 16  # bytes of the largest number. A block has the result in its first slot, and then the arguments
_MOST_STACK_BYTES = 1 << 15  # a larger block is allocated, which costs little beside filling it
_pointer = compiled_only(
    typed(numba.types.voidptr, numba.types.int64),
    lambda builder, address: builder.inttoptr(address, I8.as_pointer()),
)


class Untraced(NamedTuple):
    jitted: Jitted
    by_value: tuple[bool, ...]  # for each argument, whether it is two of the plan's numbers
    reason: str  # why it has no graph
    output: int = 0
    part: int = 0

    @classmethod
    def of(cls, function: Any, arguments: Arguments, reason: str) -> tuple["Untraced", list[int]]:
        """With the plan's numbers."""
        forms = [(arguments.kernel, working(dtype)) for dtype in arguments.images]
        words: list[int] = []
        for index, operand in enumerate(arguments.operands):
            if not isinstance(operand, np.dtype):
                number = np.asarray(value_of(operand))
                dtypes.check_summable(f"operands[{index}]", number.dtype)
                words += element_words(number.astype(operand := working(number.dtype)).tobytes())
            forms.append(((), working(operand)))
        by_value = [not isinstance(each, np.dtype) for each in (*arguments.images, *arguments.operands)]
        return cls(jitted(function, tuple(forms), reason), tuple(by_value), reason), words

    @property
    def constant_bytes(self) -> int:
        return 0

    @property
    def can_fault(self) -> bool:
        return True


def _starts(forms: Sequence[Form]) -> list[int]:
    """Of each argument in a block, and then the block's size."""
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    return list(itertools.accumulate((size + -size % _SLOT for size in sizes), initial=_SLOT))


def _on_one_window(function: Untraced, gather: Expression, store: Expression) -> Callable[..., Any]:
    found, (*starts, size) = function.jitted, _starts(function.jitted.forms)
    kinds = [dtype.type for _, dtype in found.forms] + [found.dtypes[function.output].type]
    scope = {f"kind_{at}": kind for at, kind in enumerate(kinds)} | {
        "__name__": "func", "np": np, "carray": numba.carray, "pointer": _pointer, "call": found.call,
        "gather": as_primitive(gather), "store": as_primitive(store),
        "on_stack": compiled_only(
            typed(numba.types.int64),
            lambda builder: builder.ptrtoint(cgutils.alloca_once(builder, I64, size // 8), I64),
        ),
    }  # fmt: skip
    passed = ", ".join(
        f"carray(pointer(block + {start}), {shape or 1}, kind_{at})" + "[0]" * (not shape)
        for at, (start, (shape, _)) in enumerate(zip(starts, found.forms, strict=True))
    )
    is_small, entry = size <= _MOST_STACK_BYTES, f"[{function.output}]" * found.is_tuple
    source = f"""def one(flat, arrays, words):
        held = {0 if is_small else f"np.empty({size // 8}, np.int64)"}
        block = {"on_stack()" if is_small else "np.int64(held.ctypes.data)"}
        gather(flat, arrays, words, block)
        carray(pointer(block), 1, kind_{len(starts)})[0] = call({passed}){entry}
        store(flat, arrays, words, block)
        return held  # Numba frees an array after its last use
    """
    exec(source, scope)
    return numba.njit(scope["one"])


@functools.cache
def _bodies(function: Untraced, gather: Expression, store: Expression) -> list[Callable[..., None]]:
    """An exception cannot leave a parallel loop. So the first body notes a window that raises, and the second
    calls the function on it again, on the caller's thread."""
    one = _on_one_window(function, gather, store)

    def noting(index: Any, arrays: Any, words: Any, failed: Any) -> None:
        if not failed[0]:  # Numba leaks the arrays of a function that raises
            try:
                one(index[0], arrays, words)
            except Exception:
                failed[0] = index[0] + 1

    def raising(index: Any, arrays: Any, words: Any, failed: Any) -> None:
        if failed[0]:
            one(failed[0] - 1, arrays, words)

    noting.__module__ = raising.__module__ = "func"  # so that the disk cache does not keep them
    return [noting, raising]


class _Copier:
    """Makes the stores that fill a block. A complex number comes from two of the plan's sources."""

    def __init__(self, window: WindowInImage, block: Node) -> None:
        self.window, self.graph, self.block = window, window.graph, block
        self.sources, self.words = itertools.count(), itertools.count()

    def argument(self, start: int, form: Form, by_value: bool) -> Node:
        (shape, dtype), graph = form, self.graph
        if by_value:
            return graph.store(
                self.block + start, *(self.window.number(next(self.words), INT64) for _ in range(2))
            )
        sources = [next(self.sources) for _ in range(1 + dtypes.is_complex(dtype))]

        def inside(index: Index, flat: Node) -> Node:
            if len(index) == len(shape):
                parts = [self.window.tap(source, index) for source in sources]
                return graph.store(
                    self.block + start + flat * dtype.itemsize, *(n.encoded(n.dtype) for n in parts)
                )
            length = shape[len(index)]
            return graph.each(
                graph.constant(length, INT32),
                lambda at: [inside((*index, at), flat * length + at.astype(INT64))],
            )

        return inside((), graph.constant(0, INT64))


def windows(plan: WindowsPlan) -> list[LoopNest]:
    graph, function, index = Graph(), plan.function, list[Node]()
    arrays, words, address = as_arguments(plan, graph, 1)
    flat = graph.argument(0)
    for axis in reversed(plan.axes):
        index.insert(0, flat % (extent := words.add(axis.windows, INT64)))
        flat //= extent
    window, forms = WindowInImage(plan, index, words, address), function.jitted.forms
    for source in range(len(plan.sources)):  # all words must exist before the argument that follows them
        window.tap(source, (graph.constant(0, INT32),) * sum(axis.spatial != PLAIN for axis in plan.axes))
    place = window.place(plan.result, index)
    block = graph.argument(1 + sum(1 + len(array.strides) for array in arrays) + len(words.values))
    copies = list(map(_Copier(window, block).argument, _starts(forms), forms, function.by_value))

    real = dtypes.real_part(returned := function.jitted.dtypes[function.output])
    number = graph.load(block + function.part * real.itemsize, bits_dtype(real)).decoded(real)
    number = number.like(0) if function.part and real == returned else number
    store = graph.store(place, number.encoded(plan.result.dtype))
    noting, raising = _bodies(function, Expression(copies), Expression([store]))
    given = tuple(arrays), tuple(words.values), arrays[-1]._replace(shape=[1], dtype=INT64)
    return [
        LoopNest(noting, (plan.windows,), given, plan.windows * plan.taps),
        LoopNest(raising, (1,), given),
    ]
