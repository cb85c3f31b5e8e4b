"""The memory of one trial. Every buffer lies between guard bands, on the host or on a GPU."""

import numpy as np

from numcol.cpu.runtime import threads
from numcol.cuda.runtime import memory
from numcol.ops.program import WORKSPACE_ALIGNMENT
from numcol.runtime import arrays, workspace
from numcol.runtime.arrays import HOST, NUMPY, Array, Library
from tests.support.cases import fenced, pick, random_bits

_BAND = 4096  # bytes
_NAN = 0xFF  # an element of such bytes is a NaN in every float but those without an infinity or a -0
_STREAM = 0


def _steps(rng, shape, style):
    """In elements."""
    axes = rng.permutation(len(shape)) if style == "scattered" else range(len(shape))
    odd = rng.permutation(len(shape))[: {"scattered": 2, "pitched": 1}.get(style, 0)]
    steps, covered = [0] * len(shape), 1
    for axis in reversed(axes):
        steps[axis] = covered * (pick(rng, [-2, -1, -1, 2, 3]) if axis in odd and style == "scattered" else 1)
        gap = pick(rng, [1, 3, 8, 16]) if axis in odd and style == "pitched" else 0
        covered = abs(steps[axis]) * (shape[axis] + gap)
    return steps


class Buffer:
    """An array amid poison, so that a stray read spoils the result and a stray write stays to be seen."""

    def __init__(self, rng, shape, dtype, device, style="dense", alignment=WORKSPACE_ALIGNMENT):
        self.shape, self.dtype, self.device = tuple(shape), np.dtype(dtype), device
        itemsize = self.dtype.itemsize
        self.strides = tuple(step * itemsize for step in _steps(rng, shape, style))
        ends = [max(size - 1, 0) * stride for size, stride in zip(shape, self.strides, strict=True)]
        shift = {"shifted": itemsize * int(rng.integers(1, 17)), "unaligned": 1}.get(style, 0)
        self._start = _BAND + shift - sum(end for end in ends if end < 0)
        length = self._start + sum(end for end in ends if end > 0) + itemsize + _BAND
        poison = _NAN if self.dtype.kind not in "biu" else int(rng.integers(1, 256))
        raw = np.full(length + alignment, poison, np.uint8)
        self._bytes = raw[-raw.ctypes.data % alignment :][:length]
        self._block = None if device == HOST else memory.DeviceBlock(length, device)
        self.values = self._within(self._bytes)
        self.writable = True

    def _within(self, block):
        return np.ndarray(self.shape, self.dtype, block, self._start, self.strides)

    @property
    def address(self):
        return (self._block.address if self._block else self._bytes.ctypes.data) + self._start

    def send(self):
        self._before = self._bytes.copy()
        if self._block:
            memory.upload(
                self._bytes.ctypes.data, self._block.address, self._bytes.size, self.device, _STREAM
            )

    def fetch(self):
        """Brings `values` up to date, and checks that nothing else has changed."""
        if self._block:
            memory.download(
                self._block.address, self._bytes.ctypes.data, self._bytes.size, self.device, _STREAM
            )
        if self.writable:
            bits = f"V{self.dtype.itemsize}"
            self._within(self._before).view(bits)[...] = self.values.view(bits)
        changed = np.flatnonzero(self._bytes != self._before) - self._start
        assert not changed.size, (
            f"stray writes at bytes {changed[:8]} of {self.dtype} {self.shape} with strides {self.strides}"
        )


class _Buffers(Library):
    def view(self, value, name):
        return Array(value, self, value.address, value.shape, value.strides, value.dtype, value.device)

    def empty(self, shape, dtype, like):
        return self.view(like.owner.arena.blank(shape, dtype), "result")

    def stream(self, array):
        return _STREAM


BUFFERS = _Buffers()
arrays.register(Buffer, BUFFERS)


class Arena:
    """While `patch` lasts, it also supplies the workspaces, the packed weights and the CPU's scratch."""

    FENCED_SHARE = 0.5  # of the dense inputs on the host: they touch a page that must not be read
    FRESH_SHARE = 0.15  # of the results: numcol allocates them, on the host without bands

    def __init__(self, rng, device, patch):
        self._rng, self._device, self._buffers = rng, device, []
        self.placings = []
        self._tidy = rng.random() < 0.5  # the fastest kernels need all their arrays dense and aligned
        patch.setattr(workspace, "borrow", self._borrow)
        patch.setattr(threads, "_scratch", self._scratch())

    def _add(self, buffer):
        buffer.arena = self
        buffer.send()
        self._buffers.append(buffer)
        return buffer

    def blank(self, shape, dtype):
        return self._add(Buffer(self._rng, shape, dtype, self._device))

    def _borrow(self, size, like, alignment=WORKSPACE_ALIGNMENT):
        buffer = Buffer(self._rng, (size,), np.uint8, like.device, alignment=alignment)
        buffer.values[...] = _NAN
        return self._add(buffer), buffer.address

    def _scratch(self):
        borrow, on_host = self._borrow, NUMPY.view(np.empty(0), "like")

        class Scratch(type(threads._scratch)):
            def grow(self, size):
                self.size, (self.memory, self.address) = size, borrow(size, on_host, threads.PAGE)

        return Scratch()

    def place(self, values, writable=False):
        """A copy to call numcol with: a NumPy array on the host, and a `Buffer` on a GPU."""
        odd = "dense", "dense", "shifted", "pitched", "scattered", "scattered", "unaligned"
        style = "dense" if self._tidy else pick(self._rng, odd)
        if (
            style == "dense"
            and self._device == HOST
            and not writable
            and self._rng.random() < self.FENCED_SHARE
        ):
            self.placings.append("fenced")
            return fenced(values, self._rng.random() < 0.5)
        buffer = Buffer(self._rng, values.shape, values.dtype, self._device, style)
        buffer.values[...], buffer.writable = values, writable
        self.placings.append((style, buffer.strides))
        self._add(buffer)
        return buffer.values if self._device == HOST else buffer

    def out(self, shape, dtype):
        fresh = self._rng.random() < self.FRESH_SHARE
        return None if fresh else self.place(random_bits(self._rng, shape, dtype), True)

    def settle(self, result):
        """Checks every band and every input, and returns the result's values."""
        for buffer in self._buffers:
            buffer.fetch()
        return result.values if isinstance(result, Buffer) else result
