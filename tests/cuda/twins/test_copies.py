"""`cp.async`, mbarriers, TMA, and what the driver refuses."""

import functools
import itertools
import math

import numpy as np
import pytest

from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.records import Source
from numcol.cuda.primitives import tma, vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.primitives.shared import load_row, store_row
from numcol.cuda.primitives.tensor_cores import proxy_fence
from numcol.cuda.runtime import driver, memory
from numcol.cuda.twins import Fault
from numcol.cuda.twins.gpus import GPUS
from numcol.jit.tables import WEIGHTS
from tests.support.cases import pick, random_bits
from tests.support.cuda import probes
from tests.support.cuda.probes import MAP_AT, Probe, array_address, number, swizzle

on_twin = functools.partial(probes.run, False)


def refusal(on_gpu):
    return pytest.raises(RuntimeError, match="INVALID_VALUE") if on_gpu else pytest.raises(Fault)


def async_probe(size, pending):
    copy, wait = vectors.copier(size), vectors.copy_waiter(pending)

    def body(table, thread):
        for group in unrolled(2):
            at = (group * 32 + thread) * size
            copy(at, array_address(table) + 63 * size - at + number(table, 0), thread % 3 > 0)
            vectors.commit_copies()
        wait()

    return Probe(body, 32, (8, 0))


@pytest.mark.parametrize("size", [4, 8, 16])
def test_asynchronous_copies(run, size, rng):
    shared, array = random_bits(rng, (2, 64, size), np.uint8)
    expected = array[::-1] * (np.arange(64) % 32 % 3 > 0)[:, None]
    np.testing.assert_array_equal(run(async_probe(size, 0), shared, [0], array), expected.ravel())


def test_a_twins_copy_lands_only_when_it_is_awaited():
    landed = on_twin(async_probe(4, 1), np.zeros(256, np.uint8), [0], np.ones(256, np.uint8)).reshape(2, -1)
    assert [set(group) for group in landed] == [{0, 1}, {255}]


def test_a_twins_copy_must_be_aligned():
    with pytest.raises(IndexError, match="aligned"):
        on_twin(async_probe(16, 0), np.zeros(1024, np.uint8), [8], np.ones(2048, np.uint8))


def mailbox_probe():
    """One warp passes five rows to another, through one slot for each lane."""
    full, empty, slots, kept = 0, 8, 16, 1024

    def start(table):
        tma.create(full, number(table, 0))
        tma.create(empty, 32)

    def body(table, thread):
        lane = thread & 31
        for turn in rolled(5):
            if thread < 32:
                tma.wait(empty, 1 - (turn & 1))
                store_row(slots + lane * 16, 0, turn, lane)
                tma.arrive(full)
            else:
                tma.wait(full, turn & 1)
                _, sent, sender = load_row(slots + (31 - lane) * 16)
                store_row(kept + (turn * 32 + lane) * 16, 0, sent, sender)
                tma.arrive(empty)

    return Probe(body, 64, start=start)


def test_mbarriers(run):
    rows = run(mailbox_probe(), np.zeros(1024 + 5 * 512, np.uint8), [32])[1024:].view(np.int32).reshape(-1, 4)
    assert rows[:, 2:].tolist() == [[turn, 31 - lane] for turn in range(5) for lane in range(32)]


@pytest.mark.parametrize(("arrivals", "complaint"), [(33, "for ever"), (0, "from 1")])
def test_a_twin_tells_of_a_barrier_that_cannot_open(arrivals, complaint):
    with pytest.raises(Fault, match=complaint):
        on_twin(mailbox_probe(), np.zeros(4096, np.uint8), [arrivals])


BOX_AT = 1024


@functools.cache
def tma_probe(rank, windows):
    """Its numbers: where the box goes, its bytes, its first and last coordinates, the others, the offsets."""
    copy, new_numbers = tma.copier(rank, windows), registers(Int32, 3)

    def body(table, thread):
        middle, offsets = new_numbers(), new_numbers()
        for axis in unrolled(3):
            middle[axis], offsets[axis] = number(table, 4 + axis), number(table, 7 + axis)
        if thread == 0:
            tma.create(0, 1)
            proxy_fence()
            tma.expect(0, number(table, 1))
            copy(i32(MAP_AT), number(table, 0), i32(0), number(table, 2), middle, number(table, 3), offsets)
            tma.wait(0, 0)

    return Probe(body, 32)


ARRAY = Source(WEIGHTS)  # where a probe has its array


def draw_array(rng, rank):
    """Its rows are padded. Returns a map's first fields, the array, and the whole block."""
    itemsize, span = pick(rng, [1, 2, 4]), pick(rng, [32, 64, 128])
    shape = [int(rng.integers(1, 300 // itemsize)), *rng.integers(1, 9, rank - 1).tolist()]
    block = random_bits(rng, (*shape[:0:-1], 320 // itemsize), f"u{itemsize}")
    array = block[..., : shape[0]].T
    made = TensorMap(ARRAY, itemsize, array.shape, array.strides[1:], (span // itemsize,), (), span)
    return made, array, block


def check_box(run, rng, made, array, block, start, pixels, offsets=()):
    """`pixels` has the coordinates of each row that is copied, but for the first axis."""
    rows = np.zeros((len(pixels), made.box[0]), array.dtype)
    for row, column in np.ndindex(rows.shape):
        at = start[0] + column, *pixels[row]
        if all(0 <= index < size for index, size in zip(at, array.shape, strict=True)):
            rows[row, column] = array[at]
    place = BOX_AT + 128 * int(rng.integers(8))
    shared = random_bits(rng, (BOX_AT + 2048 + rows.nbytes,), np.uint8)
    numbers = place, rows.nbytes, start[0], start[-1], *[*start[1:-1], 0, 0, 0][:3], *offsets
    copied = run(tma_probe(array.ndim, bool(offsets)), shared, numbers, block, made)
    shared[swizzle(place + np.arange(rows.nbytes), made.swizzle)] = rows.view(np.uint8).ravel()
    np.testing.assert_array_equal(copied[BOX_AT:], shared[BOX_AT:], f"{made} from {start} by {offsets}")


def first_channel(rng, made):
    return int(rng.integers(-1, 12)) * 16 // made.itemsize


@pytest.mark.parametrize("rank", [2, 5])
def test_tiled_copies(run, rank, rng):
    for _ in range(20):
        made, array, block = draw_array(rng, rank)
        extents, steps = (
            rng.integers(1, 5 if rank > 2 else 40, rank - 1).tolist(),
            rng.integers(1, 3, rank - 1).tolist(),
        )
        start = [first_channel(rng, made), *(int(rng.integers(-1, size)) for size in array.shape[1:])]
        along = [
            range(at, at + extent, step) for at, extent, step in zip(start[1:], extents, steps, strict=True)
        ]
        pixels = [each[::-1] for each in itertools.product(*along[::-1])]
        made = made._replace(box=(*made.box, *extents), steps=(1, *steps))
        check_box(run, rng, made, array, block, start, pixels)


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_im2col_copies(run, rank, rng):
    for _ in range(20):
        made, array, block = draw_array(rng, rank)
        (*sizes, batch), count = array.shape[1:], int(rng.integers(1, 100))
        lower, steps, offsets = (rng.integers(*ends, rank - 2).tolist() for ends in ((-3, 2), (1, 4), (0, 5)))
        upper = [
            max(int(rng.integers(-3, 3)), low + 1 - size) for low, size in zip(lower, sizes, strict=True)
        ]
        along = [
            range(low, size + high, step)
            for low, size, high, step in zip(lower, sizes, upper, steps, strict=True)
        ]
        bases = (each[::-1] for each in itertools.product(range(batch + count), *along[::-1]))
        first = int(rng.integers(batch * math.prod(map(len, along))))
        bases = np.array([*itertools.islice(bases, first, first + count)])
        made = made._replace(box=(*made.box, count), steps=(1, *steps, 1), corners=(lower, upper))
        start = [first_channel(rng, made), *bases[0].tolist()]
        check_box(run, rng, made, array, block, start, (bases + np.array([*offsets, 0])).tolist(), offsets)


TILED = TensorMap(ARRAY, 2, (64, 300), (128,), (64, 8), (1, 1), 128)
WINDOWS = TensorMap(ARRAY, 2, (64, 300, 9, 2), (128, 38400, 345600), (64, 8), (1,) * 4, 128, ((0, 0), (0, 0)))
VOLUME = TensorMap(
    ARRAY, 2, (64, 40, 2, 2, 1), (128, 5120, 10240, 20480), (64, 8), (1,) * 5, 128, ((0,) * 3,) * 2
)


@pytest.mark.parametrize(
    ("base", "field", "accepted", "refused"),
    [
        (TILED, "source", Source(WEIGHTS, 16), Source(WEIGHTS, 8)),
        (TILED, "strides", (144,), (136,)),
        (TILED, "strides", (2**40 - 16,), (2**40,)),
        (TILED, "shape", (64, 2**32), (64, 2**32 + 1)),
        (TILED, "shape", (64, 1), (64, 0)),
        (TILED, "box", (64, 256), (64, 257)),
        (TILED, "box", (8, 1), (4, 1)),
        (TILED, "box", (64, 1), (72, 1)),
        (TILED, "swizzle", 128, 64),
        (TILED, "steps", (1, 8), (1, 9)),
        (WINDOWS, "source", Source(WEIGHTS, 16), Source(WEIGHTS, 8)),
        (WINDOWS, "box", (64, 1024), (64, 1025)),
        (WINDOWS, "box", (64, 8), (72, 8)),
        (WINDOWS, "steps", (1, 8, 8, 1), (1, 9, 1, 1)),
        (WINDOWS, "corners", ((-128, 0), (127, 0)), ((-129, 0), (0, 0))),
        (WINDOWS, "corners", ((127, 0), (-128, 0)), ((0, 0), (128, 0))),
        (WINDOWS, "corners", ((0, 4), (0, -4)), ((0, 5), (0, -4))),
        (VOLUME, "corners", ((-16, 0, 0), (15, 0, 0)), ((-17, 0, 0), (0, 0, 0))),
    ],
    ids=lambda value: f"{len(value.shape)}d" if isinstance(value, TensorMap) else str(value),
)
def test_the_edges_of_what_a_map_may_be(on_gpu, needs, base, field, accepted, refused):
    needs((9, 0))
    block = memory.DeviceBlock(1 << 20, driver.current_device()) if on_gpu else None

    def encode(value):
        made = base._replace(**{field: value})
        if not on_gpu:
            return made.simulated([0, 0, 256])
        with driver.using(driver.current_device()):
            return made.encode([0, 0, block.address])

    assert encode(accepted)
    with refusal(on_gpu):
        encode(refused)


@pytest.mark.parametrize(
    ("numbers", "complaint"),
    [
        ((1088, 1024), "aligned to 128"),
        ((3200, 1024), "not in"),
        ((1024, 1040), "for ever"),
        ((1024, 1024, 4), "multiple of 16"),
    ],
)
def test_the_twin_of_tma_checks_a_copy(numbers, complaint):
    with pytest.raises(Fault, match=complaint):
        on_twin(tma_probe(2, False), np.zeros(4096, np.uint8), numbers, np.zeros(38400, np.uint8), TILED)


def test_the_most_shared_memory(run, on_gpu):
    probe, most = Probe(lambda table, thread: None, 256), GPUS["9.0"].most_shared_bytes
    assert run(probe, np.ones(most, np.uint8)).all()
    with refusal(on_gpu):
        run(probe, np.ones(most + 16, np.uint8))


def test_the_table_has_this_gpus_shared_memory(gpu):
    real = driver.device(driver.current_device())
    listed = {each.capability: each.most_shared_bytes for each in GPUS.values()}
    if real.capability not in listed:
        pytest.skip("it cannot be simulated")
    assert listed[real.capability] == real.most_shared_bytes
