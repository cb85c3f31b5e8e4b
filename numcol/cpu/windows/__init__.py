"""The CPU's fast paths for functions of windows. Each lane of a vector is a window.

A path builds a few *passes* over a tile as graphs (`tile`), and one loop runs them on every tile (`tiling`).
"""
