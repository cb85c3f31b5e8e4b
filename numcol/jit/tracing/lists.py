"""Lists that grow by `append`, as a comprehension's does.

Both sides of a branch are traced, so no value may change. Appending makes a longer list instead, and puts it
in every variable that holds the shorter. That is exact only while nothing but variables can reach it.
"""

from typing import Any

from numcol.jit.tracing.values import Untraceable


class Growing(list[Any]):
    def __init__(self, values: list[Any], shorter: "Growing | None" = None) -> None:
        super().__init__(values)
        self.first: Growing = self if shorter is None else shorter.first
        self.is_shared = False  # that of the first counts for all


def shared(values: list[Any]) -> list[Any]:
    """Notes that they have gone somewhere other than a variable of the function that made them."""
    for value in values:
        if isinstance(value, Growing):
            value.first.is_shared = True
    return values


def append(variables: dict[Any, Any], target: Growing, value: Any) -> None:
    shared([value])
    if target.first.is_shared:
        raise Untraceable("appends to a list in a branch, or after it has been handed on")
    for name, held in variables.items():
        if isinstance(held, Growing) and held.first is target.first:
            variables[name] = Growing([*held, value], held)
