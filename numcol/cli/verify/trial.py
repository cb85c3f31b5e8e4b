"""Runs one case on one backend: one call that is checked, then those that are timed."""

import functools
from collections.abc import Callable
from typing import Any

import numcol
from numcol.cli import stopwatch
from numcol.cli.verify import comparison, reference
from numcol.cli.verify.cases import REDUCTIONS, Case
from numcol.cli.verify.resident import Resident
from numcol.cuda.runtime import driver
from numcol.runtime import selector

_QUEUED_CALLS = 20  # on a GPU, so that the wait for the last one counts for little


def speed(case: Case, moved_bytes: int, seconds: float) -> str:
    if case.convolves:
        return stopwatch.speed(2 * case.multiply_adds, seconds, "FLOP/s", "T")
    return stopwatch.speed(moved_bytes, seconds)


def _ready_call(case: Case, inputs: list[Any], out: Any, backend: str) -> Callable[[], Any]:
    options = case.window_options
    if case.convolves:
        options |= {"groups": case.groups, "compute_dtype": case.compute_dtype}
    elif case.is_filter:
        options |= {"pad_mode": case.per_axis(case.pad_mode), "pad_value": case.pad_value}
        options["fastmath"] = case.fastmath
        if case.shared_kernel:
            options["weight_layout"] = case.layout.strip("NC")
        else:  # as users have them: on the host, even for a GPU
            inputs = [
                inputs[0],
                case.split(inputs[1].fetch() if isinstance(inputs[1], Resident) else inputs[1]),
            ]
    elif case.of_windows:
        options |= {"kernel_size": case.per_axis(case.kernel), "pad_value": 0}
        options |= {"reduce": case.reduce} if case.operation in REDUCTIONS else {}
        inputs = [reference.positive_sum] * (case.operation == "map_windows") + inputs
    else:
        order = "N *L *K C" if case.channels_last else "N C *K *L"
        options |= {"kernel_size": case.per_axis(case.kernel), "order": order}
        if case.places:
            options |= {"stride": 1, "padding": 0, "at": case.corners() - case.padding}
    if case.operation == "conv_transpose":
        options["output_padding"] = case.output_padding
    elif (role := case.roles[-1]) in ("image", "weight") and not case.of_windows:
        options[f"{role}_shape"] = case.shape_of(role)
    function = getattr(numcol, case.operation)
    return functools.partial(function, *inputs, layout=case.layout, out=out, backend=backend, **options)


def run(case: Case, backend: str) -> comparison.Verdict:
    """The text of the verdict starts with the speed."""
    inputs, result = comparison.random_inputs(case), comparison.unwritten_result(case)
    on_gpu = not selector.load(backend).on_host
    if on_gpu:
        device = driver.current_device()
        *residents, out = (Resident.of(values, device) for values in (*inputs, result))
        call = _ready_call(case, residents, out, backend)
        call()
        result = out.fetch()
        wait = functools.partial(driver.synchronize, device, driver.PER_THREAD_STREAM)
        seconds = stopwatch.least_seconds(call, _QUEUED_CALLS, wait)
    else:
        call = _ready_call(case, inputs, result, backend)
        _, seconds = stopwatch.timed(call)
        result = result.copy()  # the first call's is checked: later ones could fill what it left unwritten
        if not selector.is_simulated(backend):
            seconds = stopwatch.least_seconds(call)
    # The reference comes last, since its BLAS threads keep spinning for a while.
    correct, text = comparison.compare(case, inputs, result, on_gpu)
    moved_bytes = sum(array.nbytes for array in (*inputs, result))
    return comparison.Verdict(correct, f"{speed(case, moved_bytes, seconds)}  {text}")
