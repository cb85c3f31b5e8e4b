"""``python -m numcol verify``: every operation at a real size, checked against plain NumPy and timed."""
