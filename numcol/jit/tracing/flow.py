"""The shape of a function's control flow: its blocks in order, its loops, and its live variables."""

import functools
import types

from numcol.internals.numba import Statement, statements_of
from numcol.jit.tracing.values import Untraceable

RETURN = -1  # the label that a `return` jumps to, with its value in the variable of that name


class Flow:
    def __init__(self, blocks: dict[int, list[Statement]]) -> None:
        self.blocks = blocks
        self.successors = {
            label: block[-1].detail if block[-1].op in ("jump", "branch") else ()
            for label, block in blocks.items()
        }
        self.order: list[int] = []  # each block comes after those that lead to it, but for a loop's way back
        # By its header, the blocks of each loop. A `for` is one even if it never goes round.
        self.loops = {
            label: {label} for label, block in blocks.items() if any(each.op == "next" for each in block)
        }
        self._visit(min(blocks), ())
        self.live = self._live_variables()

    def _visit(self, label: int, path: tuple[int, ...]) -> None:
        path += (label,)
        for following in reversed(self.successors[label]):
            if following in path:
                self._grow(self.loops.setdefault(following, {following}), label)
            elif following not in self.order:
                self._visit(following, path)
        self.order.insert(0, label)

    def _grow(self, loop: set[int], label: int) -> None:
        if label not in loop:
            loop.add(label)
            for earlier, following in self.successors.items():
                if label in following:
                    self._grow(loop, earlier)

    def _live_variables(self) -> dict[int, set[object]]:
        """At the start of each block, those that may still be read."""
        live: dict[int, set[object]] = {label: set() for label in self.blocks} | {RETURN: {RETURN}}
        before = -1
        while before < (before := sum(map(len, live.values()))):
            for label in reversed(self.order):
                needed = set().union(*(live[following] for following in self.successors[label]))
                for statement in reversed(self.blocks[label]):
                    needed = needed - {statement.target} | set(statement.args)
                live[label] = needed
        return live

    def is_innermost(self, header: int) -> bool:
        return self.loops.keys() & self.loops[header] == {header}


@functools.lru_cache(maxsize=256)
def flow_of(code: types.CodeType) -> Flow:
    try:
        return Flow(statements_of(code))
    except Exception as error:  # Numba's errors have no common class
        raise Untraceable(f"has bytecode that cannot be followed ({str(error).splitlines()[0]})") from None
