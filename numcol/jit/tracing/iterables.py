"""Python's built-in functions that make iterables, or consume them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from numcol.core.dtypes import INT64
from numcol.jit.graph.nodes import BOOL, Graph, Node
from numcol.jit.tracing.reductions import Reductions
from numcol.jit.tracing.tensors import Report
from numcol.jit.tracing.values import (
    UNSET,
    Generator,
    Items,
    Scalar,
    Symbolic,
    Tensor,
    Untraceable,
    is_array,
    is_known,
    plain,
)

BUILTINS = "len", "range", "enumerate", "zip", "reversed", "max", "min", "sum", "any", "all", "tuple", "list"


class Iterables(Reductions):
    call: Callable[..., Any]  # a function, with its arguments

    def __init__(
        self, graph: Graph, single: bool, report: Report, each: Callable[[Items], Generator]
    ) -> None:
        """`each` makes a generator of items, so that they get a loop as a `for` statement's would."""
        super().__init__(graph, single, report)
        self._each = each
        self._is_used: dict[Symbolic, bool] = {}  # of each iterator

    def iterator(self, value: Any) -> Any:
        """Notes that in Python it gives its items only once."""
        self._is_used[value] = False
        return value

    def items(self, value: Any) -> Items:
        if isinstance(value, Symbolic) and value in self._is_used:
            if self._is_used[value]:
                raise Untraceable("uses an iterator twice")
            self._is_used[value] = True
        if isinstance(value, Items):
            return dataclasses.replace(value)
        if isinstance(value, range):
            return self.python_range(value.start, value.stop, value.step)
        if isinstance(value, Generator):
            value = value.fold((), lambda found, item: (*found, item))
        if isinstance(value, tuple | list):
            return Items(len(value), value.__getitem__, rolled=False)
        if not is_array(value):
            raise Untraceable("loops over something other than a range, a tuple, a list or an array")
        tensor = self.tensor(value)
        return Items(tensor.shape[0], functools.partial(self.indexed, tensor), period=tensor.period)

    def python_list(self, value: Any = ()) -> list[Any]:
        items = self.items(value)
        return [items.at(index) for index in range(plain(items.length))]

    def python_tuple(self, value: Any = ()) -> tuple[Any, ...]:
        return tuple(self.python_list(value))

    def python_len(self, value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else self.items(value).length

    def python_range(self, *values: Any) -> Items:
        if any(self.kind(value)[0].kind == "f" for value in values):
            raise TypeError("range takes integers")
        given = [self.cast(plain(value) if is_known(value) else value, INT64, True) for value in values]
        start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
        if is_known((start, stop, step)):
            length = len(range(start, stop, step))
        else:  # rounds up
            sign = 1 if plain(step) > 0 else -1
            gap = self.call(operator.sub, *(stop, start)[::sign])
            length = self.call(operator.floordiv, self.call(operator.add, gap, sign * step - 1), sign * step)
        return Items(
            length, lambda index: self.call(operator.add, start, self.call(operator.mul, index, step))
        )

    def python_enumerate(self, value: Any, start: Any = 0) -> Items:
        items, first = self.items(value), self.cast(start, INT64, True)
        return dataclasses.replace(
            items, at=lambda index: (self.call(operator.add, index, first), items.at(index))
        )

    def python_zip(self, *values: Any, strict: Any = False) -> Items:
        parts = [self.items(value) for value in values]
        lengths = {plain(each.length) for each in parts}
        if plain(strict) and len(lengths) > 1:
            raise ValueError("zip's arguments have different lengths")
        rolled, period = all(each.rolled for each in parts), max(each.period for each in parts)
        return Items(min(lengths), lambda index: tuple(each.at(index) for each in parts), rolled, period)

    def python_reversed(self, value: Any) -> Items:
        items = self.items(value)
        length = plain(items.length)
        return Items(length, lambda index: items.at(self.call(operator.sub, length - 1, index)), items.rolled)

    def _folded(self, value: Any, start: Any, step: Callable[[Any, Any], Any]) -> Any:
        if isinstance(value, tuple | list):
            return functools.reduce(step, value, start)
        return (value if isinstance(value, Generator) else self._each(self.items(value))).fold(start, step)

    def python_sum(self, value: Any, start: Any = 0) -> Any:
        return self._folded(value, start, functools.partial(self.call, operator.add))

    def _of_truths(self, combine: Callable[[Node, Node], Node], start: bool, value: Any) -> Any:
        def step(found: Any, item: Any) -> Any:
            return self.scalar(combine(self.truth(found), self.truth(item)), BOOL, True)

        return self._folded(value, start, step)

    python_any = functools.partialmethod(_of_truths, operator.or_, False)
    python_all = functools.partialmethod(_of_truths, operator.and_, True)

    def _precedes(self, first: Any, second: Any) -> Node:
        if not (isinstance(first, tuple) and isinstance(second, tuple)):
            return self.truth(self.call(operator.lt, first, second))
        if not (first and second):
            return self.truth(len(first) < len(second))
        ties = self.truth(self.call(operator.eq, first[0], second[0]))
        return ties.where(self._precedes(first[1:], second[1:]), self._precedes(first[0], second[0]))

    def _python_extreme(self, least: bool, *values: Any, key: Any = None, default: Any = UNSET) -> Any:
        def step(state: Any, value: Any) -> Any:
            """The state tells whether there has been a value, and has the best one and its rank."""
            started, best, best_rank = state
            rank = value if key is None else self.call(key, value)
            if best is UNSET:
                return True, value, rank
            pair = (rank, best_rank) if least else (best_rank, rank)
            wins = ~self.truth(started) | self._precedes(*pair)
            if wins.known is not None:
                return (True, value, rank) if wins.known else state
            found = self.either(wins, value, best)
            if key is None and started is True:
                found = self._tightened(found, min if least else max, pair)
            return True, found, found if key is None else self.either(wins, rank, best_rank)

        started, best, _ = self._folded(values if len(values) > 1 else values[0], (False, UNSET, UNSET), step)
        if default is not UNSET:
            return self.either(self.truth(started), best, default)
        if started is not True:
            self.report(~self.truth(started), ValueError("min or max is given no values"))
        return best

    python_min = functools.partialmethod(_python_extreme, True)
    python_max = functools.partialmethod(_python_extreme, False)

    def _tightened(self, found: Any, extreme: Callable[..., int], pair: tuple[Any, Any]) -> Any:
        """So that an index which `min` and `max` have clamped needs no check."""
        if not isinstance(found, Scalar) or found.dtype.kind not in "iu":
            return found
        low, high = map(extreme, *map(self.bounds, pair))
        tight = dataclasses.replace(found, bounds=(low, high))
        return tight if found.mixed else self.cast(tight, found.dtype, found.weak)
