"""Statistics that only select a tap, by minima and maxima: with the GPU's own instructions for those.

Some keep a NaN, which then reaches the result from any tap, so floats need no keys. Some take two 16-bit
numbers in a word, so one network serves two windows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime.launch import Limits
from numcol.cuda.windows import packed
from numcol.cuda.windows.kernel_graph import KernelGraph, Place
from numcol.jit.graph import folds
from numcol.jit.graph.nodes import UINT32, Instruction, Node
from numcol.ops.windows.plan import WindowsPlan
from numcol.ops.windows.statistic import VALUE, Statistic

# For each dtype: that of a word's parts, its name in PTX, and the first compute capability that has it.
_FORMS = {
    "float32": ("float32", "NaN.f32", (8, 0)),
    "float16": ("float16", "NaN.f16x2", (8, 0)),
    "bfloat16": ("bfloat16", "NaN.bf16x2", (8, 0)),
    **dict.fromkeys(("uint8", "uint16"), ("uint16", "u16x2", (9, 0))),
    **dict.fromkeys(("int8", "int16"), ("int16", "s16x2", (9, 0))),
}


def has_instructions(dtype: np.dtype, limits: Limits) -> bool:
    return dtype.name in _FORMS and limits.capability >= _FORMS[dtype.name][2]


@functools.cache
def instruction(name: str, dtype: np.dtype) -> Instruction:
    """ "min" or "max", of words."""
    part, suffix, _ = _FORMS[dtype.name]

    def twin(*words: Any) -> Any:
        parts = np.array(words).view(dtypes.named(part)).reshape(2, -1)
        return (np.minimum if name == "min" else np.maximum)(*parts).view(words[0].dtype)[0]

    return Instruction(f"{name}.{suffix}", twin)


def _only_selects(plan: WindowsPlan, limits: Limits) -> bool:
    function = plan.function
    if not isinstance(function, Statistic) or not has_instructions(function.source, limits):
        return False
    rank = (function.taps - 1) * function.q if function.nth is None else function.nth
    selects = function.name in ("min", "max") or (function.is_rank and rank == int(rank))
    plain = function.output == VALUE and function.source == function.result
    enough = not function.counted and max(function.min_count, 1) <= function.taps
    return selects and plain and enough and not function.is_blank and function.taps <= folds.MOST_UNROLLED


def takes_pairs(plan: WindowsPlan, limits: Limits) -> bool:
    return _only_selects(plan, limits) and plan.result.dtype.itemsize < 4


class _InWords(NamedTuple):
    """One window, or two in the halves of a word. A byte fills its half by standing there twice."""

    graph: KernelGraph
    windows: Sequence[Any]
    least_itemsize: int = 4

    def tap(self, source: int, index: Place) -> Node:
        taps = [window.tap(source, index) for window in self.windows]
        if len(taps) == 1:
            return taps[0].view(UINT32)
        return packed.word_of([packed.bytes_of(tap)[at] for tap in taps for at in (0, -1)])


def built(graph: KernelGraph, windows: Sequence[Any]) -> list[tuple[Node, Node | None]]:
    """As `WindowFunction.build`."""
    function, dtype = graph.plan.function, graph.plan.result.dtype
    parts = 1 + (dtype.itemsize < 4)
    count, odd = divmod(len(windows), parts)
    if odd or not _only_selects(graph.plan, graph.limits):
        return list(function.build(windows))

    @functools.cache
    def rewritten(node: Node) -> Node:
        if node.op not in ("min", "max"):
            return node
        first, second = map(rewritten, node.args)
        return first.ptx(instruction(node.op, dtype), second)

    joined = [_InWords(graph, windows[at::count]) for at in range(count)]
    words = [rewritten(bits) for bits, _ in function._replace(source=UINT32, result=UINT32).build(joined)]
    places = [2 * part // dtype.itemsize for part in range(parts)]
    return [(packed.extracted([word], at, dtype), None) for at in places for word in words]
