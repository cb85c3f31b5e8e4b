"""An operation's spec as an operator's arguments, which are flat and of a few plain types."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_type_hints

from numcol.core.arguments import Number, as_number, is_plain, value_of, whole_shape
from numcol.core.pad_modes import PadModes
from numcol.core.window import Pads, Shape, Steps, integer, integers
from numcol.ops.windows.base import PackedFootprint


def _same(*arguments: Any) -> Any:
    return arguments[-1]


def _steps(name: str, values: Any) -> Any:
    return values if is_plain(values := tuple(values)) else integers(name, values, 0, len(values))


def _pairs(name: str, values: Any) -> Pads:
    values = _steps(name, values)
    return tuple(zip(values[::2], values[1::2], strict=True))


def _footprint(name: str, text: str) -> PackedFootprint:
    shape, _, bits = text.partition(":")
    return tuple(map(int, shape.split("x"))), bits or None


def _footprint_text(footprint: Any) -> str:
    return f"{'x'.join(map(str, footprint[0]))}:{footprint[1] or ''}"


class _Type(NamedTuple):
    name: str  # in PyTorch's schema
    read: Callable[[str, Any], Any] = _same  # from the operator's argument of that name
    write: Callable[[Any], Any] = _same

    def or_none(self) -> "_Type":
        return _Type(
            self.name + "?",
            lambda name, value: None if value is None else self.read(name, value),
            lambda value: None if value is None else self.write(value),
        )


# By the annotation of a spec's field. Steps and pads must have been spelt out for each axis.
_TYPES: dict[Any, _Type] = {
    bool: _Type("bool"),
    int: _Type("int", lambda name, value: value if type(value) is int else integer(name, value)),
    float: _Type("float"),
    str: _Type("str"),
    str | None: _Type("str?"),
    Number: _Type("Scalar", as_number, value_of),
    Number | None: _Type("Scalar", as_number, value_of).or_none(),
    PackedFootprint: _Type("str", _footprint, _footprint_text).or_none(),
    PadModes: _Type(
        "str",
        lambda name, text: tuple(text.split()) if " " in text else text,
        lambda modes: modes if isinstance(modes, str) else " ".join(modes),
    ),
    Shape: _Type("SymInt[]", lambda name, value: whole_shape(name, tuple(value))),
    Steps: _Type("int[]", _steps),
    Pads: _Type("int[]", _pairs, lambda pads: tuple(itertools.chain(*pads))),
}


class Schema:
    """Of a NamedTuple, whose fields may be others. The outermost leaves out those that have a default."""

    def __init__(self, record: Any, outermost: bool = True) -> None:
        self._record, left_out = record, record._field_defaults if outermost else {}
        self._defaults = tuple(left_out.values())
        self._fields: list[tuple[str, Any]] = [
            (name, Schema(hint, False) if hasattr(hint, "_fields") else _TYPES[hint])
            for name, hint in get_type_hints(record).items()
            if name not in left_out
        ]

    def __str__(self) -> str:
        return ", ".join(
            str(each) if type(each) is Schema else f"{each.name} {name}" for name, each in self._fields
        )

    def flatten(self, spec: Any) -> list[Any]:
        if spec[len(self._fields) :] != self._defaults:
            raise NotImplementedError(
                f"an operator has no arguments for the options with a default in {spec}"
            )
        flat: list[Any] = []
        for (_, each), value in zip(self._fields, spec, strict=False):
            flat += each.flatten(value) if type(each) is Schema else [each.write(value)]
        return flat

    def rebuild(self, flat: Iterator[Any]) -> Any:
        return self._record(
            *[
                each.rebuild(flat) if type(each) is Schema else each.read(name, next(flat))
                for name, each in self._fields
            ]
        )


class Constants:
    """What follows an operator's tensors: its spec, the backend, and then the spec's `keywords`.

    PyTorch leaves out the last arguments where they have their defaults.
    """

    def __init__(self, record: Any, keywords: Sequence[str]) -> None:
        self._record, self._schema, hints = record, Schema(record), get_type_hints(record)
        self._keywords = {name: _TYPES[hints[name]] for name in keywords}
        self._defaults = {name: record._field_defaults[name] for name in keywords}

    def __str__(self) -> str:
        keywords = (f"{each.name} {name}={self._defaults[name]}" for name, each in self._keywords.items())
        return ", ".join(filter(None, [str(self._schema), "str? backend", *keywords]))

    def flatten(self, spec: Any, backend: str | None) -> list[Any]:
        keywords = (each.write(getattr(spec, name)) for name, each in self._keywords.items())
        return [*self._schema.flatten(spec._replace(**self._defaults)), backend, *keywords]

    def rebuild(self, constants: Sequence[Any]) -> Sequence[Any]:
        """The spec and the backend, which a call that goes round the dispatcher has as they are."""
        if type(constants[0]) is self._record:
            return constants
        flat = iter(constants)
        spec, backend = self._schema.rebuild(flat), next(flat)
        given = zip(self._keywords.items(), flat, strict=False)
        return spec._replace(**{name: each.read(name, value) for (name, each), value in given}), backend
