"""A replay as a CUDA graph, for calls whose launches take longer than their kernels."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from numcol.interop.torch.compiler import layouts, nodes
from numcol.interop.torch.compiler.arena import lasting
from numcol.interop.torch.compiler.nodes import name_of, value_of
from numcol.interop.torch.compiler.replay import Replay

Tensor = Any
# A graph copies its inputs and results. It pays where a step moves less than this, in about 40 µs.
_MOST_BYTES_A_STEP = 64 << 20
_FEWEST_STEPS = 5  # the graph's own launch and its copies cost the host as much
# These never wait for the GPU, which a capture forbids. Nor do those that take any strides.
_NEVER_WAIT = re.compile(
    r"_scaled_dot_product_\w+|baddbmm|cumsum|embedding|grid_sampler_.d|native_group_norm"
)


def can_capture(graph: Any, device: Any) -> bool:
    for node in filter(nodes.is_needed, graph.nodes):
        is_safe = (
            nodes.is_view(node) or layouts.takes_any_strides(node) or _NEVER_WAIT.fullmatch(name_of(node))
        )
        if hasattr(node.target, "tags") and not (is_safe or "stored" in node.meta):
            return False
        if value_of(node) and value_of(node).device != device:
            return False
    return bool(device.type == "cuda")


def pays(replay: Replay, arguments: Sequence[Any], weights: Collection[int]) -> bool:
    inputs = [arguments[place] for place in replay.inputs.values() if place not in weights]
    are_plain = all(each.numel() and layouts.is_dense(each.shape, each.stride()) for each in inputs)
    steps = len(replay.steps)
    return are_plain and steps >= _FEWEST_STEPS and replay.moved_bytes < steps * _MOST_BYTES_A_STEP


class Captured:
    """It reads the weights where they are, and copies of the other inputs."""

    def __init__(
        self, replay: Replay, arguments: Sequence[Any], weights: Collection[int], device: Any
    ) -> None:
        self._replay, self._graph, given = replay, torch.cuda.CUDAGraph(), list(arguments)
        self._inputs = {}
        with lasting():
            for place in {*replay.inputs.values()}.difference(weights):
                self._inputs[place] = given[place] = layouts.copied(given[place], given[place].stride())
            # `torch.cuda.graph` would also collect garbage and empty the allocator's cache.
            with torch.cuda.stream(side := torch.cuda.Stream(device)):
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._results = replay.run(given, side.cuda_stream)
                finally:
                    self._graph.capture_end()

    def run(self, arguments: Sequence[Any], stream: int) -> list[Tensor]:
        for place, tensor in self._inputs.items():
            tensor.copy_(arguments[place])
        self._graph.replay()
        return [result.clone() for result in self._results]
