"""The options of a call, and how they are shared out among a function's several results."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple


class Options(NamedTuple):
    """`reduce`, `fill_value`, `finish` and `dtype` may have an entry for each of several results."""

    pad_value: Any
    pass_at: bool
    like: Any
    reduce: Any
    weights: Any
    fill_value: Any
    finish: Any
    batch_size: int | None
    dtype: Any
    backend: Any


class Structure(NamedTuple):
    """Of what a function returns: one batch, or a dict or a tuple of them."""

    kind: type | None
    keys: tuple[Hashable, ...]

    def __str__(self) -> str:
        if self.kind is dict:
            return f"a dict with the keys {list(self.keys)}"
        return f"a tuple of {len(self.keys)}" if self.kind else "one array"

    def names(self, name: str) -> list[str]:
        return [f"{name}[{key!r}]" if self.kind else name for key in self.keys]

    def split(self, value: Any) -> list[Any]:
        return [value[key] for key in self.keys] if self.kind else [value]

    def join(self, values: Sequence[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return getattr(self.kind, "_make", tuple)(values) if self.kind else values[0]

    def matches(self, other: "Structure") -> bool:
        return (self.kind, set(self.keys)) == (other.kind, set(other.keys))

    def spread(self, name: str, option: Any, default: Any = None, is_shared: bool = True) -> list[Any]:
        """An option's entry for each result. A dict may leave some out; a single entry `is_shared` by all."""
        given = structure_of(option)
        if given.kind is None and (is_shared or option is None or self.kind is None):
            return [option] * len(self.keys)
        if given.kind is self.kind is dict and set(given.keys) <= set(self.keys):
            return [option.get(key, default) for key in self.keys]
        if given.kind and self.kind and dict not in (given.kind, self.kind) and given.keys == self.keys:
            return list(option)
        raise ValueError(f"{name} must have the structure of func's result, {self}; got {given}")


_SINGLE = Structure(None, (None,))


def structure_of(value: Any) -> Structure:
    if isinstance(value, Mapping):
        return Structure(dict, tuple(value))
    if isinstance(value, tuple):
        return Structure(type(value) if hasattr(value, "_make") else tuple, tuple(range(len(value))))
    return _SINGLE


def each_entry(name: str, option: Any, check: Callable[[str, Any], Any]) -> Any:
    """The option, with what `check` makes of each entry."""
    structure = structure_of(option)
    return structure.join(list(map(check, structure.names(name), structure.split(option))))
