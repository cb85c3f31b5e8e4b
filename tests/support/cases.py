"""Seeded random geometries, the arrays to fill them with, and the comparisons that the tests share."""

import ctypes
import dataclasses
import math
import mmap
import os

import ml_dtypes
import numpy as np

from tests.support import reference

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
PADDING_NAMES = ("valid", "same", "same_lower", "full", "cover")
SMALL_FLOATS = (
    "float16", "bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
)  # fmt: skip
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = ("bool", *INTEGERS, *SMALL_FLOATS, "float32", "float64", "complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Case:
    """An image's shape with a window: `im2col(image, **case.options)`, for numcol and the reference alike."""

    shape: tuple
    kernel_size: tuple
    layout: str
    stride: int | tuple = 1
    padding: int | str | tuple = 0
    dilation: int | tuple = 1
    order: str | None = None
    pad_mode: str | tuple = "constant"
    flip: bool = False

    @property
    def options(self):
        return {name: value for name, value in vars(self).items() if name != "shape"}

    @property
    def cols_shape(self):
        return reference.Arrangement(self.shape, **self.options).cols_shape


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_pad_mode(rng, rank, more_constants):
    """One name, or in a fifth of the draws one for each axis."""
    mode, (own,) = pick(rng, ("constant",) * more_constants + PAD_MODES), rng.spawn(1)
    return mode if own.random() < 0.8 else tuple(pick(own, ("constant", *PAD_MODES)) for _ in range(rank))


def draw_layout(rng, rank):
    spatial = "".join(rng.permutation(list("ABDHTWXYZ"))[:rank])
    if rng.random() < 0.5:  # the usual ones have the fast paths
        return pick(rng, ["{}", "C{}", "{}C", "NC{}", "NC{}", "N{}C", "N{}C", "GN{}C"]).format(spatial)
    return "".join(rng.permutation([*spatial, *(letter for letter in "NGC" if rng.random() < 0.65)]))


def draw_order(rng, layout):
    if rng.random() < 0.35:
        return None
    letters = [letter for letter in "NGCKL" if letter in layout + "KL" or rng.random() < 0.25]
    letters = rng.permutation(letters).tolist()
    words = []
    while letters:
        count = pick(rng, [1, 1, 1, 2, 2, 3])
        group, letters = letters[:count], letters[count:]
        star = "*" if group[0] in "KL" and rng.random() < 0.4 else ""
        words.append(f"({' '.join(group)})" if len(group) > 1 else star + group[0])
    return " ".join(words)


def draw(rng, most=2000, least=0, rank=None, **fixed):
    """A case whose image and columns have at most `most` elements, and the larger about `least` or more.

    `fixed` sets `layout`, `order`, `pad_mode` or `flip`.
    """
    if "layout" in fixed:
        rank = sum(letter not in "NGC" for letter in fixed["layout"])
    rank = rank or pick(rng, [1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6])
    layout = fixed.pop("layout", None) or draw_layout(rng, rank)
    spatial = [letter for letter in layout if letter not in "NGC"]
    fixed = {
        "order": draw_order(rng, layout),
        "pad_mode": draw_pad_mode(rng, rank, 3),
        "flip": bool(rng.random() < 0.3),
        "stride": tuple(pick(rng, [1, 1, 1, 1, 2, 2, 2, 3, 4, 6]) for _ in spatial),
        "dilation": tuple(pick(rng, [1, 1, 1, 1, 1, 2, 2, 3, 4, 6]) for _ in spatial),
        **fixed,
    }
    name = pick(rng, PADDING_NAMES) if rng.random() < 0.3 else None
    free = {("size", letter): int(rng.integers(1, 20 if letter in spatial else 5)) for letter in layout}
    for letter in spatial:
        free["kernel", letter] = pick(rng, [1, 2, 2, 3, 3, 3, 4, 5, 7])
        free["before", letter], free["after", letter] = rng.choice([0, 0, 0, 1, 1, 2, 3, 11], 2).tolist()

    def build():
        sizes = {letter: free["size", letter] for letter in layout}
        kernel = tuple(free["kernel", letter] for letter in spatial)
        pads = [(0, 0) if name else (free["before", letter], free["after", letter]) for letter in spatial]
        if name in (None, "valid"):
            for letter, taps, dilation, pad in zip(spatial, kernel, fixed["dilation"], pads, strict=True):
                sizes[letter] = max(sizes[letter], dilation * (taps - 1) + 1 - sum(pad))
        padding = name or tuple(pad[0] if pad[0] == pad[1] else pad for pad in pads)
        case = Case(tuple(sizes.values()), kernel, layout, padding=padding, **fixed)
        return case, max(math.prod(case.shape), math.prod(case.cols_shape))

    wanted = least and math.exp(rng.uniform(math.log(least), math.log(most)))
    case, elements = build()
    while elements < wanted:
        letter = pick(rng, [*layout, *spatial, spatial[-1]])
        free["size", letter] += 1 + int(free["size", letter] * rng.random())
        case, elements = build()
    while elements > most:
        key = pick(rng, list(free))
        free[key] = max(free[key] * 3 // 4, int(key[0] in ("size", "kernel")))
        case, elements = build()
    return case


def random_bits(rng, shape, dtype):
    """Any bit pattern of the dtype, NaNs with payloads among them."""
    dtype = np.dtype(dtype)
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def whole_numbers(rng, shape, dtype="float32"):
    """Small enough for every dtype to hold them and for float32 to sum them exactly, in any order."""
    dtype = np.dtype(dtype)
    low, high = {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}.get(dtype.kind, (-8, 8))
    values = rng.integers(low, high, shape, endpoint=True)
    return (values + 1j * rng.integers(low, high, shape) if dtype.kind == "c" else values).astype(dtype)


class Guarded:
    """`array` is a copy of `values` amid random bytes. With `strided`, its axes are shuffled and stepped."""

    def __init__(self, rng, values, strided=False, aligned=False):
        axes = rng.permutation(values.ndim) if strided else np.arange(values.ndim)
        steps = [1] * values.ndim
        for axis in rng.permutation(values.ndim)[: 2 * strided]:
            steps[axis] = pick(rng, [-2, -1, -1, 2, 3])
        room = [values.shape[axis] * abs(step) for axis, step in zip(axes, steps, strict=True)]
        margin = 64 if aligned else int(rng.integers(64, 128))
        self._block = random_bits(rng, (math.prod(room) + 2 * margin,), values.dtype)

        def window(block):
            stepped = block[margin:-margin].reshape(room)[tuple(slice(None, None, step) for step in steps)]
            return stepped.transpose(np.argsort(axes))

        self.array = window(self._block)
        self.array[...] = values
        self._guards = np.ones(self._block.shape, bool)
        window(self._guards)[...] = False
        self._before = self._block[self._guards].tobytes()

    def intact(self):
        """Whether every byte round and between the elements is as it was."""
        return self._block[self._guards].tobytes() == self._before


def spoiled_under_zeros(rng, cols, case, weights):
    """The columns, with NaN and infinities at every tap whose weight is zero."""
    form = reference.Arrangement(case.shape, **case.options)
    entries = form.from_cols(cols).copy()
    idle = entries[:, :, :, weights == 0]
    entries[:, :, :, weights == 0] = rng.choice([np.nan, np.inf, -np.inf], idle.shape)
    return form.to_cols(entries)


def assert_same_bits(actual, expected, note=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    unit = f"u{min(expected.itemsize, 8)}"
    bits = [np.ascontiguousarray(array).view(unit) for array in (actual, expected)]
    np.testing.assert_array_equal(*bits, err_msg=str(note))


def assert_same_values(actual, expected, note="", roundings=0):
    """NaN equals NaN, and 0 equals -0. Floats may differ by `roundings` last places of the largest value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))
        return
    step = float(ml_dtypes.finfo(expected.dtype.newbyteorder("=").type).eps)
    with np.errstate(invalid="ignore"):
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
    slack = roundings * step * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack, err_msg=str(note))


def fenced(values, at_end):
    """A copy that touches a page whose reading kills the process, where the system can make one."""
    if os.name != "posix":
        return values
    length = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * mmap.PAGESIZE), np.uint8)
    for start in 0, length + mmap.PAGESIZE:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (length - values.nbytes if at_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def pattern(rng, rows, columns):
    """Quick to make, and without a period that a wrapped index could hide in."""
    return np.add.outer(rng.integers(0, 256, rows, np.uint8), rng.integers(0, 256, columns, np.uint8))
