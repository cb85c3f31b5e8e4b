"""The lowered forms of one of Dynamo's graphs: one for each signature of its inputs that is worth it."""

import collections
import logging
import threading
from collections.abc import Collection, Sequence
from typing import Any

from numcol.interop.torch.compiler import binding, concatenation, folding, fusion, lowering, nodes
from numcol.interop.torch.compiler.constants import Cookbook
from numcol.interop.torch.compiler.replay import may_be_view
from numcol.interop.torch.compiler.tracing import Traced, Untraceable, trace

_log = logging.getLogger("numcol")
# Preparing a size takes as long as hundreds of calls. Past the first few, it waits until the size recurs.
_AT_ONCE, _RECURRENCES = 8, 32
MOST_SIZES, _MOST_COUNTED = 64, 4096


def _mark_constants(graph: Any, cookbook: Cookbook) -> None:
    """Says which inputs and constants a replay needs, and which of those are stored. A weight that PyTorch's
    operators read as it is, or through a view, stays an input."""
    for node in reversed(graph.nodes):
        if node.op == "placeholder" or nodes.is_constant(node):
            node.meta["needed"] = any(
                nodes.is_needed(user) and "stored" not in user.meta for user in node.users
            )
            if node.meta["needed"] and node.op != "placeholder" and not may_be_view(node):
                node.meta["stored"] = cookbook.recipe(node)


class Graphs:
    def __init__(self, module: Any, weights: Collection[int]) -> None:
        self._module, self._weights = module, weights
        self._known: dict[Any, Traced | None] = {}
        self._cookbook, self._lock = Cookbook(), threading.Lock()
        self._sightings: collections.Counter[Any] = collections.Counter()

    def find(self, signature: Any, arguments: Sequence[Any], settings: lowering.Settings) -> Traced | None:
        """None for a call that must run as it is."""
        with self._lock:
            if signature not in self._known:
                if len(self._sightings) >= _MOST_COUNTED:
                    self._sightings.clear()
                self._sightings[signature] += 1
                if len(self._known) >= _AT_ONCE and self._sightings[signature] < _RECURRENCES:
                    return None
                if len(self._known) >= MOST_SIZES:
                    del self._known[next(iter(self._known))]
                del self._sightings[signature]
                self._known[signature] = self._lowered(arguments, settings)
            return self._known[signature]

    def _lowered(self, arguments: Sequence[Any], settings: lowering.Settings) -> Traced | None:
        try:
            traced = trace(self._module, arguments, self._weights)
        except Untraceable as reason:
            _log.info("torch.compile: a graph is not fused, since %s", reason)
            return None
        lowering.lower(traced.graph, settings)
        for rewrite in folding.fold, fusion.fuse, concatenation.join_in_place:
            rewrite(traced.graph, settings.device)
        _mark_constants(traced.graph, self._cookbook)
        binding.mark_leaving(traced)
        _log.debug("torch.compile: lowered a graph to\n%s", traced.graph)
        return traced
