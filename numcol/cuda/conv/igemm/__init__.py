"""Convolution as an implicit GEMM. `forward` and `weight_gradient` plan `multistage_kernel`, whose threads
load the tiles, or on Hopper `tma_kernel`."""
