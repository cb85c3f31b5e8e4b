"""`conv_separable` under PyTorch's transforms."""

import pytest

import numcol
from tests.support import separable

torch = pytest.importorskip("torch")


def tracked(values, device="cpu"):
    return None if values is None else torch.tensor(values, device=device, requires_grad=True)


@pytest.mark.parametrize(("dtype", "calls"), [("float64", 25), ("complex128", 2)])
def test_against_finite_differences(rng, compiled_backend, dtype, calls):
    for _ in range(calls if compiled_backend == "cpu" else 2):
        image, weights, options = separable.draw(
            rng, 30, longest=3, dtype=dtype, weight_dtype=dtype, plain=0.8
        )

        def call(image, *weights, options=options):
            return numcol.conv_separable(image, weights, **options)

        inputs = [tracked(values, compiled_backend) for values in (image, *weights)]
        assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_a_filter_that_axes_share_gets_both_gradients(rng):
    image, taps = tracked(rng.random((2, 3, 6, 7))), tracked(rng.random(3))
    result = numcol.conv_separable(image, (taps, taps), padding=1, epilogue="tanh")
    dense = torch.outer(taps, taps).expand(3, 1, 3, 3)
    expected = torch.nn.functional.conv2d(image, dense, padding=1, groups=3).tanh()
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), (image, taps)) for each in (result, expected))
    )


def test_vmap_and_compile(rng):
    images, taps = torch.tensor(rng.random((4, 6, 7, 3))), rng.random(3)

    def blur(image, across=taps):
        return numcol.conv_separable(image, (taps, across), padding="same", layout="HWC", pad_mode="wrap")

    expected = torch.stack([*map(blur, images)])
    torch.testing.assert_close(torch.vmap(blur)(images), expected)
    torch.testing.assert_close(torch.vmap(blur)(images, torch.tensor(taps).expand(4, 3)), expected)
    torch.testing.assert_close(
        torch.compile(blur, backend="aot_eager", fullgraph=True)(images[0]), expected[0]
    )
