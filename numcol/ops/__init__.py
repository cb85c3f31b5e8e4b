"""The operations. Each declares itself once: see `operation`."""
