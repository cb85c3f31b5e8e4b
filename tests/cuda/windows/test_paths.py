"""Each GPU path for functions of windows on its own, real or simulated."""

import dataclasses

import numpy as np
import pytest

import numcol
from numcol.cuda import paths, simulator
from numcol.cuda.windows import boxes, direct, footprints, tiled
from numcol.runtime import dispatch
from tests.ops.windows.test_gradient import check as check_gradient
from tests.support import windows_reference as reference
from tests.support.cases import pick
from tests.support.windows_reference import Call

pytestmark = pytest.mark.parametrize("backend", ["simulator", "cuda"])
MONOIDS = reference.REDUCTIONS[:6]


@pytest.fixture(autouse=True)
def _needs_its_backend(backend, request):
    if backend == "cuda":
        request.getfixturevalue("gpu")


@pytest.fixture
def force(monkeypatch):
    """`force(path)` leaves only that path, and returns the list of the launches that it makes."""
    made = []

    def only(path):
        def record(*arguments):
            schedule = path(*arguments)
            made.extend(schedule.launches)
            return schedule

        for name in ("reduce_windows", "map_windows"):
            monkeypatch.setitem(paths.PATHS, name, [record])
        dispatch.forget_plans()
        return made

    # Tiny tiles, with a new GPU's instructions.
    monkeypatch.setattr(simulator.Simulator, "limits", simulator.LIMITS._replace(capability=(9, 0)))
    monkeypatch.setattr(footprints, "_LEAST_TAPS", 0)
    yield only
    dispatch.forget_plans()


def scaled(shape, simulated):
    """A real GPU gets more rows, and longer ones that are aligned alike."""
    if simulated:
        return shape
    *outer, last = shape
    return (
        (outer[0] * 61, *outer[1:], last + 16 * (1600 // np.prod(outer).item() + 1))
        if outer
        else (last + 2**20,)
    )


def instructions(launches):
    phases = [phase for launch in launches for phase in launch.variant.constants[0]]
    return {node.detail.name for phase in phases for node in phase.nodes if node.op == "ptx"}


def store_bytes(launch):
    nodes = launch.variant.constants[0][-1].nodes
    return max(sum(value.dtype.itemsize for value in node.args[2:]) for node in nodes if node.op == "store")


def same(layout, pad_mode="constant", **options):
    return {"layout": layout, "padding": "same", "pad_mode": pad_mode, **options}


@pytest.mark.parametrize(
    ("path", "reductions"),
    [
        (direct.any_windows, reference.REDUCTIONS),
        (tiled.schedule, reference.REDUCTIONS),
        (boxes.schedule, MONOIDS),
    ],
    ids=["direct", "tiled", "boxes"],
)
def test_random_calls(path, reductions, backend, simulated, force, rng):
    made, fixed = force(path), {"footprint": None} if path is boxes.schedule else {}
    sizes = {"most": 120, "least": 64, "longest": 4} if simulated else {"most": 10**6, "least": 10**4}
    for turn in range(8 if simulated else 32):
        call = reference.draw(rng, reduce=reductions[turn % len(reductions)], **sizes, **fixed)
        call.run(rng, backend, 1 << 18)
    assert len(made) >= 4


# With the bytes of the widest store, and an instruction that it must have.
VECTORS = [
    (Call((7, 32), "uint8", (3, 3), "median", same("HW", "reflect")), 16, "min.u16x2"),
    (Call((7, 32), "int8", (2, 5), "min", same("HW", pad_value=-3)), 16, "min.s16x2"),
    (Call((5, 16), "int16", (3, 3), "max", same("HW", "wrap")), 16, "max.s16x2"),
    (Call((5, 16), "float32", (3, 3), "median", same("HW", "edge"), "non-finite"), 16, "max.NaN.f32"),
    (Call((9, 32), "float16", (3, 3), "max", same("HW", stride=2), "non-finite"), 16, "max.NaN.f16x2"),
    (Call((4, 5, 16), "bfloat16", (3, 3), "min", same("HWC"), "non-finite"), 16, "min.NaN.bf16x2"),
    (Call((4, 16, 3), "uint8", (3, 3), "mean", same("HWC", "symmetric", dtype="uint8")), 16, "prmt.b32"),
    (Call((5, 16), "float64", (3, 4), "sum", same("HW", pad_value=1.1)), 16, "mul.hi.u32"),
    (Call((5, 16), "uint16", (3, 3), "mean", same("HW", dtype="float32")), 16, "prmt.b32"),
    (Call((9, 32), "uint8", (3, 3), "max", {"layout": "HW"}), 2, "max.u16x2"),
    (Call((9, 17), "uint16", (3, 3), "var", same("HW", dtype="float32")), 4, "mul.hi.u32"),
    (Call((203,), "uint16", (5,), "quantile", same("W", "reflect", q=0.25)), 16, "min.u16x2"),
]


@pytest.mark.parametrize(("call", "stored", "instruction"), VECTORS, ids=map(str, range(len(VECTORS))))
def test_small_windows_move_in_vectors(call, stored, instruction, backend, simulated, force, rng):
    made, shape = force(direct.any_windows), scaled(call.shape, simulated)
    if call.options["layout"] == "HWC" and not simulated:
        shape = 300, 512, call.shape[-1]
    image = reference.draw_image(rng, shape, call.source, call.data)  # aligned, unlike `Call.run`'s
    result = numcol.reduce_windows(image, call.kernel_size, call.reduce, backend=backend, **call.options)
    at = dataclasses.replace(call, shape=shape).windows.sample(rng, 1 << 18)
    reference.check(result, image, call.kernel_size, call.reduce, at=at, **call.options)
    assert store_bytes(made[0]) == stored
    assert instruction in instructions(made) or not simulated  # an older GPU lacks some


# With the number of phases in the simulator.
BOXES = [
    (Call((150,), "float32", (41,), "mean", same("W"), "non-finite"), 4),  # the totals of runs
    (Call((40, 3), "uint8", (27,), "var", same("WC", "reflect")), 4),  # of interleaved channels
    (Call((50, 3), "float32", (39, 2), "max", same("HW", "wrap"), "non-finite"), 3),  # a loop over the core
    (
        Call((21, 38), "float32", (3, 4), "var", same("HW"), "offset"),
        3,
    ),  # inner tiles, and counts in the others
    (Call((13, 17), "float64", (5, 5), "std", same("HW", skipna=True, stride=(2, 3)), "non-finite"), 3),
    (Call((5, 6, 7), "int16", (3, 2, 3), "sum", same("DHW", "edge", dilation=(1, 2, 2))), 4),
    (Call((4, 5, 16), "float16", (3, 3), "min", same("HWC")), 2),  # no pass along the rows
    (Call((12, 13), "float32", (4, 5), "max", same("HW", return_indices=True), "ties", strided=True), 3),
    (Call((12, 13), "float32", (3, 3), "min", same("HW", "reflect", return_indices=True), "non-finite"), 3),
    (Call((30, 3), "uint32", (6,), "min", same("WC", return_indices=True, dilation=2)), 3),
]


@pytest.mark.parametrize(("call", "phases"), BOXES, ids=map(str, range(len(BOXES))))
def test_every_form_of_boxes(call, phases, backend, simulated, force, rng):
    made = force(boxes.schedule)
    shape = (
        call.shape
        if simulated
        else tuple(
            size * (1 if letter == "C" else 23)
            for size, letter in zip(call.shape, call.options["layout"], strict=True)
        )
    )
    for grown in (1,) if simulated else (1, 9):
        kernel = tuple(size * grown for size in call.kernel_size)
        dataclasses.replace(call, shape=shape, kernel_size=kernel).run(rng, backend, 1 << 19)
    assert len(made[0].variant.constants[0]) == phases or not simulated


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_a_nan_beats_an_infinity_and_zeros_tie(reduce, backend, force):
    made, row = (
        force(boxes.schedule),
        [np.inf, -np.inf, -np.nan, np.inf, -np.inf, np.nan, 0.0, -0.0, 0.0, -0.0],
    )
    image = np.array(row, np.float32)
    result = numcol.reduce_windows(image, 3, reduce, return_indices=True, backend=backend)
    assert result[1].tolist() == [2, 2, 2, 5, 5, 5, 6, 7] and made


@pytest.mark.parametrize("reduce", MONOIDS)
def test_footprints_by_their_runs(reduce, backend, simulated, force, rng):
    made = force(footprints.schedule)
    for turn in range(1 if simulated else 4):
        kernel, shape = ((7, 5), (11, 12, 2)) if simulated else ((31, 12), (400, 333, 2))
        mask = reference.disk(kernel) & (rng.random(kernel) < 0.95)
        options = same("HWC", pick(rng, ["constant", "reflect"]), footprint=mask, stride=(1, 1 + turn % 2))
        options |= {"return_indices": reduce == "min", "skipna": reduce == "std"}
        source = "uint8" if reduce in ("sum", "var") else "float32"
        Call(shape, source, kernel, reduce, options, "non-finite").run(rng, backend, 1 << 19)
    assert made


@pytest.mark.parametrize(("source", "reduce"), [("uint8", "median"), ("float16", "sum"), ("float64", "max")])
def test_windows_that_loop_together(source, reduce, backend, simulated, force, rng):
    made, shape = force(tiled.schedule), (2, 7) if simulated else (300, 401)
    Call(shape, source, (5, 17), reduce, same("HW", "symmetric"), "spikes").run(rng, backend, 1 << 19)
    loads = [node for node in made[0].variant.constants[0][1].nodes if node.op == "load"]
    assert {node.dtype.name for node in loads} == {"uint32"}  # whole words


def brighter(w, least):
    count = 0
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            if w[i, j] > least:
                count += i + 2 * j
    return count


def walk(w, least):
    """Each window leaves the loop at a turn of its own."""
    j = 0
    while j < w.shape[1] - 1 and w[1, j] > least:
        j += 1
    return w[0, j] + j


@pytest.mark.parametrize("path", [direct.any_windows, tiled.schedule], ids=["direct", "tiled"])
@pytest.mark.parametrize(("function", "kernel"), [(brighter, (3, 3)), (brighter, (2, 19)), (walk, (2, 5))])
def test_a_function_of_ones_own(path, function, kernel, backend, simulated, force, rng):
    made, shape = force(path), (5, 16) if simulated else (600, 528)
    image, least = (
        rng.integers(100, size=shape).astype("float32"),
        rng.integers(40, size=shape[1]).astype("uint8"),
    )
    actual = numcol.map_windows(
        function, image, kernel, **same("HW", pad_value=50), operands=(least,), backend=backend
    )
    windows = reference.Windows(shape, kernel, **same("HW"))
    at = windows.sample(rng, 1 << 15)
    taps = reference.gathered(image, windows.pixels(at)[0], 50).reshape(-1, *kernel)
    assert actual.ravel()[at].tolist() == list(map(function, taps, least[at % shape[1]]))
    assert made


@pytest.mark.parametrize("path", [direct.any_windows, tiled.schedule], ids=["direct", "tiled"])
def test_only_a_window_that_exists_can_fault(path, backend, force):
    made, image = force(path), np.zeros((11, 12), np.int32)

    def indirect(w):
        return w[w[0, 0], 1]

    image[-1, -1] = 9  # under no window's first tap
    assert not numcol.map_windows(indirect, image, (3, 3), backend=backend).any()
    image[8, 9] = 9
    with pytest.raises(IndexError, match="outside"):
        numcol.map_windows(indirect, image, (3, 3), backend=backend)
    assert made


@pytest.mark.parametrize(
    ("shape", "kernel", "reduce", "options"),
    [
        ((8, 16), (3, 3), "max", {"layout": "HW", "stride": 2, "padding": 1}),
        ((6, 4, 4), (2, 2), "mean", {"layout": "HWC", "stride": 2}),
        ((9, 12), (4, 3), "mean", {"layout": "HW", "stride": 3, "padding": 1}),
        ((6, 8), (5, 7), "min", {"layout": "HW", "padding": 2}),
    ],
)
def test_gradients(shape, kernel, reduce, options, backend, simulated, rng):
    shape = shape if simulated else (shape[0] * 64, shape[1] * 64, *shape[2:])
    image = reference.draw_image(rng, shape, "float32", "ties")
    check_gradient(rng, image, kernel, reduce, backend, dtype="float32", **options)
