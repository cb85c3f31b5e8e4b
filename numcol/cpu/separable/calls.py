"""From a group's sums to the result: the calls of a convolution's epilogue microkernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.cpu.conv.common import elementwise, epilogue
from numcol.cpu.conv.common.elementwise import SIDE, Conversion
from numcol.cpu.runtime.compiler import Compiled
from numcol.cpu.separable.kernel import CHANNELS, NUMBERS, ONE, PIXELS, ROW_COUNT, Call, Operand
from numcol.cpu.separable.problem import LINE, PLANES, ROWS
from numcol.cpu.separable.stages import StagePlanner
from numcol.cpu.separable.table import Place, Table
from numcol.jit.arithmetic import OutputStage, working


def epilogue_calls(table: Table, last: StagePlanner, sums: Place, outputs: Sequence[Place]) -> list[Any]:
    """`outputs` are the result and the operands. A user's function takes dense lines, one at a time."""
    stage, channels, (planes, rows, _) = last.problem.output_stage, last.channels, last.order
    records: list[Any] = []

    def call(kernel: Compiled, *places: Place) -> None:
        inner = (CHANNELS, -1), (PIXELS, LINE)
        loops = [*(inner if channels >= SIDE else reversed(inner)), (ROW_COUNT, rows)]
        if channels == 1 or all(place.steps[LINE] == channels * place.steps[-1] for place in places):
            loops = [(NUMBERS, LINE if channels == 1 else -1), (ROW_COUNT, rows), (ONE, rows)]
        records.append(Call(kernel.address, len(places), *(length for length, _ in loops)))
        for buffer, offset, steps in places:
            records.append(
                Operand(buffer, offset, steps[planes], steps[rows], *(steps[at] for _, at in loops))
            )

    def line_of(dtype: np.dtype) -> Place:
        place = table.array([1, 1, last.group[LINE]], (PLANES, ROWS), channels, dtype.itemsize)
        return place._replace(steps=(0, 0, *place.steps[LINE:]))

    result, *operands = outputs
    if not epilogue.is_vector_code(stage):
        for at in range(len(operands) - len(stage.epilogue.numbers if stage.epilogue else ())):
            how = Conversion(stage.operands[at], working(stage.operands[at]))
            call(elementwise.converter(how), line := line_of(how.target), operands[at])
            operands[at] = line
        call(epilogue.user_epilogue(stage), returned := line_of(stage.returned), sums, *operands)
        stage, sums, operands = OutputStage(stage.returned, stage.result), returned, []
    if epilogue.changes_nothing(stage):
        call(elementwise.converter(Conversion(stage.result, stage.result)), result, sums)
    else:
        call(epilogue.vector_epilogue(stage), result, sums, *operands)
    return records
