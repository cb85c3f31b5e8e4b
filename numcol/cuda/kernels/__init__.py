"""The GPU kernels. Importing one imports numba.cuda, which a launch from the disk cache never needs."""
