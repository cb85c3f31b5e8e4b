"""What a backend learns of a mean, of the statistics of a normalisation, or of one that goes row by row."""

from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT64
from numcol.ops.algorithm import Array
from numcol.ops.pointwise.plan import Buffer, Dims, PointwisePlan, in_order_of, size_of
from numcol.ops.program import WORKSPACE, aligned


class RowsPlan(NamedTuple):
    """The first input is normalised along the innermost loop before the formula sees it."""

    pointwise: PointwisePlan
    eps: float

    @property
    def operands(self) -> list[Array]:
        return self.pointwise.operands


class MomentsPlan(NamedTuple):
    """The mean; and with an `eps`, a second *plane* of results: 1 / sqrt(variance + eps).

    A fast path may take several stages. Between them lie *partial sums* in float64, with a second plane for
    those of the squares.
    """

    kept: Dims  # both have at least one loop, with the steps of the source and of the result
    reduced: Dims
    source: Buffer
    result: Buffer
    terms: int  # of a mean, in all the stages
    eps: float | None = None
    planes: tuple[int, int] = 0, 0  # bytes to the second, in the source and in the result

    @property
    def operands(self) -> list[Array]:
        return []

    @property
    def powers(self) -> int:
        """How many sums a result needs."""
        return 1 if self.eps is None else 2

    def through_partial_sums(
        self, kept: Sequence[LoopDim], reduced: Sequence[LoopDim]
    ) -> tuple[list[int], "MomentsPlan"]:
        """The steps of dense partial sums along these loops, and the plan that finishes them."""
        dims, start = [*kept, *reduced], self.workspace_bytes
        order = sorted(range(len(dims)), key=lambda at: abs(dims[at].steps[0]) or float("inf"))
        steps = [
            FLOAT64.itemsize * size_of(dims[at] for at in order[: order.index(own)])
            for own in range(len(dims))
        ]
        later = [LoopDim(dim.extent, (step, dim.steps[1])) for dim, step in zip(dims, steps, strict=True)]
        return steps, self._replace(
            kept=in_order_of(0, later[: len(kept)], 2),
            reduced=in_order_of(0, later[len(kept) :], 2),
            source=Buffer(WORKSPACE, FLOAT64, start=start),
            planes=(aligned(FLOAT64.itemsize * size_of(dims)), self.planes[1]),
        )

    @property
    def workspace_bytes(self) -> int:
        """Up to the end of the partial sums that it reads."""
        return self.source.start + self.powers * self.planes[0]
