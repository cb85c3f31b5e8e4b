"""The paths that lanes take through a function. Where paths meet, their variables are merged by selects."""

import functools
import operator
from collections.abc import Callable, Container
from fractions import Fraction
from typing import Any, NamedTuple

from numcol.jit.graph.nodes import Node
from numcol.jit.tracing.values import UNSET

Either = Callable[[Node, Any, Any], Any]  # chooses between two values


class Branch(NamedTuple):
    """Each split halves the `share`. Where the shares of merging paths add up to that of their common start,
    its branches have closed, and their conditions go."""

    condition: Node
    share: Fraction
    lanes: Node  # where this condition holds, and all those before it


class Path(NamedTuple):
    branches: tuple[Branch, ...]  # the first is taken by all lanes
    variables: dict[Any, Any]

    @classmethod
    def start(cls, true: Node, variables: dict[Any, Any]) -> "Path":
        return cls((Branch(true, Fraction(1), true),), variables)

    @property
    def lanes(self) -> Node:
        return self.branches[-1].lanes

    def narrowed(self, condition: Node, share: Fraction) -> "Path":
        return Path((*self.branches, Branch(condition, share, self.lanes & condition)), self.variables)

    def split(self, condition: Node) -> list["Path | None"]:
        """Into the lanes where it holds, and the others."""
        if condition.known is not None:
            return [self, None] if condition.known else [None, self]
        return [self.narrowed(each, self.branches[-1].share / 2) for each in (condition, ~condition)]


Exits = dict[int, list[Path]]  # by the label that they lead to


def join(exits: Exits, others: Exits) -> None:
    for label, paths in others.items():
        exits.setdefault(label, []).extend(paths)


def _common_start(first: Path, second: Path) -> int:
    pairs = enumerate(zip(first.branches, second.branches, strict=False))
    return next(at for at, (one, other) in pairs if one is not other)


def _merged_pair(first: Path, second: Path, either: Either) -> Path:
    start, share = _common_start(first, second), first.branches[-1].share + second.branches[-1].share
    condition, other = (
        functools.reduce(operator.and_, [branch.condition for branch in path.branches[start:]])
        for path in (first, second)
    )
    variables = {
        name: either(condition, first.variables.get(name, UNSET), second.variables.get(name, UNSET))
        for name in first.variables | second.variables
    }
    path = Path(first.branches[:start], variables)
    return path if path.branches[-1].share == share else path.narrowed(condition | other, share)


def merged(paths: list[Path], live: Container[object], either: Either) -> Path:
    """With the live variables alone. The paths that parted last are merged first."""
    ordered = [
        path._replace(variables={name: value for name, value in path.variables.items() if name in live})
        for path in sorted(paths, key=lambda path: [branch.condition.serial for branch in path.branches])
    ]
    stack: list[Path] = []
    for path, following in zip(ordered, [*ordered[1:], None], strict=True):
        while stack and (not following or _common_start(stack[-1], path) >= _common_start(path, following)):
            path = _merged_pair(stack.pop(), path, either)
        stack.append(path)
    return stack[0]
