"""The twin of `emit`: computes an expression in Python, for one lane. Every access is checked."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.jit import casts, memory
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import Loop, Node, computed

_NUMPY_NAMES = {"pow": "power"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}


class Space(NamedTuple):
    load: Callable[[int, int], bytes]
    store: Callable[[int, bytes], None]


_GLOBAL = Space(memory.peek, memory.poke)


def _function(name: str) -> Any:
    return getattr(np, _NUMPY_NAMES.get(name, name), None) or getattr(math, name)


def _value(node: Node, given: list[Any], arguments: Sequence[Any], shared: Any) -> Any:
    op, dtype, detail = node.op, node.dtype, node.detail
    if op == "constant":
        return detail
    if op in ("argument", "word"):
        whole = arguments[detail] if op == "argument" else arguments[detail[0]][detail[1] + sum(given)]
        return np.int64(whole).astype(dtype)
    if op == "load":
        data = (shared if detail[0] else _GLOBAL).load(int(given[0]), detail[1] * dtype.itemsize)
        return np.frombuffer(data, dtype)[0 if detail[1] == 1 else slice(None)]
    if op == "store":
        return given[1] and (shared if detail else _GLOBAL).store(
            int(given[0]), np.array(given[2:]).tobytes()
        )
    if op == "part":
        return given[0][detail]
    if op == "ptx":
        return dtype.type(detail.twin(*given))
    if op == "extern":
        return detail.twin(arguments, *given)
    if op == "call":
        return dtype.type(_function(detail)(*given))
    if op == "decode":
        return np.array([given[0]]).view(detail).astype(dtype)[0]
    if op == "encode":
        return casts.encoded(np.array(given), None, detail).view(dtype)[0]
    return computed(op, dtype, given)


def interpret(expression: Expression, arguments: Sequence[Any], shared: Space | None = None) -> list[Any]:
    values: dict[Node, Any] = {}

    def run(scope: Loop | None) -> None:
        ends: dict[Loop, dict[Node, Node]] = {}
        for node in expression.bodies[scope]:
            if node.op != "result":
                values[node] = _value(node, [values[arg] for arg in node.args], arguments, shared)
                continue
            loop, variable = node.detail
            if loop not in ends:
                following, again = loop.starts, all(values[each] for each in loop.guard)
                while again:
                    values.update({each: values[following[each]] for each in expression.variables[loop]})
                    run(loop)
                    following, again = loop.following, values[loop.again]
                ends[loop] = following
            values[node] = values[ends[loop][variable]]

    with np.errstate(all="ignore"):
        run(None)
    return [values[root] for root in expression.roots]
