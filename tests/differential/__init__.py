"""Seeded geometries on every path of every backend, against the references."""
