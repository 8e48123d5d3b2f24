"""What the compiled kernels of all pools share."""
