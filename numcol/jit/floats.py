"""LLVM's float32 scalars and vectors, with Python's operators."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from numcol.jit.primitives import I32, Value, assembly, call, constant, gpu_has, like

Operand: TypeAlias = "Floats | float"
_HAS_MAX_WITH_NAN = 8, 0  # compute capability


def intrinsic(builder: Any, name: str, *values: Value) -> Value:
    """LLVM's function of floats, for the type of its arguments."""
    kind = values[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    return call(builder, f"llvm.{name}.{suffix}", kind, *values)


def _operator(instruction: str) -> Callable[["Floats", Operand], "Floats"]:
    return lambda a, b: a.new(getattr(a.builder, instruction)(a.value, a.full(b).value))


def _comparison(symbol: str) -> Callable[["Floats", Operand], Value]:
    return lambda a, b: a.builder.fcmp_ordered(symbol, a.value, a.full(b).value)


class Floats:
    """On a `gpu` it is a scalar. There, `rough` allows errors that a 16-bit float would hardly show."""

    def __init__(self, builder: Any, value: Value, gpu: bool = False, rough: bool = False) -> None:
        self.builder, self.value, self.gpu, self.rough = builder, value, gpu, gpu and rough

    def new(self, value: Value) -> "Floats":
        return Floats(self.builder, value, self.gpu, self.rough)

    def full(self, other: Operand) -> "Floats":
        if isinstance(other, Floats):
            return other
        with np.errstate(over="ignore"):
            return self.new(constant(self.value.type, float(np.float32(other))))

    def ptx(self, instruction: str, *others: Operand) -> "Floats":
        values = [self.value, *(self.full(other).value for other in others)]
        text = f"{instruction}.f32 {', '.join(f'${at}' for at in range(len(values) + 1))};"
        constraints = "=f" + ",f" * len(values)
        return self.new(assembly(self.builder, text, constraints, self.value.type, *values, pure=True))

    __add__, __sub__, __mul__ = _operator("fadd"), _operator("fsub"), _operator("fmul")
    __lt__, __le__, __gt__, equals = map(_comparison, ("<", "<=", ">", "=="))

    def __truediv__(self, other: Operand) -> "Floats":
        """A GPU's exact division is a subroutine. This one errs by two last places."""
        return self.ptx("div.full", other) if self.gpu else _operator("fdiv")(self, other)

    def __neg__(self) -> "Floats":
        return self.full(-0.0) - self  # NVVM has no fneg

    def __abs__(self) -> "Floats":
        return self.ptx("abs") if self.gpu else self.new(intrinsic(self.builder, "fabs", self.value))

    def over(self, divisor: "Floats") -> "Floats":
        """The quotient, for a divisor of at least 1. It may be 0 where that is past 2**126."""
        return self * divisor.ptx("rcp.approx.ftz") if self.rough else self / divisor

    def fma(self, factor: Operand, term: Operand) -> "Floats":
        others = self.full(factor).value, self.full(term).value
        return self.new(intrinsic(self.builder, "fmuladd", self.value, *others))

    def where(self, condition: Value, other: Operand) -> "Floats":
        """`other` where the condition holds."""
        return self.new(self.builder.select(condition, self.full(other).value, self.value))

    def _extreme(self, name: str, other: Operand) -> "Floats":
        if gpu_has(self.builder, _HAS_MAX_WITH_NAN):
            return self.ptx(f"{name}.NaN", other)
        bounded = self.where(self < other if name == "max" else self > other, other)
        if not isinstance(other, Floats):
            return bounded
        return bounded.where(self.builder.fcmp_unordered("uno", other.value, other.value), other)

    def at_least(self, other: Operand) -> "Floats":
        """A NaN on either side stays."""
        return self._extreme("max", other)

    def at_most(self, other: Operand) -> "Floats":
        return self._extreme("min", other)

    def on_bits(self, operation: str, other: "Floats | int") -> "Floats":
        kind = like(self.value, I32)
        bits = self.builder.bitcast(other.value, kind) if isinstance(other, Floats) else constant(kind, other)
        changed = getattr(self.builder, operation)(self.builder.bitcast(self.value, kind), bits)
        return self.new(self.builder.bitcast(changed, self.value.type))

    def polynomial(self, coefficients: Sequence[float]) -> "Floats":
        """The constant term comes first."""
        total = self.full(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.fma(self, coefficient)
        return total
