"""Small models for `torch.compile(backend="numcol")`, and their comparison with eager."""

import collections

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def compiled(model, **options):
    return torch.compile(model, backend="numcol", **options)


def randomised(model):
    """In eval mode, with norms that do something."""
    with torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__:
                for name, tensor in module.state_dict().items():
                    if tensor.is_floating_point():
                        tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model.eval()


class Lambda(nn.Module):
    """A function of its own layers and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Residual(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm, self.other_norm = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(channels, 4)

    def forward(self, image):
        image = self.relu(self.stem(image))
        branch = self.other_norm(self.second(self.relu(self.norm(self.first(image)))))
        branch += image
        return self.head(self.pool(self.relu(branch)).flatten(1))


def assert_agrees(found, expected, exact_strides=True):
    """In values, dtypes and the order of memory. Fake tensors can miss that one is channels-last."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not torch.is_tensor(theirs) or not theirs.is_floating_point():
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            continue
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        bound = TOLERANCES.get(theirs.dtype, 1e-12) * max(largest, 1e-3)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)
        steps = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
        is_alike = all(size < 2 or own == other for size, own, other in steps)
        assert is_alike or not theirs.numel() or (not exact_strides and not theirs.is_contiguous())
        assert ours.requires_grad == theirs.requires_grad


def pytorchs_operators(call):
    """Those that compute something in a call, by name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = (
        event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")
    )
    idle = (
        "empty",
        "new_empty",
        "view",
        "as_strided",
        "reshape",
        "_reshape",
        "permute",
        "copy_",
        "clone",
        "_unsafe_view",
        "squeeze",
        "t",
    )
    return collections.Counter(name for name in names if name not in idle and not name.startswith(idle[:-1]))


def check(model, *inputs, whole=True, exact_strides=True, **options):
    """The first call, which records, and a replay on other values. If `whole`, PyTorch computes nothing."""
    ours = compiled(model, **options)
    with torch.no_grad():
        for _ in range(2):
            assert_agrees(ours(*inputs), model(*inputs), exact_strides)
            inputs = [
                torch.empty_like(each).copy_(each.flip(-1) * 0.9) if _is_float(each) else each
                for each in inputs
            ]
        if whole:
            ours(*inputs)  # eager may have taken its weights as if to write them
            assert not pytorchs_operators(lambda: ours(*inputs))
    return ours


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.ndim
