"""Loops in LLVM code, for the microkernels. LLVM neither unrolls nor vectorises them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from numcol.jit.primitives import I64, Value, assembly, hint_loop

Loops = list[list[Value]]  # innermost first, each an extent and its steps
Comparison = tuple[Value, str, int]  # signed


def _keep_as_written(builder: Any, branch: Any) -> None:
    hint_loop(builder, branch, "llvm.loop.disable_nonforced")


@contextlib.contextmanager
def repeat(
    builder: Any, times: Value, starts: Sequence[Value], steps: Sequence[Value]
) -> Iterator[list[Value]]:
    """Runs the block `times` times, at least once, and yields `starts` as they advance by `steps`."""
    entry, (body, done) = builder.block, map(builder.append_basic_block, ("repeat", "done"))
    builder.branch(body)
    builder.position_at_end(body)
    left, *values = phis = [builder.phi(I64) for _ in range(len(starts) + 1)]
    yield values
    following = [builder.add(phi, step) for phi, step in zip(phis, [I64(-1), *steps], strict=True)]
    for phi, first, after in zip(phis, [times, *starts], following, strict=True):
        phi.add_incoming(first, entry)
        phi.add_incoming(after, builder.block)
    _keep_as_written(builder, builder.cbranch(builder.icmp_signed(">", left, I64(1)), body, done))
    builder.position_at_end(done)


def fold(
    builder: Any, start: Value, stop: Value, step: int, values: Sequence[Value], body: Callable[..., Any]
) -> list[Value]:
    """`values = body(at, *values)` for `at` in `range(start, stop, step)`. `at` must hit `stop` exactly."""
    entry, loop, done = builder.block, builder.append_basic_block("fold"), builder.append_basic_block("done")
    builder.cbranch(builder.icmp_signed("!=", start, stop), loop, done)
    builder.position_at_end(loop)
    phis = [builder.phi(value.type) for value in (start, *values)]
    following = [builder.add(phis[0], I64(step)), *body(*phis)]
    last = builder.block
    _keep_as_written(builder, builder.cbranch(builder.icmp_signed("!=", following[0], stop), loop, done))
    builder.position_at_end(done)
    results = [builder.phi(phi.type) for phi in phis]
    for phi, result, first, after in zip(phis, results, [start, *values], following, strict=True):
        for merged in phi, result:
            merged.add_incoming(first, entry)
            merged.add_incoming(after, last)
    return results[1:]


@contextlib.contextmanager
def in_blocks(builder: Any, length: Value, size: int) -> Iterator[Value]:
    """Yields where each block starts. The last overlaps the one before, so as to end at `length`."""
    last = builder.sub(length, I64(size))
    times = builder.udiv(builder.add(length, I64(size - 1)), I64(size))
    with repeat(builder, times, [I64(0)], [I64(size)]) as (at,):
        yield builder.select(builder.icmp_signed("<", at, last), at, last)


def following(builder: Any, address: Value, step: Value) -> Value:
    """Their sum, hidden from LLVM, which would keep a register for each address that derives from it."""
    return assembly(builder, "", "=r,0", I64, builder.add(address, step), pure=True)


def advanced(builder: Any, addresses: Sequence[Value], steps: Sequence[Value], times: Value) -> list[Value]:
    return [builder.add(at, builder.mul(times, step)) for at, step in zip(addresses, steps, strict=False)]


@contextlib.contextmanager
def nest(builder: Any, loops: Loops, addresses: Sequence[Value], *blocks: int) -> Iterator[list[Value]]:
    """Runs the body inside `loops`, and yields the addresses.

    For a transpose, the first loops go `in_blocks` of these sizes, with the last of them innermost.
    """
    with contextlib.ExitStack() as stack:
        current = list(addresses)
        for times, *steps in reversed(loops[len(blocks) :]):
            current = stack.enter_context(repeat(builder, times, current, steps[: len(current)]))
        for size, (length, *steps) in zip(blocks, loops, strict=False):
            current = advanced(builder, current, steps, stack.enter_context(in_blocks(builder, length, size)))
        yield current


def loops_in(words: list[Value], operands: int) -> Loops:
    return [words[start : start + 1 + operands] for start in range(0, len(words), 1 + operands)]


def all_hold(builder: Any, comparisons: Sequence[Comparison]) -> Value:
    tests = [builder.icmp_signed(how, value, I64(number)) for value, how, number in comparisons]
    return functools.reduce(builder.and_, tests or [ir.IntType(1)(1)])


def changed_if(
    builder: Any, condition: Value, sums: list[Value], change: Callable[[], list[Value]]
) -> list[Value]:
    """The values of `change()` if `condition` holds at run time, and else `sums`."""
    entry = builder.block
    with builder.if_then(condition):
        changed, last = change(), builder.block
    merged = [builder.phi(total.type) for total in sums]
    for phi, before, after in zip(merged, sums, changed, strict=True):
        phi.add_incoming(before, entry)
        phi.add_incoming(after, last)
    return merged


@contextlib.contextmanager
def first_match(builder: Any) -> Iterator[Any]:
    """An if/elif chain. It yields `case(*comparisons)`, a context manager; `case()` is the else."""
    end = builder.append_basic_block("matched")

    @contextlib.contextmanager
    def case(*comparisons: Comparison) -> Iterator[None]:
        then, otherwise = builder.append_basic_block("case"), builder.append_basic_block("otherwise")
        builder.cbranch(all_hold(builder, comparisons), then, otherwise)
        builder.position_at_end(then)
        yield
        builder.branch(end)
        builder.position_at_end(otherwise)

    yield case
    builder.branch(end)
    builder.position_at_end(end)
