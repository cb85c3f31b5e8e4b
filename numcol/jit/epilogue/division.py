"""Division inside an epilogue. Numba's own raises for a complex zero, and a kernel cannot raise.

A pass over Numba's intermediate form puts `quotient` in the operator's place, in the marked functions alone.
"""

import functools
import operator
import sys
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from numcol.jit.primitives import Value

MARK = "__numcol_epilogue__"  # among a function's globals
_COMPILERS = "numba.core.rewrites", "numba.cuda.core.rewrites"


def quotient(dividend: Any, divisor: Any) -> Any:
    return dividend / divisor


class _Template(AbstractTemplate):
    key = quotient

    def generic(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.context.resolve_function_type(operator.truediv, tuple(map(types.unliteral, args)), {})


infer_global(quotient, types.Function(_Template))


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


@functools.cache
def _register(rewrites: Any) -> None:
    @rewrites.register_rewrite("before-inference")
    class Division(rewrites.Rewrite):
        def match(self, function: Any, block: Any, *unused: Any) -> bool:
            """It changes the block in place, so there is nothing to apply."""
            if MARK in function.func_id.func.__globals__:
                for expression in (*block.find_exprs("binop"), *block.find_exprs("inplace_binop")):
                    if expression.fn is operator.itruediv:
                        expression.fn = expression.immutable_fn = quotient
                    elif expression.fn is operator.truediv:
                        expression.fn = quotient
            return False


def install() -> None:
    """In each compiler that has been imported by now."""
    for name in _COMPILERS:
        if name in sys.modules:
            _register(sys.modules[name])
