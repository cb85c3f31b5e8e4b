"""Runs a function on symbolic values, down both sides of every branch (if-conversion).

Short loops are unrolled, and the others are `Rolled`.
"""

import contextlib
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numcol.internals.numba_frontend import Statement
from numcol.jit.epilogue import snapshot
from numcol.jit.graph.nodes import BOOL, Graph, Node
from numcol.jit.tracing import lists, numba_rules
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
_MOST_COPIES = 1024  # of the body of a loop that cannot be rolled
Lookup = Callable[[str], Any]  # from a name to its value, or `UNSET`


class _Definition(NamedTuple):
    code: types.CodeType
    scope: Lookup = lambda name: UNSET
    cells: Lookup = lambda name: UNSET
    is_jitted: bool = False


def _each(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:  # noqa: UP028
        yield item


class Tracer:
    """It makes up to `most_unrolled` copies of an innermost loop's body, or with `nests` of any loop's."""

    def __init__(self, graph: Graph, single: bool, most_unrolled: int, nests: bool) -> None:
        each = self.function(_Definition(_each.__code__), {})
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
        definition = _Definition(code, self._lookup(part.globals), self._lookup(cells), part.is_jitted)
        return self.function(definition, defaults, part.by_position)

    def _lookup(self, parts: Iterable[tuple[str, Any]]) -> Lookup:
        named = dict(parts)
        return functools.cache(lambda name: self.value_of(named[name]) if name in named else UNSET)

    def function(
        self, definition: _Definition, defaults: dict[str, Any], most: int | None = None
    ) -> Function:
        """It takes at `most` so many arguments by position."""
        code = definition.code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

        def call(values: list[Any], named: dict[str, Any]) -> Any:
            if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
                raise Untraceable("has a function with a variable number of arguments")
            given = defaults | dict(zip(names, values, strict=False)) | named
            if len(values) > (code.co_argcount if most is None else most) or given.keys() != set(names):
                count = len(values) + len(named)
                raise TypeError(f"{code.co_name}({', '.join(names)}) is called with {count} arguments")
            frames = [_Frame(self, definition, [given[name] for name in names])]

            def fold(state: Any, step: Callable[[Any, Any], Any]) -> Any:
                if not frames:
                    raise Untraceable("uses a generator twice")
                return frames.pop().run(state, step)[STATE]

            return Generator(fold) if is_generator(code) else frames[0].run(UNSET, None)[RETURN]

        return Function(call, definition.is_jitted)


class _Frame:
    """One call of one function."""

    def __init__(self, tracer: Tracer, definition: _Definition, arguments: list[Any]) -> None:
        self.tracer, self.library, self.arguments = tracer, tracer.library, lists.shared(arguments)
        self.code, self.scope, self.cells, self.is_jitted = definition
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
                found = library.call(function, *values, *starred, **named)
                leaves_numba = isinstance(function, Function) and function.is_jitted and not self.is_jitted
                return numba_rules.boxed(library, found) if leaves_numba else found
            case "in place" if is_array(given[0]) and not isinstance(given[0], tuple):
                raise Untraceable("changes an array or a list in place: write x = x + y, not x += y")
            case "operator" | "in place":
                given = numba_rules.widened(library, detail, given) if self.is_jitted else given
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
                return self.tracer.function(
                    _Definition(detail, self.scope, self._cell, self.is_jitted), defaults
                )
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
        if items is None and (self.code, header) not in tracer.long_loops:  # one that counts may end soon
            with contextlib.suppress(Untraceable):
                if exits := self._whole(header, path, outer, items, room):
                    return exits
            tracer.long_loops.add((self.code, header))
        elif items is not None:
            most = max(room, 1) if items.rolled else items.length
            if exits := self._whole(header, path, outer, items, most):
                return exits
        try:
            return self._rolled(header, path, outer, items)
        except Untraceable:  # a slice needs constants, and a list a constant length
            if exits := self._whole(header, path, outer, items, _MOST_COPIES // tracer.copies):
                return exits
            raise

    def _whole(self, header: int, path: Path, outer: Node, items: Items | None, most: int) -> Exits | None:
        """Unrolls the loop, if it is sure to end within so many turns."""
        turns: list[Turn] = [(None, True)] * most
        if items is not None:
            if not is_known(items.length) or items.length > most:
                return None
            turns = [*((items.at(index), True) for index in range(items.length)), (None, False)]
        exits, left = self._unrolled(header, path, outer, turns)
        return None if left else exits

    def _rolled(self, header: int, path: Path, outer: Node, items: Items | None) -> Exits:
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
