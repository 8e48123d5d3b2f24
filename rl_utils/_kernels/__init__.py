"""Numba kernels: the loops over bytes and pixels that NumPy cannot make fast."""
