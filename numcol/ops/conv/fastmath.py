"""Which plans a backend's FFT gets. It runs forward convolutions, which all the others can be written as."""

from collections.abc import Callable
from typing import Any

from numcol.core.tiles import Unsuitable
from numcol.ops.conv import costs
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Addresses, Program, self_contained


def by_fft(name: str, plan: Any, is_gpu: bool, fft: Callable[[ConvPlan], Program]) -> Program:
    """For the plan of any operation. It raises `Unsuitable` unless the FFT is allowed, and cheapest."""
    if not (isinstance(plan, ConvPlan) and plan.fastmath):
        raise Unsuitable
    forward = plan.weight_gradient_as_forward() if name == "conv_grad_weight" else plan
    if not costs.prefers_fft(forward, is_gpu):
        raise Unsuitable
    if forward is plan:
        return fft(plan)
    program = self_contained(fft(forward))

    def run(at: Addresses, stream: int) -> None:
        program.run([at[IMAGE], at[RESULT], at[WEIGHT], *at[RESULT + 1 :]], stream)

    return program._replace(run=run)
