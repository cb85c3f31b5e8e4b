"""python -m numcol verify."""

import argparse
import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import numcol
from numcol.cli import stopwatch
from numcol.cli.main import main
from numcol.cli.verify import command, comparison, reference, trial
from numcol.cli.verify.cases import FILTERS, LAYERS, PLACES, REDUCTIONS, ROLES, VOLUMES, Case
from numcol.cli.verify.resident import Resident
from numcol.jit.arithmetic import ROUNDINGS
from numcol.runtime import selector as backends
from numcol.runtime.arrays import HOST
from tests.support.conv_reference import in_format

SMALL = "--shape 2x4x6x5 --filters 6"
ODD = f"{SMALL} --groups 2 --kernel 3x2 --stride 2x1 --padding 1x2 --dilation 1x2 --channels-last"


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(stopwatch, "_TIMING_SECONDS", 0)


def verify(flags):
    return main(["verify", *flags.split()])


def chosen(flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.chosen_cases(parser.parse_args(flags.split()))


def damage(monkeypatch, operation, spoil):
    right = getattr(numcol, operation)
    monkeypatch.setattr(numcol, operation, lambda *inputs, **options: spoil(right(*inputs, **options)))


def test_every_operation_passes(capsys, backend):
    assert verify(f"{ODD} --backend {backend}") == 0
    out = capsys.readouterr().out
    assert all(f"  {operation}: float32, NHWC" in out for operation in ROLES)
    assert (out.count("B/s"), out.count("FLOP/s"), out.count(" ok: ")) == (6, 4, 10)
    assert out.endswith("10 of 10 checks passed.\n")


@pytest.mark.parametrize("operation", ROLES)
def test_one_slightly_wrong_value_fails(capsys, monkeypatch, operation):
    def nudge(result):
        result.flat[np.abs(result).argmax()] *= 1 + 2**-12  # less than TF32's rounding

    flags = f"{SMALL} --operation {operation} --backend cpu"
    assert verify(flags) == 0
    damage(monkeypatch, operation, nudge)
    assert verify(flags) == 1
    out = capsys.readouterr().out
    assert "MISMATCH: 1 of " in out
    assert out.endswith("0 of 1 checks passed.\n")


@pytest.mark.parametrize(
    ("reduce", "dtype"), list(zip(REDUCTIONS["reduce_windows"], itertools.cycle(command.DTYPES[::-1])))
)
def test_each_reduction_passes(capsys, reduce, dtype):
    operations = "reduce_windows reduce_windows_grad map_windows"
    assert verify(f"{ODD} --operation {operations} --reduce {reduce} --dtype {dtype} --backend cpu") == 0
    assert capsys.readouterr().out.count(f", {reduce}\n") == 1 + (reduce in REDUCTIONS["reduce_windows_grad"])


@pytest.mark.parametrize("case", [case for case in FILTERS if case.is_filter], ids=lambda case: case.title)
def test_a_filter_passes_with_its_own_padding_alone(monkeypatch, case):
    small, right = case.shrunk(), getattr(numcol, case.operation)
    assert trial.run(small, "cpu").correct
    monkeypatch.setattr(
        numcol,
        case.operation,
        lambda *inputs, **options: right(*inputs, **options | {"pad_mode": "constant", "pad_value": 2}),
    )
    assert not trial.run(small, "cpu").correct


def test_a_result_that_is_not_written_fails(capsys, monkeypatch):
    monkeypatch.setattr(numcol, "conv", lambda *inputs, **options: None)
    assert verify(f"{SMALL} --operation conv im2col --backend cpu") == 1
    out = capsys.readouterr().out
    assert "360 of 360 values are unwritten" in out
    assert "1 of 2 checks passed" in out


def test_a_backend_that_breaks_fails(capsys, monkeypatch):
    def refuse(*inputs, **options):
        raise numcol.BackendError("it broke")

    monkeypatch.setattr(numcol, "im2col", refuse)
    assert verify(f"{SMALL} --operation im2col --backend cpu") == 1
    assert "FAILED: it broke" in capsys.readouterr().out


def test_a_large_result_is_sampled_with_its_borders(rng):
    case = Case("im2col", (3, 1, 90, 80))
    seen = np.zeros((3, 90 * 80), bool)
    for index, _ in reference.parts(case, [np.zeros((3, 90 * 80, 1))], rng):
        seen[index] = True
    seen = seen.reshape(3, 90, 80)
    assert seen[::2, [0, -1]].all()
    assert seen[::2, :, [0, -1]].all()
    assert 0.1 < seen[1].mean() < 0.3


@pytest.mark.parametrize("compute_dtype", ROUNDINGS)
def test_the_reference_rounds_to_the_compute_dtype(compute_dtype):
    case = Case("conv", (1, 1, 500), 1, kernel=(1,), padding=(0,), compute_dtype=compute_dtype)
    inputs = comparison.random_inputs(case)
    image, weight = (in_format(values, compute_dtype) for values in inputs)
    assert comparison.compare(case, inputs, np.float32(image * weight), on_gpu=False).correct
    assert not comparison.compare(case, inputs, inputs[0] * inputs[1], on_gpu=True).correct


@pytest.mark.parametrize("dtype", command.DTYPES)
def test_the_tolerance_follows_the_dtype(dtype):
    case = Case("conv", (1, 1, 500), 1, kernel=(1,), padding=(0,), dtype=dtype)
    inputs = comparison.random_inputs(case)
    exact = inputs[0].astype(np.float64) * inputs[1].astype(np.float64)
    error = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2**-18, "float64": 2**-47, "int8": 2**-6}[dtype]
    for scale, correct in (1, True), (1 + error, False):
        result = (exact * scale).astype(case.result_dtype)
        assert comparison.compare(case, inputs, result, on_gpu=False).correct == correct


def test_resident_arrays_reuse_their_workspace():
    image, out = Resident.of(np.float32([1, 2, 3]), HOST), Resident.of(np.zeros((2, 2), np.float32), HOST)
    numcol.im2col(image, 2, out=out)
    assert out.fetch().tolist() == [[1, 2], [2, 3]]
    first, second = numcol.im2col(image, 2), numcol.im2col(image, 2)
    block = first.block
    assert second.block is not block
    del first
    assert numcol.im2col(image, 2).block is block


def test_a_gpu_is_timed_on_resident_arrays_and_waited_for(monkeypatch):
    """The host stands in for the device."""
    waits = []
    driver = SimpleNamespace(
        current_device=lambda: HOST, synchronize=lambda *on: waits.append(on), PER_THREAD_STREAM=2
    )
    monkeypatch.setattr(trial, "driver", driver)
    monkeypatch.setattr(trial, "selector", SimpleNamespace(load=lambda name: SimpleNamespace(on_host=False)))
    for case in chosen(SMALL):
        assert trial.run(case, "cpu").correct
    assert waits == [(HOST, 2)] * len(ROLES)


@pytest.mark.parametrize("case", PLACES, ids=lambda case: case.operation)
def test_places_pass_only_where_they_are(monkeypatch, backend, simulated, case):
    case, right = case.shrunk() if simulated else case, getattr(numcol, case.operation)
    assert trial.run(case, backend).correct
    monkeypatch.setattr(numcol, case.operation, lambda *given, at, **rest: right(*given, at=at + 1, **rest))
    assert not trial.run(case, backend).correct


def test_the_default_cases():
    cases = chosen("")
    assert {case.operation for case in cases} == set(ROLES)
    assert set(FILTERS) < set(cases)
    assert [case.title for case in cases if len(case.size) == 3 and case.convolves] == [
        f"conv: {dtype}, NDHWC 64x28x28x3x64, kernel 3x3x3, padding 1, 128 filters"
        for dtype in ("float16", "float32", "float16 as float8_e4m3fn")
    ]


def test_flags_choose_the_cases():
    assert chosen("--operation col2im") == [Case("col2im"), PLACES[1]]
    assert chosen("--operation conv --dtype bfloat16") == [
        Case("conv", dtype="bfloat16"),
        replace(VOLUMES[0], dtype="bfloat16"),
        *(replace(case, dtype="bfloat16") for case in FILTERS if case.operation == "conv"),
    ]
    assert chosen("--operation im2col conv --shape 1,2,30 --compute-dtype tf32") == [
        Case("im2col", (1, 2, 30)),
        Case("conv", (1, 2, 30), compute_dtype="tf32"),
    ]


def test_the_simulator_gets_small_cases():
    for case in LAYERS + VOLUMES:
        small = case.shrunk()
        small.check()
        assert small.multiply_adds < 20_000
        assert (small.kernel, small.stride, small.layout) == (case.kernel, case.stride, case.layout)


def test_speed_counts_bytes_or_operations():
    assert trial.speed(LAYERS[0], 2_000_000_000, 1e-3).split() == ["1.000", "ms", "2000.000", "GB/s"]
    operations = 2 * 64 * 28 * 28 * 3 * 128 * 64 * 27
    assert trial.speed(VOLUMES[0], 0, 1e-3).split()[2:] == [f"{operations / 1e9:.3f}", "TFLOP/s"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--shape 8x8", "1 to 6 spatial sizes"),
        ("--shape 1x0x8", "all positive"),
        ("--kernel 3x3x3", "one for each of 2 axes"),
        ("--kernel 99", "99"),
        ("--shape 999999999x999999999x999999999", "too large"),
        ("--stride 0", "stride"),
        ("--groups 5", "must divide"),
        ("--filters 0", "must be positive"),
        ("--dtype int8 --compute-dtype tf32", "floating-point"),
    ],
)
def test_a_problem_that_cannot_run_is_refused(capsys, flags, reason):
    assert verify(flags) == 2
    out, err = capsys.readouterr()
    assert not out
    assert reason in err
    assert err.count("\n") == 1


@pytest.mark.parametrize("flags", ["--shape 3xx3", "--padding -1", "--operation gemm", "--backend tpu"])
def test_bad_flags_show_the_usage(capsys, flags):
    with pytest.raises(SystemExit) as stop:
        verify(flags)
    assert stop.value.code == 2
    assert "usage: python -m numcol verify" in capsys.readouterr().err


def test_it_needs_its_backends(capsys, monkeypatch):
    def load(name):
        raise numcol.BackendError(f"{name} is absent")

    monkeypatch.setattr(backends, "load", load)
    assert verify("--backend cuda") == 2
    assert "cuda is absent" in capsys.readouterr().err
    assert verify("") == 2
    assert "no backend works" in capsys.readouterr().err
