"""Numba's front end, which knows the bytecode of every Python: its statements, and a pass over them."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from numcol.internals import holds
from numcol.internals.numba import compiler_lock

_UNSUPPORTED = {"SetItem": "writes to an array or a list", "Raise": "raises or asserts"}


class Statement(NamedTuple):
    """One of a function's statements, in three-address form. `args` and `target` name variables."""

    op: str
    args: tuple[str, ...] = ()
    detail: Any = None
    target: str | None = None
    line: int = 0


def _expression(value: Any) -> Statement:
    def names(*variables: Any) -> tuple[str, ...]:
        return tuple(each.name for each in variables if each is not None)

    kind = getattr(value, "op", type(value).__name__)
    if kind == "call" and value.varkwarg is None:
        keywords = dict(value.kws)
        given = names(value.func, *value.args, *keywords.values(), value.vararg)
        return Statement("call", given, (tuple(keywords), value.vararg is not None))
    ways: dict[str, Callable[[], tuple[Any, ...]]] = {
        "Arg": lambda: ("argument", (), value.index),
        "Const": lambda: ("constant", (), value.value),
        "Global": lambda: ("global", (), (value.name, value.value if callable(value.value) else None)),
        "FreeVar": lambda: ("cell", (), value.name),
        "Var": lambda: ("copy", names(value)),
        "cast": lambda: ("copy", names(value.value)),
        "binop": lambda: ("operator", names(value.lhs, value.rhs), value.fn),
        "inplace_binop": lambda: ("in place", names(value.lhs, value.rhs), value.immutable_fn),
        "unary": lambda: ("operator", names(value.value), value.fn),
        "getitem": lambda: ("operator", names(value.value, value.index), operator.getitem),
        "getattr": lambda: ("attribute", names(value.value), value.attr),
        "build_tuple": lambda: ("tuple", names(*value.items)),
        "build_set": lambda: ("set", names(*value.items)),
        "build_list": lambda: ("list", names(*value.items)),
        "exhaust_iter": lambda: ("unpack", names(value.value), value.count),
        "static_getitem": lambda: ("item", names(value.value), value.index),
        "getiter": lambda: ("iterate", names(value.value)),
        "iternext": lambda: ("next", names(value.value)),
        "pair_first": lambda: ("item", names(value.value), 0),
        "pair_second": lambda: ("item", names(value.value), 1),
        "make_function": lambda: ("function", names(value.defaults), value.code),
        "Yield": lambda: ("yield", names(value.value)),
        "Jump": lambda: ("jump", (), (value.target,)),
        "Branch": lambda: ("branch", names(value.cond), (value.truebr, value.falsebr)),
        "Return": lambda: ("return", names(value.value)),
        "null": lambda: ("constant",),
        "undef": lambda: ("constant",),
    }
    if kind in ways:
        return Statement(*ways[kind]())
    return Statement("unsupported", (), _UNSUPPORTED.get(kind, f"uses {kind.lower().replace('_', ' ')}"), "")


def _blocks(function: FunctionType) -> Any:
    bytecode, errors, interpreter = (
        importlib.import_module(f"numba.core.{name}") for name in ("bytecode", "errors", "interpreter")
    )

    class Reader(interpreter.Interpreter):  # type: ignore[name-defined]
        def _remove_unused_temporaries(self) -> None:
            """It also removes some that are used, as in `if (x := f()) < y`."""

        def get(self, name: str) -> Any:
            """A loop, or an inner function, may read a variable that a later line assigns."""
            try:
                return super().get(name)
            except errors.NotDefinedError:
                return self.current_scope.define(name, self.loc)

    identity = bytecode.FunctionIdentity.from_function(function)
    instructions = bytecode.ByteCode(identity)
    instructions.exception_entries = ()  # from Python 3.12 on, a comprehension has a handler
    return Reader(identity).interpret(instructions).blocks


def _translated(statement: Any) -> Statement:
    if type(statement).__name__ != "Assign":
        return _expression(statement)._replace(line=statement.loc.line)
    return _expression(statement.value)._replace(target=statement.target.name, line=statement.loc.line)


def _statements(code: CodeType) -> dict[int, list[Statement]]:
    cells = tuple(CellType(None) for _ in code.co_freevars)
    with compiler_lock:
        blocks = _blocks(FunctionType(code, {"__name__": __name__}, closure=cells))
    return {label: list(map(_translated, block.body)) for label, block in blocks.items()}


def _front_end_is_understood() -> bool:
    (block,) = _statements((lambda a, b: b - a).__code__).values()
    places = {each.target: each.detail for each in block if each.op == "argument"}
    places |= {each.target: places.get(each.args[0]) for each in block if each.op == "copy"}
    (difference,) = (each for each in block if each.op == "operator")
    found = difference.detail, [places[name] for name in difference.args], block[-1].op
    return found == (operator.sub, [1, 0], "return")


@functools.cache
def _has_front_end() -> bool:
    return holds(_front_end_is_understood)


def statements_of(code: CodeType) -> dict[int, list[Statement]]:
    """Its basic blocks, by their labels, without any handler of exceptions."""
    if not _has_front_end():
        raise LookupError("this release of Numba shows a function's statements in another form")
    return _statements(code)


@functools.cache
def replace_subscripts(mark: str, replacement: Any) -> bool:
    """Has Numba call `replacement(a, b)` for `a[b]` in functions with the global `mark`, unless b is a
    constant or a tuple."""

    def rewrite(function: Any, block: Any) -> None:
        ir, utilities = (importlib.import_module(f"numba.core.{name}") for name in ("ir", "ir_utils"))
        for statement in list(block.find_insts(ir.Assign)):
            value, place = statement.value, statement.loc
            if getattr(value, "op", None) == "getitem":
                index = utilities.guard(utilities.get_definition, function, value.index)
                if getattr(index, "op", None) != "build_tuple":
                    callee = block.scope.redefine("$subscript", place)
                    load = ir.Assign(ir.Global("subscript", replacement, place), callee, place)
                    block.body.insert(block.body.index(statement), load)
                    statement.value = ir.Expr.call(callee, (value.value, value.index), (), place)
        function._definitions = utilities.build_definitions(function.blocks)

    def match(self: Any, function: Any, block: Any, *unused: Any) -> bool:
        """It changes the block in place, so there is nothing to apply."""
        with contextlib.suppress(AttributeError, TypeError):  # every compile in the process comes here
            if mark in function.func_id.func.__globals__:
                rewrite(function, block)
        return False

    def subscript_pass_registers() -> bool:
        rewrites = importlib.import_module("numba.core.rewrites")
        rewrites.register_rewrite("before-inference")(
            type("Subscript", (rewrites.Rewrite,), {"match": match})
        )
        return True

    return holds(subscript_pass_registers)
