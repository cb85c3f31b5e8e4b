"""Updates the manual's plot of time against kernel size from runs of ``benchmarks.filters --json FILE``.

A device that the runs lack keeps its curves.
"""

import argparse
import json
from pathlib import Path
from typing import Any

_CURVES = Path(__file__).parents[2] / "docs" / "filter_times.json"
_ROWS = {"dense": "dense float32 HW", "series": "dense float32 W", "gaussians": "gaussian float32 HW"}


def _panel(records: list[dict[str, Any]]) -> dict[str, Any]:
    curves: dict[str, dict[int, float]] = {}
    for record in records:
        for name, milliseconds in record["ms"].items():
            curves.setdefault(name, {})[record["width"]] = float(f"{milliseconds:.3g}")
    return {"shape": "x".join(map(str, records[0]["shape"])), "ms": curves}


def main() -> None:
    flags = argparse.ArgumentParser(prog="python -m benchmarks.filters.curves", description=__doc__)
    flags.add_argument("runs", nargs="+", type=Path, metavar="FILE")
    devices = json.loads(_CURVES.read_text()) if _CURVES.exists() else {}
    for path in flags.parse_args().runs:
        for device, run in json.loads(path.read_text()).items():
            devices[device] = {"hardware": run["hardware"]}
            for section, row in _ROWS.items():
                records = [record for record in run.get(section, []) if record["row"] == row]
                if not records:
                    flags.error(f"{path} has no figures for {row} on {device}, of the section {section}")
                devices[device][section] = _panel(records)
    _CURVES.write_text(json.dumps(dict(sorted(devices.items())), indent=1) + "\n")


if __name__ == "__main__":
    main()
