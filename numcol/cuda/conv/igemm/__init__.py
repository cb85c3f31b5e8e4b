"""Convolution as an implicit matrix product."""
