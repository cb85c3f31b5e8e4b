"""Dask arrays on the synchronous scheduler: whatever the chunks, results equal the in-memory ones."""

import subprocess
import sys

import numpy as np
import pytest

import numcol
from tests.support import cases
from tests.support.cases import assert_same_bits, assert_same_values, pick, whole_numbers

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

TRIALS = 6
KERNEL = np.ones((3, 3), np.float32)


@pytest.fixture(autouse=True)
def _synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(rng, array, most=24):
    """Cut at random into at most so many blocks, some of one element and a few of none."""
    chunks = [(size,) for size in array.shape]
    for axis in rng.permutation(array.ndim):
        size, count = array.shape[axis], int(rng.integers(1, min(most, 8) + 1))
        cuts = np.sort(rng.integers(0, size + 1, count - 1))
        sizes = np.diff([0, *cuts, size]).tolist()
        chunks[axis] = tuple(sizes if rng.random() < 0.1 else filter(None, sizes)) or (0,)
        most //= len(chunks[axis])
    return da.from_array(array, chunks=tuple(chunks))


def computed(lazy):
    """Dask itself does not check that blocks have the shape and the dtype that were promised."""
    lazy = lazy.persist()
    for index in np.ndindex(*lazy.numblocks):
        block = lazy.dask[lazy.name, *index]
        promised = tuple(sizes[at] for sizes, at in zip(lazy.chunks, index, strict=True))
        assert (block.shape, block.dtype) == (promised, lazy.dtype)
    return lazy.compute()


MODES = [*cases.PAD_MODES, ("constant", "wrap"), ("reflect", "constant", "edge")]


def draw(rng, **fixed):
    rank = pick(rng, [1, 1, 2, 2, 3]) if isinstance(fixed["pad_mode"], str) else len(fixed["pad_mode"])
    return cases.draw(rng, most=6000, least=100, rank=rank, **fixed)


def untouchable(shape=(8, 8), chunks=4):
    def fail(block):
        raise AssertionError("computed too early")

    return da.zeros(shape, dtype="float32", chunks=chunks).map_blocks(
        fail, meta=np.empty((0,) * len(shape), "f4")
    )


def add_scaled(value, residual, scale):
    return value + residual * scale


@pytest.mark.parametrize("pad_mode", MODES, ids=str)
def test_im2col(rng, pad_mode):
    for _ in range(TRIALS):
        case = draw(rng, pad_mode=pad_mode)
        image, options = cases.random_bits(rng, case.shape, "float32"), case.options | {"pad_value": 7}
        lazy = chunked(rng, image)
        assert_same_bits(
            computed(numcol.im2col(lazy, **options)), numcol.im2col(image, **options), (case, lazy.chunks)
        )


@pytest.mark.parametrize("pad_mode", MODES, ids=str)
def test_col2im(rng, pad_mode):
    for _ in range(TRIALS):
        case = draw(rng, pad_mode=pad_mode)
        cols, weights = whole_numbers(rng, case.cols_shape), rng.integers(1, 4, case.kernel_size)
        reduction = pick(rng, [{}, {"reduce": "max"}, {"reduce": "mean", "weights": weights}])
        lazy, options = chunked(rng, cols), case.options | reduction | {"fill_value": -99}
        actual, expected = (
            computed(numcol.col2im(lazy, case.shape, **options)),
            numcol.col2im(cols, case.shape, **options),
        )
        assert_same_values(actual, expected, (case, lazy.chunks), roundings=2)


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, (2, 4)), (2, 5, (3, 1)), (4, 3, (0, 7))])
def test_padded_taps_come_back_along_a_long_axis(rng, pad_mode, kernel, stride, padding):
    options = {"stride": stride, "padding": padding, "pad_mode": pad_mode}
    cols = whole_numbers(rng, (kernel, numcol.output_size(61, kernel, stride=stride, padding=padding)))
    lazy = numcol.col2im(da.from_array(cols, chunks=(-1, 2)), 61, kernel, **options)
    assert lazy.npartitions > 4
    assert_same_values(computed(lazy), numcol.col2im(cols, 61, kernel, **options))


@pytest.mark.parametrize("pad_mode", MODES, ids=str)
def test_conv(rng, pad_mode):
    for _ in range(TRIALS):
        case = draw(rng, pad_mode=pad_mode)
        sizes, options = dict(zip(case.layout, case.shape, strict=True)), case.options
        del options["kernel_size"], options["order"]
        options["pad_value"] = pick(rng, [0, 7, np.nan])
        letters, shape = "".join(letter for letter in case.layout if letter not in "NGC"), case.kernel_size
        bias = pick(rng, [None, 2.0])
        if "C" in sizes and rng.random() < 0.7:
            groups = sizes.get("G") or pick(rng, [1, sizes["C"]])
            channels = sizes["C"] // (1 if "G" in sizes else groups)
            letters, shape, options["groups"] = "OI" + letters, (2 * groups, channels, *shape), groups
            bias = pick(rng, [bias, whole_numbers(rng, (2 * groups,))])
        elif "C" in sizes and "G" in sizes:
            letters, shape = "GI" + letters, (sizes["G"], sizes["C"], *shape)
        image, weight = whole_numbers(rng, case.shape), whole_numbers(rng, shape)
        lazy, options["weight_layout"] = chunked(rng, image), letters
        actual = computed(numcol.conv(lazy, pick(rng, [weight, chunked(rng, weight, 2)]), bias, **options))
        assert_same_values(actual, numcol.conv(image, weight, bias, **options), (case, lazy.chunks))


@pytest.mark.parametrize("shape", [(2, 4, 5, 6), (4, 1, 1), (6,), (2, 1, 5, 1), ()])
def test_operands_broadcast_and_a_layer_takes_them(rng, shape):
    image, weight, residual = (whole_numbers(rng, each) for each in ((2, 3, 9, 11), (4, 3, 3, 3), shape))
    options = {"stride": 2, "padding": 1, "epilogue": add_scaled}
    expected = numcol.conv(image, weight, operands=(residual, 3.0), **options)
    for operand in residual, chunked(rng, residual):
        lazy = chunked(rng, image)
        assert_same_values(computed(numcol.conv(lazy, weight, operands=(operand, 3.0), **options)), expected)
        assert_same_values(computed(numcol.Conv(weight, **options)(lazy, operand, 3.0)), expected)


@pytest.mark.parametrize("change", ["none", "channels", "up", "down"])
def test_map_patches(rng, change):
    for _ in range(TRIALS // 2):
        layout, unit = pick(rng, ["HW", "HWC", "NCHW", "CW", "WN"]), 2 if change == "down" else 1
        letters = layout.replace("N", "")
        axes = tuple(axis for axis, letter in enumerate(letters, 1) if letter != "C")

        def func(batch, axes=axes, letters=letters):
            batch = batch + batch.max(axes, keepdims=True)  # so that patches disagree about a pixel
            if change == "channels":
                return (
                    np.concatenate([batch, -batch], letters.index("C") + 1)
                    if "C" in letters
                    else np.stack([batch, -batch], -1)
                )
            for axis in axes if change != "none" else ():
                batch = (
                    batch.repeat(2, axis)
                    if change == "up"
                    else batch.take(range(0, batch.shape[axis], 2), axis)
                )
            return batch

        image = whole_numbers(rng, [rng.integers(10, 30) if letter in "HW" else 2 for letter in layout])
        kernel, stride = (tuple(unit * rng.integers(1, 5, len(axes))) for _ in range(2))
        padding = pick(
            rng, ["cover", "valid", [(unit * int(rng.integers(4)), int(rng.integers(9))) for _ in axes]]
        )
        options = {
            "stride": stride,
            "padding": padding,
            "layout": layout,
            "pad_mode": [pick(rng, cases.PAD_MODES) for _ in axes],
        }
        lazy, options["weights"] = chunked(rng, image, 12), pick(rng, [None, "hann"])
        actual, expected = (
            computed(numcol.map_patches(func, lazy, kernel, **options)),
            numcol.map_patches(func, image, kernel, **options),
        )
        assert_same_values(actual, expected, (kernel, options, lazy.chunks), roundings=16)


@pytest.mark.parametrize("shape", [(0, 2, 6, 6), (2, 2, 0, 6)])
def test_empty_images(shape):
    image, weight = np.zeros(shape, np.float32), np.ones((3, 2, 3, 3), np.float32)
    for call in (
        lambda image: numcol.im2col(image, 3, padding=2, pad_value=1),
        lambda image: numcol.col2im(numcol.im2col(image, 3, padding=2), shape, 3, padding=2),
        lambda image: numcol.conv(image, weight, padding=2),
        lambda image: numcol.map_patches(np.negative, image, 3, padding=2, pad_mode="constant"),
    ):
        assert_same_values(computed(call(da.from_array(image, chunks=(1, 1, 3, 3)))), call(image))


def test_nothing_is_computed_and_blocks_stay_small():
    image, seen = untouchable((4000, 4000), 500), []
    cols = numcol.im2col(image, 3, padding="same")
    assert np.prod(cols.chunksize) <= 9 * 500 * 500
    assert np.prod(numcol.col2im(cols, image.shape, 3, padding="same").chunksize) <= 500 * 500
    assert numcol.conv(image, KERNEL, padding="same").chunks == image.chunks
    assert (
        numcol.map_patches(lambda batch: seen.append(batch.shape) or batch, image, 8).chunks == image.chunks
    )
    assert seen == [(1, 8, 8)]


def on_every_route(image):
    weight, window = np.ones((3,) * image.ndim, "f4"), {"padding": "same"}
    cols = numcol.im2col(image, 3, **window)
    yield cols
    yield numcol.col2im(cols, image.shape, 3, **window)
    yield numcol.conv(image, weight, pad_mode="wrap", epilogue=add_scaled, operands=(image, 2.0), **window)
    yield numcol.Conv(weight, **window)(image)
    yield numcol.map_patches(np.negative, image, 4)


@pytest.mark.parametrize("shape", [(72_000,), (760, 760)])
def test_no_task_is_written_until_the_graph_is_used(shape, monkeypatch):
    monkeypatch.setattr(
        "numcol.interop.dask.layers._Deferred._tasks", property(lambda _: pytest.fail("written"))
    )
    for lazy in on_every_route(untouchable(shape, 8)):
        assert lazy.npartitions > 700 and len(lazy.dask.layers) < 20


@pytest.mark.parametrize("shape", [(4000,), (400, 400)])
def test_the_tasks_grow_with_the_chunks(shape):
    image = untouchable(shape, 20)
    for lazy in on_every_route(image):
        assert len(lazy.dask) < 20 * image.npartitions


def test_bands_of_windows_come_from_blocks_within_dasks_limit(rng):
    image = whole_numbers(rng, (64, 96))
    with dask.config.set({"array.chunk-size": 8 * 96 * 4}):
        lazy = numcol.im2col(da.from_array(image, chunks=(32, 6)), 3)
    blocks = dask.get(dict(lazy.dask), [key for key in lazy.dask if key[0].startswith("gather")])
    assert max(block.nbytes for block in blocks) == 8 * 96 * 4
    assert_same_bits(computed(lazy), numcol.im2col(image, 3))


def test_results_that_differ_in_their_halos_share_no_task():
    image = da.from_array(np.float32([1, 2, 3, 4]), chunks=2)
    options = [{"pad_value": 0.0}, {"pad_value": -0.0}, {"pad_mode": "wrap"}, {"pad_mode": "edge"}]
    results = dask.compute(*(numcol.im2col(image, 1, padding=1, **each) for each in options))
    assert [str(cols[0, 0]) for cols in results] == ["0.0", "-0.0", "4.0", "1.0"]


@pytest.mark.parametrize(
    ("for_zeros", "message"),
    [
        (lambda batch: batch.astype(np.uint8), r"returned float64 of shape.*uint8 of shape \(1, 4, 4\)"),
        (lambda batch: batch.repeat(2, 1), r"float64 of shape \(\d+, 4, 4\).*shape \(1, 8, 4\)"),
        (lambda batch: batch[..., None], r"float64 of shape \(\d+, 4, 4\).*shape \(1, 4, 4, 1\)"),
    ],
)
def test_a_function_must_treat_real_batches_as_it_treats_zeros(for_zeros, message):
    lazy = numcol.map_patches(lambda b: b if b.any() else for_zeros(b), da.ones((16, 16), chunks=8), 4)
    with pytest.raises(ValueError, match=message):
        lazy.compute()


def test_a_given_dtype_holds_whatever_the_function_returns():
    image = da.ones((16, 16), chunks=8)
    lazy = numcol.map_patches(lambda b: b / 2 if b.any() else b.astype(np.uint8), image, 4, dtype="float32")
    assert_same_values(computed(lazy), np.full((16, 16), 0.5, np.float32))


@pytest.mark.parametrize(("stride", "before"), [(2, 10**9), (7, 10**9), (10**9, 10**9 - 9), (10**9, 50)])
def test_patches_wholly_in_the_padding_are_never_cut(stride, before):
    image, options = np.arange(1.0, 25), {"stride": stride, "padding": [(before, 10**9)]}
    lazy = numcol.map_patches(np.negative, da.from_array(image, chunks=5), 4, **options)
    covered = (np.arange(24) + before) % stride < 4
    assert_same_values(computed(lazy), np.where(covered, -image, 0))


def test_later_changes_to_a_weight_do_not_reach_the_tasks():
    weight = KERNEL.copy()
    lazy = numcol.conv(da.ones((4, 4), dtype="float32", chunks=2), weight)
    weight[:] = 0
    assert lazy.compute().tolist() == [[9, 9], [9, 9]]


LAZY_CALLS = [
    lambda image, **options: numcol.im2col(image, 3, **options),
    lambda image, **options: numcol.col2im(image, 15, 8, **options),
    lambda image, **options: numcol.conv(image, KERNEL, **options),
    lambda image, **options: numcol.map_patches(np.negative, image, 4, **options),
]


@pytest.mark.parametrize("call", LAZY_CALLS)
def test_the_backend_of_the_call_goes_with_the_tasks(call, monkeypatch):
    image = np.ones((8, 8), np.float32)
    expected = call(image)
    monkeypatch.setenv("NUMCOL_BACKEND", "none that exists")
    with numcol.use_backend("cpu"):
        lazy = call(da.from_array(image, chunks=4))
    assert_same_values(lazy.compute(), expected)


@pytest.mark.parametrize("call", LAZY_CALLS)
def test_arguments_are_checked_at_once(call):
    image = untouchable()
    with pytest.raises(TypeError, match="out cannot receive a lazy result"):
        call(image, out=np.empty((8, 8), np.float32))
    for name, value in ("backend", "tpu"), ("pad_mode", "mirror"), ("layout", "NCHW"), ("stride", 0):
        with pytest.raises(ValueError, match=name):
            call(image, **{name: value})
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        call(image[image[:, 0] > 0])
    with pytest.raises(TypeError, match="plain NumPy chunks"):
        call(da.ma.masked_array(da.ones((8, 8))))


def test_weights_and_operands_are_checked_at_once():
    image = untouchable()
    with pytest.raises(ValueError, match="weights must have the window's shape"):
        numcol.col2im(image, 15, 8, weights=np.ones(3))
    with pytest.raises(ValueError, match="weights must have the window's shape"):
        numcol.map_patches(np.negative, image, 4, weights=KERNEL)
    with pytest.raises(ValueError, match="must broadcast"):
        numcol.conv(image, KERNEL, epilogue=add_scaled, operands=(image, 1.0))


@pytest.mark.parametrize(
    "call",
    [
        lambda lazy: numcol.Conv(lazy),
        lambda lazy: numcol.col2im(untouchable((64, 1)), (8, 8), 8, weights=lazy),
    ],
)
def test_what_cannot_be_lazy_is_refused(call):
    with pytest.raises(TypeError, match=r"must be in memory.*compute\(\)"):
        call(untouchable())


def test_importing_numcol_does_not_import_dask():
    code = "import sys, numcol; print('dask' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
