"""Comparisons of tensors, and of their gradients."""

import torch

close = torch.testing.assert_close


def assert_same_with_gradients(first, second, tensors, **tolerances):
    close(first, second, **tolerances)
    grad = torch.randn_like(first)
    close(*(torch.autograd.grad(result, tensors, grad) for result in (first, second)), **tolerances)
