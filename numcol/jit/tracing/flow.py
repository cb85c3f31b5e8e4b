"""The shape of a function's control flow: its blocks in order, its loops, and its live variables."""

import dis
import functools
import inspect
import types

from numcol.internals.numba import cause_of
from numcol.internals.numba_frontend import Statement, statements_of
from numcol.jit.tracing.values import Untraceable

RETURN = -1  # the label that a `return` jumps to, with its value in the variable of that name
# Two more variables, which are always live. The first is 0, or the number of the first fault that a lane has
# met. The second is what a generator's consumer has made of its values so far.
FAULT, STATE = "<fault>", "<state>"


def _successors(block: list[Statement]) -> tuple[int, ...]:
    return block[-1].detail if block[-1].op in ("jump", "branch") else ()


def _iterator(block: list[Statement]) -> str | None:
    """If the block is the header of a `for`, the variable that holds its items at the block's start."""
    name = None
    for each in reversed(block):
        if each.op == "next" or (each.op == "copy" and each.target == name):
            name = each.args[0]
    return name


def _with_whole_headers(blocks: dict[int, list[Statement]]) -> dict[int, list[Statement]]:
    """The header of a long `for` starts with an EXTENDED_ARG, to which Numba gives a block of its own."""
    for label in sorted(filter(lambda label: _iterator(blocks[label]), blocks)):
        first, *others = (earlier for earlier, block in blocks.items() if label in _successors(block))
        if not others and all(each.op in ("copy", "jump") for each in blocks[first]):
            blocks[first] = blocks[first][:-1] + blocks.pop(label)
    return blocks


class Flow:
    def __init__(self, blocks: dict[int, list[Statement]]) -> None:
        self.blocks = blocks = _with_whole_headers(blocks)
        self.successors = {label: _successors(block) for label, block in blocks.items()}
        self.order: list[int] = []  # each block comes after those that lead to it, but for a loop's way back
        # By the header of each `for`, the variable that holds its items.
        self.iterators = {label: name for label, block in blocks.items() if (name := _iterator(block))}
        # By its header, the blocks of each loop. A `for` is one even if it never goes round.
        self.loops = {label: {label} for label in self.iterators}
        self._visit(min(blocks), ())
        for header, loop in self.loops.items():
            made = sum(each.op == "iterate" for label in loop for each in blocks[label])
            if len(loop & self.iterators.keys() - {header}) > made:
                raise LookupError("a loop goes on with items that another has begun")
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

    def _cells_read(self) -> dict[object, set[str]]:
        """For each variable that may hold an inner function or a generator, the variables that it reads."""
        statements = [each for label in self.order for each in self.blocks[label]]
        cells: dict[object, set[str]] = {}
        lazy: set[object] = set()  # the generator functions
        for each in statements:
            if each.op == "function":
                own = set(each.detail.co_freevars)
                cells[each.target] = own.union(
                    *(cells.get(name, ()) for name in own), cells.get(each.target, ())
                )
                lazy |= {each.target} if is_generator(each.detail) else set()
            elif each.op in ("copy", "tuple") or (each.op == "call" and each.args[0] in lazy):
                cells.setdefault(each.target, set()).update(*(cells.get(name, ()) for name in each.args))
                lazy |= {each.target} if each.op == "copy" and each.args[0] in lazy else set()
        return cells

    def _live_variables(self) -> dict[int, set[object]]:
        """At the start of each block, those that may still be read. To miss one only stops the trace."""
        always: set[object] = {FAULT, STATE}
        live = dict.fromkeys(self.blocks, always) | {RETURN: {RETURN, *always}}
        cells, before = self._cells_read(), -1
        while before < (before := sum(map(len, live.values()))):
            for label in reversed(self.order):
                needed = always.union(*(live[following] for following in self.successors[label]))
                for each in reversed(self.blocks[label]):
                    needed.discard(each.target)
                    needed.update(each.args, *(cells.get(name, ()) for name in each.args))
                live[label] = needed
        return live

    def is_innermost(self, header: int) -> bool:
        return self.loops.keys() & self.loops[header] == {header}


def is_generator(code: types.CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


@functools.lru_cache(maxsize=256)
def flow_of(code: types.CodeType) -> Flow:
    for each in dis.get_instructions(code):
        if each.opname == "STORE_GLOBAL" or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        ):
            raise Untraceable(f"assigns to {each.argval}, which is not its own variable")
        if each.opname == "PUSH_EXC_INFO":
            raise Untraceable("has a try or a with statement")
    try:
        return Flow(statements_of(code))
    except Exception as error:  # Numba's errors have no common class
        raise Untraceable(f"has bytecode that cannot be followed ({cause_of(error)})") from None
