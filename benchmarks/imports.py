"""Times importing numcol in a process of its own, and prints the seconds as JSON."""

import importlib
import json
import time


def _seconds(module: str) -> float:
    start = time.perf_counter()
    importlib.import_module(module)
    return time.perf_counter() - start


if __name__ == "__main__":
    numpy, numcol = _seconds("numpy"), _seconds("numcol")
    print(json.dumps({"numcol": numpy + numcol, "numcol after NumPy": numcol}))
