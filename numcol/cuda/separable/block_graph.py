"""A graph for all the work of a block: statements in order, with loops and barriers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin

from numcol.cuda.primitives import dependent_launch, shared
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.cuda.twins import block
from numcol.internals.numba_cuda import emit_call
from numcol.jit import memory, scalars
from numcol.jit.arithmetic import OutputStage, working
from numcol.jit.graph.emit import emit
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.interpret import Space, interpret
from numcol.jit.graph.nodes import BOOL, INT32, UINT32, Extern, Graph, Instruction, Loop, Node, Operand
from numcol.jit.primitives import Value, assembly, call, declare
from numcol.jit.tables import Table

_MULTIPLY_HIGH = Instruction("mul.hi.u32", lambda a, b: int(a) * int(b) >> 32)
_SHARED = Space(block.load_shared, block.store_shared)
# The graph's last argument is Numba's context in the compiler, and `cuda` in the simulator.
_BARRIER = Extern(
    lambda builder, *_: call(builder, "llvm.nvvm.barrier0", ir.VoidType()),
    lambda arguments, _: arguments[-1].syncthreads(),
)
_PREFETCH = Extern(
    lambda builder, _, address: assembly(builder, "prefetch.global.L2 [$0];", "l", [], address),
    lambda _, address: memory.check_readable(address, 1),
)
Body = Callable[[Node, list[Node]], Sequence[Node]]


def divide(number: Node, by: Any) -> tuple[Node, Node]:
    """`tables.divide`, by a `Divisor` of nodes."""
    unsigned = number.view(UINT32)
    quotient = (unsigned.ptx(_MULTIPLY_HIGH, by.multiplier.view(UINT32)) + unsigned).view(INT32)
    quotient = (quotient.view(UINT32) >> by.shift.view(UINT32)).view(INT32)
    return quotient, number - quotient * by.value


@functools.cache
def _activation(stage: OutputStage) -> Extern:
    activate = scalars.activator(stage)

    def emit_activation(builder: Any, arguments: Sequence[Any], total: Value, *operands: Value) -> Value:
        context, own = arguments[-1], numba.from_dtype(stage.accumulator)
        kinds = types.BaseTuple.from_types([numba.from_dtype(working(d)) for d in stage.operands])
        given = total, context.make_tuple(builder, kinds, operands)
        return emit_call(context, builder, activate, numba.from_dtype(stage.returned)(own, kinds), given)

    return Extern(emit_activation, lambda _, total, *operands: stage.returned.type(activate(total, operands)))


class BlockGraph(Graph):
    """A load stays in its loop, and after the last barrier before it."""

    def __init__(self, first_record: int) -> None:
        super().__init__()
        self.block, self.thread = self.argument(1, INT32), self.argument(2, INT32)
        self._next_word = first_record
        self._statements: list[Node] = []
        self._after = self.integer(0)

    def integer(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else self.constant(value, INT32)

    def record(self, kind: Any, long: Sequence[str] = ()) -> Any:
        """The table's next record, or its next word. Only the fields named `long` have 64 bits."""
        if hasattr(kind, "_fields"):
            fields = get_type_hints(kind).items()
            return kind(*(self.record(np.int64 if name in long else field) for name, field in fields))
        self._next_word += 1
        return self.word(self._next_word - 1, INT32 if kind is int else np.dtype(kind))

    def read(self, address: Node, dtype: np.dtype, count: int = 1, shared: bool = False) -> list[Node]:
        """Neighbouring numbers, in one access."""
        return self.parts(self.node("load", dtype, address, self._after, detail=(shared, count, 0)), count)

    def parts(self, whole: Node, count: int) -> list[Node]:
        """Of a node that stands for a vector."""
        if count == 1:
            return [whole]
        return [self.node("part", whole.dtype, whole, detail=at) for at in range(count)]

    def write(self, address: Node, *values: Node, wanted: Node | None = None, shared: bool = False) -> None:
        store = self.store(address, *values, wanted=wanted, shared=shared)
        self._add(Node(self, "store", BOOL, store.args, shared))

    def prefetch(self, address: Node) -> None:
        self._add(Node(self, "extern", BOOL, (address,), _PREFETCH))

    def barrier(self) -> None:
        self._after = self._add(Node(self, "extern", BOOL, (self._after,), _BARRIER))

    def _add(self, statement: Node) -> Node:
        statement.loops |= self._after.loops
        self._statements.append(statement)
        return statement

    def repeat(
        self, stop: Operand, state: Sequence[Node], body: Body, start: Operand = 0, step: Operand = 1
    ) -> list[Node]:
        """`state = body(index, state)` over a range, which may be empty. A step of 0 takes only its start."""
        start, stop, outside, around = self.integer(start), self.integer(stop), self._statements, self._after
        loop = Loop(self, start < stop)
        index, *variables = map(loop.carry, [start, *state])
        index.loops |= around.loops
        self._statements, self._after = [], index
        following = {index: index + step, **dict(zip(variables, body(index, variables[:]), strict=True))}
        again = index + step < stop if step != 0 else self.constant(False, BOOL)
        results = loop.close(following, again, self._statements)
        for result in results.values():
            result.loops |= around.loops
        self._statements, self._after = outside, results[index]
        outside.append(results[index])
        return [results[variable] for variable in variables]

    def when(self, condition: Node, body: Callable[[], Any], state: Sequence[Node] = ()) -> list[Node]:
        """What `body` returns, or else `state`."""
        return self.repeat(condition.astype(INT32), state, lambda *_: body() or (), step=0)

    def activated(self, stage: OutputStage, total: Node, operands: Sequence[Node]) -> Node:
        """A sum after its bias and epilogue."""
        if not (operands or stage.epilogue):
            return total
        return self.node("extern", stage.returned, total, *operands, detail=_activation(stage))

    def kernel(self, threads: int, blocks: int) -> Any:
        """Of all its statements."""
        expression = Expression(self._statements)

        def run(*arguments: Any) -> None:
            interpret(expression, arguments, _SHARED)

        @lower_builtin(run, types.VarArg(types.Any))
        def lower(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
            emit(builder, expression, [*arguments[:-1], context], 1, shared.pointer)
            return context.get_dummy_value()

        declare(run, lambda *kinds: (types.none, *kinds))

        def kernel(table: Table) -> None:
            if dependent_launch.await_earlier_kernels():
                run(table, cuda.blockIdx.x, cuda.threadIdx.x, cuda)

        return jit(kernel, threads, blocks)
