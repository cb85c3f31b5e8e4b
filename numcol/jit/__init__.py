"""What the kernels of every backend are made of: primitives, arithmetic, and the general kernels' bodies."""
