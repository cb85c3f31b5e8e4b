"""A convolution's geometry, given or drawn at random, and the arguments of each operation on it."""

import dataclasses
import math

import numpy as np

from tests.support import conv_reference
from tests.support.cases import PADDING_NAMES, draw_pad_mode, pick

OPERATIONS = ("conv", "conv_transpose", "conv_grad_image", "conv_grad_weight")
WIDE = 9  # channels or filters in a group: with fewer of both, a GPU takes the depthwise kernel
_OPTIONS = ("layout", "weight_layout", "stride", "padding", "dilation", "pad_mode", "flip")


@dataclasses.dataclass(frozen=True)
class Problem:
    """The forward convolution. `channels` and `filters` count those of one group."""

    layout: str
    size: tuple
    kernel: tuple
    channels: int = 1
    filters: int = 1
    batch: int = 1
    groups: int = 1
    weight_layout: str | None = None
    stride: int | tuple = 1
    padding: int | str | tuple = 0
    dilation: int | tuple = 1
    pad_mode: str | tuple = "constant"
    flip: bool = False
    pad_value: complex = 0

    @property
    def _weight_letters(self):
        return self.weight_layout or conv_reference.default_weight_layout(self.layout)

    @property
    def options(self):
        """For numcol and the reference alike."""
        implied = "G" in self.layout + self._weight_letters or "O" not in self._weight_letters
        return {name: getattr(self, name) for name in _OPTIONS} | {"groups": 1 if implied else self.groups}

    def _shape(self, letters, spatial, grouped, **counts):
        counts |= dict(zip(conv_reference.spatial_letters(self.layout), spatial, strict=True), G=self.groups)
        counts[grouped] *= 1 if "G" in letters else self.groups
        return tuple(counts[letter] for letter in letters)

    @property
    def image_shape(self):
        return self._shape(self.layout, self.size, "C", N=self.batch, C=self.channels)

    @property
    def weight_shape(self):
        return self._shape(self._weight_letters, self.kernel, "O", O=self.filters, I=self.channels)

    @property
    def geometry(self):
        return conv_reference.Geometry(self.image_shape, self.weight_shape, **self.options)

    @property
    def result_shape(self):
        return self.geometry.result_shape

    @property
    def work(self):
        """About how many products the longest of the operations has."""
        places = max(math.prod(self.size), math.prod(self.geometry.windows))
        return self.batch * self.groups * self.channels * self.filters * math.prod(self.kernel) * places

    @property
    def output_padding(self):
        """With which `conv_transpose` gives the image's shape back, unless the padding's name sets it."""
        if self.padding in ("same", "same_lower", "cover"):
            return 0
        axes = self.geometry.axes
        return tuple((a.size + sum(a.pads) - a.dilation * (a.kernel - 1) - 1) % a.stride for a in axes)

    def factor_shapes(self, operation):
        first = self.image_shape if operation == "conv" else self.result_shape
        return first, self.image_shape if operation == "conv_grad_weight" else self.weight_shape

    def bias_shape(self, operation):
        return (self.groups * (self.filters if operation == "conv" else self.channels),)

    def keywords(self, operation):
        """All that an operation needs besides its two factors."""
        padded = {"pad_value": self.pad_value} if self.pad_value and operation != "conv_transpose" else {}
        return self.options | padded | {
            "conv": {},
            "conv_transpose": {"output_padding": self.output_padding},
            "conv_grad_image": {"image_shape": self.image_shape},
            "conv_grad_weight": {"weight_shape": self.weight_shape},
        }[operation]  # fmt: skip

    def factors(self, rng, operation, dtype="float32", second_dtype=None):
        first, second = self.factor_shapes(operation)
        return random_values(rng, first, dtype), random_values(rng, second, second_dtype or dtype)


def random_values(rng, shape, dtype="float32"):
    """Floats use all their bits. Integers span 8 bits, or 21 where they have more: no sum overflows."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**20)), min(limits.max, 2**20), shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def _shuffled(rng, letters):
    return "".join(rng.permutation(list(letters)))


def _draw_layouts(rng, rank):
    spatial = _shuffled(rng, "ABDHTWXYZ")[:rank]
    if rng.random() < 0.65:  # the usual ones have the fast paths
        layout = pick(rng, ["NC{}", "NC{}", "N{}C", "N{}C", "GN{}C", "N{}GC", "{}C", "{}"]).format(spatial)
    else:
        layout = _shuffled(rng, spatial + pick(rng, ["NC", "NC", "NGC", "GC", "C", "N"]))
    if rng.random() < 0.6:
        return layout, None
    return layout, _shuffled(rng, spatial + (pick(rng, ["OI", "OI", "GOI", ""]) if "C" in layout else ""))


def draw(rng, most=20_000, least=0, rank=None, **fixed):
    """A problem whose `work` is at most `most`, and about `least` or more. `fixed` sets any field but the
    size, the kernel and the padding."""
    if "layout" in fixed:
        layout, weight_layout = fixed["layout"], fixed.get("weight_layout")
    else:
        layout, weight_layout = _draw_layouts(rng, rank or pick(rng, [1, 2, 2, 2, 3]))
    axes = range(len(conv_reference.spatial_letters(layout)))
    dense = "O" in (weight_layout or conv_reference.default_weight_layout(layout))
    fixed = {
        "layout": layout,
        "weight_layout": weight_layout,
        "pad_mode": draw_pad_mode(rng, len(axes), 6),
        "pad_value": pick(rng.spawn(1)[0], [0, 0, 0, 0, 1]),  # which every dtype holds
        "flip": bool(rng.random() < 0.3),
        "stride": tuple(pick(rng, [1, 1, 1, 1, 2, 2, 3, 4]) for _ in axes),
        "dilation": tuple(pick(rng, [1, 1, 1, 1, 1, 2, 2, 3]) for _ in axes),
        **fixed,
    }
    name = pick(rng, PADDING_NAMES) if rng.random() < 0.3 else None
    counts = {
        "batch": pick(rng, [1, 2, 3]) if "N" in layout else 1,
        "groups": pick(rng, [1, 1, 1, 2, 3, 5]) if "C" in layout else 1,
        "channels": pick(rng, [1, 1, 2, 3, 4, 8, 17]) if dense else 1,
        "filters": pick(rng, [1, 1, 2, 3, 4, 8, 17]) if dense else 1,
    }
    free = {(field, None): count for field, count in counts.items() if field not in fixed}
    floors = {(field, axis): 0 for field in ("before", "after") for axis in axes}
    wide = pick(rng, ["channels", "filters"]), None
    if dense and wide in free and most >= 4 * WIDE and rng.random() < 0.6:
        free[wide], floors[wide] = pick(rng, [WIDE, 16, 17, 33]), WIDE
    for axis in axes:
        free["size", axis], free["kernel", axis] = (
            int(rng.integers(1, 16)),
            pick(rng, [1, 2, 3, 3, 3, 4, 5, 7]),
        )
        free["before", axis], free["after", axis] = rng.choice([0, 0, 0, 1, 1, 2, 3, 9], 2).tolist()

    def build():
        size, kernel = ([free[field, axis] for axis in axes] for field in ("size", "kernel"))
        pads = [(0, 0) if name else (free["before", axis], free["after", axis]) for axis in axes]
        if name in (None, "valid"):
            for axis, dilation in enumerate(conv_reference.per_axis(fixed["dilation"], len(axes))):
                size[axis] = max(size[axis], dilation * (kernel[axis] - 1) + 1 - sum(pads[axis]))
        drawn = {field: count for (field, axis), count in free.items() if axis is None}
        return Problem(size=tuple(size), kernel=tuple(kernel), padding=name or tuple(pads), **drawn, **fixed)

    growing = [key for key in free if key[0] == "size" or (dense and key[0] in ("channels", "filters"))]
    wanted = least and math.exp(rng.uniform(math.log(least), math.log(most)))
    while build().work < wanted:
        key = pick(rng, growing)
        free[key] += 1 + int(free[key] * rng.random())
    while build().work > most:
        key = pick(rng, list(free))
        free[key] = max(free[key] * 3 // 4, floors.get(key, 1))
    return build()
