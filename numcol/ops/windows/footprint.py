"""Which taps of a window count. A footprint is cut into *runs* of neighbouring taps along the last axis."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from numcol.jit.graph import folds
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.nodes import INT32, Node
from numcol.ops.windows.plan import Window


def runs_of(mask: np.ndarray) -> np.ndarray:
    """A row for each run, in row-major order: the index of its first tap, and its length."""
    edges = np.diff(mask.astype(np.int8), prepend=0, append=0)
    starts = np.argwhere(edges > 0)
    return np.column_stack([starts, np.argwhere(edges < 0)[:, -1] - starts[:, -1]]).astype(np.int32)


@dataclass(frozen=True)
class Footprint:
    shape: tuple[int, ...]
    packed: str | None = None  # its bits in hexadecimal; None for a whole box

    @staticmethod
    def pack(mask: np.ndarray) -> str | None:
        return None if mask.all() else np.packbits(mask).tobytes().hex()

    @functools.cached_property
    def mask(self) -> np.ndarray:
        if self.packed is None:
            return np.ones(self.shape, bool)
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.packed), np.uint8), count=math.prod(self.shape))
        return bits.astype(bool).reshape(self.shape)

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(self.shape) if self.packed is None else int(self.mask.sum())

    @functools.cached_property
    def table(self) -> np.ndarray | None:
        """The runs, where kernels loop over them."""
        return runs_of(self.mask) if self.packed and self.taps > folds.MOST_UNROLLED else None

    def indices(self, window: Window) -> list[Index]:
        return [tuple(window.graph.constant(at, INT32) for at in index) for index in np.argwhere(self.mask)]

    def _by_runs(
        self, window: Window, start: State, step: Callable[[Node, Callable[[Node], Index], State], State]
    ) -> State:
        """`step(length, index along the run, state)`."""
        graph, width = window.graph, len(self.shape) + 1

        def one_run(run: Node, state: State) -> State:
            row = window.constants + (run * (4 * width)).astype(window.constants.dtype)
            *outer, first, length = (graph.load(row + 4 * at, INT32) for at in range(width))
            return step(length, lambda at: (*outer, first + at), state)

        return graph.fold(graph.constant(len(self.table), INT32), start, one_run)  # type: ignore[arg-type]

    def scanned(self, window: Window, start: State, step: Callable[[State, Index], State]) -> State:
        """As `folds.scanned`."""
        if self.packed is None:
            return folds.scanned(window.graph, self.shape, start, step)
        if self.table is None:
            return functools.reduce(step, self.indices(window), start)
        fold = window.graph.fold
        return self._by_runs(
            window,
            start,
            lambda length, index, state: fold(length, state, lambda at, now: step(now, index(at))),
        )

    def reduced(
        self,
        window: Window,
        element: Callable[[Index], State],
        combine: Callable[[State, State], State],
        identity: State,
    ) -> Sequence[Node]:
        """As `folds.reduced`."""
        if self.packed is None:
            return folds.reduced(window.graph, self.shape, element, combine, identity)
        if self.table is None:
            # From the middle outwards, so that a disk's short rows are parts of its neighbours' long ones.
            rows = [
                functools.reduce(
                    combine,
                    map(element, sorted(row, key=lambda index: abs(2 * index[-1].known - self.shape[-1]))),
                )
                for _, row in itertools.groupby(self.indices(window), lambda index: index[:-1])
            ]
            return functools.reduce(combine, rows or [identity])

        def add_run(length: Node, index: Callable[[Node], Index], total: State) -> State:
            return combine(
                total, window.graph.fold(length, identity, lambda at, run: combine(run, element(index(at))))
            )

        return self._by_runs(window, identity, add_run)
