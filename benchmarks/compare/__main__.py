"""Times this checkout's numcol beside another's, to find what has become slower.

  conv         the layers of `benchmarks.conv`
  networks     the networks' layers, with bias and ReLU
  columns      the cases of `benchmarks.columns`, in float32 and float16
  host         tiny calls: on arrays and tensors, under autograd, and through numcol.compat.torch
  import       importing numcol, in a new process
  first-calls  first calls in a new process, with an empty kernel cache and then with a full one

Only public names are used, so the other numcol may be laid out in any way. Each has a process of its own, and
the two take turns. A case that seems slower is timed again. Results are not checked: the other benchmarks do
that, on the same calls.

    git worktree add ../numcol-main main
    python -m benchmarks.compare ../numcol-main

A ratio is this checkout's time over the other's. The exit status is 1 if a call failed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import command
from benchmarks.compare import runner, startup, trials


def _checkout(text: str) -> Path:
    if not Path(text, "numcol", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no numcol package")
    return Path(text)


if __name__ == "__main__":
    flags = command.parser("benchmarks.compare", __doc__, {"--sections": trials.SECTIONS + startup.SECTIONS})
    flags.add_argument("other", type=_checkout, help="the folder that holds the other numcol package")
    flags.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    flags.add_argument(
        "--turns", type=int, choices=range(1, 10), default=3, metavar="N", help="the most timings of a case"
    )
    sys.exit(command.run(flags, runner.run))
