"""A step of SGD on ResNet-50: on a GPU under autocast, and on the CPU in float32."""

import contextlib
import copy
import functools

import torch

import numcol.compat.torch
from benchmarks.models import zoo
from benchmarks.timing import Call

NAME = "resnet50"
_MOST_ERROR = {"cpu": 1e-3, "cuda": 5e-2}  # of the last layer's gradient. Earlier ones are chaotic


def _with_our_modules(model: torch.nn.Module) -> torch.nn.Module:
    for module in model.modules():
        if type(module) is torch.nn.Conv2d:
            module.__class__ = numcol.compat.torch.Conv2d
    return model


def _step(forward: torch.nn.Module, optimizer: torch.optim.Optimizer, *data: torch.Tensor) -> None:
    images, labels = data
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16, enabled=images.is_cuda):
        loss = torch.nn.functional.cross_entropy(forward(images), labels)
    loss.backward()
    optimizer.step()


def ways(batch: int, device: str, alone: contextlib.AbstractContextManager) -> dict[str, Call]:
    first = zoo.build(NAME).train().to(device, memory_format=torch.channels_last)
    data = zoo.sample(NAME, batch, device, torch.float32), torch.randint(1000, (batch,), device=device)
    makers = {
        "numcol": functools.partial(torch.compile, backend="numcol"),
        "modules": _with_our_modules,
        "eager": lambda model: model,
    }
    calls, gradients = {}, {}
    torch.backends.cudnn.benchmark = True
    for way, make in makers.items():
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        calls[way] = functools.partial(_step, make(model), optimizer, *data)
        with alone if way == "eager" else contextlib.nullcontext():
            calls[way]()
            gradients[way] = model.fc.weight.grad.cpu()
    for way, gradient in gradients.items():
        if (
            not (error := (gradient - gradients["eager"]).norm() / gradients["eager"].norm())
            < _MOST_ERROR[device]
        ):
            raise AssertionError(f"the gradient of {way} errs by {error:.1e}")
    return calls
