"""Runs a function on symbolic values, down both sides of every branch, and merges its variables (if-conversion).

Short loops are unrolled. The others become loops of the graph, which go on while any lane does.
"""

import collections
import functools
import linecache
import operator
import types
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from numcol.core.dtypes import INT64
from numcol.internals.numba import Statement
from numcol.jit.epilogue import snapshot
from numcol.jit.graph.nodes import BOOL, INT32, Graph, Loop, Node
from numcol.jit.tracing.flow import RETURN, flow_of
from numcol.jit.tracing.library import Library
from numcol.jit.tracing.tensors import is_array
from numcol.jit.tracing.values import Items, Scalar, Untraceable, is_known, marked, plain

_FAULT = "<fault>"  # a variable: 0, or one more than the number of the first fault that a lane has met
_MOST_NODES = 200_000
# The conditions that lead somewhere, each with the share of all ways that get so far. Where the shares of
# merging paths add up to that of their common start, the branches have closed and their conditions go.
Mask = tuple[tuple[Node, Fraction], ...]


class Path(NamedTuple):
    mask: Mask
    variables: dict[Any, Any]

    @property
    def share(self) -> Fraction:
        return self.mask[-1][1] if self.mask else Fraction(1)

    def split(self, condition: Node) -> list["Path | None"]:
        """Into the lanes where it holds, and the others."""
        if condition.known is not None:
            return [self, None] if condition.known else [None, self]
        return [
            Path((*self.mask, (each, self.share / 2)), dict(self.variables))
            for each in (condition, ~condition)
        ]


Exits = dict[int, list[Path]]


def _common_start(first: Path, second: Path) -> int:
    return next(
        at for at, pair in enumerate(zip(first.mask, second.mask, strict=False)) if pair[0] != pair[1]
    )


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return vars(first) == vars(second)
    return first is second or (
        type(first) is type(second) in (int, float, bool) and repr(first) == repr(second)
    )


def _each_number(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    if not isinstance(first, tuple):
        return function(first, *others)
    if not all(isinstance(other, tuple) and len(other) == len(first) for other in others):
        raise Untraceable("has a value that is a tuple of one length in one branch, but not in another")
    return tuple(_each_number(function, *parts) for parts in zip(first, *others, strict=True))


class Tracer:
    """`most_unrolled` copies of a loop's body are made at most; `nests`, whether of outer loops too."""

    def __init__(self, graph: Graph, single: bool, most_unrolled: int, nests: bool) -> None:
        self.graph, self.library = graph, Library(graph, single, self._note_fault)
        self.most_unrolled, self.nests, self.copies = most_unrolled, nests, 1
        self.true = graph.constant(True, BOOL)
        # The lanes that run the present statement. A vector's last lanes may have no window.
        self.active = self.live = graph.node("leaf", BOOL, detail=("live", None))
        self.fault: Any = 0
        self.faults: list[str] = []
        self.place: tuple[types.CodeType, int] | None = None

    @property
    def line(self) -> str:
        """For a message."""
        if self.place is None:
            return ""
        code, number = self.place
        return f'\n  File "{code.co_filename}", line {number}\n    {linecache.getline(code.co_filename, number).strip()}'.rstrip()

    def _note_fault(self, condition: Node, message: str) -> None:
        if condition.known and self.active is self.live:
            raise IndexError(message)
        self.faults += [message + self.line] * (message + self.line not in self.faults)
        first = condition & ~self.library.truth(self.fault)
        self.fault = self.library.chosen(first, self.faults.index(message + self.line) + 1, self.fault)

    def value_of(self, part: Any) -> Any:
        """Of a part of a snapshot."""
        if isinstance(part, snapshot.Constant):
            return marked(part.value)
        if isinstance(part, snapshot.Record):
            return tuple.__new__(part.kind.value, map(self.value_of, part.entries))
        if isinstance(part, snapshot.Module):
            module = types.ModuleType("module")
            vars(module).update({name: self.value_of(value) for name, value in part.attributes})
            vars(module).update(
                {name: plain(vars(module)[name]) for name, _ in part.attributes if part.stable}
            )
            return module
        return part

    def call(self, function: Any, values: list[Any], named: dict[str, Any]) -> Any:
        if not isinstance(function, snapshot.Function):
            return self.library.call(function, values, named)
        code, place, active = function.code.value, self.place, self.active
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if len(code.co_varnames) > len(names) and code.co_flags & 0x0C:  # *args or **kwargs
            raise Untraceable("has a function with a variable number of arguments")
        given = (
            {name: self.value_of(part) for name, part in function.defaults}
            | dict(zip(names, values, strict=False))
            | named
        )
        if len(values) > function.by_position or given.keys() != set(names):
            raise TypeError(
                f"{code.co_name}({', '.join(names)}) is called with {len(values) + len(named)} arguments"
            )
        frame = _Frame(self, function, [given[name] for name in names])
        start = Path((), {_FAULT: self.fault})
        returned = frame.merged(frame.region(frame.flow.order[0], start, None, active)[RETURN], RETURN)
        self.place, self.active, self.fault = place, active, returned.variables[_FAULT]
        return returned.variables[RETURN]


class _Frame:
    """One call of one function."""

    def __init__(self, tracer: Tracer, function: snapshot.Function, arguments: list[Any]) -> None:
        self.tracer, self.library, self.function, self.arguments = tracer, tracer.library, function, arguments
        self.flow = flow_of(function.code.value)
        self.turn: tuple[Any, Any] = None, False  # what a `for` gets next: an item, and whether there is one

    def holds(self, mask: Mask) -> Node:
        return functools.reduce(operator.and_, [condition for condition, _ in mask], self.tracer.true)

    def either(self, condition: Node, first: Any, second: Any) -> Any:
        def one(a: Any, b: Any) -> Any:
            return (
                a
                if _is_same(a, b)
                else self.library.elementwise(functools.partial(self.library.chosen, condition), a, b)
            )

        if any(map(is_array, (first, second))) and not isinstance(first, tuple):
            if self.library.tensor(first).shape != self.library.tensor(second).shape:
                raise Untraceable("has a variable whose shape depends on a branch")
        return first if first is second else _each_number(one, first, second)

    def merged(self, paths: list[Path], label: int) -> Path:
        """Those that parted last are merged first."""
        stack: list[Path] = []
        ordered: list[Any] = sorted(paths, key=lambda path: [condition.serial for condition, _ in path.mask])
        for path, following in zip(ordered, [*ordered[1:], None], strict=True):
            while stack and (
                following is None or _common_start(stack[-1], path) >= _common_start(path, following)
            ):
                path = self._merged_pair(stack.pop(), path, label)
            stack.append(path)
        return stack[0]

    def _merged_pair(self, first: Path, second: Path, label: int) -> Path:
        start, share = _common_start(first, second), first.share + second.share
        condition, mask = self.holds(first.mask[start:]), first.mask[:start]
        if Path(mask, {}).share != share:
            mask += ((condition | self.holds(second.mask[start:]), share),)
        variables = first.variables | second.variables
        for name in first.variables:
            if name in second.variables and (name in self.flow.live[label] or name == _FAULT):
                variables[name] = self.either(condition, first.variables[name], second.variables[name])
        return Path(mask, variables)

    def region(self, start: int, path: Path, header: int | None, outer: Node) -> Exits:
        """Runs the whole function, or one turn of a loop. Returns the paths that leave it, or go round."""
        inside = self.flow.blocks if header is None else self.flow.loops[header]
        waiting: Exits = {start: [path]}
        exits: Exits = collections.defaultdict(list)
        for label in self.flow.order:
            if label in waiting:
                run = self.loop if label in self.flow.loops and label != header else self.block
                for target, paths in run(label, self.merged(waiting.pop(label), label), outer).items():
                    (waiting if target in inside and target != header else exits).setdefault(
                        target, []
                    ).extend(paths)
        return exits

    def block(self, label: int, path: Path, outer: Node) -> Exits:
        tracer, path = self.tracer, Path(path.mask, dict(path.variables))
        tracer.active, tracer.fault = outer & self.holds(path.mask), path.variables[_FAULT]
        for statement in self.flow.blocks[label]:
            tracer.place = self.function.code.value, statement.line
            if missing := [name for name in statement.args if name not in path.variables]:
                if statement.op == "copy":
                    continue
                raise Untraceable(f"reads {missing[0]} before it has a value")
            given = [path.variables[name] for name in statement.args]
            if statement.target is not None:
                path.variables[statement.target] = self.value(statement, given)
        if tracer.graph.size > _MOST_NODES:
            raise Untraceable("is too long, once its loops are unrolled")
        path.variables[_FAULT] = tracer.fault
        if statement.op == "return":
            return {RETURN: [Path(path.mask, {RETURN: given[0], _FAULT: tracer.fault})]}
        exits: Exits = collections.defaultdict(list)
        for target, taken in zip(
            statement.detail, path.split(self.library.truth(*given or [True])), strict=False
        ):
            exits[target] += [taken] if taken else []
        return {target: paths for target, paths in exits.items() if paths}

    def value(self, statement: Statement, given: list[Any]) -> Any:
        op, detail, library = statement.op, statement.detail, self.library
        if op == "call":
            function, *values = given
            starred = library.listed(values.pop()) if detail[1] else []
            named = {name: values.pop() for name in reversed(detail[0])}
            return self.tracer.call(function, values + starred, named)
        if op == "in place" and is_array(given[0]) and not isinstance(given[0], tuple):
            raise Untraceable("changes an array or a list in place: write x = x + y, not x += y")
        if op == "global":
            name, builtin = detail
            if builtin is None and name not in dict(self.function.globals):
                raise NameError(f"name {name!r} is not defined")
            return self.tracer.value_of(dict(self.function.globals).get(name, builtin))
        if op == "unpack" and len(library.listed(*given)) != detail:
            raise ValueError(f"{len(library.listed(*given))} values are unpacked into {detail}")
        if op == "unsupported":
            raise Untraceable(detail)
        ways: dict[str, Callable[[], Any]] = {
            "argument": lambda: self.arguments[detail],
            "cell": lambda: self.tracer.value_of(self.function.cells[detail]),
            "constant": lambda: detail,
            "copy": lambda: given[0],
            "operator": lambda: library.call(detail, given, {}),
            "in place": lambda: library.call(detail, given, {}),
            "attribute": lambda: library.attribute(given[0], detail),
            "sequence": lambda: detail(given),
            "unpack": lambda: tuple(library.listed(*given)),
            "item": lambda: given[0][detail],
            "iterate": lambda: library.items(*given),
            "next": lambda: self.turn,
        }
        return ways[op]()

    def loop(self, header: int, path: Path, outer: Node) -> Exits:
        tracer, name = (
            self.tracer,
            next((each.args[0] for each in self.flow.blocks[header] if each.op == "next"), None),
        )
        items: Items | None = path.variables.get(name)
        if items is None or not is_known(items.length):
            return self.rolled(header, path, outer, items)[0]
        length, exits = plain(items.length), collections.defaultdict[int, list[Path]](list)
        fits = length * tracer.copies <= tracer.most_unrolled and (
            tracer.nests or self.flow.is_innermost(header)
        )
        turns: list[Any] = [(None, False)]
        left: Path | None = path
        if items.rolled and not fits and length > 1:
            found, left = self.rolled(header, path, outer, items)
            exits.update(found)
        else:
            turns[:0] = [(items.at(index), True) for index in range(length)]
        copies, tracer.copies = tracer.copies, tracer.copies * max(1, len(turns) - 1)
        for self.turn in turns:
            if left is not None:
                found = self.region(header, left, header, outer)
                left = self.merged(found.pop(header), header) if header in found else None
                for target, paths in found.items():
                    exits[target] += paths
        tracer.copies = copies
        return exits

    def _turn(self, items: Items | None, index: Node) -> tuple[Any, Any]:
        if items is None:
            return None, True
        last = max(self.library.bounds(items.length)[1] - 1, 0)
        if is_known(items.length):
            return items.at(Scalar(index, INT64, True, (0, last))), True
        there = self.library.call_on(operator.lt, Scalar(index, INT64, True), items.length)
        return items.at(Scalar(index.minimum(last), INT64, True, (0, last))), there

    def rolled(self, header: int, path: Path, outer: Node, items: Items | None) -> tuple[Exits, Path | None]:
        """Returns the paths that leave it, and any that has had all of a known number of turns.

        The body is traced until it is known which variables change, and what kind of number each may hold.
        """
        library, graph = self.library, self.tracer.graph
        outer, counted = outer & self.holds(path.mask), items is not None and is_known(items.length)
        short = items is None or library.bounds(items.length)[1] < 2**31
        live = [name for name in path.variables if name in self.flow.live[header] or name == _FAULT]
        models: dict[Any, Any] = {}  # for each variable that changes, a value of its kind
        unknown = graph.node("leaf", BOOL, detail=("any condition", None))
        while True:
            loop = Loop(graph)
            index, active = (
                loop.carry(graph.constant(0, INT32 if short else INT64)),
                loop.carry(self.tracer.true),
            )

            def carry(start: Any, model: Any, loop: Loop = loop) -> Any:
                return library.carried(start, loop.carry, library.kind(model))

            variables = path.variables | {
                name: _each_number(carry, path.variables[name], model) for name, model in models.items()
            }
            self.turn = self._turn(items, index)
            exits = self.region(header, Path((), variables), header, outer & active)
            back = (
                self.merged(exits.pop(header), header)
                if header in exits
                else Path(((~self.tracer.true, Fraction(0)),), variables)
            )
            changed = [name for name in live if not _is_same(variables[name], back.variables[name])]
            wider = {name: self.either(unknown, variables[name], back.variables[name]) for name in changed}
            kinds = functools.partial(_each_number, library.kind)
            if all(
                name in models and kinds(model) == kinds(variables[name]) for name, model in wider.items()
            ):
                break
            models |= {name: _each_number(self._model, model) for name, model in wider.items()}

        following = {index: index + 1, active: active & self.holds(back.mask)}
        for name in models:
            _each_number(
                lambda now, then: following.update({now.node: library.node(then, now.dtype)}),
                variables[name],
                back.variables[name],
            )
        leaving = {
            target: self._saved(loop, following, active, self.merged(paths, target), target, path)
            for target, paths in exits.items()
        }
        again = following[active] & outer if exits else self.tracer.true
        results = loop.close(
            following, again & (index + 1 < plain(items.length)) if items and counted else again
        )

        def last(value: Any) -> Any:
            return Scalar(results[value.node], value.dtype, value.weak, value.bounds)

        found: Exits = {}
        left: Any = path
        for place, (target, (taken, saved)) in enumerate(leaving.items(), 1):
            gone, left = (left, None) if place == len(leaving) and not counted else left.split(results[taken])
            found[target] = [
                Path(
                    gone.mask,
                    path.variables | {name: _each_number(last, value) for name, value in saved.items()},
                )
            ]
        if not (found or counted):
            raise Untraceable("has a loop that never ends")
        return found, left and Path(
            left.mask, path.variables | {name: _each_number(last, variables[name]) for name in models}
        )

    def _model(self, value: Any) -> Scalar:
        return Scalar(self.library.own_node(value), *self.library.kind(value))

    def _saved(
        self, loop: Loop, following: dict[Node, Node], active: Node, leaving: Path, target: int, entry: Path
    ) -> tuple[Node, dict[Any, Any]]:
        """A lane that leaves a loop keeps copies of its variables, while the other lanes go on."""
        now = active & self.holds(leaving.mask)

        def keep(node: Node) -> Node:
            variable = loop.carry(node.like(0))
            following[variable] = now.where(node, variable)
            return variable

        saved = {
            name: _each_number(lambda each: self.library.kept(each, keep), value)
            for name, value in leaving.variables.items()
            if (name in self.flow.live[target] or name == _FAULT)
            and not _is_same(value, entry.variables.get(name))
        }
        return keep(self.tracer.true), saved
