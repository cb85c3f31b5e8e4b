"""A formula as a node of a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.dtypes import FLOAT32
from numcol.jit.epilogue import emitting
from numcol.jit.epilogue.formula import Formula
from numcol.jit.graph.nodes import Node
from numcol.jit.primitives import Value, on_gpu


class Applied(NamedTuple):
    """Acts as an `Extern`, but its repr is the same in every process, as the disk cache needs."""

    formula: Formula
    rough: bool  # whether the result has so few bits that quicker functions will do

    @classmethod
    def of(cls, formula: Formula, result: np.dtype) -> "Applied":
        return cls(formula, result != FLOAT32)

    def emit(self, builder: Any, arguments: Any, *values: Value) -> Value:
        return emitting.emit(builder, self.formula, list(values), gpu=on_gpu(builder), rough=self.rough)

    def twin(self, arguments: Any, *values: Any) -> np.float32:
        return np.float32(emitting.evaluate(self.formula, values))

    def to(self, values: Sequence[Node]) -> Node:
        return values[0].graph.node("extern", FLOAT32, *values, detail=self)
