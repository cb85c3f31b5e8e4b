"""Parses the command line, and runs the command."""

import argparse
import sys
from collections.abc import Sequence

from numcol.cli import CommandError, demo, info
from numcol.cli.verify import command as verify
from numcol.core.errors import BackendError


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 for a wrong result, and 2 for a command that could not start."""
    parser = argparse.ArgumentParser(
        prog="python -m numcol", description="Sliding windows, filters and convolution, on CPU and GPU."
    )
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("info", help="show versions, which backends work and why the others do not")
    add("demo", help="show each job on a photograph", description=demo.__doc__).add_argument(
        "image", nargs="?", metavar="IMAGE", help="a file that Pillow reads; by default a sample photograph"
    )
    verify.add_arguments(add("verify", help="check and time every operation", description=verify.__doc__))
    options = parser.parse_args(arguments)
    if options.command == "info":
        info.run()
        return 0
    try:
        correct = demo.run(options.image) if options.command == "demo" else verify.run(options)
    except (CommandError, BackendError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    return 0 if correct else 1
