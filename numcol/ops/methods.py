"""A method for each operation, over a backend's one entry point."""

from typing import Any

from numcol.ops.columns import algorithm as columns
from numcol.ops.columns.plan import Col2imPlan, Im2colPlan
from numcol.ops.conv import algorithm as conv
from numcol.ops.program import Program


class Methods:
    def program(self, name: str, plan: Any, algorithm: Any, device: int) -> Program:
        raise NotImplementedError

    def im2col(self, plan: Any, pad: bytes, alignment: int, device: int) -> Any:
        run = self.program("im2col", Im2colPlan(plan, pad, alignment), columns.im2col, device).run
        return lambda source, target, weights, stream: run((source, weights, target, 0, 0), stream)

    def col2im(self, plan: Any, reduction: Any, fill: bytes, alignment: int, device: int) -> Any:
        run = self.program("col2im", Col2imPlan(plan, reduction, fill, alignment), columns.col2im, device).run
        return lambda source, target, weights, stream: run((source, weights, target, 0, 0), stream)

    def conv(self, plan: Any, device: int) -> Program:
        return self.program("conv", plan, conv.conv, device)

    def weight_gradient(self, plan: Any, device: int) -> Program:
        return self.program("conv_grad_weight", plan, conv.weight_gradient, device)
