"""Runs a function on symbolic values, down both sides of every branch (if-conversion).

Short loops are unrolled, and the others are `Rolled`.
"""

import contextlib
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numcol.internals.numba_frontend import Statement
from numcol.jit.epilogue import snapshot
from numcol.jit.graph.nodes import BOOL, Graph, Node
from numcol.jit.tracing import lists
from numcol.jit.tracing.flow import FAULT, RETURN, STATE, flow_of, is_generator
from numcol.jit.tracing.library import Library
from numcol.jit.tracing.loops import Rolled, Turn
from numcol.jit.tracing.paths import Exits, Path, join, merged
from numcol.jit.tracing.values import (
    UNSET,
    Function,
    Generator,
    Items,
    Untraceable,
    is_array,
    is_known,
    marked,
    plain,
)

_MOST_NODES, _MOST_NESTED_CALLS = 200_000, 30
Lookup = Callable[[str], Any]  # from a name to its value, or `UNSET`


def _each(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:  # noqa: UP028
        yield item


class Tracer:
    """`most_unrolled` copies of a loop's body are made at most; `nests`, whether of outer loops too."""

    def __init__(self, graph: Graph, single: bool, most_unrolled: int, nests: bool) -> None:
        each = self.function(_each.__code__, lambda name: UNSET, lambda name: UNSET, {})
        self.graph = graph
        self.library = Library(graph, single, self._report, lambda items: each.call([items], {}))
        self.most_unrolled, self.nests, self.copies, self.depth = most_unrolled, nests, 1, 0
        # The lanes that run the present statement. A vector's last lanes may have no window.
        self.active = self.live = graph.node("leaf", BOOL, detail=("live", None))
        self.fault: Any = 0
        self.faults: list[tuple[type[Exception], str]] = []  # from 1 on
        self.long_loops: set[tuple[types.CodeType, int]] = set()  # each `while` that could not be unrolled
        self.place: tuple[str, int] | None = None

    @property
    def line(self) -> str:
        """For a message."""
        if self.place is None:
            return ""
        return '\n  File "{}", line {}\n    {}'.format(
            *self.place, linecache.getline(*self.place).strip()
        ).rstrip()

    def _report(self, condition: Node, error: Exception) -> None:
        if condition.known and self.active is self.live:
            raise error
        if (fault := (type(error), f"{error}{self.line}")) not in self.faults:
            self.faults.append(fault)
        is_first = condition & ~self.library.truth(self.fault)
        self.fault = self.library.chosen(is_first, self.faults.index(fault) + 1, self.fault)

    def value_of(self, part: Any) -> Any:
        """Of a part of a snapshot."""
        if isinstance(part, snapshot.Constant):
            return marked(part.value)
        if isinstance(part, snapshot.Record):
            return tuple.__new__(part.kind.value, map(self.value_of, part.entries))
        if isinstance(part, snapshot.Module):
            module = types.ModuleType("module")
            for name, entry in part.attributes:
                is_fixed = part.stable and isinstance(entry, snapshot.Constant)
                setattr(module, name, entry.value if is_fixed else self.value_of(entry))
            return module
        code = part.code.value
        cells = zip(code.co_freevars, part.cells, strict=True)
        defaults = {name: self.value_of(entry) for name, entry in part.defaults}
        return self.function(
            code, self._lookup(part.globals), self._lookup(cells), defaults, part.by_position
        )

    def _lookup(self, parts: Iterable[tuple[str, Any]]) -> Lookup:
        named = dict(parts)
        return functools.cache(lambda name: self.value_of(named[name]) if name in named else UNSET)

    def function(
        self,
        code: types.CodeType,
        scope: Lookup,
        cells: Lookup,
        defaults: dict[str, Any],
        most: int | None = None,
    ) -> Function:
        """It takes at `most` so many arguments by position."""
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

        def call(values: list[Any], named: dict[str, Any]) -> Any:
            if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
                raise Untraceable("has a function with a variable number of arguments")
            given = defaults | dict(zip(names, values, strict=False)) | named
            if len(values) > (code.co_argcount if most is None else most) or given.keys() != set(names):
                count = len(values) + len(named)
                raise TypeError(f"{code.co_name}({', '.join(names)}) is called with {count} arguments")
            frames = [_Frame(self, code, scope, cells, [given[name] for name in names])]

            def fold(state: Any, step: Callable[[Any, Any], Any]) -> Any:
                if not frames:
                    raise Untraceable("uses a generator twice")
                return frames.pop().run(state, step)[STATE]

            return Generator(fold) if is_generator(code) else frames[0].run(UNSET, None)[RETURN]

        return Function(call)


class _Frame:
    """One call of one function."""

    def __init__(
        self, tracer: Tracer, code: types.CodeType, scope: Lookup, cells: Lookup, arguments: list[Any]
    ) -> None:
        self.tracer, self.library, self.code = tracer, tracer.library, code
        self.scope, self.cells, self.arguments = scope, cells, lists.shared(arguments)
        self.variables: dict[Any, Any] = {}  # on the path that is being followed
        self.turn: Turn = None, False

    def run(self, state: Any, step: Any) -> dict[Any, Any]:
        """Returns the last variables. A generator hands its values to `step`."""
        tracer, self.step = self.tracer, step
        before, tracer.depth = (tracer.place, tracer.active, tracer.depth), tracer.depth + 1
        self._note_line(self.code.co_firstlineno)
        if tracer.depth > _MOST_NESTED_CALLS:
            raise Untraceable("calls itself")
        self.flow = flow_of(self.code)
        start = Path.start(self.library.true, {FAULT: tracer.fault, STATE: state})
        exits = self._region(self.flow.order[0], start, None, tracer.active)
        last, self.variables = self._merged(exits[RETURN], RETURN).variables, {}
        (tracer.place, tracer.active, tracer.depth), tracer.fault = before, last[FAULT]
        return last

    def _note_line(self, line: int) -> None:
        if self.code is not _each.__code__:
            self.tracer.place = self.code.co_filename, line

    def _merged(self, paths: list[Path], label: int) -> Path:
        return merged(paths, self.flow.live[label], self._either)

    def _either(self, condition: Node, first: Any, second: Any) -> Any:
        return first if first is second else self.library.either(condition, *lists.shared([first, second]))

    def _region(self, start: int, path: Path, header: int | None, outer: Node) -> Exits:
        """Runs the whole function, or one turn of a loop. Returns the paths that leave it, or go round."""
        inside = self.flow.blocks if header is None else self.flow.loops[header]
        waiting: Exits = {start: [path]}
        exits: Exits = {}
        for label in self.flow.order:
            if label in waiting:
                run = self._loop if label in self.flow.loops and label != header else self._block
                for target, paths in run(label, self._merged(waiting.pop(label), label), outer).items():
                    join(waiting if target in inside and target != header else exits, {target: paths})
        return exits

    def _block(self, label: int, path: Path, outer: Node) -> Exits:
        tracer, variables = self.tracer, path.variables
        self.variables, tracer.active, tracer.fault = variables, outer & path.lanes, variables[FAULT]
        for statement in self.flow.blocks[label]:
            self._note_line(statement.line)
            given = [variables.get(name, UNSET) for name in statement.args]
            if statement.op not in ("copy", "tuple") and any(value is UNSET for value in given):
                raise Untraceable("reads a variable before it has a value")
            if statement.target is not None:
                variables[statement.target] = self._value(statement, given)
        if tracer.graph.size > _MOST_NODES:
            raise Untraceable("is too long, once its loops are unrolled")
        variables[FAULT] = tracer.fault
        if statement.op == "return":
            variables[RETURN] = lists.shared(given)[0]
            return {RETURN: [path]}
        exits: Exits = {}
        for target, taken in zip(
            statement.detail, path.split(self.library.truth(*given or [True])), strict=False
        ):
            join(exits, {target: [taken]} if taken else {})
        return exits

    def _value(self, statement: Statement, given: list[Any]) -> Any:
        detail, library = statement.detail, self.library
        match statement.op:
            case "argument":
                return self.arguments[detail]
            case "constant":
                return detail
            case "copy":
                return given[0]
            case "global" | "cell":
                name, builtin = detail if statement.op == "global" else (detail, None)
                found = (self.scope if statement.op == "global" else self.cells)(name)
                if found is UNSET and builtin is None:
                    raise NameError(f"name {name!r} is not defined")
                return builtin if found is UNSET else found
            case "call":
                function, *values = given
                starred = library.python_list(values.pop()) if detail[1] else []
                named = {name: values.pop() for name in reversed(detail[0])}
                return library.call(function, *values, *starred, **named)
            case "in place" if is_array(given[0]) and not isinstance(given[0], tuple):
                raise Untraceable("changes an array or a list in place: write x = x + y, not x += y")
            case "operator" | "in place":
                return library.call(detail, *given)
            case "attribute" if detail == "append" and isinstance(given[0], lists.Growing):
                return Function(lambda values, named: lists.append(self.variables, given[0], *values))
            case "attribute":
                return library.attribute(given[0], detail)
            case "tuple":
                return tuple(lists.shared(given))
            case "set":
                return frozenset(plain(given))
            case "list":
                return lists.Growing(lists.shared(given))
            case "unpack":
                if len(parts := library.python_tuple(*given)) != detail:
                    raise ValueError(f"{len(parts)} values are unpacked into {detail}")
                return parts
            case "item":
                return given[0][detail]
            case "iterate":
                return library.items(*lists.shared(given))
            case "next":
                return self.turn
            case "function":
                names = detail.co_varnames[: detail.co_argcount]
                defaults = dict(zip(reversed(names), reversed(given[0] if given else ()), strict=False))
                return self.tracer.function(detail, self.scope, self._cell, defaults)
            case "yield":
                self.variables[STATE] = self.step(self.variables[STATE], *lists.shared(given))
                return None
        raise Untraceable(detail)

    def _cell(self, name: str) -> Any:
        """An inner function sees a variable as it is now, not as it was when the function was defined."""
        if name in self.code.co_freevars:
            return self.cells(name)
        return lists.shared([self.variables.get(name, UNSET)])[0]

    def _loop(self, header: int, path: Path, outer: Node) -> Exits:
        tracer, items = self.tracer, path.variables.get(self.flow.iterators.get(header))
        room = tracer.most_unrolled // tracer.copies * (tracer.nests or self.flow.is_innermost(header))
        if items is None:  # a `while` that counts may end within the room
            if (self.code, header) not in tracer.long_loops:
                with contextlib.suppress(Untraceable):
                    exits, left = self._unrolled(header, path, outer, [(None, True)] * room)
                    if left is None:
                        return exits
                tracer.long_loops.add((self.code, header))
        elif not isinstance(items, Items):
            raise Untraceable("loops over something other than a range, a tuple, a list or an array")
        elif is_known(items.length) and (items.length <= max(room, 1) or not items.rolled):
            turns = [(items.at(index), True) for index in range(items.length)]
            return self._unrolled(header, path, outer, [*turns, (None, False)])[0]

        def body(start: Path, lanes: Node, turns: list[Turn]) -> tuple[dict[int, Path], Path | None]:
            exits, left = self._unrolled(header, start, lanes, turns)
            return {label: self._merged(paths, label) for label, paths in exits.items()}, left

        exits, left = Rolled(self.library, items, path, outer).run(body)
        join(exits, self._unrolled(header, left, outer, [(None, False)])[0] if left else {})
        return exits

    def _unrolled(self, header: int, path: Path, outer: Node, turns: list[Turn]) -> tuple[Exits, Path | None]:
        """Returns the paths that leave within these turns, and any that goes on."""
        tracer, exits = self.tracer, dict[int, list[Path]]()
        copies, depth, counted = tracer.copies, tracer.depth, sum(there is not False for _, there in turns)
        try:
            for number, self.turn in enumerate(turns, 1):
                tracer.copies = copies * (max(counted, 1) if header in self.flow.iterators else number)
                found = self._region(header, path, header, outer)
                back = found.pop(header, None)
                join(exits, found)
                if back is None:
                    return exits, None
                path = self._merged(back, header)
        finally:
            tracer.copies, tracer.depth = copies, depth
        return exits, path
