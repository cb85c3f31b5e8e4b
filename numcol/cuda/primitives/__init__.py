"""What GPU kernels need below Python. Each primitive has an LLVM body, and a Python twin for the
simulator."""
