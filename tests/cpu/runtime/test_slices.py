"""Long calls run in slices: Ctrl-C ends them, and otherwise they do all the work."""

import _thread
import threading
import time

import numpy as np
import pytest

import numcol
from numcol.cpu.runtime import slices

UNWRITTEN = -1


def interrupted(call, out):
    """Presses Ctrl-C once the call has written anything. Tells what share of `out` it has then written."""
    out[...], over = UNWRITTEN, threading.Event()

    def press():
        while not over.is_set():
            if (out != UNWRITTEN).any():
                return _thread.interrupt_main()
            time.sleep(0.005)

    watcher = threading.Thread(target=press)
    with pytest.raises(KeyboardInterrupt):
        try:
            watcher.start()
            call(out=out)
        finally:
            over.set()
            watcher.join()
    return np.mean(out != UNWRITTEN)


def test_ctrl_c_ends_a_long_col2im():
    side, kernel = 2000, 128
    cols = np.broadcast_to(np.float32(1), (kernel**2, (side - kernel + 1) ** 2))
    out = np.empty((side, side), np.float32)
    assert 0 < interrupted(lambda out: numcol.col2im(cols, out.shape, kernel, out=out), out) < 0.5


def test_ctrl_c_ends_a_long_convolution():
    image, weight = np.ones((1, 64, 1030, 1030), np.float32), np.ones((8, 64, 31, 31), np.float32)
    out = np.empty((1, 8, 1000, 1000), np.float32)
    assert 0 < interrupted(lambda out: numcol.conv(image, weight, out=out), out) < 0.5


def test_ctrl_c_ends_a_convolution_of_few_windows_and_many_taps():
    signal, weight, out = (np.ones(size, np.float32) for size in (2**20 + 2**16 - 1, 2**20, 2**16))
    assert 0 < interrupted(lambda out: numcol.conv(signal, weight, out=out), out) < 0.5


@pytest.mark.parametrize("pad_mode", ["constant", "wrap"])
def test_slices_leave_nothing_out(monkeypatch, rng, pad_mode):
    image, weight = rng.random((3, 5, 150, 131), np.float32), rng.random((7, 5, 3, 3), np.float32)

    def results(image):
        options = {"padding": 1, "pad_mode": pad_mode}
        cols = numcol.im2col(image, 3, **options)
        return cols, numcol.col2im(cols, image.shape, 3, **options), numcol.conv(image, weight, **options)

    whole = results(image)
    monkeypatch.setattr(slices, "LEAST_BYTES", 0)
    monkeypatch.setattr(slices, "_SHARE_BYTES", 50_000)
    for sliced, expected in zip(results(image[:2]), whole, strict=True):  # a new shape is planned anew
        np.testing.assert_allclose(sliced, expected[:2], rtol=1e-6)
