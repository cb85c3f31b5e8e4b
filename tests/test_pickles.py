"""`Conv` and `Window` survive pickling and copying, and the released version's pickles load."""

import copy
import functools
import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import numcol
from tests.support import conv_reference, pickles, reference
from tests.support.cases import assert_same_values
from tests.support.pickles import LAYERS, PROTOCOLS, WINDOWS, numbers


def released(protocol):
    return pickle.loads(Path(pickles.__file__).with_name(f"protocol{protocol}.pickle").read_bytes())


def round_trip(protocol, source=pickles.objects):
    return pickle.loads(pickle.dumps(source(), protocol))


SOURCES = {
    **{f"released, protocol {each}": functools.partial(released, each) for each in PROTOCOLS},
    **{f"protocol {each}": functools.partial(round_trip, each) for each in PROTOCOLS},
    "released and pickled again": lambda: round_trip(4, lambda: released(4)),
    "copy": lambda: {name: copy.copy(each) for name, each in pickles.objects().items()},
    "deepcopy": lambda: copy.deepcopy(pickles.objects()),
}


@pytest.fixture(scope="module", params=SOURCES.values(), ids=SOURCES)
def restored(request):
    return request.param()


@pytest.fixture(autouse=True)
def _nothing_to_compile():
    with numcol.use_backend("simulator"):
        yield


def exact(image, weight, bias=None, *, epilogue=None, compute_dtype=None, dtype="float32", **options):
    options = {name: value for name, value in options.items() if name not in ("backend", "fastmath")}
    weight = conv_reference.in_format(weight, compute_dtype) if compute_dtype else weight
    biases = [bias] if np.ndim(bias) else []
    sums = conv_reference.conv(image, weight, *biases, **{"layout": "HW"[-image.ndim :]} | options)
    sums = sums if bias is None or biases else sums + bias
    return (np.maximum(sums, 0) if epilogue == "relu" else sums).astype(dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_references_result(restored, name):
    shape, weight, bias, options = LAYERS[name]
    image, operands = numbers(*shape), []
    expected = exact(image, weight, bias, **options)
    if callable(options.get("epilogue")):
        operands = numbers(*expected.shape), 2.0
        expected = pickles.add_scaled(expected, *operands)
    assert type(restored[name]) is numcol.Conv
    assert_same_values(restored[name](image, *operands), expected)


def test_a_layer_keeps_its_backend(restored, monkeypatch):
    monkeypatch.setenv("NUMCOL_SIMULATE", "no such GPU")  # so the simulator refuses every call
    assert restored["cpu"](numbers(5)).shape == (4,)
    with numcol.use_backend("cpu"), pytest.raises(ValueError, match="NUMCOL_SIMULATE"):
        restored["simulator"](numbers(5))


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_is_equal_and_cuts_the_references_columns(restored, name):
    (kernel_size, options), window = WINDOWS[name], restored[name]
    fresh = numcol.Window(kernel_size, **options)
    assert (type(window), window, hash(window), repr(window)) == (
        numcol.Window,
        fresh,
        hash(fresh),
        repr(fresh),
    )
    image = numbers(5) if name == "one axis" else numbers(4, 5)
    options = options | {"padding": ((1, 2),)} if name == "one axis" else options
    expected = reference.im2col(image, kernel_size, layout="HW"[-image.ndim :], **options)
    assert_same_values(numcol.im2col(image, window), expected)


def test_subclasses_and_attributes_are_kept(restored):
    layer, window, image = restored["Conv subclass"], restored["Window subclass"], numbers(5)
    assert (type(layer), layer.scale) == (pickles.ScaledConv, 3)
    assert_same_values(layer(image), 3 * exact(image, numbers(2), 1.0, stride=2))
    assert (window, window.name) == (pickles.NamedWindow("blur", 3), "blur")
    assert restored["Conv with an attribute"].name == "stem"


def numcol_names(data):
    """What loading a pickle looks up in numcol."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "numcol":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return names


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_names_only_the_public_class(protocol):
    made = pickles.objects()
    made["cpu"](numbers(5))  # what a call leaves in the layer must stay out
    for names, public in (LAYERS, "numcol.convolution.Conv"), (WINDOWS, "numcol.window.Window"):
        for name in names:
            assert numcol_names(pickle.dumps(made[name], protocol)) == {public}, name
    assert numcol_names(pickle.dumps(made, protocol)) == {"numcol.convolution.Conv", "numcol.window.Window"}


def test_a_pickle_holds_no_private_attribute():
    strings = {
        value
        for _, value, _ in pickletools.genops(pickle.dumps(pickles.objects(), 4))
        if isinstance(value, str)
    }
    numpys = {"_reconstruct", "_frombuffer"}
    assert {each for each in strings if each.startswith("_") and not each.startswith("__")} <= numpys


def test_a_layer_with_a_local_function_can_be_copied():
    layer = numcol.Conv(numbers(2), epilogue=lambda value: -value)
    twins = copy.copy(layer), copy.deepcopy(layer)
    del layer
    for twin in twins:
        assert_same_values(twin(numbers(5)), -exact(numbers(5), numbers(2)))


def test_weights_on_a_gpu_return_to_it(gpu, library):
    layer = numcol.Conv(library.put(numbers(2)), backend="auto")
    for twin in pickle.loads(pickle.dumps(layer)), copy.copy(layer), copy.deepcopy(layer):
        assert_same_values(library.get(twin(library.put(numbers(5)))), exact(numbers(5), numbers(2)))
