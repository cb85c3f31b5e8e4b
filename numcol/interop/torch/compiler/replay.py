"""Runs a lowered graph once, and meanwhile writes down the least that another call must do.

A tensor is *fixed* if it is the same in every call: a constant, a kernel's result in the arena, or a view of
those. A view of one is taken once, and a kernel on such tensors is a bare launch.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from numcol.internals.torch_storage import address_of, storage_address
from numcol.interop.torch.compiler import binding, layouts, nodes
from numcol.interop.torch.compiler.arena import Allotment, Arena, lasting
from numcol.interop.torch.compiler.concatenation import joined
from numcol.interop.torch.compiler.constants import Constants
from numcol.interop.torch.compiler.nodes import Node, kernel_of, value_of
from numcol.interop.torch.compiler.tracing import Traced
from numcol.ops.program import PACKED, RESULT, WORKSPACE, input_slot
from numcol.runtime.selector import Backend

Tensor = Any
Step = Callable[[int], None]  # on a stream


class LayoutChanged(Exception):
    """One of PyTorch's operators has laid out its result otherwise than when the kernels were planned."""


def may_be_view(node: Node) -> bool:
    return nodes.is_view(node) or node.target is layouts.restrided


def _storages(value: Any) -> set[int]:
    return {storage_address(each) for each in _tensors(value)}


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if torch.is_tensor(each)]


class Replay:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.values: dict[Node, Any] = {}  # between calls, only the fixed ones that a step reads
        self.inputs: dict[Node, int] = {}  # those that are read, with their places
        self.results: list[
            tuple[Node, Any, bool]
        ] = []  # each with its strides, and whether it must be copied
        self.moved_bytes = 0
        self.keeps: list[Any] = []

    def run(self, arguments: Sequence[Any], stream: int) -> list[Tensor]:
        values, fixed = self.values, self.values.copy()
        try:
            for node, place in self.inputs.items():
                values[node] = arguments[place]
            for step in self.steps:
                step(stream)
            return self.collect(values)
        finally:
            values.clear()
            values.update(fixed)

    def collect(self, values: dict[Node, Any]) -> list[Tensor]:
        return [
            (layouts.copied if is_shared else layouts.restrided)(values[node], strides)
            for node, strides, is_shared in self.results
        ]


def _calling(node: Node, values: dict[Node, Any]) -> Step:
    target, arguments, options, read = node.target, node.args, node.kwargs, values.__getitem__

    def call(stream: int) -> None:
        values[node] = target(*map_arg(arguments, read), **(options and map_arg(options, read)))

    return call


def _launching(
    run: Any, addresses: list[int], moving: list[Any], fresh: Any, node: Node, values: dict[Node, Any]
) -> Step:
    """For a kernel with inputs that are not fixed, or a result that `fresh` allocates."""

    def launch(stream: int) -> None:
        now = addresses.copy()
        for slot, source, strides, alignment in moving:
            now[slot] = address_of(tensor := values[source])
            if now[slot] % alignment or tensor.stride() != strides:
                raise LayoutChanged
        if fresh:
            values[node] = result = fresh()
            now[RESULT] = result.data_ptr()
        run(now, stream)

    return launch


def _dropping(dead: list[Node], values: dict[Node, Any]) -> Step:
    def drop(stream: int) -> None:
        for node in dead:
            del values[node]

    return drop


class Recorder:
    def __init__(
        self, traced: Traced, constants: Constants, backend: Backend, arena: Arena, stream: int
    ) -> None:
        self.traced, self.constants, self.backend, self.stream = traced, constants, backend, stream
        self.replay, self.memory = Replay(), Allotment(arena)
        self.values, self.fixed = self.replay.values, set[Node]()
        self.read: dict[Node, Any] = {}  # the fixed values that steps look up
        self.holders: collections.Counter[int] = collections.Counter()  # of each block, among the live values
        self.nodes, self.outputs = [*traced.graph.nodes][:-1], traced.results

    def record(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Returns the results of this first call."""
        unread = {node: len(node.users) for node in self.nodes}
        for node in self.nodes:
            if nodes.is_needed(node):
                self._add(node, arguments)
            for source in (sources := node.all_input_nodes):
                unread[source] -= 1
            self._release([each for each in (*sources, node) if not unread[each] and each in self.values])
        taken = set().union(*map(_storages, arguments))
        for node, value in zip(self.outputs, self.traced.layouts, strict=True):
            tensor = self.values[node]
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            is_shared = node in self.fixed or is_part or storage_address(tensor) in taken
            self.replay.results.append((node, value.strides or tensor.stride(), is_shared))
            taken.add(storage_address(tensor))
        results = self.replay.collect(self.values)
        self._will_read(self.outputs)
        self.values.clear()
        self.values.update(self.read)
        self.replay.keeps.append(self.memory.used)
        return results

    def _will_read(self, sources: Sequence[Node]) -> None:
        self.read |= {each: self.values[each] for each in sources if each in self.fixed}

    def _add(self, node: Node, arguments: Sequence[Any]) -> None:
        if node.op == "placeholder":
            self.values[node] = arguments[self.replay.inputs.setdefault(node, node.meta["place"])]
        elif "stored" in node.meta:
            self._fix(node, self.constants.tensor(node.meta["stored"], arguments))
        elif kernel_of(node):
            self._add_kernel(node)
        elif node.target is not joined:
            self._add_call(node)
        elif "share" in node.meta:
            self._place_result(node, [])

    def _fix(self, node: Node, value: Any) -> None:
        self.values[node] = value
        self.fixed.add(node)
        self.holders.update(self._blocks_of(node))

    def _release(self, dead: list[Node]) -> None:
        for node in dead:
            for address in self._blocks_of(node):
                self.holders[address] -= 1
                if not self.holders[address]:
                    self.memory.give_back(address)
            del self.values[node]
        if moving := [node for node in dead if node not in self.fixed]:
            self.replay.steps.append(_dropping(moving, self.values))

    def _blocks_of(self, node: Node) -> set[int]:
        return _storages(self.values[node]) & self.memory.used.keys()

    def _add_call(self, node: Node) -> None:
        sources = node.all_input_nodes
        (step := _calling(node, self.values))(self.stream)
        value = self.values[node]
        is_alias = may_be_view(node) and _storages(value) <= _storages(self.values[sources[0]])
        if is_alias and self.fixed.issuperset(sources):
            self._fix(node, value)
            return
        self.holders.update(self._blocks_of(node))
        self._will_read(sources)
        self.replay.steps.append(step)
        if not is_alias and node.target is not operator.getitem:
            self._count([value, *map(self.values.get, sources)])

    def _count(self, values: Sequence[Any]) -> None:
        self.replay.moved_bytes += sum(each.nbytes for value in values for each in _tensors(value))

    def _in_arena(self, node: Node, strides: Sequence[int]) -> None:
        value = value_of(node)
        with lasting():
            block = self.memory.take(value.size * value.dtype.itemsize)
            self._fix(node, block.view(value.dtype).as_strided(value.shape, strides))

    def _place_result(self, node: Node, inputs: list[Any]) -> Callable[[], Tensor] | None:
        """Returns the function that allocates it, if each call must."""
        value, share = value_of(node), node.meta.get("share")
        if share:
            if share.whole not in self.values:
                self._in_arena(share.whole, layouts.innermost(value_of(share.whole).shape, 1))
            self._fix(node, self.values[share.whole].as_strided(value.shape, share.strides, share.offset))
            return None
        strides = binding.result_strides(node, inputs)
        if "leaves" not in node.meta:
            self._in_arena(node, strides)
            return None
        fresh = functools.partial(
            torch.empty_strided, value.shape, strides, dtype=value.dtype, device=value.device
        )
        self.values[node] = fresh()
        return fresh

    def _add_kernel(self, node: Node) -> None:
        inputs = [*map(self.values.get, node.args)]
        fresh = self._place_result(node, inputs)
        program, addresses, keeps = binding.bind(kernel_of(node), inputs, self.values[node], self.backend)
        if program.workspace_bytes:
            addresses[WORKSPACE] = self.memory.take(program.workspace_bytes).data_ptr()
            self.memory.give_back(addresses[WORKSPACE])
        if program.packing:
            weight = node.args[1].meta["stored"]
            addresses[PACKED] = self.constants.packed(weight, program.packing, addresses, self.stream)
        program.run(addresses, self.stream)
        moving = [
            (
                input_slot(index),
                source,
                self.values[source].stride(),
                binding.alignment_of(self.values[source]),
            )
            for index, source in enumerate(filter(None, node.args))
            if source not in self.fixed
        ]
        step: Step = functools.partial(program.run, addresses)
        if moving or fresh:
            step = _launching(program.run, addresses, moving, fresh, node, self.values)
        self.replay.steps.append(step)
        self.replay.keeps.append(keeps)
        self._count([*inputs, self.values[node]])
