"""Runs one case on one backend: one call that is checked, then those that are timed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numcol
from numcol.cli import stopwatch
from numcol.cli.verify import comparison
from numcol.cli.verify.cases import ROLES, Case
from numcol.cli.verify.resident import Resident
from numcol.cuda.runtime import driver
from numcol.runtime import selector as backend

_QUEUED_CALLS = 20  # on a GPU, so that the wait for the last one counts for little


class Outcome(NamedTuple):
    verdict: comparison.Verdict
    seconds: float
    moved_bytes: int


def _bound(case: Case, inputs: list[Any], out: Any, backend_name: str) -> Callable[[], Any]:
    options: dict[str, Any] = {
        name: case.per_axis(getattr(case, name)) for name in ("stride", "padding", "dilation")
    }
    if case.convolves:
        options |= {"groups": case.groups, "compute_dtype": case.compute_dtype}
    else:
        order = "N *L *K C" if case.channels_last else "N C *K *L"
        options |= {"kernel_size": case.per_axis(case.kernel), "order": order}
    if case.operation == "conv_transpose":
        options["output_padding"] = (case.travel % case.stride).tolist()
    elif (role := ROLES[case.operation][-1]) in ("image", "weight"):
        options[f"{role}_shape"] = case.shape_of(role)
    function = getattr(numcol, case.operation)
    return functools.partial(function, *inputs, layout=case.layout, out=out, backend=backend_name, **options)


def run(case: Case, backend_name: str) -> Outcome:
    inputs, result = comparison.random_inputs(case), comparison.poisoned_result(case)
    on_gpu = not backend.load(backend_name).on_host
    if on_gpu:
        device = driver.current_device()
        *residents, out = (Resident.of(values, device) for values in (*inputs, result))
        call = _bound(case, residents, out, backend_name)
        call()
        result = out.fetch()
        wait = functools.partial(driver.synchronize, device, driver.PER_THREAD_STREAM)
        seconds = stopwatch.least_seconds(call, _QUEUED_CALLS, wait)
    else:
        call = _bound(case, inputs, result, backend_name)
        _, seconds = stopwatch.timed(call)
        result = result.copy()  # the later calls find no poison
        if not backend.is_simulated(backend_name):
            seconds = stopwatch.least_seconds(call)
    # The reference comes last, since its BLAS threads keep spinning for a while.
    verdict = comparison.compare(case, inputs, result, on_gpu)
    return Outcome(verdict, seconds, sum(array.nbytes for array in (*inputs, result)))
