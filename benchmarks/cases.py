"""The problems that are timed, and their shapes, worked out without numcol."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

OPERATIONS = ("im2col", "col2im")
DTYPES = ("float32", "float16", "uint8")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """The canonical axes are (N, C, *size) for the image and (N, C, *taps, *windows) for the columns."""

    name: str
    batch: int
    channels: int
    size: Shape
    kernel: int | Shape
    stride: int | Shape = 1
    padding: int | Shape = 0
    dilation: int | Shape = 1
    channels_last: bool = False
    order: str | None = None
    pad_mode: str = "constant"
    reduce: str = "sum"
    weights: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.layout}"

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def layout(self) -> str:
        spatial = "TDHW"[-self.rank :]
        return f"N{spatial}C" if self.channels_last else f"NC{spatial}"

    def per_axis(self, name: str) -> Shape:
        value = getattr(self, name)
        return (value,) * self.rank if isinstance(value, int) else value

    def _each_axis(self, *names: str) -> Iterator[Shape]:
        return zip(*map(self.per_axis, names), strict=True)

    @property
    def taps(self) -> Iterator[Shape]:
        return itertools.product(*map(range, self.per_axis("kernel")))

    @property
    def spans(self) -> Shape:
        return tuple(dilation * (taps - 1) + 1 for taps, dilation in self._each_axis("kernel", "dilation"))

    @property
    def padded(self) -> Shape:
        return tuple(size + 2 * padding for size, padding in self._each_axis("size", "padding"))

    @property
    def windows(self) -> Shape:
        axes = self._each_axis("padded", "spans", "stride")
        return tuple((size - span) // stride + 1 for size, span, stride in axes)

    @property
    def interior(self) -> tuple[Any, ...]:
        """Indexes the image inside its canonical padded copy."""
        return (..., *(slice(pad, pad + size) for size, pad in self._each_axis("size", "padding")))

    def reached_by(self, tap: Shape) -> tuple[Any, ...]:
        """Indexes the pixels of the canonical padded image on which one tap lands."""
        axes = zip(tap, self._each_axis("dilation", "stride", "windows"), strict=True)
        return (..., *(slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, (gap, step, n) in axes))

    @property
    def image_axes(self) -> Shape:
        """The canonical axes in the order in which the image stores them."""
        spatial = range(2, 2 + self.rank)
        return (0, *spatial, 1) if self.channels_last else (0, 1, *spatial)

    @property
    def image_shape(self) -> Shape:
        return pick((self.batch, self.channels, *self.size), self.image_axes)

    @property
    def canonical_columns(self) -> Shape:
        return (self.batch, self.channels, *self.per_axis("kernel"), *self.windows)

    def _groups(self) -> list[Shape]:
        """For each axis of the columns, the canonical axes that it merges."""
        taps, windows = (range(start, start + self.rank) for start in (2, 2 + self.rank))
        named = {"N": [0], "G": [], "C": [1], "K": list(taps), "L": list(windows)}
        order = self.order or ("N L (K C)" if self.channels_last else "N (C K) L")
        groups: list[Shape] = []
        for term in re.findall(r"\(.*?\)|\S+", order):
            axes = tuple(axis for letter in term for axis in named.get(letter, []))
            groups += [(axis,) for axis in axes] if term.startswith("*") else [axes]
        return groups

    @property
    def columns_axes(self) -> Shape:
        """The canonical axes in the order in which the columns store them."""
        return tuple(axis for group in self._groups() for axis in group)

    @property
    def split_columns(self) -> Shape:
        return pick(self.canonical_columns, self.columns_axes)

    @property
    def columns_shape(self) -> Shape:
        return tuple(math.prod(pick(self.canonical_columns, group)) for group in self._groups())

    def shrunk(self, factor: int) -> "Case":
        if self.batch > 1:
            return replace(self, batch=max(1, self.batch // factor))
        return replace(
            self, size=tuple(max(span, n // factor) for n, span in self._each_axis("size", "spans"))
        )


def pick(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def inverse(axes: Shape) -> Shape:
    return tuple(map(axes.index, range(len(axes))))


_CASES = {
    "cpu": [
        Case("resnet3x3", 8, 64, (56, 56), 3, padding=1),
        Case("stem7x7", 8, 3, (224, 224), 7, stride=2, padding=3),
        Case("late7x7", 32, 512, (7, 7), 3, padding=1),
        Case("vit16", 32, 3, (224, 224), 16, stride=16),
        Case("atrous", 4, 128, (64, 64), 3, padding=2, dilation=2),
        Case("gcd2", 8, 32, (112, 112), 3, stride=2, padding=2, dilation=2),
        Case("patches8", 1, 1, (1024, 1024), 8),
        Case("audio", 16, 1, (480_000,), 400, stride=160),
        Case("volume", 2, 16, (16, 32, 32), 3, padding=1),
    ],
    "cuda": [
        Case("resnet3x3", 64, 64, (56, 56), 3, padding=1),
        Case("stem7x7", 64, 3, (224, 224), 7, stride=2, padding=3),
        Case("late7x7", 256, 512, (7, 7), 3, padding=1),
        Case("vit16", 256, 3, (224, 224), 16, stride=16),
        Case("atrous", 32, 128, (64, 64), 3, padding=2, dilation=2),
        Case("gcd2", 64, 32, (112, 112), 3, stride=2, padding=2, dilation=2),
        Case("patches8", 1, 1, (2048, 2048), 8),
        Case("audio", 128, 1, (480_000,), 400, stride=160),
        Case("volume", 8, 32, (16, 56, 56), 3, padding=1),
    ],
}
NAMES = tuple(case.name for case in _CASES["cpu"])
TINY = Case("tiny", 1, 3, (8, 8), 3)


def select(device: str, names: list[str], layouts: list[str], shrink: int) -> list[Case]:
    return [
        replace(case.shrunk(shrink), channels_last=layout == "last")
        for case in _CASES[device]
        if case.name in names
        for layout in layouts
    ]
