"""The public window."""

from numcol.core.window import Window, euclid_gcd, output_size

__all__ = ["Window", "euclid_gcd", "output_size"]
