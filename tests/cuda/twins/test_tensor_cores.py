"""`ldmatrix`, `mma` and `wgmma`. The layouts here are the manual's formulas, element by element."""

import functools

import numpy as np
import pytest

from numcol.core.dtypes import named
from numcol.cuda.primitives import tensor_cores, vectors
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, unrolled
from numcol.cuda.primitives.shared import store_row
from numcol.cuda.primitives.tensor_cores import load_word
from numcol.cuda.twins import Fault
from numcol.jit.primitives import inlined
from tests.support.cuda import probes
from tests.support.cuda.probes import Probe, number, swizzle

FACTORS = [
    ("float16",) * 2, ("bfloat16",) * 2, ("float32",) * 2, ("float8_e4m3fn",) * 2, ("float8_e5m2",) * 2,
    ("int8", "int8"), ("uint8", "int8"),
]  # fmt: skip
A_AT, B_AT, OUT_AT = 0, 16 << 10, 48 << 10


def sums_dtype(names):
    return np.dtype("int32" if "int8" in names[0] else "float32")


def draw(rng, shape, name):
    return rng.integers(*{"uint8": (0, 256), "int8": (-128, 128)}.get(name, (-4, 5)), shape).astype(
        named(name)
    )


def sums_writer(dtype, count):
    encode, store = vectors.encoder(dtype, dtype, count), vectors.accesses(4, 4).store_shared
    new_units = vectors.unit_registers(4, count)

    @inlined(dtype, count)
    def write(sums, thread):
        units = new_units()
        encode(sums, units)
        for index in unrolled(i32(count) >> 2):
            store(units, index * 4, OUT_AT + (thread * count + index * 4) * 4)

    return write


def sums_matrix(shared, dtype, threads, columns):
    fragments = shared[OUT_AT:].view(dtype)[: threads * columns // 2].reshape(threads, -1)
    sums = np.empty((threads // 2, columns), dtype)
    for (thread, index), value in np.ndenumerate(fragments):
        warp, group, member = thread // 32, thread % 32 >> 2, thread % 4
        sums[16 * warp + group + 8 * (index >> 1 & 1), 8 * (index >> 2) + 2 * member + (index & 1)] = value
    return sums


def a_fragments(a):
    """Four words for each thread."""
    each, words = 4 // a.itemsize, []
    for thread, register in np.ndindex(2 * len(a), 4):
        row = thread // 32 * 16 + (thread % 32 >> 2) + 8 * (register & 1)
        words.append(a[row, (thread % 4 + 4 * (register >> 1)) * each :][:each])
    return np.concatenate(words).view(np.uint8)


def b_fragments(b):
    each = 4 // b.itemsize
    words = [b[lane >> 2, (lane % 4 + 4 * register) * each :][:each] for lane, register in np.ndindex(32, 2)]
    return np.concatenate(words).view(np.uint8)


def ldmatrix_probe(transposed):
    load, new_words = tensor_cores.matrix_loader(transposed), registers(Int32, 4)

    def body(table, thread):
        words = new_words()
        load(words, 0, load_word(1024 + thread * 4) + number(table, 0))
        for index in unrolled(2):
            store_row(2048 + thread * 32 + index * 16, 0, words[2 * index], words[2 * index + 1])

    return Probe(body, 32, (7, 5))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(run, transposed, rng):
    shared, lines = rng.integers(0, 2**15, 1536, np.uint16), rng.permutation(64)[:32]
    shared[512:576] = (16 * lines).astype(np.uint32).view(np.uint16)
    matrices = shared[:512].reshape(64, 8)[lines].reshape(4, 8, 8)
    loaded = run(ldmatrix_probe(transposed), shared, [0])[2048:].view(np.uint16).reshape(32, 2, 8)[..., 4:]
    for (lane, matrix, half), value in np.ndenumerate(loaded.reshape(32, 4, 2)):
        at = lane >> 2, lane % 4 * 2 + half
        assert value == matrices[matrix][at[::-1] if transposed else at]


@functools.cache
def mma_probe(names, capability=(8, 9)):
    product, dtype = tensor_cores.warp_product(tuple(map(named, names))), sums_dtype(names)
    new_words, new_sums, write = (
        registers(Int32, 4),
        vectors.number_registers(dtype, 4),
        sums_writer(dtype, 4),
    )

    def body(table, thread):
        a, b, sums = new_words(), new_words(), new_sums()
        for turn in unrolled(2):
            for index in unrolled(4):
                a[index] = load_word(A_AT + turn * 512 + thread * 16 + index * 4)
                b[index] = load_word(B_AT + turn * 256 + thread * 8 + (index & 1) * 4)
            product(sums, 0, a, 0, b, 0)
        write(sums, thread)

    return Probe(body, 32, capability)


def two_products(run, probe, names, a, b):
    shared = np.zeros(OUT_AT + 512, np.uint8)
    shared[A_AT:][:1024] = np.concatenate([*map(a_fragments, a)])
    shared[B_AT:][:512] = np.concatenate([*map(b_fragments, b)])
    return sums_matrix(run(probe, shared), sums_dtype(names), 32, 8)


@pytest.mark.parametrize("names", FACTORS, ids="-".join)
def test_mma(run, names, rng):
    a, b = (
        draw(rng, (2, rows, 32 // named(name).itemsize), name)
        for rows, name in zip((16, 8), names, strict=True)
    )
    expected = np.einsum("trd,tcd->rc", a.astype(float), b.astype(float))
    np.testing.assert_array_equal(two_products(run, mma_probe(names), names, a, b), expected)


def test_sums_round_towards_zero_and_tf32_drops_bits(run):
    a, b = np.zeros((2, 16, 8), np.float32), np.zeros((2, 8, 8), np.float32)
    b[:, :, 0], a[:, :3, 0] = 1, [[2**24, -(2**24), 1 + 2**-10 + 2**-11 + 2**-12], [3, -3, 0]]
    sums = two_products(run, mma_probe(FACTORS[2]), FACTORS[2], a, b)
    assert sums[:3, 0].tolist() == [2**24 + 2, -(2**24) - 2, 1 + 2**-10]


@inlined()
def _nothing():
    pass


def wgmma_probe(names, columns, span, transposed=False, in_registers=False, without=""):
    """Two products. The first replaces the sums, and the second takes both factors so many chunks on."""
    product = tensor_cores.warpgroup_product(
        tuple(map(named, names)), columns, (transposed,) * 2, in_registers
    )
    dtype, count, describe = (
        sums_dtype(names),
        columns // 2,
        tensor_cores.describer(span, 32 * span if transposed else 16),
    )
    new_words, new_sums = registers(Int32, 8), vectors.number_registers(dtype, count)
    write, fence_operands, fence_words = (
        sums_writer(dtype, count),
        tensor_cores.fence_operands(dtype, count),
        tensor_cores.fence_operands(None, 8),
    )
    fence, wait = (
        _nothing if name == without else getattr(tensor_cores, name) for name in ("fence", "wait_for_all")
    )
    one = dtype.type(1)

    def from_registers(table, thread):
        a, b, sums = new_words(), describe(i32(B_AT)), new_sums()
        for index in unrolled(8):
            a[index] = load_word(A_AT + (index >> 2) * 2048 + thread * 16 + (index & 3) * 4)
        fence_words(a)
        fence()
        product(sums, 0, a, 0, b, False)
        product(sums, 0, a, 4, b + number(table, 1), True)
        tensor_cores.commit()
        wait()
        fence_operands(sums)
        write(sums, thread)

    def from_shared(table, thread):
        a, b, sums = describe(number(table, 0)), describe(i32(B_AT)), new_sums()
        sums[0] = one
        fence_operands(sums)
        fence()
        product(sums, 0, a, 0, b, False)
        product(sums, 0, a, number(table, 1), b + number(table, 1), True)
        tensor_cores.commit()
        wait()
        fence_operands(sums)
        write(sums, thread)

    return Probe(from_registers if in_registers else from_shared, 128, publishes=without != "publish")


def lay(shared, at, lines, span):
    """Lines of `span` bytes, one after another."""
    raw = np.ascontiguousarray(lines).view(np.uint8).reshape(-1)
    shared[swizzle(at + np.arange(raw.size), span)] = raw


def check_wgmma(
    run, rng, names, columns, span, first_line=0, transposed=False, in_registers=False, without=""
):
    itemsize, shared = named(names[0]).itemsize, np.zeros(OUT_AT + 256 * columns, np.uint8)
    a, b = (draw(rng, (rows, 64 // itemsize), name) for rows, name in zip((64, columns), names, strict=True))
    for at, matrix in (A_AT + first_line * span, a), (B_AT, b):
        if transposed:  # panels of 32 lines, each of which holds one depth
            lines = matrix.reshape(-1, span // itemsize, 32).transpose(0, 2, 1)
        elif span == 32:  # the second slice follows the first
            lines = (
                np.pad(matrix.view(np.uint8), [(0, 128 - len(matrix)), (0, 0)])
                .reshape(128, 2, 32)
                .swapaxes(0, 1)
            )
        else:
            lines = np.pad(matrix.view(np.uint8), [(0, 0), (0, span - 64)])
        lay(shared, at, lines, span)
    if in_registers:
        shared[A_AT:][:4096] = np.concatenate([*map(a_fragments, np.hsplit(a, 2))])
    second = 16 * span if transposed else 128 * 32 if span == 32 else 32
    probe = wgmma_probe(names, columns, span, transposed, in_registers, without)
    sums = sums_matrix(
        run(probe, shared, [A_AT + first_line * span, second >> 4]), sums_dtype(names), 128, columns
    )
    np.testing.assert_array_equal(sums, a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize("names", FACTORS, ids="-".join)
def test_wgmma(run, names, rng):
    check_wgmma(run, rng, names, 96, 128)


@pytest.mark.parametrize(("span", "first_line"), [(128, 3), (64, 0), (64, 5), (32, 0), (32, 7)])
def test_wgmma_with_each_swizzle_from_any_line(run, span, first_line, rng):
    check_wgmma(run, rng, FACTORS[0], 32, span, first_line)


@pytest.mark.parametrize("columns", [64, 256])
def test_wgmma_of_transposed_factors(run, columns, rng):
    check_wgmma(run, rng, FACTORS[1], columns, 128, transposed=True)


def test_wgmma_from_registers(run, rng):
    check_wgmma(run, rng, FACTORS[2], 64, 128, in_registers=True)


on_twin = functools.partial(probes.run, False)


@pytest.mark.parametrize(
    ("without", "error"), [("fence", Fault), ("wait_for_all", Fault), ("publish", AssertionError)]
)
def test_the_twin_of_wgmma_needs_its_fences_and_its_wait(without, error, rng):
    with pytest.raises(error):
        check_wgmma(on_twin, rng, FACTORS[0], 32, 128, without=without)


@pytest.mark.parametrize(
    ("names", "columns", "transposed"),
    [
        (FACTORS[0], 12, False),
        (FACTORS[0], 264, False),
        (FACTORS[5], 40, False),
        (FACTORS[2], 64, True),
        (("float16", "bfloat16"), 64, False),
    ],
)
def test_wgmma_has_only_the_manuals_forms(names, columns, transposed):
    with pytest.raises(Fault):
        tensor_cores.warpgroup_product(tuple(map(named, names)), columns, (False, transposed), False)


@pytest.mark.parametrize(("names", "capability"), [(FACTORS[0], (7, 5)), (FACTORS[3], (8, 6))])
def test_an_older_twin_lacks_mma(names, capability):
    with pytest.raises(Fault, match="compute capability"):
        on_twin(mma_probe(names, capability), np.zeros(OUT_AT + 512, np.uint8))


def test_a_newer_twin_lacks_wgmma():
    with pytest.raises(Fault, match=r"9\.0"):
        on_twin(Probe(lambda table, thread: tensor_cores.fence(), 128, (12, 0)), np.zeros(16, np.uint8))


@pytest.mark.parametrize(("shift", "complaint"), [(8, "aligned"), (3072, "not in")])
def test_the_twin_of_ldmatrix_checks_its_rows(shift, complaint):
    with pytest.raises(Fault, match=complaint):
        on_twin(ldmatrix_probe(False), np.zeros(3072, np.uint8), [shift])
