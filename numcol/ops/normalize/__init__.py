"""Means and normalisation over some axes. They are internal: compiled networks use them."""
