"""The flags that every benchmark has, and its run over the devices."""

import argparse
import os
from collections.abc import Callable, Sequence

from benchmarks import machine
from benchmarks.devices import DEVICES, Device
from benchmarks.report import Report, say


def parser(module: str, description: str | None, lists: dict[str, Sequence[str]]) -> argparse.ArgumentParser:
    """Each flag in `lists` takes any number of its choices."""
    flags = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flags.add_argument("--device", choices=DEVICES, help="by default, each that works")
    for flag, choices in lists.items():
        words = f"any of {', '.join(choices)}; by default all"
        flags.add_argument(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=words)
    flags.add_argument("--shrink", type=int, default=1, metavar="N", help="N times less data, for a trial")
    return flags


def run(flags: argparse.ArgumentParser, measure: Callable[[Device, argparse.Namespace, Report], None]) -> int:
    """The exit status."""
    options, report = flags.parse_args(), Report()
    if options.shrink < 1:
        flags.error(f"--shrink must be at least 1; got {options.shrink}")
    os.environ.pop("NUMCOL_BACKEND", None)  # each device must compute on its own data
    names = []
    for name in [options.device] if options.device else DEVICES:
        if reason := machine.why_not(name):
            say(f"{name} cannot be measured: {reason}")
        else:
            names.append(name)
    if not names:
        return 1
    say("\n".join(machine.describe(names)))
    if options.shrink > 1:
        say(f"The cases are shrunk {options.shrink} times: their figures say little of real sizes.")
    for name in names:
        with report.attempt(name):
            measure(DEVICES[name](), options, report)
    report.summarise()
    return 1 if report.failures else 0
