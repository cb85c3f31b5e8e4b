"""What the kernels of every backend are made of: primitives, arithmetic, and access to arrays and tables."""
