"""Writes the pickles. Run it only with the numcol of bb6964e: ``python -m tests.support.pickles.make``."""

import pickle
from pathlib import Path

from tests.support.pickles import PROTOCOLS, objects

if __name__ == "__main__":
    for protocol in PROTOCOLS:
        Path(__file__).with_name(f"protocol{protocol}.pickle").write_bytes(pickle.dumps(objects(), protocol))
