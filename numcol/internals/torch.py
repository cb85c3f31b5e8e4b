"""PyTorch's private parts: who is watching a call, and the dispatcher's autograd and `vmap` levels.

Where PyTorch cannot be asked whether something watches, the answer is yes. The call then goes through the
dispatcher, which is slower and always right. The first call may come in the middle of a trace, so no probe
runs an operator.
"""

import contextlib
import ctypes
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from numcol.internals import holds

Tensor = Any
_C = torch._C
_AUTOCAST_DEVICES = "cpu", "cuda"
# The dispatch keys of an ordinary tensor and thread. Tracing, a mode, batching or a lazy view adds another.
_ORDINARY_KEY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView|BackendSelect")
_verdicts: dict[int, bool] = {}  # by a key set's bits


def _specimen() -> Tensor:
    """A tensor for a probe, made without an operator."""
    return torch.frombuffer(bytearray(8), dtype=torch.float32)


@contextlib.contextmanager
def _vmap_level(count: int) -> Iterator[int]:
    level = _C._functorch._vmap_increment_nesting(count, "error")
    try:
        yield level
    finally:
        _C._functorch._vmap_decrement_nesting()


def _tracing_agrees() -> bool:
    return _C._is_tracing() is torch.jit.is_tracing()


is_tracing = _C._is_tracing if holds(_tracing_agrees) else torch.jit.is_tracing


def shape_while_tracing(tensor: Tensor) -> tuple[int, ...]:
    """Under `jit.trace`, sizes are tensors, and `int` would warn that the graph then holds constants."""
    return tuple(map(operator.index, tensor.shape))


def _has_recording_mode() -> bool:
    keys = _C._TorchDispatchModeKey
    modes = map(_C._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes) or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0


def _shows_recording_mode() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxies and proxies.get_proxy_mode()) or type(torch.empty(0)) is not torch.Tensor


def _modes_are_seen() -> bool:
    mode, count = torch.utils._python_dispatch.TorchDispatchMode(), _C._len_torch_dispatch_stack()
    if not _has_recording_mode():
        mode._mode_key = _C._TorchDispatchModeKey.FAKE
    with mode:
        stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        return mode in stack and _C._len_torch_dispatch_stack() == count + 1 and _has_recording_mode()


_SEES_MODES = holds(_modes_are_seen)
count_dispatch_modes: Any = _C._len_torch_dispatch_stack if _SEES_MODES else lambda: 1


def is_recording() -> bool:
    """Whether PyTorch is building a graph, which would miss what a kernel does to memory."""
    return is_tracing() or (_has_recording_mode() if _SEES_MODES else _shows_recording_mode())


def open_flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is counting now."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack() if _SEES_MODES else ()
    counters = (getattr(mode, "counter", mode) for mode in modes)
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


def _transforms_are_seen() -> bool:
    with _vmap_level(1):
        return _C._are_functorch_transforms_active() is True


are_transforms_active = _C._are_functorch_transforms_active if holds(_transforms_are_seen) else lambda: True


def _profiler_answers() -> bool:
    return type(torch.autograd._profiler_enabled()) is bool


is_profiling = torch.autograd._profiler_enabled if holds(_profiler_answers) else lambda: True


def _are_ordinary(keys: Any) -> bool:
    bits = keys.raw_repr()
    if bits not in _verdicts:
        _, *names = re.findall(r"\w+", str(keys))
        _verdicts[bits] = all(map(_ORDINARY_KEY.fullmatch, names))
    return _verdicts[bits]


def _is_plain_dispatch(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would only hand these tensors to an operator's body, and tell nobody."""
    for each in tensors:
        if each is not None and not (
            isinstance(each, torch.Tensor) and _are_ordinary(_C._dispatch_keys(each))
        ):
            return False
    return not is_profiling() and _are_ordinary(_C._dispatch_tls_local_include_set())


def _keys_are_seen() -> bool:
    _is_plain_dispatch([_specimen()])  # it may be either
    with _vmap_level(1):
        return not _are_ordinary(_C._dispatch_tls_local_include_set())


is_plain_dispatch = _is_plain_dispatch if holds(_keys_are_seen) else lambda tensors: False


def _apply_is_inherited() -> bool:
    return torch.autograd.Function.__mro__[1:3] == (
        torch.autograd.function._SingleLevelFunction,
        _C._FunctionBase,
    )


def quick_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` for plain tensors outside any transform. It skips a third of the time."""
    return super(torch.autograd.Function, function).apply if holds(_apply_is_inherited) else function.apply


def _is_autocasting() -> bool:
    return any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _autocast_agrees() -> bool:
    with _C._DisableAutocast():
        was_on = _C._is_any_autocast_enabled() or _is_autocasting()
        torch.set_autocast_enabled("cpu", True)
        try:
            return not was_on and _C._is_any_autocast_enabled()
        finally:
            torch.set_autocast_enabled("cpu", False)


is_autocasting, without_autocast = (
    (_C._is_any_autocast_enabled, _C._DisableAutocast)
    if holds(_autocast_agrees)
    else (_is_autocasting, _without_autocast)
)


def _overriding_is_seen() -> bool:
    with _C.DisableTorchFunctionSubclass():
        return _C._is_torch_function_enabled() is False


# Whether the `__torch_function__` of a tensor's class counts now.
is_torch_function_enabled = _C._is_torch_function_enabled if holds(_overriding_is_seen) else lambda: True
DISABLED_TORCH_FUNCTION = torch.nn.Parameter.__torch_function__  # that of a subclass that overrides nothing


def _level_is_current() -> bool:
    """Entering a level to see would disturb other threads, which share it."""
    return (
        type(forward_ad._current_level) is int
        and "_current_level" in forward_ad.unpack_dual.__code__.co_names
    )


def _level_is_open() -> bool:
    """Outside `dual_level`, unpacking returns the tensor itself."""
    return forward_ad.unpack_dual(tensor := _specimen()).primal is not tensor


in_forward_mode = (lambda: forward_ad._current_level >= 0) if holds(_level_is_current) else _level_is_open


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of the zeros without memory that autograd makes."""
    return hasattr(tensor, "_is_zerotensor") and tensor._is_zerotensor() is True


@functools.cache
def stream_reader(device: int) -> Callable[[int], int]:
    """Returns a function from a device to its current stream's handle.

    The public call builds a `Stream`, which costs as much as a launch.
    """

    def raw_stream_agrees() -> bool:
        with torch.cuda.stream(other := torch.cuda.ExternalStream(2, device)):  # CUDA's per-thread stream
            return bool(_C._cuda_getCurrentRawStream(device) == other.cuda_stream)

    if holds(raw_stream_agrees):
        return _C._cuda_getCurrentRawStream
    return lambda device: torch.cuda.current_stream(device).cuda_stream


def openmp_runtime() -> ctypes.CDLL | None:
    """A library through which PyTorch's own OpenMP is found, if it has GNU's entry points."""
    with contextlib.suppress(AttributeError, OSError):
        library, threads = ctypes.CDLL(_C.__file__), torch.get_num_threads()
        if library.GOMP_parallel and library.omp_get_max_threads() == threads:
            return library
    return None


def vmapped(tensors: Sequence[Any], single: Callable[[], Tensor], batch: Callable[..., Tensor]) -> Tensor:
    """Takes one level of `vmap` off a call. PyTorch 2.5's `register_vmap` would lose the gradient.

    `batch` gets the batch's size, and each tensor paired with whether its first axis is the batch.
    """
    interpreter = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
    level = interpreter.level()
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)):
        found: Sequence[Any] = [
            (None, None) if each is None else _C._functorch._unwrap_batched(each, level) for each in tensors
        ]
        if all(axis is None for _, axis in found):
            return single()
        pairs = [(each.movedim(axis, 0) if axis else each, axis is not None) for each, axis in found]
        return _C._functorch._add_batch_dim(batch(interpreter.batch_size(), pairs), 0, level)


def _vmap_level_comes_off() -> bool:
    tensor = _specimen()
    with _C.DisableTorchFunction(), _vmap_level(2) as level:
        batched = _C._functorch._add_batch_dim(tensor, 0, level)
        result = vmapped([batched], lambda: None, lambda count, pairs: pairs[count - 2][0])
        return _C._functorch._unwrap_batched(result, level)[0] is tensor


def below_autograd(overload: Any, keys: Any, *arguments: Any) -> Tensor:
    """Passes a call on from an operator's autograd kernel, which was given the dispatch `keys`."""
    with _C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & _C._after_autograd_keyset, *arguments)


def single_level_function(name: str, **methods: Callable[..., Any]) -> Callable[..., Tensor]:
    """As `autograd.Function.apply`, but it records the innermost of nested transforms alone."""
    base = torch.autograd.function._SingleLevelFunction
    function: Any = type(name, (base,), {key: staticmethod(each) for key, each in methods.items()})

    def apply(*arguments: Any) -> Tensor:
        with torch._functorch.utils.enable_single_level_autograd_function():
            return function.apply(*arguments)

    return apply


def _autograd_level_comes_off() -> bool:
    below, keys = _C._after_autograd_keyset, _C.DispatchKey
    single_level = torch._functorch.utils.enable_single_level_autograd_function()
    with _C._AutoDispatchBelowAutograd(), single_level, forward_ad._set_fwd_grad_enabled(False):
        is_off = not _C._is_fwd_grad_enabled()
    is_base = issubclass(torch.autograd.Function, torch.autograd.function._SingleLevelFunction)
    return is_off and is_base and below.has(keys.CPU) and not below.has(keys.AutogradCPU)


# Whether `vmapped` works; and whether `below_autograd` and `single_level_function` do.
HAS_VMAP_LEVELS, HAS_AUTOGRAD_LEVELS = holds(_vmap_level_comes_off), holds(_autograd_level_comes_off)
set_forward_grad = forward_ad._set_fwd_grad_enabled if HAS_AUTOGRAD_LEVELS else contextlib.nullcontext
