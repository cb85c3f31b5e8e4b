"""The backend of ``torch.compile(model, backend="numcol")``.

For inference, `tracing` makes a functional graph of PyTorch's operators for one signature of the inputs.
`lowering`, `folding`, `fusion` and `concatenation` rewrite that into numcol's kernels, and `replay` runs it.
Any other graph goes to `training`.
"""
