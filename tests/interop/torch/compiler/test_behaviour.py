"""A compiled model is never stale, and keeps eager's semantics."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from numcol.interop.torch.compiler import training  # noqa: E402
from tests.support.compiled_models import (  # noqa: E402
    Lambda,
    Residual,
    assert_agrees,
    check,
    compiled,
    pytorchs_operators,
    randomised,
)


@pytest.fixture
def model(device):
    return randomised(Residual()).to(device)


@pytest.fixture
def image(device):
    return torch.randn(2, 3, 9, 10, device=device)


def agree(ours, model, *inputs):
    with torch.no_grad():
        assert_agrees(found := ours(*inputs), model(*inputs))
    return found


def train_a_step(model, image):
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    model(image).sum().backward()
    optimizer.step()


def update_statistics(model, image):
    with torch.no_grad():
        model.train()(image * 5)
    model.eval()


def swap_data(model, image):
    model.first.weight.data, model.second.weight.data = model.second.weight.data, model.first.weight.data


CHANGES = {
    "in place": lambda model, _: model.first.weight.detach().mul_(2),
    "through data": lambda model, _: model.second.weight.data[0].add_(1),
    "a buffer's data": lambda model, _: model.norm.running_var.data.mul_(3),
    "the head": lambda model, _: model.head.bias.data.add_(1),
    "new data": lambda model, _: setattr(model.stem.bias, "data", model.stem.bias.data + 1),
    "swapped data": swap_data,
    "a new parameter": lambda model, _: setattr(model.norm, "bias", nn.Parameter(model.norm.bias + 1)),
    "load_state_dict": lambda model, _: model.load_state_dict(randomised(Residual()).state_dict()),
    "assign": lambda model, image: model.load_state_dict(
        Residual().to(image.device).state_dict(), assign=True
    ),
    "foreach": lambda model, _: torch._foreach_mul_([each.data for each in model.parameters()], 1.1),
    "an optimizer": train_a_step,
    "statistics": update_statistics,
    "eps": lambda model, _: setattr(model.norm, "eps", 1.0),
}


def test_every_change_of_weights_shows(model, image):
    ours = compiled(model)
    before = agree(ours, model, image)
    for name, change in CHANGES.items():
        change(model, image)
        print(name)  # for a failure's report
        after = agree(ours, model, image)
        assert not torch.allclose(before, after), name
        before = agree(ours, model, image)


def test_nothing_is_remade_while_the_weights_stay(model, image):
    ours = check(model, image, whole=False)
    with torch.no_grad():
        model(image), model.state_dict()
        assert not pytorchs_operators(lambda: ours(image)).keys() & {
            "mul",
            "rsqrt",
            "convolution",
            "batch_norm",
        }


@pytest.mark.parametrize("memory", ["viewed before", "viewed after", "NumPy's", "shared"])
def test_writes_behind_pytorchs_back_show(memory):
    model, image = randomised(Residual()), torch.randn(2, 3, 9, 10)
    weight, ours = model.first.weight, compiled(model)
    if memory == "viewed after":
        agree(ours, model, image)
    elif memory == "NumPy's":
        weight.data = torch.from_numpy(weight.detach().numpy().copy())
    elif memory == "shared":
        model.share_memory()
    view = weight.detach().numpy()
    for place in (0, 0, 0, 0), (-1, -1, -1, -1), (3, 2, 1, 0):
        before = agree(ours, model, image)
        view[place] += 5
        assert not torch.allclose(agree(ours, model, image), before)


def test_inductors_freezing_changes_nothing(model, image):
    import torch._inductor.config

    with torch._inductor.config.patch(freezing=True):
        ours = check(model, image, whole=image.is_cpu)
        model.first.weight.data.mul_(2)
        agree(ours, model, image)


def test_a_state_that_is_replaced_in_every_call_is_no_weight():
    def forward(self, x):
        self.state = self.body(x + self.state).tanh()
        return self.state

    model = Lambda(forward, body=nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)))
    model.state = image = torch.randn(2, 8, 9, 10)
    twin, ours = copy.deepcopy(model), compiled(model)
    for _ in range(6):
        agree(ours, twin, image)
    with torch.no_grad():
        assert not pytorchs_operators(lambda: ours(image))


@pytest.mark.parametrize("is_traceable", [True, False])
def test_autocast_inside_a_model(is_traceable):
    def forward(self, x):
        with torch.autocast("cpu"):
            y = self.layer(x)
            return y.relu() if is_traceable else y + y.nonzero().sum() * 0

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(Lambda(forward, layer=nn.Conv2d(3, 8, 3)), torch.randn(2, 3, 9, 10), whole=is_traceable)
    assert not torch.is_autocast_enabled("cpu")


def test_two_graphs_both_see_a_change(model, image):
    whole, part = compiled(model), compiled(model.stem)
    for _ in range(2):
        agree(whole, model, image), agree(part, model.stem, image)
        model.stem.weight.data.mul_(2)


def test_models_of_one_class_keep_their_own_weights_and_free_them(model, image):
    other = randomised(Residual()).to(image.device)
    pairs = [(compiled(each), each) for each in (model, other)]
    for pair in pairs * 2:
        agree(*pair, image)
    third = copy.deepcopy(other)
    agree(compiled(third), third, image)
    storage = weakref.ref(third.first.weight.untyped_storage())
    del third
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_other_sizes(model, device, dynamic):
    ours = compiled(model, dynamic=dynamic)
    for batch, height in (2, 9), (3, 9), (2, 12), (2, 9), (0, 9):
        image = torch.randn(batch, 3, height, 10, device=device)
        agree(ours, model, image)
    image = torch.randn(2, 3, 9, 10, device=device)
    with torch.no_grad():
        assert "batch_norm" not in pytorchs_operators(lambda: ours(image))


def test_a_size_that_recurs_is_prepared_at_last():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
    ours = compiled(model, dynamic=True)
    for width in range(10, 22):
        agree(ours, model, image := torch.randn(2, 8, 3, width))
    with torch.no_grad():
        assert "relu" in pytorchs_operators(lambda: ours(image))
        for _ in range(32):
            agree(ours, model, image)
        assert not pytorchs_operators(lambda: ours(image))


def test_inputs_of_any_strides(model, image):
    ours, wide = compiled(model), torch.randn(2, 3, 9, 21, device=image.device)
    shifted = wide.flatten()[1 : 1 + image.numel()].view_as(image)
    for each in image, shifted, wide[..., 1::2], image[:1].expand_as(image), image:
        agree(ours, model, each)


def test_results_are_kept_across_calls(device):
    def forward(self, x):
        y = self.layers(x)
        return y, y[:, 1], y.flatten(2).amax(2), x[0], self.layers[0].bias * 2

    layers = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(5)))
    model = Lambda(forward, layers=layers).to(device)
    ours, images = compiled(model), torch.randn(3, 2, 3, 8, 8, device=device)
    with torch.no_grad():
        results = [ours(image) for image in images]
        for image, result in zip(images, results, strict=True):
            assert_agrees(result, model(image))
            result[0].zero_(), result[4].zero_()
            assert not result[1].any() and result[3].data_ptr() == image.data_ptr()
        agree(ours, model, images[0])


def test_train_and_eval(model, image):
    twin, ours = copy.deepcopy(model), compiled(model)
    for is_training in False, True, False:
        model.train(is_training), twin.train(is_training)
        agree(ours, twin, image)
        assert_agrees(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_are_eagers(model, image, is_training, monkeypatch):
    monkeypatch.setattr(training, "_LEAST_RESULT_BYTES", 0)
    twin, found = copy.deepcopy(model.train(is_training)), []
    for forward in (ours := compiled(model)), twin:
        forward(given := image.clone().requires_grad_()).square().sum().backward()
        found.append([given.grad, *(each.grad for each in forward.parameters())])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    assert "convolution" not in pytorchs_operators(lambda: ours(given))


def test_autocast(model, image, device):
    ours, dtype = compiled(model), torch.bfloat16 if device == "cpu" else torch.float16
    for is_on in True, False, True:
        with torch.no_grad(), torch.autocast(device, dtype, enabled=is_on):
            assert_agrees(ours(image), model(image))
            assert "batch_norm" not in pytorchs_operators(lambda: ours(image))


def test_inference_mode(image):
    with torch.inference_mode():
        model = randomised(Residual()).to(image.device)
        ours = compiled(model)
        for _ in range(2):
            assert_agrees(ours(image), model(image))
            model.norm.running_mean.add_(1)
    agree(ours, model, image)


def test_graph_breaks_and_changed_inputs(device):
    def forward(self, x):
        x.mul_(2)
        y = self.first(x)
        if y.sum() > 0:
            y = self.second(y.relu_())
        torch._dynamo.graph_break()
        return self.second(y.view(y.shape)).view(-1)

    model = Lambda(forward, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 8, 3, padding=1)).to(device)
    ours, image = compiled(model), torch.randn(2, 3, 9, 10, device=device)
    for shift in 10, -10:
        first, second = image + shift, image + shift
        with torch.no_grad():
            assert_agrees(ours(first), model(second))
        assert torch.equal(first, second)


def test_hooks(model, image):
    seen = []
    model.norm.register_forward_hook(lambda module, inputs, output: seen.append((inputs[0], output)))
    model.second.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    ours = compiled(model)
    for each in image, image + 1:
        agree(ours, model, each)
    assert len(seen) == 4
    assert_agrees(seen[::2], seen[1::2])


def test_random_numbers_are_eagers(image):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Conv2d(8, 8, 3)).to(image.device)
    results = []
    for forward in compiled(model), model:
        torch.manual_seed(1)
        with torch.no_grad():
            results.append([forward(image) for _ in range(3)])
    assert_agrees(*results)


def test_threads(model, image):
    ours, images = compiled(model), [image + shift for shift in range(8)]
    expected = [agree(ours, model, each) for each in images]
    with ThreadPoolExecutor(4) as pool:
        assert_agrees(list(pool.map(torch.no_grad()(lambda each: ours(each)), images * 4)), expected * 4)


def test_streams_and_a_users_cuda_graph(gpu):
    model, image = randomised(Residual()).cuda(), torch.randn(2, 3, 9, 10, device="cuda")
    ours, side, graph = compiled(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for stream in [torch.cuda.current_stream(), side] * 2:
            model.first.weight.mul_(1.5)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                agree(ours, model, image)
        with torch.cuda.graph(graph):
            result = ours(image)
        image.add_(1), model.first.weight.mul_(1.5), graph.replay()
        assert_agrees(result, model(image))


def test_a_cuda_graph_that_writes_the_weights_shows(gpu):
    model, image = randomised(Residual()).cuda(), torch.randn(2, 3, 9, 10, device="cuda")
    ours, graph = compiled(model), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.cuda.graph(graph):
            model.second.weight[-1, -1, -1, -1].add_(3)
        for replays in 0, 0, 1, 1, 0, 0, 1:
            for _ in range(replays):
                graph.replay()
            agree(ours, model, image)


def test_the_backend_needs_no_import():
    program = (
        "import sys, torch; layer, x = torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3);"
        "assert 'numcol' not in sys.modules;"
        "torch.testing.assert_close(torch.compile(layer, backend='numcol')(x), layer(x));"
        "assert 'numcol' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
