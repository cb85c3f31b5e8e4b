"""JAX's tracers. A call becomes a primitive, whose rules follow from its operation's declaration.

`route` turns the arguments into a `Staged` call and its arrays, `rules` differentiates and batches that, and
`lowering` has XLA hand its buffers to the kernels.
"""
