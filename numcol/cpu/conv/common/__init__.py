"""What the direct path, Winograd's and the weight gradient share."""
