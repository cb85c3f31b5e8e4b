"""``python -m numcol``: info, verify and demo."""
