"""Whole models under `torch.compile(backend="numcol")`, beside eager, Inductor and ONNX Runtime."""
