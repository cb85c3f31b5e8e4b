"""Measures map_patches: its speed beside peers, and its memory. No figure is given for a wrong result.

  dense    the heap's peak for 8x8 patches at stride 1
  mapped   the same between memory maps, and how the time grows with the image
  small    8x8 patches there and back, beside PyTorch and scikit-learn
  monai    tiles that keep their channels, beside MONAI
  scan     a cheap model of 3 and of 24 classes on a volume, beside MONAI at each of its settings: the time,
           and the peak memory beyond the result. On the CPU that is resident memory, each in a new process
  unet     an image on the host and a small U-Net on the GPU, beside the model alone on the same batches
  stores   Zarr to Zarr: the peak resident memory of a new process, and the time over that of reading and
           writing the stores by large regions, plus the model's
  where    a mask that keeps a tenth of the patches, in memory and from Zarr to Zarr

scan runs on both devices, unet on the GPU, and the others on the CPU. Resident memory is read from Linux's
/proc. Files go to the temporary directory (TMPDIR), which needs room for twice the largest store.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import sys

from benchmarks import command
from benchmarks.devices import Device
from benchmarks.patches import blending, masks, scans, stores, unets
from benchmarks.report import Report, stopwatch

_CPU, _GPU = ("cpu",), ("cuda",)
_SECTIONS = {
    "dense": (blending.dense, _CPU),
    "mapped": (blending.mapped, _CPU),
    "small": (blending.small_patches, _CPU),
    "monai": (blending.monai, _CPU),
    "scan": (scans.measure, _CPU + _GPU),
    "unet": (unets.measure, _GPU),
    "stores": (stores.measure, _CPU),
    "where": (masks.measure, _CPU),
}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    for name in options.sections:
        section, devices = _SECTIONS[name]
        if device.name in devices:
            with stopwatch(f"{device.name} {name}"), report.attempt(f"{device.name} {name}"):
                section(device, options, report)
            device.release()


if __name__ == "__main__":
    flags = command.parser("benchmarks.patches", __doc__, {"--sections": tuple(_SECTIONS)})
    flags.add_argument(
        "--gigabytes", nargs="+", type=float, default=[1, 10], metavar="GB",
        help="the sizes of the stores, by default 1 and 10. Tiles with a halo run only at the first",
    )  # fmt: skip
    flags.add_argument(
        "--batch-size", type=int, metavar="N", help="numcol's in scan; by default its own choice"
    )
    sys.exit(command.run(flags, _measure))
