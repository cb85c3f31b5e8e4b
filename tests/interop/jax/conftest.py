import pytest

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """XLA's optimisations of its own code would take most of the time."""
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("gpu"))
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """JAX's default device. Its own products must not be TF32's, since they are the reference."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
        request.getfixturevalue("jax")
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
