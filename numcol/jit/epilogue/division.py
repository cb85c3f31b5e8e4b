"""Division inside an epilogue. Numba's own raises for a complex zero, and a kernel cannot raise.

So `install` has Numba call `quotient` in the operator's place, in the epilogue's functions alone.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from numcol.internals.numba import replace_division
from numcol.jit.primitives import Value

MARK = "__numcol_epilogue__"  # among the globals of an epilogue's functions


def quotient(dividend: Any, divisor: Any) -> Any:
    return dividend / divisor


@type_callable(quotient)
def _type(context: Any) -> Any:
    return lambda dividend, divisor: context.resolve_function_type(operator.truediv, (dividend, divisor), {})


def _emit_complex(builder: Any, dividend: Value, divisor: Value) -> Value:
    """Smith's method, as in NumPy: it squares nothing, so it overflows only where the quotient does."""
    (a, b), (c, d) = (cgutils.unpack_tuple(builder, number, 2) for number in (dividend, divisor))
    zero = c.type(0)

    def negative(part: Value) -> Value:
        return builder.fsub(c.type(-0.0), part)

    sizes = [builder.select(builder.fcmp_ordered("<", part, zero), negative(part), part) for part in (c, d)]
    turned = builder.fcmp_ordered("<", *sizes)  # then both numbers are multiplied by -i
    a, b, c, d = (
        builder.select(turned, *pair) for pair in ((b, a), (negative(a), b), (d, c), (negative(c), d))
    )
    ratio = builder.select(builder.fcmp_ordered("==", d, zero), zero, builder.fdiv(d, c))
    scale = builder.fadd(c, builder.fmul(d, ratio))
    parts = builder.fadd(a, builder.fmul(b, ratio)), builder.fsub(b, builder.fmul(a, ratio))
    return cgutils.make_anonymous_struct(builder, [builder.fdiv(part, scale) for part in parts])


@lower_builtin(quotient, types.Any, types.Any)
def _lower(context: Any, builder: Any, signature: Any, args: list[Value]) -> Value:
    if isinstance(signature.return_type, types.Complex):
        return _emit_complex(builder, *args)
    return context.get_function(operator.truediv, signature)(builder, args)


def install() -> bool:
    """Where it cannot, an epilogue with a complex `/` is refused as one that raises."""
    return replace_division(MARK, quotient)
