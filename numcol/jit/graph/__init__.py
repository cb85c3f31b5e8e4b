"""Dataflow graphs: arithmetic that is written once, and runs on vectors, on a GPU's threads and in Python.

`nodes` builds a graph, `expression` freezes it, `emit` makes LLVM code of it, and `interpret` is its twin.
"""
