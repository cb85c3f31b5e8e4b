"""A function's loop as a loop of the graph, which goes on while any lane does.

Its body is traced until it is known which variables change, and what numbers each may hold (a fixed point).
A lane that leaves keeps copies of its variables, while the other lanes go on.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numcol.core.dtypes import INT64
from numcol.jit.graph.bounds import Bounds, all_shifted, holds, hull, narrowed, range_of, shifted
from numcol.jit.graph.nodes import BOOL, INT32, Loop, Node
from numcol.jit.tracing.flow import FAULT
from numcol.jit.tracing.library import Library
from numcol.jit.tracing.numbers import drift_of
from numcol.jit.tracing.paths import Exits, Path
from numcol.jit.tracing.values import UNSET, Items, Scalar, Untraceable, each_part, is_known, is_same

_MOST_WIDENINGS = 3  # of an integer's bounds, before it gets the whole range of its dtype
_LONGEST_ROW = 32  # of a flattened array, that one turn takes whole: then no index needs a division
Turn = tuple[Any, Any]  # what a `for` gets next: an item, and whether there is one
# Runs some turns, in the given lanes. Returns the merged path to each exit, and any that goes round.
Body = Callable[[Path, Node, list[Turn]], tuple[dict[int, Path], Path | None]]


@dataclass(frozen=True, eq=False)
class _Model:
    """What a variable may hold at the start of a turn."""

    like: Scalar  # its nodes mean nothing
    step: Bounds | None = None  # of what one turn adds to it, if that is what bounds it
    widenings: int = 0


def _kind(value: Scalar) -> tuple[Any, ...]:
    return value.dtype, value.weak, value.mixed and value.mixed[1:]


class Rolled:
    def __init__(self, library: Library, items: Items | None, entry: Path, outer: Node) -> None:
        """`outer` has the lanes that run the function. A `while` has no items."""
        self.library, self.items, self.entry, self.outer = library, items, entry, outer & entry.lanes
        self.is_counted = items is not None and is_known(items.length)
        self.most_turns, self.period = 2**63 - 1, 1
        if items is not None:
            self.most_turns = max(library.bounds(items.length)[1], 0) + (not self.is_counted)
            if self.is_counted and items.period <= _LONGEST_ROW and not self.most_turns % items.period:
                self.most_turns, self.period = self.most_turns // items.period, items.period
        self._unknown = library.graph.node("leaf", BOOL, detail=("any condition", None))

    def _turns(self, index: Node) -> list[Turn]:
        if self.items is None:
            return [(None, True)]
        call, turn = self.library.call, Scalar(index, INT64, True, (0, self.most_turns - 1))
        if not self.is_counted:
            return [(self.items.at(turn), call(operator.lt, turn, self.items.length))]
        first = call(operator.mul, turn, self.period)
        return [(self.items.at(call(operator.add, first, at)), True) for at in range(self.period)]

    def run(self, body: Body) -> tuple[Exits, Path | None]:
        """Returns the paths that leave it, and any that has had all of a known number of turns."""
        library, entry, models = self.library, self.entry.variables, dict[Any, Any]()
        while True:
            self.loop, self.is_settled = Loop(library.graph), True
            index = self.loop.carry(library.graph.constant(0, INT32 if self.most_turns < 2**31 else INT64))
            active = self.loop.carry(library.true)
            starts = {name: entry.get(name, UNSET) for name in models}
            now = entry | {name: each_part(self._carried, models[name], starts[name]) for name in models}
            leaving, back = body(Path.start(library.true, now), self.outer & active, self._turns(index))
            then = back.variables if back else {}
            models |= {
                name: each_part(
                    self._widened,
                    value,
                    now.get(name, UNSET),
                    entry.get(name, UNSET),
                    models.get(name, UNSET),
                )
                for name, value in then.items()
                if name in models or not is_same(value, entry.get(name, UNSET))
            }
            if self.is_settled:
                break

        self.following = {index: index + 1, active: active & (back.lanes if back else False)}
        for name in models:
            each_part(self._follow, models[name], now[name], then.get(name, now[name]))
        again = self.following[active] & self.outer if leaving else library.true
        if self.is_counted:
            again &= index + 1 < self.most_turns
        elif not leaving:
            raise Untraceable("has a loop that never ends")
        else:  # after a fault, a lane's numbers mean nothing, and might never end the loop
            again &= ~library.truth(now[FAULT])
        return self._closed(again, active, leaving, back if self.is_counted else None)

    def _carried(self, model: Any, start: Any) -> Any:
        if model is UNSET:
            return start
        library, like = self.library, model.like
        if start is UNSET:
            start = Scalar(like.node.like(like.bounds[0] if like.bounds else 0), like.dtype)
        variable = self.loop.carry(library.node(start, like.node.dtype))
        if like.mixed:
            is_python = self.loop.carry(library.is_python(start))
            return dataclasses.replace(like, node=variable, mixed=like.mixed._replace(is_python=is_python))
        drift = all_shifted(drift_of(start), model.step, self.most_turns) if model.step else {}
        return dataclasses.replace(like, node=variable, drift=drift | {variable: (0, 0)})

    def _follow(self, model: Any, now: Any, then: Any) -> None:
        if model is not UNSET:
            self.following[now.node] = self.library.node(then, now.node.dtype)
            if now.mixed:
                self.following[now.mixed.is_python] = self.library.is_python(then)

    def _widened(self, then: Any, now: Any, start: Any, model: Any) -> Any:
        """The model of a number that one turn takes from `now` to `then`; `UNSET` while it never changes."""
        library = self.library
        if model is UNSET and (then is UNSET or is_same(then, now)):
            return UNSET
        both = library.chosen(self._unknown, then, then if now is UNSET else now)
        if not isinstance(both, Scalar):
            dtype, weak = library.kind(both)
            both = Scalar(
                library.own_node(both), dtype, weak, None if dtype.kind == "f" else library.bounds(both)
            )
        # If each turn adds at most `step`, all turns add at most so many steps. The next pass confirms it.
        step = drift_of(then).get(now.node) if model is not UNSET else None
        if model is not UNSET and _kind(both) == _kind(now):
            is_within_step = step and model.step and hull(step, model.step) == model.step
            if is_within_step or (both.bounds == now.bounds and not model.step):
                return model
        self.is_settled = False
        widenings = 0 if model is UNSET else model.widenings + 1
        if both.dtype.kind == "f":
            return _Model(both, None, widenings)
        bounds, mixed = library.bounds(both), both.mixed
        if step and start is not UNSET and not mixed and widenings < _MOST_WIDENINGS:
            step = hull(step, (0, 0))
            bounds = shifted(library.bounds(start), step, self.most_turns)
        else:
            step = None
        if widenings >= _MOST_WIDENINGS and mixed and _kind(both) != _kind(now):
            mixed = mixed._replace(bounds=range_of(INT64))
        dtype = both.dtype if not mixed or holds(both.dtype, mixed.bounds) else INT64
        if widenings >= _MOST_WIDENINGS or dtype.itemsize < 8 or not holds(dtype, bounds):
            bounds, step = range_of(dtype), None
        node = both.node.astype(narrowed(dtype, bounds))
        return _Model(Scalar(node, dtype, both.weak, bounds, {}, mixed), step, widenings)

    def _closed(
        self, again: Node, active: Node, leaving: dict[int, Path], back: Path | None
    ) -> tuple[Exits, Path | None]:
        ends = [self._copied(path, active) for path in leaving.values()]
        ends += [self._copied(back, self.library.true)] if back else []
        taken = [self._copy(path.lanes, active) for path in leaving.values()]
        final = self.loop.close(self.following, again)
        paths: list[Any] = []
        rest: Any = self.entry
        for place, variables in enumerate(ends):
            gone, rest = (rest, None) if variables is ends[-1] else rest.split(final[taken[place]])
            paths.append(Path(gone.branches, self._with_nodes(variables, lambda node: final.get(node, node))))
        exits = {label: [path] for label, path in zip(leaving, paths, strict=False)}
        return exits, paths[-1] if back else None

    def _copy(self, node: Node, lanes: Node) -> Node:
        """A variable with the node's value in the last turn in which a lane was among `lanes`."""
        variable = self.loop.carry(node.like(0))
        self.following[variable] = lanes.where(node, variable)
        return variable

    def _copied(self, path: Path, lanes: Node) -> dict[Any, Any]:
        return self._with_nodes(path.variables, functools.cache(lambda node: self._copy(node, lanes)))

    def _with_nodes(self, variables: dict[Any, Any], new: Callable[[Node], Node]) -> dict[Any, Any]:
        """Replaces the nodes of those that have changed in the loop."""

        def one(value: Any) -> Any:
            if value is UNSET or is_known(value):
                return value
            if not isinstance(value, Scalar):  # it is lazy, and would read the loop's variables later
                raise Untraceable("takes an array or a function out of a long loop")
            mixed = value.mixed and value.mixed._replace(is_python=new(value.mixed.is_python))
            drift = {origin: each for origin, each in value.drift.items() if origin.detail is not self.loop}
            return dataclasses.replace(value, node=new(value.node), drift=drift, mixed=mixed)

        return {
            name: value if is_same(value, self.entry.variables.get(name)) else each_part(one, value)
            for name, value in variables.items()
        }
