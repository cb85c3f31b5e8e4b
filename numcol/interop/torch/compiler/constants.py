"""What is made of the weights alone: folded, then packed. It is remade in place, so replays stay bound."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.node import map_aggregate, map_arg

from numcol.interop.torch.compiler import arena
from numcol.interop.torch.compiler.nodes import Node, key_of
from numcol.interop.torch.compiler.watching import Watch
from numcol.ops.program import PACKED, Packing

Tensor = Any


class Recipe:
    """For one tensor: a call on other recipes, or without a `target`, one of the graph's inputs."""

    def __init__(self, target: Callable[..., Any] | None, arguments: Any, places: frozenset[int]) -> None:
        self.target, self.arguments, self.places = target, arguments, places

    def make(self, inputs: Sequence[Any], made: dict["Recipe", Any]) -> Any:
        if self.target is None:
            return inputs[self.arguments]
        if self not in made:
            # Some of PyTorch's operators take an input as if to write it, which would count as a change.
            copies = hasattr(self.target, "is_view") and not self.target.is_view

            def argument(each: Any) -> Any:
                if type(each) is not Recipe:
                    return each
                return each.make(inputs, made).clone() if copies else each.make(inputs, made)

            arguments, options = map_aggregate(self.arguments, argument)
            made[self] = self.target(*arguments, **options)
        return made[self]


class Cookbook:
    """Gives equal nodes one recipe, so that the graphs for all sizes of input share their constants."""

    def __init__(self) -> None:
        self._recipes: dict[Any, Recipe] = {}

    def recipe(self, node: Node) -> Recipe:
        if "recipe" not in node.meta:
            if node.op == "placeholder":
                key = node.meta["place"]
                new = Recipe(None, key, frozenset([key]))
            else:
                arguments = map_arg((node.args, node.kwargs), self.recipe)
                key = key_of(node.target, arguments)
                places = (self.recipe(each).places for each in node.all_input_nodes)
                new = Recipe(node.target, arguments, frozenset().union(*places))
            node.meta["recipe"] = self._recipes.setdefault(key, new)
        recipe: Recipe = node.meta["recipe"]
        return recipe


class Constants:
    """For one set of weights."""

    def __init__(self) -> None:
        self._tensors: dict[Recipe, Tensor] = {}
        self._packed: dict[tuple[Recipe, Any], tuple[Tensor, Packing, list[int]]] = {}
        self.watch = Watch()
        self._stale: set[int] = set()  # until all that reads them is remade, should that be interrupted

    def tensor(self, recipe: Recipe, inputs: Sequence[Any]) -> Tensor:
        if recipe not in self._tensors:
            self.watch.add(recipe.places, inputs)
            with arena.lasting():
                self._tensors[recipe] = recipe.make(inputs, {})
        return self._tensors[recipe]

    def packed(self, weight: Recipe, packing: Packing, addresses: list[int], stream: int) -> int:
        """The address of a weight in the form that a program reads."""
        if (weight, packing.key) not in self._packed:
            block = arena.allocate(packing.size, self._tensors[weight].device)
            addresses = [*addresses[:PACKED], block.data_ptr(), *addresses[PACKED + 1 :]]
            packing.run(addresses, stream)
            self._packed[weight, packing.key] = block, packing, addresses
        return self._packed[weight, packing.key][2][PACKED]

    def are_stale(self, inputs: Sequence[Any]) -> bool:
        self._stale.update(self.watch.changes(inputs))
        return bool(self._stale)

    def remake(self, inputs: Sequence[Any], stream: int) -> None:
        self.watch.add(self._stale, inputs)
        with arena.lasting():
            for recipe, tensor in self._tensors.items():
                if recipe.places & self._stale:
                    tensor.copy_(recipe.make(inputs, {}))
        for (weight, _), (_, packing, addresses) in self._packed.items():
            if weight.places & self._stale:
                packing.run(addresses, stream)
        self._stale.clear()
