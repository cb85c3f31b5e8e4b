"""PyTorch tensors as users have them, amid poison, and their comparison with a reference."""

import math

import torch

from tests.support.cases import pick

STYLES = "dense", "sliced", "stepped", "permuted", "broadcast", "misaligned"
_POISON, _BAND = 0xFF, 256  # such bytes make a NaN


def dtype_of(name):
    return getattr(torch, name)


def is_integer(dtype):
    return not (dtype.is_floating_point or dtype.is_complex)


def draw_values(rng, shape, dtype, device, whole=True):
    """In float64 or complex128. Whole numbers are small, so every dtype holds them and sums are exact."""
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    options = {"size": (*shape, 1 + dtype.is_complex), "generator": generator, "device": device}
    if whole:
        low = 0 if dtype == torch.bool or not dtype.is_signed else -3
        parts = torch.randint(low, 2 if dtype == torch.bool else 4, dtype=torch.int8, **options).double()
    else:
        parts = torch.randn(**options).double()
    return torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]


def broadcast(rng, values):
    """The same all along one axis."""
    return values.narrow(pick(rng, range(values.ndim)), 0, 1).expand(values.shape)


def _strides(rng, shape, style):
    axes = list(range(len(shape)))
    if style == "permuted":  # most often, the other of the two usual layouts
        axes = pick(
            rng, [[0, *axes[2:], *axes[1:2]], [*axes[:1], *axes[:0:-1]], rng.permutation(axes).tolist()]
        )
    odd, strides, covered = pick(rng, axes), [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = covered * (2 if axis == odd and style == "stepped" else 1)
        covered = strides[axis] * (shape[axis] + (axis == odd and style == "sliced") * pick(rng, [1, 3, 8]))
    return strides


class Placed:
    """`tensor` has `values`, if any, as `dtype`. Values that are broadcast stay so."""

    def __init__(self, rng, shape, dtype, device, style, values=None):
        repeats = [
            values is not None and step == 0 for step in (shape if values is None else values.stride())
        ]
        stored = [1 if same else size for same, size in zip(repeats, shape, strict=True)]
        strides = _strides(rng, stored, style)
        start = _BAND + (pick(rng, [1, 2, 3, 4]) if style in ("misaligned", "sliced") else 0)
        length = start + sum((size - 1) * step for size, step in zip(stored, strides, strict=True)) + _BAND
        self._bytes = torch.empty((length, dtype.itemsize), dtype=torch.uint8, device=device)
        self._own = self._bytes.as_strided(
            (*stored, dtype.itemsize),
            (*(step * dtype.itemsize for step in strides), 1),
            start * dtype.itemsize,
        )
        self._stored = self._bytes.view(dtype).as_strided(stored, strides, start)
        self.tensor, self._values = self._stored.expand(shape), values

    def filled(self):
        self._bytes.fill_(_POISON)
        if self._values is not None:
            self._stored.copy_(self._values[tuple(slice(size) for size in self._stored.shape)])
        return self.tensor

    def cleared(self):
        self._own.fill_(0)
        return self.tensor

    def assert_no_stray_writes(self, note):
        self._own.fill_(_POISON)
        assert self._bytes.min() == _POISON, f"stray writes; {note}"


def _rounded(values, dtype):
    if is_integer(dtype):
        return values.round().clamp(
            *((0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, float(torch.iinfo(dtype).max)))
        )
    return values.to(dtype).double()


def assert_close(actual, exact, slack, note):
    """`actual` is the rounding of a value within `slack` of `exact`."""
    assert actual.shape == exact.shape, note
    if actual.dtype.is_complex:
        actual, exact = (
            torch.view_as_real(each.resolve_conj()) for each in (actual, exact.to(torch.complex128))
        )
    wide = actual.double()
    if slack:
        good = (_rounded(exact - slack, actual.dtype) <= wide) & (
            wide <= _rounded(exact + slack, actual.dtype)
        )
    else:
        good = wide == _rounded(exact, actual.dtype)
    if not good.all():
        at = tuple((~good).nonzero()[0].tolist())
        wrong = f"{int((~good).sum())} of {math.prod(good.shape)} are wrong"
        raise AssertionError(f"{wrong}: {at} is {wide[at].item()}, not {exact[at].item()}; {note}")
