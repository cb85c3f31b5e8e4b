"""Runs each operation at a real size on each backend that works, checks it against plain NumPy, and times it.

The exit status is 1 for a wrong result, and 2 for a command that could not start.
"""

import argparse
import re
from dataclasses import replace

from numcol.cli import CommandError, info
from numcol.cli.verify import trial
from numcol.cli.verify.cases import FILTERS, LAYERS, PLACES, REDUCTIONS, ROLES, VOLUMES, Case, Shape
from numcol.core.errors import BackendError
from numcol.jit.arithmetic import ROUNDINGS
from numcol.runtime import selector

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8")
_GEOMETRY = ("shape", "filters", "groups", "kernel", "stride", "padding", "dilation", "channels_last")
_CONVOLUTIONS_ONLY = ("filters", "groups", "compute_dtype")


def _sizes(text: str) -> Shape:
    if not re.fullmatch(r"[0-9]{1,9}([x,][0-9]{1,9})*", text):
        raise argparse.ArgumentTypeError(f"must be whole numbers joined by x, such as 3x3; got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, names, default in ("--operation", ROLES, "all"), ("--backend", selector.NAMES, "all that work"):
        text = f"any of {', '.join(names)}; by default {default}"
        add(flag, nargs="+", action="extend", choices=list(names), metavar="NAME", help=text)
    add("--dtype", choices=DTYPES, help="of the inputs")
    add("--compute-dtype", choices=ROUNDINGS, help="to which the convolutions round their inputs")
    add(
        "--reduce",
        choices=REDUCTIONS["reduce_windows"],
        help="for reduce_windows, and any gradient that it has",
    )
    add = parser.add_argument_group(
        "the problem",
        "Any of these changes the 2-D layer and leaves out the places, the 3-D convolutions and the filters. "
        "The "
        "window's flags take one number, or one for each axis, as in 3x5. The simulator shrinks the problem "
        "and keeps the window.",
    ).add_argument
    add("--shape", type=_sizes, help="the image's batch, channels and spatial sizes, as in 8x3x224x224")
    add("--channels-last", action="store_true", default=None, help="store the channels last")
    add("--filters", type=int, help="of a convolution")
    add("--groups", type=int, help="of a convolution")
    for name in "kernel", "stride", "padding", "dilation":
        add(f"--{name}", type=_sizes)


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    flags = vars(options)
    changes = {name: flags[name] for name in _GEOMETRY if flags[name] is not None}
    defaults = LAYERS if changes else LAYERS + PLACES + VOLUMES + FILTERS
    if options.dtype:
        changes |= {"dtype": options.dtype, "compute_dtype": None}
    if options.compute_dtype:
        changes["compute_dtype"] = options.compute_dtype
    for_columns = {name: value for name, value in changes.items() if name not in _CONVOLUTIONS_ONLY}
    cases = [
        replace(case, **(changes if case.convolves else for_columns))
        for case in defaults
        if case.operation in (options.operation or ROLES)
    ]
    cases = [
        replace(case, reduce=options.reduce) if options.reduce in REDUCTIONS.get(case.operation, ()) else case
        for case in cases
    ]
    try:
        for case in cases:
            case.check()
    except ValueError as error:
        raise CommandError(str(error)) from None
    return list(dict.fromkeys(cases))


def _verify(case: Case, name: str) -> bool:
    print(f"  {case.title}", flush=True)
    try:
        verdict = trial.run(case, name)
    except MemoryError as error:
        raise CommandError(f"the problem is too large: {error}") from None
    except (BackendError, RuntimeError) as error:
        print(f"    FAILED: {error}", flush=True)
        return False
    print(f"  {verdict.text}", flush=True)
    return verdict.correct


def run(options: argparse.Namespace) -> bool:
    """Whether every result was right. Raises CommandError if the options ask for what cannot run."""
    cases, names = chosen_cases(options), options.backend or info.working_backends()
    backends = {name: selector.load(name) for name in names}  # any BackendError comes before the first case
    verdicts: list[bool] = []
    for name, backend in backends.items():
        print(f"{name}: {backend.describe()}")
        verdicts += [_verify(case.shrunk() if selector.is_simulated(name) else case, name) for case in cases]
        print()
    if not options.backend:
        info.mention_absent(names)
    print(f"{sum(verdicts)} of {len(verdicts)} checks passed.")
    return all(verdicts)
