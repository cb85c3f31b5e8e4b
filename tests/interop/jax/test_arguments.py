"""Dtypes, what a trace freezes, and what it refuses."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numcol
from numcol.compat import ndimage
from tests.interop.jax.checks import assert_close, whole


@pytest.mark.parametrize("x64", [False, True])
def test_default_dtypes_follow_the_64_bit_mode(x64, device):
    with jax.enable_x64(x64):
        image = jnp.array([255, 3, 255, 7], "uint8")
        total = jax.jit(lambda x: numcol.reduce_windows(x, 3, "sum"))(image)
        assert (total.dtype, total.tolist()) == (image.sum().dtype, [513, 265])
        blurred = jax.jit(lambda x: numcol.conv(x, np.array([0.5, 0.5])))(image)
        assert (blurred.dtype, blurred.tolist()) == (jnp.ones(1).dtype, [129, 129, 131])
        for run in jax.jit, lambda function: function:
            _, indices = run(lambda x: numcol.reduce_windows(x, 2, "max", return_indices=True))(image)
            assert (indices.dtype, indices.tolist()) == (jnp.arange(1).dtype, [0, 2, 2])
        gradient = jax.grad(lambda w: numcol.conv(image, w).sum())(jnp.ones(2))
        assert (gradient.dtype, gradient.tolist()) == (jnp.ones(1).dtype, [513, 265])


def test_values_keep_their_gradient_beside_their_indices(on_cpu):
    def pooled(image):
        values, indices = numcol.reduce_windows(image, 2, "max", return_indices=True)
        return values.sum(), indices

    gradient, indices = jax.grad(pooled, has_aux=True)(jnp.array([1.0, 3, 2]))
    assert (gradient.tolist(), indices.tolist()) == ([0, 2, 0], [1, 1])


def test_a_traced_python_number_promotes_as_one(device):
    image = jnp.ones(4, "bfloat16")
    value, gradient = jax.jit(jax.value_and_grad(lambda b: numcol.conv(image, image[:2], b).sum()))(0.5)
    assert (value.dtype, value, gradient) == (jnp.bfloat16, 7.5, 3)
    result = jax.jit(numcol.conv)(image, image[:2], 0.5)
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [2.5] * 3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float8_e4m3fn"])
def test_subnormal_numbers_are_not_flushed(dtype, on_cpu):
    image = (np.arange(4) * float(jnp.finfo(dtype).smallest_subnormal)).astype(dtype)
    result = jax.jit(lambda x: numcol.reduce_windows(x, 2, "sum"))(image)
    assert np.asarray(result).view(f"u{image.itemsize}").tolist() == [1, 3, 5]


def _ends(window):
    return window[0], window[-1] > 2


def test_a_function_of_windows_may_return_a_tuple(device):
    first, large = jax.jit(lambda x: numcol.map_windows(_ends, x, 2))(jnp.arange(4.0))
    assert (first.tolist(), large.tolist()) == ([0, 1, 2], [False, False, True])


def test_each_call_keeps_the_numbers_that_its_epilogue_had(device):
    def scaled(image):
        results, factor = [], None
        for factor in 2.0, 3.0:
            results.append(numcol.conv(image, image[:1], epilogue=lambda value: value * factor))  # noqa: B023
        return results

    jitted = jax.jit(jax.vmap(scaled))
    for _ in range(2):
        assert [each.tolist() for each in jitted(jnp.ones((1, 2)))] == [[[2, 2]], [[3, 3]]]


def test_concrete_arrays_inside_a_trace(device):
    image, layer = jnp.arange(4.0), numcol.Conv(jnp.ones(2), epilogue=lambda value, other: value + other)
    assert jax.jit(lambda: numcol.im2col(image, 2))().tolist() == [[0, 1, 2], [1, 2, 3]]
    assert jax.jit(lambda other: layer(image, other))(image[1:]).tolist() == [2, 5, 8]
    assert jax.jit(lambda i: numcol.im2col(image, 2, at=[[i], [0]]))(2).tolist() == [[2, 0], [3, 1]]


def test_a_fault_of_a_function_reaches_the_caller(device):
    jitted = jax.jit(lambda x: numcol.map_windows(lambda w: w[int(w[0])], x, 2))
    assert jitted(jnp.array([0.0, 1, 7])).tolist() == [0, 7]
    with pytest.raises(Exception, match="IndexError"):  # which JAX wraps in one of its own
        jitted(jnp.array([0.0, 5, 7])).block_until_ready()


def test_the_backend_is_the_one_in_force_while_tracing(on_cpu):
    def cut(image):
        with numcol.use_backend("simulator"):
            return numcol.map_windows(lambda w: np.sort(w)[0], image, 2)

    with pytest.raises(TypeError, match="func needs the CPU"):
        jax.jit(cut)(jnp.ones(3))


_REFUSED = [
    (lambda x: numcol.im2col(x, 1, out=np.ones((1, 4), "f4")), TypeError, "out cannot be written"),
    (lambda x: numcol.im2col(np.ones(4, "f4"), 1, out=x[None]), TypeError, "out cannot be written"),
    (lambda x: ndimage.uniform_filter(x, 2, output=np.ones(4, "f4")), TypeError, "out cannot be written"),
    (lambda x: numcol.map_patches(abs, x, 2), TypeError, "image is being traced.*map_patches"),
    (lambda x: numcol.map_patches(lambda batch: x[0] * batch, np.ones(4), 2), TypeError, "being traced"),
    (lambda x: numcol.Conv(x), TypeError, "weight is being traced"),
    (lambda x: numcol.im2col(x, 2, padding=1, pad_value=x[0]), TypeError, "pad_value is being traced"),
    (lambda x: numcol.reduce_windows(x, 2, "quantile", q=x[0]), TypeError, "q is being traced"),
    (lambda x: numcol.reduce_windows(x, 4, "sum", footprint=x), TypeError, "footprint is being traced"),
    (lambda x: ndimage.gaussian_filter(x, x[0]), TypeError, "sigma is being traced"),
    (lambda x: ndimage.correlate(x, x), TypeError, "weights is being traced"),
    (lambda x: numcol.conv(x, x, epilogue=lambda value: value * x), TypeError, "pass arrays in operands"),
    (lambda x: numcol.reduce_windows(x, 2, "median"), ValueError, "image is being differentiated"),
    (lambda x: numcol.conv(x, x, dtype="int32") * 1.0, ValueError, "dtype must be a float"),
    (lambda x: numcol.conv(x, x, dtype="float64"), TypeError, "jax_enable_x64"),
    (lambda x: numcol.im2col(x, 2, at=[[2**40]]), ValueError, "at has integers that need"),
    (lambda x: numcol.col2im(x[None], 4, 1, weights=[np.inf]), ValueError, "weights must be finite"),
    (lambda x: numcol.im2col(x, 2, backend="tpu"), ValueError, "backend must be"),
]


@pytest.mark.parametrize(("function", "error", "message"), _REFUSED)
def test_refusals(function, error, message, on_cpu):
    for run in lambda f: f, jax.jit:
        with pytest.raises(error, match=message):
            jax.grad(run(lambda x: function(x).sum()))(jnp.ones(4))


def test_packed_elements_are_refused():
    with pytest.raises(TypeError, match="image must have whole bytes"):
        jax.eval_shape(lambda image: numcol.im2col(image, 2), jax.ShapeDtypeStruct((4,), jnp.int4))


def test_another_librarys_array_is_refused_beside_a_tracer(on_cpu):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="image must be an array of JAX's or NumPy's"):
        jax.jit(lambda weight: numcol.conv(torch.ones(4), weight))(jnp.ones(2))


def test_many_threads_and_work_in_flight(device, rng):
    """The calls are large enough for Numba's pool, and XLA runs the two branches at once."""
    image, weight = whole(rng, (4, 16, 48, 48), (16, 16, 3, 3))

    def branches(conv):
        def step(_, x):
            return (conv(x + 1, weight) - conv(x, weight[::-1])) % 5

        return jax.jit(lambda x: jax.lax.fori_loop(0, 4, step, x))

    ours = branches(lambda x, w: numcol.conv(x, w, padding=1))
    expected = branches(lambda x, w: jnp.round(jax.lax.conv(x, w, (1, 1), "SAME")))(image)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for result in pool.map(ours, [jax.device_put(image, jax.devices(device)[0])] * 6):
            assert_close(result, expected, 0)


def test_sharded_arrays(python):
    code = """
        import jax, jax.numpy as jnp, numcol
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        image, weight = np.arange(96, dtype="f4").reshape(4, 2, 12) % 7, np.ones((3, 2, 2), "f4")
        ours, theirs = numcol.conv, lambda x, w: jax.lax.conv(x, w, (1,), "VALID")
        step = lambda conv: jax.value_and_grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))
        expected = jax.jit(step(theirs))(image, weight)
        for kind in AxisType.Auto, AxisType.Explicit:
            with jax.set_mesh(mesh := jax.make_mesh((2,), ("batch",), (kind,))):
                sharded = jax.device_put(image, NamedSharding(mesh, P("batch")))
                each = jax.shard_map(ours, in_specs=(P("batch"), P()), out_specs=P("batch"))
                for function in jax.jit(step(ours)), step(ours), jax.jit(step(each)):
                    jax.tree.map(np.testing.assert_array_equal, function(sharded, weight), expected)
        try:
            ours(sharded, weight)
        except ValueError as error:
            print(error)
    """
    assert "shard_map" in python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2)
