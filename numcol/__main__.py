"""The command line: ``python -m numcol`` with ``info``, ``demo [IMAGE]`` or ``verify``."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

from numcol import __version__
from numcol.cli import demo
from numcol.cli.verify import command as verify
from numcol.core.errors import BackendError
from numcol.jit import cache
from numcol.runtime import selector

_PROGRAM = "python -m numcol"
_PACKAGES = ("numpy", "numba", "llvmlite", "ml_dtypes", "numba-cuda")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _status(name: str) -> str:
    try:
        return f"works: {selector.load(name).describe()}"
    except BackendError as error:
        return f"unavailable: {error}"


def _cache_directory() -> str:
    try:
        return str(cache.directory())
    except RuntimeError:
        return "none, for want of a home directory: set NUMCOL_CACHE_DIR"


def _info() -> None:
    versions = {"numcol": __version__, "Python": platform.python_version()}
    sections = (
        versions | {package: _version(package) for package in _PACKAGES},
        {name: _status(name) for name in selector.NAMES},
        {"cache": _cache_directory()},
    )
    print("\n\n".join("\n".join(f"{key:12}{value}" for key, value in rows.items()) for rows in sections))


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 1 for a wrong result, and 2 for a command that could not start."""
    parser = argparse.ArgumentParser(
        prog=_PROGRAM, description="im2col, col2im and convolution, on CPU and GPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, which backends work and why the others do not")
    demo_parser = commands.add_parser(
        "demo", help="cut a photograph into patches and put it back", description=demo.__doc__
    )
    demo_parser.add_argument(
        "image", nargs="?", metavar="IMAGE", help="a file that Pillow reads; by default a sample photograph"
    )
    verify.add_arguments(
        commands.add_parser("verify", help="check and time every operation", description=verify.__doc__)
    )
    options = parser.parse_args(arguments)
    if options.command == "info":
        _info()
        return 0
    try:
        correct = demo.run(options.image) if options.command == "demo" else verify.run(options)
    except (demo.DemoError, verify.VerifyError) as error:
        print(f"{_PROGRAM}: {error}", file=sys.stderr)
        return 2
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
