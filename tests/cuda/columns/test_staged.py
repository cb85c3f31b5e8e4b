"""The kernels that stage boxes of the arrays, on a GPU or its twin, in many small tiles."""

import numpy as np
import pytest

import numcol
from numcol.core.tiles import Unsuitable
from numcol.cuda import paths
from numcol.cuda.columns import col2im_elements, col2im_staged, im2col_staged, im2col_staged_shape, staging
from numcol.runtime import dispatch
from tests.support import cases, reference
from tests.support.cases import Case
from tests.support.cuda.columns import check_col2im, check_im2col


@pytest.fixture
def force(monkeypatch):
    """Puts a path first in its table. Small blocks keep the twin quick."""

    def put(name, path):
        monkeypatch.setitem(paths.PATHS, name, [path, *paths.PATHS[name]])

    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    monkeypatch.setattr(
        staging, "scaled", lambda count, limits: 32 if count == staging.MOST_THREADS else count
    )
    for module in im2col_staged_shape, col2im_staged:
        monkeypatch.setattr(module, "_TILE_BYTES", 2400)
        monkeypatch.setattr(module, "_LEAST_ITEMS", 16)
    dispatch.forget_plans()
    yield put
    dispatch.forget_plans()


def test_every_form_of_the_staged_im2col(gpu_backend, simulated, force, rng):
    taken = []

    def any_tile(plan, pad, alignment, limits):
        if not (tiles := [*im2col_staged.tiles(plan, alignment, limits)]):
            raise Unsuitable
        launch = im2col_staged.launch_of(tile := cases.pick(rng, tiles), pad, alignment)
        taken.append((tile, launch.records[0]))
        return launch

    force("im2col", any_tile)
    for turn in range(50 if simulated else 300):
        most = (2000, 400) if simulated else (100_000, 1000)
        case = cases.draw(rng, *most, rank=1 + turn % 3, pad_mode="constant")
        check_im2col(rng, case, ("uint8", "float16", "uint8", "float32")[turn % 4], gpu_backend)
    assert len({(tile.along > tile.last, tile.aligned) for tile, _ in taken}) == 4
    assert len({(tile.near is None, not header.position_delta) for tile, header in taken}) == 4
    assert any(header.rounds > 1 for _, header in taken)


def _sheared(shape, tile):
    return any(tile.sheared)


STAGED = {
    "whole planes": (Case((41, 3, 5), (3, 3), "CHW", padding=1), lambda shape, tile: tile.along < 3),
    "sheared": (Case((31, 45), (3, 2), "HW", padding=(2, 1), dilation=(2, 1), flip=True), _sheared),
    "sheared, with strides": (Case((2, 61, 23), (5, 3), "CHW", stride=2, padding=2), _sheared),
    "rotated taps": (
        Case((19, 23, 3), (3, 3), "HWC", padding=1),
        lambda shape, tile: shape.rotates and max(tile.grid[3:]) > 1,
    ),
    "wide rows": (Case((24, 28, 3), (8, 8), "HWC", stride=4), lambda shape, tile: shape.parts == 4),
    "one tap": (
        Case((9, 14, 4), (2, 3), "HWC", stride=3),
        lambda shape, tile: shape.reduction.reduce == "max",
    ),
    "pixels without taps": (
        Case((7, 9, 33), (2, 2, 3), "DHW", stride=(3, 1, 2), dilation=(1, 3, 2), padding=(0, 1, 1)),
        lambda shape, tile: max(tile.grid) > 1,
    ),
    "many taps": (Case((301, 1), (37,), "WC", padding=5), lambda shape, tile: shape.rotates),
}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_every_form_of_the_staged_col2im(gpu_backend, force, monkeypatch, rng, name, dtype):
    (case, is_that_form), taken = STAGED[name], []

    def recording(plan, reduction, fill, alignment, limits):
        elements = col2im_elements.widest(plan, reduction, fill, alignment)
        chosen = col2im_staged.choose(elements, limits)
        launch = col2im_staged.launch_of(*chosen, elements.fill, alignment)
        taken.append(chosen)
        return launch

    monkeypatch.setattr(col2im_staged, "_TILE_BYTES", 4000 * np.dtype(dtype).itemsize)
    force("col2im", recording)
    check_col2im(
        rng, case, dtype, gpu_backend, **{"reduce": "mean", "fill_value": 7} if dtype == "uint8" else {}
    )
    assert is_that_form(*taken[0])


def test_a_sheared_box_of_a_view_whose_taps_share_their_memory(force, rng):
    signal, options = cases.whole_numbers(rng, (3004,)), {"layout": "W", "dilation": 2}
    cols = np.lib.stride_tricks.as_strided(signal, (3, 3000), (8, 4))
    force("col2im", col2im_staged.launch)
    actual = numcol.col2im(cols, signal.shape, (3,), **options, backend="simulator")
    assert (actual == reference.fast_col2im(cols, signal.shape, (3,), **options)).all()
