"""A model's forward pass, in each way that is timed. Every result is checked first."""

import contextlib
import copy
import io
from collections.abc import Collection

import torch

from benchmarks.models import zoo
from benchmarks.timing import Call

DTYPES = {"cpu": torch.float32, "cuda": torch.float16}
PEERS = "eager", "Inductor", "ONNX"
_LEAST_ERROR = {"cpu": 1e-4, "cuda": 2e-3}
_WARM_UP = 3  # Inductor records its CUDA graph in the second call


def _onnx_runtime(model: torch.nn.Module, image: torch.Tensor) -> Call:
    import onnxruntime

    file, settings = io.BytesIO(), onnxruntime.SessionOptions()
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            model,
            (image[:1].contiguous(),),
            file,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            dynamo=False,
        )
    settings.intra_op_num_threads = torch.get_num_threads()
    session, feed = onnxruntime.InferenceSession(file.getvalue(), settings), {"x": image.contiguous().numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected).norm() / expected.norm())


def ways(
    name: str, batch: int, device: str, peers: Collection[str], alone: contextlib.AbstractContextManager
) -> dict[str, Call]:
    """cuDNN times its algorithms in the first calls of eager, so those run `alone` on the GPU."""
    exact, dtype = zoo.build(name).to(device), DTYPES[device]
    model, image = copy.deepcopy(exact).to(dtype), zoo.sample(name, batch, device, dtype)
    plain, plain_image = copy.deepcopy(model), image.contiguous()
    model.to(memory_format=zoo.memory_format(name))
    ends = sorted({0, batch - 1})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = exact(image[ends].float())
    ours = torch.compile(model, backend="numcol")
    calls: dict[str, Call] = {"numcol": lambda: ours(image), "eager": lambda: model(image)}
    if device == "cpu" or name == "unet3d":  # elsewhere channels-last is far ahead
        calls["eager, channels first"] = lambda: plain(plain_image)
    if device == "cpu":
        quick = torch.compile(model, backend="numcol", options={"fastmath": True})
        calls["fastmath"] = lambda: quick(image)
        quick(image)
    ours(image)
    torch.backends.cudnn.benchmark = True
    with alone:
        errors = [_error(calls[way]()[ends], expected) for way in calls if way.startswith("eager")]
    if "Inductor" in peers:
        torch._inductor.config.freezing = True  # Dynamo reads it too
        frozen = torch.compile(model, mode="reduce-overhead" if device == "cuda" and batch == 1 else None)
        calls["Inductor"] = lambda: frozen(image)
    if "ONNX" in peers and device == "cpu":
        calls["ONNX"] = _onnx_runtime(plain, image)
    for way, call in calls.items():
        for _ in range(_WARM_UP if device == "cuda" else 1):
            error = _error(call()[ends], expected)
        if not error <= 3 * max(*errors, _LEAST_ERROR[device]):
            raise AssertionError(f"{way} errs by {error:.1e}, and eager by {max(errors):.1e}")
    return calls
