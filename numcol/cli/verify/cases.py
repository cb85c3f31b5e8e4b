"""What is verified: one operation on one problem, and the default set of those."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.window import MAX_RANK
from numcol.window import Window

Shape = tuple[int, ...]

# Each operation's inputs and, last, its result. Features are a forward convolution's result, and statistics
# have a number for each window of each channel. So has what is filtered, by one kernel for all channels, or
# by the taps of each axis, which lie end to end.
ROLES = {
    "im2col": ("image", "columns"),
    "col2im": ("columns", "image"),
    "conv": ("image", "weight", "features"),
    "conv_transpose": ("features", "weight", "image"),
    "conv_grad_image": ("features", "weight", "image"),
    "conv_grad_weight": ("features", "image", "weight"),
    "conv_separable": ("image", "taps", "filtered"),
    "reduce_windows": ("image", "statistics"),
    "reduce_windows_grad": ("statistics", "image", "image"),
    "map_windows": ("image", "statistics"),
}
REDUCTIONS = {
    "reduce_windows": ("max", "min", "sum", "mean", "var", "std", "median"),
    "reduce_windows_grad": ("max", "min", "sum", "mean"),
}
_MOST_ELEMENTS = 1 << 44  # more than any memory holds, and fewer than NumPy can count


@dataclass(frozen=True)
class Case:
    """`shape` is the image's batch, channels and spatial sizes. A kernel or the like of length 1 repeats."""

    operation: str
    shape: Shape = (32, 64, 56, 56)
    filters: int = 64
    groups: int = 1
    kernel: Shape = (3,)
    stride: Shape = (1,)
    padding: Shape = (1,)
    dilation: Shape = (1,)
    channels_last: bool = False
    dtype: str = "float32"
    compute_dtype: str | None = None
    reduce: str = "max"
    places: int = 0  # for columns: so many windows at random places, some of them in the padding
    # These are for filters alone.
    shared_kernel: str | None = None  # "dense" or "rank-1", in place of a conv's weight
    pad_mode: tuple[str, ...] = ("constant",)
    pad_value: int = 0
    fastmath: bool = False

    @property
    def roles(self) -> tuple[str, ...]:
        return ("image", "kernel", "filtered") if self.shared_kernel else ROLES[self.operation]

    @property
    def is_filter(self) -> bool:
        return "filtered" in self.roles

    @property
    def of_windows(self) -> bool:
        return "statistics" in self.roles

    @property
    def only_copies(self) -> bool:
        """Whether each value of the result is one of the image's, or padding."""
        picks = self.reduce in ("max", "min") or (self.reduce == "median" and self.taps % 2 == 1)
        return self.operation == "im2col" or (self.operation == "reduce_windows" and picks)

    @property
    def taps(self) -> int:
        return math.prod(self.per_axis(self.kernel))

    @property
    def convolves(self) -> bool:
        return "weight" in self.roles

    @property
    def size(self) -> Shape:
        return self.shape[2:]

    def per_axis(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return values * len(self.size) if len(values) == 1 else values

    @property
    def window_options(self) -> dict[str, Any]:
        return {name: self.per_axis(getattr(self, name)) for name in ("stride", "padding", "dilation")}

    @property
    def spans(self) -> Shape:
        return tuple(map(indexmath.span, self.per_axis(self.kernel), self.per_axis(self.dilation)))

    @property
    def _grid(self) -> Shape:
        return Window(self.per_axis(self.kernel), **self.window_options).output_size(self.size)

    @property
    def windows(self) -> Shape:
        return (self.places,) if self.places else self._grid

    def corners(self, windows: Any = ...) -> np.ndarray:
        """Where some windows start, counted from the start of the padding. No place repeats."""
        if self.places:
            windows = np.random.default_rng(0).choice(math.prod(self._grid), self.places, replace=False)[
                windows
            ]
        return np.transpose(np.unravel_index(windows, self._grid)) * self.stride

    @property
    def output_padding(self) -> list[int]:
        """The padded pixels past the last window, which a transposed convolution must add back."""
        return ((np.add(self.size, np.multiply(2, self.padding)) - self.spans) % self.stride).tolist()

    @property
    def layout(self) -> str:
        letters = SPATIAL_LETTERS[-len(self.size) :]
        return f"N{letters}C" if self.channels_last else f"NC{letters}"

    @property
    def result_dtype(self) -> np.dtype:
        dtype = dtypes.named(self.dtype)
        if self.only_copies or not dtypes.is_integer(dtype):
            return dtype
        return np.dtype(np.float32 if self.of_windows else np.int32)

    @property
    def multiply_adds(self) -> int:
        """Of a convolution, with those that fall on padding."""
        return self.shape[0] * math.prod(self.windows) * math.prod(self.shape_of("weight"))

    @property
    def title(self) -> str:
        facts = [self.dtype + (f" as {self.compute_dtype}" if self.compute_dtype else "")]
        sizes = {self.layout: self.shape_of("image"), "kernel": self.per_axis(self.kernel)}
        for name, default in ("stride", 1), ("padding", 0), ("dilation", 1):
            if set(getattr(self, name)) != {default}:
                sizes[name] = getattr(self, name)
        facts += [f"{name} {'x'.join(map(str, values))}" for name, values in sizes.items()]
        if self.convolves:
            facts.append(f"{self.filters} filters" + (f" in {self.groups} groups" if self.groups > 1 else ""))
        if self.operation in REDUCTIONS:
            facts.append(self.reduce)
        facts += [f"at {self.places} places"] * bool(self.places)
        facts += [f"one {self.shared_kernel} filter"] * bool(self.shared_kernel)
        facts += [" by ".join(self.pad_mode)] * (self.pad_mode != ("constant",))
        facts += [f"pad value {self.pad_value}"] * bool(self.pad_value) + ["fastmath"] * self.fastmath
        return f"{self.operation}: {', '.join(facts)}"

    def _axes(self, role: str) -> list[Shape]:
        """An array's shape in memory order, with its pixels, windows or taps each as one tuple of sizes."""
        (batch, channels), kernel = self.shape[:2], self.per_axis(self.kernel)
        if role in ("kernel", "taps"):
            return [kernel if role == "kernel" else (sum(kernel),)]
        leading, *rest = {
            "image": [(batch,), self.size, (channels,)],
            "columns": [(batch,), self.windows, kernel, (channels,)],
            "features": [(batch,), self.windows, (self.filters,)],
            "statistics": [(batch,), self.windows, (channels,)],
            "filtered": [(batch,), self.windows, (channels,)],
            "weight": [(self.filters,), kernel, (channels // self.groups,)],
        }[role]
        return [leading, *(rest if self.channels_last else reversed(rest))]

    def shape_of(self, role: str) -> Shape:
        return sum(self._axes(role), ())

    def flat_view(self, role: str, array: np.ndarray) -> np.ndarray:
        """The array with one axis for its pixels, windows or taps, and its channels last."""
        flat = array.reshape([math.prod(group) for group in self._axes(role)])
        return flat if self.channels_last else flat.transpose(0, *range(flat.ndim - 1, 0, -1))

    def split(self, taps: np.ndarray) -> list[np.ndarray]:
        """Into those of each axis."""
        return np.split(taps, np.cumsum(self.per_axis(self.kernel))[:-1])

    def check(self) -> None:
        """Raises ValueError unless the case can run."""
        rank = len(self.size)
        if not 1 <= rank <= MAX_RANK or 0 in self.shape:
            raise ValueError(
                f"shape must be a batch, channels and 1 to 6 spatial sizes, all positive; got {self.shape}"
            )
        for name in "kernel", "stride", "padding", "dilation":
            if len(values := getattr(self, name)) not in (1, rank):
                raise ValueError(f"{name} must have one entry, or one for each of {rank} axes; got {values}")
        if min(self.groups, self.filters) < 1 or self.shape[1] % self.groups or self.filters % self.groups:
            raise ValueError(
                "groups and filters must be positive, and groups must divide channels and filters; "
                f"got {self.groups} groups, {self.shape[1]} channels and {self.filters} filters"
            )
        if self.compute_dtype and dtypes.is_integer(dtypes.named(self.dtype)):
            raise ValueError(f"a compute dtype needs a floating-point dtype; got {self.dtype}")
        for role in self.roles:  # `Window` checks its own arguments here
            if math.prod(shape := self.shape_of(role)) > _MOST_ELEMENTS:
                raise ValueError(f"the problem is too large: its {role} would have shape {shape}")

    def shrunk(self) -> "Case":
        """The same window on so little data that the simulator takes about a second."""
        groups = min(self.groups, 2) if self.convolves else 1
        channels, filters = (
            groups * min(indexmath.ceil_div(n, self.groups), 2) for n in (self.shape[1], self.filters)
        )
        wide_padding = 2 * np.maximum(np.subtract(self.padding, 2), 0)  # which adds windows of its own
        size = np.clip(np.add(self.spans, self.stride) - wide_padding, 1, self.size).tolist()
        shape, places = (min(self.shape[0], 2), channels, *size), min(self.places, 3)
        return replace(self, shape=shape, filters=filters, groups=groups, places=places)


LAYERS = tuple(Case(operation, stride=(2,) if operation == "conv_transpose" else (1,)) for operation in ROLES)
PLACES = tuple(
    Case(operation, (2, 3, 256, 256), kernel=(5,), padding=(4,), channels_last=True, places=20_000)
    for operation in ("im2col", "col2im")
)
VOLUMES = tuple(
    Case("conv", (64, 64, 28, 28, 3), 128, channels_last=True, dtype=dtype, compute_dtype=compute_dtype)
    for dtype, compute_dtype in (("float16", None), ("float32", None), ("float16", "float8_e4m3fn"))
)


def _filter(operation: str, shape: Shape, width: int, **options: Any) -> Case:
    return Case(operation, shape, kernel=(width,), padding=(width // 2,), **options)


_PHOTO, _SERIES = (1, 1, 1024, 1024), (1, 1, 1 << 20)
FILTERS = (
    _filter("reduce_windows", (8, 3, 256, 256), 7, reduce="var"),
    _filter("reduce_windows", (8, 3, 256, 256), 5, reduce="median"),
    _filter("reduce_windows_grad", (8, 3, 256, 256), 5, reduce="mean"),
    _filter("conv_separable", (1, 3, 1024, 1024), 17, channels_last=True, pad_mode=("symmetric", "wrap")),
    _filter("conv_separable", (1, 1, 64, 64, 64), 7, pad_value=1),
    _filter("conv", _PHOTO, 5, shared_kernel="dense", pad_mode=("constant", "wrap"), pad_value=1),
    _filter("conv", _PHOTO, 31, shared_kernel="rank-1", pad_mode=("edge",), fastmath=True),
    _filter("conv", _PHOTO, 41, shared_kernel="dense", pad_mode=("reflect",), fastmath=True),
    _filter("conv", _SERIES, 2001, shared_kernel="dense", fastmath=True),
)
