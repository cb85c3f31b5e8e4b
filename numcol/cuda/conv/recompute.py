"""The algorithm within a tensor-core kernel, where it has the last word on the outputs that came out NaN.

It counts in 32 bits there: a GPU divides longer integers by a call, which would hold up its tensor cores.
"""

from collections.abc import Callable
from typing import NamedTuple

from numcol.cuda.primitives.int32 import Int32
from numcol.cuda.primitives.loops import rolled
from numcol.jit.arguments import Group, unpacker
from numcol.jit.arithmetic import OutputStage
from numcol.jit.primitives import inlined, jitable
from numcol.jit.tables import Table
from numcol.ops.algorithm import encode, indices
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, Pass


class Form(NamedTuple):
    """The kinds of a row's indices, of a column's and of the arguments, and where their words end."""

    kinds: tuple[Group, ...]
    ends: tuple[int, ...]


def encoded(plan: ConvPlan, dims: Pass) -> tuple[Form, list[int]]:
    nest = algorithm.one_pass(plan, dims)
    words: list[int] = []
    parts = indices(nest.shape[:2]), indices(nest.shape[2:]), nest.arguments
    return Form(*zip(*[(encode(part, words), len(words)) for part in parts], strict=True)), words


def convolver(form: Form, stage: OutputStage, at: int) -> Callable[[Table, int, int], None]:
    """For a table with the words of `encoded` from `at` on."""
    body, (column_at, arguments_at, _) = jitable(algorithm.conv_output(stage, rolled)), form.ends
    of_row, of_column, arguments = (unpacker(kind, Int32) for kind in form.kinds)

    @inlined(form, stage, at)
    def convolve(table: Table, row: int, column: int) -> None:
        """`row` counts through the batch and its windows, and `column` through the groups' filters."""
        index = of_row(table, at, table, row) + of_column(table, at + column_at, table, column)
        body(index, *arguments(table, at + arguments_at, table, row))

    return convolve
