"""Programmatic dependent launch: where a kernel waits for those before it on its stream."""

from typing import Any

from numba import types
from numba.core import cgutils

from numcol.cuda.runtime.launch import OVERLAPPING
from numcol.jit.primitives import I64, Value, assembly, gpu_has, primitive, typed


def _emit_await(builder: Any) -> Value:
    if not gpu_has(builder, OVERLAPPING):
        return cgutils.true_bit
    text = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 $0, %clock64;"
    return builder.icmp_signed("!=", assembly(builder, text, "=l,~{memory}", I64), I64(-1))


@primitive(typed(types.boolean), _emit_await)
def await_earlier_kernels() -> bool:
    """A kernel may start while the stream's last one still runs, and must touch no array before this.

    The result is always true, but the assembler cannot tell: branch on it, or loads move up past the wait.
    """
    return True
