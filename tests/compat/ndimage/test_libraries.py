"""The same calls on other libraries' arrays, which come back as they went in."""

import numpy as np
import pytest

from numcol.compat import ndimage
from tests.support.compat.ndimage_cases import Case, draw, random_image
from tests.support.gpu_arrays import adapter

pytestmark = pytest.mark.filterwarnings("ignore:generic_filter")
CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]) / 4
IMAGE = random_image(np.random.default_rng(0), (20, 40), "float32")
HOLED = np.where(IMAGE > 190, np.nan, IMAGE)
CONSTANT = {"mode": "constant", "cval": -0.5}
# One for each kind of step.
CASES = {
    "separable": Case("gaussian_filter", IMAGE, {"sigma": 1, "mode": ("wrap", "mirror")}),
    "dense": Case("convolve", IMAGE, {"weights": CROSS + 0.1, "origin": (1, 0)} | CONSTANT),
    "zeros": Case("correlate", HOLED, {"weights": CROSS}),
    "many zeros": Case("correlate", IMAGE, {"weights": np.eye(9) / 9}),
    "complex": Case("correlate", IMAGE, {"weights": CROSS * 1j}),
    "cast": Case("uniform_filter", abs(IMAGE).astype(np.uint8), CONSTANT),
    "rank": Case("median_filter", IMAGE, {"size": 2}),
    "compiled": Case(
        "generic_filter", IMAGE, {"function": lambda buffer: buffer[0] + buffer.sum(), "size": 2}
    ),
    "jitted": Case("generic_filter", IMAGE, {"function": lambda buffer: np.sort(buffer)[1], "size": 2}),
    "python": Case(
        "generic_filter", IMAGE, {"function": lambda buffer, _={}: buffer[1], "size": (3, 2)} | CONSTANT
    ),
    "many axes": Case("maximum_filter1d", IMAGE.reshape(2, 2, 5, 1, 2, 4, 5), {"size": 3, "axis": 2}),
    "no axes": Case("uniform_filter", np.array(3, np.float32), {}),
    "empty": Case("uniform_filter", IMAGE[:0], {}),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_tensors(case):
    torch = pytest.importorskip("torch")
    result = case.run(torch.from_numpy(case.image))
    case.check(result.numpy())
    out = torch.zeros_like(result)
    assert case.run(torch.from_numpy(case.image), output=out) is out
    case.check(out.numpy())


@each_case
def test_jax_arrays(case):
    jax = pytest.importorskip("jax")
    result = case.run(jax.device_put(case.image, jax.devices("cpu")[0]))
    assert isinstance(result, jax.Array)
    case.check(result)


@each_case
def test_dask_arrays_stay_lazy(case):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        result = case.run(da.from_array(case.image, chunks=(12, 25) if case.image.ndim == 2 else 3))
    case.check(result.compute())
    with pytest.raises(TypeError, match="lazy result"):
        case.run(da.from_array(case.image), output=np.zeros(result.shape, result.dtype))


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "maximum_filter", "correlate"])
def test_gradients(name):
    torch = pytest.importorskip("torch")
    image = torch.tensor(IMAGE[:4, :5], dtype=torch.float64, requires_grad=True)
    window = CROSS if name == "correlate" else 2
    assert torch.autograd.gradcheck(lambda x: getattr(ndimage, name)(x, window, **CONSTANT), image)


@pytest.mark.parametrize(("name", "shape"), [("convolve", (2, 3)), ("correlate1d", (4,))])
def test_weights_get_their_gradient(rng, name, shape):
    torch = pytest.importorskip("torch")
    case = Case(name, IMAGE[:4, :5].astype(float), {"weights": rng.random(shape), "origin": -1})
    given = [torch.tensor(each, requires_grad=True) for each in (case.image, case.options["weights"])]
    case.check(case.run(given[0], weights=given[1]).detach())
    assert torch.autograd.gradcheck(lambda image, weights: case.run(image, weights=weights), given)


def test_a_zero_weight_hides_a_nan_from_the_gradient():
    torch = pytest.importorskip("torch")
    result = CASES["zeros"].run(image := torch.tensor(HOLED, requires_grad=True))
    CASES["zeros"].check(result.detach())
    result.nansum().backward()
    assert image.grad.isfinite().all() and image.grad.any()


def test_a_graph_is_never_lost_silently():
    torch = pytest.importorskip("torch")
    tracked = torch.ones(3, requires_grad=True)
    for call in (
        lambda: ndimage.median_filter(tracked, 3),
        lambda: ndimage.generic_filter(tracked, lambda buffer, _={}: 0, 3),
        lambda: ndimage.correlate(np.ones(3), tracked),
        lambda: ndimage.gaussian_filter(torch.ones(3), tracked[0]),
    ):
        with pytest.raises(ValueError, match="requires grad"):
            call()


def test_under_torch_compile():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(
        lambda x: ndimage.uniform_filter(x * 2, 3, output=torch.float64) / 2, backend="eager"
    )
    np.testing.assert_allclose(compiled(torch.from_numpy(IMAGE)), ndimage.uniform_filter(IMAGE, 3), atol=1e-4)


@each_case
def test_gpu_arrays(gpu, library, case):
    result = case.run(image := library.put(case.image))
    assert type(result) is type(image) and library.place(result) == library.place(image)
    case.check(library.get(result))


@pytest.mark.parametrize("kind", ["separable", "dense", "zeros", "python", "many axes"])
def test_a_gpu_array_may_be_its_own_output(gpu, mutable, kind):
    image = mutable.put(CASES[kind].image)
    assert CASES[kind].run(image, output=image) is image
    CASES[kind].check(mutable.get(image))


@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls_with_weights_on_the_gpu(gpu, request, rng, name):
    cupy = adapter(request, "cupy")
    for _ in range(4):
        case = draw(rng, name, longest=60)
        windows = {
            key: cupy.put(each) for key, each in case.options.items() if key in ("weights", "footprint")
        }
        case.check(cupy.get(case.run(cupy.put(case.image), **windows)))


def test_gradients_on_the_gpu(gpu, torch):
    image = torch.tensor(IMAGE[:4, :5], dtype=torch.float64, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ndimage.correlate(ndimage.gaussian_filter(x, 1), CROSS), image)
