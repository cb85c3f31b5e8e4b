"""What CPU kernels need below Python."""
